"""A loop's body, traced once on placeholders of its own.

It keeps its autograd graph. So its derivative is another body, recorded by the engine, and no Python runs again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from foregrad import torch_compat
from foregrad.capture.inputs import edge_of
from foregrad.capture.placeholder import Placeholder
from foregrad.capture.regions import is_leaf, walk
from foregrad.capture.tracer import Tracer
from foregrad.ir import prims
from foregrad.ir.graph import Node, Value, free_values, producers
from foregrad.ir.scan import element_type
from foregrad.ir.types import TensorType
from foregrad.tensor_types import type_of

Step = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


class NotALoop(Exception):
    """The body must be unrolled."""


@dataclass(frozen=True)
class Body:
    carries: Sequence[Tensor]
    elements: Sequence[Tensor]
    shared: Sequence[Tensor]
    new_carries: Sequence[Tensor]
    results: Sequence[Tensor]
    nodes: Sequence[Node]

    @property
    def inputs(self) -> list[Tensor]:
        return [*self.carries, *self.elements, *self.shared]

    def carries_behind(self, outputs: Iterable[Tensor]) -> list[int]:
        """Those that a gradient of these outputs reaches, in any number of steps."""
        found, pending = set[int](), [*outputs]
        while pending:
            _, ends = walk([*filter(None, map(edge_of, pending))], is_leaf)
            more = {at for at, carry in enumerate(self.carries) if edge_of(carry) in ends} - found
            found, pending = found | more, [self.new_carries[at] for at in more]
        return sorted(found)

    def computing_from(self, given: Collection[Value]) -> list[Node]:
        """Its nodes for a derivative that has these values, among which must be all that it has drawn."""
        return [
            replace(node, outputs=tuple(Value(out.type) if out and out in given else out for out in node.outputs))
            for node in self.nodes
            if not node.ordered
        ]


def leaf(tracer: Tracer, type: TensorType, requires_grad: bool) -> Tensor:
    return tracer.memory.new_tensor(Value(type), 0, requires_grad and type.dtype.name.startswith(("f", "bf", "c")))


@contextlib.contextmanager
def recording_apart(tracer: Tracer) -> Iterator[list[Node]]:
    """What is assumed meanwhile of numbers that depend on data is checked before the loop."""
    outer, was_in_body, nodes = tracer.memory.nodes, tracer.preview.is_in_body, list[Node]()
    tracer.memory.nodes, tracer.preview.is_in_body = nodes, True
    try:
        yield nodes
    finally:
        outer += [node for node in nodes if node.op == prims.ASSUME]
        nodes[:] = [node for node in nodes if node.op != prims.ASSUME]
        tracer.memory.nodes, tracer.preview.is_in_body = outer, was_in_body


class _Closure(TorchFunctionMode):
    """Gives a body leaves in place of the tensors that it takes from outside."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer, self.older = tracer, set(tracer.memory.storages)
        self.leaves: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_compat.no_function_modes():
            args, kwargs = torch_compat.map_tensors(self.swap, (args, kwargs or {}))
        return function(*args, **kwargs)

    def swap(self, tensor: Tensor) -> Tensor:
        if torch_compat.is_transformed(tensor) or torch_compat.in_fake_mode():
            return tensor
        if type(tensor := self.tracer.placeholders(tensor)) is not Placeholder or tensor.is_conj() or tensor.is_neg():
            raise NotALoop
        is_input = self.tracer.memory.storage(tensor) in self.tracer.input_at
        if not is_input and torch_compat.storage_id(tensor) not in self.older:
            return tensor
        if id(tensor) not in self.leaves:
            self.leaves[id(tensor)] = tensor, leaf(self.tracer, type_of(tensor), tensor.requires_grad)
        return self.leaves[id(tensor)][1]


def conformed(tracer: Tracer, tensors: Iterable[Tensor], types: Iterable[TensorType]) -> tuple[Value, ...]:
    """Their values, copied where they have another layout."""
    memory, values = tracer.memory, list[Value]()
    for tensor, type in zip(tensors, types, strict=True):
        if (value := memory.read(tensor)).type != type:
            memory.write(copy := memory.new_tensor(memory.emit(prims.EMPTY, (), type)), value)
            value = memory.read(copy)
        values.append(value)
    return tuple(values)


def traced_body(
    tracer: Tracer, step: Step, carries: Sequence[Tensor], sequences: Sequence[Tensor]
) -> tuple[Body, list[Tensor]] | None:
    """Also gives the tensors that it takes from outside. None if the caller must unroll it, which also gives any error
    of the body's in the usual way."""
    failure = tracer.failure
    try:
        body, shared = _trace_body(tracer, step, carries, sequences)
    except Exception:
        tracer.failure = failure
        return None
    return body, taken_in(tracer, shared)


def taken_in(tracer: Tracer, tensors: Iterable[Tensor]) -> list[Tensor]:
    """Lets a body that is being traced see the operands of a loop inside it."""
    return [torch.ops.aten.alias(tensor) if tracer.preview.is_in_body else tensor for tensor in tensors]


def _trace_body(
    tracer: Tracer, step: Step, carries: Sequence[Tensor], sequences: Sequence[Tensor]
) -> tuple[Body, list[Tensor]]:
    closure, first_node = _Closure(tracer), torch_compat.next_sequence_number()
    with torch_compat.no_function_modes():
        states = [leaf(tracer, type_of(carry).densified(), True) for carry in carries]
        elements = [leaf(tracer, element_type(type_of(item)), item.requires_grad) for item in sequences]
    with recording_apart(tracer) as nodes:
        with closure:
            outputs = step([*states], [*elements])
        with torch_compat.no_function_modes():
            new_carries, results = ([*map(closure.swap, tensors)] for tensors in outputs)
    body = Body(states, elements, [inner for _, inner in closure.leaves.values()], new_carries, results, nodes)
    with torch_compat.no_function_modes():
        if not (_is_closed(tracer, body, first_node) and _fits(body)):
            raise NotALoop
    return body, [outer for outer, _ in closure.leaves.values()]


def _fits(body: Body) -> bool:
    pairs = zip(body.carries, body.new_carries, strict=True)
    are_alike = all((old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device) for old, new in pairs)
    return are_alike and all(type_of(tensor).numel != 0 for tensor in (*body.inputs, *body.results))


def _is_closed(tracer: Tracer, body: Body, first_node: int) -> bool:
    """It writes none of its inputs, has no effect but RNG ops, and neither reads nor differentiates anything else."""
    roots = {tracer.memory.storage(tensor).root for tensor in body.inputs}
    is_pure = all(
        node.results and node.op.startswith(("aten.", "prim.")) and node.op != prims.CALL for node in body.nodes
    )
    if not (is_pure and roots.isdisjoint(producers(body.nodes)) and roots.issuperset(free_values(body.nodes))):
        return False
    edges = filter(None, map(edge_of, (*body.new_carries, *body.results)))
    _, ends = walk([*edges], lambda edge: is_leaf(edge) or torch_compat.sequence_number(edge.node) < first_node)
    return {*ends} <= {*map(edge_of, body.inputs)}


def gradients_of(
    tracer: Tracer, tangents: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """`tangents` has pairs of an output and its tangent. In grad mode the gradients can be differentiated."""
    pairs = [pair for pair in tangents if pair[0].requires_grad]
    wanted = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    if not (pairs and wanted):
        return [None] * len(inputs)
    outputs, seeds = zip(*pairs, strict=True)
    with torch_compat.no_autocast():
        found = torch.autograd.grad(outputs, wanted, seeds, True, torch.is_grad_enabled(), allow_unused=True)
    by_input = dict(zip(map(id, wanted), found, strict=True))
    return [by_input.get(id(tensor)) for tensor in inputs]
