"""The carries that only add up matmuls and sums, as a weight's gradient does. They are computed after the loop."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from foregrad.ir import prims
from foregrad.ir.dot import is_bare_matmul
from foregrad.ir.graph import Node, Phase, Value, producers
from foregrad.ir.types import BFLOAT16, FLOAT32, DType
from foregrad.operators.terms import Term
from foregrad.passes.loops.vectorize import Vectorizer, can_vectorize


class Addend(NamedTuple):
    """What a carry gains in each time step: a linear function of contractions."""

    node: Node
    operands: Sequence["Addend"]  # none for a contraction

    @property
    def contractions(self) -> list[Node]:
        return [node for operand in self.operands for node in operand.contractions] or [self.node]

    @property
    def dtypes(self) -> set[DType]:
        return {self.node.output.type.dtype}.union(*(operand.dtypes for operand in self.operands))

    def total(self, outer: Vectorizer) -> Term:
        """Over all time steps."""
        node, type = self.node, self.node.output.type
        if self.operands:
            totals = {operand.node.output: operand.total(outer).value for operand in self.operands}
            return outer.emit(node.op, node.with_inputs(totals.__getitem__).args, type)
        if node.op == prims.DOT:
            return outer.summed_matmul(node)
        total = outer.over_time(node.args[0]).sum((0, *(dim + 1 for dim in node.args[1])))
        return outer.emit(prims.COPY, (total.reshape(type.shape).value,), type)


class Addends:
    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> None:
        self.made_by = producers(nodes)
        self.uses = Counter([*outputs, *(value for node in nodes for value in node.inputs)])

    def between(self, old: Value, new: Value) -> Addend | None:
        """If a carry's new value is its old one plus that, and nothing else in the body reads either."""
        after = self._casts_to(new)
        add = self.made_by.get(after[-1])
        if not (add and add.op == "prim.add" and len(add.inputs) == 2):
            return None
        for first, second in (add.inputs, add.inputs[::-1]):
            path = [*self._casts_to(first), *after]
            if old in path and all(self.uses[value] == 1 for value in path) and second.type.shape == old.type.shape:
                addend = self._addend(second)
                dtypes = {value.type.dtype for value in path}.union(addend.dtypes if addend else ())
                return addend if _may_round_once(old.type.dtype, dtypes, add.origin.phase) else None
        return None

    def _casts_to(self, value: Value) -> list[Value]:
        """The value, and then each that it is only a cast or a copy of."""
        node = self.made_by.get(value)
        is_cast = node and node.op == prims.COPY and node.inputs and node.args[0].type.shape == value.type.shape
        return [value, *self._casts_to(node.args[0])] if node and is_cast else [value]

    def _addend(self, value: Value) -> Addend | None:
        node = self.made_by.get(value)
        if not (node and can_vectorize(node)):
            return None
        if is_bare_matmul(node) or node.op == "prim.sum":  # each is smaller than what it is made from
            return Addend(node, ())
        operands = [*filter(None, map(self._addend, node.inputs))] if _is_linear(node) else []
        return Addend(node, operands) if operands and len(operands) == len(node.inputs) else None


def _is_linear(node: Node) -> bool:
    """Its sum over time is the same node on the sums of its operands."""
    return len(node.inputs) == 2 if node.op == "prim.add" else node.op in (prims.VIEW, prims.COPY, "prim.neg")


def _may_round_once(carry: DType, dtypes: set[DType], phase: Phase) -> bool:
    """A cast in each time step may truncate, and a total may not fit a type that each of its terms does.

    So only a gradient may pass through other types: the one that it is computed in, and bfloat16, which has float32's
    range.
    """
    allowed = {carry.computed_in}
    if phase is Phase.BACKWARD:
        allowed |= {carry, BFLOAT16} if carry == FLOAT32 else {carry}
    return carry.is_float and dtypes <= allowed
