"""A loop nest: primitives that run together over one space of axes, and how two nests become one.

Every read and write is affine: an offset, plus a stride for each axis. Views, broadcasts and transposes all reduce to
that. Two nests merge by splitting their axes until a buffer that both touch is walked the same way by each.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Node, Scalar, Value
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import DType

Axes = int  # a set of axes, one bit each


class Access(NamedTuple):
    buffer: Value | None  # None for a counter, whose value is the position itself
    dtype: DType
    offset: int
    strides: tuple[int, ...]

    @property
    def axes(self) -> Axes:
        return sum(1 << axis for axis, stride in enumerate(self.strides) if stride)


class Member(NamedTuple):
    node: Node
    operands: tuple[Access | Scalar, ...]
    result: Access
    span: Axes  # the axes of the node's own loop; along the others it is only repeated
    reduced: Axes

    @property
    def accesses(self) -> list[Access]:
        return [operand for operand in self.operands if type(operand) is Access]

    @property
    def indices(self) -> Access | None:
        """Those of a gather or a scatter."""
        return self.accesses[self.node.op == prims.GATHER] if self.node.op in (prims.GATHER, prims.SCATTER) else None


class Nest(NamedTuple):
    sizes: tuple[int, ...]
    members: tuple[Member, ...]  # producers before consumers

    @property
    def axes(self) -> Axes:
        return (1 << len(self.sizes)) - 1

    @property
    def device(self) -> str:
        return self.members[0].node.output.type.device

    @property
    def reads(self) -> set[Value]:
        """The buffers that it takes from memory."""
        read = {access.buffer for member in self.members for access in member.accesses if access.buffer}
        return read.difference(member.result.buffer for member in self.members)

    def size(self, axes: Axes) -> int:
        return math.prod(size for axis, size in enumerate(self.sizes) if axes >> axis & 1)

    def likely_size(self, axes: Axes) -> int:
        """For choices that affect only speed. A margin whose width varies may be empty at the size hints."""
        return max(evaluate(self.size(axes)), 1)


# Where a new axis comes from: an old one (None if nothing varies along it) and how many of its steps it takes.
_Piece = tuple[int | None, int]


def remap(nest: Nest, sizes: Sequence[int], pieces: Sequence[_Piece]) -> Nest:
    if list(pieces) == [(axis, 1) for axis in range(len(nest.sizes))]:
        return Nest(tuple(sizes), nest.members)

    def move(access: Access) -> Access:
        strides = tuple([0 if axis is None else access.strides[axis] * step for axis, step in pieces])
        return Access(access.buffer, access.dtype, access.offset, strides)

    def move_axes(axes: Axes) -> Axes:
        return sum([1 << new for new, (axis, _) in enumerate(pieces) if axis is not None and axes >> axis & 1])

    members = (
        Member(
            member.node,
            tuple([move(operand) if isinstance(operand, Access) else operand for operand in member.operands]),
            move(member.result),
            move_axes(member.span),
            member.reduced and move_axes(member.reduced),
        )
        for member in nest.members
    )
    return Nest(tuple(sizes), tuple(members))


def as_matrix(nest: Nest, rows: int, columns: int) -> Nest | None:
    """With those two axes, if it is pointwise and so could be the epilogue of a matmul."""
    for member in nest.members:
        is_plain = member.node.op in prims.POINTWISE and member.node.op != prims.CHECK
        if not is_plain or any(access.buffer is None for access in member.accesses):
            return None
    if nest.sizes == (rows * columns,):
        return remap(nest, (rows, columns), [(None, 0) if rows == 1 else (0, columns), (0, 1)])
    return nest if nest.sizes == (rows, columns) else None


def coalesce(nest: Nest) -> Nest:
    """Orders the axes as memory is laid out, drops those of size 1, and joins those that are walked as one."""
    accesses = [access for member in nest.members for access in (member.result, *member.accesses)]
    leader = max(accesses, key=lambda access: (access.buffer is not None, nest.likely_size(access.axes)))
    masks = {mask for member in nest.members for mask in (member.span, member.reduced)}
    patterns = {access.strides for access in accesses}
    axes = [axis for axis, size in enumerate(nest.sizes) if size != 1]
    axes.sort(key=lambda axis: -evaluate(leader.strides[axis]) or -math.inf)
    sizes: list[int] = []
    kept: list[int] = []
    for axis in axes:
        size = nest.sizes[axis]
        if (
            kept
            and all(strides[kept[-1]] == strides[axis] * size for strides in patterns)
            and all(mask >> kept[-1] & 1 == mask >> axis & 1 for mask in masks)
        ):
            size *= sizes.pop()
            kept.pop()
        sizes.append(size)
        kept.append(axis)
    return remap(nest, sizes, [(axis, 1) for axis in kept])


def merge(first: Nest, first_access: Access, second: Nest, second_access: Access) -> Nest | None:
    """One loop nest in which the two accesses coincide, or None. `second` may read what `first` computes."""
    if (first_access.offset, first_access.dtype) != (second_access.offset, second_access.dtype):
        return None
    ours, our_rest = _walk(first, first_access)
    theirs, their_rest = _walk(second, second_access)
    shared = _pair(first, ours, second, theirs)
    if shared is None:
        return None
    if any(first_access.strides[a] * i != second_access.strides[b] * j for _, (a, i), (b, j) in shared):
        return None
    axes: list[tuple[int, _Piece, _Piece]] = [*shared]
    if our_rest and their_rest:
        if (rest := _pair(first, our_rest, second, their_rest)) is None:
            return None
        axes += rest
    else:
        axes += [(first.sizes[axis], (axis, 1), (None, 0)) for axis in our_rest]
        axes += [(second.sizes[axis], (None, 0), (axis, 1)) for axis in their_rest]
    # Keeping the larger loop nest's order usually saves rewriting it.
    side = 1 if len(first.members) >= len(second.members) else 2
    axes.sort(key=lambda axis: _position(axis[side]))  # type: ignore[arg-type]
    sizes = [size for size, _, _ in axes]
    first, second = remap(first, sizes, [axis[1] for axis in axes]), remap(second, sizes, [axis[2] for axis in axes])
    results = {member.result.buffer: member.result for member in first.members}
    reads = (access for member in second.members for access in member.accesses)
    if any(results.get(access.buffer, access) != access for access in reads):
        return None
    return Nest(first.sizes, first.members + second.members)


def _position(piece: _Piece) -> tuple[float, int]:
    axis, step = piece
    return math.inf if axis is None else axis, -evaluate(step)


def _walk(nest: Nest, access: Access) -> tuple[list[int], list[int]]:
    """The axes along which the access moves, then the others, each innermost first."""
    axes = range(len(nest.sizes) - 1, -1, -1)
    moving = sorted((axis for axis in axes if access.strides[axis]), key=evaluate(access.strides).__getitem__)
    return moving, [axis for axis in axes if not access.strides[axis]]


def _pair(
    first: Nest, ours: list[int], second: Nest, theirs: list[int]
) -> list[tuple[int, tuple[int, int], tuple[int, int]]] | None:
    """Cuts two runs of axes into pieces of equal sizes, or gives None if they have no common cut."""

    def starts(nest: Nest, axes: list[int]) -> Iterator[int]:
        yield (start := 1)
        for axis in axes:
            yield (start := start * nest.sizes[axis])

    our_starts, their_starts = list(starts(first, ours)), list(starts(second, theirs))
    if our_starts[-1] != their_starts[-1]:
        return None
    cuts, pieces, i, j = sorted({*our_starts, *their_starts}, key=evaluate), [], 0, 0
    for low, high in itertools.pairwise(cuts):
        if high % low:
            return None
        i += our_starts[i + 1] == low
        j += their_starts[j + 1] == low
        pieces.append((high // low, (ours[i], low // our_starts[i]), (theirs[j], low // their_starts[j])))
    return pieces
