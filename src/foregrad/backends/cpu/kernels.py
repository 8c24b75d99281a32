"""The passes that take a fused loop nest to C, and the choices that steer them."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from foregrad.backends.cpu import transposes
from foregrad.backends.cpu.render import Rendered, render
from foregrad.ir import prims
from foregrad.ir.graph import Value
from foregrad.ir.loop_nest import Access, Member
from foregrad.ir.row_loops import traffic_of
from foregrad.ir.schedule import Kernel
from foregrad.ir.sizes import Size
from foregrad.ir.stages import Stages, cost_of
from foregrad.ir.types import FLOAT32, FLOAT64, DType
from foregrad.kernel.ir import Function, ceil_divide
from foregrad.kernel.lower import INDICES, Choices, lower
from foregrad.kernel.parallelize import parallelize
from foregrad.kernel.tile import tile_rows
from foregrad.kernel.unroll import unroll_math
from foregrad.kernel.vectorize import vectorize
from foregrad.kernel.verify import checked

TILE = 4096  # elements in one share of a long row
MANY_ROWS = 64
WORK_PER_THREAD = 200_000  # in the units of `cost_of`: a few microseconds, which is what waking a thread takes
STRIDED_COST = 16  # of an element that moves on its own, and not with its vector
WORTH_KEEPING = 8  # a value that costs this much is kept for later stages instead of being computed again
MAX_KEPT_VECTORS = 2048  # per thread, on its stack
MIN_UNROLLED = 1 << 16  # elements in a kernel. Fewer do not repay the longer build


def generate(kernel: Kernel, vector_bytes: int, in_place: Mapping[Value, Value], is_tile: bool = False) -> Rendered:
    *_, function = passes(kernel, vector_bytes, in_place, is_tile)
    return render(function)


class Generator:
    """Generates each form of kernel once, however many layers have it. It must not outlive the sizes' hints."""

    def __init__(self, vector_bytes: int) -> None:
        self.vector_bytes, self.known = vector_bytes, dict[Hashable, tuple[Rendered, dict[Any, int]]]()

    def __call__(self, kernel: Kernel, in_place: Mapping[Value, Value], is_tile: bool = False) -> Rendered:
        numbers: dict[Any, int] = {None: 0}
        key = _form_of(kernel, in_place, lambda buffer: numbers.setdefault(buffer, len(numbers))), is_tile
        if not (first := self.known.get(key)):
            first = self.known[key] = generate(kernel, self.vector_bytes, in_place, is_tile), numbers
        rendered, buffers = first[0], [*numbers]
        return rendered._replace(pointers=tuple((buffers[first[1][old]], at) for old, at in rendered.pointers))


def _form_of(kernel: Kernel, in_place: Mapping[Value, Value], number: Callable[[Any], int]) -> Hashable:
    """All that its source depends on, with a number for each buffer."""

    def operand(item: Any) -> Any:
        return (number(item.buffer), item.buffer and item.buffer.type, *item[1:]) if type(item) is Access else item

    def form(member: Member) -> Hashable:
        node, result = member.node, member.result.buffer
        place = number(in_place.get(node.output)) if result in kernel.stored else None
        error = node.args[2] if node.op == prims.CHECK else None
        return node.op, error, *map(operand, (*member.operands, member.result)), member.span, member.reduced, place

    return kernel.nest.sizes, kernel.loops, *map(form, kernel.nest.members)


def passes(
    kernel: Kernel, vector_bytes: int, in_place: Mapping[Value, Value], is_tile: bool = False
) -> Iterator[Function]:
    """The function after each. `in_place` gives the input whose memory a stored buffer takes over.

    A kernel for one tile is called by a thread that has its share already.
    """
    stages, nest, loops = Stages(kernel), kernel.nest, kernel.loops
    lanes, length = _lanes(stages, vector_bytes), nest.size(stages.vector)
    counter = None if loops.vector is None else INDICES[loops.vector]
    by_row = any(member.reduced and (loops.along_row(member) or member.span == stages.outer) for member in nest.members)
    may_cut_rows = not (by_row or is_tile) and loops.inner == stages.vector
    blocks = transposes.find_blocks(kernel, may_cut_rows)
    tile = transposes.TILE if blocks else TILE
    is_cut = may_cut_rows and (blocks or nest.likely_size(stages.outer) < MANY_ROWS) and ceil_divide(length, tile) != 1

    def keeps(access: Access, kept: int) -> bool:
        vectors = nest.size(loops.inner & ~stages.vector) * (
            ceil_divide(length, lanes) if loops.inner & stages.vector else 1
        )
        has_room = isinstance(vectors, int) and (kept + 1) * vectors <= MAX_KEPT_VECTORS
        return has_room and access in stages.position and stages.cost[stages.position[access]] >= WORTH_KEEPING

    yield (function := checked(lower(stages, in_place, Choices(_accumulator, keeps))))
    if counter and is_cut:
        yield (function := checked(tile_rows(function, counter, length, tile)))
    yield (function := checked(vectorize(function, counter, length if counter else lanes, lanes)))
    if blocks:
        yield (function := checked(transposes.through_blocks(function, blocks, stages, in_place)))
    if counter and nest.likely_size(nest.axes) >= MIN_UNROLLED:
        yield (function := checked(unroll_math(function, counter, length)))
    if not is_tile:
        yield checked(parallelize(function, _work(stages, lanes) // WORK_PER_THREAD))


def _accumulator(member: Member) -> DType:
    """Summing in float64 keeps any length accurate, and costs little next to the memory traffic."""
    return FLOAT64 if (member.node.op, member.result.dtype) == ("prim.sum", FLOAT32) else member.result.dtype


def _lanes(stages: Stages, vector_bytes: int) -> int:
    is_wide = any(
        access.dtype.itemsize == 8 and stages.varies_along(access) & stages.vector
        for member in stages.members
        if member.span == stages.nest.axes  # what is computed once for a row can take two registers
        for access in (member.result, *member.accesses)
    )
    return vector_bytes // (8 if is_wide else 4)


def _work(stages: Stages, lanes: int) -> Size:
    nest, vector = stages.nest, stages.loops.vector
    work = sum(nest.size(member.span) * (cost_of(member) + 1) for member in nest.members)
    if vector is None:
        return work
    strided = (access for access in traffic_of(nest) if access.strides[vector] not in (0, 1))
    idle_lanes_factor = max(1, lanes // nest.likely_size(stages.vector))
    return work * idle_lanes_factor + sum(nest.size(access.axes) for access in strided) * STRIDED_COST
