"""Which convolutions are better off with channels-last images on the CPU."""

from foregrad.backends.cpu.library.convolutions import suits_winograd
from foregrad.backends.cpu.library.depthwise import suits_depthwise
from foregrad.backends.cpu.library.direct_convolution import suits_direct
from foregrad.ir.graph import Node, Value
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import dense_strides
from foregrad.passes.channels_last import is_grouped, is_single_or_half

SMALL_WEIGHT, MAX_WEIGHT_RATIO = 1 << 15, 8  # in elements, and against those of the images


def takes_channels_last(node: Node) -> bool:
    if is_grouped(node):
        weight = node.args[1 if node.op == "aten.convolution.default" else 2]
        return suits_depthwise(node) or (weight.type.shape[1] != 1 and suits_direct(node))
    return is_single_or_half(node) and not refuses_channels_last(node)


def refuses_channels_last(node: Node) -> bool:
    return trips_onednn(node) or _has_dominant_weight(node)


def _has_dominant_weight(node: Node) -> bool:
    """Then copying the weight and its gradient to another layout takes longer than the convolution gains."""
    is_forward = node.op == "aten.convolution.default"
    result, image, weight = (value.type for value in ((node.output, *node.args[:2]) if is_forward else node.args[:3]))
    is_copied = weight.shape[2:] != (1, 1) and not (is_grouped(node) or _reads_any_weight(node))
    return is_copied and evaluate(weight.numel) > max(
        SMALL_WEIGHT, MAX_WEIGHT_RATIO * evaluate(image.numel + result.numel)
    )


def _reads_any_weight(node: Node) -> bool:
    return suits_winograd(node) or suits_direct(node)


def trips_onednn(node: Node) -> bool:
    """For a strided 1x1 filter and part of a vector of channels, its channels-last weight gradient overruns memory."""
    if node.op != "aten.convolution_backward.default":
        return False
    weight, stride, is_transposed = node.args[2].type, node.args[4], node.args[7]
    is_whole = weight.shape[1] % 16 == 0 and not (is_transposed and weight.shape[0] % 16)
    return evaluate(weight.shape[2:]) == (1, 1) and {*stride} != {1} and not is_whole


def takes_as_they_are(node: Node) -> set[Value]:
    """Our kernels read a contiguous weight and write its gradient, so copies of those would be wasted."""
    if not _reads_any_weight(node):
        return set()
    is_forward = node.op == "aten.convolution.default"
    filters = [node.args[1]] if is_forward else [node.args[2], node.outputs[1]]
    contiguous = {value for value in filters if value and value.type.strides == dense_strides(value.type.shape)}
    return contiguous - {*node.args[: 1 if is_forward else 2]}
