"""Convolutions of channels-last float32 images with one filter for each channel. See native/c/depthwise.h."""

from typing import Any

from foregrad.backends.cpu.library.aten_equivalent import convolution_with_rerun
from foregrad.backends.cpu.library.instructions import WIDEST_VECTOR
from foregrad.backends.cpu.library.registry import LibraryKernel
from foregrad.ir.graph import Node, Value
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import FLOAT32, TensorType

OUTPUT, IMAGE_GRADIENT, FILTER_GRADIENT = range(3)
MAX_PARTS = 64

# The header's `image` and `axis` say what a geometry and a direction hold.
_INTEGERS = "x_geometry[5] y_geometry[5] down[5] across[5] job batch channels w_stride parts"
DEPTHWISE = LibraryKernel("depthwise", "x y w bias", "result scratch", _INTEGERS)


def suits_depthwise(node: Node) -> bool:
    """For a convolution or its backward, whatever the layouts. convolutions.py widens bfloat16 first."""
    start = node.op == "aten.convolution_backward.default"
    image, weight, _, stride, _, dilation, transposed, _, groups = node.args[start : start + 9]
    dtypes = {image.type.dtype.name, weight.type.dtype.name}
    if transposed or len(image.type.shape) != 4 or dtypes not in ({"float32"}, {"bfloat16"}):
        return False
    is_simple = {*stride} == {1} or ({*stride} <= {1, 2} and {*dilation} == {1})
    return is_simple and weight.type.shape[:2] == (groups, 1) and isinstance(groups, int) and groups >= WIDEST_VECTOR


def depthwise(node: Node) -> list[Node] | None:
    if not suits_depthwise(node):
        return None
    if node.op == "aten.convolution.default":
        image, weight, bias, *options = node.args
        if not _lie_well(image, node.output) or (bias and bias.type.strides != (1,)):
            return None
        return [_call(node, OUTPUT, image, node.output, weight, options, bias)]
    gradient, image, weight, _, *options = node.args
    of_image, of_weight, _ = node.outputs
    if not _lie_well(gradient, image, of_image):
        return None
    calls = []
    if of_weight:
        calls.append(_call(node, FILTER_GRADIENT, image, gradient, of_weight, options))
    if of_image:
        calls.append(_call(node, IMAGE_GRADIENT, of_image, gradient, weight, options))
    return calls


def _lie_well(*images: Value | None) -> bool:
    return all(image.type.strides[1] == 1 for image in images if image)


def _call(node: Node, job: int, x: Value, y: Value, filters: Value, options: Any, bias: Value | None = None) -> Node:
    """x and y are as in the header."""
    (channels, _, *size), (filter_stride, _, *spacing) = filters.type.shape, filters.type.strides
    taps, parts = size[0] * size[1], 1
    if job == FILTER_GRADIENT:  # Threads sum parts of the batch, whose sums take much less memory than the images.
        parts = min(max(evaluate(y.type.numel) // evaluate(16 * channels * taps), 1), MAX_PARTS)
    floats = parts * (taps + 1) * (channels + WIDEST_VECTOR) + WIDEST_VECTOR
    given: dict[str, Any] = {"x": x, "y": y, "w": filters, "bias": bias}
    given["result"] = given.pop({OUTPUT: "y", IMAGE_GRADIENT: "x", FILTER_GRADIENT: "w"}[job])
    for name, (shape, strides, *_) in (("x_geometry", x.type), ("y_geometry", y.type)):
        given[name] = *shape[2:], strides[0], *strides[2:]
    for name, axis in (("down", 0), ("across", -1)):
        given[name] = tuple(pair[axis] for pair in (size, *options[:3], spacing))
    given |= {"job": job, "batch": x.type.shape[0], "channels": channels, "w_stride": filter_stride, "parts": parts}
    return convolution_with_rerun(DEPTHWISE(node, scratch=Value(TensorType((floats,), (1,), FLOAT32)), **given), node)
