"""Runs a series of matmuls and kernels chunk by chunk, so that what passes between them is never stored whole.

Each thread takes chunks that stay in its cache from the first call to the last, which pays where the weights are small.
See native/c/tiled_fusion.h.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from foregrad.backends.cpu.arena import lay_out
from foregrad.backends.cpu.chunks import Chunk, Cut, chunk_of, is_plain_matmul
from foregrad.backends.cpu.library.registry import LibraryKernel
from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.schedule import Call, Kernel, LibraryCall, Schedule
from foregrad.ir.sizes import Size, evaluate, is_symbolic
from foregrad.ir.types import FLOAT32

CHUNK_BYTES, MIN_ROWS, MIN_CHUNKS = 1 << 16, 48, 16  # of a matmul's widest operand, in one thread's cache
MAX_WEIGHT_BYTES = 1 << 18  # each chunk reads the weights again
MAX_POINTERS = 512
KERNEL = LibraryKernel("tiled_fusion")  # its arguments are a table, which backends/cpu/calls.py writes


@dataclass(frozen=True)
class TiledFusion:
    chunks: Sequence[Chunk]
    cut: Cut
    locals: frozenset[Value]  # only one chunk of each exists at a time
    buffers: Sequence[Value]  # what the chunks call the operands and then the results of the fusion's node


class Scratch(NamedTuple):
    """The offsets in one thread's memory."""

    parts: dict[Value, int]  # a chunk of a local buffer, or the term that a chunk gives to a total
    sums: dict[Value, int]
    size: int


def scratch_of(fusion: TiledFusion) -> Scratch:
    last_use = {buffer: chunk for chunk in fusion.chunks for buffer in chunk.shifts}
    numbers, lengths, events = dict[tuple[Value, bool], int](), list[int](), list[int]()

    def place(buffer: Value, is_sum: bool, length: int) -> None:
        if numbers.setdefault((buffer, is_sum), len(lengths)) == len(lengths):
            events.append(len(lengths))
            lengths.append(length)

    for chunk in fusion.chunks:
        for buffer in (touched for touched in chunk.shifts if touched in chunk.totals):
            place(buffer, True, buffer.type.extent * FLOAT32.itemsize)
            if chunk.gives_terms:
                place(buffer, False, buffer.type.nbytes)
    for chunk in fusion.chunks:
        local_buffers = [buffer for buffer in chunk.shifts if buffer in fusion.locals]
        for buffer in local_buffers:
            place(buffer, False, fusion.cut.part(buffer.type.nbytes) or 0)
        events += [~numbers[buffer, False] for buffer in local_buffers if last_use[buffer] is chunk]
    offsets, size = lay_out(tuple(lengths), tuple(events))
    parts, sums = (
        {buffer: offsets[n] for (buffer, is_sum), n in numbers.items() if is_sum == kind} for kind in (False, True)
    )
    return Scratch(parts, sums, size)


def fuse_tiles(schedule: Schedule) -> Schedule:
    for cut in _cuts(schedule):
        schedule = replace(schedule, calls=tuple(_fused(schedule, cut)))
    return schedule


def _cuts(schedule: Schedule) -> Iterator[Cut]:
    widths: dict[Size, int] = {}  # for each number of rows
    for node in schedule.calls:
        if isinstance(node, Node) and is_plain_matmul(node):
            rows, weight = node.output.type.shape[0], node.args[1].type
            if not is_symbolic(weight.shape) and weight.nbytes <= MAX_WEIGHT_BYTES:
                widths[rows] = max(widths.get(rows, 0), *weight.shape)
    for rows, width in sorted(widths.items(), key=evaluate, reverse=True):
        ideal = max(2 * MIN_ROWS, CHUNK_BYTES // 4 // width)
        heights = range(min(ideal, evaluate(rows) // max(MIN_CHUNKS, 2 * torch.get_num_threads())), ideal // 2 - 1, -1)
        if cuts := [Cut(rows, height) for height in heights]:
            yield next((cut for cut in cuts if cut.is_even), cuts[0])


def _fused(schedule: Schedule, cut: Cut) -> Iterator[Call]:
    users, run = schedule.users(), _Run(schedule, cut)
    for call in schedule.calls:
        if not run.admits(call):
            yield from run.calls(users)
            if not (run := _Run(schedule, cut)).admits(call):
                yield call
    yield from run.calls(users)


def _bytes(buffer: Value) -> int:
    return evaluate(buffer.type.nbytes)


class _Run:
    """A tiled fusion in the making, with the calls that it puts before and after itself."""

    def __init__(self, schedule: Schedule, cut: Cut) -> None:
        self.schedule, self.cut = schedule, cut
        self.original, self.before, self.after = (list[Call]() for _ in range(3))
        self.chunks: list[Chunk] = []
        self.in_parts: set[Value] = set()  # written so that a chunk may read its own part
        self.pending: set[Value] = set()  # written otherwise, and so not ready until the fusion has ended
        self.pointers = 0

    def admits(self, call: Call) -> bool:
        buffers = self.schedule.buffers(call)
        is_small = all(_bytes(buffer) <= MAX_WEIGHT_BYTES for buffer in buffers)
        continues, waits = not self.in_parts.isdisjoint(buffers), not self.pending.isdisjoint(buffers)
        has_effect = isinstance(call, Node) and (call.ordered or call.op in prims.FENCES)
        is_mask = isinstance(call, Node) and call.op in (prims.EMPTY, "aten.bernoulli_.float")
        if not waits and (continues or not is_small) and (chunk := self._chunk(call)):
            self._add(chunk)
        elif not self.chunks or (not is_mask and (has_effect or not is_small)):
            return False
        elif not (continues or waits):
            self.before.append(call)
        elif is_mask:
            return False
        else:
            self._put_off(call)
        self.original.append(call)
        return True

    def _chunk(self, call: Call) -> Chunk | None:
        chunk = chunk_of(call, self.cut, self.schedule)
        if not chunk or self.pointers + len(chunk.shifts) > MAX_POINTERS:
            return None
        if not all(chunk.stays_in_its_part(buffer, self.cut) for buffer in self.in_parts.intersection(chunk.shifts)):
            return None
        if isinstance(call, Node):
            rows, weight = (call.args[1], call.output) if chunk.totals else (call.output, call.args[1])
            if _bytes(weight) > MAX_WEIGHT_BYTES or (self.cut.part(rows.type.shape[0]) or 0) < MIN_ROWS:
                return None
        return chunk

    def _add(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.pointers += len(chunk.shifts)
        for buffer in chunk.written:
            (self.in_parts if chunk.stays_in_its_part(buffer, self.cut) else self.pending).add(buffer)
        if chunk.finish:
            self._put_off(chunk.finish)

    def _put_off(self, call: Call) -> None:
        self.after.append(call)
        self.pending.update(call.stored if isinstance(call, Kernel) else call.results)

    def calls(self, users: Counter[Value]) -> list[Call]:
        inner_users = Counter(buffer for chunk in self.chunks for buffer in chunk.shifts)
        later = {buffer for call in self.after for buffer in self.schedule.buffers(call)}
        locals = frozenset(buffer for buffer in self.in_parts - later if inner_users[buffer] == users[buffer])
        matmuls = [chunk.call for chunk in self.chunks if isinstance(chunk.call, Node)]
        if not matmuls or len(self.chunks) < 2:
            return self.original
        written = {buffer for chunk in self.chunks for buffer in chunk.written}
        operands = [buffer for buffer in inner_users if buffer not in written]
        outputs = [buffer for buffer in inner_users if buffer in written and buffer not in locals]
        fusion = TiledFusion(self.chunks, self.cut, locals, (*operands, *outputs))
        parts, given = tuple(chunk.call for chunk in self.chunks), {"operands": tuple(operands)}
        node = LibraryCall(KERNEL.name, (), tuple(outputs), matmuls[0].origin, given, parts=parts, details=fusion)
        return [*self.before, node, *self.after]
