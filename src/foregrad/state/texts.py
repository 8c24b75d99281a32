"""An f-string with a number that varies, where it goes straight into `print` or a log.

Formatting it now would make the number a constant. So the text holds a marker, which each call fills in.
"""

import itertools
import logging
import re
from typing import Any

from foregrad.state import frames
from foregrad.state.frames import Instruction, Slots
from foregrad.state.journal import unbound

_MARKER = re.compile("\ufdd0(\\d+)\ufdd1")  # Unicode keeps these two for a program's internal use
_LEVELS = ("debug", "info", "warning", "error", "critical")
_LOGS = tuple(getattr(holder, level) for holder in (logging, logging.Logger) for level in _LEVELS)
_POP_NOTHING = (
    *("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_DEREF"),
    *("PUSH_NULL", "KW_NAMES", "PRECALL"),
)

Field = tuple[Any, str]  # a number, and how to format it


class _Marker:
    """Takes a number's place as the operand of the instruction that formats it."""

    def __init__(self, number: Any, fields: list[Field]) -> None:
        self.number, self.fields = number, fields

    def __format__(self, spec: str) -> str:
        format(self.number.node.pytype(), spec)  # a bad one raises now, as in eager
        self.fields.append((self.number, spec))
        return f"\ufdd0{len(self.fields) - 1}\ufdd1"


class Texts:
    def __init__(self) -> None:
        self.fields: list[Field] = []

    def marker(self, number: Any) -> Any:
        return _Marker(number, self.fields)

    def fields_in(self, texts: Any) -> dict[int, Field]:
        found = (int(number) for text in texts if type(text) is str for number in _MARKER.findall(text))
        return {number: self.fields[number] for number in found}


def filled(text: Any, fields: dict[int, Field]) -> Any:
    return _MARKER.sub(lambda match: format(*fields[int(match[1])]), text) if fields and type(text) is str else text


def is_output(slots: Slots, slot: int, following: list[Instruction]) -> bool:
    """Whether the text in a slot is only joined to others, and then printed or logged. `following` come next."""
    for instruction, after in itertools.pairwise(following):
        name, top = instruction.name, instruction.top
        if name == "BUILD_STRING":
            slot = min(slot, top - instruction.number)
        elif name in ("CALL", "CALL_KW") and after.top - 1 <= slot:
            return slot > after.top and _takes_output(slots, after.top - 1, slot)
        elif "JUMP" in name or (min(top, after.top) - 1 <= slot and not name.startswith(_POP_NOTHING)):
            return False
    return False


def _takes_output(slots: Slots, first: int, slot: int) -> bool:
    """The callee is already on the stack, in the slot `first` or the next."""
    callee, *owner = (item for item in (slots[first], slots[first + 1]) if item is not frames.NULL)
    callee = unbound(callee, owner)[0]
    return callee is print or (slot == first + 2 and any(callee is log for log in _LOGS))
