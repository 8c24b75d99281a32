"""Runs kernels that do not depend on each other in one launch, such as an optimizer's for all its parameters.

Each member gets a run of the blocks. The launch has one argument, an array of 64-bit slots: the number of members, a
header for each, and then their arguments. A header holds the member's first block in its low 32 bits, then its first
slot in 16, and then which code it runs. So the source depends only on which codes there are.
"""

import itertools
from collections.abc import Iterator, Sequence

from foregrad.backends.cuda.render import Code, kernel_source
from foregrad.backends.gpu.launch import Launch
from foregrad.kernel.syntax import block
from foregrad.native.cuda.driver import MAX_BLOCKS, MAX_PARAMETER_BYTES, SLOT_BYTES

MAX_SLOTS = MAX_PARAMETER_BYTES // SLOT_BYTES
MAX_CODES = 24  # one compiler builds them one after another


def divided(launches: Sequence[Launch]) -> Iterator[list[int]]:
    """The positions of those that go together. They must have equally many threads."""
    members, slots, blocks, codes = list[int](), 1, 0, set[Code]()
    for position, launch in enumerate(launches):
        needed, blocks = 1 + len(launch.code.parameters), blocks + launch.blocks
        if members and (slots + needed > MAX_SLOTS or blocks > MAX_BLOCKS or len(codes | {launch.code}) > MAX_CODES):
            yield members
            members, slots, blocks, codes = [], 1, launch.blocks, set()
        members, slots, codes = [*members, position], slots + needed, codes | {launch.code}
    yield members


def batched(launches: Sequence[Launch]) -> tuple[str, str, list[int]]:
    """The kernel's source and name, and the slots that come before the members' arguments."""
    kinds = sorted({(launch.code, launch.grid) for launch in launches})
    blocks = itertools.accumulate((launch.blocks for launch in launches), initial=0)
    slots = [*itertools.accumulate((len(launch.code.parameters) for launch in launches), initial=1 + len(launches))]
    headers = [
        first | slot << 32 | kinds.index((launch.code, launch.grid)) << 48
        for launch, first, slot in zip(launches, blocks, slots, strict=False)
    ]
    functions, cases = list[str](), list[str]()
    for number, (code, (columns, _)) in enumerate(kinds):
        declarations = ["u32 block_x", "u32 block_y", "u32 grid_x", *code.declarations]
        functions += *block(f"static FG_INLINE void code{number}({', '.join(declarations)})", code.lines), ""
        given = (_argument(type, f"slot + {position}") for position, (type, _) in enumerate(code.parameters))
        arguments = ", ".join([f"block % {columns}", f"block / {columns}", str(columns), *given])
        cases.append(f"case {number}: return code{number}({arguments});")
    body = [
        "const u64 header = all.member(blockIdx.x);",
        "const u32 block = blockIdx.x - u32(header), slot = u16(header >> 32);",
        *block("switch (header >> 48)", cases),
    ]
    name = f"{max(launches, key=lambda launch: launch.blocks).name}_batch"
    parameter = f"const __grid_constant__ batch<{min(MAX_SLOTS, 1 << (slots[-1] - 1).bit_length())}> all"
    return kernel_source(name, launches[0].threads, [parameter], body, functions), name, [len(launches), *headers]


def _argument(type: str, slot: str) -> str:
    return f"all.real({slot})" if type == "f64" else f"({type.removesuffix('__restrict__')})all.slots[{slot}]"
