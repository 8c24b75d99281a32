"""Shares a vectorised function's rows among threads, each of which takes one run of them.

A total across rows becomes one for each thread, in scratch memory. The epilogue combines them in a fixed order,
and threads may share its columns.
"""

import math
from typing import Any

from foregrad.ir import prims
from foregrad.ir.graph import Scalar
from foregrad.ir.sizes import Size, apply, evaluate
from foregrad.kernel import ir
from foregrad.kernel.ir import THREAD, THREADS, Array, Body, Function, Loop, Op, Place, Statement, Var

TASK, OTHER, ELEMENT = Var("task"), Var("other"), Var("element")
CACHE_LINE = 128  # bytes, on the processors that have the longest
RUN = 256  # columns of the epilogue that one thread finishes together


def parallelize(function: Function, useful_threads: Size) -> Function:
    *opening, rows = function.body
    assert type(rows) is Loop
    counts = [ir.ceil_divide(span.end, span.step) for span in rows.ranges]  # type: ignore[arg-type]
    partials = _Partials([item for item in opening if type(item) is ir.Accumulator], function.lanes)
    body = *ir.rewritten(opening, partials.declared), _over_tasks(rows, counts), *partials.stores()
    threads = apply("max(1, min({}, {}))", int, math.prod(counts), useful_threads)
    epilogue = ir.rewritten(map(_among_finishers, function.epilogue), partials.combined)
    return Function(body, epilogue, function.lanes, threads, partials.size)


def _among_finishers(statement: Any) -> Statement:
    if type(statement) is not Loop or not statement.ranges or evaluate(statement.ranges[-1].end) <= RUN:
        return statement
    owner = Op("%", (ir.divide(statement.ranges[-1].counter, RUN), ir.FINISHERS))
    return statement._replace(body=(ir.If(Op("==", (owner, ir.FINISHER), ir.CONDITION), statement.body),))


def _over_tasks(rows: Loop, counts: list[Size]) -> Loop:
    tasks, counters = math.prod(counts), list[Statement]()
    for position, span in enumerate(rows.ranges):
        digit = ir.divide(TASK, math.prod(counts[position + 1 :]))
        digit = Op("%", (digit, counts[position])) if position else digit
        counters.append(ir.Let(span.counter, ir.multiply(digit, span.step)))  # type: ignore[arg-type]
    for position, statement in enumerate(rows.body):
        if type(statement) is ir.Exclusive:  # rows with one key go to one thread, which takes them in order
            is_mine = Op("==", (Op("owner", (statement.key, THREADS)), THREAD), ir.CONDITION)
            body = *counters, *rows.body[:position], ir.If(is_mine, rows.body[position + 1 :])
            return Loop((ir.Range(TASK, 0, tasks),), body)
    first, last = (ir.divide(Op("*", (thread, tasks)), THREADS) for thread in (THREAD, ir.add(THREAD, 1)))
    return Loop((ir.Range(TASK, first, last),), (*counters, *rows.body))


class _Partials:
    def __init__(self, accumulators: list[ir.Accumulator], lanes: int) -> None:
        self.lanes, self.size = lanes, 0
        self.homes: dict[Var | Array, tuple[Array, Size]] = {}  # with its offset in a thread's scratch memory
        for total, _ in accumulators:
            array = total if isinstance(total, Array) else Array(f"{total.name}_partial", total.dtype, (lanes,))
            self.homes[total] = array, self.size
            self.size += array.length * max(array.dtype.itemsize, 8 // lanes)  # whole words, so the next is aligned
        self.size += CACHE_LINE * bool(self.homes)  # which no two threads then share

    def _declare(self, total: Var | Array, thread: Var) -> ir.Declare:
        array, offset = self.homes[total]
        return ir.Declare(array, ir.add(ir.multiply(thread, self.size), offset))

    def _vector(self, total: Var | Array, *terms: tuple[Var, int]) -> Place:
        return Place(self.homes[total][0], terms, 1, self.lanes)

    def declared(self, statement: Any) -> Body | None:
        if type(statement) is not ir.Accumulator or not isinstance(array := statement.total, Array):
            return None
        if statement.function == "add":  # scratch memory starts as zeros
            return (self._declare(array, THREAD),)
        identity = Scalar(prims.identity(statement.function, array.dtype), array.dtype)
        fill = ir.Store(self._vector(array, (ELEMENT, 1)), identity)
        return self._declare(array, THREAD), Loop((ir.Range(ELEMENT, 0, array.length, self.lanes),), (fill,))

    def stores(self) -> list[Statement]:
        """Of the totals that were held in registers."""
        totals = [total for total in self.homes if isinstance(total, Var)]
        return [item for var in totals for item in (self._declare(var, THREAD), ir.Store(self._vector(var), var))]

    def combined(self, statement: Any) -> Body | None:
        if type(statement) is not ir.Finish:
            return None
        var, total, function = statement
        source: Any = total.memory if isinstance(total, Place) else total
        share = Var(f"{var.name}_share", var.dtype)
        load = ir.Load(share, total if isinstance(total, Place) else self._vector(total))
        body = self._declare(source, OTHER), load, ir.Accumulate(var, function, share)
        return ir.Accumulator(var, function), Loop((ir.Range(OTHER, 0, THREADS),), body)
