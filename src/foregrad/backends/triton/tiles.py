"""Gives each program of the grid a tile: some rows, and as much of them at a time as suits its registers.

Every value becomes a matrix, with a size of 1 along what it does not vary with, and every condition becomes a mask.
"""

from typing import Any

from foregrad.ir.schedule import Kernel
from foregrad.ir.sizes import Size
from foregrad.ir.stages import Stages
from foregrad.kernel import ir
from foregrad.kernel.ir import Body, Expression, Function, Let, Loop, Op, Range, Statement, Var, When
from foregrad.kernel.lower import INDICES

ELEMENTS, ELEMENTS_PER_WARP, MAX_WARPS = 1024, 256, 16  # of a usual tile
MAX_WIDTH, ROWS_ACROSS = 4096, 32  # the second where neighbours in memory are in different rows
ENOUGH_PROGRAMS, MIN_TURNS = 1024, 4

BLOCK_X, BLOCK_Y, GRID_X, DOWN, ACROSS = (Op(name, ()) for name in ("block_x", "block_y", "grid_x", "down", "across"))
GROUP, ROW, START, ALONG = map(Var, ("group", "row", "start", "j"))
LIVE, INSIDE = Var("live", ir.CONDITION), Var("inside", ir.CONDITION)


def power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()


class Tiles(Stages):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        nest, is_split = self.nest, self.loops.accumulates
        self.rows, self.length = nest.size(self.outer), nest.size(self.loops.inner)
        rows, length = (power_of_two_from(nest.likely_size(axes)) for axes in (self.outer, self.loops.inner))
        self.sums_columns = any(self.late) and not is_split
        widest = ELEMENTS // min(rows, ROWS_ACROSS) if self.outer & self.vector else MAX_WIDTH
        self.width = length if self.sums_columns else min(length, widest)
        self.height = min(rows, max(1, ELEMENTS // self.width))
        self.warps = min(max(1, self.height * self.width // ELEMENTS_PER_WARP), MAX_WARPS)
        self.groups, groups = ir.ceil_divide(self.rows, self.height), rows // self.height
        self.parts = 0  # of each total that a second launch finishes
        self.grid: tuple[Size, int] = self.groups, 1
        if is_split:
            self.parts = max(2, min(ENOUGH_PROGRAMS // groups, length // (self.width * MIN_TURNS)))
            self.grid = self.groups, self.parts
        elif self.sums_columns:
            self.parts = max(2, min(ENOUGH_PROGRAMS, groups // MIN_TURNS))
            self.grid = self.parts, 1

    def mapped(self, function: Function) -> Function:
        *opening, rows = function.body
        assert type(rows) is Loop
        body: Body = (
            Let(ROW, ir.add(ir.multiply(GROUP, self.height), DOWN)),
            Let(LIVE, ir.below(ROW, self.rows)),
            *self._counters(ROW, rows.ranges),
            *self._masked(rows.body, (LIVE,)),
        )
        groups = Range(GROUP, BLOCK_X, self.groups, GRID_X)
        body = (Loop((groups,), body),) if self.sums_columns else (Let(GROUP, BLOCK_X), *body)
        part = Let(ir.PART, BLOCK_X if self.sums_columns else BLOCK_Y)
        return Function((part, *opening, *body, *self._masked(function.epilogue, ())), ())

    def _counters(self, position: Var, ranges: tuple[Range, ...]) -> list[Statement]:
        counters, below = list[Statement](), 1
        for place, (counter, *_) in enumerate(reversed(ranges), 1):
            digit, size = ir.divide(position, below), self.nest.sizes[INDICES.index(counter)]
            counters.append(Let(counter, Op("%", (digit, size)) if place < len(ranges) else digit))
            below *= size
        return counters

    def _masked(self, body: Any, mask: When) -> Body:
        result: list[Statement] = []
        for statement in body:
            if type(statement) is Loop:
                result += self._walk(statement, mask)
            elif "when" in statement._fields:
                result.append(statement._replace(when=(*mask, *self._once(statement, mask), *statement.when)))
            else:
                result.append(statement)
        return tuple(result)

    def _once(self, statement: Any, mask: When) -> When:
        """Of the programs that share a row, one stores for it."""
        is_shared = self.loops.accumulates and mask == (LIVE,) and type(statement) in (ir.Store, ir.Accumulate)
        return (ir.is_zero(BLOCK_Y),) if is_shared and not statement[0].stride(ir.PART) else ()

    def _walk(self, walk: Loop, mask: When) -> Body:
        body = (
            Let(ALONG, ir.add(START, ACROSS)),
            Let(INSIDE, ir.all_of([*mask, ir.below(ALONG, self.length)])),
            *self._counters(ALONG, walk.ranges),
            *self._masked(walk.body, (INSIDE,)),
        )
        if isinstance(self.length, int) and self.length <= self.width and not self.loops.accumulates:
            return Let(START, 0), *body
        first: Expression = ir.multiply(BLOCK_Y, self.width)
        return (Loop((Range(START, first, self.length, self.width * self.grid[1]),), body),)
