"""The C for where a kernel is: its loops, and the address of each element that it reads or writes."""

from collections.abc import Iterable

from foregrad.codegen.cpu import interleave, transposes
from foregrad.codegen.cpu.analysis import Analysis
from foregrad.codegen.nest import Access
from foregrad.codegen.text import Parameters, block
from foregrad.ir.sizes import Size


class Walk:
    def __init__(self, facts: Analysis, parameters: Parameters) -> None:
        self.facts, self.pointer, self.number = facts, parameters.pointer, parameters.number
        self.lanes = "n" if facts.has_tail else "FG_LANES"
        self.opening: list[str] = []  # what comes before the first row

    def _task_indices(self) -> list[str]:
        facts, lines, step = self.facts, [], 1
        counters: list[int | None] = [*facts.axes_of(facts.outer), *[None] * (facts.tiles != 1)]  # None counts tiles
        # The rows of a block must follow each other.
        counters.sort(key=lambda axis: facts.blocks is not None and axis == facts.blocks.axis)
        for axis in reversed(counters):
            count = facts.tiles if axis is None else facts.steps(axis)
            index = "task" if step == 1 else f"task / {self.number(step)}"
            index += "" if axis == counters[0] else f" % {self.number(count)}"
            step *= count
            if axis is None:
                size = self.number(facts.nest.size(facts.vector))
                lines.append(f"i64 begin = {index} * {facts.tile}, end = FG_MIN(begin + {facts.tile}, {size});")
            elif axis == facts.loops.vector:
                lines += [f"i64 i{axis} = {index} * FG_LANES;", *self._count_lanes(axis)]
            else:
                lines.append(f"i64 i{axis} = {index};")
        return lines

    def _count_lanes(self, axis: int) -> list[str]:
        left = f"{self.number(self.facts.nest.sizes[axis])} - i{axis}"
        return [f"int n = FG_MIN({left}, FG_LANES);"] * self.facts.has_tail

    def _vector_loops(self, axis: int, begin: str, end: str, body: list[str], may_interleave: bool) -> list[str]:
        facts, nest, index, count = self.facts, self.facts.nest, f"i{axis}", 1
        if may_interleave and nest.likely_size(nest.axes) >= interleave.MIN_ELEMENTS:
            count = interleave.count_for(body, nest.likely_size(facts.vector) // facts.lanes)
        lines, width = [], count * facts.lanes
        if count > 1:
            header = f"for (i64 {index} = {begin}; {index} + {width} <= {end}; {index} += {width})"
            lines = block(header, interleave.interleaved(body, index, count))
            if nest.size(facts.vector) % width == 0:
                return lines
            begin = f"{end} - {end} % {width}"  # a tile begins at a multiple of the width
        header = f"for (i64 {index} = {begin}; {index} < {end}; {index} += FG_LANES)"
        return lines + block(header, [*self._count_lanes(axis), *body])

    def _position(self, strides: Iterable[tuple[int, Size]]) -> list[str]:
        return [f"i{axis}" if stride == 1 else f"i{axis} * {self.number(stride)}" for axis, stride in strides if stride]

    def _address(self, access: Access, qualifier: str) -> str:
        return " + ".join([self.pointer(access, qualifier), *self._position(enumerate(access.strides))])

    def _place(self, access: Access, qualifier: str, displacement: str = "") -> str:
        """An address and a stride."""
        facts, blocks = self.facts, self.facts.blocks
        if not blocks or access not in (moved := (*blocks.loaded, *blocks.stored)):
            return f"{self._address(access, qualifier)}{displacement}, {self._lane_stride(access)}"
        if facts.loops.inner != facts.vector:
            return f"block{moved.index(access)} + i{blocks.axis} * FG_LANES, 1"
        column = f"(i{facts.loops.vector} - begin)" if facts.tiles != 1 else f"i{facts.loops.vector}"
        return f"block{moved.index(access)} + slot * {blocks.pitch} + {column}, 1"

    def _lane_stride(self, access: Access) -> str:
        return self.number(0 if self.facts.loops.vector is None else access.strides[self.facts.loops.vector])

    def _move_blocks(self, blocks: transposes.Blocks) -> tuple[list[str], list[str]]:
        """What comes before a row, and what after it."""
        facts, size = self.facts, self.number(self.facts.nest.sizes[blocks.axis])
        has_rows, is_tiled = facts.loops.inner == facts.vector, facts.tiles != 1
        if has_rows:
            pitch, lanes = str(blocks.pitch), "end - begin" if is_tiled else self.number(facts.nest.size(facts.vector))
        else:
            pitch, lanes = "FG_LANES", self.lanes

        def corner(access: Access, qualifier: str) -> str:
            outer = ((axis, access.strides[axis]) for axis in facts.axes_of(facts.outer))
            tile = [f"begin * {self._lane_stride(access)}"] * is_tiled
            return " + ".join([self.pointer(access, qualifier), *self._position(outer), *tile])

        filling, emptying, across = [], [], "slots" if has_rows else size
        for number, access in enumerate((*blocks.loaded, *blocks.stored)):
            self.opening.append(f"u32 block{number}[{transposes.ROWS * blocks.pitch}] __attribute__((aligned(64)));")
            own, stride = f"block{number}, {pitch}", self._lane_stride(access)
            if access in blocks.loaded:
                filling.append(f"fg_transpose({own}, {corner(access, 'const ')}, {stride}, {lanes}, {across});")
            else:
                start = corner(access, "") + " - (slots - 1)" * has_rows
                emptying.append(f"fg_transpose({start}, {stride}, {own}, {across}, {lanes});")
        if not has_rows:
            return filling, emptying
        self.opening.append("i64 slot = 0, slots = 0;")
        count = f"slots = FG_MIN(FG_MIN({transposes.ROWS}, last - task), {size} - i{blocks.axis});"
        return block("if (!slot)", [count, *filling]), block("if (++slot == slots)", [*emptying, "slot = 0;"])
