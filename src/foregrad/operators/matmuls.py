"""Matmuls stay whole, for a backend's library. Two kinds are changed first.

Large 16-bit ones are padded on a GPU, whose fast kernels need each row to start on 16 bytes. The padding is mostly
written by the kernels that make the operands, and cut off by those that read the result.

A batch of products with vectors uses each element of its matrices once, so it fuses as any pointwise work does.
"""

from typing import Any

from foregrad.ir.sizes import evaluate
from foregrad.ir.types import dense_strides
from foregrad.operators.layout import pad
from foregrad.operators.registry import Call, decomposes
from foregrad.operators.terms import Term

ALIGNMENT = 8  # elements
MIN_SIZE, MIN_MULTIPLICATIONS = 256, 1 << 30  # below these, the copies cost more than they gain
MAX_FUSED_MATRIX = 1 << 14  # elements


def _padded(call: Call, x: Term, extras: tuple[int, ...]) -> Term:
    """In memory order, so that a matrix and its transpose share one copy."""
    if x.type.dim_order == [1, 0] and any(extras):
        return _padded(call, x.swapped(), extras[::-1]).swapped()
    for dim, extra in enumerate(extras):
        shape = (*x.shape[:dim], x.shape[dim] + extra, *x.shape[dim + 1 :])
        x = pad(call._replace(result=x.type._replace(shape=shape, strides=dense_strides(shape))), x, dim, 0, extra, 0)
    return x


def _padded_matmul(call: Call, bias: Term | None, left: Term, right: Term) -> Any:
    m, k, n = sizes = (*left.shape, right.shape[1])
    if not (call.builder.target.pads_matmuls and left.dtype.is_float and left.dtype.itemsize == 2):
        return NotImplemented
    if min(evaluate(sizes)) < MIN_SIZE or evaluate(m * k * n) < MIN_MULTIPLICATIONS:
        return NotImplemented
    left_by_rows, right_by_rows = (x.type.dim_order == [0, 1] for x in (left, right))
    is_row_length = not left_by_rows, left_by_rows or not right_by_rows, True
    more_m, more_k, more_n = extras = [
        -size % ALIGNMENT if counts and isinstance(size, int) else 0
        for size, counts in zip(sizes, is_row_length, strict=True)
    ]
    if not any(extras):
        return NotImplemented
    operands = [_padded(call, left, (more_m, more_k)), _padded(call, right, (more_k, more_n))]
    op, shape = "aten.mm.default", (m + more_m, n + more_n)
    if bias is not None:
        op, operands = "aten.addmm.default", [_padded(call, bias, (more_n,)), *operands]
    type = call.result._replace(shape=shape, strides=dense_strides(shape))
    return call.builder.emit(op, tuple(operand.value for operand in operands), type).view((m, n), type.strides)


@decomposes("mm")
def mm(call: Call, left: Term, right: Term) -> Any:
    return _padded_matmul(call, None, left, right)


@decomposes("addmm")
def addmm(call: Call, bias: Term, left: Term, right: Term, beta: Any, alpha: Any) -> Any:
    is_linear = (beta, alpha) == (1, 1) and bias.shape == right.shape[1:]
    return _padded_matmul(call, bias, left, right) if is_linear else NotImplemented


@decomposes("bmm")
def bmm(call: Call, left: Term, right: Term) -> Any:
    (count, m, k), n = left.shape, right.shape[2]
    is_shared = count == 1 or 0 in (left.type.strides[0], right.type.strides[0])  # which makes one real matmul
    if is_shared or not left.dtype.is_float or left.dtype != right.dtype or call.node.origin.is_sensitive:
        return NotImplemented
    if k == 1:
        return left * right + 0.0  # a sum starts from +0
    if 1 not in (m, n) or evaluate(m * k * n) > MAX_FUSED_MATRIX:
        return NotImplemented
    return (left * right.swapped()).sum(2) if n == 1 else (left.swapped() * right).sum(1)
