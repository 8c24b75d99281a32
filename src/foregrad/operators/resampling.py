"""Operators on the CPU that grow or shrink an image of any rank by whole factors.

Each views the larger one as blocks of pixels. They wait until channels_last.py has chosen the layouts, because
it cannot follow an image through such a view.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

from foregrad.ir import prims
from foregrad.ir.sizes import Undecided, evaluate
from foregrad.ir.types import Shape, TensorType
from foregrad.operators import windows
from foregrad.operators.registry import Call, decomposes_in_layout
from foregrad.operators.terms import Term

RANKS = {"1d": 3, "2d": 4, "3d": 5}  # of a batch, by a part of an operator's name


def _factors(call: Call, large: Shape, small: Shape) -> tuple[int, ...]:
    rank = next((rank for part, rank in RANKS.items() if part in call.node.op), 4)
    if (
        call.builder.target.has_independent_lanes
        or not call.result.dtype.is_float
        or {len(large), len(small)} != {rank}
    ):
        raise Undecided("it is not a batch of images on the CPU")
    factors = tuple(evaluate(large[dim]) // evaluate(small[dim]) for dim in range(2, rank))
    if large[2:] != tuple(map(operator.mul, small[2:], factors)):
        raise Undecided("whether the blocks tile the image")
    return factors


def _in_blocks(type: TensorType, small: Shape, factors: Shape) -> tuple[Shape, Shape]:
    """A shape and strides: sample, channel, row, row within the block, column, column within the block, and so on."""
    outer = [*map(operator.mul, type.strides[2:], factors)]
    return _paired(type.shape, small[2:], factors), _paired(type.strides, outer, type.strides[2:])


def _paired(leading: Shape, outer: Sequence[Any], inner: Sequence[Any]) -> Shape:
    return *leading[:2], *(item for pair in zip(outer, inner, strict=True) for item in pair)


def _as_result(call: Call, x: Term, shape: Shape, strides: Shape) -> Term:
    """Lays x out as that view of the result."""
    laid_out = call.builder.emit(prims.COPY, (x.value,), call.result._replace(shape=shape, strides=strides))
    return laid_out.view(call.result.shape, call.result.strides)


def _spread(call: Call, x: Term, factors: Shape) -> Term:
    pixels = x.reshape(_paired(x.shape, x.shape[2:], [1] * len(factors)))
    return _as_result(call, pixels, *_in_blocks(call.result, x.shape, factors))


def _block_sums(call: Call, x: Term, factors: Shape) -> Term:
    return x.view(*_in_blocks(x.type, call.result.shape, factors)).widened().sum(range(3, 3 + 2 * len(factors), 2))


def _is_exact(factors: Shape, scales: Sequence[float | None]) -> bool:
    """ATen finds a source pixel by multiplying with the inverse in float32, which is exact for a power of two."""
    return all(n.bit_count() == 1 and scale in (None, n) for n, scale in zip(factors, scales, strict=True))


@decomposes_in_layout(*(f"upsample_nearest{rank}" for rank in RANKS))
def upsample(call: Call, x: Term, size: Any, *scales: float | None) -> Any:
    factors = _factors(call, call.result.shape, x.shape)
    return _spread(call, x, factors) if _is_exact(factors, scales) else NotImplemented


@decomposes_in_layout(*(f"upsample_nearest{rank}_backward" for rank in RANKS))
def upsample_backward(call: Call, grad: Term, size: Any, input_size: Any, *scales: float | None) -> Any:
    factors = _factors(call, grad.shape, call.result.shape)
    return _block_sums(call, grad, factors) if _is_exact(factors, scales) else NotImplemented


@decomposes_in_layout("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average(call: Call, x: Term, size: Any) -> Any:
    factors = _factors(call, x.shape, call.result.shape)
    return _block_sums(call, x, factors) / math.prod(factors)


@decomposes_in_layout("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_average_backward(call: Call, grad: Term, x: Term) -> Any:
    factors = _factors(call, x.shape, grad.shape)
    return _spread(call, grad / math.prod(factors), factors)


def _are_blocks(call: Call, large: Shape, small: Shape, size: Any, stride: Any, padding: Any, *rest: Any) -> bool:
    size, stride = windows.sides(call, size), windows.sides(call, stride or size)
    is_tiled = size == stride and large[2:] == tuple(map(operator.mul, small[-len(size) :], size))
    return is_tiled and not any(padding) and rest[-1] is None


@decomposes_in_layout("avg_pool2d", "avg_pool3d")
def average(call: Call, x: Term, *options: Any) -> Any:
    is_tiled = _are_blocks(call, x.shape, call.result.shape, *options)
    return adaptive_average(call, x, None) if is_tiled else windows.average(call, x, *options)


@decomposes_in_layout("avg_pool2d_backward", "avg_pool3d_backward")
def average_backward(call: Call, grad: Term, x: Term, *options: Any) -> Any:
    is_tiled = _are_blocks(call, x.shape, grad.shape, *options)
    return adaptive_average_backward(call, grad, x) if is_tiled else windows.average_backward(call, grad, x, *options)


def _channels_as_blocks(type: TensorType, factor: int) -> Shape:
    """Strides for the shape of `_in_blocks`, where each run of channels is the pixels of a block."""
    sample, channel, row, column = type.strides
    return sample, channel * factor * factor, row, channel * factor, column, channel


@decomposes_in_layout("pixel_shuffle")
def pixel_shuffle(call: Call, x: Term, factor: int) -> Any:
    shape, strides = _in_blocks(call.result, x.shape, _factors(call, call.result.shape, x.shape))
    return _as_result(call, x.view(shape, _channels_as_blocks(x.type, factor)), shape, strides)


@decomposes_in_layout("pixel_unshuffle")
def pixel_unshuffle(call: Call, x: Term, factor: int) -> Any:
    shape, strides = _in_blocks(x.type, call.result.shape, _factors(call, x.shape, call.result.shape))
    return _as_result(call, x.view(shape, strides), shape, _channels_as_blocks(call.result, factor))
