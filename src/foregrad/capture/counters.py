"""The value of a counter that the function has advanced, such as an optimizer's count of steps.

It follows from the value when the call began, so no program has to stop and read it.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foregrad.capture.symbols import Reading
from foregrad.ir import prims, sizes
from foregrad.ir.graph import Phase, Value
from foregrad.symbolic import to_torch
from foregrad.tensor_types import to_torch_dtype, type_of

if TYPE_CHECKING:
    from foregrad.capture.tracer import Tracer

_EXACT = {torch.float32: 2**24, torch.float64: 2**53, torch.int64: 2**53}  # whole numbers up to these are not rounded
_COMPARISONS = {f"aten.{name}.Scalar": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class Counters:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.first: dict[tuple[torch.dtype, Any], Any] = {}  # the symbol of the first counter with each value

    def value(self, tensor: Tensor) -> Any:
        """None unless it is an input or a constant, to which only whole numbers were added, or compares one."""
        root = self.tracer.memory.storage(tensor).root
        if tensor.dim() or tensor.is_neg() or type_of(tensor) != root.type:
            return None
        return self._comparison(root) if tensor.dtype is torch.bool else self._count(root)

    def _comparison(self, result: Value) -> bool | None:
        """Of a counter with a whole number. The outcome is assumed."""
        node = next((node for node in reversed(self.tracer.memory.nodes) if result in node.outputs), None)
        if not (node and node.op in _COMPARISONS and type(node.args[1]) is int and abs(node.args[1]) <= 2**24):
            return None
        count = self._count(node.args[0])
        return None if count is None else bool(_COMPARISONS[node.op](to_torch(count), node.args[1]))

    def _count(self, root: Value) -> Any:
        tracer, dtype = self.tracer, to_torch_dtype(root.type.dtype)
        if dtype not in _EXACT or not tracer.reals or tracer.phase is not Phase.FORWARD:
            return None
        source, added = self._traced_back(root)
        position = next((at for at, known in enumerate(tracer.inputs) if known.value is source), None)
        if (real := tracer.constants.get(source) if position is None else tracer.reals[position]) is None:
            return None
        start, limit = real.item(), _EXACT[dtype] - added
        if not (0 <= start <= limit and start % 1 == 0):
            return None
        if position is None:
            return start + added
        symbol = tracer.symbols.read(Reading(position, "item"), start)
        # Counters that agree now are taken to stay in step, so that what follows from them is computed once.
        if (first := self.first.setdefault((dtype, start), symbol)) is not symbol:
            sizes.holds(sizes.compare("==", symbol, first))
        for sign, left, right in (("<=", 0, first), ("<=", first, limit), ("==", first % 1, 0)):
            sizes.holds(sizes.compare(sign, left, right))
        return first + added

    def _traced_back(self, value: Value) -> tuple[Value, int]:
        """Through copies and additions of whole numbers, with the sum of those."""
        total, constants = 0, self.tracer.constants
        for node in reversed(self.tracer.memory.nodes):
            if value not in node.outputs:
                continue
            is_sum = node.op == "aten.add.Tensor" and node.kwargs.get("alpha", 1) == 1
            if not (is_sum or node.op == prims.COPY) or getattr(node.args[0], "type", None) != value.type:
                break
            addend = node.args[1] if is_sum else 0
            addend = constants[addend].item() if isinstance(addend, Value) and addend in constants else addend
            if type(addend) not in (int, float) or addend < 0 or addend % 1:
                break
            value, total = node.args[0], total + int(addend)
        return value, total
