"""One-dimensional convolutions in float32, as they lie in memory. See native/c/convolution_1d.h."""

from typing import Any

from foregrad.backends.cpu.library.aten_equivalent import convolution_with_rerun
from foregrad.backends.cpu.library.matmul import beats_aten
from foregrad.backends.cpu.library.registry import LibraryKernel
from foregrad.ir.graph import Node, Value
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import FLOAT32, dense_strides

OUTPUT, INPUT_GRADIENT, FILTER_GRADIENT = range(3)
MIN_OUTPUTS, MIN_WINDOWS = 16, 32  # fewer channels do not repay copying the windows, and fewer windows fill no tile
MAX_TAPS = 256  # MAX_K in the header

_SIZES = "batch inputs length outputs windows taps stride padding dilation"
CONVOLUTION_1D = LibraryKernel("convolution_1d", "x y w bias", "result", f"x_strides[3] y_strides[3] job {_SIZES}")


def convolution_1d(node: Node) -> list[Node] | None:
    """For a convolution or its backward."""
    is_forward = node.op == "aten.convolution.default"
    args: tuple[Any, ...] = (node.output, *node.args) if is_forward else node.args
    y, x, weight, bias, stride, padding, dilation, transposed, _, groups, *_ = args
    if transposed or groups != 1 or not _suits(x, y, weight):
        return None

    def call(job: int, laid_out: Value, **tensors: Any) -> Node:
        """`laid_out` is x, or its gradient."""
        sizes = *x.type.shape, *y.type.shape[1:], weight.type.shape[2], *stride, *padding, *dilation
        given = tensors | dict(zip(_SIZES.split(), sizes, strict=True))
        strides = {"x_strides": laid_out.type.strides, "y_strides": y.type.strides}
        return convolution_with_rerun(CONVOLUTION_1D(node, job=job, **strides, **given), node)

    if is_forward:
        fits = y.type.strides[2] == 1 and _are_contiguous(weight, bias)
        return [call(OUTPUT, x, x=x, w=weight, bias=bias, result=y)] if fits else None
    of_input, of_weight, _ = node.outputs
    if not _are_contiguous(weight, *node.outputs):
        return None
    calls = [call(FILTER_GRADIENT, x, x=x, y=y, result=of_weight)] if of_weight else []
    return [*calls, call(INPUT_GRADIENT, of_input, y=y, w=weight, result=of_input)] if of_input else calls


def _suits(x: Value, y: Value, weight: Value) -> bool:
    if {x.type.dtype, y.type.dtype, weight.type.dtype} != {FLOAT32} or not beats_aten(FLOAT32):
        return False
    (_, outputs, windows), taps = evaluate(y.type.shape), weight.type.shape[2]
    return outputs >= MIN_OUTPUTS and windows >= MIN_WINDOWS and isinstance(taps, int) and taps <= MAX_TAPS


def _are_contiguous(*values: Value | None) -> bool:
    return all(v.type.same_layout(v.type._replace(strides=dense_strides(v.type.shape))) for v in values if v)
