"""What foregrad raises and warns."""

import difflib
import linecache
from collections.abc import Iterable

from foregrad.ir.graph import Source


class ForegradError(RuntimeError):
    """The base of foregrad's own errors."""


class Unsupported(ForegradError):
    """The program cannot be compiled. It runs eagerly instead, unless `fallback` is off."""


class DataDependentError(Unsupported):
    """The program needs the value of a tensor, which is unknown while tracing."""


class NotSetUp(Unsupported):
    """What stands in the way is likely to be gone after one eager call."""


class EagerOnly(Unsupported):
    """Dynamo would not get it right either."""


class CompilerMissing(EagerOnly):
    """There is no C compiler, or for a GPU no NVRTC, to build kernels with."""


class MemoryBudgetError(ForegradError):
    """No plan keeps within `memory_budget`. Eager would take more still, so there is no falling back."""


class MismatchError(ForegradError):
    """`foregrad.check` found compiled results that rounding does not account for."""


class TableError(ForegradError):
    """An operator table is malformed."""


class FallbackWarning(UserWarning):
    """Something runs eagerly because it could not be compiled."""


def at_line(source: Source | None, problem: str, remedy: str = "") -> str:
    """A message that reads "train.py:41 <problem>", then shows that line, then gives the way out."""
    if source is None:
        return f"The function {problem}\n{remedy}".strip()
    code = linecache.getline(source.file, source.line).strip()
    return "\n".join(filter(None, [f"{source.file}:{source.line} {problem}", code and f"    {code}", remedy]))


def suggestion(given: str, known: Iterable[str]) -> str:
    """A sentence to append, or nothing if no known name is close."""
    return "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(given, list(known), n=1))
