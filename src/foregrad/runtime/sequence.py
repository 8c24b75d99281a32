"""Calls of C kernels that follow each other, as one native call."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from foregrad.native.threads import runtime_address

Argument = tuple[int, int]  # a slot, and a number to add to it


class Calls(NamedTuple):
    codes: str  # of the `struct` module, for each slot
    calls: Sequence[tuple[str, Sequence[Argument]]]  # with the name of each kernel


class Draft:
    """A slot holds what Python works out in each step: the address of a tensor, or a formula."""

    def __init__(self) -> None:
        self.slots = {"0": 0, "threads": 1}
        self.codes = "qq"
        self.calls: list[tuple[str, Sequence[Argument]]] = []

    def argument(self, expression: str, added: Any = 0, is_float: bool = False) -> Argument:
        if not isinstance(added, int):
            expression, added = f"{expression} + {added}", 0
        if expression not in self.slots:
            self.slots[expression] = len(self.slots)
            self.codes += "d" if is_float else "q"
        return self.slots[expression], added

    def number(self, number: Any) -> Argument:
        if isinstance(number, float):
            return 0, struct.unpack("q", struct.pack("d", number))[0]
        return (0, int(number)) if isinstance(number, int) else self.argument(str(number), 0, number.kind is float)


def linked(sequence: Calls, libraries: Mapping[str, ctypes.CDLL]) -> Callable[..., int]:
    """A function of the slots' values. See native/c/sequence.h."""
    codes, calls = sequence
    words = [runtime_address()]
    for name, arguments in calls:
        words += [ctypes.cast(libraries[name]["kernel"], ctypes.c_void_p).value or 0, len(arguments)]
        words += [word for argument in arguments for word in argument]
    table, pack = struct.pack(f"{len(words) + 1}q", *words, 0), struct.Struct(codes).pack
    run = libraries[calls[0][0]]["fg_sequence"]
    return lambda *slots: run(table, pack(*slots))
