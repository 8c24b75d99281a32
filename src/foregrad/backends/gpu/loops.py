"""Chooses how a loop nest runs as a row kernel on a GPU, or finds that it cannot.

One block can combine a row and then use the total. Whatever several blocks add up is finished by a second launch, so
only values that have no reduced axis can use it. That is so for rows that are split because they are too few to fill
the GPU, and for sums down the columns of a kernel that also combines its rows.
"""

from foregrad.ir import prims
from foregrad.ir.graph import Value
from foregrad.ir.loop_nest import Axes, Member, Nest
from foregrad.ir.row_loops import Loops, vector_axis

# Nominal, as for a large GPU: a kernel's text is the same on every machine.
ENOUGH_BLOCKS = 256
BLOCK_ELEMENTS = 1 << 15  # one block walks this many in about the time that a second launch takes
COLUMNS_PER_BLOCK = 32  # where neighbouring threads take neighbouring rows
MAX_COLUMNS = 8192  # of accumulators in a block's registers
MIN_ACCUMULATED_ROWS = 16
STORE_WEIGHT = 1.5  # scattered loads meet again in the first-level cache, but stores pass through it


def choose_loops(nest: Nest) -> Loops | None:
    if not nest.sizes:
        return Loops(0, None, False)
    vector = vector_axis(nest, STORE_WEIGHT)
    inners = dict.fromkeys(member.reduced for member in nest.members if member.reduced) or [0]
    options = (Loops(inner, vector, _is_split(nest, inner, vector)) for inner in inners)
    return next((loops for loops in options if _works(nest, loops)), None)


def _is_split(nest: Nest, inner: Axes, vector: int) -> bool:
    rows = nest.likely_size(nest.axes & ~inner)
    together = 1 if inner >> vector & 1 else min(rows, COLUMNS_PER_BLOCK)
    return rows < ENOUGH_BLOCKS * together and nest.likely_size(inner) * together > BLOCK_ELEMENTS


def _has_room_for_columns(nest: Nest, loops: Loops) -> bool:
    columns, rows = nest.size(loops.inner), nest.likely_size(nest.axes & ~loops.inner)
    is_along_row = loops.vector is not None and loops.inner == 1 << loops.vector and not loops.accumulates
    return is_along_row and isinstance(columns, int) and columns <= MAX_COLUMNS and rows >= MIN_ACCUMULATED_ROWS


def _works(nest: Nest, loops: Loops) -> bool:
    outer = nest.axes & ~loops.inner
    combined = loops.inner if loops.accumulates else outer  # by the second launch
    late: set[Value | None] = set()
    for member in nest.members:
        if member.reduced and member.span != nest.axes:
            return False
        if any(access.buffer in late for access in member.accesses):
            if member.span & combined:
                return False
            late.add(member.result.buffer)
        elif loops.across_rows(member):
            if member.reduced != combined or not (loops.accumulates or _has_room_for_columns(nest, loops)):
                return False
            late.add(member.result.buffer)
        elif member.span not in (0, outer, nest.axes) and _is_worth_storing(member, loops):
            return False
    return True


def _is_worth_storing(member: Member, loops: Loops) -> bool:
    """Rather than being repeated along the axes that it lacks. A thread's lanes can share a division."""
    in_each_lane = bool(member.span >> (loops.vector or 0) & 1)
    return member.node.op in (prims.EXPENSIVE if in_each_lane else prims.MATH)
