"""Turns a formula's text into a function of its symbols' values. The text is parsed, and never run as Python."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from foregrad.ir import python_text

Reader = Callable[[Mapping[str, Any]], Any]

_FUNCTIONS: dict[str, Any] = {"abs": abs, "float": float, "max": max, "min": min, "repr": repr, "round": round}
_OPERATORS: dict[type[ast.AST], Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow},
    **{ast.LShift: operator.lshift, ast.RShift: operator.rshift},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.USub: operator.neg, ast.Not: operator.not_},
}


@functools.lru_cache(maxsize=1 << 14)
def reader(text: str) -> Reader:
    """The values may also have a replacement for a built-in function, under its name."""
    return _reader(python_text.parse(text, mode="eval").body)


def _reader(node: ast.expr) -> Reader:
    match node:
        case ast.Name("inf" | "nan" as name):
            return _reader(ast.Constant(float(name)))
        case ast.Name(name):
            return operator.itemgetter(name)
        case ast.Constant(constant):
            return lambda values: constant
        case ast.BinOp(ast.Constant(number), sign, right) if binary := _OPERATORS.get(type(sign)):
            second = _reader(right)
            return lambda values: binary(number, second(values))
        case ast.BinOp(_, sign) if type(sign) in _OPERATORS:
            return _left_fold(node)
        case ast.Compare(left, [comparison], [right]) if test := _OPERATORS.get(type(comparison)):
            first, second = _reader(left), _reader(right)
            return lambda values: test(first(values), second(values))
        case ast.UnaryOp(prefix, operand) if unary := _OPERATORS.get(type(prefix)):
            first = _reader(operand)
            return lambda values: unary(first(values))
        case ast.Call(ast.Name(name), operands, []) if name in _FUNCTIONS:
            parts = [*map(_reader, operands)]
            return lambda values: values.get(name, _FUNCTIONS[name])(*[part(values) for part in parts])
        case ast.Call(ast.Attribute(ast.Name("math"), name), operands, []) if not name.startswith("_"):
            function, parts = getattr(math, name), [*map(_reader, operands)]
            return lambda values: function(*[part(values) for part in parts])
        case ast.Call(ast.Attribute(operand, "is_integer"), [], []):
            first = _reader(operand)
            return lambda values: first(values).is_integer()
    raise ValueError(f"{ast.unparse(node)} is no formula")


def _left_fold(node: ast.expr) -> Reader:
    """A sum may have more terms than Python allows nested calls."""
    rest: list[tuple[Any, Reader]] = []
    while isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS and not isinstance(node.left, ast.Constant):
        rest.insert(0, (_OPERATORS[type(node.op)], _reader(node.right)))
        node = node.left
    first = _reader(node)

    def fold(values: Mapping[str, Any]) -> Any:
        total = first(values)
        for binary, operand in rest:
            total = binary(total, operand(values))
        return total

    return fold
