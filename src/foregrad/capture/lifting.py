"""The function mode that swaps real tensors for placeholders above autograd, so that closures get gradients.

It also sees the few Tensor methods that never reach the dispatcher.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from foregrad import torch_compat
from foregrad.capture.accumulation import Accumulation, CallersGradients
from foregrad.capture.checks import truth
from foregrad.capture.dynamo import PLAIN_PYTHON, higher_order_name, trace_higher_order
from foregrad.capture.inputs import Edge, edge_of, is_traced
from foregrad.capture.numbers import undisguised
from foregrad.capture.placeholder import Placeholder
from foregrad.capture.probes import rests_on_a_guess
from foregrad.capture.regions import walk
from foregrad.capture.replacements import REPLACEMENTS
from foregrad.capture.saves import note_hook, saves_tensors
from foregrad.capture.subclasses import is_wrapper, parts_of
from foregrad.capture.tracer import Tracer, active_tracer
from foregrad.capture.views import check_history
from foregrad.tensor_types import tensors_in

_READS_DATA = frozenset(
    {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr, Tensor.untyped_storage}
    | {Tensor.storage, Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__}
    | {Tensor.apply_, Tensor.map_, Tensor.map2_}
)
_RESTRIDES = frozenset(
    {Tensor.as_strided, Tensor.as_strided_, torch.as_strided, torch.as_strided_, torch.as_strided_copy}
)
_READS_STRIDES = frozenset({Tensor.stride, Tensor.is_contiguous, Tensor.dim_order})
_ACCUMULATES = frozenset({Tensor.backward, torch.autograd.backward})
_GRAD: Any = Tensor.grad
_SETS_GRAD_DTYPE = vars(Tensor.__base__)["grad_dtype"].__set__
_TOUCHES_GRAD = frozenset({_GRAD.__get__, _GRAD.__set__, _GRAD.__delete__})


class Lifting(TorchFunctionMode):
    def __init__(
        self, tracer: Tracer, follow: Callable[[Any], None] | None = None, gradients: CallersGradients | None = None
    ) -> None:
        """`follow` guards the Python state of a function that is about to be called."""
        super().__init__()
        self.tracer, self.follow = tracer, follow
        self.accumulation = Accumulation(tracer, gradients) if gradients and not tracer.for_fx else None

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, swapped = self.tracer, {}
        if torch_compat.in_fake_mode():
            return function(*args, **kwargs or {})

        def lift(item: Any) -> Any:
            if isinstance(item, Tensor):
                check_history(tracer, item)
                if tracer.transforms and tracer.transforms.is_real(item):
                    swapped[id(lifted := tracer.transforms.lift(item))] = item
                    return lifted
                if is_traced(item) or torch_compat.is_transformed(item) or (is_wrapper(item) and item.is_meta):
                    return item
                swapped[id(placeholder := tracer.lift(item))] = item
                return placeholder
            if isinstance(item, list):
                return [*map(lift, item)]
            if type(item) is tuple or (isinstance(item, tuple) and any(isinstance(part, Tensor) for part in item)):
                return tuple(map(lift, item))
            return undisguised(item)

        args, kwargs = lift(args), {name: lift(item) for name, item in kwargs.items()} if kwargs else {}
        if tracer.transforms and (made := tracer.transforms.intercept(function, args, kwargs)) is not NotImplemented:
            return made
        if higher_order_name(function) not in ("", *PLAIN_PYTHON):
            with self:
                return trace_higher_order(tracer, function, args, kwargs)
        replacement = REPLACEMENTS.get(function)
        if replacement and (made := replacement(tracer, function, *args, **kwargs)) is not NotImplemented:
            return swapped.get(id(made), made)
        if function is Tensor.__bool__:
            return truth(tracer, args[0], sys._getframe())
        if function in _READS_DATA:
            raise tracer.refuse_reading("a tensor's data")
        if function in _ACCUMULATES or (function in _TOUCHES_GRAD and tracer.input_of(args[0])):
            return self._accumulating(function, args, kwargs)
        if function == _SETS_GRAD_DTYPE:
            raise tracer.refuse("sets a tensor's grad_dtype.", "Do that outside.")
        if function is torch.autograd.grad:
            _check_inner_grad(tracer, args[0], args[1])
            frees = self.accumulation and not torch_compat.in_func_transform() and not _retains_graph(**kwargs)
            freed = [*filter(saves_tensors, _nodes_between(tracer, *args[:2]))] if frees else []
            with self._with_callers_hooks(args[1]):
                gradients = function(*args, **kwargs)
            tracer.freed.update(freed)
            return gradients
        if function is Tensor.register_hook:
            note_hook(tracer, *args[:2])
            # Recording one part of the backward passes None through the other parts.
            return function(args[0], lambda gradient: None if gradient is None else args[1](gradient))
        elif function is Tensor.storage_offset and (
            owner := tracer.input_at.get(tracer.memory.storage(parts_of(args[0])[0]))
        ):
            owner.reads_position = True
        elif function in _RESTRIDES and args and type(args[0]) is Placeholder:
            if rests_on_a_guess(tracer.memory.storage(args[0]).root, tracer.memory.nodes):
                problem = "calls as_strided on a result whose layout is known only once its kernel has run."
                raise tracer.refuse(problem, "Give that operator contiguous operands.")
        elif function in _READS_STRIDES:
            tracer.reads_strides = True
        result = function(*args, **kwargs)
        tracer.questions.on_torch_function(function, args, kwargs, result)
        # `state.total += x` must store the real tensor again, not its placeholder.
        return swapped.get(id(result), result)

    def _accumulating(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.accumulation or self.tracer.is_in_backward or torch_compat.in_func_transform():
            raise self.tracer.refuse("calls backward or uses .grad.", "Do that outside, or use torch.autograd.grad.")
        if function in _TOUCHES_GRAD:
            return (self.accumulation.get if function == _GRAD.__get__ else self.accumulation.set)(*args)

        def differentiate(roots: Any, targets: Any, *rest: Any, **options: Any) -> Any:
            with self._with_callers_hooks(targets):
                return torch.autograd.grad(roots, targets, *rest, **options)

        options = {"grad_tensors" if name == "gradient" else name: item for name, item in kwargs.items()}
        return self.accumulation.backward(differentiate, *args, **options)

    @contextlib.contextmanager
    def _with_callers_hooks(self, targets: Sequence[Any]) -> Iterator[None]:
        """`torch.autograd.grad` calls the hooks of the tensors whose gradients it gives."""
        tracer, edges = self.tracer, {*map(_target_edge, targets)}

        def call(hook: Callable[..., Any], gradient: Tensor) -> Any:
            with self:
                assert self.follow
                self.follow(hook)
                return hook(gradient)

        with contextlib.ExitStack() as handles:
            for added, real in zip(tracer.inputs, tracer.reals or (), strict=False):
                if added.edge and added.edge in edges:
                    added.hooks = torch_compat.hooks_of(real)
                    if added.hooks and not (self.follow and all(added.hooks) and edge_of(added.tensor) == added.edge):
                        problem = "takes the gradient of an input that has a hook, or that retains its gradient."
                        raise tracer.refuse(problem, "Apply the hook to that gradient yourself.")
                    for hook in filter(None, added.hooks):
                        handles.enter_context(added.tensor.register_hook(functools.partial(call, hook)))
            yield


class _Replaying(Lifting):
    """A checkpoint's replay runs outside the forward's mode, but must take the same way through what that replaces."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in REPLACEMENTS or higher_order_name(function) not in ("", *PLAIN_PYTHON):
            return super().__torch_function__(function, types, args, kwargs)
        return function(*args, **kwargs or {})


def new_checkpoint(original: Callable[..., None], frame: Any, replay: Callable[..., None], *settings: Any) -> None:
    @functools.wraps(replay)
    def replacing(*args: Any) -> None:
        with _Replaying(tracer) if (tracer := active_tracer()) else contextlib.nullcontext():
            replay(*args)

    original(frame, replacing, *settings)


def _target_edge(target: Any) -> Edge | None:
    if not isinstance(target, Tensor):
        return Edge(target.node, target.output_nr)
    return None if torch_compat.is_transformed(target) else edge_of(target)


def _retains_graph(retain_graph: bool | None = None, create_graph: bool = False, **_: Any) -> bool:
    return create_graph if retain_graph is None else retain_graph


def _nodes_between(tracer: Tracer, roots: Sequence[Any], targets: Sequence[Any]) -> set[Any]:
    found, wanted = set[Any](), {*map(_target_edge, targets)}
    for node, edges in walk(filter(None, map(_target_edge, roots)), tracer.is_outside)[0].items():
        if any(edge and (edge in wanted or edge.node in found) for edge in edges):
            found.add(node)
    return found


def _check_inner_grad(tracer: Tracer, outputs: Sequence[Tensor], targets: Sequence[Any]) -> None:
    """The history of an input is not traced, so a gradient must not need to pass through it to another input."""
    edges = {edge_of(target) for target in tensors_in(targets) if is_traced(target)}
    outside = {added.edge for added in tracer.inputs if added.edge}
    if not (edges & outside):
        return
    roots = [edge for output in tensors_in(outputs) if is_traced(output) and (edge := edge_of(output))]
    _, reached = walk(roots, outside.__contains__)
    for edge in reached:
        if edge in outside and torch_compat.is_python_node(edge.node) and edges & outside - {edge}:
            raise tracer.refuse("takes a gradient that may pass through the history of one of the function's inputs.")
