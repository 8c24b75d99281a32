"""The ways to look inside compiled functions. Profiles, `explain` and `check` are built on them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from foregrad.capture.trace import Trace
from foregrad.codegen.fuse import Schedule
from foregrad.ir.graph import Graph, Value
from foregrad.ir.sizes import Values
from foregrad.runtime.options import Options

if TYPE_CHECKING:
    from foregrad.runtime.function import Compiled
    from foregrad.runtime.variant import Variant

Lap = Callable[[int, Mapping[Value, Tensor]], None]  # after each position of a schedule, with what that wrote
Start = Callable[[list[Tensor], Values], Lap]  # at the start of each call, with its inputs


class WatchedStep(NamedTuple):
    traced: Graph  # that it was lowered from
    schedule: Schedule
    sources: Mapping[int, str]  # of the kernel at each position
    lines: Sequence[str]
    devices: Collection[str]


class Watcher:
    """Follows the steps of one plan. Their kernels are called one at a time, and they are not cached."""

    wants_tensors = False

    def watch(self, step: WatchedStep) -> Start:
        raise NotImplementedError


class Observer:
    """While one is `observing`, each compiled function that is called compiles a variant for it alone."""

    def watcher(self, trace: Trace, options: Options) -> Watcher:
        raise NotImplementedError

    def compiled(self, function: "Compiled", variant: "Variant") -> "Variant":
        """Gives the variant to use."""
        raise NotImplementedError

    def fell_back(self, function: "Compiled", reason: Exception) -> None:
        pass


observing = ContextVar[Observer | None]("observing", default=None)
debugger: Callable[[], Observer | None] = lambda: None  # noqa: E731  (a higher layer replaces it)


def observer() -> Observer | None:
    return observing.get() or debugger()
