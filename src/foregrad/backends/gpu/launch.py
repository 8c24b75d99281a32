"""A launch: a generated kernel's source, and what to call it with."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from foregrad.ir.graph import Value
from foregrad.ir.sizes import Formula, Size, apply
from foregrad.kernel.ir import Buffer


class Launch(NamedTuple):
    source: str  # defines `name`, which takes the pointers, then the numbers, then the elements
    name: str
    threads: int
    grid: tuple[Size, int]
    pointers: tuple[tuple[Value, int], ...]  # each one's buffer and offset in bytes
    numbers: tuple[Formula, ...]  # each an i64, or an f64 if it is a float
    elements: tuple[Buffer, ...]  # of tensors on the CPU, passed likewise
    written: frozenset[Value]
    # The source as it stands needs these buffers to start on 16 bytes, and these remainders to be 0.
    aligned: tuple[Value, ...]
    misfits: tuple[Formula, ...]
    needs_widening: bool | Formula  # of its positions to 64 bits
    code: Any = None  # if it can share a launch with others, what its backend needs for that

    @property
    def blocks(self) -> int:
        return int(self.grid[0]) * self.grid[1]


def reaches(limit: int, positions: Iterable[Size]) -> bool | Formula:
    listed = sorted({*positions}, key=str)
    return apply(f"(max(0, {', '.join(['{}'] * len(listed))}) >= {limit})", bool, *listed)
