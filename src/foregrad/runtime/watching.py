"""The ways to look inside compiled functions. Profiles, `explain` and `check` are built on them."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

from foregrad.backends.watching import Watcher
from foregrad.capture.trace import Trace
from foregrad.options import Options

if TYPE_CHECKING:
    from foregrad.runtime.function import Compiled
    from foregrad.runtime.variant import Variant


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
