"""Shows a formula to torch as a `SymInt`, `SymFloat` or `SymBool`. Whatever torch then asks about it is assumed."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from foregrad import torch_compat
from foregrad.ir import sizes
from foregrad.ir.sizes import Formula

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OPEN_END = 2**63 - 1
_WRAPPERS: dict[type, Any] = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}


def to_torch(item: Any) -> Any:
    if isinstance(item, Formula):
        return _WRAPPERS[item.kind](_Node(item))
    return tuple(map(to_torch, item)) if type(item) is tuple and {*map(type, item)} - {int} else item


def from_torch(item: Any) -> Any:
    if isinstance(item, SYMBOLIC):
        return item.node.number
    return tuple(map(from_torch, item)) if isinstance(item, tuple) else item


def _method(function: Callable[..., Any]) -> Callable[..., _Node]:
    return lambda *nodes: _Node(function(*(node.number for node in nodes)))


def _opaque(template: str, kind: type) -> Callable[..., _Node]:
    return _method(lambda *numbers: sizes.apply(template, kind, *numbers))


def _extreme(function: Callable[[Any, Any], Any]) -> Callable[..., _Node]:
    """Between integers it is decided now, so that sizes stay polynomials."""

    def choose(a: Any, b: Any) -> Any:
        if float in (sizes.kind_of(a), sizes.kind_of(b)):
            return sizes.apply(f"{function.__name__}({{}}, {{}})", float, a, b)
        low, high = (b, a) if isinstance(b, int) else (a, b)
        low, high = (low, high) if low <= high else (high, low)
        return low if function is min else high

    return _method(choose)


def _power(base: Any, exponent: Any) -> Any:
    return math.prod([base] * exponent) if type(exponent) is int else sizes.apply("(({}) ** ({}))", int, base, exponent)


def _rounding(function: str) -> Callable[..., _Node]:
    return _method(lambda x: x if sizes.kind_of(x) is int else sizes.apply(f"{function}({{}})", int, x))


class _Node(torch_compat.SymNode):
    """torch's own class works on sympy expressions, at many times the cost."""

    shape_env = fx_node = None

    def __init__(self, number: Any) -> None:
        self.number, self.pytype = number, sizes.kind_of(number)
        self.constant = None if isinstance(number, Formula) else number

    add, sub, mul, mod = map(_method, (operator.add, operator.sub, operator.mul, operator.mod))
    neg, abs = _method(operator.neg), _method(operator.abs)
    floordiv = int_floordiv = _method(operator.floordiv)
    truediv = int_truediv = float_truediv = _method(operator.truediv)
    pow = float_pow = _opaque("math.pow({}, {})", float)
    pow_by_natural = _method(_power)
    sym_min, sym_max = _extreme(min), _extreme(max)
    floor, ceil, trunc = map(_rounding, ("math.floor", "math.ceil", "math.trunc"))
    clone = pos = _method(lambda x: x)
    sym_float = _opaque("float({})", float)
    is_integer = _opaque("({}).is_integer()", bool)
    lshift, rshift = _opaque("(({}) << ({}))", int), _opaque("(({}) >> ({}))", int)
    bitwise_and, bitwise_or, bitwise_xor = (_opaque(f"(({{}}) {sign} ({{}}))", int) for sign in "&|^")
    eq, ne = _method(lambda a, b: sizes.compare("==", a, b)), _method(lambda a, b: sizes.compare("!=", a, b))
    lt = _method(lambda a, b: sizes.compare("<", a, b))
    # Indexing asks this to skip a `:`, as it does for plain sizes. A slice would lay the gradient out anew.
    le = _method(lambda a, b: (type(b) is int and b == _OPEN_END) or sizes.compare("<=", a, b))
    gt, ge = _method(lambda a, b: sizes.compare("<", b, a)), _method(lambda a, b: sizes.compare("<=", b, a))
    sym_and = and_ = _method(lambda a, b: sizes.holds(a) and sizes.holds(b))
    sym_or = or_ = _method(lambda a, b: sizes.holds(a) or sizes.holds(b))
    sym_not = _method(lambda a: not sizes.holds(a))
    sym_ite = _method(lambda condition, a, b: a if sizes.holds(condition) else b)

    def round(self, digits: int | None = None) -> _Node:
        return _Node(sizes.apply("round({}, {})", int if digits is None else float, self.number, digits))

    def sym_sum(self, nodes: list[_Node]) -> _Node:
        return _Node(sum(node.number for node in nodes))

    def wrap_int(self, number: Any) -> _Node:
        return _Node(number)

    def guard_int(self, *place: Any) -> Any:
        return sizes.pin(self.number)

    def guard_bool(self, *place: Any) -> bool:
        return sizes.holds(self.number)

    wrap_float = wrap_bool = wrap_int
    int_ = guard_float = guard_int
    bool_ = expect_true = guard_size_oblivious = guard_or_false = guard_or_true = guard_bool

    def statically_known_true(self, *place: Any) -> bool:
        return self.number is True

    def maybe_as_int(self) -> Any:
        return self.constant if self.pytype is int else None

    def has_hint(self) -> bool:
        return True

    def is_nested_int(self) -> bool:
        return False

    is_constant = is_nested_int

    @property
    def expr(self) -> Any:
        """For code that asks whether it depends on data, as DTensor's choice of a sharding does."""
        return torch_compat.backed_symbol(str(self.number))

    @property
    def _hint(self) -> Any:
        return sizes.evaluate(self.number)

    def __repr__(self) -> str:
        return repr(sizes.pin(self.number) if self.pytype is float else self.number)

    str = __str__ = _graph_repr = __repr__


for _name in ("sqrt", "cos", "cosh", "sin", "sinh", "tan", "tanh", "asin", "acos", "atan", "log2"):
    setattr(_Node, f"sym_{_name}", _opaque(f"math.{_name}({{}})", float))
