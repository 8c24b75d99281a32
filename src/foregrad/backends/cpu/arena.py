"""Gives a place in one reused block of memory to each buffer that only C kernels touch.

Gradients and saved tensors get fresh memory in each step. Keeping it would spare page faults, but raise the peak.
"""

import bisect
import functools
from collections.abc import Iterable
from typing import NamedTuple

from foregrad.backends.cpu.devices import is_ours
from foregrad.ir import prims
from foregrad.ir.graph import Value
from foregrad.ir.schedule import Kernel, LibraryCall
from foregrad.ir.sizes import Size, evaluate
from foregrad.passes.failures import is_read
from foregrad.passes.lifetimes import Lifetimes

LINE, PAGE = 64, 4096
MAX_BYTES = 1 << 24  # of one buffer. The block is kept between steps, so a larger one would raise the peak


class Arena(NamedTuple):
    buffers: dict[Value, int]  # numbered in the order of their births
    lengths: tuple[Size, ...]  # the distinct ones, in bytes
    events: tuple[int, ...]  # a birth is the position of a length, and a death is the complement of a buffer's number

    @property
    def likely_bytes(self) -> int:
        return lay_out(evaluate(self.lengths), self.events)[1]


def plan_arena(lifetimes: Lifetimes, excluded: Iterable[Value] = ()) -> Arena:
    schedule = lifetimes.schedule
    made: dict[int, list[Value]] = {}
    tensors = {*excluded, *map(schedule.root, schedule.graph.outputs)}
    for position, call in enumerate(schedule.calls):
        if isinstance(call, Kernel):
            made[position] = [member.node.output for member in call.nest.members if member.node.output in call.stored]
            if not is_ours(call.nest.device):  # Python reads the numbers that it takes from the CPU
                tensors.update(call.nest.reads)
        elif isinstance(call, LibraryCall):
            made[position] = call.results
        elif not is_read(call):
            tensors.update(map(schedule.root, call.inputs))
    measures = any(node.op == prims.MEASURE for node in schedule.graph.nodes)  # some sizes are unknown at the start
    buffers, lengths, events = dict[Value, int](), dict[Size, int](), list[int]()
    for position in range(len(schedule.calls)):
        for buffer in made.get(position, ()):
            length = buffer.type.extent * buffer.type.dtype.itemsize
            fits = evaluate(length) <= MAX_BYTES and (isinstance(length, int) or not measures)
            if fits and buffer not in tensors and buffer not in buffers and is_ours(buffer.type.device):
                buffers[buffer] = len(buffers)
                events.append(lengths.setdefault(length, len(lengths)))
        events += [~buffers[buffer] for buffer in lifetimes.freed_after[position] if buffer in buffers]
    return Arena(buffers, tuple(lengths), tuple(events))


@functools.lru_cache(maxsize=256)
def lay_out(lengths: tuple[int, ...], events: tuple[int, ...]) -> tuple[list[int], int]:
    """Each buffer's offset, and the block's size. The lowest gap that fits keeps the block small and in cache."""
    offsets, taken, size = list[int](), list[tuple[int, int]](), 0
    for event in events:
        if event < 0:
            del taken[bisect.bisect(taken, (offsets[~event], 0))]
            continue
        length = _padded(lengths[event])
        offsets.append(start := _first_gap(taken, length))
        bisect.insort(taken, (start, start + length))
        size = max(size, start + length)
    return offsets, size


def _padded(length: int) -> int:
    """Buffers that lie whole pages apart would compete for the same sets of the cache."""
    return -(-length // LINE) * LINE + (5 * LINE if length % PAGE == 0 else 0)


def _first_gap(taken: list[tuple[int, int]], length: int) -> int:
    start = 0
    for low, high in taken:
        if low - start >= length:
            break
        start = high
    return start
