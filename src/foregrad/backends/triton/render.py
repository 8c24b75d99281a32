"""Renders a function of the loop IR as Triton, in terms of prelude.py."""

import math
import struct
from collections.abc import Sequence
from typing import ClassVar

from foregrad.ir import prims
from foregrad.ir.graph import Scalar
from foregrad.ir.sizes import Size, terms_of
from foregrad.ir.types import BOOL, DType
from foregrad.kernel import ir
from foregrad.kernel.ir import Array, Buffer, Expression, Place, Var, When
from foregrad.kernel.syntax import INFIX, SUFFIXES, Renderer

VECTOR = 16  # the most elements that move together
NARROW, WIDE = (f"INDEX = tl.constexpr(tl.int{bits})" for bits in (32, 64))
# For float32 in `tl.dot`. The second is as precise, and uses NVIDIA's tensor cores, as torch's attention does.
EXACT, IN_THREE_PARTS = (f"PRECISION = tl.constexpr({name!r})" for name in ("ieee", "tf32x3"))
_IMPORTS = (
    "import triton",
    "import triton.language as tl",
    "from triton.language.extra import libdevice",
    "from foregrad.backends.triton import prelude as fg",
)
_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "sub": "-"}
_SIGNS |= {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_LIBRARY = {name: name for name in (op.removeprefix("prim.") for op in prims.MATH) if name != "sigmoid"}
_LIBRARY |= {name: name for name in ("fmod", "fma", "floor", "ceil", "trunc", "copysign")} | {"round": "nearbyint"}
_IN_MEMORY = {"bool": "u8", "f16": "fp16", "f32": "fp32", "f64": "fp64"}  # where Triton's name is not ours


class Triton(Renderer):
    TEMPLATES: ClassVar = {
        **INFIX,
        **{name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()},
        "/": "({0} // {1})",
        "&&": "({0} & {1})",
        "where": "tl.where({0}, {1}, {2})",
        "abs": "tl.abs({0})",
        "index": "{0}.to(INDEX)",
        "block_x": "tl.program_id(0).to(INDEX)",
        "block_y": "tl.program_id(1).to(INDEX)",
        "grid_x": "tl.num_programs(0).to(INDEX)",
        "down": "tl.arange(0, HEIGHT)[:, None]",
        "across": "tl.arange(0, WIDTH)[None, :]",
    }

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device, self.elements, self.has_checks = device, dict[Buffer, str](), False

    @property
    def parameters(self) -> list[str]:
        return [*(name for name, _ in (*self.pointers.values(), *self.numbers.values())), *self.elements.values()]

    def module(self, name: str, definitions: Sequence[str], body: Sequence[str]) -> str:
        """Floats arrive as their bits, since Triton would round an argument to float32."""
        types = dict[str, str]()
        for pointer, type in self.pointers.values():
            types[pointer] = f"*{_IN_MEMORY.get(type := type.removeprefix('const '), type)}"
        floats = {number: type == "f64" for number, type in self.numbers.values()}
        floats |= {number: element.dtype.is_float for element, number in self.elements.items()}
        opening = [f"{at} = {at}.to(tl.int64){'.to(tl.float64, bitcast=True)' * floats[at]}" for at in floats]
        aligned = [pointer for (_, offset, _), (pointer, _) in self.pointers.items() if offset % 16 == 0]
        lines = [
            *_IMPORTS,
            NARROW,
            *definitions,
            f"TYPES, ALIGNED, HAS_CHECKS = {types | dict.fromkeys(floats, 'i64')}, {aligned}, {self.has_checks}",
            "@triton.jit",
            f"def {name}({', '.join(self.parameters)}):",
            *(f"    {line}" for line in (*opening, *body)),
        ]
        return "\n".join([*lines, ""])

    def element_type(self, dtype: DType) -> str:
        return SUFFIXES.get(dtype.name) or dtype.name.removeprefix("moments<").removesuffix(">")

    def value_type(self, dtype: DType) -> str:
        return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"

    def size(self, number: Size) -> str:
        return f"{self.number(number)}.to(INDEX)"

    def stride(self, stride: Size) -> str:
        """Triton loads vectors only if it can see that rows are aligned."""
        factor = math.gcd(VECTOR, *(coefficient for _, coefficient in terms_of(stride)))
        return f"{self.text(stride // factor)} * {factor}"

    def literal(self, scalar: Scalar) -> str:
        value, dtype = scalar.value, scalar.dtype.computed_in
        if not isinstance(value, int | float):
            return self._converted(f"fg.matrix({self.number(value)})", dtype)
        if dtype.is_float and not (math.isfinite(value) and value):  # Triton would lose the sign of a zero
            (bits,) = struct.unpack("q", struct.pack("d", value))
            return f"tl.full([1, 1], {bits}, tl.int64).to(tl.float64, bitcast=True).to({self.value_type(dtype)})"
        return f"tl.full([1, 1], {float(value) if dtype.is_float else int(value)!r}, {self.value_type(dtype)})"

    def _converted(self, text: str, dtype: DType) -> str:
        return f"({text} != 0)" if dtype == BOOL else f"{text}.to({self.value_type(dtype)})"

    def arithmetic(self, op: ir.Op, args: list[str]) -> str:
        source = ir.dtype_of(op.args[-1])
        if op.name == "cast":
            text = self._converted(
                args[0].rpartition(", ")[2] if _is_moments(source) else args[0], op.dtype.computed_in
            )
            is_rounded = op.dtype not in (source, op.dtype.computed_in)
            return self._converted(self._converted(text, op.dtype), op.dtype.computed_in) if is_rounded else text
        function = f"libdevice.{_LIBRARY[op.name]}" if source.is_float and op.name in _LIBRARY else f"fg.{op.name}"
        return f"{function}({', '.join(args)})"

    def text(self, item: object) -> str:
        """A count, a mean and a sum of squared deviations are three variables."""
        if isinstance(item, Var | Array) and _is_moments(item.dtype):
            return ", ".join(f"{item.name}_{part}" for part in ("count", "mean", "deviations"))
        return super().text(item)

    def address(self, place: Place) -> str:
        if isinstance(place.memory, Array):
            return self.text(place.memory)
        position = f"fg.matrix({self.position(place)})"
        return f"{self.pointer(place.memory)} + {position}{' * 3' * _is_moments(place.memory.dtype)}"

    def _mask(self, when: When) -> str:
        return self.text(ir.all_of(when)) if when else "tl.full([1, 1], 1, tl.int1)"

    def render_let(self, var: Var, value: Expression) -> str:
        return f"{var.name} = {self.text(value)}"

    def render_load(self, var: Var, place: Place, when: When) -> str:
        memory = place.memory
        assert isinstance(memory, Buffer)
        if not memory.value:
            text = f"fg.matrix({self.number(memory.offset)} + {self.position(place)})"
        elif memory.value.type.device != self.device:
            text = f"fg.matrix({self.elements.setdefault(memory, f'element{len(self.elements)}')})"
        elif _is_moments(var.dtype):
            return f"{self.text(var)} = fg.load_moments({self.address(place)}, {self._mask(when)})"
        else:
            text = f"fg.load({self.address(place)}, {self._mask(when)})"
        return f"{var.name} = {self._converted(text, var.dtype.computed_in)}"

    def render_store(self, place: Place, value: Expression, when: When) -> str:
        function = "store_moments" if _is_moments(place.memory.dtype) else "store"
        return f"fg.{function}({self.address(place)}, {self._mask(when)}, {self.text(value)})"

    def render_accumulator(self, total: Var | Array, function: str) -> str:
        if _is_moments(total.dtype):
            zeros = f"tl.full([HEIGHT, WIDTH], 0, tl.float{total.dtype.itemsize // 3 * 8})"
            return f"{self.text(total)} = {zeros}, {zeros}, {zeros}"
        identity = self.literal(Scalar(prims.identity(function, total.dtype), total.dtype))
        return f"{total.name} = tl.broadcast_to({identity}, [HEIGHT, WIDTH])"

    def render_accumulate(self, into: Var | Place, function: str, value: Expression, when: When) -> str:
        total, addend, mask = self.text(into), self.text(value), self._mask(when)
        if isinstance(into, Place) and isinstance(into.memory, Buffer):
            return f"fg.accumulate({total}, {mask}, {addend})"
        if function != "moments":
            return f"{total} = tl.where({mask}, fg.{function}({total}, {addend}), {total})"
        rest = f"{addend}, {mask}" if _is_moments(ir.dtype_of(value)) else f"1.0, {addend}, 0.0, {mask}"
        return f"{total} = fg.moments_where({total}, {rest})"

    def render_finish(self, var: Var, total: Var | Place, function: str) -> str:
        """A total that is a place has one element for each column."""
        axis = int(isinstance(total, Var))
        return f"{self.text(var)} = tl.reduce(({self.text(total)}), {axis}, fg.{function}, keep_dims=True)"

    def render_check(self, ok: Expression, error: str, when: When) -> list[str]:
        if error == "zero_division":  # as in eager, that raises nothing on a GPU
            return []
        self.has_checks = True
        return [f'tl.device_assert({self.text(ok)} | ~{self._mask(when)}, "{prims.ERRORS[error][1]}")']

    def render_loop(self, ranges: tuple[ir.Range, ...], body: ir.Body, role: ir.Role, unroll: int) -> list[str]:
        ((counter, *bounds),) = ranges
        header = f"for {counter.name} in range({', '.join(map(self.text, bounds))}):"
        return [header, *(f"    {line}" for line in self.lines(body))]


def _is_moments(dtype: DType) -> bool:
    return dtype.name.startswith("moments")
