"""Max pooling over small windows, as gathers of whole channels-last pixels.

It saves 16-bit positions where ATen saves 64-bit ones and the image, and its backward joins the kernel that follows.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Value
from foregrad.ir.types import CHANNELS_LAST, INT32, INT64, DType, Shape, dense_strides
from foregrad.operators.registry import Call, decomposes
from foregrad.operators.terms import Term

MAX_WINDOW = 9  # elements
MIN_CPU_CHANNELS = 16  # each lane has one
INT16 = DType("int16", 2)


class _Window(NamedTuple):
    """Along one dimension."""

    size: int
    stride: int
    padding: int


def small_windows(
    call: Call, x: Term, size: Sequence[int], stride: Sequence[int], *rest: Sequence[int]
) -> list[_Window]:
    """There are none for a call that stays with ATen."""
    padding, dilation = rest
    windows = [_Window(size[end], (stride or size)[end], padding[end]) for end in (0, -1)]
    is_image = len(x.shape) == 4 and all(isinstance(size, int) and 1 < size < 2**15 for size in x.shape[2:])
    is_small = windows[0].size * windows[1].size <= MAX_WINDOW and set(dilation) == {1}
    if not (x.dtype.is_float and is_image and is_small):
        return []
    return (
        windows
        if call.builder.target.has_independent_lanes or (isinstance(x.shape[1], int) and x.shape[1] >= MIN_CPU_CHANNELS)
        else []
    )


def _channels_last(x: Term, dtype: DType) -> Term:
    type = x.type._replace(strides=dense_strides(x.shape, CHANNELS_LAST), dtype=dtype)
    return x.builder.emit(prims.COPY, (x.value,), type)


def _narrowed(positions: Term, image: Shape) -> Term:
    return _channels_last(positions, INT16 if image[2] * image[3] <= 2**15 else INT32)


def _coordinates(call: Call) -> list[Term]:
    """Of each element of the result. On a GPU they have its whole shape, so that all that follows is one kernel.
    On a CPU the lanes of a gather must share their index."""
    shape = call.result.shape if call.builder.target.has_independent_lanes else (1, 1, *call.result.shape[2:])
    return [call.builder.iota(shape[dim], INT32).view(shape, (0, 0, int(dim == 2), int(dim == 3))) for dim in (2, 3)]


def _pixels(image: Term, positions: Term) -> Term:
    batch, channels, height, width = image.shape
    flat = image.view((batch, channels, height * width, 1), (height * width * channels, 1, channels, 0))
    shape = batch, channels, *positions.shape[2:]
    type = image.type._replace(shape=shape, strides=dense_strides(shape, CHANNELS_LAST))
    return image.builder.emit(prims.GATHER, (flat.value, positions.value, 2), type).widened()


def _clamped(position: Term, size: int) -> Term:
    return position.apply("maximum", 0).apply("minimum", size - 1)


def _pooled_by_aten(call: Call, x: Term) -> tuple[Term, Term]:
    """On a CPU it takes a quarter of the time of our gathers."""
    outputs = tuple(Value(result.type) for result in call.node.results)
    call.builder.nodes.append(replace(call.node, outputs=outputs))
    largest, positions = (Term(call.builder, output) for output in outputs)
    return largest, _narrowed(positions, x.shape).to(INT64)


@decomposes("max_pool2d_with_indices")
def max_pool(call: Call, x: Term, *options: Any) -> Any:
    """An element at the edge stands in for the padding. As in ATen, the first largest wins, or else the last NaN."""
    if not (windows := small_windows(call, x, *options[:4])):
        return NotImplemented
    if not call.builder.target.has_independent_lanes:
        return _pooled_by_aten(call, x)
    rows, columns = (
        [_clamped(coordinate * window.stride + (tap - window.padding), size) for tap in range(window.size)]
        for coordinate, window, size in zip(_coordinates(call), windows, x.shape[2:], strict=True)
    )
    image, where = _channels_last(x, x.dtype), call.builder.where
    best, *others = (row + column for row, column in itertools.product([row * x.shape[3] for row in rows], columns))
    largest = _pixels(image, best)
    for position in others:
        element = _pixels(image, position)
        wins = (element > largest) | (element != element)
        largest, best = where(wins, element, largest), where(wins, position, best)
    return _channels_last(largest, x.dtype), _channels_last(_narrowed(best, x.shape), INT64)


@decomposes("max_pool2d_with_indices_backward")
def max_pool_backward(call: Call, grad: Term, x: Term, *options: Any) -> Any:
    """Each element asks the windows that may hold it whether it won."""
    if not (windows := small_windows(call, x, *options[:4])) or grad.shape[2:] == (1, 1):
        return NotImplemented
    coordinates, candidates = _coordinates(call), []
    for coordinate, window, count in zip(coordinates, windows, grad.shape[2:], strict=True):
        last = (coordinate + window.padding).apply("truncdiv", window.stride)
        starts = [last - back for back in reversed(range(-(-window.size // window.stride)))]
        candidates.append([(clamped := _clamped(start, count), clamped == start) for start in starts])
    grads, winners = _channels_last(grad, grad.dtype), _narrowed(options[-1], x.shape)
    position, shares = coordinates[0] * x.shape[3] + coordinates[1], []
    for (row, has_row), (column, has_column) in itertools.product(*candidates):
        pixel = row * grad.shape[3] + column
        has_won = (_pixels(winners, pixel) == position) & (has_row & has_column)
        shares.append(call.builder.where(has_won, _pixels(grads, pixel), 0))
    return _channels_last(sum(shares[1:], shares[0]), grad.dtype)
