"""Runs a pointwise body as one loop in C, on the strided iterator. One is built for each combination of dtypes."""

import logging
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foregrad.backends.cpu.expressions import cast, held, literal
from foregrad.capture.symbols import Symbols
from foregrad.capture.trace import trace
from foregrad.capture.tracer import Tracer
from foregrad.errors import Unsupported
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Scalar, Value
from foregrad.passes.decompose import decompose, has_kernels
from foregrad.passes.simplify import simplify
from foregrad.pipeline import interpret
from foregrad.tensor_types import type_of
from foregrad.toolkit import elementwise
from foregrad.toolkit.elementwise import Loop
from foregrad.toolkit.table_formula import Formula, common_dtype, laid_out
from foregrad.torch_compat import dispatcher

MAX_LOOPS = 64  # for one operator
_NUMBERS = frozenset({int, float, complex})
log = logging.getLogger(__name__)


class Kernel(NamedTuple):
    fresh: Callable[..., Tensor]
    into: Callable[..., None]  # takes the output last
    operands: Callable[[Sequence[Any]], Sequence[Any]]  # picks them from the operator's arguments
    dtype: torch.dtype


class Loops:
    def __init__(self, formula: Formula) -> None:
        self.formula, self.kernels = formula, dict[Hashable, Kernel | None]()

    def run(self, values: Sequence[Any]) -> Any:
        if kernel := self.kernels.get(_key(values)) or self.kernel_for(values):
            return kernel.fresh(*kernel.operands(values))
        return laid_out(self.formula(values), values)

    def kernel_for(self, values: Sequence[Any]) -> Kernel | None:
        """None leaves the call to ATen."""
        key = _key(values)
        dtypes = {value.dtype for value in values if isinstance(value, Tensor)}
        if len(dtypes) != 1 or not dtypes.pop().is_floating_point:  # then promotion looks at more
            key += (torch.get_default_dtype(), *(value.dim() > 0 for value in values if isinstance(value, Tensor)))
        if key not in self.kernels and len(self.kernels) < MAX_LOOPS:
            self.kernels[key] = self._build(values)
        return self.kernels.get(key)

    def _build(self, values: Sequence[Any]) -> Kernel | None:
        try:
            loop, positions = loop_for(self.formula, values)
            operands: Any = (
                itemgetter(*positions) if len(positions) > 1 else itemgetter(slice(positions[0], positions[0] + 1))
            )
            return Kernel(*elementwise.operator(loop), operands, getattr(torch, loop.result.name))
        except Unsupported as error:
            log.info("%s runs on ATen for these arguments. %s", self.formula.entry.schema.name, error)
            return None


def _key(values: Sequence[Any]) -> tuple[Any, ...]:
    """A number may change from call to call. Anything else but a tensor is part of the loop."""
    key = []
    for value in values:
        kind = type(value)
        key.append(kind if kind in _NUMBERS else value.dtype if isinstance(value, Tensor) else repr(value))
    return tuple(key)


def loop_for(formula: Formula, values: Sequence[Any]) -> tuple[Loop, list[int]]:
    """The body is traced on small stand-ins, with each number as a tensor, and so goes the compiler's own way."""
    tensors = {position: value for position, value in enumerate(values) if isinstance(value, Tensor)}
    if (
        formula.reduces
        or not tensors
        or complex in map(type, values)
        or not all(has_kernels(type_of(tensor)._replace(shape=())) for tensor in tensors.values())
    ):
        raise Unsupported("It is not pointwise over real tensors.")
    is_mixed, common = len({tensor.dtype for tensor in tensors.values()}) > 1, common_dtype([*tensors.values()])
    dtypes = {int: torch.int64, float: torch.float64 if common.is_floating_point else torch.get_default_dtype()}
    with dispatcher.as_at_top_level():
        small = {
            at: torch.ones([2] * (tensor.dim() > 0 or not is_mixed), dtype=tensor.dtype, device="cpu")
            for at, tensor in tensors.items()
        }
        numbers = {
            at: torch.ones((), dtype=dtypes[type(value)], device="cpu")
            for at, value in enumerate(values)
            if type(value) in dtypes
        }
        stand_ins, tracer = small | numbers, Tracer(Symbols(enabled=False), {}, interpret)
        tracer.runs_users_code = False

        def traced() -> list[Tensor]:
            lifted = {position: tracer.lift(tensor) for position, tensor in stand_ins.items()}
            result = formula([lifted.get(position, value) for position, value in enumerate(values)], common)
            return [*result] if isinstance(result, tuple) else [result]

        graph = trace(tracer, traced, None).forward
        try:
            expected = formula([small.get(position, value) for position, value in enumerate(values)])
        except RuntimeError as error:  # such as x // (y - 1), which the real tensors may allow
            raise Unsupported(f"It fails on tensors of ones: {error}") from error
    graph = simplify(decompose(graph))
    read = {value for node in graph.nodes for value in node.inputs}
    # The iterator broadcasts over every operand, and ATen only over those that the body reads.
    if tracer.symbols.in_use or len(graph.outputs) != 1 or not read.issuperset(graph.inputs[: len(small)]):
        raise Unsupported("Its body branches on a number, has several results or leaves a tensor unread.")
    types = [value.type.dtype for value in graph.inputs]
    loop = Loop(
        tuple(types[: len(small)]),
        tuple(types[len(small) :]),
        graph.outputs[0].type.dtype,
        *_statements(graph, len(small)),
    )
    if getattr(torch, loop.result.name) != expected.dtype:
        raise Unsupported("A number would be promoted otherwise than in ATen.")
    return loop, [*stand_ins]


def _statements(graph: Graph, tensors: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those for each vector, and those that read only numbers."""
    names = {value: f"x{at}" if at < tensors else f"a{at - tensors}" for at, value in enumerate(graph.inputs)}
    statements, setup, varying = list[str](), list[str](), {*graph.inputs[:tensors]}
    for node in graph.nodes:
        varying.update(() if varying.isdisjoint(node.inputs) else node.results)
        if node.op == prims.VIEW:
            names[node.output] = names[node.args[0]]
            continue
        if node.op not in prims.POINTWISE - {prims.CHECK, prims.IOTA} or not has_kernels(node.output.type):
            raise Unsupported(f"{node.op} has no C form for it.")
        operands = [literal(item) if isinstance(item, Scalar) else names[item] for item in node.args]
        last: Scalar | Value = node.args[-1]
        source, target = last.dtype if isinstance(last, Scalar) else last.type.dtype, node.output.type.dtype
        call = f"{node.op.removeprefix('prim.')}_{held(source)}({', '.join(operands)})"
        names[node.output] = f"t{len(statements) + len(setup)}"
        text = cast(operands[0], source, target) if node.op == prims.COPY else call
        (statements if node.output in varying else setup).append(f"v{held(target)} {names[node.output]} = {text};")
    return (*statements, f"v{held(graph.outputs[0].type.dtype)} result = {names[graph.outputs[0]]};"), (*setup,)
