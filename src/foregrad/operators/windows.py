"""Pooling without padding on the CPU, with a view of the input for each place in the window.

These are the calls that pools.py and resampling.py leave. They wait until the layouts of images are chosen.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from foregrad.ir.sizes import Undecided, evaluate
from foregrad.ir.types import INT32, INT64, Shape, dense_strides
from foregrad.operators.layout import pad
from foregrad.operators.pools import small_windows
from foregrad.operators.registry import Call, decomposes_in_layout
from foregrad.operators.terms import Term

MAX_TAPS = 27


def sides(call: Call, numbers: Sequence[int]) -> tuple[int, ...]:
    """One for each pooled dimension."""
    rank = 3 if "pool3d" in call.node.op else 2
    return tuple(numbers) * (rank // len(numbers))


def _require_plain(call: Call, size: Shape, padding: Sequence[int], ceil_mode: bool) -> None:
    is_small = all(type(side) is int for side in size) and math.prod(size) <= MAX_TAPS
    if call.builder.target.has_independent_lanes or not call.result.dtype.is_float or not is_small:
        raise Undecided("it is not a small window of floats on the CPU")
    if any(padding) or ceil_mode:
        raise Undecided("its windows reach past the edge")


def _taps(x: Term, shape: Shape, size: Shape, stride: Shape) -> dict[Shape, Term]:
    """By their place in the window. `shape` is the result's."""
    kept, pooled = x.type.strides[: -len(size)], x.type.strides[-len(size) :]
    strides = *kept, *(step * each for step, each in zip(stride, pooled, strict=True))
    return {
        place: x.view(shape, strides, _dot(place, pooled)).widened() for place in itertools.product(*map(range, size))
    }


def _dot(first: Sequence[Any], second: Sequence[Any]) -> Any:
    terms = [a * b for a, b in zip(first, second, strict=True)]
    return sum(terms[1:], terms[0])


def _total(taps: dict[Shape, Term]) -> Any:
    return sum(taps.values())  # from +0, as in ATen


@decomposes_in_layout("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(call: Call, x: Term, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Any:
    """As in ATen, the first largest wins, or else the last NaN."""
    size, stride, shape = sides(call, size), sides(call, stride or size), call.result.shape
    _require_plain(call, size, padding, ceil_mode)
    if {*dilation} != {1} or (len(size) == 2 and small_windows(call, x, size, stride, padding, dilation)):
        return NotImplemented
    if len(size) == 3 and x.type.strides[-1] != 1:  # channels-last, ATen numbers a window of -inf in its own way
        return NotImplemented
    dtype = INT32 if isinstance(count := math.prod(x.shape[-len(size) :]), int) and count < 2**31 else INT64
    steps, where = dense_strides(x.shape[-len(size) :]), call.builder.where
    (_, largest), *others = _taps(x, shape, size, stride).items()
    best = call.builder.full((), 0, dtype)
    for place, element in others:
        wins = (element > largest) | (element != element)
        largest, best = where(wins, element, largest), where(wins, _dot(place, steps), best)
    corners = [largest.index(dim).to(dtype) * stride[dim] for dim in range(-len(size), 0)]
    return largest, best + _dot(corners, steps)


def average(call: Call, x: Term, size: Any, stride: Any, padding: Any, ceil_mode: bool, _: bool, divisor: Any) -> Any:
    size, stride = sides(call, size), sides(call, stride or size)
    _require_plain(call, size, padding, ceil_mode)
    return _total(_taps(x, call.result.shape, size, stride)) / (divisor or math.prod(size))


def average_backward(call: Call, grad: Term, x: Term, size: Any, stride: Any, padding: Any, *rest: Any) -> Any:
    """With a stride of 1, it pools the padded gradient."""
    size, stride, (ceil_mode, _, divisor) = sides(call, size), sides(call, stride or size), rest
    _require_plain(call, size, padding, ceil_mode)
    if {*stride} != {1}:
        return NotImplemented
    shares = grad / (divisor or math.prod(size))
    for dim, side in enumerate(size, len(x.shape) - len(size)):
        shape = (*shares.shape[:dim], shares.shape[dim] + 2 * (side - 1), *shares.shape[dim + 1 :])
        type = shares.type._replace(shape=shape, strides=dense_strides(shape, evaluate(call.result).dim_order))
        shares = pad(call._replace(result=type), shares, dim, side - 1, side - 1, 0)
    return _total(_taps(shares, x.shape, size, stride))
