"""Matmuls become `prim.dot`, and those that no backend takes become ATen's again. Two kinds are changed first.

Large 16-bit ones are padded on a GPU, whose fast kernels need each row to start on 16 bytes. The padding is mostly
written by the kernels that make the operands, and cut off by those that read the result.

A batch of products with vectors uses each element of its matrices once, so it fuses as any pointwise work does.
"""

from dataclasses import replace
from typing import Any

from foregrad.ir import prims
from foregrad.ir.dot import Dot
from foregrad.ir.graph import Node
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import dense_strides
from foregrad.operators.layout import pad
from foregrad.operators.registry import Call, decomposes
from foregrad.operators.terms import Term

# For the passes that look at a graph as it was traced. The addend comes first.
MM, ADDMM, BMM, BADDBMM = ATEN_MATMULS = [f"aten.{name}.default" for name in ("mm", "addmm", "bmm", "baddbmm")]
ALIGNMENT = 8  # elements
MIN_SIZE, MIN_MULTIPLICATIONS = 256, 1 << 30  # below these, the copies cost more than they gain
MAX_FUSED_MATRIX = 1 << 14  # elements


@decomposes("mm")
def mm(call: Call, left: Term, right: Term) -> Any:
    return addmm(call, None, left, right, 1, 1)


@decomposes("addmm", "baddbmm")
def addmm(call: Call, addend: Term | None, left: Term, right: Term, beta: Any, alpha: Any) -> Any:
    dtypes = {operand.dtype for operand in (left, right, addend) if operand is not None}
    if (beta, alpha) != (1, 1) or dtypes != {call.result.dtype} or not left.dtype.is_float:
        return NotImplemented
    is_linear = len(left.shape) == 2 and (addend is None or addend.shape == right.shape[1:])
    if is_linear and any(extras := _padding(call, left, right)):
        return _padded_matmul(call, addend, left, right, extras)
    return left.dot(right, addend, call.result)


@decomposes("bmm")
def bmm(call: Call, left: Term, right: Term) -> Any:
    (count, m, k), n = left.shape, right.shape[2]
    is_shared = count == 1 or 0 in (left.type.strides[0], right.type.strides[0])  # which makes one real matmul
    if not is_shared and left.dtype.is_float and left.dtype == right.dtype and not call.node.origin.is_sensitive:
        if k == 1:
            return left * right + 0.0  # a sum starts from +0
        if 1 in (m, n) and evaluate(m * k * n) <= MAX_FUSED_MATRIX:
            return (left * right.swapped()).sum(2) if n == 1 else (left.swapped() * right).sum(1)
    return mm(call, left, right)


def dot_on_aten(call: Any) -> Any:
    """Any other call stays as it is."""
    if not (isinstance(call, Node) and call.op == prims.DOT):
        return call
    left, right, addend = dot = Dot(*call.args)
    op = ATEN_MATMULS[2 * dot.is_batched + bool(addend)]
    return replace(call, op=op, args=(addend, left, right) if addend else (left, right))


def _padding(call: Call, left: Term, right: Term) -> list[int]:
    """For the rows, K and the columns."""
    m, k, n = sizes = (*left.shape, right.shape[1])
    if not (call.builder.target.pads_matmuls and left.dtype.itemsize == 2):
        return []
    if min(evaluate(sizes)) < MIN_SIZE or evaluate(m * k * n) < MIN_MULTIPLICATIONS:
        return []
    left_by_rows, right_by_rows = (x.type.dim_order == [0, 1] for x in (left, right))
    is_row_length = not left_by_rows, left_by_rows or not right_by_rows, True
    return [
        -size % ALIGNMENT if counts and isinstance(size, int) else 0
        for size, counts in zip(sizes, is_row_length, strict=True)
    ]


def _padded_matmul(call: Call, bias: Term | None, left: Term, right: Term, extras: list[int]) -> Term:
    more_m, more_k, more_n = extras
    left, right = _padded(call, left, (more_m, more_k)), _padded(call, right, (more_k, more_n))
    product = left.dot(right, None if bias is None else _padded(call, bias, (more_n,)))
    return product.view(call.result.shape, product.type.strides)


def _padded(call: Call, x: Term, extras: tuple[int, ...]) -> Term:
    """In memory order, so that a matrix and its transpose share one copy."""
    if x.type.dim_order == [1, 0] and any(extras):
        return _padded(call, x.swapped(), extras[::-1]).swapped()
    for dim, extra in enumerate(extras):
        shape = (*x.shape[:dim], x.shape[dim] + extra, *x.shape[dim + 1 :])
        x = pad(call._replace(result=x.type._replace(shape=shape, strides=dense_strides(shape))), x, dim, 0, extra, 0)
    return x
