"""The ways to look inside compiled functions. Profiles, `explain` and `check` are built on them."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from foregrad.backends.watching import Watcher
from foregrad.capture.trace import Trace
from foregrad.options import Options


class Observer:
    """While one is `observing`, each compiled function that is called compiles a variant for it alone."""

    def watcher(self, trace: Trace, options: Options) -> Watcher:
        raise NotImplementedError

    def compiled(self, function: Any, variant: Any) -> Any:
        """Gives the variant to use. It and the function are those of `jit/`, a higher layer."""
        raise NotImplementedError

    def fell_back(self, function: Any, reason: Exception) -> None:
        pass


observing = ContextVar[Observer | None]("observing", default=None)
debugger: Callable[[], Observer | None] = lambda: None  # noqa: E731  (a higher layer replaces it)


def observer() -> Observer | None:
    return observing.get() or debugger()
