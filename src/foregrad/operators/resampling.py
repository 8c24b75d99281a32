"""Operators on the CPU that grow or shrink an image by whole factors. Each views the larger one as blocks of pixels.

They wait until channels_last.py has chosen the layouts, because it cannot follow an image through such a view.
"""

import math
from collections.abc import Sequence
from typing import Any

from foregrad.ir import prims
from foregrad.ir.sizes import Undecided, evaluate
from foregrad.ir.types import Shape, TensorType
from foregrad.operators import windows
from foregrad.operators.registry import Call, decomposes_in_layout
from foregrad.operators.terms import Term

WITHIN_BLOCK = 3, 5  # of the dimensions of an image in blocks


def _factors(call: Call, large: Shape, small: Shape) -> tuple[int, ...]:
    if (
        call.builder.target.has_independent_lanes
        or not call.result.dtype.is_float
        or len(large) != 4
        or len(small) != 4
    ):
        raise Undecided("it is not a batch of images on the CPU")
    factors = tuple(evaluate(large[dim]) // evaluate(small[dim]) for dim in (2, 3))
    if large[2:] != (small[2] * factors[0], small[3] * factors[1]):
        raise Undecided("whether the blocks tile the image")
    return factors


def _in_blocks(type: TensorType, small: Shape, factors: Shape) -> tuple[Shape, Shape]:
    """A shape and strides: sample, channel, row, row within the block, column, column within the block."""
    (down, across), (*leading, row, column) = factors, type.strides
    return (*type.shape[:2], small[2], down, small[3], across), (*leading, row * down, row, column * across, column)


def _as_result(call: Call, x: Term, shape: Shape, strides: Shape) -> Term:
    """Lays x out as that view of the result."""
    laid_out = call.builder.emit(prims.COPY, (x.value,), call.result._replace(shape=shape, strides=strides))
    return laid_out.view(call.result.shape, call.result.strides)


def _spread(call: Call, x: Term, factors: Shape) -> Term:
    pixels = x.reshape((*x.shape[:3], 1, x.shape[3], 1))
    return _as_result(call, pixels, *_in_blocks(call.result, x.shape, factors))


def _block_sums(call: Call, x: Term, factors: Shape) -> Term:
    return x.view(*_in_blocks(x.type, call.result.shape, factors)).widened().sum(WITHIN_BLOCK)


def _is_exact(factors: Shape, scales: Sequence[float | None]) -> bool:
    """ATen finds a source pixel by multiplying with the inverse in float32, which is exact for a power of two."""
    return all(n.bit_count() == 1 and scale in (None, n) for n, scale in zip(factors, scales, strict=True))


@decomposes_in_layout("upsample_nearest2d")
def upsample(call: Call, x: Term, size: Any, *scales: float | None) -> Any:
    factors = _factors(call, call.result.shape, x.shape)
    return _spread(call, x, factors) if _is_exact(factors, scales) else NotImplemented


@decomposes_in_layout("upsample_nearest2d_backward")
def upsample_backward(call: Call, grad: Term, size: Any, input_size: Any, *scales: float | None) -> Any:
    factors = _factors(call, grad.shape, call.result.shape)
    return _block_sums(call, grad, factors) if _is_exact(factors, scales) else NotImplemented


@decomposes_in_layout("_adaptive_avg_pool2d")
def adaptive_average(call: Call, x: Term, size: Any) -> Any:
    factors = _factors(call, x.shape, call.result.shape)
    return _block_sums(call, x, factors) / math.prod(factors)


@decomposes_in_layout("_adaptive_avg_pool2d_backward")
def adaptive_average_backward(call: Call, grad: Term, x: Term) -> Any:
    factors = _factors(call, x.shape, grad.shape)
    return _spread(call, grad / math.prod(factors), factors)


def _are_blocks(large: Shape, small: Shape, size: Any, stride: Any, padding: Any, *rest: Any) -> bool:
    is_tiled = (size[0], size[-1]) == ((stride or size)[0], (stride or size)[-1])
    is_tiled = is_tiled and large[2:] == (small[-2] * size[0], small[-1] * size[-1])
    return is_tiled and not any(padding) and rest[-1] is None


@decomposes_in_layout("avg_pool2d")
def average(call: Call, x: Term, *options: Any) -> Any:
    is_tiled = _are_blocks(x.shape, call.result.shape, *options)
    return adaptive_average(call, x, None) if is_tiled else windows.average(call, x, *options)


@decomposes_in_layout("avg_pool2d_backward")
def average_backward(call: Call, grad: Term, x: Term, *options: Any) -> Any:
    is_tiled = _are_blocks(x.shape, grad.shape, *options)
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
