"""The `.grad` of the caller's tensors: the guard checks those that were read, and each call assigns the new ones."""

import operator
from typing import Any

from torch import Tensor

from foregrad import torch_compat
from foregrad.passes.failures import may_give_up
from foregrad.state.inputs import Inputs
from foregrad.state.reads import Line
from foregrad.state.rebuild import Rebuilder


class Gradients:
    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self.reads, self.tracer = inputs, inputs.reads, inputs.tracer
        # By the identity of each tensor.
        self.first: dict[int, Tensor | None] = {}
        self.assigned: dict[int, tuple[Tensor, Tensor | None]] = {}
        self.dropped_at: dict[int, int] = {}  # how many operators had been recorded when it was first assigned
        self.leaves: dict[int, Tensor] = {}

    @property
    def are_used(self) -> bool:
        return bool(self.first or self.assigned)

    def get(self, real: Tensor) -> Tensor | None:
        if id(real) in self.assigned:
            return self.assigned[id(real)][1]
        if id(real) not in self.first:
            name, path = self.inputs.name_of(real), self.reads.path_of(real)
            self.first[id(real)] = self.reads.found(f"{name}.grad", f"{path}.grad", real.grad)
        return self.first[id(real)]

    def set(self, real: Tensor, gradient: Tensor | None) -> None:
        self.inputs.name_of(real)
        self.dropped_at.setdefault(id(real), len(self.tracer.memory.nodes))
        self.assigned[id(real)] = real, gradient

    def accumulates_plainly(self, real: Tensor) -> bool:
        self.inputs.name_of(real)
        self.leaves[id(real)] = real
        is_plain = torch_compat.accumulates_plainly(real)
        if not is_plain:  # so that a call without them is traced again
            self.reads.require(f"not {self._check([real])}", _HOOKS)
        return is_plain

    def _check(self, leaves: Any) -> str:
        return f"{self.reads.bind(PlainLeaves())}({', '.join(map(self.inputs.name_of, leaves))})"

    def guard(self) -> list[Line]:
        return [Line(self._check(self.leaves.values()), _HOOKS)] if self.leaves else []

    def assignments(self, rebuilder: Rebuilder) -> list[Line]:
        lines = []
        for identity, (real, gradient) in self.assigned.items():
            before = self.first.get(identity, real)
            if self.inputs.original(gradient, is_compared=False) is not before:
                text = f"{self.inputs.name_of(real)}.grad = {rebuilder.expression(gradient)}"
                lines.append(Line(text, f"{self.reads.path_of(real)}.grad", False))
        return lines

    def releases(self) -> list[str]:
        """Statements that drop old gradients before the program runs, as `zero_grad` would have by then."""
        nodes = self.tracer.recordings[0]
        risk = next((position for position, node in enumerate(nodes) if may_give_up(node)), len(nodes))
        return [
            f"{self.inputs.name_of(real)}.grad = None"
            for identity, (real, gradient) in self.assigned.items()
            if (old := self.first.get(identity)) is not None
            and old is not gradient
            and id(old) not in self.tracer.lifted
            and self.dropped_at[identity] <= risk
        ]


_grad_dtype = operator.attrgetter("grad_dtype")
_HOOKS = "the hooks that see a gradient accumulate"


class PlainLeaves:
    """Looking for hooks is slow, so it is done only for other tensors, or after some hook was registered."""

    def __init__(self) -> None:
        self.checked: Any = None

    def __call__(self, *leaves: Tensor) -> bool:
        facts = [*map(id, leaves), *map(_grad_dtype, leaves)]
        if (torch_compat.hooks_ever_registered(), facts) != self.checked:
            if not all(map(torch_compat.accumulates_plainly, leaves)):
                return False
            self.checked = torch_compat.hooks_ever_registered(), facts
        return True
