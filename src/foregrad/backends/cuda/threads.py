"""Maps a scalar function's rows and walks onto blocks and threads, as its geometry says."""

from typing import Any

from foregrad.backends.cuda.geometry import WARP, Digit, Geometry, count_of
from foregrad.ir.loop_nest import Axes
from foregrad.ir.sizes import Size
from foregrad.kernel import ir
from foregrad.kernel.ir import Array, Body, Expression, Function, Let, Loop, Op, Place, Statement, Var, When
from foregrad.kernel.lower import INDICES
from foregrad.kernel.vectorize import VALID

THREAD_X, BLOCK_X, BLOCK_Y, GRID_X = (Op(name, ()) for name in ("thread_x", "block_x", "block_y", "grid_x"))
SHARER, ROW_IN_BLOCK, GROUP, ROW, ALONG = map(Var, ("sharer", "row_in_block", "group", "row", "j"))
TURN, LIVE = Var("turn", ir.COUNT), Var("live", ir.CONDITION)


def map_to_threads(function: Function, geometry: Geometry) -> Function:
    """The function's scratch memory becomes that which a block shares."""
    mapping = _Mapping(geometry)
    *opening, rows = function.body
    assert type(rows) is Loop
    body = (
        *mapping.coordinates(),
        *mapping.body(opening, None),
        *mapping.rows(rows),
        *mapping.body(function.epilogue, None),
    )
    return Function(body, (), scratch=mapping.shared_bytes)


class _Mapping:
    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.shared_bytes, self.arrays = geometry, 0, dict[Array, Array]()
        # Threads that have no row must still meet the others at each barrier, so they repeat row 0 with no effect.
        has_spare = geometry.overshoots(geometry.across) or count_of(geometry.across) % geometry.rows_per_block != 0
        self.live: When = (LIVE,) * bool(has_spare and geometry.loops.inner)

    def coordinates(self) -> list[Statement]:
        geometry = self.geometry
        fast, slow = (ROW_IN_BLOCK, SHARER) if geometry.lanes_are_rows else (SHARER, ROW_IN_BLOCK)
        width = geometry.rows_per_block if geometry.lanes_are_rows else geometry.sharers
        part = ir.add(ir.multiply(BLOCK_X, geometry.rows_per_block), ROW_IN_BLOCK) if geometry.sums_columns else BLOCK_Y
        return [
            Let(fast, Op("%", (THREAD_X, width))),
            Let(slow, Op("%", (ir.divide(THREAD_X, width), geometry.threads // width))),
            *[Let(ir.PART, part)] * bool(geometry.parts),
        ]

    def rows(self, rows: Loop) -> Body:
        geometry, counters = self.geometry, self._counters(ROW, self.geometry.across)
        bounds = [ir.below(counters[axis], geometry.nest.sizes[axis]) for axis in geometry.overshoots(geometry.across)]
        is_live = ir.all_of([ir.below(ROW, count_of(geometry.across)), *bounds])
        if self.live:
            counters = {axis: Op("select", (LIVE, value, 0)) for axis, value in counters.items()}
        body = *self._declared(counters, geometry.outer), *self.body(rows.body, self.live)
        if self.live:
            body = Let(LIVE, is_live), *body
        elif not geometry.loops.inner:
            body = (ir.If(is_live, body),)
        body = Let(ROW, ir.add(ir.multiply(GROUP, geometry.rows_per_block), ROW_IN_BLOCK)), *body
        if geometry.sums_columns:
            return (Loop((ir.Range(GROUP, BLOCK_X, geometry.groups, GRID_X),), body),)
        return Let(GROUP, BLOCK_X), *body

    def _counters(self, position: Var, digits: list[Digit]) -> dict[int, Expression]:
        counters: dict[int, Expression] = {}
        below: Size = 1
        for place, (axis, radix, step) in enumerate(digits, 1):
            digit = ir.divide(position, below)
            digit = Op("%", (digit, radix)) if place < len(digits) else digit
            counters[axis] = ir.add(counters.get(axis, 0), ir.multiply(digit, step))
            below *= radix
        return counters

    def _declared(self, counters: dict[int, Expression], axes: Axes) -> list[Statement]:
        geometry, declared = self.geometry, list[Statement]()
        declared += (Let(INDICES[axis], value) for axis, value in counters.items())
        if geometry.has_tail and axes & geometry.vector:
            left = Op("-", (geometry.nest.size(geometry.vector), INDICES[geometry.loops.vector or 0]))
            declared.append(Let(VALID, Op("lanes_left", (left, geometry.gap), ir.COUNT)))
        return declared

    def _walk(self, body: Body) -> Loop:
        geometry, counters = self.geometry, self._counters(ALONG, self.geometry.along)
        length, turns = count_of(geometry.along), geometry.turns
        bounds = [ir.below(counters[axis], geometry.nest.sizes[axis]) for axis in geometry.overshoots(geometry.along)]
        bounds += [ir.below(ALONG, length)] * bool(turns and turns * geometry.sharers != length)
        body = *self._declared(counters, geometry.loops.inner), *body
        body = (ir.If(ir.all_of(bounds), body),) if bounds else body
        if turns:
            position = Let(ALONG, ir.add(ir.multiply(TURN, geometry.sharers), SHARER))
            return Loop((ir.Range(TURN, 0, turns),), (position, *body), unroll=turns)
        first = ir.add(ir.multiply(BLOCK_Y, geometry.sharers), SHARER) if geometry.loops.accumulates else SHARER
        return Loop((ir.Range(ALONG, first, length, geometry.sharers * geometry.grid[1]),), body, ir.Role.WALK)

    def body(self, statements: Any, live: When | None, is_walk: bool = False) -> Body:
        """`live` is None outside the rows, where every thread acts for itself."""
        result: list[Statement] = []
        for statement in statements:
            kind = type(statement)
            if kind is Loop:
                result.append(self._walk(self.body(statement.body, live, is_walk=True)))
            elif kind is ir.Finish and type(statement.total) is Var:
                result += *self._combining(statement.total, statement.function), statement
            elif kind in (ir.Store, ir.Accumulate) and type(place := statement[0]) is Place and live is not None:
                is_kept = kind is ir.Store and type(place.memory) is Array
                when = () if is_kept else live if is_walk else (*live, *self._leads(place))
                result.append(self._in_registers(statement._replace(when=(*when, *statement.when))))
            else:
                result.append(self._in_registers(statement))
        return tuple(result)

    def _leads(self, place: Place) -> When:
        """Of the threads that share a row, one stores for it."""
        is_split = self.geometry.loops.accumulates and not place.stride(ir.PART)
        return *[ir.is_zero(SHARER)] * (self.geometry.sharers > 1), *[ir.is_zero(BLOCK_Y)] * is_split

    def _in_registers(self, statement: Any) -> Statement:
        """A thread holds only its own turns of an array along the row."""
        if type(array := ir.defined_by(statement)) is Array:
            self.arrays[array] = Array(array.name, array.dtype, (self.geometry.turns or 0,))
            return ir.substituted(statement, self.arrays)
        for position, part in enumerate(statement):
            if type(part) is Place and type(part.memory) is Array:
                return statement._replace(
                    **{statement._fields[position]: Place(self.arrays[part.memory], ((TURN, 1),))}
                )
        return statement

    def _combining(self, total: Var, function: str) -> Body:
        geometry = self.geometry
        apart, lanes = (geometry.rows_per_block, geometry.lanes) if geometry.lanes_are_rows else (1, 1)
        is_shared = geometry.sharers > 1 and geometry.sharers * apart > WARP
        slots = is_shared * geometry.threads // WARP * apart * lanes
        self.shared_bytes = max(self.shared_bytes, slots * total.dtype.itemsize)
        effect = ir.Effect("combine_in_block" if is_shared else "combine", (function, geometry.sharers, apart, total))
        return (effect,) * (geometry.sharers > 1)
