"""Takes from a convolution what kernels do better, and leaves the rest to a library kernel or to ATen."""

from dataclasses import replace
from typing import Any

from foregrad.ir import prims
from foregrad.ir.graph import Value
from foregrad.ir.types import CHANNELS_LAST, TensorType, dense_strides
from foregrad.operators.registry import Call, decomposes
from foregrad.operators.terms import Term


def _image_type(type: TensorType) -> TensorType:
    if len(type.shape) != 3:  # a bias
        return type
    shape = (*type.shape[:2], 1, type.shape[2])
    return type._replace(shape=shape, strides=dense_strides(shape, CHANNELS_LAST))


def _as_image(x: Term) -> Value:
    type = _image_type(x.type)
    return x.builder.emit(prims.COPY, (x.reshape(type.shape).value,), type).value


@decomposes("convolution")
def depthwise_1d(call: Call, *args: Any) -> Any:
    """It is that of an image with one row, if there is a library kernel for that. So is its backward."""
    start = 4 if call.node.op == "aten.convolution_backward.default" else 3
    if len(args[0].shape) != 3:
        return NotImplemented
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
        return depthwise_1d(call, grad, *rest)
    mask, outputs = (*mask[:2], False), tuple(output and Value(output.type) for output in call.node.outputs[:2])
    node = replace(call.node, args=(*call.node.args[:-1], mask), outputs=(*outputs, None))
    others = depthwise_1d(call._replace(node=node), grad, *options, mask)
    if others is NotImplemented:
        call.builder.nodes.append(node)
        others = [output and Term(call.builder, output) for output in outputs]
    return *others[:2], grad.widened().sum((0, *range(2, len(grad.shape))))
