"""Renders a function of the loop IR as CUDA C++, in terms of native/cuda/foregrad.cuh."""

import math
import struct
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Scalar
from foregrad.ir.sizes import Formula, Size
from foregrad.ir.types import FLOAT32, DType
from foregrad.kernel import ir
from foregrad.kernel.ir import Array, Buffer, Expression, Place, Var, When
from foregrad.kernel.syntax import INFIX, SUFFIXES, Renderer, block, integer

_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SIGNS |= {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_FLOAT_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}  # on integers they must wrap, which C's need not
_LIBRARY = {name: name for name in (op.removeprefix("prim.") for op in prims.MATH) if name != "sigmoid"}
_LIBRARY |= {name: name for name in ("sqrt", "fmod", "fma", "floor", "ceil", "trunc", "copysign")}
_LIBRARY |= {"abs": "fabs", "round": "rint"}


class Code(NamedTuple):
    """What one block runs. It also needs `block_x`, `block_y` and `grid_x`."""

    parameters: tuple[tuple[str, str], ...]  # each one's type and name
    lines: tuple[str, ...]

    @property
    def declarations(self) -> list[str]:
        return [f"{type} {name}" for type, name in self.parameters]


def kernel_source(name: str, threads: int, parameters: list[str], body: list[str], before: Iterable[str] = ()) -> str:
    header = f'extern "C" __global__ void __launch_bounds__({threads}) {name}({", ".join(parameters)})'
    return "\n".join(['#include "foregrad.cuh"', "", *before, *block(header, body), ""])


class Cuda(Renderer):
    TEMPLATES: ClassVar = {
        **INFIX,
        **{name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()},
        "where": "{0} ? {1} : {2}",
        "select": "({0} ? {1} : {2})",
        "index": "idx({0})",
        "lanes_left": "lanes_left<lanes>({0}, {1})",
        "thread_x": "threadIdx.x",
        "block_x": "block_x",
        "block_y": "block_y",
        "grid_x": "grid_x",
        "load": "{0} = load<lanes>({1}, {2}, {3})",
        "load_packed": "{0} = load_packed<lanes>({1}, {2})",
        "store": "store({1}, {2}, {3}, {0})",
        "store_packed": "store_packed({1}, {2}, {0})",
        "combine": "combine<by_{0}, {1}, {2}>({3}, nullptr)",
        "combine_in_block": "combine<by_{0}, {1}, {2}>({3}, shared)",
    }
    INDEX_TYPES: ClassVar = {ir.INDEX: "idx", ir.COUNT: "int", ir.CONDITION: "bool"}

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device, self.elements = device, dict[Buffer, str]()  # those of tensors on the CPU are arguments

    def code(self, function: ir.Function, lanes: int) -> Code:
        body = [f"constexpr int lanes = {lanes};"]
        body += [f"__shared__ u64 shared[{-(-function.scratch // 8)}];"] * bool(function.scratch)
        body += self.lines(function.body)
        parameters = [(f"{type} *__restrict__", name) for name, type in self.pointers.values()]
        parameters += [(type, name) for name, type in self.numbers.values()]
        parameters += [("f64" if item.dtype.is_float else "i64", name) for item, name in self.elements.items()]
        return Code(tuple(parameters), tuple(body))

    def element_type(self, dtype: DType) -> str:
        return SUFFIXES.get(dtype.name, dtype.name)

    def value_type(self, dtype: DType) -> str:
        return self.element_type(dtype.computed_in)

    def size(self, number: Size) -> str:
        return f"idx({self.number(number)})"

    def literal(self, scalar: Scalar) -> str:
        if isinstance(value := scalar.value, Formula):
            text = self.number(value)
        elif not scalar.dtype.is_float:
            text = integer(int(value))
        else:
            text = repr(float(value)) if math.isfinite(value) else f"from_bits(0x{struct.pack('>f', value).hex()})"
        return f"{self.value_type(scalar.dtype)}({text})"

    def arithmetic(self, op: ir.Op, args: list[str]) -> str:
        source = ir.dtype_of(op.args[-1])
        if op.name == "cast":
            return self._cast(args[0], source, op.dtype)
        if source.is_float and op.name in _FLOAT_SIGNS:
            return f" {_FLOAT_SIGNS[op.name]} ".join(args)
        if source.is_float and op.name in _LIBRARY:
            return f"{_LIBRARY[op.name]}{'f' * (source == FLOAT32)}({', '.join(args)})"
        return f"fg::{op.name}({', '.join(args)})"

    def _cast(self, text: str, source: DType, target: DType) -> str:
        if source.name not in SUFFIXES:
            return f"{text}.deviations"
        if source.computed_in != target.computed_in:
            text = f"{self.value_type(target)}({text})"
        return text if target in (source, target.computed_in) else f"rounded<{self.element_type(target)}>({text})"

    def address(self, place: Place) -> str:
        return f"{self.pointer(place.memory)} + ({self.position(place)})"

    def _element(self, place: Place) -> str:
        return f"{self.pointer(place.memory)}[{self.position(place)}]"

    def render_load(self, var: Var, place: Place, when: When) -> str:
        memory, type = place.memory, self.value_type(var.dtype)
        if isinstance(memory, Array):
            text = self._element(place)
        elif not memory.value:
            text = f"{type}({self.number(memory.offset)} + i64({self.position(place)}))"
        elif memory.value.type.device != self.device:
            text = f"{type}({self.elements.setdefault(memory, f'element{len(self.elements)}')})"
        else:
            text = f"widen({self._element(place)})"
        return f"const {type} {var.name} = {f'{self.text(ir.all_of(when))} ? {text} : {type}()' if when else text};"

    def render_store(self, place: Place, value: Expression, when: When) -> str:
        if isinstance(place.memory, Array):
            return f"{self._element(place)} = {self.text(value)};"
        return self.guarded(when, f"put({self.address(place)}, {self.text(value)});")

    def render_declare(self, array: Array, home: None) -> str:
        return f"pack<{self.value_type(array.dtype)}, {array.length}> {array.name};"

    def render_accumulator(self, total: Array, function: str) -> str:
        dtype, is_plain = total.dtype, total.dtype.name in SUFFIXES
        identity = self.literal(Scalar(prims.identity(function, dtype), dtype)) if is_plain else f"{dtype.name}{{}}"
        return f"auto {total.name} = filled<{total.length}>({identity});"

    def render_accumulate(self, into: Place, function: str, value: Expression, when: When) -> str:
        if isinstance(into.memory, Buffer):
            return self.guarded(when, f"accumulate({self.address(into)}, {self.text(value)});")
        return self.guarded(
            when, f"{self._element(into)} = by_{function}()({self._element(into)}, {self.text(value)});"
        )

    def render_check(self, ok: Expression, error: str, when: When) -> str:
        return self.guarded(when, f'require({self.text(ok)}, "{prims.ERRORS[error][1]}");')
