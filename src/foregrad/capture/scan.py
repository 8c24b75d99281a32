"""Records `prim.scan`, whose derivative is a scan in the other direction.

The forward stacks the values that the body's derivative reads. Under `create_graph` the derivative computes them again
from the carries' histories, which are differentiable, so it can be differentiated in its turn.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.loop_bodies import (
    Body,
    Step,
    conformed,
    gradients_of,
    leaf,
    recording_apart,
    taken_in,
    traced_body,
)
from foregrad.capture.placeholder import Placeholder
from foregrad.capture.tracer import Tracer
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Value, free_values, live_nodes, producers
from foregrad.ir.scan import Scan, element_type, stacked_type
from foregrad.ir.sizes import pin
from foregrad.symbolic import from_torch
from foregrad.targets import target_of
from foregrad.tensor_types import type_of

MIN_CHECKPOINTED = 16  # time steps. A memory plan can do more with fewer if they are unrolled


class Scanned(NamedTuple):
    carries: Sequence[Tensor]
    histories: Sequence[Tensor]
    results: Sequence[Tensor]


def can_scan(tracer: Tracer, tensors: Iterable[Any]) -> bool:
    """A checkpoint would replay its function outside the mode that brought it here, and so take other steps."""
    is_special = tracer.for_fx or tracer.is_recomputed or torch_compat.has_saved_tensor_hooks()
    if is_special or torch_compat.in_func_transform() or torch_compat.in_forward_mode():
        return False
    with torch_compat.no_function_modes():
        return all(
            type(tensor) is Placeholder and target_of(type_of(tensor).device).has_kernels and type_of(tensor).numel != 0
            for tensor in tensors
        )


def scan(
    tracer: Tracer, step: Step, carries: Sequence[Tensor], sequences: Sequence[Tensor], is_reversed: bool = False
) -> Scanned | None:
    """None if the caller must unroll it. Where time is checkpointed, it has no histories."""
    tracer.has_scans = True
    if tracer.checkpoints_time and torch.is_grad_enabled() and not tracer.preview.is_in_body:
        return _checkpointed(tracer, step, carries, sequences, is_reversed)
    return _scan(tracer, step, carries, sequences, is_reversed)


def _checkpointed(
    tracer: Tracer, step: Step, carries: Sequence[Tensor], sequences: Sequence[Tensor], is_reversed: bool
) -> Scanned | None:
    """A scan of scans, each about as long as there are of them. Only the carries between those are saved."""
    if (length := pin(from_torch(sequences[0].shape[0]))) < MIN_CHECKPOINTED:
        return None
    size, rest = math.isqrt(length), length % math.isqrt(length)

    def run(carries: Sequence[Tensor], sequences: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        loop = step, carries, sequences, is_reversed
        return (_scan(tracer, *loop) or unrolled(*loop))[::2]

    whole, last = (
        (slice(rest, None), slice(rest)) if is_reversed else (slice(length - rest), slice(length - rest, None))
    )
    chunks = [sequence[whole].unflatten(0, (-1, size)) for sequence in sequences]
    if not (done := _scan(tracer, run, carries, chunks, is_reversed, saves_residuals=False)):
        return None
    carries, results = done.carries, [result.flatten(0, 1) for result in done.results]
    if rest:
        carries, more = run(carries, [sequence[last] for sequence in sequences])
        results = [torch.cat(pair[:: -1 if is_reversed else 1]) for pair in zip(results, more, strict=True)]
    return Scanned(carries, (), results)


def _scan(
    tracer: Tracer,
    step: Step,
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    is_reversed: bool,
    saves_residuals: bool = True,
) -> Scanned | None:
    carries, sequences = taken_in(tracer, carries), taken_in(tracer, sequences)
    with torch_compat.no_function_modes():
        carries, sequences = tracer.placeholders((carries, sequences))
    if not can_scan(tracer, (*carries, *sequences)) or type_of(sequences[0]).shape[0] == 1:
        return None
    if not (traced := traced_body(tracer, step, carries, sequences)):
        return None
    failure, (body, shared) = tracer.failure, traced
    try:
        with torch_compat.no_function_modes():
            loop = _Loop(tracer, body, is_reversed, (*carries, *sequences, *shared), saves_residuals)
    except Exception:
        tracer.failure = failure
        return None
    with torch_compat.no_function_modes():
        return loop.apply()


def unrolled(step: Step, carries: Sequence[Tensor], sequences: Sequence[Tensor], is_reversed: bool = False) -> Scanned:
    """Without the histories."""
    order, rows = -1 if is_reversed else 1, []
    for elements in [*zip(*(sequence.unbind() for sequence in sequences), strict=True)][::order]:
        carries, row = step([*carries], [*elements])
        rows.append(row)
    return Scanned(carries, (), [torch.stack(column) for column in zip(*rows[::order], strict=True)])


class _Loop:
    def __init__(
        self, tracer: Tracer, body: Body, is_reversed: bool, inputs: Sequence[Tensor], saves_residuals: bool = True
    ) -> None:
        self.tracer, self.body, self.is_reversed, self.inputs = tracer, body, is_reversed, [*inputs]
        self.count, self.sequence_count = len(body.carries), len(body.elements)
        first, *others = (sequence.shape[0] for sequence in self._split(inputs)[1])
        if any(length != first for length in others):
            raise ValueError("the sequences have different lengths")
        self.length = type_of(inputs[self.count]).shape[0]
        self.drawn = [value for node in body.nodes if node.ordered for value in node.results]
        self.needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        self.residuals = (self._residuals() if saves_residuals else self.drawn) if self.needs_grad else []

    def _split(self, items: Sequence[Any]) -> tuple[Any, Any, Any]:
        middle = self.count + self.sequence_count
        return items[: self.count], items[self.count : middle], items[middle:]

    def _root(self, tensor: Tensor) -> Value:
        return self.tracer.memory.storage(tensor).root

    def _residuals(self) -> list[Value]:
        """What the first derivative reads of the body. Only a second one reads the other inputs, so they are copied:
        eager lets the caller overwrite them."""
        tracer, body = self.tracer, self.body
        with recording_apart(tracer) as nodes, torch.no_grad():
            outputs = (*body.new_carries, *body.results)
            tangents = [(output, leaf(tracer, type_of(output).densified(), False)) for output in outputs]
            gradients = [tracer.values(found) for found in gradients_of(tracer, tangents, body.inputs)]
        read, made = free_values(live_nodes(nodes, filter(None, gradients))), producers(body.nodes)
        for position, inner in enumerate(body.inputs[self.count :], self.count):
            if self._root(inner) not in read and type_of(self.inputs[position]).is_dense:
                self.inputs[position] = self.inputs[position].clone()
        return [value for value in dict.fromkeys([*self.drawn, *read]) if value in made and value.type.is_dense]

    def apply(self) -> Scanned:
        loop, count = self, self.count

        class Scan(torch.autograd.Function):
            """The loop is no attribute of its node, where its body's tensors would count as saved."""

            @staticmethod
            def forward(ctx: Any, *inputs: Tensor) -> Any:
                outputs, residuals = loop.record(inputs)
                inner = (*loop.body.new_carries, *loop.body.carries, *loop.body.results)
                pairs = zip(outputs, inner, strict=True)
                ctx.mark_non_differentiable(*(output for output, made in pairs if not made.requires_grad))
                ctx.set_materialize_grads(False)
                ctx.save_for_backward(*outputs[count : 2 * count], *inputs[count:], *residuals)
                return tuple(outputs)

            @staticmethod
            def backward(ctx: Any, *tangents: Tensor | None) -> Any:
                with torch_compat.no_function_modes():
                    return tuple(loop.differentiate(ctx.saved_tensors, tangents, ctx.needs_input_grad))

        outputs = Scan.apply(*self.inputs) if self.needs_grad else self.record(self.inputs)[0]
        self.inputs = []
        return Scanned(outputs[:count], outputs[count : 2 * count], outputs[2 * count :])

    def record(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The node's outputs, and apart from them the stacked residuals."""
        tracer, body, memory = self.tracer, self.body, self.tracer.memory
        types = [*map(type_of, body.carries), *(type_of(result).densified() for result in body.results)]
        with recording_apart(tracer) as last:
            values = (*conformed(tracer, (*body.new_carries, *body.results), types), *self.residuals)
        nodes = live_nodes([*body.nodes, *last], values)
        read = {*free_values(nodes, values)}
        carries, sequences, shared = self._split([*zip(map(self._root, body.inputs), inputs, strict=True)])
        sequences, shared = ([pair for pair in pairs if pair[0] in read] for pairs in (sequences, shared))
        graph = Graph(tuple(inner for inner, _ in (*carries, *sequences, *shared)), tuple(nodes), values)
        starts = conformed(tracer, inputs[: self.count], types[: self.count])

        def given(inner: Value, tensor: Tensor) -> Value:
            """Its type may say the same in another form."""
            value, time = memory.read(tensor), tensor.dim() - len(inner.type.shape)
            shape, strides = (self.length,)[:time] + inner.type.shape, value.type.strides[:time] + inner.type.strides
            return memory.emit(prims.VIEW, (value, 0), value.type._replace(shape=shape, strides=strides))

        others = (tuple(itertools.starmap(given, pairs)) for pairs in (sequences, shared))
        outputs = [Value(start.type) for start in starts]
        outputs += [Value(stacked_type(start.type, self.length + 1)) for start in starts]
        outputs += [Value(stacked_type(value.type, self.length)) for value in values[self.count :]]
        memory.nodes.append(Scan(graph, self.length, self.is_reversed, starts, *others).node(outputs, memory.origin))
        tensors: list[Tensor] = [*map(memory.new_tensor, outputs)]
        visible = len(tensors) - len(self.residuals)
        return tensors[:visible], tensors[visible:]

    def differentiate(
        self, saved: Sequence[Tensor], tangents: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        tracer, body, count, is_nested = self.tracer, self.body, self.count, torch.is_grad_enabled()
        histories, sequences, shared = self._split(saved[: len(wanted)])
        before, after = (slice(1, None), slice(-1))[:: 1 if self.is_reversed else -1]
        stacks = zip(self.residuals, saved[len(wanted) :], strict=True)
        residuals = {value: stack for value, stack in stacks if not is_nested or value in self.drawn}
        elements = [*body.carries, *body.elements, *map(tracer.memory.new_tensor, residuals)]
        sequences = [*(history[before] for history in histories), *sequences, *residuals.values()]

        def element_of(sequence: Tensor) -> Tensor:
            sequences.append(sequence)
            elements.append(leaf(tracer, element_type(type_of(sequence)), is_nested))
            return elements[-1]

        outputs = zip((*body.new_carries, *body.new_carries, *body.results), tangents, strict=True)
        seeded = {at for at in range(count) if tangents[at] is not None or tangents[count + at] is not None}
        moving = sorted(seeded.union(body.carries_behind(output for output, t in outputs if t is not None)))
        arriving = [(body.new_carries[at], tangents[count + at]) for at in moving]
        arriving = [(output, None if tangent is None else tangent[after]) for output, tangent in arriving]
        arriving += zip(body.results, tangents[2 * count :], strict=True)
        seeds = [(output, element_of(tangent)) for output, tangent in arriving if tangent is not None]
        states = [leaf(tracer, type_of(body.carries[at]), is_nested) for at in moving]
        seeds += zip((body.new_carries[at] for at in moving), states, strict=True)
        inputs = [tensor if at < count or wanted[at] else None for at, tensor in enumerate(body.inputs)]
        with recording_apart(tracer) as nodes:
            gradients: list[Any] = gradients_of(tracer, seeds, inputs)
            _, stacked, summed = (
                [at for at in part if gradients[at] is not None] for part in self._split(range(len(inputs)))
            )
            new = [torch.zeros_like(body.carries[at]) if gradients[at] is None else gradients[at] for at in moving]
            totals = [leaf(tracer, type_of(gradients[at]).densified(), is_nested) for at in summed]
            new += [total + gradients[at] for total, at in zip(totals, summed, strict=True)]
        results, nodes = [gradients[at] for at in stacked], [*body.computing_from(residuals), *nodes]
        derivative = Body([*states, *totals], elements, body.shared, new, results, nodes)
        given = [*(tangents[at] for at in moving), *[None] * len(totals)]
        starts = [
            torch.zeros_like(state) if t is None else t for state, t in zip(derivative.carries, given, strict=True)
        ]
        done = _Loop(tracer, derivative, not self.is_reversed, (*starts, *sequences, *shared)).apply()
        found = dict(zip((*moving, *summed, *stacked), (*done.carries, *done.results), strict=True))
        for at in moving:
            if (tangent := tangents[count + at]) is not None:
                found[at] = found[at] + tangent[-self.is_reversed]
        return [found.get(at) if is_wanted else None for at, is_wanted in enumerate(wanted)]
