"""The passes that take a fused loop nest to one or two launches of CUDA kernels."""

from collections.abc import Mapping
from typing import NamedTuple

from foregrad.backends.cuda.finish import accumulator, finishing, partial_totals
from foregrad.backends.cuda.geometry import Geometry, count_of
from foregrad.backends.cuda.lanes import Lanes
from foregrad.backends.cuda.render import Code, Cuda, kernel_source
from foregrad.backends.cuda.threads import map_to_threads
from foregrad.ir.graph import Value
from foregrad.ir.loop_nest import Access
from foregrad.ir.schedule import Kernel, name_of
from foregrad.ir.sizes import Formula, Size, apply
from foregrad.kernel.ir import Buffer
from foregrad.kernel.lower import Choices, lower
from foregrad.kernel.verify import checked

NARROW_LIMIT = 2**31  # positions below it are unsigned 32-bit numbers, which leaves room to overshoot
MAX_KEPT_WORDS = 1 << 15  # of a block: half of a multiprocessor's registers
MAX_KEPT_PER_THREAD = 96


class Launch(NamedTuple):
    code: Code  # it takes the pointers, then the numbers, then the elements
    name: str
    threads: int
    grid: tuple[Size, int]
    pointers: tuple[tuple[Value, int], ...]  # each one's buffer and offset in bytes
    numbers: tuple[Formula, ...]  # each an i64, or an f64 if it is a float
    elements: tuple[Buffer, ...]  # of tensors on the CPU, passed likewise
    # The source as it stands needs these buffers to start on 16 bytes, and these remainders to be 0.
    aligned: tuple[Value, ...]
    misfits: tuple[Formula, ...]
    is_wide: bool | Formula  # its positions need 64 bits
    written: frozenset[Value]

    @property
    def source(self) -> str:
        """Of a kernel that runs it alone."""
        place = "[[maybe_unused]] const u32 block_x = blockIdx.x, block_y = blockIdx.y, grid_x = gridDim.x;"
        source = kernel_source(self.name, self.threads, self.code.declarations, [place, *self.code.lines])
        return variant_of(source, False, self.is_wide is True)


def generate(kernel: Kernel, in_place: Mapping[Value, Value]) -> list[Launch]:
    """`in_place` gives the input whose memory a stored buffer takes over."""
    geometry = Geometry(kernel)
    members = [*enumerate(geometry.members)]
    partials = {at: partial_totals(geometry, member) for at, member in members if kernel.loops.across_rows(member)}
    first = _launch(geometry, name_of(kernel), in_place, partials)
    late = [at for at, member in members if geometry.late[at] and member.result.buffer in kernel.stored]
    return [first, *generate(finishing(geometry, partials, late), {})] if late else [first]


def variant_of(source: str, is_misaligned: bool, is_wide: bool) -> str:
    return "#define FG_MISALIGNED\n" * is_misaligned + "#define FG_WIDE\n" * is_wide + source


def _launch(geometry: Geometry, name: str, in_place: Mapping[Value, Value], partials: dict[int, Access]) -> Launch:
    def keeps(access: Access, kept: int) -> bool:
        words = (kept + 1 + len(partials)) * (geometry.turns or 0) * geometry.lanes
        return 0 < words <= min(MAX_KEPT_PER_THREAD, MAX_KEPT_WORDS // geometry.threads)

    function = checked(lower(geometry, in_place, Choices(accumulator, keeps, partials, has_atomics=True)))
    function = checked(map_to_threads(function, geometry))
    function = checked((lanes := Lanes(geometry)).split(function))
    code = (cuda := Cuda(geometry.nest.device)).code(function, geometry.lanes)

    extents = (buffer.type.extent for buffer, _, _ in cuda.pointers)
    reach = sorted({*extents, count_of([*geometry.across, *geometry.along]) * geometry.lanes}, key=str)
    is_wide = apply(f"(max(0, {', '.join(['{}'] * len(reach))}) >= {NARROW_LIMIT})", bool, *reach)
    return Launch(
        code,
        name,
        geometry.threads,
        geometry.grid,
        tuple((buffer, offset) for buffer, offset, _ in cuda.pointers),
        tuple(cuda.numbers),
        tuple(cuda.elements),
        tuple(lanes.aligned),
        tuple(lanes.misfits),
        is_wide,
        frozenset(buffer for buffer, _, type in cuda.pointers if not type.startswith("const")),
    )
