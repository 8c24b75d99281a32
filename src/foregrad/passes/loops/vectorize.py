"""Computes a node of a scan's body for all time steps at once."""

from collections.abc import Container, Mapping
from typing import Any

from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.scan import stacked_type
from foregrad.ir.types import dense_strides
from foregrad.operators.terms import Builder, Term

MM, ADDMM, BMM = "aten.mm.default", "aten.addmm.default", "aten.bmm.default"
MATMULS = frozenset({MM, ADDMM, BMM})


def can_vectorize(node: Node, same: Container[Value] = ()) -> bool:
    """`same` are values that never change."""
    if node.op == prims.VIEW:
        return node.output.type.dtype == node.args[0].type.dtype
    if node.op in MATMULS:
        dtype = node.output.type.dtype  # an addend that is added apart would round a narrow type twice
        rounds_once = node.op != ADDMM or dtype == dtype.computed_in or _is_linear_layer(node, same)
        return not node.kwargs and dtype.is_float and rounds_once
    return node.op in prims.FUSABLE and node.output.type.is_dense


def _is_linear_layer(node: Node, same: Container[Value]) -> bool:
    return node.op == ADDMM and len(node.args[0].type.shape) == 1 and node.args[0] in same and node.args[2] in same


class Vectorizer(Builder):
    """Each of the body's values is either in `same`, if it never changes, or in `stacked`, with time outermost."""

    def __init__(self, node: Node, length: Any, same: Mapping[Value, Value], stacked: Mapping[Value, Value]) -> None:
        super().__init__(node.origin, node.results[0].type.device)
        self.length, self.same, self.stacked = length, {**same}, {**stacked}

    def over_time(self, value: Value, rank: int = 0) -> Term:
        """With at least that rank, apart from time."""
        is_same = value in self.same
        term, padding = (
            Term(self, (self.same if is_same else self.stacked)[value]),
            max(rank - len(value.type.shape), 0),
        )
        step, *strides = (0, *term.type.strides) if is_same else term.type.strides
        return term.view((self.length, *[1] * padding, *value.type.shape), (step, *[0] * padding, *strides))

    def add(self, node: Node) -> None:
        self.origin, type = node.origin, node.output.type
        if node.op == prims.VIEW:
            root = self.over_time(node.args[0])
            term = root.view((self.length, *type.shape), (root.type.strides[0], *type.strides), node.args[1])
        elif node.op in MATMULS:
            term = self._matmul(node)
        elif node.op in prims.REDUCTIONS:
            args = self.over_time(node.args[0]).value, tuple(dim + 1 for dim in node.args[1])
            term = self.emit(node.op, args, stacked_type(type, self.length))
        else:
            call = node.with_inputs(lambda value: self.same.get(value) or self.over_time(value, len(type.shape)).value)
            term = self.emit(node.op, call.args, stacked_type(type, self.length))
        self.stacked[node.output] = term.value

    def _matmul(self, node: Node) -> Term:
        *addends, left, right = node.args
        if right in self.same and node.op != BMM:
            biases = [self.same[addends[0]]] if _is_linear_layer(node, self.same) else []
            product = self._product(
                ADDMM if biases else MM, _joined(self.over_time(left)), Term(self, self.same[right]), *biases
            )
            addends = [] if biases else addends
        else:
            first, second = (self.over_time(value) for value in (left, right))
            product = self._product(BMM, *(map(_joined, (first, second)) if node.op == BMM else (first, second)))
        type = stacked_type(node.output.type, self.length)
        result = product.reshape(type.shape)
        result = sum((self.over_time(addend, 2) for addend in addends), result)
        return self.emit(prims.COPY, (result.value,), type)

    def _product(self, op: str, left: Term, right: Term, *addends: Value) -> Term:
        shape = (*left.shape[:-1], right.shape[-1])
        type = left.type._replace(shape=shape, strides=dense_strides(shape))
        return self.emit(op, (*addends, left.value, right.value), type)

    def summed_matmul(self, node: Node) -> Term:
        """Of an `mm` over all time steps, as one whose K is that much longer."""
        left, right = map(self.over_time, node.args)
        left = _joined(left.swapped())
        return self._product(MM, left.swapped(), _joined(right))


def _joined(term: Term) -> Term:
    """With time and the next dimension as one."""
    (length, size, *shape), (step, stride, *strides) = term.type[:2]
    if size == 1 or step == size * stride:
        return term.view((length * size, *shape), (step if size == 1 else stride, *strides))
    return term.reshape((length * size, *shape))
