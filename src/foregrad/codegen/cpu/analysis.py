"""What the renderer needs to know of a kernel: when each member can be computed, and how the work is shared out."""

from enum import IntEnum

from foregrad.codegen.fuse import Kernel
from foregrad.codegen.nest import Access, Axes, Member
from foregrad.ir import prims
from foregrad.ir.graph import Scalar
from foregrad.ir.sizes import apply

TILE = 4096  # elements in one share of a long row
MANY_ROWS = 64
WORK_PER_THREAD = 200_000  # in the units of `_cost`: a few microseconds, which is what waking a thread takes


class Level(IntEnum):
    """The outermost place where a value can be computed."""

    KERNEL = 0
    ROW = 1
    ELEMENT = 2


class Analysis:
    """Members are referred to by their position in the nest."""

    def __init__(self, kernel: Kernel, vector_bytes: int) -> None:
        nest, loops = kernel.nest, kernel.loops
        self.nest, self.loops, self.members = nest, loops, nest.members
        self.outer = nest.axes & ~loops.inner
        self.vector: Axes = 0 if loops.vector is None else 1 << loops.vector
        self.position = {member.result: index for index, member in enumerate(nest.members)}
        self.varies: list[Axes] = []
        self.level: list[Level] = []
        self.stage: list[int] = []  # how many passes over the row must come first
        self.late: list[bool] = []  # whether it needs all rows, and so belongs to the epilogue
        self.cost: list[int] = []  # of computing it again from memory
        for member in nest.members:
            self._add(member)
        wide = any(
            access.dtype.itemsize == 8 and self.varies_along(access) & self.vector
            for member in nest.members
            for access in (member.result, *member.accesses)
        )
        self.lanes = vector_bytes // (8 if wide else 4)
        self.tiles = self._count_tiles()
        self.tasks = self.tiles
        for axis in self.axes_of(self.outer):
            self.tasks *= self.steps(axis)
        work = sum(nest.size(member.span) * (_cost(member) + 1) for member in nest.members)
        self.max_threads = apply("max(1, min({}, {}))", int, self.tasks, work // WORK_PER_THREAD)

    def _add(self, member: Member) -> None:
        sources = [self.position[access] for access in member.accesses if access in self.position]
        varies = 0
        for access in member.accesses:
            varies |= self.varies_along(access)
        level = max([self.level_of(varies & ~member.reduced), *(self.level[source] for source in sources)])
        stage = max((self.stage[source] for source in sources), default=0)
        cost = _cost(member) + sum(self.cost[source] for source in sources if self.level[source] == Level.ELEMENT)
        if member.reduced:
            varies = member.span & ~member.reduced
            level, cost = max(self.level_of(varies), Level.ROW), 0
        self.varies.append(varies)
        self.level.append(level)
        self.stage.append(stage + self.loops.along_row(member))
        self.late.append(self.loops.across_rows(member) or any(self.late[source] for source in sources))
        self.cost.append(min(cost, 1000))

    def _count_tiles(self) -> int:
        by_row = any(m.reduced and (self.loops.along_row(m) or m.span == self.outer) for m in self.members)
        if by_row or self.loops.inner != self.vector or self.nest.likely_size(self.outer) >= MANY_ROWS:
            return 1
        return (self.nest.size(self.vector) + TILE - 1) // TILE

    def varies_along(self, operand: Access | Scalar) -> Axes:
        if isinstance(operand, Scalar):
            return 0
        return self.varies[self.position[operand]] if operand in self.position else operand.axes

    def level_of(self, axes: Axes) -> Level:
        return Level.ELEMENT if axes & self.loops.inner else Level.ROW if axes else Level.KERNEL

    def axes_of(self, axes: Axes) -> list[int]:
        """Outermost first, with the vector axis last."""
        listed = [axis for axis in range(len(self.nest.sizes)) if axes >> axis & 1]
        return sorted(listed, key=lambda axis: axis == self.loops.vector)

    def steps(self, axis: int) -> int:
        size = self.nest.sizes[axis]
        return (size + self.lanes - 1) // self.lanes if axis == self.loops.vector else size

    @property
    def has_tail(self) -> bool:
        return self.nest.size(self.vector) % self.lanes != 0

    @property
    def row_strides(self) -> dict[int, int]:
        """The layout of a scratch row, which is padded to whole vectors."""
        strides, step = {}, 1
        for axis in reversed(self.axes_of(self.loops.inner)):
            strides[axis] = step
            step *= self.steps(axis) * (self.lanes if axis == self.loops.vector else 1)
        return strides

    @property
    def row_vectors(self) -> int:
        count = 1
        for axis in self.axes_of(self.loops.inner):
            count *= self.steps(axis)
        return count


def _cost(member: Member) -> int:
    op = member.node.op
    return 16 if op in prims.MATH or op == prims.PHILOX else 8 if op in prims.EXPENSIVE else 2 if member.reduced else 1
