"""Checks each kernel of a program for a GPU against ATen in its first call. ATen takes over from one that fails.

Each kernel is judged on its own inputs, so nothing with an effect runs twice, and errors do not build up.
"""

import contextlib
import functools
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.backends.gpu.attention import AttentionReference
from foregrad.backends.gpu.nest_reference import Description, Reference, flat
from foregrad.device_types import is_capturing
from foregrad.errors import FallbackWarning, ForegradError

log = logging.getLogger(__name__)

DISTURBANCE = 4  # units in the last place
MARGIN = 32  # times what that disturbance does to a result
SLACK = 4  # times ATen's own distance from float64


class Part(NamedTuple):
    """One kernel's share of a launch. Only its first has the fields after `written`."""

    number: int  # of the kernel, within its program
    name: str
    written: Sequence[int]  # among the tensors, as are those that are `changing`
    description: Description | AttentionReference = ()
    tensors: Sequence[Tensor] = ()
    changing: Sequence[int] = ()


class FirstCallCheck:
    """One for each linked program."""

    def __init__(self) -> None:
        self.is_first, self.faulty = True, set[int]()
        self.is_open = True  # either of those holds

    def start(self) -> "_Call | None":
        """A check waits for the GPU, which a capture forbids."""
        is_judged = self.is_first and not is_capturing()
        return _Call(self, is_judged) if is_judged or self.faulty else None

    def condemn(self, part: Part, problem: str) -> None:
        if not self.faulty:
            message = f"foregrad runs its kernel {part.name} on ATen from now on. {problem}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
        self.faulty.add(part.number)


class _Expected:
    """What a kernel must write. Most agree with ATen closely, so the other two evaluations are seldom made."""

    def __init__(self, part: Part) -> None:
        operands = [_copy(tensor) if at in part.changing else tensor for at, tensor in enumerate(part.tensors)]
        described = part.description
        self.reference = described if isinstance(described, AttentionReference) else Reference(described, operands)
        self.places = [*self.reference.places(part.tensors)]
        self.pending = {number for number, _ in self.places}

    @functools.cached_property
    def wanted(self) -> list[Tensor]:
        return [*self.reference.stores()]

    @functools.cached_property
    def others(self) -> list[tuple[Tensor, Tensor]]:
        disturb = functools.partial(_disturbed, torch.Generator(self.reference.device))
        return [*zip(self.reference.stores(disturb), self.reference.stores(is_precise=True), strict=True)]

    def holds(self, written: Sequence[int]) -> bool:
        pairs = ((at, place) for at, (number, place) in enumerate(self.places) if number in written)
        return all(
            _is_close(got, self.wanted[at]) or _is_as_good(got, self.wanted[at], *self.others[at]) for at, got in pairs
        )

    def store(self, written: Sequence[int]) -> None:
        for (number, place), wanted in zip(self.places, self.wanted, strict=True):
            if number in written:
                place.copy_(wanted)


class _Call:
    def __init__(self, check: FirstCallCheck, is_judged: bool) -> None:
        self.check, self.is_judged, self.parts = check, is_judged, list[Part]()
        self.expected: dict[int, _Expected] = {}  # by kernel. One for which memory did not suffice has none

    def watching(self, queue: Any) -> "_WatchedQueue":
        return _WatchedQueue(queue, self)

    def before(self, *parts: tuple[Any, ...]) -> None:
        self.parts = [Part(*part) for part in parts]
        for part in self.parts:
            if part.description and (self.is_judged or part.number in self.check.faulty):
                with self._if_memory_allows(part):
                    self.expected[part.number] = _Expected(part)

    def after(self) -> None:
        parts, faulty, self.parts = self.parts, self.check.faulty, []
        for part in parts:
            with self._if_memory_allows(part):
                expected = self.expected.pop(part.number, None)
                if expected and part.number not in faulty and not expected.holds(part.written):
                    self.check.condemn(part, "It gave other numbers than ATen does.")
                if part.number in faulty:
                    if not expected:
                        raise _no_stand_in(part)
                    expected.store(part.written)
                if expected and (left := expected.pending.difference(part.written)):
                    expected.pending, self.expected[part.number] = left, expected

    @contextlib.contextmanager
    def _if_memory_allows(self, part: Part) -> Iterator[None]:
        """Unfused work needs much more of it, which must not stop a model that fits."""
        try:
            with torch.no_grad(), torch_compat.below_autograd(), torch_compat.no_autocast():
                yield
        except torch.OutOfMemoryError as error:
            if part.number in self.check.faulty:
                raise _no_stand_in(part) from error
            log.warning("A kernel runs unchecked, since the GPU lacks the memory to repeat it on ATen.")

    def end(self) -> None:
        self.check.is_first &= not self.is_judged
        self.check.is_open = self.check.is_first or bool(self.check.faulty)


class _WatchedQueue:
    def __init__(self, queue: Any, call: _Call) -> None:
        self.queue, self.call = queue, call

    def launch(self, *arguments: Any) -> None:
        if any(part.number not in self.call.check.faulty for part in self.call.parts):
            self.queue.launch(*arguments)

    def failed(self, error: ForegradError) -> None:
        for part in self.call.parts:
            self.call.check.condemn(part, str(error))


def _copy(tensor: Tensor) -> Tensor:
    return flat(tensor, tensor.dtype).clone().as_strided(tensor.shape, tensor.stride())


def _no_stand_in(part: Part) -> ForegradError:
    return ForegradError(f"The kernel {part.name} failed, and ATen lacks the memory to stand in for it.")


def _disturbed(generator: torch.Generator, x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x
    reach = DISTURBANCE * torch.finfo(x.dtype).eps
    return x * x.new_empty(x.shape).uniform_(1 - reach, 1 + reach, generator=generator)


def _is_close(got: Tensor, wanted: Tensor) -> bool:
    reach = 2 * torch.finfo(got.dtype).eps if got.is_floating_point() else 0
    return bool((torch.isclose(got, wanted, reach, 0, equal_nan=True) if reach else got == wanted).all())


def _is_as_good(got: Tensor, wanted: Tensor, disturbed: Tensor, precise: Tensor) -> bool:
    """A sum that cancels has no accuracy of its own, so the bound follows what rounding does to ATen's result."""
    limits = torch.finfo(got.dtype) if got.is_floating_point() else None
    got, wanted, disturbed, precise = torch.broadcast_tensors(got, wanted, disturbed, precise)
    is_same = (got == wanted) | (got.isnan() & wanted.isnan()) | (got == precise.to(got.dtype))
    got, wanted, disturbed, precise = (tensor.double() for tensor in (got, wanted, disturbed, precise))
    scale = wanted.nan_to_num(0, 0, 0).abs().max().clamp_min(torch.finfo(torch.float64).tiny)
    size, moved, error = (
        (x / scale).nan_to_num(0, 0, 0).norm() for x in (wanted, disturbed - wanted, precise - wanted)
    )
    bound = MARGIN * moved + SLACK * error
    if limits:  # below the normal numbers, steps get no finer
        bound += limits.eps * (2 * size + limits.tiny / scale * math.sqrt(got.numel()))
    return bool(((got - wanted) / scale).masked_fill(is_same, 0).norm() <= bound)
