"""Finds the tensors that a kernel walks across their layout, and moves them through blocks on its stack.

Lane by lane, each element of such a tensor would cost a cache line. A block is transposed in registers instead. If the
lanes run along a row, it holds several rows, of as many tasks. If each lane has a row, it holds those of one task.
"""

from collections import Counter
from typing import NamedTuple

from foregrad.codegen.fuse import Kernel
from foregrad.codegen.nest import Access

ROWS = 16  # in a block: a cache line of each column
MIN_SIZE, MIN_ELEMENTS = 16, 1 << 14  # of either axis, and of the tensor. Less does not repay the longer build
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
        if nest.likely_size(access.axes) >= MIN_ELEMENTS and (row == vector or access.strides[row] == 1)
    }
    if not axes:
        return None
    ((axis, _),) = Counter(axes.values()).most_common(1)
    length = TILE if may_cut_rows else nest.sizes[row]
    if not isinstance(length, int) or min(nest.likely_size(1 << axis), nest.likely_size(1 << vector)) < MIN_SIZE:
        return None
    pitch = (-(-length // ROWS) | 1) * ROWS  # an odd number of lines, so that the rows spread over the cache
    chosen = [access for access in axes if axes[access] == axis][: MAX_FLOATS // (ROWS * pitch)]
    loads, stores = (tuple(own for own in chosen if own in side) for side in (loaded, stored))
    return Blocks(axis, loads, stores, pitch) if chosen else None
