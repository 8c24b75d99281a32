"""`.backward()` and `.grad` inside a traced function.

The engine runs over the traced graph, so its operators join the function's own. The trace never writes the `.grad` of a
caller's tensor. It notes what belongs there, and each call assigns that.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from foregrad import torch_compat
from foregrad.capture import data_parallel
from foregrad.capture.inputs import Edge, edge_of, is_traced
from foregrad.capture.regions import is_leaf, walk
from foregrad.capture.saves import saves_tensors
from foregrad.capture.subclasses import is_wrapper, parts_of, put_together, shell_of
from foregrad.capture.tracer import Tracer
from foregrad.ir.types import dense_strides
from foregrad.tensor_types import type_of

_OUTSIDE = "Call backward outside."


class CallersGradients(Protocol):
    """The `.grad` of the caller's tensors, which is Python state."""

    def get(self, real: Tensor) -> Tensor | None: ...

    def set(self, real: Tensor, gradient: Tensor | None) -> None: ...

    def accumulates_plainly(self, real: Tensor) -> bool:
        """Whether nothing but the tensor's own hooks sees a gradient arrive. Each call checks that again."""


class Accumulation:
    def __init__(self, tracer: Tracer, callers: CallersGradients) -> None:
        self.tracer, self.callers = tracer, callers

    def _real(self, tensor: Tensor) -> Tensor | None:
        owner = self.tracer.input_of(tensor)
        return self.tracer.reals[self.tracer.inputs.index(owner)] if owner and self.tracer.reals else None

    def get(self, tensor: Tensor) -> Tensor | None:
        return tensor.grad if (real := self._real(tensor)) is None else self.callers.get(real)

    def set(self, tensor: Tensor, gradient: Tensor | None = None) -> None:
        tensor.grad = gradient  # which checks it
        if (real := self._real(tensor)) is not None:
            tensor.grad = None
            self.callers.set(real, gradient)

    def backward(
        self,
        differentiate: Callable[..., Sequence[Tensor | None]],
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        """`differentiate` is as `torch.autograd.grad`. The other arguments are those of `torch.autograd.backward`."""
        tracer, roots = self.tracer, [tensors] if isinstance(tensors, Tensor) else [*tensors]
        if create_graph:
            raise tracer.refuse("calls backward with create_graph=True.", "Use torch.autograd.grad.")
        if not all(isinstance(root, Tensor) and root.requires_grad for root in roots):
            raise tracer.refuse("calls backward on something other than a tensor that requires grad.")
        nodes, ends = walk(filter(None, map(edge_of, roots)), tracer.is_outside)
        if not tracer.undivided.isdisjoint(nodes):
            raise tracer.refuse("calls backward through a module of FSDP2.", _OUTSIDE)
        leaves = {edge: self._leaf(edge) for edge in self._in_order(nodes, ends, roots, inputs)}
        spent = [] if retain_graph else [*filter(saves_tensors, nodes)]
        outer, tracer.is_in_backward = tracer.is_in_backward, True
        try:
            targets = [GradientEdge(*edge) for edge in leaves]
            gradients = differentiate(roots, targets, grad_tensors, retain_graph, allow_unused=True) if targets else ()
            pairs = zip(leaves.values(), gradients, strict=True)
            # A leaf may have been frozen since the forward.
            arrived = [(leaf, gradient) for leaf, gradient in pairs if gradient is not None and leaf.requires_grad]
            with torch.no_grad():
                for leaf, gradient in arrived:
                    self._accumulate(leaf, gradient)
                self._reduce(arrived)
        finally:
            tracer.is_in_backward = outer
        tracer.spent.update(spent)

    def _reduce(self, pairs: list[tuple[Tensor, Any]]) -> None:
        """Of leaves and their new gradients."""
        if not (tracer := self.tracer).reducers:
            return
        turns = {value: turn for turn, node in enumerate(tracer.memory.nodes) for value in node.results}
        with torch_compat.no_function_modes():
            pairs = sorted(pairs, key=lambda pair: turns.get(tracer.memory.storage(pair[1]).root, 0))
        reached, order = {id(self._real(leaf)): leaf for leaf, _ in pairs}, [self._real(leaf) for leaf, _ in pairs]
        for module, owned in [*tracer.reducers.items()]:
            identities = {*map(id, owned)}
            if parameters := [real for real in order if real is not None and id(real) in identities]:
                if any(owner and owner.hooks for owner in (tracer.input_of(reached[id(own)]) for own in parameters)):
                    raise tracer.refuse("calls backward for a parameter of DDP's that has a hook.", _OUTSIDE)
                gradients = [self._traced(self.get(reached[id(parameter)])) for parameter in parameters]
                data_parallel.record_reduction(tracer, module, parameters, gradients)
                del tracer.reducers[module]

    def _in_order(self, nodes: dict[Any, Any], ends: Any, roots: list[Tensor], inputs: Any) -> list[Edge]:
        """The edges that get a gradient, in an order that is the same for every trace."""
        reached = dict.fromkeys([*map(edge_of, roots), *(edge for edges in nodes.values() for edge in edges)])
        if inputs is None:
            return [edge for edge in reached if edge and edge in ends]
        wanted = [inputs] if isinstance(inputs, Tensor) else [*inputs]
        if not (wanted and all(isinstance(item, Tensor) and item.is_leaf and item.requires_grad for item in wanted)):
            raise self.tracer.refuse("calls backward with inputs other than leaves that require grad.")
        chosen = {id(self._traced(item)) for item in wanted}
        others = [edge for edge in ends if not is_leaf(edge)]  # a wanted leaf may lie behind one
        return others or [e for e in reached if e and e in ends and id(self._traced(e.node.variable)) in chosen]

    def _traced(self, tensor: Any) -> Tensor:
        return tensor if is_traced(tensor) else self.tracer.lift(tensor)

    def _leaf(self, edge: Edge) -> Tensor:
        tracer = self.tracer
        if not is_leaf(edge):
            problem = "calls backward through the history of a tensor that was computed outside."
            raise tracer.refuse(problem, "Compute that inside, or detach it.")
        leaf = self._traced(edge.node.variable)  # a custom Function links to the real tensor that it is given
        if leaf.is_nested:
            raise tracer.refuse("calls backward for a jagged tensor.", _OUTSIDE)
        real, owner = self._real(leaf), tracer.input_of(leaf)
        if real is None or owner is None:
            is_plain = torch_compat.accumulates_plainly(leaf, edge.node)
        else:
            is_plain, owner.hooks = self.callers.accumulates_plainly(real), torch_compat.hooks_of(real)
            is_plain = is_plain and not (owner.hooks and edge.node.variable is real)
        if not is_plain:
            raise tracer.refuse("calls backward for a tensor whose accumulation has hooks, or another dtype.", _OUTSIDE)
        return leaf

    def _accumulate(self, leaf: Tensor, gradient: Tensor) -> None:
        """As autograd does: onto the old gradient in place, or else with the strides of a leaf that is dense."""
        if (old := self.get(leaf)) is not None:
            self._traced(old).add_(gradient)
        else:
            self.set(leaf, _copy_for(leaf, gradient))


def _copy_for(leaf: Tensor, gradient: Tensor) -> Tensor:
    is_dense = type_of(leaf).is_dense
    if not (is_wrapper(leaf) or is_wrapper(gradient)):
        layout = torch.preserve_format if is_dense else torch.contiguous_format
        return torch.empty_like(leaf, memory_format=layout).copy_(gradient)
    strides = leaf.stride() if is_dense else dense_strides(leaf.shape)
    if gradient.stride() == strides:
        # Autograd takes it as it is, where a DTensor's clone would add up the ranks' parts.
        return put_together(shell_of(gradient), map(Tensor.clone, parts_of(gradient)))
    return gradient.new_empty_strided(leaf.shape, strides).copy_(gradient)


def without_spent_history(tracer: Tracer, results: Sequence[Tensor]) -> tuple[list[Tensor], dict[int, list[int]]]:
    """Detaches the results that lead to nodes whose saved tensors a backward has freed.

    Gives their positions too, each with those of the inputs that it leads to.
    """
    detached, spent = dict[int, Tensor](), dict[int, list[int]]()
    for position, tensor in enumerate(results if tracer.spent else ()):
        nodes, ends = walk(filter(None, [edge_of(tensor)]), tracer.is_outside)
        if not tracer.spent.isdisjoint(nodes):
            detached.setdefault(id(tensor), tensor.detach())
            # A custom Function that is given a real tensor links to its real history.
            with torch_compat.no_function_modes(), torch_compat.no_dispatch_modes():
                edges = [
                    {added.edge, edge_of(real)} for added, real in zip(tracer.inputs, tracer.reals or (), strict=False)
                ]
            spent[position] = [at for at, both in enumerate(edges) if both & ends]
    return [detached.get(id(tensor), tensor) for tensor in results], spent
