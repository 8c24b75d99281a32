"""The matrix instruction of each instruction set. native/c/microkernel.h builds its register tile from that."""

import sys
from typing import NamedTuple

from foregrad import torch_compat
from foregrad.native.compiler import host_target

WIDEST_VECTOR = 16  # lanes of float32, on any machine


class MatrixInstruction(NamedTuple):
    multiply_add: str  # a C statement that adds `a * b` to `sum`: vectors of float32, with all lanes of `a` equal
    tile_vectors: int  # 2 or 4 in each of a tile's six rows, as the registers allow
    beats_aten: bool  # otherwise matmuls and attention stay with ATen
    step_elements: int = 1  # along K. With 2, each lane of `a` and `b` holds a pair of bfloat16

    @property
    def macros(self) -> list[str]:
        names = "multiply_add", "tile_vectors", "step_elements"
        return [f"#define {name.upper()} {getattr(self, name)}" for name in names]


# With the builtin, GCC moves the sums of an unrolled loop from register to register.
_X86 = '__asm__("{} %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))'
# By one element, which needs no broadcast. Volatile, or compilers would load further ahead than registers allow.
_NEON = '__asm__ volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(b), "w"(a[0]))'
INSTRUCTIONS = {
    "avx512": MatrixInstruction(_X86.format("vfmadd231ps"), tile_vectors=4, beats_aten=True),
    "avx512_bf16": MatrixInstruction(_X86.format("vdpbf16ps"), tile_vectors=4, beats_aten=True, step_elements=2),
    "avx2": MatrixInstruction(_X86.format("vfmadd231ps"), tile_vectors=2, beats_aten=True),
    "neon": MatrixInstruction(_NEON, tile_vectors=4, beats_aten=sys.platform != "darwin"),  # Apple has a matrix unit
    "generic": MatrixInstruction("sum += a * b", tile_vectors=2, beats_aten=False),  # `fma` may call libm
}


def matrix_instruction(dtype: str = "float32") -> MatrixInstruction:
    """Without one for `dtype`, that is widened to float32."""
    name = host_target().name
    if dtype == "bfloat16" and torch_compat.has_avx512_bf16():
        return INSTRUCTIONS.get(f"{name}_bf16", INSTRUCTIONS[name])
    return INSTRUCTIONS[name]
