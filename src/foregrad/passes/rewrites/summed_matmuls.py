"""Turns a sum of matmuls with a small K into one matmul, of their operands joined.

That is the gradient of a weight which a loop uses in each time step. Each term alone would write a whole matrix.
"""

from typing import NamedTuple

from foregrad.ir import prims
from foregrad.ir.dot import is_bare_matmul
from foregrad.ir.graph import Node, Value
from foregrad.ir.types import BFLOAT16, FLOAT32, TensorType, dense_strides
from foregrad.passes.rewriter import Context, rewrites

MIN_TERMS = 3
MAX_K = 1024  # more would gain little, and keep more operands alive


class _Sum(NamedTuple):
    """Of `rest` and of the matmuls. All lie in memory alike, though some may be seen transposed."""

    matmuls: tuple[Node, ...]
    rest: Value | None


@rewrites("prim.add", prims.VIEW, prims.COPY)
def join_summed_matmuls(node: Node, context: Context) -> list[Node] | None:
    terms = context.analysis(_whole_sums).get(node.output)
    return _joined(terms, node) if terms else None


def _whole_sums(context: Context) -> dict[Value, _Sum]:
    if sum(map(_is_shallow, context.graph.nodes)) < MIN_TERMS:
        return {}
    sums: dict[Value, _Sum] = {}
    absorbed: set[Value] = set()
    for node in context.graph.nodes:
        parts = {value: sums[value] for value in node.inputs if value in sums and context.uses[value] == 1}
        parts = {value: terms for value, terms in parts.items() if sum(map(_k, terms.matmuls)) < MAX_K}
        if terms := _sum_of(node, parts):
            sums[node.output] = terms
            absorbed.update(parts)
    return {value: terms for value, terms in sums.items() if value not in absorbed and len(terms.matmuls) >= MIN_TERMS}


def _k(matmul: Node) -> int:
    return matmul.args[0].type.shape[1]


def _is_shallow(node: Node) -> bool:
    """Whether its operands are smaller than its result."""
    if not is_bare_matmul(node):
        return False
    sizes = (*node.output.type.shape, _k(node))
    return all(isinstance(size, int) for size in sizes) and sizes[2] * (sizes[0] + sizes[1]) < sizes[0] * sizes[1]


def _sum_of(node: Node, parts: dict[Value, _Sum]) -> _Sum | None:
    if _is_shallow(node):
        return _Sum((node,), None)
    if not parts or node.op not in ("prim.add", prims.VIEW, prims.COPY):
        return None
    type = node.output.type
    if node.op == prims.COPY:  # bfloat16 has float32's range, so the sum overflows no sooner for being rounded last
        ((source, terms),) = parts.items()
        is_cast = type == source.type._replace(dtype=type.dtype) and type.dtype in (BFLOAT16, FLOAT32)
        return terms if is_cast and terms.matmuls[0].output.type.dtype == BFLOAT16 else None
    if node.op == prims.VIEW:
        source, offset = node.args
        is_transposed = type == source.type._replace(shape=source.type.shape[::-1], strides=source.type.strides[::-1])
        return parts[source] if is_transposed and offset == 0 and not parts[source].rest else None
    if len(node.inputs) != 2 or any(value.type != type for value in node.inputs):
        return None
    first, second = (parts.get(value, _Sum((), value)) for value in node.inputs)
    if len({matmul.output.type.dtype for matmul in first.matmuls + second.matmuls}) > 1:
        return None
    return None if first.rest and second.rest else _Sum(first.matmuls + second.matmuls, first.rest or second.rest)


def _joined(terms: _Sum, node: Node) -> list[Node]:
    """The nodes that define the output of `node` afresh."""
    nodes: list[Node] = []

    def emit(op: str, args: tuple[object, ...], type: TensorType) -> Value:
        nodes.append(Node(op, args, (Value(type),), node.origin))
        return nodes[-1].output

    def transposed(value: Value) -> Value:
        return emit(
            prims.VIEW, (value, 0), value.type._replace(shape=value.type.shape[::-1], strides=value.type.strides[::-1])
        )

    def stacked(pieces: list[Value]) -> Value:
        width, offsets = pieces[0].type.shape[1], [0]
        for piece in pieces:
            offsets.append(offsets[-1] + piece.type.numel)
        shape = offsets.pop() // width, width
        return emit(
            prims.ASSEMBLE,
            (tuple(pieces), tuple(offsets)),
            pieces[0].type._replace(shape=shape, strides=dense_strides(shape)),
        )

    left = transposed(stacked([transposed(matmul.args[0]) for matmul in terms.matmuls]))
    right = stacked([matmul.args[1] for matmul in terms.matmuls])
    total = emit(prims.DOT, (left, right, None), terms.matmuls[0].output.type)
    total = emit(prims.VIEW, (total, 0), node.output.type._replace(dtype=total.type.dtype))
    if terms.rest:
        wide = total.type._replace(dtype=total.type.dtype.computed_in)
        total = emit("prim.add", tuple(emit(prims.COPY, (part,), wide) for part in (terms.rest, total)), wide)
    return [*nodes, Node(prims.COPY, (total,), node.outputs, node.origin)]
