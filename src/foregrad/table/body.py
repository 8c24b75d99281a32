"""Bodies: assignments and a final expression in a small subset of Python's syntax. They are interpreted, never run.

`a if test else b`, `and`, `or`, `not` and `is` act on arguments that are known when compiling. Everything else acts on
tensors too, through whatever objects the caller binds to the names.
"""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from foregrad.errors import TableError

CONSTANTS = {"inf": math.inf, "nan": math.nan, "pi": math.pi}
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
_SYNTAX = (
    *_OPERATORS,
    *(ast.Module, ast.Assign, ast.Expr, ast.Name, ast.Load, ast.Store, ast.Constant, ast.Tuple, ast.Call),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.BoolOp, ast.And, ast.Or),
)


class Body:
    def __init__(self, text: str, parameters: set[str]) -> None:
        try:
            module = ast.parse(text.strip())
        except SyntaxError as error:
            raise TableError(f"the body is not an expression: {error.msg}") from None
        self.functions: set[str] = set()
        self._steps: list[tuple[str, ast.expr]] = []
        known = parameters | CONSTANTS.keys()
        for statement in module.body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value) if statement is not module.body[-1]:
                    pass
                case ast.Expr(value=value) if statement is module.body[-1]:
                    name = ""
                case _:
                    raise TableError("a body is any number of 'name = expression' lines, then one expression")
            self._check(value, known)
            self._steps.append((name, value))
            known.add(name)
        if not self._steps:
            raise TableError("the body is empty")

    def _check(self, expression: ast.expr, known: set[str]) -> None:
        called = set()
        for node in ast.walk(expression):
            if not isinstance(node, _SYNTAX) or (isinstance(node, ast.Compare) and len(node.ops) > 1):
                raise TableError(f"a body cannot use {ast.unparse(node) or type(node).__name__!r}")
            if isinstance(node, ast.Call):
                called.add(node.func)
                self.functions.add(ast.unparse(node.func))
            elif isinstance(node, ast.Name) and node not in called and node.id not in known:
                raise TableError(f"{node.id!r} is neither an argument nor assigned earlier")

    def evaluate(self, arguments: Mapping[str, Any], call: Callable[..., Any]) -> Any:
        """The body's result, where `call(name, *operands)` applies a function."""
        names = {**CONSTANTS, **arguments}

        def value_of(node: ast.expr) -> Any:
            match node:
                case ast.Name():
                    return names[node.id]
                case ast.Constant():
                    return node.value
                case ast.BinOp():
                    return _OPERATORS[type(node.op)](value_of(node.left), value_of(node.right))
                case ast.Call(func=ast.Name(id=function)):
                    return call(function, *map(value_of, node.args))
                case ast.UnaryOp():
                    return _OPERATORS[type(node.op)](value_of(node.operand))
                case ast.Compare():
                    return _OPERATORS[type(node.ops[0])](value_of(node.left), value_of(node.comparators[0]))
                case ast.IfExp():
                    return value_of(node.body if value_of(node.test) else node.orelse)
                case ast.BoolOp():
                    return (all if isinstance(node.op, ast.And) else any)(map(value_of, node.values))
            assert isinstance(node, ast.Tuple)
            return tuple(map(value_of, node.elts))

        for name, expression in self._steps:
            names[name] = value_of(expression)
        return names[""]
