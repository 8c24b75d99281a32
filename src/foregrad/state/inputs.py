"""Links the tracer's inputs to the guard: the tensors behind placeholders, and the numbers that vary."""

import re
from typing import Any

from torch import Tensor, nn

from foregrad import torch_compat
from foregrad.capture.inputs import is_traced
from foregrad.capture.numbers import disguised
from foregrad.capture.subclasses import is_wrapper
from foregrad.capture.symbols import Reading
from foregrad.capture.tracer import Tracer
from foregrad.errors import Unsupported
from foregrad.ir import sizes
from foregrad.state.guard import History
from foregrad.state.heap import Refusal
from foregrad.state.kinds import Kind, kind_of
from foregrad.state.numbers import as_tensor
from foregrad.state.reads import Line, Reads
from foregrad.symbolic import to_torch
from foregrad.tensor_types import type_of

_LEARNING_RATE = re.compile(r"\.param_groups\[\d+\]\['lr'\]#\d+$")  # a schedule may keep it level for a long time


class NeedsReferences(Unsupported):
    """The function cannot be given copies of its arguments' lists, dicts and objects."""


class Inputs:
    def __init__(self, tracer: Tracer, history: History, tensors: list[Tensor]) -> None:
        """`tensors` are those among the arguments."""
        self.tracer, self.history, self.tensors, self.reads = tracer, history, tensors, Reads(self._vary)
        self.copies: dict[int, Any] = {}  # the containers and objects among the arguments that were made anew
        self.first_journaled: int | None = None  # the number of the guard's lines before its first journaled call
        self.reads.arguments = self._argument_numbers

    # Arguments

    def argument(self, real: Tensor, placeholder: Tensor) -> Tensor:
        """What the function is given. One of a class of the user's keeps its methods, and is lifted when it is used."""
        if type(real) in (Tensor, nn.Parameter) or is_wrapper(real):
            return placeholder
        return self.original(placeholder, is_compared=False)

    def substitute(self, argument: Tensor, held: Tensor, placeholder: Any) -> None:
        """An export's argument takes the place of a tensor that the module `held`, which a list or a checkpoint's
        replay may still lead to. It makes no difference whether a call passes that very tensor."""
        self.tracer.lifted.setdefault(id(held), placeholder)
        self.reads.seen[self._argument(self._real(argument))] = None

    def used_identity(self, value: Any) -> None:
        if id(value) in self.copies:
            raise self.needs_references("asks which object one of its arguments is.")

    def needs_references(self, problem: str) -> Unsupported:
        return self.tracer.refuse(problem, kind=NeedsReferences)

    def original(self, value: Any, is_compared: bool = True) -> Any:
        """The caller's own tensor, if this one stands for it. For where only its identity counts."""
        self.used_identity(value)
        if kind_of(value) is not Kind.TENSOR or not is_traced(value):
            return value
        self.tracer.questions.identity |= is_compared
        if (expression := self._argument(real := self._real(value))) and expression not in self.reads.seen:
            self.reads.seen[expression] = self.reads.found(expression, "a tensor argument", real)
        return real

    def name_of(self, real: Tensor) -> str:
        """In the guard."""
        if real not in self.reads:
            self.original(self.tracer.lift(real), is_compared=False)
            self.reads.constant(real, "a tensor")
        return self.reads.names[id(real)]

    def _real(self, placeholder: Tensor) -> Tensor:
        pairs = zip(self.tracer.inputs, self.tracer.reals or (), strict=False)
        return next((real for added, real in pairs if added.tensor is placeholder), placeholder)

    def _argument(self, tensor: Tensor) -> str | None:
        return next(
            (f"tensors[{position}]" for position, argument in enumerate(self.tensors) if argument is tensor), None
        )

    # Numbers

    def _argument_numbers(self) -> dict[str, str]:
        reals, readings = self.tracer.reals or (), self.tracer.symbols.readings.items()
        found = {name: self._argument(reals[at]) for name, (at, method, _) in readings if method == "item" and reals}
        return {name: f"{argument}.item()" for name, argument in found.items() if argument}

    def _vary(self, path: str, value: Any, changes: bool) -> tuple[Tensor, Any] | None:
        tracer = self.tracer
        changes = changes or bool(_LEARNING_RATE.search(path))
        has_changed = self.history.has_changed(path, value) or (changes and type(value) is not int)
        if not (has_changed and tracer.symbols.enabled and tracer.reals is not None) or path in self.history.fixed:
            return None
        if type(value) is int and abs(value) >= 2**63:
            return None
        with torch_compat.no_dispatch_modes(), torch_compat.no_function_modes(), torch_compat.outside_transforms():
            tensor = as_tensor(value)
            tracer.lift(tensor)
            number = tracer.symbols.read(reading := Reading(len(tracer.inputs) - 1, "item"), tensor.item())
        tracer.symbols.in_state[tracer.symbols.names[reading]] = path
        return tensor, disguised(to_torch(number))

    # Journaled calls

    def expression_for(self, real: Tensor) -> str:
        """In the guard, for a tensor that the tracer has made an input."""
        if number := next((varied for varied in self.reads.numbers if varied.tensor is real), None):
            return f"{self.reads.bind(as_tensor)}({number.name})"
        return self.reads.names.get(id(real)) or self.reads.bind(real)

    def is_guarded(self, real: Tensor) -> bool:
        """Whether the guard finds it anew in each call."""
        return real in self.reads or any(varied.tensor is real for varied in self.reads.numbers)

    def check_so_far(self, path: str) -> None:
        """Has the guard check here what the tracer has assumed of tensors and numbers up to now."""
        tracer, reads = self.tracer, self.reads
        if (
            tracer.symbols.measured
            or tracer.transforms
            or any(added.parts for added in tracer.inputs)
            or tracer.phase.value != "forward"
        ):
            raise Refusal(f"calls {path} at a point that a call cannot know beforehand that it will reach")
        if self.first_journaled is None:
            self.first_journaled = len(reads.lines)
        reals, traced_types = [*(tracer.reals or ())], tuple(added.value.type for added in tracer.inputs)
        with torch_compat.no_function_modes():
            traced_kinds = [*map(_sort_of, reals)]
        readings, conditions_hold = dict(tracer.symbols.readings), sizes.checker(tracer.conditions)

        def holds(*tensors: Tensor) -> bool:
            values = {name: _read(tensors, *reading) for name, reading in readings.items()}
            is_alike = [*map(_sort_of, tensors)] == traced_kinds and conditions_hold(values)
            return is_alike and tuple(map(type_of, tensors)) == sizes.evaluate(traced_types, values)

        listed = ", ".join(self._argument(real) or self.expression_for(real) for real in reals)
        reads.lines += filter(None, [reads.distinct(with_containers=True)])
        reads.lines.append(Line(f"{reads.bind(holds)}({listed})", f"what leads to {path}"))


def _sort_of(tensor: Tensor) -> tuple[Any, ...]:
    return type(tensor), tensor.requires_grad, tensor.is_leaf


def _read(tensors: tuple[Tensor, ...], position: int, method: str, dim: int | None) -> Any:
    return getattr(tensors[position], method)(*[dim] * (dim is not None))
