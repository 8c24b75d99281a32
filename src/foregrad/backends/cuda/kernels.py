"""The passes that take a fused loop nest to one or two launches of CUDA kernels."""

from collections.abc import Mapping

from foregrad.backends.cuda.geometry import Geometry, count_of
from foregrad.backends.cuda.lanes import Lanes
from foregrad.backends.cuda.render import Cuda, kernel_source
from foregrad.backends.cuda.threads import map_to_threads
from foregrad.backends.gpu.finish import accumulator, with_finish
from foregrad.backends.gpu.launch import Launch, reaches
from foregrad.ir.graph import Value
from foregrad.ir.loop_nest import Access
from foregrad.ir.schedule import Kernel, name_of
from foregrad.kernel.lower import Choices, lower
from foregrad.kernel.verify import checked

NARROW_LIMIT = 2**31  # positions below it are unsigned 32-bit numbers, which leaves room to overshoot
MAX_KEPT_WORDS = 1 << 15  # of a block: half of a multiprocessor's registers
MAX_KEPT_PER_THREAD = 96
MAX_JOINING = 1 << 18  # elements of a kernel with rows to reduce. A larger one would be slowed by others' registers
_PLACE = "[[maybe_unused]] const u32 block_x = blockIdx.x, block_y = blockIdx.y, grid_x = gridDim.x;"


def generate(kernel: Kernel, in_place: Mapping[Value, Value]) -> list[Launch]:
    """`in_place` gives the input whose memory a stored buffer takes over."""
    return with_finish(kernel, in_place, Geometry, _launch)


def variant_of(source: str, is_misaligned: bool, is_wide: bool) -> str:
    return "#define FG_MISALIGNED\n" * is_misaligned + "#define FG_WIDE\n" * is_wide + source


def _launch(kernel: Kernel, geometry: Geometry, in_place: Mapping[Value, Value], partials: dict[int, Access]) -> Launch:
    def keeps(access: Access, kept: int) -> bool:
        words = (kept + 1 + len(partials)) * (geometry.turns or 0) * geometry.lanes
        return 0 < words <= min(MAX_KEPT_PER_THREAD, MAX_KEPT_WORDS // geometry.threads)

    function = checked(lower(geometry, in_place, Choices(accumulator, keeps, partials, has_atomics=True)))
    function = checked(map_to_threads(function, geometry))
    function = checked((lanes := Lanes(geometry)).split(function))
    code = (cuda := Cuda(geometry.nest.device)).code(function, geometry.lanes)

    nest, name = kernel.nest, name_of(kernel)
    positions = count_of([*geometry.across, *geometry.along]) * geometry.lanes
    is_wide = reaches(NARROW_LIMIT, [*(buffer.type.extent for buffer, _, _ in cuda.pointers), positions])
    has_rows = len(nest.sizes) > 1 and any(member.reduced for member in nest.members)
    is_static = is_wide is False and isinstance(geometry.grid[0], int)
    source = kernel_source(name, geometry.threads, code.declarations, [_PLACE, *code.lines])
    return Launch(
        variant_of(source, False, is_wide is True),
        name,
        geometry.threads,
        geometry.grid,
        tuple((buffer, offset) for buffer, offset, _ in cuda.pointers),
        tuple(cuda.numbers),
        tuple(cuda.elements),
        cuda.written,
        tuple(lanes.aligned),
        tuple(lanes.misfits),
        is_wide is not True and is_wide,
        code if is_static and not (has_rows and nest.likely_size(nest.axes) > MAX_JOINING) else None,
    )
