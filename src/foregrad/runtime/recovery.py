"""Leaves things as eager would after a call that raises.

A program that fails has changed no input, and its generators are put back. The function then runs eagerly, which makes
the writes that come before the error, and raises it or catches it.
"""

import contextlib
import traceback
from types import CodeType
from typing import Any

import torch

from foregrad import torch_compat
from foregrad.backends.support import EFFECTS_DONE, Miss
from foregrad.capture.operators import facts_of
from foregrad.errors import ForegradError


def effects_before(error: Exception) -> int | None:
    """How many a program had made when it raised this. None if none did, or if the call cannot be made again."""
    if isinstance(error, Miss | MemoryError | torch.OutOfMemoryError) or type(error) is ForegradError:  # a GPU's fault
        return None
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    program = next((frame for frame in frames if _runs_graph(frame.f_code)), None)
    return program.f_locals.get(EFFECTS_DONE, 0) if program else None


def _runs_graph(code: CodeType) -> bool:
    return code.co_filename == "<foregrad program>" or EFFECTS_DONE in code.co_varnames


def skipping_effects(count: int) -> contextlib.AbstractContextManager[Any]:
    """Leaves out the first effects, which the program has made already."""
    return _Skipping(count) if count else contextlib.nullcontext()


class _Skipping(torch_compat.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, count: int) -> None:
        super().__init__()
        self.left = count

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.left and _has_only_an_effect(op):
            self.left -= 1
            return None
        return op(*args, **kwargs or {})


def _has_only_an_effect(op: Any) -> bool:
    if isinstance(op, torch_compat.HigherOrderOperator):
        return bool(op.name() == "print")
    facts = facts_of(op)
    return facts.has_effects and op.namespace != "profiler" and not (facts.returned or facts.written)
