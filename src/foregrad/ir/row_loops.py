"""How a loop nest runs as a row kernel. Each target makes its own choice.

The axes are split into outer ones, which number the rows, and inner ones, which run along a row. A reduction then
either combines one row (its consumers come in a later stage over the same row) or accumulates across all rows (its
consumers come in an epilogue).
"""

from typing import NamedTuple

from foregrad.ir.loop_nest import Access, Axes, Member, Nest
from foregrad.ir.sizes import evaluate

LANES = 16  # nominal: choices are the same on every machine
NEAR_STRIDE = 4


class Loops(NamedTuple):
    inner: Axes
    vector: int | None  # the axis that runs across lanes; if it is an outer one, each lane has its own row
    accumulates: bool  # whether a reduction over exactly the inner axes still counts as one across rows

    def along_row(self, member: Member) -> bool:
        return bool(member.reduced) and member.reduced == self.inner and not self.accumulates

    def across_rows(self, member: Member) -> bool:
        return bool(member.reduced) and not self.along_row(member)


def traffic_of(nest: Nest) -> list[Access]:
    """The accesses that are sure to reach memory."""
    computed = {member.result.buffer for member in nest.members}
    read = dict.fromkeys(access for member in nest.members for access in member.accesses if access.buffer)
    consumed = {access.buffer for access in read}
    traffic = [access for access in read if access.buffer not in computed]
    return traffic + [member.result for member in nest.members if member.result.buffer not in consumed]


def vector_axis(nest: Nest, store_weight: float = 1, near_weight: float = 1) -> int:
    """The axis along which most memory is contiguous and fewest lanes go unused.

    The weights are those of a strided access that is a store, and of one whose lanes share cache lines.
    """
    if len(nest.sizes) == 1:
        return 0
    traffic = traffic_of(nest)
    results, whole = {member.result for member in nest.members}, nest.likely_size(nest.axes)
    shares = [nest.likely_size(access.axes) / whole * (store_weight if access in results else 1) for access in traffic]

    def cost(axis: int) -> float:
        size = nest.likely_size(1 << axis)
        strides = (evaluate(access.strides[axis]) for access in traffic)
        weights = (0 if stride in (0, 1) else near_weight if stride <= NEAR_STRIDE else 1 for stride in strides)
        gathers = sum(max(share, 0.25) * weight for share, weight in zip(shares, weights, strict=True))
        return (1 + len(traffic)) * -(-size // LANES) * LANES / size + gathers * LANES * 2

    def farthest_step(axis: int) -> int:
        return max(evaluate(access.strides[axis]) for access in traffic)

    return min(range(len(nest.sizes)), key=lambda axis: (cost(axis), farthest_step(axis)))
