"""Computes a node of a scan's body for all time steps at once."""

from collections.abc import Container, Mapping
from typing import Any

from foregrad.ir import prims
from foregrad.ir.dot import Dot
from foregrad.ir.graph import Node, Value
from foregrad.ir.scan import stacked_type
from foregrad.ir.types import TensorType
from foregrad.operators.terms import Builder, Term


def can_vectorize(node: Node, same: Container[Value] = ()) -> bool:
    """`same` are values that never change."""
    if node.op == prims.VIEW:
        return node.output.type.dtype == node.args[0].type.dtype
    if node.op == prims.DOT:
        dot, dtype = Dot(*node.args), node.output.type.dtype  # an addend that is added apart would round it twice
        return not dot.addend or dtype == dtype.computed_in or _has_same_bias(dot, same)
    return node.op in prims.FUSABLE and node.output.type.is_dense


def _has_same_bias(dot: Dot, same: Container[Value]) -> bool:
    return not dot.is_batched and dot.is_linear and dot.addend in same and dot.right in same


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
        elif node.op == prims.DOT:
            term = self._dot(Dot(*node.args), stacked_type(type, self.length))
        elif node.op in prims.REDUCTIONS:
            args = self.over_time(node.args[0]).value, tuple(dim + 1 for dim in node.args[1])
            term = self.emit(node.op, args, stacked_type(type, self.length))
        else:
            call = node.with_inputs(lambda value: self.same.get(value) or self.over_time(value, len(type.shape)).value)
            term = self.emit(node.op, call.args, stacked_type(type, self.length))
        self.stacked[node.output] = term.value

    def _dot(self, dot: Dot, type: TensorType) -> Term:
        left, addend = self.over_time(dot.left), dot.addend
        if dot.is_batched:
            result = _joined(left).dot(_joined(self.over_time(dot.right)))
        elif dot.right not in self.same:
            result = left.dot(self.over_time(dot.right))
        elif addend and _has_same_bias(dot, self.same):
            result, addend = _joined(left).dot(Term(self, self.same[dot.right]), Term(self, self.same[addend])), None
        else:
            result = _joined(left).dot(Term(self, self.same[dot.right]))
        result = result.reshape(type.shape)
        result = result + self.over_time(addend, len(type.shape) - 1) if addend else result
        return self.emit(prims.COPY, (result.value,), type)

    def summed_matmul(self, node: Node) -> Term:
        """Over all time steps, as one whose K is that much longer."""
        left, right = map(self.over_time, node.inputs)
        return _joined(left.swapped()).swapped().dot(_joined(right))


def _joined(term: Term) -> Term:
    """With time and the next dimension as one."""
    (length, size, *shape), (step, stride, *strides) = term.type[:2]
    if size == 1 or step == size * stride:
        return term.view((length * size, *shape), (step if size == 1 else stride, *strides))
    return term.reshape((length * size, *shape))
