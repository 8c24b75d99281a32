"""Bounds each value of a tile's body, given that no input and no logit exceeds a limit."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Scalar, Value
from foregrad.ir.sizes import is_symbolic
from foregrad.ir.types import BOOL

MAX_WIDTH = 2**31
_LARGEST = {"float16": 65504.0}  # any other type reaches 1e38


class Bound(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    is_reached: bool = False  # each row has an element that equals `high`
    above: Value | None = None  # it is at least each element in that value's row
    is_peak: bool = False  # and equal to one of them

    @property
    def is_finite(self) -> bool:
        """One that is not may be NaN too."""
        return math.isfinite(self.low) and math.isfinite(self.high)


def limit_for(body: Graph) -> float:
    return 1e4 if any(node.output.type.dtype.name in _LARGEST for node in body.nodes) else 1e7


def bounds_of(body: Graph) -> Callable[[Value | Scalar], Bound]:
    limit = limit_for(body)
    known = {value: Bound(-limit, limit) if value.type.dtype.is_float else Bound() for value in body.inputs}

    def bound(item: Value | Scalar) -> Bound:
        if isinstance(item, Value):
            return known[item]
        is_unknown = is_symbolic(item.value) or math.isnan(item.value)  # `min` and `max` could drop a NaN
        return Bound() if is_unknown else Bound(float(item.value), float(item.value))

    for node in body.nodes:
        operands = [bound(item) for item in node.args if isinstance(item, Value | Scalar)]
        is_logits = node.op == prims.DOT and all(value in body.inputs for value in node.inputs)
        found = Bound(-limit, limit) if is_logits else _bound(node, operands)
        fits = max(-found.low, found.high) <= _LARGEST.get(node.output.type.dtype.name, 1e37)
        known[node.output] = found if fits and found.is_finite else Bound()
    return bound


def _bound(node: Node, operands: list[Bound]) -> Bound:
    if node.op == "prim.eq" and operands[0].is_finite and math.isinf(operands[1].low) and operands[1].low > 0:
        return Bound(0, 0)
    if node.output.type.dtype == BOOL:
        return Bound(0, 1)
    if node.op == prims.WHERE:
        condition, *choices = operands
        return choices[1] if not condition.high else Bound(min(c.low for c in choices), max(c.high for c in choices))
    rule = _RULES.get(node.op)
    return rule(node, *operands) if rule and all(operand.is_finite for operand in operands) else Bound()


def _span(*ends: float) -> Bound:
    return Bound(min(ends), max(ends))


def _copy(node: Node, x: Bound) -> Bound:
    is_exact = not node.inputs or node.output.type.dtype.computed_in == node.output.type.dtype
    is_exact &= all(value.type.dtype.itemsize <= node.output.type.dtype.itemsize for value in node.inputs)
    return x if is_exact else Bound(x.low - abs(x.low) / 100, x.high + abs(x.high) / 100)


def _add(node: Node, a: Bound, b: Bound) -> Bound:
    above = next((one.above for one, other in ((a, b), (b, a)) if one.above and other.low >= 0), None)
    return Bound(a.low + b.low, a.high + b.high, above=above)


def _subtract(node: Node, a: Bound, b: Bound) -> Bound:
    if b.above is not None and b.above is node.args[0]:
        return Bound(a.low - b.high, 0, b.is_peak)
    return Bound(a.low - b.high, a.high - b.low)


def _sum(node: Node, x: Bound) -> Bound:
    width = node.args[0].type.shape[1]
    count = width if isinstance(width, int) and node.args[1] == (1,) else MAX_WIDTH
    is_along_row = node.args[1] == (1,) and x.is_reached and x.low >= 0
    return Bound(x.high if is_along_row else min(x.low * count, 0), max(x.high * count, 0))


def _divide(node: Node, a: Bound, b: Bound) -> Bound:
    return _span(*(x / y for x in a[:2] for y in b[:2])) if b.low > 0 or b.high < 0 else Bound()


_RULES: dict[str, Callable[..., Any]] = {
    prims.COPY: _copy,
    prims.VIEW: lambda node, x: Bound(*x[:2]),
    "prim.add": _add,
    "prim.sub": _subtract,
    "prim.mul": lambda node, a, b: _span(*(x * y for x in a[:2] for y in b[:2])),
    "prim.div": _divide,
    "prim.neg": lambda node, x: Bound(-x.high, -x.low),
    "prim.abs": lambda node, x: Bound(0, max(-x.low, x.high)),
    "prim.maximum": lambda node, a, b: Bound(max(a.low, b.low), max(a.high, b.high)),
    "prim.minimum": lambda node, a, b: Bound(min(a.low, b.low), min(a.high, b.high)),
    "prim.tanh": lambda node, x: Bound(-1, 1),
    "prim.sigmoid": lambda node, x: Bound(0, 1),
    "prim.exp": lambda node, x: Bound(0, math.exp(min(x.high, 700)), x.is_reached and x.high == 0),
    "prim.log": lambda node, x: Bound(math.log(x.low), math.log(x.high)) if x.low > 1e-30 else Bound(),
    "prim.sum": _sum,
    "prim.amax": lambda node, x: Bound(x.low, x.high, above=node.args[0], is_peak=True),
}
