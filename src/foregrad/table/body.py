"""Bodies: assignments and a final expression in a small subset of Python's syntax. They are interpreted, never run.

`a if test else b`, `and`, `or`, `not` and `is` act on arguments that are known when compiling. Everything else acts on
tensors too, through whatever objects the caller binds to the names.
"""

import ast
import contextlib
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from foregrad.errors import suggestion
from foregrad.ir import python_text
from foregrad.table.document import Located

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
_BITWISE = {ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.Invert: "~"}
_POWER = "Write ** for a power"
_TOO_DEEP = f"the body is nested deeper than the limit of {MAX_DEPTH} levels. Name its parts, on lines of their own"


class Body:
    def __init__(self, text: str, parameters: set[str], tensors: Collection[str] = ()) -> None:
        """`tensors` are the parameters that a branch must not depend on."""
        self._text = text
        if len(text) > MAX_LENGTH:
            raise self.error(None, f"the body has {len(text)} characters, and the limit is {MAX_LENGTH}. Split it")
        try:
            module = python_text.parse(text.strip())
        except (SyntaxError, ValueError) as error:
            problem = f"the body is not an expression: {getattr(error, 'msg', error)}"
            raise self.error(error, f"{problem}. Write it as in Python, and several lines after 'body: |'") from None
        except (RecursionError, MemoryError):
            raise self.error(None, _TOO_DEEP) from None
        self.functions: dict[str, ast.Call] = {}  # the first call of each
        self.calls, self.terms = Counter[str](), 0  # terms are its names, numbers, operations and calls
        self.names: set[str] = set()  # those that it reads
        self._assignments: list[tuple[str, ast.expr]] = []
        self.false_powers: list[ast.BinOp] = []  # such as x^2
        self._tensors = set(tensors)
        known = parameters | CONSTANTS.keys()
        for statement in module.body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value) if statement is not module.body[-1]:
                    pass
                case ast.Expr(value=value) if statement is module.body[-1]:
                    name = ""
                case _:
                    form = "a body is any number of 'name = expression' lines, then one expression"
                    raise self.error(statement, f"{form}, with no 'return'. Use 'body: |'")
            (self._tensors.add if self._check(value, known) else self._tensors.discard)(name)
            self._assignments.append((name, value))
            known.add(name)
        if not self._assignments:
            raise self.error(None, "the body is empty. Write an expression of the arguments")

    def error(self, node: Any, message: str) -> Located:
        return Located(self.line_of(node), message)

    def line_of(self, node: Any) -> int:
        """In the file. With no node, it is the body's first."""
        line = getattr(self._text, "line", 1)
        if getattr(self._text, "is_block", False) and getattr(node, "lineno", None):
            line += self._text[: -len(self._text.lstrip())].count("\n") + node.lineno
        return line

    def _check(self, node: ast.AST, known: set[str], depth: int = 0) -> bool:
        """Gives whether its value may come from a tensor argument's."""
        if depth > MAX_DEPTH:
            raise self.error(node, _TOO_DEEP)
        children = list(ast.iter_child_nodes(node))
        self.terms += isinstance(node, ast.expr)
        match node:
            case ast.Name(id=name) if name not in known:
                hint = suggestion(name, known) or f" The names are: {', '.join(sorted(known))}."
                raise self.error(node, f"{name!r} is neither an argument nor assigned earlier.{hint}")
            case ast.Name(id=name):
                self.names.add(name)
                return name in self._tensors
            case ast.Call(func=ast.Name(id=name)):
                self.functions.setdefault(name, node)
                self.calls[name] += 1
                children = children[1:]
            case ast.Compare(ops=[_, _, *_]):
                raise self._refusal(node, "Put each comparison in parentheses, as in (0 < x) & (x < 1)")
            case ast.BinOp(op=op) if type(op) not in _OPERATORS:
                raise self._refusal(node, "Its operators are + - * / // % ** & | ^ and ~")
            case ast.Compare(ops=[op]) if type(op) not in _OPERATORS:
                raise self._refusal(node, "Compare with == or !=")
            case ast.Subscript():
                raise self._refusal(node, "It works on whole tensors: index them before the call")
            case ast.keyword(arg=None):
                raise self._refusal(node)
            case ast.Constant(value=value) if not isinstance(value, int | float | str | None):
                raise self._refusal(node)
            case ast.Call() if isinstance(node.func, _SYNTAX):
                raise self._refusal(node)
            case _ if not isinstance(node, _SYNTAX):
                raise self._refusal(node)
        tensors = [child for child in children if self._check(child, known, depth + 1)]
        match node:
            case ast.IfExp(test=test) if test in tensors:
                raise self._refusal(node, "'if' cannot test a tensor. Write where(condition, a, b), or test 'is None'")
            case ast.BoolOp() | ast.UnaryOp(op=ast.Not()) if tensors:
                raise self._refusal(node, "'and', 'or' and 'not' cannot test a tensor. Write &, | and ~, or 'is None'")
            case ast.BinOp(op=ast.BitXor()) if _reads_as_power(node):
                self.false_powers.append(node)
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                return False
        return bool(tensors)

    def _refusal(self, node: ast.AST, remedy: str = "") -> Located:
        usual = "It has arithmetic, comparisons and plain calls: write sigmoid(x), not torch.sigmoid(x) or x.sigmoid()"
        with contextlib.suppress(RecursionError):
            written = (ast.unparse(node) or type(node).__name__)[:60]
            return self.error(node, f"a body cannot use {written!r}. {remedy or usual}")
        return self.error(node, _TOO_DEEP)

    def evaluate(
        self,
        arguments: Mapping[str, Any],
        call: Callable[..., Any],
        is_float: Callable[[Any], bool] = lambda _: False,
        blame: Callable[[Exception, int], Exception] = lambda error, line: error,
    ) -> Any:
        """The body's result, where `call(name, *operands)` applies a function. `blame` adds its line to an error."""
        names = {**CONSTANTS, **arguments}

        def operand(node: ast.BinOp | ast.UnaryOp, part: ast.expr) -> Any:
            value = value_of(part)
            if (sign := _BITWISE.get(type(node.op))) and is_float(value):
                remedy = _POWER if sign == "^" else "Compare them first, in parentheses"
                raise self._refusal(node, f"{sign} takes integers or bools, and is given floats. {remedy}")
            return value

        def value_of(node: ast.expr) -> Any:
            match node:
                case ast.Name():
                    return names[node.id]
                case ast.Constant():
                    return node.value
                case ast.BinOp():
                    return _arithmetic(node.op, operand(node, node.left), operand(node, node.right))
                case ast.Call(func=ast.Name(id=function)):
                    keywords = {str(keyword.arg): value_of(keyword.value) for keyword in node.keywords}
                    return call(function, *map(value_of, node.args), **keywords)
                case ast.UnaryOp():
                    return _OPERATORS[type(node.op)](operand(node, node.operand))
                case ast.Compare():
                    return _OPERATORS[type(node.ops[0])](value_of(node.left), value_of(node.comparators[0]))
                case ast.IfExp():
                    return value_of(node.body if value_of(node.test) else node.orelse)
                case ast.BoolOp():
                    return (all if isinstance(node.op, ast.And) else any)(map(value_of, node.values))
            assert isinstance(node, ast.Tuple | ast.List)
            items = tuple(map(value_of, node.elts))
            if any(isinstance(item, tuple) for item in items):  # they could double in size on each line
                raise self._refusal(node, "A tuple cannot hold another")
            return items

        for name, expression in self._assignments:
            try:
                names[name] = value_of(expression)
            except Exception as error:
                if (blamed := blame(error, self.line_of(expression))) is error:
                    raise
                raise blamed from error
        return names[""]


def _reads_as_power(node: ast.BinOp) -> bool:
    """Such as x^2, which on integers would even give a result. In `x^2 + 1`, Python takes the 2 with what follows."""
    exponent = node.right
    while isinstance(exponent, ast.BinOp):
        exponent = exponent.left
    match node.left, exponent:
        case (ast.Constant(value=2 | 10), _) | (_, ast.UnaryOp(op=ast.USub(), operand=ast.Constant())):
            return True
        case _, ast.Constant(value=value):
            return isinstance(value, float) or value in (2, 3, 4)
    return False


def _arithmetic(op: ast.operator, left: Any, right: Any) -> Any:
    """Python's own numbers and sequences could grow without end."""
    if isinstance(left, str | tuple | list) or isinstance(right, str | tuple | list):
        raise TypeError("arithmetic takes tensors and numbers")
    if type(left) is type(right) is int and (
        max(abs(left), abs(right)) > 2**63 or (type(op) is ast.Pow and right > 64)
    ):
        left = float(left)
    return _OPERATORS[type(op)](left, right)
