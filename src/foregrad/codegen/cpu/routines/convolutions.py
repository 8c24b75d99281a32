"""3x3 convolutions in float32, with a stride of 1. See native/c/winograd.h."""

from collections.abc import Sequence
from typing import Any

from foregrad.codegen.cpu.routines.registry import replaces, routine
from foregrad.ir.graph import Node, Value
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import FLOAT32, TensorType

MIN_CHANNELS = 16
MIN_PATCHES = 16  # of 2x2 outputs, in the whole batch
MAX_PARTS = 64
TAPS, LINE_FLOATS = 9, 16


def suits_winograd(node: Node) -> bool:
    """Whether a convolution or its backward is one for these routines, once its images are channels-last.

    They take the weight and give its gradient either channels-last or contiguous.
    """
    start = node.op == "aten.convolution_backward.default"
    image, weight, _, stride, padding, dilation, transposed, _, groups = node.args[start : start + 9]
    if image.type.dtype != FLOAT32 or weight.type.shape[2:] != (3, 3) or transposed or groups != 1:
        return False
    if {*stride, *dilation} != {1} or not {*padding} <= {0, 1, 2}:
        return False
    batch, _, height, width = evaluate(image.type.shape)
    rows, columns = height + 2 * padding[0] - 2, width + 2 * padding[-1] - 2
    if min(*evaluate(weight.type.shape[:2])) < MIN_CHANNELS or min(height, width, rows, columns) < 2:
        return False
    return bool(batch * rows * columns >= 4 * MIN_PATCHES)


@replaces("convolution")
def convolution(
    node: Node, image: Value, weight: Value, bias: Value | None, stride: Any, padding: Sequence[int], *_: Any
) -> list[Node] | None:
    if not suits_winograd(node) or not _lie_well([image, node.output], [weight], bias):
        return None
    numbers = _numbers(image, node.output, _filter_strides(weight), padding)
    return [routine("convolution", node, (image, weight, bias), (*numbers, 0))]


@replaces("convolution_backward")
def convolution_backward(
    node: Node, gradient: Value, image: Value, weight: Value, bias_sizes: Any, stride: Any, padding: Any, *rest: Any
) -> list[Node] | None:
    of_image, of_weight, of_bias = (own if wanted else None for own, wanted in zip(node.outputs, rest[-1], strict=True))
    if (
        not suits_winograd(node)
        or (of_bias and not of_weight)
        or node.results != [*filter(None, (of_image, of_weight, of_bias))]
    ):
        return None
    if not _lie_well([gradient, image, of_image], [weight, of_weight], of_bias):
        return None
    nodes = []
    if of_weight:
        outputs, inputs = weight.type.shape[:2]
        # Few enough that their sums take much less memory than the images.
        pixels = evaluate(gradient.type.numel) // evaluate(outputs)
        parts = min(max(pixels // (16 * max(evaluate((outputs, inputs)))), 1), MAX_PARTS)
        partial = Value(TensorType((parts * outputs * (TAPS * inputs + LINE_FLOATS),), (1,), FLOAT32))
        numbers = _numbers(image, gradient, _filter_strides(of_weight), padding)
        results = of_weight, of_bias, partial
        nodes.append(routine("filter_gradient", node, (image, gradient), (*numbers, parts), results))
    if of_image:
        output, input, tap = _filter_strides(weight)
        numbers = _numbers(gradient, of_image, (input, output, tap), [2 - own for own in padding])
        nodes.append(routine("convolution", node, (gradient, weight, None), (*numbers, 1), [of_image]))
    return nodes


def _lie_well(images: Sequence[Value | None], weights: Sequence[Value | None], bias: Value | None) -> bool:
    filters = [own.type.strides for own in weights if own]
    return (
        all(own.type.strides[1] == 1 for own in images if own)
        and all(row == 3 * tap and 1 in (input, tap) for _, input, row, tap in filters)
        and (not bias or bias.type.strides == (1,))
    )


def _filter_strides(weight: Value) -> tuple[Any, ...]:
    output, input, _, tap = weight.type.strides
    return output, input, tap


def _numbers(source: Value, target: Value, filters: Sequence[Any], padding: Sequence[int]) -> list[Any]:
    images = [(*type.shape[1:], type.strides[0], *type.strides[2:]) for type in (source.type, target.type)]
    return [*images[0], *images[1], *filters, source.type.shape[0], padding[0], padding[-1]]
