"""Convolutions of channels-last float32 images with one filter for each channel. See native/c/depthwise.h."""

from typing import Any

from foregrad.codegen.cpu.routines.registry import routine
from foregrad.codegen.cpu.routines.rerun import convolution_with_rerun
from foregrad.ir.graph import Node, Value
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import FLOAT32, TensorType

OUTPUT, IMAGE_GRADIENT, FILTER_GRADIENT = range(3)
WIDEST_VECTOR = 16
MAX_PARTS = 64


def suits_depthwise(node: Node) -> bool:
    """For a convolution or its backward, whatever the layouts."""
    start = node.op == "aten.convolution_backward.default"
    image, weight, _, stride, _, dilation, transposed, _, groups = node.args[start : start + 9]
    if transposed or len(image.type.shape) != 4 or not image.type.dtype == weight.type.dtype == FLOAT32:
        return False
    is_simple = {*stride} <= {1, 2} and {*dilation} == {1}
    return is_simple and weight.type.shape[:2] == (groups, 1) and isinstance(groups, int) and groups >= WIDEST_VECTOR


def depthwise(node: Node) -> list[Node] | None:
    if not suits_depthwise(node):
        return None
    if node.op == "aten.convolution.default":
        image, weight, bias, *options = node.args
        if not _lie_well(image, node.output) or (bias and bias.type.strides != (1,)):
            return None
        return [_call(node, OUTPUT, (image, weight, bias, node.output), image, node.output, weight, options)]
    gradient, image, weight, _, *options = node.args
    of_image, of_weight, _ = node.outputs
    if not _lie_well(gradient, image, of_image):
        return None
    calls = []
    if of_weight:
        values = image, gradient, None, of_weight
        calls.append(_call(node, FILTER_GRADIENT, values, image, gradient, of_weight, options))
    if of_image:
        calls.append(
            _call(node, IMAGE_GRADIENT, (gradient, weight, None, of_image), of_image, gradient, weight, options)
        )
    return calls


def _lie_well(*images: Value | None) -> bool:
    return all(own.type.strides[1] == 1 for own in images if own)


def _call(node: Node, job: int, values: Any, x: Value, y: Value, filters: Value, options: Any) -> Node:
    """`values` are the job's operands and then its result. x and y are as in the header."""
    (channels, _, *size), (filter_stride, _, *spacing) = filters.type.shape, filters.type.strides
    taps, parts = size[0] * size[1], 1
    if job == FILTER_GRADIENT:  # Threads sum parts of the batch, whose sums take much less memory than the images.
        parts = min(max(evaluate(y.type.numel) // evaluate(16 * channels * taps), 1), MAX_PARTS)
    floats = parts * (taps + 1) * (channels + WIDEST_VECTOR) + WIDEST_VECTOR
    images = [own for x in (x, y) for own in (*x.type.shape[2:], x.type.strides[0], *x.type.strides[2:])]
    axes = [own[axis] for axis in (0, -1) for own in (size, *options[:2], spacing)]
    numbers = *images, *axes, job, x.type.shape[0], channels, filter_stride, parts
    scratch = Value(TensorType((floats,), (1,), FLOAT32))
    return convolution_with_rerun(routine("depthwise", node, values[:-1], numbers, (values[-1], scratch)), node)
