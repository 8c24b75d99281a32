"""Chooses the library kernel for a convolution in float32.

For channels-last images and a stride of 1, 3x3 filters use native/c/winograd.h and 1x1 filters are matmuls. Depthwise
ones have their own kernel, and all others are direct. For depthwise ones in bfloat16, and where oneDNN would emulate
that, operands are widened and results rounded.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from foregrad import torch_compat
from foregrad.backends.cpu.library import matmul
from foregrad.backends.cpu.library.aten_equivalent import convolution_with_rerun
from foregrad.backends.cpu.library.depthwise import depthwise, suits_depthwise
from foregrad.backends.cpu.library.direct_convolution import direct_convolution
from foregrad.backends.cpu.library.registry import LibraryKernel, replaces
from foregrad.ir.graph import Node, Value
from foregrad.ir.schedule import LibraryCall
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import CHANNELS_LAST, FLOAT32, TensorType, dense_strides

MIN_WINOGRAD_CHANNELS = 12
MIN_PIXELS = 64  # of the output, in the whole batch
MAX_DILATED_WASTE = 1.4  # the pixels of all patches, over those of the output
MAX_PARTS = 64
LINE_FLOATS = 16

# x and y are a convolution's input and output, or their gradients, and w its filters. A geometry has an image's
# channels, height and width, the strides of samples, rows and columns, and the dilation. Filters have the strides of
# outputs, inputs and taps. Padding is counted in taps.
_IMAGES = "x_geometry[7] y_geometry[7] batch"
WINOGRAD = LibraryKernel("convolution", "x w bias", "y", f"{_IMAGES} w_strides[3] padding[2] flips")
FILTER_GRADIENT = LibraryKernel(
    "filter_gradient", "x y w", "w_gradient partial", f"{_IMAGES} gradient_strides[3] w_strides[3] padding[2] parts"
)
RECAST = LibraryKernel("recast", "source", "target", "count widens")


def suits_winograd(node: Node) -> bool:
    """For a convolution or its backward. The weight and its gradient may then be channels-last or contiguous."""
    start = node.op == "aten.convolution_backward.default"
    image, weight, _, stride, padding, dilation, transposed, _, groups = node.args[start : start + 9]
    if not _is_plain(image, weight, transposed, groups) or weight.type.shape[2:] != (3, 3):
        return False
    step = dilation[0]
    if {*stride} != {1} or type(step) is not int or {*dilation} != {step} or not {*padding} <= {0, step, 2 * step}:
        return False
    batch, channels, height, width = evaluate(image.type.shape)
    rows, columns = height + 2 * (padding[0] - step), width + 2 * (padding[-1] - step)
    covered = math.prod(2 * (side // (2 * step) * step + min(side % (2 * step), step)) for side in (rows, columns))
    if step > 1 and covered > MAX_DILATED_WASTE * rows * columns:
        return False
    is_wide = min(channels, evaluate(weight.type.shape[0])) >= MIN_WINOGRAD_CHANNELS
    return bool(is_wide and min(height, width, rows, columns) > 1 and batch * rows * columns >= MIN_PIXELS)


@replaces("convolution")
def convolution(
    node: Node, image: Value, weight: Value, bias: Value | None, stride: Any, padding: Any, *rest: Any
) -> list[Node] | None:
    _, transposed, _, groups = rest
    if _is_widened(node, image, transposed, groups):
        return _in_float32(convolution, node, image, weight, bias, stride, padding, *rest)
    is_plain = _is_plain(image, weight, transposed, groups) and not (bias and bias.type.strides != (1,))
    if is_plain and suits_winograd(node) and _lie_well(image, node.output, weight):
        given = _images(node, image, node.output) | {"w": weight, "w_strides": _filter_strides(weight)}
        return [convolution_with_rerun(WINOGRAD(node, **given, bias=bias, flips=0), node)]
    if is_plain and _is_matmul(image, node.output, weight, stride, padding):
        return [_as_matmul(node, image, weight, weight.type.strides[1::-1], bias, node.output)]
    return depthwise(node) or [*filter(None, [direct_convolution(node, node.output)])]


@replaces("convolution_backward")
def convolution_backward(node: Node, gradient: Value, image: Value, weight: Value, *rest: Any) -> list[Node] | None:
    _, stride, padding, _, transposed, _, groups, mask = rest
    of_image, of_weight, of_bias = node.outputs
    if of_bias or [*map(bool, node.outputs)] != [*mask]:  # operators/convolutions.py takes the bias
        return None
    # In float32 that can overrun memory: see passes/channels_last.py.
    may_trip_onednn = evaluate(weight.type.shape[2:]) == (1, 1) and weight.type.shape[1] % 16 != 0
    if _is_widened(node, image, transposed, groups) and (groups != 1 or not may_trip_onednn):
        return _in_float32(convolution_backward, node, gradient, image, weight, *rest)
    if calls := depthwise(node):
        return calls
    first = second = None
    if _is_plain(image, weight, transposed, groups):
        first = of_weight and _weight_gradient(node, gradient, image, weight, of_weight, stride, padding)
        second = of_image and _image_gradient(node, gradient, weight, of_image, stride, padding)
    first = first or (of_weight and direct_convolution(node, of_weight))
    second = second or (of_image and direct_convolution(node, of_image))
    if not first and not second:
        return None
    left = None if second else of_image, None if first else of_weight, None
    remainder = replace(node, args=(*node.args[:-1], tuple(map(bool, left))), outputs=left) if any(left) else None
    return [part for part in (first, second, remainder) if part]


def _is_widened(node: Node, image: Value, transposed: bool, groups: int) -> bool:
    if image.type.dtype.name != "bfloat16" or len(image.type.shape) != 4 or transposed:
        return False
    if groups != 1:  # it has too little arithmetic to gain from instructions for bfloat16
        return suits_depthwise(node)
    return matmul.beats_aten(image.type.dtype) and not torch_compat.multiplies_bfloat16()


def _in_float32(rule: Callable[..., list[Node] | None], node: Node, *args: Any) -> list[Node]:
    wide = {value: replace(value, type=value.type._replace(dtype=FLOAT32)) for value in (*node.inputs, *node.results)}
    args = tuple(wide[arg] if isinstance(arg, Value) else arg for arg in args)
    inner = Node(node.op, args, tuple(output and wide[output] for output in node.outputs), node.origin)
    return [
        *(
            RECAST(node, source=operand, target=wide[operand], count=operand.type.extent, widens=1)
            for operand in dict.fromkeys(node.inputs)
        ),
        *map(_rerun_in_bfloat16, rule(inner, *args) or [inner]),
        *(RECAST(node, source=wide[out], target=out, count=out.type.extent, widens=0) for out in node.results),
    ]


def _rerun_in_bfloat16(call: Node) -> Node:
    if not (isinstance(call, LibraryCall) and call.details):
        return call
    return replace(call, details=call.details._replace(rerun=call.details.rerun._replace(dtype="bfloat16")))


def _image_gradient(
    node: Node, gradient: Value, weight: Value, result: Value, stride: Any, padding: Any
) -> Node | None:
    if suits_winograd(node) and _lie_well(gradient, result, weight):
        output, input, tap = _filter_strides(weight)
        given = (images := _images(node, gradient, result)) | {"w": weight, "w_strides": (input, output, tap)}
        given["padding"] = tuple(2 - taps for taps in images["padding"])
        return convolution_with_rerun(WINOGRAD(node, **given, flips=1), node)
    if _is_matmul(gradient, result, weight, stride, padding):
        return _as_matmul(node, gradient, weight, weight.type.strides[:2], None, result)
    return None


def _weight_gradient(
    node: Node, gradient: Value, image: Value, weight: Value, result: Value, stride: Any, padding: Any
) -> Node | None:
    outputs, inputs, *size = result.type.shape
    terms, pixels = inputs * math.prod(size), gradient.type.shape[0] * math.prod(gradient.type.shape[2:])
    are_channels_last = all(map(_is_channels_last, (image, gradient, result)))
    if are_channels_last and _is_pointwise(result, stride, padding):
        strides = (0, 1, outputs), (0, inputs, 1), (0, 0, 1), (0, inputs, 1)
        return matmul.call(node, (gradient, image, None), strides, (1, outputs, inputs, pixels), result)
    if not (suits_winograd(node) and all(_lie_well(image, gradient, value) for value in (weight, result))):
        return None
    given = _images(node, image, gradient) | {"w": weight}
    given |= {"gradient_strides": _filter_strides(result), "w_strides": _filter_strides(weight)}
    # Threads sum parts of the batch, few enough that their sums take much less memory than the images.
    parts = min(max(evaluate(pixels) // (16 * max(evaluate((outputs, inputs)))), 1), MAX_PARTS)
    partial = Value(TensorType((parts * outputs * (terms + LINE_FLOATS),), (1,), FLOAT32))
    return convolution_with_rerun(FILTER_GRADIENT(node, **given, w_gradient=result, partial=partial, parts=parts), node)


def _is_plain(image: Value, weight: Value, transposed: bool, groups: int) -> bool:
    is_float = image.type.dtype == weight.type.dtype == FLOAT32
    return is_float and len(image.type.shape) == 4 and not transposed and groups == 1


def _is_channels_last(value: Value) -> bool:
    return value.type.same_layout(value.type._replace(strides=dense_strides(value.type.shape, CHANNELS_LAST)))


def _is_pointwise(weight: Value, stride: Any, padding: Any) -> bool:
    return weight.type.shape[2:] == (1, 1) and {*stride} == {1} and {*padding} == {0}


def _is_matmul(source: Value, target: Value, weight: Value, stride: Any, padding: Any) -> bool:
    return _is_pointwise(weight, stride, padding) and all(map(_is_channels_last, (source, target)))


def _as_matmul(node: Node, source: Value, weight: Value, strides: Any, bias: Value | None, target: Value) -> Node:
    (batch, k, height, width), columns = source.type.shape, target.type.shape[1]
    all_strides = (0, k, 1), (0, *strides), (0, 0, 1), (0, columns, 1)
    return matmul.call(node, (source, weight, bias), all_strides, (1, batch * height * width, columns, k), target)


def _lie_well(first: Value, second: Value, weight: Value) -> bool:
    _, input, row, tap = weight.type.strides
    return bool(first.type.strides[1] == second.type.strides[1] == 1 and row == 3 * tap and 1 in (input, tap))


def _filter_strides(weight: Value) -> tuple[Any, ...]:
    output, input, _, tap = weight.type.strides
    return output, input, tap


def _images(node: Node, x: Value, y: Value) -> dict[str, Any]:
    padding, (dilation, *_) = node.args[4 + (node.op == "aten.convolution_backward.default") :][:2]
    given = {"x": x, "y": y, "batch": x.type.shape[0], "padding": (padding[0] // dilation, padding[-1] // dilation)}
    for name, (shape, strides, *_) in ("x", x.type), ("y", y.type):
        given[f"{name}_geometry"] = *shape[1:], strides[0], *strides[2:], dilation
    return given
