"""Declares library kernels, and the rules that put them in place of ATen's operators."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from foregrad.backends.cpu.library.instructions import matrix_instruction
from foregrad.ir.graph import Node, Value
from foregrad.ir.schedule import LibraryCall
from foregrad.native.compiler import host_target

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}
KERNELS: dict[str, "LibraryKernel"] = {}


def replaces(*overloads: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys((op if "." in op else f"aten.{op}.default" for op in overloads), rule))
        return rule

    return register


class LibraryKernel:
    """The one that native/c/<name>.h defines. It finds these fields in the struct `arguments`.

    Each list has names as in C, such as "rows strides[3]". A tensor that a call leaves out is a null pointer.
    `dtype` chooses its matrix instruction.
    """

    def __init__(
        self, name: str, reads: str = "", writes: str = "", integers: str = "", reals: str = "", dtype: str = "float32"
    ) -> None:
        self.name, self.reads, self.writes = name, reads.split(), writes.split()
        self.fields = {"void *": self.reads + self.writes, "i64 ": integers.split(), "f64 ": reals.split()}
        self.lengths = dict(map(_name_and_length, (*integers.split(), *reals.split())))
        self.reals, self.dtype = {*reals.split()}, dtype
        KERNELS[name] = self

    def __call__(self, like: Node, **given: Any) -> LibraryCall:
        """`like` is the node that it stands for."""
        outputs = tuple(given.pop(name, None) for name in self.writes)
        assert {*self.lengths} <= {*given} <= {*self.reads, *self.lengths}, f"{self.name} is given {[*given]}"
        arguments = {name: given.get(name) for name in (*self.reads, *self.lengths)}
        return LibraryCall(self.name, (), outputs, like.origin, arguments)

    def pointers(self, call: Node) -> list[Value | None]:
        return [*(call.kwargs[name] for name in self.reads), *call.outputs[: len(self.writes)]]

    def numbers(self, call: Node) -> Iterator[Any]:
        for name, length in self.lengths.items():
            value = call.kwargs[name]
            assert length is None or len(value) == length, f"{name} of {self.name} is {value}"
            yield from (float(value) if name in self.reals else value,) if length is None else value

    @property
    def source(self) -> str:
        fields = [f"    {type}{name};" for type, names in self.fields.items() for name in names]
        struct = ["typedef struct {", *fields, "    i64 more[];", "} arguments;"] * bool(fields)
        includes = [f'#include "{name}.h"' for name in ("foregrad", "sequence", "not_finite", self.name)]
        lanes = f"#define FG_LANES {host_target().vector_bytes // 4}"
        return "\n".join([lanes, *matrix_instruction(self.dtype).macros, *includes[:-1], *struct, includes[-1], ""])


def _name_and_length(field: str) -> tuple[str, int | None]:
    name, *dimensions = re.findall(r"\w+", field)
    return name, math.prod(map(int, dimensions)) if dimensions else None
