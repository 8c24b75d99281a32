"""Turns a sum of shallow matrix products into one deep product, of their operands joined.

That is the gradient of a weight which a loop uses in each time step. Each term alone would write a whole matrix.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value, live_nodes
from foregrad.ir.types import TensorType, dense_strides
from foregrad.targets import has_kernels

MIN_TERMS = 3
MAX_DEPTH = 1024  # more would gain little, and keep more operands alive


class _Sum(NamedTuple):
    """Of `rest` and of the products. All lie in memory alike, though some may be seen transposed."""

    products: tuple[Node, ...]
    rest: Value | None


def join_summed_matmuls(graph: Graph) -> Graph:
    """`graph` must be simplified. If it changes, it must be simplified again."""
    if sum(map(_is_shallow, graph.nodes)) < MIN_TERMS:
        return graph
    uses = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.inputs)])
    sums: dict[Value, _Sum] = {}
    absorbed: set[Value] = set()
    for node in graph.nodes:
        parts = {value: sums[value] for value in node.inputs if value in sums and uses[value] == 1}
        parts = {value: own for value, own in parts.items() if sum(map(_depth, own.products)) < MAX_DEPTH}
        if own := _sum_of(node, parts):
            sums[node.output] = own
            absorbed.update(parts)
    ends = {value: own for value, own in sums.items() if value not in absorbed and len(own.products) >= MIN_TERMS}
    if not ends:
        return graph
    nodes = [
        part
        for node in graph.nodes
        for part in ([node] if ends.keys().isdisjoint(node.outputs) else _joined(ends[node.output], node))
    ]
    return replace(graph, nodes=tuple(live_nodes(nodes, graph.outputs)))


def _depth(product: Node) -> int:
    return product.args[0].type.shape[1]


def _is_shallow(node: Node) -> bool:
    """Whether its operands are smaller than its result."""
    if node.op != "aten.mm.default" or not all(has_kernels(value.type) for value in node.inputs):
        return False
    sizes = (*node.output.type.shape, _depth(node))
    return all(isinstance(size, int) for size in sizes) and sizes[2] * (sizes[0] + sizes[1]) < sizes[0] * sizes[1]


def _sum_of(node: Node, parts: dict[Value, _Sum]) -> _Sum | None:
    if _is_shallow(node):
        return _Sum((node,), None)
    if not parts or node.op not in ("prim.add", prims.VIEW):
        return None
    type = node.output.type
    if node.op == prims.VIEW:
        source, offset = node.args
        is_transposed = type == source.type._replace(shape=source.type.shape[::-1], strides=source.type.strides[::-1])
        return parts[source] if is_transposed and offset == 0 and not parts[source].rest else None
    if len(node.inputs) != 2 or any(value.type != type for value in node.inputs):
        return None
    first, second = (parts.get(value, _Sum((), value)) for value in node.inputs)
    return None if first.rest and second.rest else _Sum(first.products + second.products, first.rest or second.rest)


def _joined(own: _Sum, node: Node) -> list[Node]:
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

    left = transposed(stacked([transposed(product.args[0]) for product in own.products]))
    right = stacked([product.args[1] for product in own.products])
    total = emit(prims.VIEW, (emit("aten.mm.default", (left, right), own.products[0].output.type), 0), node.output.type)
    op, args = ("prim.add", (own.rest, total)) if own.rest else (prims.VIEW, (total, 0))
    return [*nodes, Node(op, args, node.outputs, node.origin)]
