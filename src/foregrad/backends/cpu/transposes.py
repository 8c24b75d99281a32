"""Finds the tensors that a kernel walks across their layout, and moves them through blocks on its stack.

Lane by lane, each element of such a tensor would cost a cache line. A block is transposed in registers instead. If the
lanes run along a row, it holds several rows, which make one task. If each lane has a row, it holds those.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from foregrad.ir.graph import Value
from foregrad.ir.loop_nest import Access, Nest
from foregrad.ir.schedule import Kernel
from foregrad.ir.sizes import evaluate
from foregrad.ir.stages import Stages
from foregrad.kernel import ir
from foregrad.kernel.ir import Function, Op, Place
from foregrad.kernel.lower import INDICES, place_of

ROWS = 16  # in a block: a cache line of each column
MIN_SIZE, MIN_ELEMENTS = 16, 1 << 14  # of either axis, and of the tensor. Less does not repay the longer build
MIN_CHUNK = 1 << 11  # elements of it that the kernel takes
MAX_FLOATS = 17 << 12  # in all of a kernel's blocks: one for rows of 4096. Some threads have 512 KiB of stack
TILE = 256  # elements of a row, where it may be cut


class Blocks(NamedTuple):
    axis: int  # along which the tensors are contiguous
    loaded: tuple[Access, ...]
    stored: tuple[Access, ...]
    pitch: int  # from one row to the next


def find_blocks(kernel: Kernel, may_cut_rows: bool) -> Blocks | None:
    nest, (inner, vector, _) = kernel.nest, kernel.loops
    if vector is None or inner.bit_count() != 1 or any(member.indices for member in nest.members):
        return None
    reads, row = nest.reads, inner.bit_length() - 1
    loaded = dict.fromkeys(access for member in nest.members for access in member.accesses if access.buffer in reads)
    whole = (member.result for member in nest.members if member.span == nest.axes and not member.reduced)
    stored = [access for access in whole if access.buffer in kernel.stored]
    axes = {
        access: access.strides.index(1) if row == vector else row
        for access in (*loaded, *stored)
        if access.dtype.itemsize == 4 and access.strides[vector] not in (0, 1) and 1 in access.strides
        if _is_large(access, nest) and (row == vector or access.strides[row] == 1)
    }
    if not axes:
        return None
    ((axis, _),) = Counter(axes.values()).most_common(1)
    length = TILE if may_cut_rows else nest.sizes[row]
    if not isinstance(length, int) or min(nest.likely_size(1 << axis), nest.likely_size(1 << vector)) < MIN_SIZE:
        return None
    pitch = (-(-length // ROWS) | 1) * ROWS  # an odd number of lines, so that the rows spread over the cache
    chosen = [access for access in axes if axes[access] == axis][: MAX_FLOATS // (ROWS * pitch)]
    loads, stores = (tuple(access for access in chosen if access in side) for side in (loaded, stored))
    return Blocks(axis, loads, stores, pitch) if chosen else None


def _is_large(access: Access, nest: Nest) -> bool:
    """A tiled fusion's kernel takes a large tensor a chunk at a time."""
    assert access.buffer
    size = nest.likely_size(access.axes)
    return size >= MIN_CHUNK and max(size, evaluate(access.buffer.type.numel)) >= MIN_ELEMENTS


def through_blocks(function: Function, blocks: Blocks, stages: Stages, in_place: Mapping[Value, Value]) -> Function:
    """A pass on a vectorised function. Each task fills its blocks, takes its rows, and empties those that it wrote."""
    *opening, rows = function.body
    assert type(rows) is ir.Loop and stages.loops.vector is not None
    lane, row, size = INDICES[stages.loops.vector], INDICES[blocks.axis], stages.nest.sizes[blocks.axis]
    has_rows, first = stages.loops.inner == stages.vector, ir.Var("first_row")
    height: ir.Expression
    if has_rows:
        _, begin, end, _ = next(loop.ranges[0] for loop in rows.body if type(loop) is ir.Loop)
        pitch, width, height = blocks.pitch, ir.subtract(end, begin), ir.minimum(Op("-", (size, first)), ROWS)
        corner, terms = {row: first, lane: begin}, ((Op("-", (row, first)), pitch), (ir.subtract(lane, begin), 1))
    else:
        pitch, height = function.lanes, size
        width = ir.minimum(Op("-", (stages.nest.size(stages.vector), lane)), pitch)
        corner, terms = {row: 0}, ((row, pitch),)  # type: ignore[assignment]
    arrays: dict[Any, ir.Array] = {}
    filling, emptying = list[ir.Statement](), list[ir.Statement]()
    for kind, access in [*((ir.Load, item) for item in blocks.loaded), *((ir.Store, item) for item in blocks.stored)]:
        place = place_of(access, stages, in_place, is_written=kind is ir.Store)
        array = ir.Array(f"block{len(arrays)}", access.dtype, (ROWS * blocks.pitch,))
        arrays[kind, place.memory, place.terms] = array
        block, tensor = (Place(array), pitch), (ir.substituted(place, corner), place.stride(lane))
        if kind is ir.Load:
            filling.append(ir.Effect("transpose", (*block, *tensor, width, height)))
        else:
            emptying.append(ir.Effect("transpose", (*tensor, *block, height, width)))

    def redirect(statement: Any) -> list[Any] | None:
        place = statement.place if type(statement) in (ir.Load, ir.Store) else None
        array = place and arrays.get((type(statement), place.memory, place.terms))
        return [statement._replace(place=Place(array, terms, 1, place.lanes))] if place and array else None

    ranges, body = rows.ranges, ir.rewritten(rows.body, redirect)
    if has_rows:
        ranges = (*(span for span in ranges if span.counter is not row), ir.Range(first, 0, size, ROWS))
        body = (ir.Loop((ir.Range(row, first, ir.add(first, height)),), body),)
    rows = rows._replace(ranges=ranges, body=(*filling, *body, *emptying))
    return function._replace(body=(*opening, *map(ir.Declare, arrays.values()), rows))
