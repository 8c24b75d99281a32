"""Checks each CUDA kernel of a program against ATen in its first call. If one fails, ATen takes over from there.

Each kernel is judged on its own inputs, so nothing with an effect runs twice, and errors do not build up.
"""

import contextlib
import functools
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.backends.cuda.nest_reference import Description, Reference
from foregrad.capture.stream_use import is_capturing
from foregrad.errors import FallbackWarning, ForegradError
from foregrad.native.cuda.driver import Queue

log = logging.getLogger(__name__)

DISTURBANCE = 4  # units in the last place
MARGIN = 32  # times what that disturbance does to a result


class FirstCallCheck:
    """One for each linked program."""

    def __init__(self) -> None:
        self.is_open, self.has_failed = True, False

    def start(self) -> "_Call | None":
        """A check waits for the GPU, which a capture forbids."""
        return _Call(self) if self.has_failed or not is_capturing() else None

    def fail(self, problem: str) -> None:
        if not self.has_failed:
            self.has_failed = self.is_open = True
            warnings.warn(f"foregrad runs this graph on ATen from now on. {problem}", FallbackWarning, stacklevel=2)


class _Call:
    def __init__(self, check: FirstCallCheck) -> None:
        self.check = check
        # Each place that the kernel writes, what belongs there, and that disturbed. None if memory did not suffice.
        self.expected: list[tuple[Tensor, Tensor, Tensor]] | None = None

    def watching(self, queue: Queue) -> "_WatchedQueue":
        return _WatchedQueue(queue, self.check)

    def before(self, description: Description, tensors: Sequence[Tensor]) -> None:
        reference = Reference(description, tensors)
        with self._if_memory_allows():
            stores = [*reference.stores()]
            disturb = functools.partial(_disturbed, torch.Generator(reference.device))
            others = stores if self.check.has_failed else reference.stores(disturb)
            self.expected = [(*store, other) for store, (_, other) in zip(stores, others, strict=True)]

    def after(self, kernel: str) -> None:
        expected, self.expected = self.expected, None
        with self._if_memory_allows():
            if not (self.check.has_failed or all(_agrees(*store) for store in expected or ())):
                self.check.fail(f"Its CUDA kernel {kernel} gave other numbers than ATen does.")
            if self.check.has_failed and expected is None:
                raise ForegradError(f"The CUDA kernel {kernel} failed, and ATen lacks the memory to stand in for it.")
            for place, wanted, _ in expected if expected and self.check.has_failed else ():
                place.copy_(wanted)

    @contextlib.contextmanager
    def _if_memory_allows(self) -> Iterator[None]:
        """Unfused work needs much more of it, which must not stop a model that fits."""
        try:
            with torch.no_grad(), torch_compat.below_autograd(), torch_compat.no_autocast():
                yield
        except torch.OutOfMemoryError:
            if self.check.has_failed:
                raise
            log.warning("A CUDA kernel runs unchecked, since the GPU lacks the memory to repeat it on ATen.")

    def end(self) -> None:
        self.check.is_open = self.check.has_failed


class _WatchedQueue:
    def __init__(self, queue: Queue, check: FirstCallCheck) -> None:
        self.queue, self.check = queue, check

    def launch(self, *arguments: Any) -> None:
        if not self.check.has_failed:
            self.queue.launch(*arguments)

    def failed(self, error: ForegradError) -> None:
        self.check.fail(str(error))


def _disturbed(generator: torch.Generator, x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x
    reach = DISTURBANCE * torch.finfo(x.dtype).eps
    return x * x.new_empty(x.shape).uniform_(1 - reach, 1 + reach, generator=generator)


def _agrees(got: Tensor, wanted: Tensor, disturbed: Tensor) -> bool:
    """A sum that cancels has no accuracy of its own, so the bound follows how far a few rounding errors move it."""
    precision = torch.finfo(got.dtype).eps if got.is_floating_point() else 0
    got, wanted, disturbed = torch.broadcast_tensors(got, wanted, disturbed)
    is_same = (got == wanted) | (got.isnan() & wanted.isnan())
    if is_same.all():
        return True
    got, wanted, disturbed = got.double(), wanted.double(), disturbed.double()
    scale = wanted.nan_to_num(0, 0, 0).abs().max().clamp_min(torch.finfo(torch.float64).tiny)
    moved, size = ((tensor / scale).nan_to_num(0, 0, 0).norm() for tensor in (disturbed - wanted, wanted))
    return bool(((got - wanted) / scale).masked_fill(is_same, 0).norm() <= MARGIN * moved + 2 * precision * size)
