"""Writes and defines a Python function of one argument, `inputs`."""

import logging
from collections.abc import Callable
from typing import Any

log = logging.getLogger(__name__)


class SourceWriter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {}
        self._bound: dict[int, str] = {}

    def bind(self, item: Any) -> str:
        """A name for an object. No user's text is ever pasted into the source."""
        if id(item) not in self._bound:
            self._bound[id(item)] = f"c{len(self._bound)}"
            self.scope[self._bound[id(item)]] = item
        return self._bound[id(item)]

    def define(self, name: str) -> Callable[..., Any]:
        source = "\n    ".join([f"def {name}(inputs):", *self.lines])
        log.debug("%s", source)
        exec(compile(source, f"<foregrad {name}>", "exec"), self.scope)
        return self.scope.pop(name)
