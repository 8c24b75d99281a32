"""Bodies: assignments and a final expression in a small subset of Python's syntax. They are interpreted, never run.

`a if test else b`, `and`, `or`, `not` and `is` act on arguments that are known when compiling. Everything else acts on
tensors too, through whatever objects the caller binds to the names.
"""

import ast
import contextlib
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from foregrad.errors import TableError, suggestion

CONSTANTS = {"inf": math.inf, "nan": math.nan, "pi": math.pi}
MAX_LENGTH, MAX_DEPTH = 8192, 100
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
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
    *(ast.Module, ast.Assign, ast.Expr, ast.Name, ast.Load, ast.Store, ast.Constant, ast.Tuple, ast.List, ast.Call),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.BoolOp, ast.And, ast.Or, ast.keyword),
)
_TOO_DEEP = f"the body is nested deeper than the limit of {MAX_DEPTH} levels. Name its parts, on lines of their own"


class Body:
    def __init__(self, text: str, parameters: set[str]) -> None:
        if len(text) > MAX_LENGTH:
            raise TableError(f"the body has {len(text)} characters, and the limit is {MAX_LENGTH}. Split it")
        try:
            module = ast.parse(text.strip())
        except (SyntaxError, ValueError) as error:
            problem = getattr(error, "msg", error)
            raise TableError(f"the body is not an expression: {problem}. Write it as in Python") from None
        except (RecursionError, MemoryError):
            raise TableError(_TOO_DEEP) from None
        self.functions: set[str] = set()
        self.names: set[str] = set()  # those that it reads
        self._steps: list[tuple[str, ast.expr]] = []
        known = parameters | CONSTANTS.keys()
        for statement in module.body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value) if statement is not module.body[-1]:
                    pass
                case ast.Expr(value=value) if statement is module.body[-1]:
                    name = ""
                case _:
                    raise TableError(
                        "a body is any number of 'name = expression' lines, then one expression. Use 'body: |'"
                    )
            self._check(value, known)
            self._steps.append((name, value))
            known.add(name)
        if not self._steps:
            raise TableError("the body is empty. Write an expression of the arguments")

    def _check(self, node: ast.AST, known: set[str], depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise TableError(_TOO_DEEP)
        children = list(ast.iter_child_nodes(node))
        match node:
            case ast.Name(id=name) if name not in known:
                hint = suggestion(name, known) or f" The names are: {', '.join(sorted(known))}."
                raise TableError(f"{name!r} is neither an argument nor assigned earlier.{hint}")
            case ast.Name(id=name):
                self.names.add(name)
            case ast.Call(func=ast.Name(id=name)):
                self.functions.add(name)
                children = children[1:]
            case ast.Compare(ops=[_, _, *_]) | ast.keyword(arg=None):
                raise _refusal(node)
            case ast.Constant(value=value) if not isinstance(value, int | float | str | None):
                raise _refusal(node)
            case ast.Call() if isinstance(node.func, _SYNTAX):
                raise _refusal(node)
            case _ if not isinstance(node, _SYNTAX):
                raise _refusal(node)
        for child in children:
            self._check(child, known, depth + 1)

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
                    return _arithmetic(node.op, value_of(node.left), value_of(node.right))
                case ast.Call(func=ast.Name(id=function)):
                    keywords = {str(keyword.arg): value_of(keyword.value) for keyword in node.keywords}
                    return call(function, *map(value_of, node.args), **keywords)
                case ast.UnaryOp():
                    return _OPERATORS[type(node.op)](value_of(node.operand))
                case ast.Compare():
                    return _OPERATORS[type(node.ops[0])](value_of(node.left), value_of(node.comparators[0]))
                case ast.IfExp():
                    return value_of(node.body if value_of(node.test) else node.orelse)
                case ast.BoolOp():
                    return (all if isinstance(node.op, ast.And) else any)(map(value_of, node.values))
            assert isinstance(node, ast.Tuple | ast.List)
            return tuple(map(value_of, node.elts))

        for name, expression in self._steps:
            names[name] = value_of(expression)
        return names[""]


def _refusal(node: ast.AST) -> TableError:
    remedy = "It has arithmetic, comparisons and plain calls: write sigmoid(x), not torch.sigmoid(x) or x.sigmoid()"
    with contextlib.suppress(RecursionError):
        return TableError(f"a body cannot use {(ast.unparse(node) or type(node).__name__)[:60]!r}. {remedy}")
    return TableError(_TOO_DEEP)


def _arithmetic(op: ast.operator, left: Any, right: Any) -> Any:
    """Python's own numbers and sequences could grow without end."""
    if isinstance(left, str | tuple | list) or isinstance(right, str | tuple | list):
        raise TypeError("arithmetic takes tensors and numbers")
    if type(left) is type(right) is int and (
        max(abs(left), abs(right)) > 2**63 or (type(op) is ast.Pow and right > 64)
    ):
        left = float(left)
    return _OPERATORS[type(op)](left, right)
