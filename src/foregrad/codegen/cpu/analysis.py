"""How a kernel's work is shared out among lanes and threads."""

from foregrad.codegen.cpu import transposes
from foregrad.codegen.fuse import Kernel
from foregrad.codegen.loops import traffic_of
from foregrad.codegen.stages import Stages, cost_of
from foregrad.ir.sizes import apply

TILE = 4096  # elements in one share of a long row
MANY_ROWS = 64
WORK_PER_THREAD = 200_000  # in the units of `cost_of`: a few microseconds, which is what waking a thread takes
STRIDED_COST = 16  # of an element that moves on its own, and not with its vector


class Analysis(Stages):
    def __init__(self, kernel: Kernel, vector_bytes: int) -> None:
        super().__init__(kernel)
        nest = kernel.nest
        wide = any(
            access.dtype.itemsize == 8 and self.varies_along(access) & self.vector
            for member in nest.members
            if member.span == nest.axes  # what is computed once for a row can take two registers
            for access in (member.result, *member.accesses)
        )
        self.lanes = vector_bytes // (8 if wide else 4)
        by_row = any(m.reduced and (self.loops.along_row(m) or m.span == self.outer) for m in self.members)
        may_cut_rows = not by_row and self.loops.inner == self.vector
        self.blocks = transposes.find_blocks(kernel, may_cut_rows)
        self.tile = transposes.TILE if self.blocks else TILE
        is_cut = may_cut_rows and (self.blocks or nest.likely_size(self.outer) < MANY_ROWS)
        self.tiles = (nest.size(self.vector) + self.tile - 1) // self.tile if is_cut else 1
        self.tasks = self.tiles
        for axis in self.axes_of(self.outer):
            self.tasks *= self.steps(axis)
        self.max_threads = apply("max(1, min({}, {}))", int, self.tasks, self._work() // WORK_PER_THREAD)

    def _work(self) -> int:
        nest, vector = self.nest, self.loops.vector
        work = sum(nest.size(member.span) * (cost_of(member) + 1) for member in nest.members)
        if vector is None:
            return work
        strided = (access for access in traffic_of(nest) if access.strides[vector] not in (0, 1))
        idle_lanes_factor = max(1, self.lanes // nest.likely_size(self.vector))
        return work * idle_lanes_factor + sum(nest.size(access.axes) for access in strided) * STRIDED_COST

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
