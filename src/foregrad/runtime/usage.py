"""What `foregrad run` counts and times."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

COMPILING, CALLS, BACKWARDS = "compiling", "compiled calls", "their backwards"
OUTSIDE = "Dynamo and eager fallbacks"


class Usage:
    def __init__(self) -> None:
        self.calls, self.fallbacks = Counter[Any](), list[Exception]()
        self.seconds = dict.fromkeys((COMPILING, CALLS, BACKWARDS, OUTSIDE), 0.0)
        self._open: dict[int, list[str]] = {}  # for each thread, from the outermost in

    def call(self, compiled: Any, function: Callable[..., Any], *args: Any) -> Any:
        self.calls[compiled] += 1
        with self.timing(CALLS):
            return function(*args)

    @contextlib.contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        """The time does not count for what this is inside."""
        kinds, start = self._open.setdefault(threading.get_ident(), []), time.perf_counter()
        kinds.append(COMPILING if COMPILING in kinds else kind)
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            self.seconds[kinds.pop()] += seconds
            for outer in kinds[-1:]:
                self.seconds[outer] -= seconds


current: Usage | None = None


def timing(kind: str) -> contextlib.AbstractContextManager[None]:
    return current.timing(kind) if current else contextlib.nullcontext()
