"""The matrix instruction of each instruction set. native/c/microkernel.h builds its register tile from that."""

from typing import NamedTuple

from foregrad.native.compiler import host_target


class MatrixInstruction(NamedTuple):
    multiply_add: str  # a C statement that adds `a * b` to `sum`, which are vectors of float32
    tile_vectors: int  # 2 or 4 in each of a tile's six rows, as the registers allow
    beats_aten: bool  # as timed. Otherwise matmuls and attention stay with ATen

    @property
    def macros(self) -> list[str]:
        return [f"#define MULTIPLY_ADD {self.multiply_add}", f"#define TILE_VECTORS {self.tile_vectors}"]


# With the builtin, GCC moves the sums of an unrolled loop from register to register.
_X86_FMA = '__asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))'
INSTRUCTIONS = {
    "avx512": MatrixInstruction(_X86_FMA, tile_vectors=4, beats_aten=True),
    "avx2": MatrixInstruction(_X86_FMA, tile_vectors=2, beats_aten=True),
    "neon": MatrixInstruction("sum = fma_f32(a, b, sum)", tile_vectors=4, beats_aten=False),  # it has not been timed
    "generic": MatrixInstruction("sum += a * b", tile_vectors=2, beats_aten=False),  # `fma` may call libm
}


def matrix_instruction() -> MatrixInstruction:
    return INSTRUCTIONS[host_target().name]
