"""Unrolls and jams a walk that computes math: each statement is done for several vectors before the next.

Each step of an exponential waits for the one before, and a processor cannot look far enough ahead to start on the next
vector. A sum still takes its terms in the same order, so no result changes.
"""

from typing import Any

from foregrad.ir import prims
from foregrad.ir.sizes import Size, evaluate
from foregrad.kernel import ir
from foregrad.kernel.ir import Body, Function, Loop, Op, Role, Var
from foregrad.kernel.vectorize import VALID

MAX_STATEMENTS = 256
_MATH = frozenset(op.removeprefix("prim.") for op in prims.MATH)


def unroll_math(function: Function, counter: Var, length: Size) -> Function:
    """`counter` has been vectorised, and `length` is that of its axis."""
    lanes = function.lanes

    def rule(loop: Any) -> Body | None:
        if type(loop) is not Loop or loop.role is not Role.WALK or loop.ranges[-1].counter is not counter:
            return None
        body = tuple(statement for statement in loop.body if ir.defined_by(statement) is not VALID)
        fitting = (count for count in (4, 2) if count <= evaluate(length) // lanes)
        count = next((count for count in fitting if count * len(body) <= MAX_STATEMENTS), 1)
        if count == 1 or not any(map(_is_math, body)):
            return None
        *outer, span = loop.ranges
        width, end = count * lanes, span.end
        rest = end if length % width == 0 else _rounded_down(end, width)  # a tile begins at a multiple of the width
        loops = [Loop((span._replace(end=rest, step=width),), _jammed(body, counter, lanes, count))]
        loops += [Loop((span._replace(begin=rest),), loop.body)] * (rest is not end)
        return (Loop((*outer,), (*loops,)),)

    return function.rewritten(rule)


def _is_math(statement: Any) -> bool:
    return type(statement) is ir.Let and type(statement.value) is Op and statement.value.name in _MATH


def _rounded_down(end: Any, width: int) -> Any:
    return end - end % width if type(end) is int else Op("-", (end, Op("%", (end, width))))


def _jammed(body: Body, counter: Var, lanes: int, count: int) -> Body:
    defined = [var for var in map(ir.defined_by, body) if type(var) is Var]

    def copy(number: int) -> Body:
        new: dict[Var, Any] = {var: Var(f"{var.name}_{number}", var.dtype) for var in defined}
        return ir.substituted(body, new | {VALID: lanes, counter: ir.add(counter, number * lanes)})

    return tuple(statement for row in zip(*map(copy, range(count)), strict=True) for statement in row)
