"""Matmuls. See native/c/matmul.h."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from foregrad import torch_compat
from foregrad.backends.cpu.library.instructions import WIDEST_VECTOR, matrix_instruction
from foregrad.backends.cpu.library.registry import LibraryKernel, replaces
from foregrad.ir import prims
from foregrad.ir.dot import is_bare_matmul
from foregrad.ir.graph import Node, Phase, Value
from foregrad.ir.schedule import Call, Kernel, LibraryCall
from foregrad.ir.sizes import Scope, Size, evaluate
from foregrad.ir.types import FLOAT32, DType, Shape, broadcast_strides
from foregrad.native.compiler import NEON, host_target

_STRIDES = "a_strides[3] b_strides[3] addend_strides[3] c_strides[3]"
_FLAGS = "is_packed has_prologue has_epilogue skips_zeros"
_INTEGERS = f"{_STRIDES} count rows columns k {_FLAGS} grouped_axis rider_strides[4] rider_k"
MATMULS = {
    dtype: LibraryKernel(name, "a b addend ends rider_a rider_b", "c", _INTEGERS, dtype=dtype)
    for dtype, name in {"float32": "matmul", "bfloat16": "matmul_bf16", "float16": "matmul_f16"}.items()
}
FEW_ROWS = 128
SMALL_WORK = 1 << 22  # multiplications that take about as long as setting up a call of oneDNN
WIDEST_TILE = 64  # a multiple of TILE_COLUMNS on every machine


class TileFunction(NamedTuple):
    """A prologue or an epilogue, in a call's `details`: a kernel that the matmul calls on each tile of B or of C."""

    kernel: Kernel
    # By a buffer and an offset, in bytes: what to add, and what each row and each column before the tile add. The
    # buffer that is left out is the matmul's own memory for the tile.
    pointers: Mapping[tuple[Value, Size], tuple[Size, ...]]
    numbers: Mapping[Any, tuple[int, ...]]  # for each symbol, a constant and what each row and column in the tile add
    in_place: Mapping[Value, Value] = {}


def tile_sizes(rows: Size, columns: Size) -> tuple[Any, Any]:
    """As symbols of their own. Tiles begin at whole vectors, so they end at one if the rows do."""
    scope, unit = Scope(), WIDEST_VECTOR if columns % WIDEST_VECTOR == 0 else 1
    return scope.symbol("tile_rows", evaluate(rows)), scope.symbol("tile_columns", evaluate(columns) // unit) * unit


def call(like: Node, operands: Sequence[Value | None], strides: Sequence[Shape], sizes: Shape, c: Value) -> LibraryCall:
    """The operands are A, B and the addend. Each of them, and then C, has strides for a batch, a row and a column. The
    sizes are those of C, and then K."""
    given: dict[str, Any] = dict(zip(("a", "b", "addend"), operands, strict=True))
    given |= zip(("a_strides", "b_strides", "addend_strides", "c_strides"), strides, strict=True)
    given |= zip(("count", "rows", "columns", "k"), sizes, strict=True)
    given["skips_zeros"] = int(_may_have_zero_rows(like, sizes) and not given["addend_strides"][1])
    given |= {"rider_strides": (0, 0, 0, 0), "rider_k": 0, "has_prologue": 0, "has_epilogue": 0}
    return MATMULS[c.type.dtype.name](like, c=c, is_packed=0, grouped_axis=0, **given)


def _may_have_zero_rows(like: Node, sizes: Shape) -> bool:
    """As a gradient has for padding and for tokens without a label. A small matmul would not repay the search."""
    is_large = sizes[0] == 1 and evaluate(math.prod(sizes)) > SMALL_WORK
    return is_large and (like.origin.has_zero_rows or (is_bare_matmul(like) and like.origin.phase is Phase.BACKWARD))


def is_matmul(call: Call | None) -> bool:
    return isinstance(call, LibraryCall) and "has_epilogue" in call.kwargs and not call.kwargs["ends"]


def beats_aten(dtype: DType, is_small: bool = False) -> bool:
    """Vector instructions cannot keep up with AMX's tiles, or with ARM's own instructions for 16 bits."""
    if not matrix_instruction().beats_aten:
        return False
    if dtype == FLOAT32:
        return not torch_compat.multiplies_float32_as_bfloat16()
    return dtype.name in MATMULS and (is_small or not (torch_compat.has_amx() or host_target() == NEON))


def _strides(value: Value | None, shape: Shape) -> Shape:
    if not value:
        return 0, 0, 0
    batch, row, column = broadcast_strides(value.type, shape)
    return batch, row, 1 if shape[2] == 1 else column


@replaces(prims.DOT)
def dot(node: Node, left: Value, right: Value, addend: Value | None) -> list[Node] | None:
    count, rows, columns = shape = (1, *node.output.type.shape)[-3:]
    k = left.type.shape[-1]
    shapes = (count, rows, k), (count, k, columns), shape, shape
    strides = [*map(_strides, (left, right, addend, node.output), shapes)]
    if not beats_aten(node.output.type.dtype, evaluate(count * rows * columns * k) <= SMALL_WORK):
        return None
    if node.origin.is_sensitive or strides[3][2] != 1 or (addend and strides[2][2] != 1):
        return None
    # A batch that shares its right operand is one matmul, as with a weight under vmap.
    stacked = [(0, batch if rows == 1 else row, column) for batch, row, column in strides]
    if count != 1 and not strides[1][0] and all(strides[at][0] == rows * stacked[at][1] for at in (0, 2, 3)):
        strides, shape = [stacked[0], strides[1], *stacked[2:]], (1, count * rows, columns)
    return [call(node, (left, right, addend), strides, (*shape, k), node.output)]


@replaces("_grouped_mm")
def grouped_matmul(node: Node, left: Value, right: Value, ends: Value | None, *_: Any) -> list[Node] | None:
    """The operand or result without a dimension for the groups is cut at `ends`. See native/c/matmul_groups.h."""
    if not ends:
        return dot(node, left, right, None)
    count, (rows, k), columns = ends.type.shape[0], left.type.shape[-2:], right.type.shape[-1]
    is_plain = ends.type.strides == (1,) and left.type.dtype == right.type.dtype
    if not (is_plain and beats_aten(left.type.dtype, is_small=True)):
        return None
    shapes = (count, rows, k), (count, k, columns), (), (count, rows, columns)
    strides = [*map(_strides, (left, right, None, node.output), shapes)]
    whole = call(node, (left, right, None), strides, (count, rows, columns, k), node.output)
    axis = [len(value.type.shape) for value in (right, left, node.output)].index(3)  # rows, columns or K
    return [replace(whole, kwargs={**whole.kwargs, "ends": ends, "grouped_axis": axis})]


def pack_shared_operands(calls: Sequence[Any]) -> list[Call]:
    """Packs a right operand once if several matmuls with few rows have it, as in a loop over time steps."""
    rights = {id(call): call.kwargs["b"] for call in calls if gains_from_packing(call)}
    counts, packed, changed = Counter(rights.values()), dict[Value, Value](), list[Call]()
    for call in calls:
        if (right := rights.get(id(call))) and counts[right] > 1:
            packing, call = with_packed_operand(call, packed.get(right))
            changed += [packing] * (right not in packed)
            packed[right] = packing.output
        changed.append(call)
    return changed


def with_packed_operand(call: Any, packed: Value | None = None) -> tuple[LibraryCall, LibraryCall]:
    """The call that packs its right operand, and the one that multiplies by that."""
    k, columns = (right := call.kwargs["b"]).type.shape
    step = matrix_instruction(right.type.dtype.name).step_elements
    size = (columns + WIDEST_TILE - 1) // WIDEST_TILE * WIDEST_TILE * ((k + step - 1) // step)
    packed = packed or Value(right.type._replace(shape=(size,), strides=(1,), dtype=FLOAT32))
    packing = replace(
        call, kwargs={**call.kwargs, "a": None, "addend": None, "rider_a": None, "rider_b": None}, outputs=(packed,)
    )
    return packing, replace(call, kwargs={**call.kwargs, "b": packed, "is_packed": 1})


def gains_from_packing(call: Any) -> bool:
    is_plain = is_matmul(call) and call.kwargs["a"] and not (call.kwargs["is_packed"] or call.details)
    return bool(is_plain) and len(call.output.type.shape) == 2 and evaluate(call.output.type.shape[0]) <= FEW_ROWS
