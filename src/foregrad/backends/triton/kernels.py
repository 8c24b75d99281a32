"""The passes that take a fused loop nest to one or two launches of Triton kernels."""

from collections.abc import Mapping

from foregrad.backends.gpu.finish import accumulator, with_finish
from foregrad.backends.gpu.launch import Launch, reaches
from foregrad.backends.triton.render import NARROW, WIDE, Triton
from foregrad.backends.triton.tiles import Tiles
from foregrad.ir.graph import Value
from foregrad.ir.loop_nest import Access
from foregrad.ir.schedule import Kernel, name_of
from foregrad.ir.sizes import Size
from foregrad.kernel.lower import Choices, lower
from foregrad.kernel.verify import checked

NARROW_LIMIT = 2**30  # positions below it are signed 32-bit numbers, which leaves room to overshoot
WARP = 32  # nominal: it only turns a count of warps into one of threads and back


def generate(kernel: Kernel, in_place: Mapping[Value, Value]) -> list[Launch]:
    """`in_place` gives the input whose memory a stored buffer takes over."""
    return with_finish(kernel, in_place, Tiles, _launch)


def _launch(kernel: Kernel, tiles: Tiles, in_place: Mapping[Value, Value], partials: dict[int, Access]) -> Launch:
    choices = Choices(accumulator, lambda access, kept: False, partials, has_atomics=True)
    function, triton = checked(tiles.mapped(checked(lower(tiles, in_place, choices)))), Triton(tiles.nest.device)
    sizes = f"HEIGHT, WIDTH = tl.constexpr({tiles.height}), tl.constexpr({tiles.width})"
    source = triton.module(name := name_of(kernel), [sizes], triton.lines(function.body))
    return launch_of(triton, source, name, tiles.warps * WARP, tiles.grid, tiles.rows * tiles.length)


def launch_of(triton: Triton, source: str, name: str, threads: int, grid: tuple[Size, int], count: Size = 0) -> Launch:
    """`count` is the highest that it counts to, beyond the positions in its buffers."""
    is_wide = reaches(NARROW_LIMIT, [*(key[0].type.extent for key in triton.pointers), count])
    return Launch(
        source.replace(NARROW, WIDE) if is_wide is True else source,
        name,
        threads,
        grid,
        tuple((buffer, offset) for buffer, offset, _ in triton.pointers),
        tuple(triton.numbers),
        tuple(triton.elements),
        triton.written,
        tuple(buffer for buffer, offset, _ in triton.pointers if offset % 16 == 0),
        (),
        is_wide is not True and is_wide,
    )
