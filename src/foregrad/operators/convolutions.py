"""Takes from a convolution what kernels do better, and leaves the rest to a library kernel or to ATen."""

from dataclasses import replace
from typing import Any

from foregrad.ir import prims
from foregrad.ir.graph import Value
from foregrad.ir.types import CHANNELS_LAST, TensorType, dense_strides
from foregrad.operators.registry import Call, decomposes
from foregrad.operators.terms import Term

MIN_ROW = 17  # the gradient of the image multiplies mostly padding, which takes oneDNN very long beyond this


def _image_type(type: TensorType) -> TensorType:
    if len(type.shape) != 3:  # a bias
        return type
    shape = (*type.shape[:2], 1, type.shape[2])
    return type._replace(shape=shape, strides=dense_strides(shape, CHANNELS_LAST))


def _as_image(x: Term) -> Value:
    type = _image_type(x.type)
    return x.builder.emit(prims.COPY, (x.reshape(type.shape).value,), type).value


@decomposes("convolution")
def in_another_rank(call: Call, *args: Any) -> Any:
    """For its backward too. `start` is where the options begin."""
    start = 4 if call.node.op == "aten.convolution_backward.default" else 3
    rule = {3: _depthwise_1d, 4: _over_whole_rows}.get(len(args[0].shape))
    return rule(call, start, *args) if rule else NotImplemented


def _rows_as_channels(x: Term) -> Term:
    batch, channels, height, width = x.shape
    by_rows = x.view((batch, height, channels, width), tuple(x.type.strides[dim] for dim in (0, 2, 1, 3)))
    return by_rows.reshape((batch, height, channels * width)).swapped()


def _over_whole_rows(call: Call, start: int, *args: Any) -> Any:
    """Filters as wide as the image, as over embedded words, take each row as the channels of a signal."""
    *leading, image, weight = args[: start - 1]
    stride, padding, dilation, transposed, _, groups = args[start : start + 6]
    is_wide = isinstance(width := weight.shape[3], int) and width >= MIN_ROW and image.shape[3] == width
    if not is_wide or transposed or groups != 1 or padding[-1] != 0 or dilation[-1] != 1 or 0 in image.shape:
        return NotImplemented
    if call.builder.target.has_independent_lanes:
        return NotImplemented
    operands = [*(grad.reshape(grad.shape[:3]) for grad in leading), *map(_rows_as_channels, (image, weight))]
    types = [operand.type for operand in operands[1:]] if leading else [call.result]
    made = [
        output and Value(type._replace(shape=type.shape[:3], strides=dense_strides(type.shape[:3], (0, 2, 1))))
        for output, type in zip(call.node.outputs, types, strict=False)
    ]
    options = stride[:1], padding[:1], dilation[:1], False, (0,), *args[start + 5 :]
    given = *(operand.value for operand in operands), call.node.args[start - 1], *options
    call.builder.nodes.append(replace(call.node, args=given, kwargs={}, outputs=(*made, *[None] * len(leading))))
    results = [Term(call.builder, value) if value else None for value in made]
    if not leading:
        return results[0]
    gradients = [
        None if new is None else new.view(old.shape, (new.type.strides[0], width, new.type.strides[2], 1))
        for new, old in zip(results, (image, weight), strict=True)
    ]
    return *gradients, None


def _depthwise_1d(call: Call, start: int, *args: Any) -> Any:
    """It is that of an image with one row, if there is a library kernel for that."""
    (stride,), (padding,), (dilation,), transposed, (extra,) = args[start : start + 5]
    operands = [_as_image(arg) if isinstance(arg, Term) else arg for arg in args[:start]]
    options = (1, stride), (0, padding), (1, dilation), transposed, (0, extra), *args[start + 5 :]
    outputs = tuple(output and Value(_image_type(output.type)) for output in call.node.outputs)
    node = replace(call.node, args=(*operands, *options), kwargs={}, outputs=outputs)
    if not call.builder.target.has_depthwise_kernel(node):
        return NotImplemented
    call.builder.nodes.append(node)
    return tuple(output and Term(call.builder, output) for output in outputs)


@decomposes("convolution_backward")
def convolution_backward(call: Call, grad: Term, *rest: Any) -> Any:
    """The gradient of the bias is a sum, which can join the kernel that makes `grad`."""
    *options, mask = rest
    if not mask[2]:
        return in_another_rank(call, grad, *rest)
    mask, outputs = (*mask[:2], False), tuple(output and Value(output.type) for output in call.node.outputs[:2])
    node = replace(call.node, args=(*call.node.args[:-1], mask), outputs=(*outputs, None))
    others = in_another_rank(call._replace(node=node), grad, *options, mask)
    if others is NotImplemented:
        call.builder.nodes.append(node)
        others = [output and Term(call.builder, output) for output in outputs]
    return *others[:2], grad.widened().sum((0, *range(2, len(grad.shape))))
