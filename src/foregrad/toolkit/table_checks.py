"""What is checked of a user's bodies before any is registered: their expanded size, and that they can be computed."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import torch

from foregrad.errors import TableError
from foregrad.ir.types import FLOATS, INTEGERS
from foregrad.table.body import Body
from foregrad.table.loader import Entry
from foregrad.table.schema import Schema
from foregrad.toolkit.table_formula import Formula
from foregrad.toolkit.table_operator import Signature
from foregrad.torch_compat import dispatcher

MAX_TERMS, MAX_TABLE_TERMS, MAX_LEVELS = 20_000, 1_000_000, 50
_NUMBERS = {"Scalar": 1, "float": 1.0, "int": 0, "SymInt": 0, "bool": True}
_EXTREMES = "max and min take a number for a dimension. Write maximum(x, 0), or amax(x, -1) to reduce"


class Expansion(NamedTuple):
    """An entry's size when each entry that it calls is written out."""

    terms: int
    derivative_terms: int  # of the stated derivatives that its backward reaches
    levels: int


class Sizes:
    def __init__(self) -> None:
        self.total = 0

    def add(self, entry: Entry, earlier: Mapping[str, Expansion]) -> Expansion:
        def callees(body: Body | None) -> list[tuple[Expansion, int]]:
            return [(earlier[name], count) for name, count in body.calls.items() if name in earlier] if body else []

        def terms(body: Body | None) -> int:
            return body.terms + sum(callee.terms * count for callee, count in callees(body)) if body else 0

        stated = entry.derivatives.values()
        derivative_terms = sum(map(terms, stated)) + sum(
            callee.derivative_terms * n for callee, n in callees(entry.body)
        )
        levels = 1 + max((callee.levels for body in (entry.body, *stated) for callee, _ in callees(body)), default=0)
        size, name = terms(entry.body) + derivative_terms, entry.schema.name
        self.total += size
        if size > MAX_TERMS:
            problem = f"{name} has {size:,} terms once the entries that it calls are expanded"
            raise TableError(f"{problem}, and the limit is {MAX_TERMS:,}. Compute each call once, under a name")
        if levels > MAX_LEVELS:
            raise TableError(f"{name} calls entries nested deeper than the limit of {MAX_LEVELS} levels. Merge some")
        if self.total > MAX_TABLE_TERMS:
            problem = f"the entries up to {name} have more than the limit of {MAX_TABLE_TERMS:,} terms"
            raise TableError(f"{problem} once their calls are expanded. Split the table")
        return Expansion(size - derivative_terms, derivative_terms, levels)


def check_powers(entry: Entry) -> None:
    """`x^2` is valid on integers, so an entry that takes them loads, and raises when it is given floats."""
    for body in filter(None, [entry.body, *entry.derivatives.values()]):
        for node in body.false_powers if entry.dtypes & FLOATS else ():
            problem = f"{entry.file}:{body.line_of(node)}: ^ is exclusive or, which floats do not have."
            problem += " Write ** for a power"
            if not entry.dtypes & INTEGERS:
                raise TableError(problem)
            warnings.warn(f"{problem}. If the entry is for integers, add 'dtypes: integer'.", stacklevel=5)


def try_out(formula: Formula, schema: Schema) -> None:
    """Finds calls with the wrong arguments. Other errors may be due to the example, and are left to a real call."""
    if not (body := formula.entry.body):
        return
    examples = {"Tensor": torch.ones(2, 2, device="cpu"), **_NUMBERS}
    pairs = zip(schema.parameters, Signature(schema).defaults, strict=True)
    values = [examples.get(str(parameter.type)) if default is None else default for parameter, default in pairs]
    absent = [parameter for parameter, value in zip(schema.parameters, values, strict=True) if value is None]
    if not all(parameter.type.is_optional for parameter in absent):
        return
    try:
        with (
            dispatcher.as_at_top_level(),
            contextlib.suppress(RuntimeError, IndexError, ArithmeticError, ValueError),
        ):
            formula(values)
    except (TypeError, AttributeError) as error:
        if not (absent and "None" in str(error)):
            cause = str(error).partition("\n")[0].removesuffix(", but expected one of:").rstrip(".")
            remedy = _EXTREMES if body.functions.keys() & {"max", "min"} else "Check its calls against torch's"
            raise TableError(f"{cause}. {remedy}") from None
