"""Reads the pointwise work behind a tensor of attention's scores as a subgraph on one tile of it."""

from typing import Any

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Origin, Scalar, Value
from foregrad.ir.sizes import Scope
from foregrad.ir.types import Shape, TensorType, broadcast_strides
from foregrad.operators.terms import Builder
from foregrad.passes.provenance import Place, Provenance

BLOCK = 64  # queries and keys in a tile, as in native/c/attention_formula.h
MAX_NODES = 48


class TileFunction:
    """Each place has the scores' shape: the batch, the heads, the queries and the keys."""

    def __init__(self, places: Provenance, shape: Shape, origin: Origin, device: str) -> None:
        self.places, self.shape, self.builder, scope = places, shape, Builder(origin, device), Scope()
        self.tile = scope.symbol("tile_rows", BLOCK), scope.symbol("tile_columns", BLOCK)
        self.inputs: dict[Value, Place] = {}  # what each of the body's stands for
        self.sources: list[Node] = []  # the graph's nodes that the body stands for
        self.known: dict[Place, Value] = {}

    def maker(self, place: Place) -> Node | None:
        """The primitive to take into the body. Otherwise the place is an input."""
        raise NotImplementedError

    def constant(self, value: Value) -> Scalar | None:
        """The number that fills it, to take into the body."""
        return None

    def body(self, result: Value) -> Graph:
        return Graph((*self.inputs,), (*self.builder.nodes,), (result,))

    def part_of(self, value: Value, strides: Shape) -> Value:
        place = self.places.place_of(value)._replace(shape=self.shape, strides=strides)
        if place not in self.known:
            node = self.maker(place)
            is_pointwise = node and node.op in prims.POINTWISE - {prims.CHECK, prims.IOTA} and place.offset == 0
            dims = is_pointwise and _dims_of(place)
            self.known[place] = self._computed(node, dims) if node and dims else self.input(place)
        return self.known[place]

    def input(self, place: Place) -> Value:
        shape = tuple(size if stride else 1 for size, stride in zip(self.tile, place.strides[2:], strict=True))
        self.inputs[part := Value(place.root.type._replace(shape=shape, strides=(shape[1], 1)))] = place
        return part

    def _computed(self, node: Node, dims: list[tuple[int, Any]]) -> Value:
        def operand(value: Value) -> Value | Scalar:
            steps = (*broadcast_strides(value.type, node.output.type.shape), 0)
            return self.constant(value) or self.part_of(value, tuple(steps[dim] * count for dim, count in dims))

        self.sources.append(node)
        return self.emit(node.op, node.with_inputs(operand).args, node.output.type)

    def emit(self, op: str, args: tuple[Any, ...], like: TensorType) -> Value:
        return self.builder.emit(op, args, like._replace(shape=self.tile, strides=(self.tile[1], 1))).value


def numbers_in(body: Graph) -> tuple[Scalar, ...]:
    return tuple(item for node in body.nodes for item in node.args if isinstance(item, Scalar))


def _dims_of(place: Place) -> list[tuple[int, Any]] | None:
    """For each of its dimensions: which of its root's it walks, and how many steps at a time."""
    whole, walked = [*zip(*place.root.type[:2], strict=True)], [*zip(place.shape, place.strides, strict=True)]
    counts: list[Any] = [1] * 4
    (batch, batch_stride), (heads, head_stride), *_ = walked
    if head_stride and batch_stride == heads * head_stride and (batch * heads, head_stride) in whole:
        walked[:2], counts[0] = [(batch * heads, head_stride)] * 2, heads
    if not all(dim in whole for dim in walked if dim[1]):
        return None
    return [(whole.index(dim) if dim[1] else -1, count) for dim, count in zip(walked, counts, strict=True)]
