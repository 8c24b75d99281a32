"""Chooses how a nest runs as a row kernel, or finds that it cannot.

The axes are split into outer ones, which number the rows, and inner ones, which run along a row. A reduction then
either combines one row (its consumers come in a later stage over the same row) or accumulates across all rows (its
consumers come in an epilogue).
"""

from typing import NamedTuple

from foregrad.codegen.nest import Axes, Member, Nest
from foregrad.ir import prims
from foregrad.ir.graph import Value

LANES = 16  # nominal: choices are the same on every machine
SERIAL_ELEMENTS = 1 << 15  # a row this long is not worth sharing among threads
MIN_ROWS = 4  # fewer long rows than this leave threads idle
MIN_ACCUMULATED_ROWS = 16  # fewer rows than this do not pay for setting up accumulators
MAX_COLUMNS = 1 << 16  # of per-thread accumulators
MAX_STRIDED_ROW = 2048  # a longer row that is walked with a stride has left the cache by its second stage


class Loops(NamedTuple):
    inner: Axes
    vector: int | None  # the axis that runs across lanes; if it is an outer one, each lane has its own row
    accumulates: bool  # whether a reduction over exactly the inner axes still counts as one across rows

    def along_row(self, member: Member) -> bool:
        return bool(member.reduced) and member.reduced == self.inner and not self.accumulates

    def across_rows(self, member: Member) -> bool:
        return bool(member.reduced) and not self.along_row(member)


def choose_loops(nest: Nest) -> Loops | None:
    if not nest.sizes:
        return Loops(0, None, False)
    vector = _vector_axis(nest)
    reductions = [member for member in nest.members if member.reduced]
    candidates = [member.reduced for member in reductions] + [nest.axes & ~member.reduced for member in reductions]
    options = [Loops(inner, vector, False) for inner in dict.fromkeys([*candidates, 1 << vector]) if inner]
    if nest.likely_size(nest.axes) > SERIAL_ELEMENTS and reductions and all(m.reduced == nest.axes for m in reductions):
        options = [Loops(1 << vector, vector, True)]
    options.sort(key=lambda loops: not loops.inner >> vector & 1)
    return next((loops for loops in options if _works(nest, loops)), None)


def _vector_axis(nest: Nest) -> int:
    """The axis along which most memory is contiguous and fewest lanes go unused."""
    if len(nest.sizes) == 1:
        return 0
    computed = {member.result.buffer for member in nest.members}
    read = {access for member in nest.members for access in member.accesses if access.buffer}
    consumed = {access.buffer for access in read}
    traffic = [access for access in read if access.buffer not in computed]
    traffic += [member.result for member in nest.members if member.result.buffer not in consumed]
    shares = [nest.likely_size(access.axes) / nest.likely_size(nest.axes) for access in traffic]

    def cost(axis: int) -> float:
        size = nest.likely_size(1 << axis)
        strides = (access.strides[axis] for access in traffic)
        gathers = sum(max(share, 0.25) for share, stride in zip(shares, strides, strict=True) if stride not in (0, 1))
        return (1 + len(traffic)) * -(-size // LANES) * LANES / size + gathers * LANES * 2

    return min(range(len(nest.sizes)), key=cost)


def _works(nest: Nest, loops: Loops) -> bool:
    outer = nest.axes & ~loops.inner
    rows, row_length = nest.likely_size(outer), nest.likely_size(loops.inner)
    lanes_are_rows = loops.vector is not None and bool(outer >> loops.vector & 1)
    reduced_along: set[Value | None] = set()  # with everything that depends on them
    reduced_across: set[Value | None] = set()
    for member in nest.members:
        sources = [access.buffer for access in member.accesses]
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
        if not reduced_along.isdisjoint(sources):
            reduced_along.add(member.result.buffer)
            starved = rows < MIN_ROWS and row_length > SERIAL_ELEMENTS
            if member.span & loops.inner and (starved or (lanes_are_rows and row_length > MAX_STRIDED_ROW)):
                return False
    return True
