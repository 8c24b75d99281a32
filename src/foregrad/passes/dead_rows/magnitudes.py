"""The row-wise operators, each with a bound on its result that a program computes from its largest operands.

While all bounds are moderate, each value is finite, and so is each derivative that a zero gradient is multiplied by.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.sizes import Size, Undecided
from foregrad.ir.types import FLOAT32
from foregrad.operators.terms import Builder, Term
from foregrad.passes.dead_rows.rows import has_all_rows
from foregrad.passes.provenance import Place, Provenance

LARGEST, SMALLEST_EPS = 1e36, 1e-13  # both leave room for rounding
_DTYPES = "bfloat16", "float32", "float64"
SQUARES, MEAN_SQUARE, INVERSE_NORM = range(3)


class Magnitude(NamedTuple):
    most: Term
    least: float = -math.inf
    norm: tuple[int, Value] | None = None  # how far it has come on the way to normalising that value's rows


class _Bounds:
    def __init__(self, places: Provenance, builder: Builder) -> None:
        self.places, self.builder = places, builder
        self.known, self.measured, self.limited = dict[Value, Magnitude](), dict[Place, Term](), list[Term]()

    def number(self, number: Size | float) -> Term:
        return self.builder.full((), number, FLOAT32)

    def of(self, item: Any) -> Magnitude:
        if isinstance(item, int | float) and abs(item) < LARGEST:
            return Magnitude(self.number(abs(item)), item)
        if not isinstance(item, Value):
            raise Undecided("how large that number is")
        place = self.places.place_of(item)
        if place.root in self.known:
            return self.known[place.root] if has_all_rows(place) else self.known[place.root]._replace(norm=None)
        if (maker := self.places.made_by.get(place.root)) and maker.op == "aten.bernoulli_.float":
            return Magnitude(self.number(1))
        if place not in self.measured:
            largest = Term(self.builder, item).widened().apply("abs").reduce("amax", None)
            self.measured[place] = largest.reshape(()).to(FLOAT32)
        return Magnitude(self.measured[place])

    def rows_of(self, item: Any) -> Value | None:
        place = self.places.place_of(item) if isinstance(item, Value) else None
        return place.root if place and has_all_rows(place) else None

    def add(self, a: Any, b: Any) -> Magnitude:
        first, second = self.of(a), self.of(b)
        is_eps = first.norm and first.norm[0] == MEAN_SQUARE and second.least >= 0
        return Magnitude(first.most + second.most, first.least + second.least, first.norm if is_eps else None)

    def multiply(self, a: Any, b: Any) -> Magnitude:
        first, second = self.of(a), self.of(b)
        if (
            second.norm == (INVERSE_NORM, self.rows_of(a))
            and self.rows_of(b)
            and a.type.shape[:-1] == b.type.shape[:-1]
        ):
            return Magnitude(self.number(a.type.shape[-1]).apply("sqrt"))
        return Magnitude(first.most * second.most)

    def divide(self, a: Value, b: Any) -> Magnitude:
        if not (isinstance(b, int | float) and abs(b) > SMALLEST_EPS):
            raise Undecided("how small the divisor is")
        return Magnitude(self.of(a).most / abs(b))

    def power(self, x: Value, exponent: Any) -> Magnitude:
        most, root = self.of(x).most, self.rows_of(x)
        if exponent not in (2, 3):
            raise Undecided("whether the power has a derivative")
        return (
            Magnitude(most * most, 0, (SQUARES, root) if root else None)
            if exponent == 2
            else Magnitude(most * most * most)
        )

    def next_stage(self, x: Value, stage: int) -> tuple[int, Value] | None:
        norm = self.of(x).norm
        return (stage, norm[1]) if norm and norm[0] == stage - 1 else None

    def mean(self, x: Value, *_: Any) -> Magnitude:
        self.limited.append(self.of(x).most * self.number(x.type.shape[-1]))
        return self.of(x)._replace(norm=self.next_stage(x, MEAN_SQUARE))

    def inverse_root(self, x: Value) -> Magnitude:
        if (least := self.of(x).least) < SMALLEST_EPS:
            raise Undecided("whether it may divide by zero")
        return Magnitude(self.number(least**-0.5), 0, self.next_stage(x, INVERSE_NORM))

    def layer_norm(self, x: Value, shape: Any, weight: Value | None, bias: Value | None, eps: Any) -> Magnitude:
        if not (isinstance(eps, float) and eps >= SMALLEST_EPS):
            raise Undecided("whether it may divide by zero")
        width = self.number(x.type.shape[-1])
        self.limited.append(self.power(x, 2).most * width * 4)
        return Magnitude(width.apply("sqrt") * self.of(weight or 1).most + self.of(bias or 0).most)

    def gate(self, x: Value) -> Magnitude:
        """GELU's approximation cubes its operand."""
        self.limited.append(self.power(x, 3).most)
        return Magnitude(self.of(x).most)

    def matmul(self, *operands: Value) -> Magnitude:
        *bias, left, right = (self.of(value).most for value in operands)
        return Magnitude(sum(bias, left * right * self.number(operands[-1].type.shape[0])))


_FAMILIES: dict[str, Callable[..., Magnitude]] = {
    "add.Tensor add.Scalar": _Bounds.add,
    "sub.Tensor sub.Scalar": lambda bounds, a, b: Magnitude(bounds.add(a, b).most),
    "mul.Tensor mul.Scalar": _Bounds.multiply,
    "div.Tensor div.Scalar": _Bounds.divide,
    "pow.Tensor_Scalar": _Bounds.power,
    "mean.dim": _Bounds.mean,
    "rsqrt.default": _Bounds.inverse_root,
    "native_layer_norm.default": _Bounds.layer_norm,
    "gelu.default silu.default": _Bounds.gate,
    "mm.default addmm.default": _Bounds.matmul,
    "tanh.default sigmoid.default": lambda bounds, x: bounds.of(x)._replace(most=bounds.number(1), least=-1, norm=None),
    "relu.default neg.default": lambda bounds, x: Magnitude(bounds.of(x).most),
    "_log_softmax.default": lambda bounds, x, *_: Magnitude(bounds.of(x).most * 2 + 100),
    "clone.default _to_copy.default": _Bounds.of,
}
_RULES = {f"aten.{op}": rule for ops, rule in _FAMILIES.items() for op in ops.split()} | {prims.COPY: _Bounds.of}


def is_row_wise(node: Node) -> bool:
    if node.op not in _RULES or not node.inputs or "alpha" in node.kwargs or "beta" in node.kwargs:
        return False
    if any(value.type.dtype.name not in _DTYPES for value in (*node.inputs, *node.results)):
        return False
    last = len(node.inputs[0].type.shape) - 1
    if node.op == "aten.native_layer_norm.default":
        return last > 0 and len(node.args[1]) == 1
    if node.op == "aten.mean.dim":
        return node.args[1:] in (((-1,), True), ((last,), True))
    return (
        node.args[1] in (-1, last)
        if node.op == "aten._log_softmax.default"
        else "Scalar" not in node.op or len(node.args) == 2
    )


def are_moderate(nodes: Iterable[Node], places: Provenance, builder: Builder) -> Term:
    """One truth, from values that the nodes do not make. A comparison with NaN is false."""
    bounds = _Bounds(places, builder)
    for node in nodes:
        result = _RULES[node.op](bounds, *node.args)
        bounds.limited.append(result.most)
        bounds.known |= dict.fromkeys(node.results, Magnitude(bounds.number(math.inf))) | {node.results[0]: result}
    return functools.reduce(operator.and_, (most <= LARGEST for most in (*bounds.measured.values(), *bounds.limited)))
