"""Attention's sinks: a further column of scores that takes part in the softmax, and is then dropped.

The graphs are first spelt without that column, so that they match as any attention does. The kernel knows nothing of
sinks, as all that they do is scale each row of its result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Node, Origin, Value, producers
from foregrad.ir.types import BOOL, FLOAT32, DType, Shape, TensorType, dense_strides
from foregrad.operators.attention import SINK_GRADIENT, SOFTMAX_WITH_SINKS
from foregrad.passes.attention_sites import SOFTMAX, SOFTMAX_BACKWARD, Site, is_plain
from foregrad.passes.provenance import Place, Provenance, is_flat


class _Narrow(NamedTuple):
    """What stands for the columns of a wide value."""

    keys: Value
    sinks: Value | None = None


class Sinks:
    def __init__(self, forward: Sequence[Node]) -> None:
        self.weights: dict[Value, Value] = {}  # by the wide softmax
        self.made_by = producers(forward)
        self.forward = self._narrowed(forward, {}, self._softmax)

    def backward(self, nodes: Sequence[Node], sites: Sequence[Site]) -> list[Node]:
        fused = {site.weights.base for site in sites if site.sinks}
        if not fused:
            return [*nodes]
        self.made_by |= producers(nodes)
        narrow = {wide: _Narrow(weights) for wide, weights in self.weights.items() if weights in fused}
        return self._narrowed(nodes, narrow, self._gradient)

    def _narrowed(
        self, nodes: Sequence[Node], narrow: dict[Value, _Narrow], rule: Callable[[Node, Any], list[Node]]
    ) -> list[Node]:
        """The wide nodes stay, for whatever else reads them."""
        places, changed, names = Provenance(self.made_by), list[Node](), dict[Value, Value]()

        def rename(value: Value) -> Value:
            if value not in names and (place := places.place_of(value)).root in narrow:
                names[value] = _columns(place, narrow[place.root], changed) or value
            return names.get(value, value)

        for node in nodes:
            is_reader = narrow and node.op != prims.VIEW and not node.writes
            changed.append(node.with_inputs(rename) if is_reader else node)
            changed += rule(node, narrow)
        return changed

    def _maker(self, value: Any, op: str) -> Node | None:
        node = self.made_by.get(value) if isinstance(value, Value) else None
        return node if node and node.op == op and "alpha" not in node.kwargs else None

    def _softmax(self, node: Node, narrow: dict[Value, _Narrow]) -> list[Node]:
        if node.op != SOFTMAX or not (is_plain(node.output) and _is_last(node.args[1], node.output)):
            return []
        joined = self._maker(self._without_maximum(node.args[0]), "aten.cat.default")
        if not (
            joined and len(joined.args) == 2 and len(joined.args[0]) == 2 and _is_last(joined.args[1], node.output)
        ):
            return []
        scores, sinks = joined.args[0]
        if not is_plain(scores) or sinks.type.shape[-1:] != (1,) or sinks.type.dtype != FLOAT32:
            return []
        self.weights[node.output] = weights = Value(scores.type)
        narrow[node.output] = _Narrow(weights)
        return [Node(SOFTMAX_WITH_SINKS, (scores, -1, sinks), (weights,), node.origin)]

    def _without_maximum(self, scores: Value) -> Value:
        """Subtracting each row's changes no softmax."""
        if not (difference := self._maker(scores, "aten.sub.Tensor")):
            return scores
        whole, level = difference.args
        maximum = self._maker(level, "aten.max.dim")
        is_of_rows = maximum and maximum.args[0] is whole and _is_last(maximum.args[1], whole)
        return whole if is_of_rows and level.type.shape == (*whole.type.shape[:-1], 1) else scores

    def _gradient(self, node: Node, narrow: dict[Value, _Narrow]) -> list[Node]:
        if node.op == "aten.add.Tensor" and node.args[0] in narrow and narrow[node.args[0]].sinks:
            if self._is_of_maximum(*node.args[1::-1]) and node.output.type == node.args[0].type and not node.kwargs:
                narrow[node.output] = narrow[node.args[0]]
            return []
        if node.op != SOFTMAX_BACKWARD or not (is_flat(node.output) and _is_last(node.args[2], node.output)):
            return []
        if node.args[1] not in narrow or not (padded := self._maker(node.args[0], "aten.slice_backward.default")):
            return []
        weights, (given, _, dim, start, _, step) = narrow[node.args[1]].keys, padded.args
        if given.type.shape != weights.type.shape or not _is_last(dim, weights) or (start, step) != (0, 1):
            return []
        parts = narrow[node.output] = _Narrow(Value(weights.type), _dense((*weights.type.shape[:-1], 1), weights))
        pairs = (SOFTMAX_BACKWARD, parts.keys), (SINK_GRADIENT, parts.sinks)
        return [Node(op, (given, weights, *node.args[2:]), (result,), node.origin) for op, result in pairs]

    def _is_of_maximum(self, term: Any, gradient: Value) -> bool:
        """That one is the sum over a row of the softmax's gradient, which is zero."""
        scatter = self._maker(term, "aten.scatter.src")
        total = scatter and self._maker(scatter.args[3], "aten.sum.dim_IntList")
        negated = total and self._maker(total.args[0], "aten.neg.default")
        blank = scatter and self._maker(scatter.args[0], prims.COPY)
        fill = blank and self._maker(blank.args[0], "aten.full.default")
        is_blank = (fill and fill.args[1] == 0) or (scatter and self._maker(scatter.args[0], "aten.zeros.default"))
        is_of_rows = total and len(total.args[1]) == 1 and _is_last(total.args[1][0], gradient)
        return bool(negated and negated.args[0] is gradient and is_of_rows and is_blank)


def _is_last(dim: Any, value: Value) -> bool:
    return dim in (-1, len(value.type.shape) - 1)


def _dense(shape: Shape, beside: Value, dtype: DType = FLOAT32) -> Value:
    return Value(TensorType(shape, dense_strides(shape), dtype, beside.type.device))


def _columns(place: Place, narrow: _Narrow, nodes: list[Node]) -> Value | None:
    """A view of the narrow value, if the place has all rows of the keys' columns or of the sinks'."""
    *rows, width = place.root.type.shape
    for part, offset in [(narrow.keys, 0), *([(narrow.sinks, width - 1)] if narrow.sinks else [])]:
        for outer in (*rows,), (math.prod(rows[:-1]), rows[-1]):
            shape = (*outer, part.type.shape[-1])
            wide = Provenance({}).place_of(Value(TensorType(shape, dense_strides((*outer, width)), FLOAT32)))
            wide, type = wide._replace(root=place.root, offset=offset), _dense(shape, part).type
            if place == wide.transposed:
                type = type._replace(shape=place.shape, strides=(*type.strides[:-2], *type.strides[:-3:-1]))
            if place in (wide, wide.transposed):
                nodes.append(Node(prims.VIEW, (part, 0), (Value(type),)))
                return nodes[-1].output
    return None


class _Calls(list[Node]):
    def __init__(self, origin: Origin, out: Value) -> None:
        self.origin, self.out, self.column = origin, out, (*out.type.shape[:3], 1)

    def __call__(self, op: str, *args: Any, into: Value | None = None, dtype: DType = FLOAT32) -> Value:
        name = op if op.startswith("prim.") else f"aten.{op}"
        self.append(Node(name, args, (into or _dense(self.column, self.out, dtype),), self.origin))
        return self[-1].output

    def view(self, root: Value, offset: int, strides: Shape) -> Value:
        return self(prims.VIEW, root, offset, into=Value(self.out.type._replace(shape=self.column, strides=strides)))


def with_sinks(site: Site, out: Value, statistics: Value, origin: Origin) -> list[Node]:
    """Defines the site's results from those of attention without its sinks, in the safe form."""
    assert site.sinks
    # The backward then keeps the sinks, from which another variant of it could compute the wide softmax again.
    emit, (given, share) = _Calls(origin._replace(is_transient=True), out), site.sinks
    strides = given.type.strides
    sinks = emit.view(given, 0, strides if len(strides) == 4 else (strides[0], 0, *strides[1:]))
    level, inverse = (emit.view(statistics, offset, statistics.type.strides) for offset in (0, 1))
    sees_none = emit("eq.Scalar", inverse, 0, dtype=BOOL)
    largest = emit("masked_fill.Scalar", level, sees_none, -math.inf)
    rest = emit("log.default", emit("masked_fill.Scalar", inverse, sees_none, 1))
    spoilt = emit("add.Tensor", sinks, emit("mul.Scalar", emit("relu.default", sinks), 0))  # +inf gives NaN
    lead = emit("sub.Tensor", emit("sub.Tensor", largest, spoilt), rest)  # a huge level would absorb the rest
    kept = emit("sigmoid.default", lead)
    emit("sigmoid.default", emit("neg.default", lead), into=share)
    emit("cat.default", (level, emit("mul.Tensor", inverse, kept)), 3, into=site.statistics)
    return [*emit, Node("aten.mul.Tensor", (out, kept), (site.out,), origin)]


def gradient_of_sinks(site: Site, out: Value, grad_out: Value, like: Node) -> list[Node]:
    """In place of a SINK_GRADIENT."""
    assert site.sinks
    emit = _Calls(like.origin, out)
    products = emit("mul.Tensor", out, grad_out, into=Value(out.type.densified()))
    gradient = emit("mul.Tensor", emit("sum.dim_IntList", products, (3,), True), site.sinks[1])
    emit("neg.default", emit(prims.VIEW, gradient, 0, into=Value(like.output.type)), into=like.output)
    return emit
