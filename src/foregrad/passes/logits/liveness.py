"""Finds the rows for which a tile's body is sure to give only zeros, as for a token that has no label.

Zero times an infinity is NaN. So a row is live unless its inputs are small enough for `bounds.py` to hold.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from foregrad.ir import prims
from foregrad.ir.dot import is_bare_matmul, matmul_of
from foregrad.ir.graph import Graph, Node, Scalar, Value, producers
from foregrad.ir.sizes import is_symbolic
from foregrad.ir.types import BOOL
from foregrad.operators.terms import Term
from foregrad.passes.logits.bounds import bounds_of, limit_for
from foregrad.passes.logits.rows import Rows

if TYPE_CHECKING:
    from foregrad.passes.logits.body import Body

Where: TypeAlias = Term | bool  # a column with a truth for each row
_KEEP_ZEROS = frozenset({prims.COPY, prims.VIEW, "prim.neg", "prim.abs", "prim.tanh", "prim.sum"})
_PRODUCTS = frozenset({"prim.mul", "prim.bitwise_and"})


def live_rows(graph: Graph, body: Body, rows_of_outputs: Sequence[Rows | None]) -> Term | None:
    """A column that is computed before the loop, or None if all rows are live. `graph` is the body without its sums."""
    zeros = _Zeros(graph, body)
    absent = (~body.membership(rows) if rows and rows.parent else False for rows in rows_of_outputs)
    is_dead = _all(_any([zeros.of(value), gone]) for value, gone in zip(graph.outputs, absent, strict=True))
    return None if isinstance(is_dead, bool) else ~_all([is_dead, *_are_small(graph, body)])  # type: ignore[return-value]


class _Zeros:
    def __init__(self, graph: Graph, body: Body) -> None:
        self.bound, self.made_by = bounds_of(graph), producers(graph.nodes)
        self.columns = {inner: Term(body.outer, outer) for inner, outer in body.cut.items() if inner.type.shape[1] == 1}
        self.known: dict[Value, Where] = {inner: column == 0 for inner, column in self.columns.items()}
        for node in graph.nodes:
            self.known[node.output] = self._find(node)

    def of(self, item: Value | Scalar) -> Where:
        """In which rows it is zero, or false."""
        return (
            not is_symbolic(item.value) and item.value == 0 if isinstance(item, Scalar) else self.known.get(item, False)
        )

    def _find(self, node: Node) -> Where:
        first, *others = node.args or cast(Any, [None])
        if node.op in _KEEP_ZEROS:
            return self.of(first)
        if node.op in ("prim.add", "prim.sub"):
            return _all(map(self.of, node.args))
        if node.op in _PRODUCTS or is_bare_matmul(node):
            return _any(self.of(one) for one, other in (node.args[:2], node.args[1::-1]) if self._is_finite(other))
        if node.op == "prim.div" and ((divisor := self.bound(others[0])).low > 0 or divisor.high < 0):
            return self.of(first) if divisor.is_finite else False
        if node.op == prims.WHERE:
            chosen, other = map(self.of, others)
            holds = self.columns.get(first, False)
            return _any([_all([chosen, other]), _all([self.of(first), other]), _all([holds, chosen])])
        if node.op == "prim.eq" and self._is_counter(first) and others[0] in self.columns:
            return self.columns[others[0]] < 0
        return False

    def _is_finite(self, item: Value | Scalar) -> bool:
        return (item.dtype if isinstance(item, Scalar) else item.type.dtype) == BOOL or self.bound(item).is_finite

    def _is_counter(self, item: Any) -> bool:
        return item in self.made_by and self.made_by[item].op == prims.IOTA


def _are_small(graph: Graph, body: Body) -> list[Term]:
    """What `bounds_of` assumes. A comparison with NaN is false."""
    limit, given = limit_for(graph), {**body.cut, **body.shared}
    read = {value for node in graph.nodes for value in node.inputs}
    sizes = {
        inner: Term(body.outer, outer).widened().apply("abs")
        for inner, outer in given.items()
        if inner in read and outer.type.dtype.is_float
    }
    largest = {inner: size.reduce("amax", 1 if inner in body.cut else None) for inner, size in sizes.items()}
    checks = [size <= limit for size in largest.values()]
    for node in graph.nodes:
        if matmul_of(node) and all(value in given for value in node.inputs):
            left, right, *addends = node.inputs
            checks.append(sum((largest[bias] for bias in addends), sizes[left].sum(1) * largest[right]) <= limit / 2)
    return checks


def _all(conditions: Iterable[Where]) -> Where:
    return _joined(conditions, "bitwise_and", True)


def _any(conditions: Iterable[Where]) -> Where:
    return _joined(conditions, "bitwise_or", False)


def _joined(conditions: Iterable[Where], function: str, neutral: bool) -> Where:
    listed = [condition for condition in conditions if condition is not neutral]
    if any(condition is (not neutral) for condition in listed):
        return not neutral
    terms: list[Any] = [*{id(term): term for term in listed}.values()]
    return functools.reduce(lambda a, b: a.apply(function, b), terms) if terms else neutral
