"""Sizes and other numbers that are known only at run time: formulas over symbols.

An integer formula is a polynomial in normal form, so `==` tells whether two are *always* equal. Any other question has
an answer only if it can be proved, or while a trace is recorded, which can go by the size hints and check later.
A formula's text is a Python expression, so generated code can quote it.
"""

from __future__ import annotations

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from numbers import Complex
from typing import Any, TypeAlias

from foregrad.ir.formula_text import reader

SYMBOL = re.compile(r"\b(?:s|rows)\d+\b")  # of a trace, or the height of a tile
FUNCTIONS = {"math": math, "inf": math.inf, "nan": math.nan}  # what code that quotes a formula needs in its scope
_COMPARISONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}

# A product of atoms, and its coefficient. An atom is a symbol, or the text of something that is no polynomial.
_Term: TypeAlias = tuple[tuple[str, ...], int]


class Undecided(Exception):
    """The answer depends on a number that is known only at run time."""


class Scope:
    """The symbols of one trace."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}  # in the call that is being compiled
        self.lowest: dict[str, int] = {}  # of the atoms for which a bound is known
        self.bounds: dict[str, int | None] = {}

    def symbol(self, name: str, value: Any, lowest: int | None = None) -> Formula:
        self.values[name] = value
        if lowest is not None:
            self.lowest[name] = lowest
        return self.atom(name, type(value))

    def atom(self, text: str, kind: type = int) -> Formula:
        return Formula((((text,), 1),), self, kind)

    def assume(self, condition: Formula) -> None:
        """Makes what is being compiled depend on a condition that holds for the size hints."""
        raise Undecided(str(condition))


def _arithmetic(sign: str, exact: Callable[[Any, Any], Any] | None = None) -> tuple[Callable[..., Any], ...]:
    def forward(left: Any, right: Any) -> Any:
        if not (isinstance(left, Formula | int | float) and isinstance(right, Formula | int | float)):
            return NotImplemented
        if exact and kind_of(left) is kind_of(right) is int:
            return exact(left, right)
        is_float = sign == "/" or float in (kind_of(left), kind_of(right))
        return apply(f"(({{}}) {sign} ({{}}))", float if is_float else int, left, right)

    return forward, lambda right, left: forward(left, right)


def _product(a: Size, b: Size) -> Size:
    return _normalize(((f + g, x * y) for f, x in terms_of(a) for g, y in terms_of(b)), a, b)


def _divide(dividend: Size, divisor: Size) -> tuple[Size, Any]:
    """A quotient, and the terms that do not divide."""
    (factors, scale), quotient, left = terms_of(divisor)[0], list[_Term](), dividend
    if not scale:
        raise ZeroDivisionError("integer division or modulo by zero")
    while term := next((t for t in terms_of(left) if t[1] and _divides((factors, scale), t)), None):
        quotient.append((tuple((Counter(term[0]) - Counter(factors)).elements()), term[1] // scale))
        left = left - _normalize(quotient[-1:], dividend, divisor) * divisor
    return _normalize(quotient, dividend, divisor), left


def _divides(divisor: _Term, term: _Term) -> bool:
    return not (term[1] % divisor[1] or Counter(divisor[0]) - Counter(term[0]))


def _floor_divide(dividend: Size, divisor: Size) -> Size:
    quotient, left = _divide(dividend, divisor)
    if left == 0:
        return quotient
    rest = apply("(({}) // ({}))", int, left, divisor)
    if isinstance(rest, Formula) and isinstance(divisor, int) and divisor > 0 and (bound := lowest(left)) is not None:
        rest.scope.lowest[rest.text] = bound // divisor
    return quotient + rest


def _remainder(dividend: Size, divisor: Size) -> Size:
    _, left = _divide(dividend, divisor)
    return left and apply("(({}) % ({}))", int, left, divisor)


class Formula:
    """It counts as true, since sizes and strides that are symbolic are never 0."""

    __slots__ = ("difference", "kind", "scope", "terms", "text")

    def __init__(self, terms: tuple[_Term, ...], scope: Scope, kind: type = int) -> None:
        self.terms, self.scope, self.kind = terms, scope, kind
        products = ([str(scale)] * (scale != 1 or not factors) + [*factors] for factors, scale in terms)
        self.text = " + ".join("*".join(product) for product in products).replace("+ -", "- ")
        self.difference: Formula | None = None  # of a condition: the integer that it says is 0, or the float it fixes

    __add__, __radd__ = _arithmetic("+", lambda a, b: _normalize([*terms_of(a), *terms_of(b)], a, b))
    __sub__, __rsub__ = _arithmetic("-", lambda a, b: a + b * -1)
    __mul__, __rmul__ = _arithmetic("*", _product)
    __floordiv__, __rfloordiv__ = _arithmetic("//", _floor_divide)
    __mod__, __rmod__ = _arithmetic("%", _remainder)
    __truediv__, __rtruediv__ = _arithmetic("/")

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return apply("abs({})", self.kind, self)

    def __lt__(self, other: Any) -> bool:
        return holds(compare("<", self, other)) if _is_number(other) else NotImplemented

    def __le__(self, other: Any) -> bool:
        return holds(compare("<=", self, other)) if _is_number(other) else NotImplemented

    def __gt__(self, other: Any) -> bool:
        return holds(compare("<", other, self)) if _is_number(other) else NotImplemented

    def __ge__(self, other: Any) -> bool:
        return holds(compare("<=", other, self)) if _is_number(other) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return self.text == other.text if isinstance(other, Formula) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.text)

    def __index__(self) -> int:
        return pin(self)

    def __float__(self) -> float:
        return float(pin(self))

    def __repr__(self) -> str:
        return self.text

    @property
    def symbols(self) -> set[str]:
        return set(SYMBOL.findall(self.text))


Size: TypeAlias = int | Formula
Values: TypeAlias = dict[str, Any] | None  # of the symbols in one call; None if there are none


def kind_of(number: Any) -> type:
    return number.kind if isinstance(number, Formula) else type(number)


def terms_of(size: Size) -> tuple[_Term, ...]:
    return size.terms if isinstance(size, Formula) else (((), size),)


def is_symbolic(item: Any) -> bool:
    """Whether it is a formula, or a tuple with one somewhere inside."""
    return any(map(is_symbolic, item)) if isinstance(item, tuple) else type(item) is Formula


def symbols_in(item: Any) -> set[str]:
    """Of a formula, or of those inside a tuple."""
    if isinstance(item, tuple):
        return {name for part in item for name in symbols_in(part)}
    return item.symbols if type(item) is Formula else set()


def evaluate(item: Any, values: Mapping[str, Any] | None = None) -> Any:
    """Puts numbers for the formulas in an item. Without `values` they are size hints, fit only for estimates."""
    if type(item) is Formula:
        return reader(item.text)(item.scope.values if values is None else values)
    if isinstance(item, tuple) and is_symbolic(item):
        return tuple.__new__(type(item), [evaluate(part, values) for part in item])
    return item


def apply(template: str, kind: type, *operands: Any) -> Any:
    """A Python expression with a `{}` for each operand, as one atom."""
    text = template.format(*map(repr, operands))
    scope = next((operand.scope for operand in operands if isinstance(operand, Formula)), None)
    return scope.atom(text, kind) if scope else reader(text)({})


def compare(sign: str, left: Any, right: Any) -> bool | Formula:
    """The answer if it is always the same, or else a condition."""
    if not (kind_of(left) is kind_of(right) is int):
        return apply(f"(({{}}) {sign} ({{}}))", bool, left, right)
    test, difference = _COMPARISONS[sign], left - right
    if isinstance(difference, int):
        return test(difference, 0)
    low, negated_high = lowest(difference), lowest(-difference)
    if low is not None and (low > 0 or (low == 0 and sign == "<")):
        return test(1, 0)
    if negated_high is not None and (negated_high > 0 or (negated_high == 0 and sign == "<=")):
        return test(-1, 0)
    condition = apply(f"({{}} {sign} {{}})", bool, left, right)
    condition.difference = difference if sign in ("==", "!=") else None
    return condition


def holds(condition: bool | Formula) -> bool:
    if not isinstance(condition, Formula):
        return bool(condition)
    answer = bool(evaluate(condition))
    assumed = condition if answer else apply("(not {})", bool, condition)
    if condition.difference is not None:
        is_zero = evaluate(condition.difference) == 0
        assumed = apply("({} == 0)" if is_zero else "({} != 0)", bool, condition.difference)
        assumed.difference = condition.difference if is_zero else None
    condition.scope.assume(assumed)
    return answer


def equal(left: Any, right: Any) -> bool:
    """Unlike `==`, this asks about the size hints, and assumes the answer."""
    return left == right or holds(compare("==", left, right))


def exact_repr(item: Any) -> str:
    """Unlike `==` it tells 0.0 from -0.0, and finds a NaN equal to itself, though not to its negative."""
    text = repr(item)
    has_nan = "nan" in text and isinstance(item, Complex)
    return f"{text} {[math.copysign(1, part) for part in (item.real, item.imag)]}" if has_nan else text


def is_exactly(number: Formula, value: complex) -> Any:
    """The condition, which tells 0.0 from -0.0, and a real NaN from its negative."""
    text = f"(repr({{0}}) == '{value!r}')"
    if isinstance(value, float) and math.isnan(value):
        text = f"({text} & (math.copysign(1, {{0}}) == {math.copysign(1, value)}))"
    return apply(text, bool, number)


def pin(number: Any) -> Any:
    """The size hint, which is assumed from now on."""
    value = evaluate(number)
    if isinstance(number, Formula) and number.kind is not int:
        condition = is_exactly(number, value)
        condition.difference = number
        number.scope.assume(condition)
    else:
        equal(number, value)
    return value


def checker(conditions: Iterable[Formula]) -> Callable[[Any], bool]:
    """A function that tells whether all the conditions hold for some values of the symbols."""
    readers = [reader(condition.text) for condition in conditions]
    return (lambda values: all(read(values) for read in readers)) if readers else lambda values: True


def lowest(size: Size) -> int | None:
    """A bound from below, if one is evident."""
    if not isinstance(size, Formula):
        return size
    scope = size.scope
    if size.text not in scope.bounds:
        if any(atom not in scope.lowest for factors, _ in size.terms for atom in factors):
            return None
        # With each atom counted from its own bound, no term may be negative.
        shifted: Any = sum(
            math.prod((scope.atom(atom) + scope.lowest[atom] for atom in factors), start=scale)
            for factors, scale in size.terms
        )
        terms = dict(terms_of(shifted))
        constant = terms.pop((), 0)
        scope.bounds[size.text] = constant if all(scale > 0 for scale in terms.values()) else None
    return scope.bounds[size.text]


def _is_number(item: Any) -> bool:
    return isinstance(item, Formula | int | float)


def _normalize(terms: Iterable[_Term], *sources: Size) -> Size:
    scales: Counter[tuple[str, ...]] = Counter()
    for factors, scale in terms:
        scales[tuple(sorted(factors))] += scale
    kept = sorted((term for term in scales.items() if term[1]), key=lambda term: (-len(term[0]), term[0]))
    if not (kept and kept[0][0]):
        return scales[()]
    return Formula(tuple(kept), next(source.scope for source in sources if isinstance(source, Formula)))
