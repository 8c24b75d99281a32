"""Calls of C kernels that follow each other, as one native call.

Python between large kernels runs on one thread and from cold caches. So results are allocated before the whole
sequence, and operands freed after it.
"""

import ctypes
import itertools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from foregrad.backends.cpu.library.aten_equivalent import Rerun
from foregrad.backends.cpu.not_finite import rerun_on_aten
from foregrad.native.batches import Built
from foregrad.native.threads import runtime_address
from foregrad.torch_compat import is_profiling

Argument = tuple[int, int]  # a slot, and a number to add to it
NOT_FINITE = -2  # as in native/c/sequence.h


class Calls(NamedTuple):
    codes: str  # of the `struct` module, for each slot
    calls: Sequence[tuple[str, Sequence[Argument]]]  # with the name of each kernel
    reruns: Sequence[tuple[int, Rerun]] = ()  # with the position of each one's call


class Draft:
    """A slot holds what Python works out in each run: the address of a tensor, or a formula."""

    def __init__(self) -> None:
        self.slots = {"0": 0, "threads": 1}
        self.codes = "qq"
        self.calls: list[tuple[str, list[Argument]]] = []
        self.reruns: list[tuple[int, Rerun]] = []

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


def linked(sequence: Calls, libraries: Mapping[str, Built]) -> Callable[..., int]:
    """A function of the slots' values. See native/c/sequence.h."""
    codes, calls, reruns = sequence

    def table_of(calls: Sequence[tuple[str, Sequence[Argument]]]) -> bytes:
        words = [runtime_address()]
        for name, arguments in calls:
            words += [addresses[name], len(arguments), *itertools.chain(*arguments)]
        return struct.pack(f"{len(words) + 1}q", *words, 0)

    addresses = {name: libraries[name].address for name in dict(calls)}
    table, pack, run = table_of(calls), struct.Struct(codes).pack, libraries[calls[0][0]].library["fg_sequence"]

    def settle(status: int, start: int, end: int, packed: bytes) -> int:
        """Finishes the calls from `start` to `end`, which have stopped with this status."""
        while status <= NOT_FINITE:
            stopped, values = start + NOT_FINITE - status, struct.unpack(f"{len(codes)}q", packed)
            rerun_on_aten(Rerun(*dict(reruns)[stopped]), [values[slot] + added for slot, added in calls[stopped][1]])
            start = stopped + 1
            status = run(table_of(calls[start:end]), packed)
        return status

    def call(*slots: Any) -> int:
        if not is_profiling():
            return (status := run(table, pack(*slots))) and settle(status, 0, len(calls), pack(*slots))
        for position, entry in enumerate(calls):
            single, packed = table_of([entry]), pack(*slots)
            with torch.profiler.record_function(entry[0].rpartition("_")[0]):
                if error := settle(run(single, packed), position, position + 1, packed):
                    return error
        return 0

    call.table = ctypes.cast(table, ctypes.c_void_p).value  # type: ignore[attr-defined, arg-type]
    return call
