"""Any pointwise change of attention's scores, such as soft-capping or ALiBi, and the change of their gradient."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Scalar, Value
from foregrad.ir.sizes import Formula, Undecided
from foregrad.ir.types import FLOAT32, Shape, dense_strides
from foregrad.passes.decompose import decompose
from foregrad.passes.provenance import Place, Provenance
from foregrad.passes.tile_functions import MAX_NODES, TileFunction

MAX_DEPTH = 16
Bound = tuple[float, float]  # a magnitude is at most the first times that of the scores, plus the second
_OF_SCORES, ZERO = (1.0, 0.0), (0.0, 0.0)
UNBOUNDED = 0.0, 1.7e38  # half of the largest float32, so only a fill with the lowest one or with -inf hides a score
_SQUASHING = frozenset({"prim.tanh", "prim.sigmoid", "prim.erf", "prim.sin", "prim.cos"})


class Change(NamedTuple):
    """Its body takes a tile of the scores, then one of their gradient if it changes that, and then the operands."""

    body: Graph
    operands: Sequence[Place]
    bound: Bound | None  # on its result, for finite scores and a gradient of zeros


class Primitives(Provenance):
    """It sees a node of ATen's as the primitives that it will be, if those are all pointwise."""

    def __init__(self, made_by: dict[Value, Node]) -> None:
        super().__init__(made_by)
        self.originals = made_by

    def expanded(self, value: Value) -> Value:
        """The root of its memory, after that has been decomposed."""
        node = self.made_by.get(root := self.place_of(value).root)
        if (
            node
            and node.op not in prims.ALL
            and not (node.ordered or node.writes or node.body)
            and len(node.outputs) == 1
        ):
            parts = decompose(Graph((*dict.fromkeys(node.inputs),), (node,), (root,))).nodes
            if all(part.op in prims.POINTWISE - {prims.CHECK} or part.op == prims.VIEW for part in parts):
                self.made_by.update((part.output, part) for part in parts)
                return self.expanded(value)
        return root

    def behind(self, value: Value) -> Iterator[Value]:
        """Those of its size that it is computed from element by element, the nearest first."""
        level, seen = [self.expanded(value)], set[Value]()
        for _ in range(MAX_DEPTH):
            level = [root for root in dict.fromkeys(level) if root not in seen and root.type.numel == value.type.numel]
            seen.update(level)
            yield from level
            nodes = [node for node in map(self.made_by.get, level) if node and node.op in prims.POINTWISE]
            level = [self.expanded(operand) for node in nodes for operand in node.inputs]


class _Reader(TileFunction):
    places: Primitives

    def __init__(self, places: Primitives, shape: Shape, like: Node, late: Collection[Value]) -> None:
        super().__init__(places, shape, like.origin, like.output.type.device)
        self.late = late

    def part_of(self, value: Value, strides: Shape) -> Value:
        self.places.expanded(value)
        return super().part_of(value, strides)

    def constant(self, value: Value) -> Scalar | None:
        """Under `vmap`, as in `flex_attention`, torch makes tensors of numbers."""
        node = self.places.made_by.get(self.places.expanded(value))
        if not (node and node.op == prims.COPY and node.output.type.dtype == value.type.dtype == FLOAT32):
            return None
        source = node.args[0]
        number = source if isinstance(source, Scalar) else self.constant(source)
        return number if number and number.dtype == FLOAT32 else None

    def is_ready(self, value: Value) -> bool:
        return value not in self.late and (value in self.places.originals or value not in self.places.made_by)

    def maker(self, place: Place) -> Node | None:
        is_vector = not (place.strides[2] and place.strides[3])
        return None if is_vector and self.is_ready(place.root) else self.places.made_by.get(place.root)


def change_of(
    result: Value, given: Sequence[Value], shape: Shape, places: Primitives, late: Collection[Value] = ()
) -> Change | None:
    """`result` and those `given` are dense. Values that are `late` do not exist yet when the kernel runs."""
    reader = _Reader(places, shape, places.made_by[given[0]], late)
    strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, dense_strides(shape), strict=True))
    for value in given:
        place = Place(value, 0, shape, strides)
        reader.known[place] = reader.input(place)
    try:
        part = reader.part_of(result, strides)
    except (Undecided, RecursionError):
        return None
    body = reader.body(reader.emit(prims.COPY, (part,), part.type))
    operands = [*reader.inputs.values()][len(given) :]
    if len(reader.sources) > MAX_NODES or not all(reader.is_ready(p.root) and p.root not in given for p in operands):
        return None
    bounds = dict(zip(body.inputs[: len(given)], (_OF_SCORES, ZERO), strict=False))
    return Change(body, operands, _bound(body, bounds))


def bound_of_changes(changes: Sequence[Any], is_filled: bool) -> Bound | None:
    """A hidden tile is skipped only if its changed scores stay hidden, and its gradient of zeros stays zeros."""
    forward, *derivative = [bound for _, _, bound in changes] or [_OF_SCORES]
    bound = forward or (UNBOUNDED if is_filled else None)
    return bound if derivative in ([], [ZERO]) else None


def _bound(body: Graph, bounds: dict[Value, Bound]) -> Bound | None:
    for node in body.nodes:
        known = [_constant(item) if isinstance(item, Scalar) else bounds.get(item) for item in node.args]
        operands = [bound for bound in known[node.op == prims.WHERE :] if bound]
        is_known = node.output.type.dtype == FLOAT32 and len(operands) == len(known) - (node.op == prims.WHERE)
        if is_known and (bound := _bound_of(node, operands)) and max(bound) < 1e6:
            bounds[node.output] = bound
    return bounds.get(body.outputs[0])


def _constant(number: Scalar) -> Bound | None:
    return None if isinstance(number.value, Formula) or not math.isfinite(number.value) else (0.0, abs(number.value))


def _bound_of(node: Node, operands: list[Bound]) -> Bound | None:
    slopes, offsets = zip(*operands, strict=True)
    if node.op in (prims.COPY, prims.WHERE, "prim.neg", "prim.abs", "prim.maximum", "prim.minimum"):
        return max(slopes), max(offsets)
    if node.op in ("prim.add", "prim.sub"):
        return sum(slopes), sum(offsets)
    if node.op == "prim.mul" and 0 in slopes:
        return slopes[0] * offsets[1] + slopes[1] * offsets[0], offsets[0] * offsets[1]
    if node.op == "prim.div" and isinstance(node.args[1], Scalar) and offsets[1]:
        return slopes[0] / offsets[1], offsets[0] / offsets[1]
    return (0.0, 1.0) if node.op in _SQUASHING else None
