"""The loop IR: one kernel as loops, loads, stores, arithmetic and accumulators.

Lowering gives scalar code for one thread. Passes then tile, vectorise, unroll and share it out, and a renderer turns
each statement into text. A variable is assigned once. Only arrays, buffers and totals change.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from foregrad.ir.graph import Scalar, Value
from foregrad.ir.sizes import Size
from foregrad.ir.types import DType

# Of positions, and of small numbers such as a count of lanes. Neither is ever a vector.
INDEX, COUNT = DType("index", 8), DType("count", 4)
CONDITION = DType("condition", 1)  # on those


@dataclass(frozen=True, eq=False, slots=True)
class Var:
    name: str
    dtype: DType = INDEX


class Op(NamedTuple):
    """A primitive without its prefix, "cast", an intrinsic that a pass has brought in, or an operation on indices:
    + - * / % min < == && select index."""

    name: str
    args: tuple[Expression, ...]
    dtype: DType = INDEX


Expression = Var | Op | Scalar | Size
THREAD, THREADS = Var("thread"), Var("threads")  # given to the body of a kernel that is shared out
FINISHER, FINISHERS = Var("finisher"), Var("finishers")  # likewise to its epilogue
PART = Var("part")  # numbers the partial totals that another kernel adds up


class Buffer(NamedTuple):
    """A tensor's memory, from some element on."""

    value: Value | None  # None for a counter, each of whose elements is its own position
    dtype: DType
    offset: int  # or a formula, like every size
    is_written: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Array:
    """Memory of the kernel's own."""

    name: str
    dtype: DType
    shape: tuple[Size, ...]

    @property
    def length(self) -> Size:
        return math.prod(self.shape)


class Place(NamedTuple):
    """An element, at the sum of the terms' products. A vector has `lanes` of them, which lie `step` apart."""

    memory: Buffer | Array
    terms: tuple[tuple[Expression, Size], ...] = ()
    step: Size = 0
    lanes: Expression = 1

    def stride(self, index: Var | None) -> Size:
        return next((stride for factor, stride in self.terms if factor is index), 0)


When = tuple[Expression, ...]  # conditions, without all of which a statement does nothing


class Let(NamedTuple):
    var: Var
    value: Expression


class Load(NamedTuple):
    var: Var
    place: Place
    when: When = ()  # or else it gives zero


class Store(NamedTuple):
    place: Place
    value: Expression
    when: When = ()


class Declare(NamedTuple):
    array: Array
    home: Expression | None = None  # its first byte in the kernel's scratch memory, if it is not the thread's own


class Accumulator(NamedTuple):
    """Declares a total, or an array of them, at the identity of the function."""

    total: Var | Array
    function: str


class Accumulate(NamedTuple):
    into: Var | Place
    function: str
    value: Expression
    when: When = ()


class Finish(NamedTuple):
    """Reads a total, with all that other lanes and threads have added to it."""

    var: Var
    total: Var | Place
    function: str


class Check(NamedTuple):
    ok: Expression
    error: str  # in `prims.ERRORS`
    when: When = ()


class Exclusive(NamedTuple):
    """Rows with equal keys accumulate into the same places."""

    key: Expression


class Effect(NamedTuple):
    """A call of an intrinsic that a pass has brought in."""

    name: str
    args: tuple[Any, ...]
    when: When = ()


class If(NamedTuple):
    condition: Expression
    body: Body


class Range(NamedTuple):
    counter: Var
    begin: Expression
    end: Expression
    step: Expression = 1


class Role(enum.Enum):
    ROWS = "rows"  # independent of each other, but for the totals that are declared outside
    WALK = "walk"  # along one row
    SERIAL = "serial"  # no pass is to change it


class Loop(NamedTuple):
    ranges: tuple[Range, ...]  # outermost first. With none, the body runs once
    body: Body
    role: Role = Role.SERIAL
    unroll: int = 0  # a hint for the compiler, if it is not 0


Statement = Let | Load | Store | Declare | Accumulator | Accumulate | Finish | Check | Exclusive | Effect | If | Loop
Body = tuple[Statement, ...]


class Function(NamedTuple):
    body: Body
    epilogue: Body  # it follows all rows, and sees the totals that the body declares
    lanes: int = 1  # above 1, every value is a vector, though its lanes may all be equal
    threads: Size = 1  # the most that may run the body, each with its own THREAD
    scratch: Size = 0  # bytes for each of them, which start as zeros

    def rewritten(self, rule: Rule) -> Function:
        return self._replace(body=rewritten(self.body, rule), epilogue=rewritten(self.epilogue, rule))

    def __repr__(self) -> str:
        from foregrad.kernel.printer import print_function

        return print_function(self)


Rule = Callable[[Any], Iterable[Statement] | None]
Item = TypeVar("Item")
_LEAVES = (DType, Buffer)


def rewritten(body: Iterable[Statement], rule: Rule) -> Body:
    """The rule gives what replaces a statement, or None to keep it. It sees a loop after the loop's body."""
    result: list[Statement] = []
    for statement in body:
        if type(statement) is Loop or type(statement) is If:
            statement = statement._replace(body=rewritten(statement.body, rule))
        result += (statement,) if (new := rule(statement)) is None else new
    return tuple(result)


def statements_in(body: Iterable[Statement]) -> Iterator[Any]:
    for statement in body:
        yield statement
        if type(statement) is Loop or type(statement) is If:
            yield from statements_in(statement.body)


def substituted(item: Item, new: Mapping[Any, Any]) -> Item:
    """With other variables or arrays, wherever they stand in a statement or a part of one."""
    kind: Any = type(item)
    if kind is Var or kind is Array:
        return new.get(item, item)
    if not isinstance(item, tuple) or kind in _LEAVES:
        return item
    return tuple.__new__(kind, [substituted(part, new) for part in item])


def variables_in(item: Any) -> Iterator[Var | Array]:
    if type(item) is Var or type(item) is Array:
        yield item
    elif isinstance(item, tuple) and type(item) not in _LEAVES:
        for part in item:
            yield from variables_in(part)


def defined_by(statement: Statement) -> Var | Array | None:
    return statement[0] if type(statement) in (Let, Load, Finish, Declare, Accumulator) else None  # type: ignore[return-value]


def dtype_of(expression: Expression) -> DType:
    return getattr(expression, "dtype", INDEX)


# Arithmetic on indices, which leaves out what does nothing


def _is_size(expression: Expression) -> bool:
    return not isinstance(expression, Var | Op | Scalar)


def add(*terms: Expression) -> Any:
    kept: list[Any] = [term for term in terms if term != 0] or [0]
    first, *rest = kept
    for term in rest:
        first = first + term if _is_size(first) and _is_size(term) else Op("+", (first, term))
    return first


def subtract(left: Expression, right: Expression) -> Any:
    return left if right == 0 else Op("-", (left, right))


def multiply(left: Expression, right: Size) -> Any:
    return left if right == 1 else Op("*", (left, right))


def divide(left: Expression, right: Expression) -> Any:
    return left if right == 1 else Op("/", (left, right))


def minimum(left: Expression, right: Expression) -> Op:
    return Op("min", (left, right))


def below(left: Expression, right: Expression) -> Op:
    return Op("<", (left, right), CONDITION)


def is_zero(expression: Expression) -> Op:
    return Op("==", (expression, 0), CONDITION)


def all_of(conditions: Iterable[Expression]) -> Expression:
    first, *rest = conditions
    return Op("&&", (first, all_of(rest)), CONDITION) if rest else first


def ceil_divide(dividend: Any, divisor: int) -> Any:
    """Of sizes."""
    return (dividend + divisor - 1) // divisor
