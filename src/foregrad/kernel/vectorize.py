"""Makes one counter step by whole vectors, and every value a vector along it."""

from typing import Any

from foregrad.ir import prims
from foregrad.ir.graph import Scalar
from foregrad.ir.sizes import Size
from foregrad.ir.types import BOOL, dense_strides
from foregrad.kernel import ir
from foregrad.kernel.ir import Array, Body, Expression, Function, Op, Place, Statement, Var

VALID = Var("n", ir.COUNT)  # how many lanes lie inside the loop's range


def vectorize(function: Function, counter: Var | None, length: Size, lanes: int) -> Function:
    """`length` is that of the counter's axis. Its ranges must be the innermost of their loops, and begin at a multiple
    of `lanes`."""
    vectorizer = _Vectorizer(counter, length, lanes)
    return Function(vectorizer.body(function.body, False), vectorizer.body(function.epilogue, False), lanes)


class _Vectorizer:
    def __init__(self, counter: Var | None, length: Size, lanes: int) -> None:
        self.counter, self.length, self.lanes = counter, length, lanes
        self.valid: Expression = VALID if length % lanes != 0 else lanes
        self.arrays: dict[Array, Array] = {}
        self.spread: set[Any] = set()  # the totals of which each lane holds a share

    def body(self, statements: Body, is_inside: bool) -> Body:
        """`is_inside` the counter's loop."""
        result: list[Statement] = []
        for statement in statements:
            rule = _RULES.get(type(statement))
            result += rule(self, statement, is_inside) if rule else (statement,)
        return tuple(result)

    def loop(self, loop: ir.Loop, is_inside: bool) -> Body:
        if not any(span.counter is self.counter for span in loop.ranges):
            return (loop._replace(body=self.body(loop.body, is_inside)),)
        ranges = tuple(span._replace(step=self.lanes) if span.counter is self.counter else span for span in loop.ranges)
        count = ir.Let(VALID, ir.minimum(Op("-", (self.length, self.counter)), self.lanes))  # type: ignore[arg-type]
        return (loop._replace(ranges=ranges, body=(*[count] * (self.valid is VALID), *self.body(loop.body, True))),)

    def _widened(self, array: Array, is_inside: bool) -> Array:
        """To whole vectors. One that is declared inside the counter's loop needs a vector for each element."""
        *others, last = (*array.shape, self.lanes) if is_inside else array.shape
        self.arrays[array] = Array(array.name, array.dtype, (*others, ir.ceil_divide(last, self.lanes) * self.lanes))
        return self.arrays[array]

    def _place(self, place: Place, otherwise: tuple[int, int]) -> Place:
        """`otherwise` has the step and the count for a place that is the same in all lanes."""
        if isinstance(place.memory, Array):
            array = self.arrays[place.memory]
            counters = (counter for counter, _ in place.terms)
            return Place(array, tuple(zip(counters, dense_strides(array.shape), strict=False)), 1, self.lanes)
        step = place.stride(self.counter)
        return Place(place.memory, place.terms, *((step, self.valid) if step else otherwise))

    def declare(self, declare: ir.Declare, is_inside: bool) -> Body:
        return (ir.Declare(self._widened(declare.array, is_inside)),)

    def load(self, load: ir.Load, is_inside: bool) -> Body:
        return (ir.Load(load.var, self._place(load.place, (0, self.lanes))),)

    def store(self, store: ir.Store, is_inside: bool) -> Body:
        return (ir.Store(self._place(store.place, (1, 1)), store.value, store.when),)

    def accumulator(self, accumulator: ir.Accumulator, is_inside: bool) -> Body:
        if isinstance(total := accumulator.total, Array):
            return (accumulator._replace(total=self._widened(total, is_inside)),)
        if not is_inside:
            self.spread.add(total)
        return (accumulator,)

    def accumulate(self, accumulate: ir.Accumulate, is_inside: bool) -> Body:
        into, function, value, _ = accumulate
        if isinstance(into, Place):
            return (accumulate._replace(into=self._place(into, (1, 1))),)
        if into not in self.spread or (is_inside and self.valid is not VALID):
            return (accumulate,)
        dtype, mask = ir.dtype_of(value), Op("first_lanes", (VALID if is_inside else 1,), BOOL)
        identity = Scalar(prims.identity(function, dtype), dtype)
        return (accumulate._replace(value=Op("where", (mask, value, identity), dtype)),)

    def finish(self, finish: ir.Finish, is_inside: bool) -> Body:
        var, total, function = finish
        if isinstance(total, Place):
            return (finish._replace(total=self._place(total, (0, self.lanes))),)
        if total not in self.spread:
            return (finish,)
        shares = Var(f"{var.name}_lanes", var.dtype)
        return finish._replace(var=shares), ir.Let(var, Op(f"reduce_{function}", (shares,), var.dtype))

    def check(self, check: ir.Check, is_inside: bool) -> Body:
        beyond = Op("bitwise_not", (Op("first_lanes", (self.valid,), BOOL),), BOOL)
        return (check._replace(ok=Op("bitwise_or", (check.ok, beyond), BOOL)) if is_inside else check,)


_RULES: dict[type, Any] = {
    ir.Loop: _Vectorizer.loop,
    ir.Declare: _Vectorizer.declare,
    ir.Load: _Vectorizer.load,
    ir.Store: _Vectorizer.store,
    ir.Accumulator: _Vectorizer.accumulator,
    ir.Accumulate: _Vectorizer.accumulate,
    ir.Finish: _Vectorizer.finish,
    ir.Check: _Vectorizer.check,
}
