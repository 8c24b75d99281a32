"""Runs a guard that is in steady use as a table of steps in C (native/c/guard.h).

Its lines run once each, so Python spends most of their time in mispredicted branches. A step does what several
bytecodes do. An expression that has no step is called as a small Python function, so order and meaning stay the same.
"""

import ast
import builtins
import ctypes
import enum
import functools
import gc
import operator
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

from foregrad.ir import python_text
from foregrad.native.compiler import build
from foregrad.state.reads import Line, are_distinct

Step = enum.IntEnum(
    "Step", "ITEM ATTRIBUTE CALL IS IS_NOT HAS_TYPE HOLDS FAILS IN NOT_IN DISTINCT SKIP_IF_IS RETURN", start=0
)
_COMPARISONS = {ast.Is: Step.IS, ast.IsNot: Step.IS_NOT, ast.In: Step.IN, ast.NotIn: Step.NOT_IN}
_PYTHON = (
    *("PyObject_GetItem", "PyObject_GetAttr", "PyObject_Vectorcall", "PySequence_Contains"),
    *("PyObject_IsTrue", "Py_IncRef", "Py_DecRef", "PyErr_NoMemory"),
)
_SIGNATURE = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)


class NoSteps(Exception):
    """A line does what only Python can."""


def native_guard(lines: Sequence[Line], result: str, scope: dict[str, Any]) -> Callable[[Any, Any], Any]:
    """A function of `tensors` and `call`. It gives the value of `result`, or None if a condition fails."""
    library, writer = build('#include "guard.h"\n'), _Writer(scope)
    for line, statement in zip(lines, python_text.parse("\n".join(_source(line) for line in lines)).body, strict=True):
        match statement:
            case ast.Expr(condition) if line.is_condition:
                writer.require(condition)
            case ast.Assign([ast.Name(name)], value):
                writer.variables[name] = writer.value(value)
            case _:
                raise NoSteps(line.text)
    writer.add(Step.RETURN, writer.value(python_text.parse(result, mode="eval").body))
    header = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0 for name in _PYTHON]
    words = [*header, id(None), writer.registers, 1 << (2 * writer.most_operands).bit_length(), *writer.words]
    table, function = (ctypes.c_ssize_t * len(words))(*words), _SIGNATURE(("fg_guard", library.result()))
    table.constants = writer.constants  # type: ignore[attr-defined]  # it holds only their addresses
    return functools.partial(function, table)


def _source(line: Line) -> str:
    return f"({line.text})" if line.is_condition else line.text


class _Writer:
    def __init__(self, scope: dict[str, Any]) -> None:
        self.scope, self.variables = scope, {"tensors": 1, "call": 3}
        self.words, self.constants, self.registers, self.most_operands = list[int](), list[Any](), 2, 1

    def add(self, step: Step, *operands: int) -> int:
        """Gives the operand for the register that it fills, if it fills one."""
        self.words += step, len(operands), *operands
        self.registers += step <= Step.CALL
        self.most_operands = max(self.most_operands, len(operands))
        return 2 * self.registers - 1

    def constant(self, value: Any) -> int:
        self.constants.append(value)
        return id(value)

    def require(self, condition: ast.expr) -> None:
        match condition:
            case ast.Compare(ast.Call(ast.Name("type"), [typed], []), [ast.Is()], [cls]):
                self.add(Step.HAS_TYPE, self.value(typed), self.value(cls))
            case ast.Compare(left, [sign], [right]) if type(sign) in _COMPARISONS:
                self.add(_COMPARISONS[type(sign)], self.value(left), self.value(right))
            case ast.BoolOp(ast.Or(), [ast.Compare(left, [ast.Is()], [right]), ast.Call(_, args, []) as call]) if all(
                isinstance(part, ast.Name) for part in (call.func, *args)
            ):
                self.add(Step.SKIP_IF_IS, self.value(left), self.value(right))
                self.add(Step.HOLDS, self.add(Step.CALL, *map(self.value, (call.func, *args))))
            case ast.Compare(left, [ast.Eq()], [right]):
                self.add(Step.HOLDS, self.add(Step.CALL, self.constant(operator.eq), *map(self.value, (left, right))))
            case ast.Call(ast.Attribute(ast.Name(keys), "isdisjoint"), [ast.Name(names)]) if names in self.scope:
                for name in self.scope[names]:
                    self.add(Step.NOT_IN, self.constant(name), self.value(ast.Name(keys)))
            case ast.UnaryOp(ast.Not(), operand):
                self.add(Step.FAILS, self.value(operand))
            case ast.Call(ast.Name(name), objects, []) if self.scope.get(name) is are_distinct:
                self.add(Step.DISTINCT, *map(self.value, objects))
            case _:
                self.add(Step.HOLDS, self.value(condition))

    def value(self, expression: ast.expr) -> int:
        match expression:
            case ast.Name(name) if name in self.variables:
                return self.variables[name]
            case ast.Name(name):
                return self.constant(self.scope[name] if name in self.scope else getattr(builtins, name))
            case ast.Constant(value):
                return self.constant(value)
            case ast.NamedExpr(ast.Name(name), value):
                self.variables[name] = self.value(value)
                return self.variables[name]
            case ast.Attribute(owner, name):
                return self.add(Step.ATTRIBUTE, self.value(owner), self.constant(name))
            case ast.Subscript(ast.Name(name), key) if type(proxy := self.scope.get(name)) is MappingProxyType:
                return self.add(Step.ITEM, self.constant(gc.get_referents(proxy)[0]), self.value(key))
            case ast.Subscript(holder, key) if not isinstance(key, ast.Slice):
                return self.add(Step.ITEM, self.value(holder), self.value(key))
            case ast.Call(function, args, []) if _are_plain(args):
                return self.add(Step.CALL, *map(self.value, (function, *args)))
            case ast.Tuple([ast.Starred(items)]):
                return self.add(Step.CALL, self.constant(tuple), self.value(items))
            case ast.Tuple(items) if _are_plain(items):
                return self.add(Step.CALL, self.constant(_tuple), *map(self.value, items))
        return self._in_python(expression)

    def _in_python(self, expression: ast.expr) -> int:
        parts = [*ast.walk(expression)]
        if any(isinstance(part, ast.NamedExpr) for part in parts):
            raise NoSteps(ast.unparse(expression))
        names = sorted({part.id for part in parts if isinstance(part, ast.Name)} & self.variables.keys())
        source = f"lambda {', '.join(names)}: {ast.unparse(expression)}"
        function = eval(compile(source, "<foregrad state>", "eval"), self.scope)
        return self.add(Step.CALL, self.constant(function), *map(self.variables.__getitem__, names))


def _are_plain(items: list[ast.expr]) -> bool:
    return not any(isinstance(item, ast.Starred) for item in items)


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items
