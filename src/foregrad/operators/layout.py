"""Operators that fill, copy, join or pad."""

from collections.abc import Sequence
from typing import Any

from foregrad.ir import prims
from foregrad.ir.sizes import Undecided, evaluate, kind_of
from foregrad.ir.types import INT32, INT64, TensorType
from foregrad.operators.registry import Call, decomposes
from foregrad.operators.terms import Number, Term

MIN_HALF = 16  # elements, to fill the CPU's vectors


@decomposes("clone", "_to_copy")
def clone(call: Call, x: Term, *options: Any) -> Term:
    return x


@decomposes("zeros")
def zeros(call: Call, *options: Any) -> Number:
    return 0


@decomposes("ones")
def ones(call: Call, *options: Any) -> Number:
    return 1


@decomposes("scalar_tensor")
def scalar_tensor(call: Call, number: Number, *options: Any) -> Number:
    return number


@decomposes("full")
def full(call: Call, size: Any, number: Number, *options: Any) -> Number:
    return number


@decomposes("arange.start_step")
def arange_step(call: Call, start: Number, end: Number, step: Number, *options: Any) -> Any:
    if not all(kind_of(number) is int for number in (start, step)) or call.result.dtype.itemsize < 4:
        return NotImplemented
    positions = call.builder.iota(call.result.numel, INT64) * step
    return positions + start if start else positions


@decomposes("arange.start")
def arange_start(call: Call, start: Number, end: Number, *options: Any) -> Any:
    return arange_step(call, start, end, 1)


@decomposes("arange")
def arange(call: Call, end: Number, *options: Any) -> Any:
    return arange_step(call, 0, end, 1)


@decomposes("tril")
def tril(call: Call, x: Term, diagonal: int) -> Any:
    return call.builder.where(x.index(-1) - x.index(-2) <= _within(x, diagonal), x, 0)


@decomposes("triu")
def triu(call: Call, x: Term, diagonal: int) -> Any:
    return call.builder.where(x.index(-1) - x.index(-2) >= _within(x, diagonal), x, 0)


def _within(x: Term, diagonal: int) -> int:
    """Keeps an enormous offset within the range of the positions."""
    return diagonal if abs(diagonal) < 2**31 else max(-x.shape[-2], min(diagonal, x.shape[-1]))


@decomposes("repeat")
def repeat(call: Call, x: Term, repeats: Sequence[int]) -> Term:
    sizes = (*[1] * (len(repeats) - len(x.shape)), *x.shape)
    pairs = [*zip(repeats, sizes, strict=True)]
    return x.reshape([length for _, size in pairs for length in (1, size)]).expand(
        tuple(length for pair in pairs for length in pair)
    )


@decomposes("cat")
def cat(call: Call, tensors: Sequence[Term], dim: int) -> Term:
    return _join(call, tensors, dim % len(call.result.shape), call.result)


@decomposes("stack")
def stack(call: Call, tensors: Sequence[Term], dim: int) -> Term:
    dim %= len(call.result.shape)
    return cat(call, [x.reshape((*x.shape[:dim], 1, *x.shape[dim:])) for x in tensors], dim)


@decomposes("slice_backward")
def slice_backward(call: Call, grad: Term, sizes: Sequence[int], dim: int, start: int, end: int, step: int) -> Any:
    dim %= len(sizes)
    length, before = grad.shape[dim], start if start >= 0 else max(start + sizes[dim], 0)
    if grad.shape != (*sizes[:dim], length, *sizes[dim + 1 :]):
        return NotImplemented
    positions = range(evaluate(sizes[dim]))[slice(*evaluate((start, end, step)))]
    if evaluate(length) != len(positions):  # ATen would broadcast
        return NotImplemented
    if step != 1:
        if not all(isinstance(n, int) for n in (before, length, step, sizes[dim])) or length * step > sizes[dim]:
            return NotImplemented
        first = min(before, sizes[dim] - length * step)
        grad, before, length = _spaced(call, grad, dim, step, before - first), first, length * step
    return pad(call, grad, dim, before, sizes[dim] - before - length, 0)


def _spaced(call: Call, x: Term, dim: int, step: int, phase: int) -> Term:
    """With each element at that place among `step` zeros. As a choice along a new axis, it fuses with what reads it."""
    leading, trailing = x.shape[: dim + 1], x.shape[dim + 1 :]
    is_element = call.builder.iota(step, INT32).reshape((step, *[1] * len(trailing))) == phase
    spread = call.builder.where(is_element, x.reshape((*leading, 1, *trailing)), 0).to(x.dtype)
    return spread.reshape((*x.shape[:dim], x.shape[dim] * step, *trailing))


@decomposes("select_backward")
def select_backward(call: Call, grad: Term, sizes: Sequence[int], dim: int, index: int) -> Any:
    dim %= len(sizes)
    if grad.shape != (*sizes[:dim], *sizes[dim + 1 :]):
        return NotImplemented
    index = index if index >= 0 else index + sizes[dim]
    return pad(call, grad.reshape((*sizes[:dim], 1, *sizes[dim + 1 :])), dim, index, sizes[dim] - index - 1, 0)


@decomposes("constant_pad_nd")
def constant_pad(call: Call, x: Term, widths: Sequence[int], number: Number) -> Any:
    if widths and all(isinstance(width, int) and width <= 0 for width in widths):
        for position in range(0, len(widths), 2):  # as in the gradient of padding
            dim = len(x.shape) - 1 - position // 2
            x = x.narrow(dim, -widths[position], call.result.shape[dim])
        return x
    padded = [position for position in range(0, len(widths), 2) if widths[position] or widths[position + 1]]
    if len(padded) != 1 or min(widths) < 0:
        return NotImplemented
    (position,) = padded
    return pad(call, x, len(x.shape) - 1 - position // 2, widths[position], widths[position + 1], number)


def pad(call: Call, x: Term, dim: int, before: int, after: int, number: Number) -> Term:
    def margin(width: int) -> list[Term]:
        return [call.builder.full((*x.shape[:dim], width, *x.shape[dim + 1 :]), number, x.dtype)] if width else []

    return _join(call, [*margin(before), x, *margin(after)], dim, call.result)


def _join(call: Call, pieces: Sequence[Term], dim: int, result: TensorType) -> Term:
    if len(pieces) == 1:
        return pieces[0]
    are_halves = len(pieces) == 2 and pieces[0].shape == pieces[1].shape and dim == len(result.shape) - 1
    if are_halves and (call.builder.target.has_independent_lanes or evaluate(pieces[0].shape[-1]) >= MIN_HALF):
        return _halves(call, *pieces)
    offsets, position = [], 0
    for piece in pieces:
        offsets.append(position * result.strides[dim])
        position += piece.shape[dim]
    if sum(piece.type.numel for piece in pieces) != result.numel:
        raise Undecided("whether the pieces tile the result")
    return call.builder.emit(prims.ASSEMBLE, (tuple(piece.value for piece in pieces), tuple(offsets)), result)


def _halves(call: Call, first: Term, second: Term) -> Term:
    """As a choice along a new axis, which fuses with what reads it. Rotary embeddings join and pad in this way."""
    *leading, half = first.shape
    is_first = call.builder.iota(2, INT32).reshape((2, 1)) == 0
    return call.builder.where(
        is_first, *(x.to(call.result.dtype).reshape((*leading, 1, half)) for x in (first, second))
    )
