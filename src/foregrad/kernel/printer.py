"""Prints a function of the loop IR in the manner of Python."""

from collections.abc import Iterator
from typing import Any

from foregrad.ir.graph import Scalar
from foregrad.kernel import ir

_FORMS = {
    ir.Let: "{0} = {1}",
    ir.Load: "{0} = {1}",
    ir.Store: "{0} = {1}",
    ir.Accumulator: "{0} = accumulator({1})",
    ir.Accumulate: "{0} {1}= {2}",
    ir.Finish: "{0} = finish({1})",
    ir.Check: "check({0}, {1})",
    ir.Exclusive: "exclusive({0})",
}


def print_function(function: ir.Function) -> str:
    printer = _Printer()
    settings = (f"{name}={value}" for name, default in function._field_defaults.items()
                if (value := getattr(function, name)) != default)  # fmt: skip
    lines = [f"def kernel({', '.join(settings)}):", *printer.block(function.body)]
    return "\n".join([*lines, *(["def epilogue():", *printer.block(function.epilogue)] if function.epilogue else ())])


class _Printer:
    def __init__(self) -> None:
        self.buffers: dict[Any, str] = {None: "iota"}

    def block(self, body: ir.Body) -> list[str]:
        return [f"    {line}" for statement in body for line in self.statement(statement)]

    def statement(self, statement: Any) -> Iterator[str]:
        kind, text = type(statement), self.text
        if kind is ir.If:
            yield from (f"if {text(statement.condition)}:", *self.block(statement.body))
        elif kind is ir.Loop:
            counters = ", ".join(span.counter.name for span in statement.ranges) or "_"
            spans = ", ".join(":".join(map(text, span[1 : 3 + (span.step != 1)])) for span in statement.ranges)
            yield from (f"for {counters} in {statement.role.value}[{spans}]:", *self.block(statement.body))
        elif kind is ir.Declare:
            array, home = statement
            yield f"{array.name} = {array.dtype}{[*array.shape]}" + ("" if home is None else f" at {text(home)}")
        else:
            is_effect = kind is ir.Effect
            form = f"{statement.name}{{1}}" if is_effect else _FORMS[kind]
            when = getattr(statement, "when", ())
            yield form.format(*map(text, statement)) + (f" if {text(ir.all_of(when))}" if when else "")

    def text(self, item: Any) -> str:
        kind, text = type(item), self.text
        if kind in (ir.Var, ir.Array):
            return item.name
        if kind is Scalar:
            return str(item.value)
        if kind is ir.Buffer:
            return self.buffers.setdefault(item.value, f"{'out' if item.is_written else 'in'}{len(self.buffers) - 1}")
        if kind is ir.Place:
            start = ir.add(getattr(item.memory, "offset", 0), *(ir.multiply(*term) for term in item.terms))
            lanes = f", step={text(item.step)}, lanes={text(item.lanes)}" * (item.lanes != 1)
            return f"{text(item.memory)}[{text(start)}{lanes}]"
        if kind is ir.Op:
            if item.name[0].isalpha():
                return f"{item.dtype if item.name == 'cast' else item.name}{text(item.args)}"
            is_sum = item.name == "+"
            parts = (f"({text(arg)})" if _is_infix(arg) and not is_sum else text(arg) for arg in item.args)
            return f" {item.name} ".join(parts)
        return f"({', '.join(map(text, item))})" if kind is tuple else str(item)


def _is_infix(item: Any) -> bool:
    return type(item) is ir.Op and not item.name[0].isalpha()
