"""Gives each thread several lanes: neighbouring elements, which it loads and stores together.

Each run of straight code becomes its loads, then one loop over the lanes, and then its stores. What passes between
those lies in packs, which are arrays that the compiler keeps in registers.
"""

import itertools
from typing import Any

from foregrad.backends.cuda.geometry import Geometry
from foregrad.ir.graph import Value
from foregrad.ir.sizes import Formula, evaluate
from foregrad.kernel import ir
from foregrad.kernel.ir import Array, Body, Buffer, Function, Loop, Place, Statement, Var, When
from foregrad.kernel.lower import INDICES
from foregrad.kernel.vectorize import VALID

LANE = Var("l", ir.COUNT)
MAX_UNROLLED = 32  # statements in a walk of unknown length


class Lanes:
    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.count = geometry, geometry.lanes
        self.counter = INDICES[geometry.loops.vector] if geometry.loops.vector is not None and self.count > 1 else None
        self.is_valid: When = (ir.below(LANE, VALID),) * geometry.has_tail
        self.varying: set[Var] = set()
        self.homes: dict[Var | Array, Place] = {}  # in packs. A term for each index that the old place had goes first
        # The packed moves need these buffers to start on 16 bytes, and these remainders to be 0.
        self.aligned: dict[Value, None] = {}
        self.misfits: dict[Formula, None] = {}
        self._head, self._loop, self._tail = (list[Statement]() for _ in range(3))

    def split(self, function: Function) -> Function:
        self._find_varying(function.body)
        return function._replace(body=self._body(function.body, False))

    def _find_varying(self, body: Body) -> None:
        """Also gives arrays and totals their packs."""
        varying: set[Any] = {self.counter}
        for statement in ir.statements_in(body):
            kind = type(statement)
            if kind is ir.Accumulator and (type(statement.total) is Array or self.geometry.lanes_are_rows):
                varying.add(statement.total)
            elif kind is ir.Store and type(statement.place.memory) is Array and statement.value in varying:
                varying.add(statement.place.memory)
            elif kind in (ir.Let, ir.Load, ir.Finish) and statement.var.dtype not in (ir.INDEX, ir.COUNT, ir.CONDITION):
                varying.update([statement.var] * (not varying.isdisjoint(ir.variables_in(statement[1]))))
        self.varying = varying - {self.counter} if self.counter else set()

    def _body(self, body: Body, sees_lanes: bool) -> Body:
        result: list[Statement] = []
        runs = [[*run] for _, run in itertools.groupby(body, key=lambda item: type(item) in (Loop, ir.If))]
        for run in runs:
            if type(run[0]) in (Loop, ir.If):
                result += (self._nested(statement, sees_lanes) for statement in run)
            else:
                sees_lanes |= any(ir.defined_by(item) is self.counter for item in run) and bool(self.counter)
                result += self._straight(run, sees_lanes, is_last=run is runs[-1])
        return tuple(result)

    def _nested(self, statement: Any, sees_lanes: bool) -> Statement:
        statement = statement._replace(body=self._body(statement.body, sees_lanes))
        if type(statement) is Loop and statement.role is ir.Role.WALK:
            return statement._replace(unroll=4 if len([*ir.statements_in(statement.body)]) < MAX_UNROLLED else 1)
        return statement

    def _straight(self, run: list[Statement], sees_lanes: bool, is_last: bool) -> list[Statement]:
        self._head, self._loop, self._tail = [], [], []
        head, loop, tail = self._head, self._loop, self._tail
        for statement in run:
            _RULES[type(statement)](self, statement, sees_lanes)
        defined = [var for var in map(ir.defined_by, loop) if type(var) is Var]
        used = dict.fromkeys(var for var in ir.variables_in(tuple(loop)) if type(var) is Var and var in self.varying)
        loop[:0] = (ir.Load(var, self.homes[var]) for var in used if var not in defined)
        for var in () if is_last else defined:
            if var not in self.homes:  # a later run may need it
                self.homes[var] = self._pack(f"{var.name}_lanes", var.dtype)
                loop.append(ir.Store(self.homes[var], var))
        return [*head, *[Loop((ir.Range(LANE, 0, self.count),), (*loop,), unroll=self.count)] * bool(loop), *tail]

    def _pack(self, name: str, dtype: Any) -> Place:
        self._head.append(ir.Declare(array := Array(name, dtype.computed_in, (self.count,))))
        return Place(array, ((LANE, 1),))

    def _at_home(self, place: Var | Place) -> Place:
        if isinstance(place, Var):
            return self.homes[place]
        home = self.homes[place.memory]  # type: ignore[index]
        width = self.count if home.terms else 1
        return home._replace(terms=(*((factor, stride * width) for factor, stride in place.terms), *home.terms))

    def _in_lane(self, place: Place) -> Place:
        step = place.stride(self.counter) * self.geometry.gap
        return place._replace(terms=(*place.terms, (LANE, step))) if step else place

    def _moves(self, verb: str, place: Place, pack: Place, when: When = ()) -> Statement:
        """All lanes between a buffer and a pack: in one instruction, if they are neighbours and aligned."""
        buffer: Any = place.memory
        step, valid = place.stride(self.counter) * self.geometry.gap, VALID if self.is_valid else self.count
        numbers = buffer.offset, *(stride for factor, stride in place.terms if factor is not self.counter)
        misfits = [left for number in numbers if (left := number % self.count)]
        if step != 1 or any(evaluate(tuple(misfits))) or buffer.dtype.itemsize > 8:
            return ir.Effect(verb, (pack.memory, place, step, valid), when)
        self.aligned[buffer.value] = None
        self.misfits |= dict.fromkeys(misfit for misfit in misfits if isinstance(misfit, Formula))
        return ir.Effect(f"{verb}_packed", (pack.memory, place, valid), when)

    def _emit(self, statement: Statement, has_lanes: bool) -> None:
        (self._loop if has_lanes else self._head).append(statement)

    def let(self, let: ir.Let, sees_lanes: bool) -> None:
        self._emit(let, let.var in self.varying)

    def declare(self, statement: ir.Declare | ir.Accumulator, sees_lanes: bool) -> None:
        old: Any = statement[0]
        has_lanes = old in self.varying
        array = Array(old.name, old.dtype, (*getattr(old, "shape", ()), self.count if has_lanes else 1))
        self.homes[old] = Place(array, ((LANE, 1),) * has_lanes)
        self._head.append(ir.substituted(statement, {old: array}))

    def finish(self, finish: ir.Finish, sees_lanes: bool) -> None:
        self._emit(ir.Load(finish.var, self._at_home(finish.total)), finish.var in self.varying)

    def effect(self, effect: ir.Effect, sees_lanes: bool) -> None:
        self._head.append(ir.substituted(effect, {var: self.homes[var].memory for var in ir.variables_in(effect)}))

    def load(self, load: ir.Load, sees_lanes: bool) -> None:
        var, place, _ = load
        if not isinstance(place.memory, Buffer):
            self._emit(ir.Load(var, self._at_home(place)), var in self.varying)
        elif var not in self.varying:
            self._head.append(load)
        elif not place.memory.value or not self.varying.isdisjoint(ir.variables_in(place)):  # each lane for itself
            self._loop.append(ir.Load(var, self._in_lane(place), self.is_valid * bool(place.memory.value)))
        else:
            self.homes[var] = self._pack(f"{var.name}_lanes", var.dtype)
            self._head.append(self._moves("load", place, self.homes[var]))

    def store(self, store: ir.Store, sees_lanes: bool) -> None:
        place, value, when = store
        if not isinstance(place.memory, Buffer):
            self._emit(ir.Store(self._at_home(place), value), place.memory in self.varying)
        elif not place.stride(self.counter):
            self._tail.append(store)
        else:
            pack = self._pack(f"stored{len(self.homes)}", place.memory.dtype)
            self.homes[pack.memory] = pack  # type: ignore[index]
            self._loop.append(ir.Store(pack, value))
            self._tail.append(self._moves("store", place, pack, when))

    def accumulate(self, accumulate: ir.Accumulate, sees_lanes: bool) -> None:
        into, function, value, when = accumulate
        has_lanes = sees_lanes and self.counter not in {*ir.variables_in(when)}
        if isinstance(into, Place) and isinstance(into.memory, Buffer):
            into, is_masked = self._in_lane(into) if has_lanes else into, has_lanes
        else:
            into = self._at_home(into)
            is_masked = has_lanes and not into.stride(LANE)
        self._emit(ir.Accumulate(into, function, value, when + self.is_valid * is_masked), has_lanes)

    def check(self, check: ir.Check, sees_lanes: bool) -> None:
        if check.error != "zero_division":  # as in eager, dividing an integer by zero on a GPU raises nothing
            has_lanes = check.ok in self.varying
            self._emit(check._replace(when=self.is_valid * has_lanes), has_lanes)


_RULES: dict[type, Any] = {
    ir.Let: Lanes.let,
    ir.Declare: Lanes.declare,
    ir.Accumulator: Lanes.declare,
    ir.Finish: Lanes.finish,
    ir.Effect: Lanes.effect,
    ir.Load: Lanes.load,
    ir.Store: Lanes.store,
    ir.Accumulate: Lanes.accumulate,
    ir.Check: Lanes.check,
}
