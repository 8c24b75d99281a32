"""Matrix products. See native/c/product.h."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from foregrad import torch_private
from foregrad.codegen.cpu.routines.registry import replaces, routine, source_of
from foregrad.codegen.fuse import Kernel
from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import FLOAT32, DType, Shape, broadcast_strides
from foregrad.native.compiler import AVX2, AVX512, host_target

HEADERS = {"float32": "product", "bfloat16": "product_bf16", "float16": "product_f16"}
FEW_ROWS = 128
SMALL_WORK = 1 << 22  # multiplications that take about as long as setting up a call of oneDNN
WIDEST_TILE = 64  # a multiple of TILE_COLUMNS on every machine


def call(like: Node, operands: Sequence[Value | None], strides: Sequence[Shape], sizes: Shape, result: Value) -> Node:
    """The operands are A, B and the addend. Each of them, and then the result, has strides for a batch, a row and a
    column. The sizes are those of the result, and then the depth."""
    numbers = [*(stride for own in strides for stride in own), *sizes, 0]
    return routine(HEADERS[result.type.dtype.name], like, operands, numbers, [result])


def is_computed_in_float32(dtype: DType, is_small: bool = False) -> bool:
    """Which cannot keep up with a processor's instructions for 16 bits. Any that has some has those for bfloat16."""
    if host_target() not in (AVX2, AVX512):  # the only ones on which it has been timed
        return False
    if dtype == FLOAT32:
        return not torch_private.multiplies_float32_as_bfloat16()
    return dtype.name in HEADERS and (is_small or not torch_private.multiplies_bfloat16())


def _strides(value: Value | None, shape: Shape) -> Shape:
    if not value:
        return 0, 0, 0
    batch, row, column = broadcast_strides(value.type, shape)
    return batch, row, 1 if shape[2] == 1 else column


def _product(node: Node, addend: Value | None, left: Value, right: Value) -> list[Node] | None:
    count, rows, columns = shape = (1, *node.output.type.shape)[-3:]
    depth = left.type.shape[-1]
    shapes = (count, rows, depth), (count, depth, columns), shape, shape
    strides = [*map(_strides, (left, right, addend, node.output), shapes)]
    if not is_computed_in_float32(node.output.type.dtype, evaluate(count * rows * columns * depth) <= SMALL_WORK):
        return None
    if node.origin.is_sensitive or strides[3][2] != 1 or (addend and strides[2][2] != 1):
        return None
    return [call(node, (left, right, addend), strides, (*shape, depth), node.output)]


@replaces("mm", "bmm")
def product(node: Node, left: Value, right: Value) -> list[Node] | None:
    return _product(node, None, left, right)


@replaces("addmm", "baddbmm")
def product_and_sum(node: Node, addend: Value, left: Value, right: Value, beta: Any, alpha: Any) -> list[Node] | None:
    return _product(node, addend, left, right) if (beta, alpha) == (1, 1) else None


def pack_shared_operands(steps: Sequence[Kernel | Node]) -> list[Kernel | Node]:
    """Packs a right operand once if several products with few rows have it, as in a loop over time steps."""
    calls = {step: step.args[1][1] for step in steps if isinstance(step, Node) and _gains_from_packing(step)}
    counts, packed, changed = Counter(calls.values()), dict[Value, Value](), list[Kernel | Node]()
    for step in steps:
        if isinstance(step, Node) and step in calls and counts[right := calls[step]] > 1:
            _, (left, _, addend), numbers = step.args
            header = HEADERS[right.type.dtype.name]
            if right not in packed:
                depth, columns = right.type.shape
                size = (columns + WIDEST_TILE - 1) // WIDEST_TILE * WIDEST_TILE * depth
                packed[right] = Value(right.type._replace(shape=(size,), strides=(1,), dtype=FLOAT32))
                changed.append(routine(header, step, (None, right, None), numbers, [packed[right]]))
            step = routine(header, step, (left, packed[right], addend), (*numbers[:-1], 1))
        changed.append(step)
    return changed


def _gains_from_packing(node: Node) -> bool:
    is_product = node.op == prims.ROUTINE and node.args[0] in map(source_of, HEADERS.values())
    return is_product and len(node.output.type.shape) == 2 and evaluate(node.output.type.shape[0]) <= FEW_ROWS
