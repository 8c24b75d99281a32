"""Small kernels around the prelude's functions, for the tests in this folder."""

import ctypes
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from foregrad.native import compiler

DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}


@dataclass(frozen=True)
class Layout:
    """A target and a lane count."""

    target: compiler.Target
    lanes: int

    def __str__(self) -> str:
        return f"{self.target.name}x{self.lanes}"


def layouts() -> list[Layout]:
    """Both lane counts of every target that this CPU can run."""
    host = compiler.host_target()
    x86 = [compiler.AVX512, compiler.AVX2, compiler.GENERIC]
    targets = x86[x86.index(host) :] if host in x86 else [host]
    return [Layout(target, target.vector_bytes // size) for target in targets for size in (4, 8)]


def map_kernel(name: str, result: str, operands: Iterable[str], expression: str) -> str:
    """C for `out[i] = expression`, over whole vectors, where the operands are named a, b and c."""
    loads = "".join(
        f"__auto_type {'abc'[k]} = load_{S}((const char *)p[{k + 1}] + i * {DTYPES[S].itemsize}, 1, FG_LANES); "
        for k, S in enumerate(operands)
    )
    return f"""
    void {name}(void **p, i64 count) {{
        for (i64 i = 0; i < count; i += FG_LANES) {{
            {loads}store_{result}((char *)p[0] + i * {DTYPES[result].itemsize}, 1, FG_LANES, {expression});
        }}
    }}"""


class Kernels:
    """A library of functions of the form `void name(void **pointers, i64 number)`."""

    def __init__(self, layout: Layout, text: str, header: str = "foregrad.h") -> None:
        self.lanes = layout.lanes
        self._library = compiler.build(f'#define FG_LANES {layout.lanes}\n#include "{header}"\n{text}', layout.target)

    def bind(self, name: str, tensors: list[torch.Tensor], number: int) -> Callable[[], object]:
        """The caller keeps the tensors alive."""
        pointers = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
        return functools.partial(getattr(self._library.result(), name), pointers, ctypes.c_int64(number))

    def call(self, name: str, tensors: list[torch.Tensor], number: int) -> None:
        self.bind(name, tensors, number)()

    def map(self, name: str, dtype: torch.dtype, *operands: torch.Tensor) -> torch.Tensor:
        """Calls a `map_kernel`, with the operands padded to whole vectors."""
        count = operands[0].numel()
        padded = [torch.cat([operand.flatten(), operand.new_zeros(-count % self.lanes)]) for operand in operands]
        out = torch.empty_like(padded[0], dtype=dtype)
        self.call(name, [out, *padded], len(out))
        return out[:count].view(operands[0].shape)


def strided(tensor: torch.Tensor) -> torch.Tensor:
    """Steers ATen to its scalar code. Its vector fmod, sinh and cosh fail where an intermediate value overflows."""
    return tensor.repeat_interleave(2)[::2]


def assert_identical(actual: torch.Tensor, expected: torch.Tensor, what: str, *operands: torch.Tensor) -> None:
    """Equal values, NaN in the same places, and zeros of the same sign."""
    assert actual.dtype == expected.dtype, what
    wrong = actual != expected
    if actual.is_floating_point():
        wrong = (wrong | (actual.signbit() != expected.signbit())) & ~(actual.isnan() & expected.isnan())
    if wrong.any():
        shown = [tensor[wrong][:5].tolist() for tensor in (actual, expected, *operands)]
        raise AssertionError(f"{what} gave {shown[0]}, not {shown[1]}, for {shown[2:]}")
