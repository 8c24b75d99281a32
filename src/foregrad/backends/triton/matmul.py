"""A 16-bit matmul and the pointwise kernel after it as one launch, whose tiles come from `tl.dot` and not from memory.

Any other matmul stays with the vendor's library, which is tuned for each GPU.
"""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any

from foregrad.backends.gpu.devices import is_ours
from foregrad.backends.gpu.finish import accumulator
from foregrad.backends.gpu.launch import Launch
from foregrad.backends.triton.kernels import WARP, launch_of
from foregrad.backends.triton.render import Triton
from foregrad.backends.triton.tiles import Tiles
from foregrad.ir.dot import matmul_of
from foregrad.ir.graph import Scalar, Value
from foregrad.ir.loop_nest import Access, Nest, as_matrix
from foregrad.ir.row_loops import Loops
from foregrad.ir.schedule import Kernel, LibraryCall, Schedule, name_of
from foregrad.ir.sizes import evaluate, is_symbolic
from foregrad.ir.types import FLOAT32
from foregrad.kernel import ir
from foregrad.kernel.ir import Buffer, Place, Var, When
from foregrad.kernel.lower import Choices, lower
from foregrad.kernel.verify import checked
from foregrad.operators.terms import Builder, Term
from foregrad.passes.epilogues import with_epilogues
from foregrad.passes.fuse import member_of

MATMUL = "matmul"
HEIGHT, WIDTH, DEPTH, WARPS = 128, 64, 32, 4
MIN_ROWS = 64
MAX_K = 1024  # beyond it, sparing a trip to memory would not make up for tiles that are not tuned


def fuse_epilogues(schedule: Schedule, updates: Mapping[int, Value]) -> Schedule:
    return with_epilogues(schedule, updates, _suits, functools.partial(_fused, views=schedule.views))


def _suits(call: Any) -> bool:
    if not (dot := matmul_of(call)):
        return False
    result, (rows, k) = call.output.type, evaluate(dot.left.type.shape)
    is_narrow = result.dtype.itemsize == 2 and is_ours(result.device)
    return is_narrow and result.strides == (result.shape[1], 1) and rows >= MIN_ROWS and 0 < k <= MAX_K


def _fused(matmul: Any, kernel: Kernel, users: Counter[Value], views: Any) -> LibraryCall | None:
    result, (left, right, *bias), shape = matmul.output, matmul.inputs, matmul.output.type.shape
    if shape[1] == 1 or not (nest := as_matrix(kernel.nest, *shape)) or result not in nest.reads:
        return None
    for operand in (operand for member in nest.members for operand in member.operands):
        if isinstance(operand, Scalar):
            is_plain = not is_symbolic(operand.value)  # or a CUDA graph could not replay it
        else:
            is_aligned = operand == Access(result, result.type.dtype, 0, result.type.strides)
            is_plain = is_aligned if operand.buffer is result else operand.buffer.type.device == nest.device  # type: ignore[union-attr]
        if not is_plain:
            return None
    builder, sums = Builder(matmul.origin, nest.device), Value(result.type._replace(dtype=FLOAT32))
    builder.define(result, sum((Term(builder, value) for value in bias), Term(builder, sums)), is_only_result=False)
    members = [member_of(node, shape, views) for node in builder.nodes]
    stored = kernel.stored.union([result] * (users[result] > 2))
    whole = Kernel(Nest(shape, (*members, *nest.members)), Loops(0b10, 1, False), stored)
    given = {"a": left, "b": right, "bias": (*bias,), "reads": (*nest.reads - {result},)}
    results = (member.node.output for member in whole.nest.members if member.node.output in stored)
    return LibraryCall(MATMUL, (), (*results,), matmul.origin, given, parts=(whole,), details=sums)


class _Renderer(Triton):
    def __init__(self, call: LibraryCall, schedule: Schedule) -> None:
        super().__init__(call.details.type.device)
        self.call, self.schedule = call, schedule

    def render_load(self, var: Var, place: Place, when: When) -> str:
        if not (isinstance(place.memory, Buffer) and place.memory.value is self.call.details):
            return super().render_load(var, place, when)
        left, right = (self._matrix(self.call.kwargs[name]) for name in "ab")
        return f"{var.name} = fg.dot({left}, {right}, row, j, {DEPTH})"

    def _matrix(self, operand: Value) -> str:
        root, offset = self.schedule.views.get(operand, (operand, 0))
        address = self.pointer(Buffer(root, operand.type.dtype, offset, False))
        return f"({', '.join([address, *map(self.text, operand.type.shape), *map(self.stride, operand.type.strides)])})"


def launch(call: LibraryCall, schedule: Schedule) -> Launch:
    (kernel,) = call.parts
    assert isinstance(kernel, Kernel)
    tiles, triton = Tiles(kernel), _Renderer(call, schedule)
    tiles.height, tiles.width = HEIGHT, WIDTH
    tiles.grid = ir.ceil_divide(tiles.rows, HEIGHT), -(-evaluate(tiles.length) // WIDTH)
    function = checked(tiles.mapped(checked(lower(tiles, {}, Choices(accumulator, lambda access, kept: False)))))
    sizes = f"HEIGHT, WIDTH = tl.constexpr({HEIGHT}), tl.constexpr({WIDTH})"
    source = triton.module(name := name_of(call), [sizes], triton.lines(function.body))
    return launch_of(triton, source, name, WARPS * WARP, tiles.grid, tiles.rows * tiles.length)
