"""Runs a body on a GPU as a compiled program. One is built for each combination of dtypes and layouts, and takes
sizes and numbers at run time."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from foregrad.backends.program import execute
from foregrad.backends.source import SourceWriter
from foregrad.capture.overlap import overlaps_itself
from foregrad.capture.trace import Trace
from foregrad.errors import Unsupported
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value, free_values
from foregrad.jit.request import Request, Toolchain
from foregrad.jit.variant import with_capture
from foregrad.options import Options
from foregrad.passes.decompose import decompose, has_kernels
from foregrad.pipeline import program_of
from foregrad.runtime import trees
from foregrad.tensor_types import type_of
from foregrad.toolkit.table_formula import Formula, laid_out
from foregrad.torch_compat import dispatcher

MAX_PROGRAMS = 64  # for one operator
log = logging.getLogger(__name__)

# It takes a call's distinct tensors and its numbers, and gives None if it was built for other layouts.
Variant = Callable[[list[Any]], list[Tensor] | None]


class Programs:
    def __init__(self, formula: Formula) -> None:
        self.formula, self.count = formula, 0
        self.variants: dict[Hashable, list[Variant]] = {}
        self.refused: set[Hashable] = set()

    def run(self, values: Sequence[Any], out: Tensor | None = None) -> Any:
        """The result is `out` itself if the kernel could store it there."""
        if out is not None and not _may_store(values, out):
            out = None
        operands, slots = _take_apart(values if out is None else (*values, out))
        key = *slots, torch.get_default_dtype(), self.formula.reduces and _magnitude(operands)
        for variant in self.variants.get(key, ()):
            if results := variant(operands):
                break
        else:
            built = self._build(key, values, operands, slots)
            if not (results := built and built(operands)):
                return self._on_aten(values)
        if len(results) > 1:
            return tuple(results)
        return out if out is not None and results[0].data_ptr() == out.data_ptr() else results[0]

    def _on_aten(self, values: Sequence[Any]) -> Any:
        with dispatcher.without_autograd():
            return laid_out(self.formula(values), values)

    def _build(self, key: Hashable, values: Sequence[Any], operands: list[Any], slots: list[Any]) -> Variant | None:
        tensors = [item for item in operands if isinstance(item, Tensor)]
        if (
            key in self.refused
            or self.count >= MAX_PROGRAMS
            or not all(has_kernels(type_of(tensor)) for tensor in tensors)
        ):
            return None
        positions = [slot[0] if type(slot) is tuple else None for slot in slots]

        def body(*given: Any) -> Any:
            arguments = [value if at is None else given[at] for value, at in zip(values, positions, strict=False)]
            return laid_out(self.formula(arguments), arguments)

        target = positions[-1] if len(slots) > len(values) else None
        try:
            with dispatcher.as_at_top_level():
                variant = with_capture(_request(body, operands), lambda captured: _variant(captured.trace, target))
        except Unsupported as error:
            reason = str(error)
        else:
            self.count += 1
            self.variants.setdefault(key, []).append(variant)
            return variant
        self._on_aten(values)  # if the call itself is wrong this raises, and later calls are not held to blame
        log.info("%s runs on ATen for these arguments. %s", self.formula.entry.schema.name, reason)
        self.refused.add(key)
        return None


def _may_store(values: Sequence[Any], out: Tensor) -> bool:
    """The program takes its inputs to be apart in memory."""
    memory = out.untyped_storage().data_ptr()
    for value in values:
        if isinstance(value, Tensor) and value is not out and value.untyped_storage().data_ptr() == memory:
            return False
    return out.numel() > 0 and (out.is_contiguous() or not overlaps_itself(type_of(out)))


def _take_apart(values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Gives the operands, and for each value either its position among them and its kind, or else its text."""
    operands: list[Any] = []
    slots: list[Any] = []
    seen: dict[int, int] = {}
    for value in values:
        kind = type(value)
        if kind is float or (kind is int and abs(value) < 2**63):
            slots.append((len(operands), kind))
            operands.append(value)
        elif isinstance(value, Tensor):
            if (position := seen.setdefault(id(value), len(operands))) == len(operands):
                operands.append(value)
            slots.append((position, value.dtype, value.device, value.dim()))
        else:
            slots.append(repr(value))
    return operands, slots


def _magnitude(operands: list[Any]) -> tuple[int, int]:
    """A reduction is laid out for the sizes that it is first called with, so very different ones get another."""
    shape = max(
        (item.shape for item in operands if isinstance(item, Tensor)), key=torch.Size.numel, default=torch.Size()
    )
    return shape[:-1].numel().bit_length() // 6, shape[-1:].numel().bit_length() // 4


def _request(body: Callable[..., Any], operands: list[Any]) -> Request:
    stand_ins = tuple(item.detach() if isinstance(item, Tensor) else item for item in operands)
    arguments = trees.flatten((stand_ins, {}), tensors := list[Tensor](), numbers_vary=True)
    if len({tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu}) > 1:
        raise Unsupported("Its tensors are on several devices.")
    # Sizes that broadcasting lines up share a label.
    labels = [[*enumerate(tensor.shape, -tensor.dim())] for tensor in tensors]
    return Request(body, arguments, tensors, None, None, Options(), Toolchain(), labels)


def _variant(trace: Trace, target: int | None) -> Variant:
    """`target` is the position of the input that the result is meant for."""
    inputs, symbols = [info.input.value for info in trace.metadata.inputs], trace.symbols
    outputs = tuple(info.place[0] for info in trace.metadata.outputs if info.place and not info.place[1])
    if symbols.measured or [output.type for output in outputs] != [info.type for info in trace.metadata.outputs]:
        raise Unsupported("Its results depend on data, or are views.")
    graph, updates = decompose(replace(trace.forward, outputs=outputs)), {}
    if target is not None and len(outputs) == 1:
        home, result = inputs[target].type, outputs[0].type
        if home._replace(strides=result.strides) == result:
            store = Node(prims.COPY, outputs, (Value(home),))
            graph, updates = Graph(graph.inputs, (*graph.nodes, store), (store.output,)), {0: inputs[target]}
    read = {*free_values(graph.nodes, graph.outputs), *updates.values()}
    taken = [position for position, value in enumerate(inputs) if value in read]
    program = program_of(replace(graph, inputs=tuple(inputs[position] for position in taken)), updates).link()

    writer = SourceWriter()
    writer.lines.append("sizes = {}")
    for name, (position, method, dim) in symbols.readings.items():
        reading = (
            f"inputs[{position}].{method}({dim})" if dim is not None else f"{writer.bind(_item)}(inputs[{position}])"
        )
        writer.lines.append(f"{name} = {reading}")
    checks = [
        f"inputs[{position}].shape == {value.type.shape} and inputs[{position}].stride() == {value.type.strides}"
        for position, value in enumerate(inputs)
        if value.type.shape
    ]
    call = f"{writer.bind(execute)}({writer.bind(program)}, [{', '.join(f'inputs[{at}]' for at in taken)}], sizes)"
    writer.lines.append(f"if {' and '.join([*checks, *map(str, trace.conditions)]) or True}: return {call}")
    return writer.define("operator")


def _item(operand: Any) -> Any:
    return operand.item() if isinstance(operand, Tensor) else operand
