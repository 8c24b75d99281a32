"""Runs a scan as a native loop, if its body has only our own kernels. See native/c/scan.h.

Where the rows of the batch do not meet, each thread takes some through all time steps, and waits for no other.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from foregrad.backends.cpu import library
from foregrad.backends.cpu.chunks import Chunk, Cut, Shift, chunk_of
from foregrad.backends.cpu.devices import is_ours
from foregrad.backends.cpu.library import matmul
from foregrad.backends.cpu.library.registry import LibraryKernel
from foregrad.ir import prims
from foregrad.ir.graph import Value
from foregrad.ir.scan import Scan, stacked_type
from foregrad.ir.schedule import Call, Kernel, LibraryCall, Loop, Schedule, bytes_of

KERNEL = LibraryKernel("scan")  # its arguments are a table, which backends/cpu/calls.py writes
MAX_SHARED_BYTES = 1 << 20  # each thread reads all the weights, so they must fit its cache
MIN_ROWS, MIN_CHUNK_BYTES = 4, 1 << 10
MAX_BUFFERS = 256
ENDLESS = 1 << 62


class Moving(NamedTuple):
    """In step t, one of the body's buffers lies `(t + phase) % period * step` bytes into an operand or a result."""

    position: int  # among those
    step: Any = 0
    phase: int = 0
    period: int = ENDLESS


class Carry(NamedTuple):
    """Positions among the operands and results."""

    start: int
    buffer: Value  # of the body
    new: Value
    last: int | None


class NativeScan(NamedTuple):
    length: Any
    is_reversed: bool
    chunks: Sequence[Chunk]
    chunk_count: int
    shifts: dict[Any, Shift]
    places: dict[Value, Moving]
    carries: Sequence[Carry]


def native_scan(call: Loop) -> Sequence[Call]:
    if call.op != prims.SCAN or not call.schedule.calls:
        return [call]
    scan, body = Scan(*call.args), call.schedule
    count, chunks, shifts = _chunked(scan, body) or _whole(body)
    buffers = dict.fromkeys(buffer for part in body.calls for buffer in body.buffers(part))
    if not all(isinstance(chunk.call, Kernel) or matmul.is_matmul(chunk.call) for chunk in chunks):
        return [call]
    if len(buffers) > MAX_BUFFERS or not all(is_ours(buffer.type.device) for buffer in (*buffers, *call.results)):
        return [call]
    carries, elements, shared = scan.split_inputs(body.graph.inputs)
    given, packings = dict(zip(shared, scan.shared, strict=True)), list[Call]()
    chunks = [_with_packed_weight(chunk, given, packings) for chunk in chunks]
    values: list[Value] = [*scan.carries, *scan.sequences, *given.values()]
    operand_count, places = len(values), dict[Value, Moving]()

    def result(value: Value) -> int:
        values.append(value)
        return len(values) - 1

    for position, buffer in enumerate((*elements, *given), len(carries)):
        places[buffer] = Moving(position, _step(values[position]) if buffer in elements else 0)
    (lasts, histories, stacks), roots = scan.split_outputs(call.outputs), [*map(body.root, body.graph.outputs)]
    states = []
    for at, (carry, new, last, history) in enumerate(zip(carries, roots, lasts, histories, strict=False)):
        slots = history or Value(stacked_type(carry.type, 2))
        place = Moving(result(slots), _step(slots), 0, ENDLESS if history else 2)
        places[carry], places[new] = (place, place._replace(phase=1))[:: -1 if scan.is_reversed else 1]
        states.append(Carry(at, carry, new, last and result(last)))
    for root, stack in zip(roots[len(carries) :], stacks, strict=True):
        places[root] = Moving(result(stack), _step(stack))
    places |= {buffer: Moving(result(Value(buffer.type))) for buffer in buffers if buffer not in places}
    details = NativeScan(scan.length, scan.is_reversed, chunks, count, shifts, places, states)
    operands, outputs = {"operands": tuple(values[:operand_count])}, tuple(values[operand_count:])
    parts = tuple(chunk.call for chunk in chunks)
    return [*packings, LibraryCall(KERNEL.name, (), outputs, call.origin, operands, parts=parts, details=details)]


def _step(sequence: Value) -> Any:
    return sequence.type.strides[0] * sequence.type.dtype.itemsize


def _whole(body: Schedule) -> tuple[int, list[Chunk], dict[Value, Shift]]:
    return 1, [Chunk(new, body.views) for call in body.calls for new in library.replacement(call)], {}


def _chunked(scan: Scan, body: Schedule) -> tuple[int, list[Chunk], dict[Value, Shift]] | None:
    carries, _, shared = scan.split_inputs(body.graph.inputs)
    rows = carries[0].type.shape[0] if carries and carries[0].type.shape else None
    if not isinstance(rows, int) or bytes_of(shared) > MAX_SHARED_BYTES:
        return None
    has_matmul = not all(isinstance(call, Kernel) for call in body.calls)
    most = min(torch.get_num_threads(), rows // MIN_ROWS if has_matmul else bytes_of(carries) // MIN_CHUNK_BYTES)
    count = next((count for count in range(most, 1, -1) if rows % count == 0), 1)
    cut = Cut(rows, rows // count)
    chunks: list[Any] = [chunk_of(call, cut, body) for call in body.calls] if count > 1 else [None]
    if not all(chunk and not chunk.totals and not chunk.finish for chunk in chunks):
        return None
    changing, shifts = {*carries}.union(*(chunk.written for chunk in chunks)), dict[Value, Shift]()
    for chunk in chunks:
        for buffer, shift in chunk.shifts.items():
            is_apart = buffer not in changing or chunk.stays_in_its_part(buffer, cut)
            if shifts.setdefault(buffer, shift) != shift or not is_apart:
                return None
    return count, chunks, shifts


def _with_packed_weight(chunk: Chunk, given: dict[Value, Value], packings: list[Call]) -> Chunk:
    """Adds to `given`, which has the operand for each of the body's shared values."""
    call: Any = chunk.call
    if not matmul.gains_from_packing(call):
        return chunk
    root, offset = chunk.views.get(right := call.kwargs["b"], (right, 0))
    if root not in given or offset != 0:
        return chunk
    packing, multiplying = matmul.with_packed_operand(call)
    packings.append(replace(packing, kwargs={**packing.kwargs, "b": given[root]}))
    given[packing.output] = packing.output
    return replace(chunk, call=multiplying)
