"""When each member of a kernel can be computed."""

from enum import IntEnum

from foregrad.ir import prims
from foregrad.ir.graph import Scalar
from foregrad.ir.loop_nest import Access, Axes, Member
from foregrad.ir.schedule import Kernel


class Level(IntEnum):
    """The outermost place where a value can be computed."""

    KERNEL = 0
    ROW = 1
    ELEMENT = 2


class Stages:
    """Members are referred to by their position in the loop nest."""

    def __init__(self, kernel: Kernel) -> None:
        nest, loops = kernel.nest, kernel.loops
        self.nest, self.loops, self.members, self.stored = nest, loops, nest.members, kernel.stored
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

    def _add(self, member: Member) -> None:
        sources = [self.position[access] for access in member.accesses if access in self.position]
        varies = 0
        for access in member.accesses:
            varies |= self.varies_along(access)
        level = max([self.level_of(varies & ~member.reduced), *(self.level[source] for source in sources)])
        stage = max((self.stage[source] for source in sources), default=0)
        cost = cost_of(member) + sum(self.cost[source] for source in sources if self.level[source] == Level.ELEMENT)
        if member.reduced:
            varies = member.span & ~member.reduced
            level, cost = max(self.level_of(varies), Level.ROW), 0
        self.varies.append(varies)
        self.level.append(level)
        self.stage.append(stage + self.loops.along_row(member))
        self.late.append(self.loops.across_rows(member) or any(self.late[source] for source in sources))
        self.cost.append(min(cost, 1000))

    @property
    def last_walk(self) -> int:
        """The stage of the last pass over the row."""
        walking = (at for at, member in enumerate(self.members) if member.span & self.loops.inner)
        return max((self.stage[at] - self.loops.along_row(self.members[at]) for at in walking), default=0)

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


def cost_of(member: Member) -> int:
    op = member.node.op
    return 16 if op in prims.MATH or op == prims.PHILOX else 8 if op in prims.EXPENSIVE else 2 if member.reduced else 1
