"""Sizes: plain integers, or polynomials over symbols that are bound at run time."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

_DIVISIONS = {"//": operator.floordiv, "%": operator.mod}


@dataclass(frozen=True)
class _Division:
    """A quotient or remainder that does not simplify, kept whole as one factor."""

    sign: str
    dividend: Size
    divisor: Size

    def __str__(self) -> str:
        return f"(({self.dividend}) {self.sign} ({self.divisor}))"


_Factor: TypeAlias = str | _Division
_Term: TypeAlias = tuple[tuple[_Factor, ...], int]


@dataclass(frozen=True)
class SizeExpr:
    """A sum of products in normal form, so that `==` decides whether two polynomials are equal."""

    terms: tuple[_Term, ...]

    def __add__(self, other: Size) -> Size:
        return _normalize([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        return _normalize((f + g, a * b) for f, a in self.terms for g, b in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide("//", self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide("//", other, self)

    def __mod__(self, other: Size) -> Size:
        return _divide("%", self, other)

    def __rmod__(self, other: Size) -> Size:
        return _divide("%", other, self)

    def __repr__(self) -> str:
        products = ([str(scale)] * (scale != 1 or not factors) + [*map(str, factors)] for factors, scale in self.terms)
        return " + ".join("*".join(product) for product in products).replace("+ -", "- ")


Size: TypeAlias = int | SizeExpr


def symbol(name: str) -> SizeExpr:
    return SizeExpr((((name,), 1),))


def evaluate(size: Size, bindings: Mapping[str, int]) -> int:
    def value_of(factor: _Factor) -> int:
        if isinstance(factor, str):
            return bindings[factor]
        return _DIVISIONS[factor.sign](evaluate(factor.dividend, bindings), evaluate(factor.divisor, bindings))

    return sum(scale * math.prod(map(value_of, factors)) for factors, scale in _terms(size))


def _terms(size: Size) -> tuple[_Term, ...]:
    return size.terms if isinstance(size, SizeExpr) else (((), size),)


def _normalize(terms: Iterable[_Term]) -> Size:
    scales: Counter[tuple[_Factor, ...]] = Counter()
    for factors, scale in terms:
        scales[tuple(sorted(factors, key=str))] += scale
    kept = sorted((term for term in scales.items() if term[1]), key=lambda term: (-len(term[0]), [*map(str, term[0])]))
    return SizeExpr(tuple(kept)) if kept and kept[0][0] else scales[()]


def _divide(sign: str, dividend: Size, divisor: Size) -> Size:
    (common, step), *rest = _terms(divisor)
    if rest or any(scale % step or Counter(common) - Counter(factors) for factors, scale in _terms(dividend)):
        return SizeExpr((((_Division(sign, dividend, divisor),), 1),))
    if sign == "%":
        return 0
    return _normalize(
        (tuple((Counter(factors) - Counter(common)).elements()), scale // step) for factors, scale in _terms(dividend)
    )
