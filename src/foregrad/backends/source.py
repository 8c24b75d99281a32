"""Writes and defines a Python function of `inputs`, and of `sizes`, which has the value of each symbol."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from foregrad.capture.symbols import Reading
from foregrad.ir import sizes

log = logging.getLogger(__name__)


class SourceWriter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self._bound: dict[int, str] = {}

    def bind(self, item: Any) -> str:
        """An expression for an object. No user's text is ever pasted into the source."""
        if isinstance(item, sizes.Formula):
            return f"({item})"
        if id(item) not in self._bound:
            self._bound[id(item)] = f"c{len(self._bound)}"
            self.constants[self._bound[id(item)]] = item
        return f"evaluate({self._bound[id(item)]}, sizes)" if sizes.is_symbolic(item) else self._bound[id(item)]

    def read_symbols(self, readings: Mapping[str, Reading], tensors: Sequence[str]) -> None:
        self.lines.append("sizes = {}")
        for name, (position, method, dim) in readings.items():
            self.lines.append(f"{name} = {tensors[position]}.{method}({'' if dim is None else dim})")

    def define(self, name: str) -> Callable[..., Any]:
        return define(name, self.lines, self.constants)


def define(name: str, lines: Sequence[str], scope: dict[str, Any]) -> Callable[..., Any]:
    """`scope` becomes the function's globals."""
    source = "\n    ".join([f"def {name}(inputs, sizes=None):", *lines])
    source = sizes.SYMBOL.sub(r"sizes['\g<0>']", source)
    log.debug("%s", source)
    scope |= {**sizes.FUNCTIONS, "evaluate": sizes.evaluate}
    exec(compile(source, f"<foregrad {name}>", "exec"), scope)
    return scope.pop(name)
