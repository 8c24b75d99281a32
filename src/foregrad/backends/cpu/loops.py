"""Chooses how a loop nest runs as a row kernel on the CPU, or finds that it cannot."""

import torch

from foregrad.ir import prims
from foregrad.ir.graph import Value
from foregrad.ir.loop_nest import Member, Nest
from foregrad.ir.row_loops import Loops, vector_axis

SERIAL_ELEMENTS = 1 << 15  # a row this long is not worth sharing among threads
MIN_ROWS = 4  # fewer long rows than this, or than there are threads, leave threads idle
MIN_ACCUMULATED_ROWS = 16  # fewer rows than this do not pay for setting up accumulators
MAX_COLUMNS = 1 << 16  # of per-thread accumulators
MAX_STRIDED_ROW = 2048  # a longer row that is walked with a stride has left the cache by its second stage
SHORT_ROW, MANY_ROWS = 64, 1024  # then math on one number for each row is quicker in a kernel of its own
NEAR_WEIGHT = 1 / 8  # such lanes cost an instruction each, but no more cache lines


def choose_loops(nest: Nest) -> Loops | None:
    if not nest.sizes:
        return Loops(0, None, False)
    vector = vector_axis(nest, near_weight=NEAR_WEIGHT)
    # All lanes must share an index, so that they move together.
    if any(member.indices and member.indices.strides[vector] for member in nest.members):
        if len(nest.members) > 1 or (run := _run_of(nest.members[0])) is None:
            return None
        vector = run
    reductions = [member for member in nest.members if member.reduced]
    candidates = [member.reduced for member in reductions] + [nest.axes & ~member.reduced for member in reductions]
    options = [Loops(inner, vector, False) for inner in dict.fromkeys([*candidates, 1 << vector]) if inner]
    if nest.likely_size(nest.axes) > SERIAL_ELEMENTS and reductions and all(m.reduced == nest.axes for m in reductions):
        options = [Loops(1 << vector, vector, True)]
    options.sort(key=lambda loops: not loops.inner >> vector & 1)
    return next((loops for loops in options if _works(nest, loops)), None)


def _run_of(member: Member) -> int | None:
    """The axis along the rows that it moves. A chunk that is cut across them may have none."""
    indexed = member.result if member.node.op == prims.SCATTER else member.accesses[0]
    assert member.indices
    runs = (axis for axis, stride in enumerate(indexed.strides) if stride == 1 and not member.indices.strides[axis])
    return next(runs, None)


def _works(nest: Nest, loops: Loops) -> bool:
    outer = nest.axes & ~loops.inner
    rows, row_length = nest.likely_size(outer), nest.likely_size(loops.inner)
    lanes_are_rows = loops.vector is not None and bool(outer >> loops.vector & 1)
    reduced_along: set[Value | None] = set()  # with everything that depends on them
    reduced_across: set[Value | None] = set()
    scatters = [member for member in nest.members if member.node.op == prims.SCATTER]
    for member in nest.members:
        sources = [access.buffer for access in member.accesses]
        # Its index says which thread takes a row, so it must be known before the row begins.
        if member.node.op == prims.SCATTER and (index := member.indices):
            is_known = not index.axes & loops.inner and index.buffer not in reduced_along
            if not is_known or len(scatters) > 1 or member.span != nest.axes:
                return False
        if not reduced_across.isdisjoint(sources):
            if member.span & outer or member.reduced or (not outer and member.span):
                return False
            reduced_across.add(member.result.buffer)
        elif loops.along_row(member):
            if member.span != nest.axes:
                return False
            reduced_along.add(member.result.buffer)
        elif member.reduced:
            if lanes_are_rows or member.span not in (outer, nest.axes) or member.reduced not in (outer, nest.axes):
                return False
            has_columns = member.span != member.reduced
            if has_columns and (rows < MIN_ACCUMULATED_ROWS or row_length > MAX_COLUMNS):
                return False
            reduced_across.add(member.result.buffer)
        elif member.node.op in prims.EXPENSIVE and member.span not in (0, outer, nest.axes):
            return False
        is_for_whole_row = member.node.op in prims.MATH and member.span == outer and not lanes_are_rows
        if is_for_whole_row and row_length <= SHORT_ROW and rows >= MANY_ROWS and reduced_along.isdisjoint(sources):
            return False
        if not reduced_along.isdisjoint(sources):
            reduced_along.add(member.result.buffer)
            starved = row_length > SERIAL_ELEMENTS and rows < max(MIN_ROWS, torch.get_num_threads())
            if member.span & loops.inner and (starved or (lanes_are_rows and row_length > MAX_STRIDED_ROW)):
                return False
    return True
