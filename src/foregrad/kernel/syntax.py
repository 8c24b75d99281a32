"""What the renderers of C and its dialects share. A subclass is a table: a method for each kind of statement."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from foregrad.ir.graph import Scalar, Value
from foregrad.ir.sizes import Formula, Size
from foregrad.ir.types import DType
from foregrad.kernel import ir

SUFFIXES = {
    **{"bool": "bool", "uint8": "u8", "int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64"},
    **{"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"},
}
INFIX = {sign: f"({{0}} {sign} {{1}})" for sign in ("+", "-", "*", "/", "%", "<", "==", "&&")}
_KINDS = ir.Statement.__args__


def block(header: str, body: Iterable[str], closing: str = "}") -> list[str]:
    return [f"{header} {{".lstrip(), *(f"    {line}" for line in body), closing]


def integer(number: int) -> str:
    return f"{number + 1}LL - 1" if number == -(2**63) else f"{number}{'LL' * (abs(number) >= 2**31)}"


class Renderer:
    """Nothing that a user wrote reaches the text but numbers. The caller adds offsets and evaluates formulas, so that
    kernels which differ only in those are one kernel."""

    TEMPLATES: ClassVar[Mapping[str, str]]  # for intrinsics, and for operations on indices
    INDEX_TYPES: ClassVar[Mapping[DType, str]]

    def __init__(self) -> None:
        self.pointers: dict[tuple[Value, int, str], tuple[str, str]] = {}  # a name and a type for each
        self.numbers: dict[Formula, tuple[str, str]] = {}
        self._methods = {kind: getattr(self, f"render_{kind.__name__.lower()}", None) for kind in _KINDS}

    @property
    def written(self) -> frozenset[Value]:
        return frozenset(buffer for buffer, _, type in self.pointers if not type.startswith("const "))

    def element_type(self, dtype: DType) -> str:
        raise NotImplementedError

    def value_type(self, dtype: DType) -> str:
        raise NotImplementedError

    def literal(self, scalar: Scalar) -> str:
        raise NotImplementedError

    def arithmetic(self, op: ir.Op, args: list[str]) -> str:
        raise NotImplementedError

    def lines(self, body: ir.Body) -> list[str]:
        lines: list[str] = []
        for statement in body:
            rendered = self._methods[type(statement)](*statement)  # type: ignore[misc]
            lines += (rendered,) if type(rendered) is str else rendered
        return lines

    # Expressions

    def text(self, item: Any) -> str:
        kind = type(item)
        if kind is ir.Var or kind is ir.Array:
            return item.name
        if kind is ir.Op:
            args = [*map(self.text, item.args)]
            return (
                template.format(*args) if (template := self.TEMPLATES.get(item.name)) else self.arithmetic(item, args)
            )
        if kind is Scalar:
            return self.literal(item)
        if kind is ir.Place:
            return self.address(item)
        return self.size(item) if isinstance(item, Formula) else str(item)

    def bare(self, item: Any) -> str:
        """Without the parentheses that it would need as an operand."""
        return self.text(item)[1:-1] if type(item) is ir.Op and item.name in INFIX else self.text(item)

    def number(self, number: Size) -> str:
        if not isinstance(number, Formula):
            return str(number)
        return self.numbers.setdefault(number, (f"p{len(self.numbers)}", "f64" if number.kind is float else "i64"))[0]

    size = number

    def pointer(self, memory: ir.Buffer | ir.Array) -> str:
        if isinstance(memory, ir.Array):
            return memory.name
        assert memory.value
        type = "const " * (not memory.is_written) + self.element_type(memory.dtype)
        name = f"{'out' if memory.is_written else 'in'}{len(self.pointers)}"
        return self.pointers.setdefault((memory.value, memory.offset * memory.dtype.itemsize, type), (name, type))[0]

    def position(self, place: ir.Place) -> str:
        terms = (
            self.text(factor) + (f" * {self.text(stride)}" if stride != 1 else "") for factor, stride in place.terms
        )
        return " + ".join(terms) or "0"

    def address(self, place: ir.Place) -> str:
        raise NotImplementedError

    # Statements

    def guarded(self, when: ir.When, statement: str) -> str:
        return f"if ({' && '.join(map(self.bare, when))}) {statement}" if when else statement

    def render_let(self, var: ir.Var, value: ir.Expression) -> str:
        return f"const {self.INDEX_TYPES.get(var.dtype) or self.value_type(var.dtype)} {var.name} = {self.bare(value)};"

    def render_effect(self, name: str, args: tuple[Any, ...], when: ir.When) -> str:
        return self.guarded(when, f"{self.TEMPLATES[name].format(*map(self.text, args))};")

    def render_if(self, condition: ir.Expression, body: ir.Body) -> list[str]:
        return block(f"if ({self.bare(condition)})", self.lines(body))

    def render_loop(self, ranges: tuple[ir.Range, ...], body: ir.Body, role: ir.Role, unroll: int) -> list[str]:
        lines = self.lines(body)
        for counter, *bounds in reversed(ranges):
            name, (begin, end, step) = counter.name, map(self.text, bounds)
            advance = f"{name}++" if step == "1" else f"{name} += {step}"
            lines = block(f"for ({self.INDEX_TYPES[counter.dtype]} {name} = {begin}; {name} < {end}; {advance})", lines)
        return [f"#pragma unroll {unroll}", *lines] if unroll else lines
