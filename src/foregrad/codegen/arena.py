"""Gives a place in one reused block of memory to each buffer that only C kernels touch."""

import bisect
from typing import NamedTuple

from foregrad.codegen.fuse import Kernel
from foregrad.codegen.lifetimes import Lifetimes
from foregrad.codegen.targets import CPU, target_of
from foregrad.ir import prims
from foregrad.ir.graph import Value

LINE, PAGE = 64, 4096
MAX_BYTES = 1 << 25  # of one buffer. The block is kept between steps, so a larger one would raise the peak


class Arena(NamedTuple):
    offsets: dict[Value, int]
    size: int


def plan_arena(lifetimes: Lifetimes) -> Arena:
    """Each buffer takes the lowest gap that fits, which keeps the block small and its start in cache."""
    schedule = lifetimes.schedule
    made: dict[int, list[Value]] = {}
    tensors = set(map(schedule.root, schedule.graph.outputs))
    for position, step in enumerate(schedule.steps):
        if isinstance(step, Kernel):
            made[position] = [member.node.output for member in step.nest.members if member.node.output in step.stored]
        elif step.op == prims.ROUTINE:
            made[position] = step.results
        else:
            tensors.update(map(schedule.root, step.inputs))
    if any(target_of(value.type.device) != CPU for buffers in made.values() for value in buffers):
        return Arena({}, 0)
    offsets, taken, size = dict[Value, int](), list[tuple[int, int]](), 0
    for position in range(len(schedule.steps)):
        for buffer in made.get(position, ()):
            if buffer not in tensors and buffer not in offsets and (length := _length(buffer)):
                offsets[buffer] = start = _first_gap(taken, length)
                bisect.insort(taken, (start, start + length))
                size = max(size, start + length)
        for buffer in lifetimes.freed_after[position]:
            if buffer in offsets:
                del taken[bisect.bisect(taken, (offsets[buffer], 0))]
    return Arena(offsets, size)


def _length(buffer: Value) -> int | None:
    """Buffers that lie whole pages apart would compete for the same sets of the cache."""
    size = buffer.type.extent * buffer.type.dtype.itemsize
    if not isinstance(size, int) or size > MAX_BYTES:
        return None
    return -(-size // LINE) * LINE + (5 * LINE if size % PAGE == 0 else 0)


def _first_gap(taken: list[tuple[int, int]], length: int) -> int:
    start = 0
    for low, high in taken:
        if low - start >= length:
            break
        start = high
    return start
