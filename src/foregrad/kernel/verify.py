"""Checks a function of the loop IR. Under FOREGRAD_VERIFY=1 that is done after every pass."""

from typing import Any

from foregrad.ir import prims
from foregrad.ir.verify import InvalidGraph, is_verifying
from foregrad.kernel import ir

_GIVEN = (ir.THREAD, ir.THREADS, ir.FINISHER, ir.FINISHERS, ir.PART)
_ARITHMETIC = frozenset(op.removeprefix("prim.") for op in prims.POINTWISE - {prims.WHERE, prims.PHILOX})


def checked(function: ir.Function) -> ir.Function:
    if is_verifying():
        verify(function)
    return function


def verify(function: ir.Function) -> None:
    totals = [statement.total for statement in function.body if type(statement) is ir.Accumulator]
    try:
        _verify(function.body, {var.name: var for var in _GIVEN}, set())
        _verify(function.epilogue, {var.name: var for var in (*_GIVEN, *totals * (not function.scratch))}, set())
    except InvalidGraph as error:
        raise InvalidGraph(f"{error}, in\n{function}") from None


def _verify(body: ir.Body, outer: dict[str, Any], totals: set[Any]) -> None:
    scope = dict(outer)
    for statement in body:
        if type(statement) is ir.Loop:
            inner = dict(scope)
            for counter, *bounds in statement.ranges:
                _check_uses(tuple(bounds), inner)
                _define(counter, inner)
            _verify(statement.body, inner, totals)
        elif type(statement) is ir.If:
            _check_uses(statement.condition, scope)
            _verify(statement.body, scope, totals)
        else:
            defined = ir.defined_by(statement)
            _check_uses(statement[defined is not None :], scope)
            _check_types(statement, totals)
            if defined:
                _define(defined, scope)


def _define(var: Any, scope: dict[str, Any]) -> None:
    if scope.setdefault(var.name, var) is not var:
        raise InvalidGraph(f"{var.name} is defined twice")


def _check_uses(parts: Any, scope: dict[str, Any]) -> None:
    for var in ir.variables_in(parts):
        if scope.get(var.name) is not var:
            raise InvalidGraph(f"{var.name} is used where it is not defined")


def _check_types(statement: Any, totals: set[Any]) -> None:
    kind = type(statement)
    if kind is ir.Accumulator:
        totals.add(statement.total)
    elif kind is ir.Accumulate and type(statement.into) is ir.Var and statement.into not in totals:
        raise InvalidGraph(f"{statement.into.name} is changed, but is no total")
    elif kind is ir.Let and type(op := statement.value) is ir.Op and op.name in _ARITHMETIC:
        if len({ir.dtype_of(arg).computed_in for arg in op.args}) > 1:
            raise InvalidGraph(f"the operands of {statement.var.name} differ in type")
    elif kind is ir.Store:
        memory = statement.place.memory
        if type(memory) is ir.Buffer and not memory.is_written:
            raise InvalidGraph("an input is written")
        if memory.dtype.computed_in != ir.dtype_of(statement.value).computed_in:
            raise InvalidGraph(f"a {ir.dtype_of(statement.value)} is stored as a {memory.dtype}")
