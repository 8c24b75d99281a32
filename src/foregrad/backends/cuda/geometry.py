"""How a kernel's work is shared out among lanes, threads and blocks.

A thread takes several elements of the vector axis at a time, its lanes. If memory allows, they are neighbours and move
in one instruction. Otherwise they are a warp apart, so that each instruction of a warp still touches adjacent memory.

The choices use nominal figures, so a kernel's text is the same for every GPU.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from foregrad.ir.loop_nest import Access, Axes
from foregrad.ir.row_loops import traffic_of
from foregrad.ir.schedule import Kernel
from foregrad.ir.sizes import Size, evaluate
from foregrad.ir.stages import Stages
from foregrad.kernel.ir import ceil_divide

WARP, PACK_BYTES, MAX_LANES = 32, 16, 8
BLOCK, MAX_BLOCK = 256, 1024  # threads
ENOUGH_THREADS = 1 << 17  # nominal: about a thousand for each multiprocessor of a large GPU
SMALL = 1 << 15  # elements; fewer take no longer than a launch, even one to a thread
ELEMENTS_PER_THREAD = 16  # of a row that stays in registers, for one or two tensors
MAX_ELEMENTS_PER_THREAD = 32
MIN_TURNS = 8  # that a thread takes before it leaves a partial total
MAX_PARTS = 1024


class Digit(NamedTuple):
    """Of a position written in mixed radix. Each unit moves `step` along the axis."""

    axis: int
    radix: Size
    step: int


def count_of(digits: Iterable[Digit]) -> Size:
    return math.prod(digit.radix for digit in digits)


def _power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()


class Geometry(Stages):
    """A block has `rows_per_block` rows, each shared by `sharers` threads. Each walks its share in turns."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        nest = kernel.nest
        traffic = {
            *traffic_of(nest),
            *(member.result for member in nest.members if member.result.buffer in kernel.stored),
        }
        largest = max(nest.likely_size(access.axes) for access in traffic)
        self.streams = [access for access in traffic if 2 * nest.likely_size(access.axes) > largest]
        self.lanes, self.gap = self._choose_lanes()
        self.lanes_are_rows = bool(self.outer & self.vector)
        self.sums_columns = any(self.late) and not self.loops.accumulates
        self.along, self.across = self._digits(self.loops.inner), self._tiles() or self._digits(self.outer)
        rows, length = evaluate(count_of(self.across)), evaluate(count_of(self.along))
        self.sharers, self.rows_per_block = (self._down_columns if self.lanes_are_rows else self._along_rows)(
            rows, length
        )
        self.threads = self.sharers * self.rows_per_block
        self.groups = ceil_divide(count_of(self.across), self.rows_per_block)
        self.grid: tuple[Size, int] = self.groups, 1
        self.parts = 0  # of each total that a second launch finishes
        if self.loops.accumulates:
            wanted = ceil_divide(2 * ENOUGH_THREADS, evaluate(self.groups) * self.threads)
            self.parts = max(2, min(wanted, length // (self.sharers * MIN_TURNS), MAX_PARTS))
            self.grid = self.groups, self.parts
        elif self.sums_columns:
            blocks = max(2, min(ENOUGH_THREADS // self.threads, evaluate(self.groups) // 4))
            self.grid, self.parts = (blocks, 1), blocks * self.rows_per_block
        turns = ceil_divide(count_of(self.along), self.sharers)
        fits = isinstance(turns, int) and not self.loops.accumulates and turns * self.lanes <= MAX_ELEMENTS_PER_THREAD
        self.turns = turns if fits or self.sums_columns else None  # if known and few, they are unrolled

    def _choose_lanes(self) -> tuple[int, int]:
        """How many, and how far apart."""
        axis = self.loops.vector
        if axis is None or self.nest.likely_size(self.nest.axes) < SMALL:
            return 1, 1
        size = self.nest.likely_size(self.vector)
        contiguous = [access for access in self.streams if access.strides[axis] == 1]
        most = min(MAX_LANES, PACK_BYTES // max(min(access.dtype.itemsize, 8) for access in self.streams))
        for lanes in (most, most // 2):
            is_packed = sum(not any(evaluate(tuple(self.misfits(access, lanes)))) for access in contiguous)
            if lanes > 1 and 2 * is_packed > len(contiguous) and (size % lanes == 0 or size > WARP):
                return lanes, 1
        lanes = max(4, most)
        while lanes > 1 and ceil_divide(size, WARP * lanes) * WARP * lanes > 1.25 * size:
            lanes //= 2
        return lanes, WARP if lanes > 1 else 1

    def misfits(self, access: Access, lanes: int) -> list[Size]:
        """Remainders, all of which must be 0 for the lanes to move in one instruction."""
        others = (stride for axis, stride in enumerate(access.strides) if axis != self.loops.vector)
        return [left for number in (access.offset, *others) if (left := number % lanes)]

    def _digits(self, axes: Axes) -> list[Digit]:
        """The one that changes fastest comes first."""
        digits = []
        for axis in reversed(self.axes_of(axes)):
            step = self.lanes * self.gap if axis == self.loops.vector else 1
            digits += [Digit(axis, self.gap, 1)] * (axis == self.loops.vector and self.gap > 1)
            digits.append(Digit(axis, ceil_divide(self.nest.sizes[axis], step), step))
        return digits

    def _tiles(self) -> list[Digit] | None:
        """For a transposition, each warp takes a patch that fills whole 32-byte sectors in both directions."""
        vector, sizes = self.loops.vector, self.nest.sizes
        if self.loops.inner or vector is None or self.gap > 1:
            return None
        crossing = [(access.strides.index(1), access.dtype.itemsize) for access in self.streams if 1 in access.strides]
        axis, width = min((pair for pair in crossing if pair[0] != vector), default=(None, 0))
        if axis is None:
            return None
        height = min(WARP, evaluate(sizes[axis]))
        width = max(width, WARP // _power_of_two_from(height), 4 // self.lanes * width)
        return [
            Digit(vector, width, self.lanes),
            Digit(axis, height, 1),
            Digit(vector, ceil_divide(sizes[vector], width * self.lanes), width * self.lanes),
            Digit(axis, ceil_divide(sizes[axis], height), height),
            *self._digits(self.outer & ~self.vector & ~(1 << axis)),
        ]

    def _along_rows(self, rows: int, length: int) -> tuple[int, int]:
        if self.loops.accumulates:
            return BLOCK, 1
        elements = ELEMENTS_PER_THREAD // (1 if len(self.streams) <= 2 else 2)
        turns = 1 if self.sums_columns else max(1, min(elements // self.lanes, rows * length // ENOUGH_THREADS))
        sharers = ceil_divide(length, turns)
        if sharers <= WARP:
            sharers = _power_of_two_from(sharers)
        else:  # in equal turns, and in a block that leaves each thread registers enough
            most = MAX_BLOCK // 2 if self.sums_columns or len(self.streams) > 2 else MAX_BLOCK
            sharers = ceil_divide(ceil_divide(length, max(turns, ceil_divide(length, most))), WARP) * WARP
        return sharers, max(1, BLOCK // 2 // sharers)

    def _down_columns(self, rows: int, length: int) -> tuple[int, int]:
        if length <= 4 or (rows >= ENOUGH_THREADS and not self.loops.accumulates):
            return 1, BLOCK
        is_few = not self.loops.accumulates and rows < WARP * BLOCK
        together = min(_power_of_two_from(rows), max(2, 8 // self.lanes) if is_few else WARP)
        sharers = min(BLOCK // together, _power_of_two_from(length))
        return sharers, max(together, WARP // sharers)

    def overshoots(self, digits: list[Digit]) -> list[int]:
        """The axes along which the digits can lead past the end."""
        reach = {digit.axis: digit.radix * digit.step for digit in digits}  # an axis's highest digit is its last
        is_packed = {digit.axis for digit in digits if digit.axis == self.loops.vector and digit.step == self.lanes}
        is_packed -= {digit.axis for digit in digits if digit.step != self.lanes}
        return [axis for axis, end in reach.items() if end != self.nest.sizes[axis] and axis not in is_packed]

    @property
    def has_tail(self) -> bool:
        return self.lanes > 1 and self.nest.size(self.vector) % (self.lanes * self.gap) != 0
