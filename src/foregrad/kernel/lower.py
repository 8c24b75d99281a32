"""Turns a fused loop nest into scalar loops.

Each row is walked once for each stage. Values are emitted on demand, at the outermost level where they can be computed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Scalar, Value
from foregrad.ir.loop_nest import Access, Axes, Member
from foregrad.ir.stages import Level, Stages
from foregrad.ir.types import DType, dense_strides
from foregrad.kernel import ir
from foregrad.kernel.ir import Array, Buffer, Expression, Op, Place, Role, Statement, Var

INDICES = tuple(Var(f"i{axis}") for axis in range(128))  # the counter of each of a loop nest's axes


class Choices(NamedTuple):
    """What a backend decides."""

    accumulator: Callable[[Member], DType]
    # Whether a value is kept for a later walk, given how many are already. Otherwise it is loaded or computed again.
    keeps: Callable[[Access, int], bool]
    # Where each total across rows goes, by its member's position, if another kernel is to finish it. The last of its
    # strides is that of PART.
    partials: Mapping[int, Access] = MappingProxyType({})
    has_atomics: bool = False  # without them, a scatter's index must be known before its row begins


def lower(stages: Stages, in_place: Mapping[Value, Value], choices: Choices) -> ir.Function:
    """`in_place` gives the input whose memory a stored buffer takes over."""
    stores = [position for position, member in enumerate(stages.members) if member.result.buffer in stages.stored]
    body, totals = _Lowering(stages, in_place, choices, "t"), dict[int, Var | Place]()
    statements = body.rows([position for position in stores if not stages.late[position]], totals)
    late = [*totals] if choices.partials else [position for position in stores if stages.late[position]]
    return ir.Function(statements, _Lowering(stages, in_place, choices, "u").epilogue(late, totals))


def place_of(access: Access, stages: Stages, in_place: Mapping[Value, Value], is_written: bool = False) -> Place:
    buffer = access.buffer
    for result in stages.stored if in_place else ():  # an input is reached through what replaces it: no two alias
        if buffer is not None and in_place.get(result) is buffer:
            buffer, is_written = result, True
    counters = (*INDICES[: len(stages.nest.sizes)], ir.PART)
    terms = tuple([term for term in zip(counters, access.strides, strict=False) if term[1]])
    return Place(Buffer(buffer, access.dtype, access.offset, is_written), terms)


@dataclass(eq=False)
class _Walk:
    statements: list[Statement] = field(default_factory=list)
    values: dict[Access, Expression] = field(default_factory=dict)


class _Lowering:
    def __init__(self, stages: Stages, in_place: Mapping[Value, Value], choices: Choices, prefix: str) -> None:
        self.stages, self.members, self.choices, self.prefix = stages, stages.members, choices, prefix
        self.in_place = {buffer: in_place[buffer] for buffer in stages.stored if buffer in in_place}
        self.opening: list[Statement] = []
        self.row: list[Statement | _Walk] = []
        self.walk = _Walk()
        self.values: dict[Access, Expression] = {}  # above the level of elements
        self.kept: dict[Access, Place] = {}
        self.totals: Mapping[int, Var | Place] = {}
        self.count = 0

    def rows(self, stores: list[int], totals: dict[int, Var | Place]) -> ir.Body:
        """Adds to `totals` those that the epilogue finishes."""
        stages, loops = self.stages, self.stages.loops
        for member in self.members:
            if member.node.op == prims.SCATTER and member.indices and not self.choices.has_atomics:
                self.row.append(ir.Exclusive(Op("index", (self._value(member.indices),))))
        turns = {position: stages.stage[position] for position in stores}
        for position in stores:  # an operand that is stored over may be read in every walk
            if self.members[position].result.buffer in self.in_place:
                turns[position] = max(turns[position], stages.last_walk)
        for stage in range(max(stages.stage) + 1):
            self.walk, along = _Walk(), dict[int, Var | Place]()
            due = [position for position in stores if turns[position] == stage]
            for position in due if self.in_place else ():  # a store may go over an operand, so loads come first
                if self.members[position].node.op != prims.SCATTER:
                    self._value(self.members[position].result)
            for position, member in enumerate(self.members):
                if member.reduced and stages.stage[position] == stage + loops.along_row(member):
                    is_along = loops.along_row(member) or (self.choices.partials and member.reduced == loops.inner)
                    (along if is_along else totals)[position] = self._accumulate(member, bool(is_along))
            for position in sorted(due, key=lambda position: self.members[position].node.op != prims.SCATTER):
                self._store(self.members[position], stages.nest.axes)
            self.row.append(self.walk)
            for position, total in along.items():
                if position in self.choices.partials:
                    self._store_partial(position, total, Level.ROW)
                else:
                    self.values[self.members[position].result] = self._finished(position, total, Level.ROW)
        declarations = (ir.Declare(place.memory) for place in self.kept.values() if type(place.memory) is Array)
        return *self.opening, ir.Loop(self._ranges(stages.outer), (*declarations, *self._row()), Role.ROWS)

    def epilogue(self, stores: list[int], totals: Mapping[int, Var | Place]) -> ir.Body:
        self.totals = totals
        for position in stores:
            if position in self.choices.partials:
                self._store_partial(position, totals[position], Level.ELEMENT)
            else:
                self._store(self.members[position], self.stages.loops.inner)
        self.row.append(self.walk)
        return *self.opening, *self._row()

    def _ranges(self, axes: Axes) -> tuple[ir.Range, ...]:
        return tuple(ir.Range(INDICES[axis], 0, self.stages.nest.sizes[axis]) for axis in self.stages.axes_of(axes))

    def _row(self) -> list[Statement]:
        ranges = self._ranges(self.stages.loops.inner)
        parts = (part for part in self.row if not isinstance(part, _Walk) or part.statements)
        return [ir.Loop(ranges, (*part.statements,), Role.WALK) if isinstance(part, _Walk) else part for part in parts]

    # Values

    def _emit(self, level: Level, statement: Statement) -> None:
        (self.opening, self.row, self.walk.statements)[level].append(statement)

    def _name(self, prefix: str = "") -> str:
        self.count += 1
        return f"{prefix or self.prefix}{self.count}"

    def _level(self, access: Access) -> Level:
        position = self.stages.position.get(access)
        return self.stages.level_of(access.axes) if position is None else self.stages.level[position]

    def _let(self, level: Level, name: str, args: Any, dtype: DType) -> Expression:
        if name == "cast" and type(args[0]) is Var and args[0].dtype == dtype:
            return args[0]
        self._emit(level, ir.Let(var := Var(self._name(), dtype), Op(name, (*args,), dtype)))
        return var

    def _load(self, level: Level, place: Place, dtype: DType) -> Var:
        self._emit(level, ir.Load(var := Var(self._name(), dtype), place))
        return var

    def _value(self, operand: Access | Scalar) -> Expression:
        if isinstance(operand, Scalar):
            return operand
        level = self._level(operand)
        values = self.walk.values if level == Level.ELEMENT else self.values
        if operand not in values:
            if level == Level.ELEMENT and (kept := self._kept(operand)):
                values[operand] = self._load(level, kept, operand.dtype)
            elif (position := self.stages.position.get(operand)) is None:
                values[operand] = self._load(level, self._place(operand), operand.dtype)
            elif position in self.totals:
                values[operand] = self._finished(position, self.totals[position], level)
            else:
                values[operand] = self._computed(self.members[position], level)
        return values[operand]

    def _computed(self, member: Member, level: Level) -> Expression:
        op, dtype = member.node.op, member.result.dtype
        if op == prims.GATHER:
            return self._load(level, self._indexed(member, self._place(member.accesses[0])), dtype)
        args = [*map(self._value, member.operands)]
        if op == prims.CHECK:
            self._emit(level, ir.Check(args[1], member.node.args[2]))
        if op == prims.DEVIATIONS:  # of one element
            return self._let(level, "sub", args * 2, dtype)
        if op in (prims.COPY, prims.IOTA, prims.CHECK) or op in prims.REDUCTIONS:  # the last when it reduces nothing
            return self._let(level, "cast", args[:1], dtype)
        return self._let(level, op.removeprefix("prim."), args, dtype)

    def _kept(self, operand: Access) -> Place | None:
        if operand not in self.kept:
            earlier = next((part for part in self.row if isinstance(part, _Walk) and operand in part.values), None)
            if not (earlier and self.choices.keeps(operand, len(self.kept))):
                return None
            self.kept[operand] = self._along_row("kept", operand.dtype.computed_in)
            earlier.statements.append(ir.Store(self.kept[operand], earlier.values[operand]))
        return self.kept[operand]

    # Memory

    def _place(self, access: Access, is_written: bool = False) -> Place:
        return place_of(access, self.stages, self.in_place, is_written)

    def _along_row(self, name: str, dtype: DType) -> Place:
        """In a new array, with an element for each of the row's."""
        counters, _, shape, _ = zip(*self._ranges(self.stages.loops.inner), strict=True)
        return Place(Array(self._name(name), dtype, shape), tuple(zip(counters, dense_strides(shape), strict=True)))

    def _indexed(self, member: Member, place: Place) -> Place:
        """Where its index moves a gather or a scatter."""
        step: Any = member.operands[-1]
        assert member.indices
        return place._replace(terms=(*place.terms, (Op("index", (self._value(member.indices),)), step.value)))

    def _store(self, member: Member, looped: Axes) -> None:
        stages, span = self.stages, member.span & ~member.reduced
        level, place = max(stages.level_of(span), Level.ROW), self._place(member.result, is_written=True)
        repeated = looped & ~span & (stages.outer if level == Level.ROW else stages.nest.axes)
        once = tuple(ir.is_zero(INDICES[axis]) for axis in stages.axes_of(repeated)) if repeated else ()
        if member.node.op == prims.SCATTER:
            self._emit(level, ir.Accumulate(self._indexed(member, place), "add", self._value(member.operands[1]), once))
        else:
            self._emit(level, ir.Store(place, self._value(member.result), once))

    # Reductions

    def _accumulate(self, member: Member, is_along: bool) -> Var | Place:
        dtype, function = self.choices.accumulator(member), prims.REDUCTIONS[member.node.op]
        has_columns = not is_along and member.span != member.reduced
        total: Any = self._along_row("columns", dtype) if has_columns else Var(self._name("total"), dtype)
        self._emit(
            Level.ROW if is_along else Level.KERNEL, ir.Accumulator(total.memory if has_columns else total, function)
        )
        self._emit(self.stages.level_of(member.span), ir.Accumulate(total, function, self._value(member.operands[0])))
        return total

    def _total(self, member: Member, total: Var | Place, level: Level) -> Var:
        var = Var(self._name(), self.choices.accumulator(member))
        self._emit(level, ir.Finish(var, total, prims.REDUCTIONS[member.node.op]))
        return var

    def _finished(self, position: int, total: Var | Place, level: Level) -> Expression:
        member = self.members[position]
        return self._let(level, "cast", [self._total(member, total, level)], member.result.dtype)

    def _store_partial(self, position: int, total: Var | Place, level: Level) -> None:
        place = self._place(self.choices.partials[position], is_written=True)
        self._emit(level, ir.Store(place, self._total(self.members[position], total, level)))
