"""At run time: checks a variant's Python state, fetches its tensors, and afterwards repeats its writes."""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from foregrad.errors import Unsupported
from foregrad.ir import sizes
from foregrad.state.journal import Journal
from foregrad.state.kinds import same
from foregrad.state.native_guard import NoSteps, native_guard
from foregrad.state.reads import Line, Origin

log = logging.getLogger(__name__)
CALLS_IN_PYTHON = 20  # that a guard admits. By then it is worth translating
_VARIABLE = re.compile(r"\bv\d+\b")


class Call:
    """One call of a compiled function."""

    __slots__ = ("args", "begin", "finish", "journal", "kwargs", "modes", "objects")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.objects: list[Any] = []  # those among the arguments that are passed as they are
        self.journal: Journal = []
        self.modes: tuple[Any, ...] | None = None  # the caller's function modes, which see only the function's calls
        # Set by a state that admits the call. It takes its own results off the end of the program's.
        self.finish: Callable[[list[Tensor]], Any] | None = None
        self.begin: Callable[[], None] | None = None  # likewise


class History:
    """What a function's traces have learnt. A number that has changed once is taken to vary."""

    def __init__(self) -> None:
        self.first: dict[tuple[str, type], Any] = {}  # a total may start as 0 and go on as a float
        self.changed: set[str] = set()
        self.fixed: set[str] = set()  # those that an FX graph computes with, which has them as constants
        self.strayed = ""  # the path of something that a backward read, and that had changed since its forward

    def has_changed(self, path: str, number: Any) -> bool:
        if not same(self.first.setdefault((path, type(number)), number), number):
            self.changed.add(path)
        return path in self.changed


class State(Protocol):
    @property
    def makes_result(self) -> bool:
        """Whether `finish` gives the function's result, and the program only its parts."""

    def fetch(self, tensors: list[Tensor], call: Call) -> list[Tensor] | None:
        """The tensors that it takes besides the arguments, or None if something that the trace assumed has changed."""

    def objection(self, tensors: list[Tensor], call: Call) -> str:
        """Why `fetch` gives None."""


class Constants(NamedTuple):
    """The state of a graph of Dynamo's, which has made all else into arguments and guards."""

    tensors: list[Tensor]
    makes_result: bool = False

    def fetch(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        return self.tensors

    def objection(self, tensors: list[Tensor], call: Call) -> str:
        raise AssertionError("it admits every call")


@dataclass
class Effects:
    lines: list[Line] = field(default_factory=list)
    first: list[str] = field(default_factory=list)  # statements that come before the program
    count: int = 0  # of the program's results that they take
    result: str | None = None  # the expression for the function's, if they make it
    assigned: list[Origin] = field(default_factory=list)  # places that get one of those results each
    reads_gradients: bool = False  # of the caller's tensors
    is_journaled: bool = False  # the guard itself has effects
    obstacle: str | None = None  # why they could not be repeated without the function's own objects


class Guarded:
    """The state of a direct trace."""

    def __init__(self, lines: list[Line], constants: dict[str, Any], sources: Sequence[str], effects: Effects) -> None:
        self.lines, self.constants, self.sources, self.effects = lines, constants, sources, effects
        self.makes_result = effects.result is not None
        self.scope = {**sizes.FUNCTIONS, **constants, "partial": functools.partial}
        checks = [f"if not ({line.text}): return None" if line.is_condition else line.text for line in lines]
        begin = self._closure("begin", "", effects.first)
        self._result = f"({begin}, {self._finish()}, {', '.join(sources)})"
        self._check = self._define("check(tensors, call)", [*checks, f"return {self._result}"])
        self._calls_left = CALLS_IN_PYTHON

    def fetch(self, tensors: list[Tensor], call: Call) -> list[Tensor] | None:
        try:
            if (result := self._check(tensors, call)) is None:
                return None
        except Exception:
            return None
        call.begin, call.finish, *found = result
        self._calls_left -= 1
        if not self._calls_left:
            try:
                self._check = native_guard(self.lines, self._result, self.scope)
            except (NoSteps, Unsupported) as reason:
                log.debug("A guard stays in Python: %s", reason)
        return found

    def _finish(self) -> str:
        effects = self.effects
        if not (effects.lines or effects.result):
            return "None"
        body = [f"results = outputs[len(outputs) - {effects.count}:]", f"del outputs[len(outputs) - {effects.count}:]"]
        body += [*(line.text for line in effects.lines), f"return {effects.result}"]
        return self._closure("finish", "outputs", body)

    def _closure(self, name: str, parameter: str, body: list[str]) -> str:
        """An expression for a function that sees the guard's variables."""
        if not body:
            return "None"
        defined = {*_VARIABLE.findall(" ".join(line.text for line in self.lines))}
        kept = "".join(f"{known}, " for known in sorted(defined.intersection(_VARIABLE.findall(" ".join(body)))))
        self._define(f"{name}({kept}{parameter})", body)
        return f"partial({name}, {kept})"

    def _define(self, signature: str, body: list[str]) -> Any:
        source = "\n    ".join([f"def {signature}:", *body])
        log.debug("%s", source)
        exec(compile(source, "<foregrad state>", "exec"), self.scope)
        return self.scope[signature.partition("(")[0]]

    def failures(self, scope: dict[str, Any]) -> Iterator[Line]:
        """Runs the guard line by line, and leaves its variables in `scope`."""
        scope |= self.scope
        for line in self.lines:
            try:
                outcome = eval(compile(line.text, "<foregrad state>", "eval" if line.is_condition else "exec"), scope)
                holds = outcome or not line.is_condition
            except Exception:
                holds = False
            if not holds:
                yield line

    def has_spoilt_itself(self, tensors: list[Tensor], call: Call) -> bool:
        """Whether the call that has just run changed what this assumes."""
        if self.effects.is_journaled or not self.effects.lines:
            return False
        try:
            return self._check(tensors, call) is None
        except Exception:
            return True

    def objection(self, tensors: list[Tensor], call: Call) -> str:
        line = next(self.failures({"tensors": tensors, "call": call}), None)
        return f"{(line and line.path.strip('. ')) or 'some Python state'} changed"
