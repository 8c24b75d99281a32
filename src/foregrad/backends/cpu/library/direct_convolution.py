"""Any convolution in float32, in any layout. See native/c/direct_convolution.h.

A *point* is a few neighbouring outputs whose windows lie alike around it, wherever it is. Each output of a transposed
convolution's point takes other taps, and is a *phase*. Where the output channels are too few to fill a vector, a
*bundle* of outputs in one row share it, and the filters get zeros for the inputs that only the others read.
A *term* is one channel of one input that a point reads.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from foregrad.backends.cpu.library.aten_equivalent import convolution_with_rerun
from foregrad.backends.cpu.library.matmul import beats_aten
from foregrad.backends.cpu.library.registry import LibraryKernel
from foregrad.ir.graph import Node, Value
from foregrad.ir.sizes import Size, evaluate
from foregrad.ir.types import FLOAT32, TensorType
from foregrad.native.compiler import host_target

FORWARD, TRANSPOSED, FILTER_GRADIENT = range(3)
LINE_FLOATS, MAX_WIDTH = 16, 64
MAX_TERMS, MAX_LINKS, MAX_PHASES = 8192, 4096, 64  # as in windows.h
MAX_TAPS = 1024  # so that one input channel fits STAGED_FLOATS
MAX_WINDOW_FLOATS = 1 << 14  # a quarter of a box of inputs
USUAL_TERMS = 768  # of a phase, so that its filters stay in the second-level cache
MAX_BLOCK, MIN_BLOCK = 256, 8
MAX_PARTS, PART_PIXELS = 64, 512
MIN_SHARE_INSIDE = 0.6  # oneDNN skips the padding, and we multiply it
NARROW_GROUP = 16  # channels. In a 2-D image of at least as many, oneDNN takes such groups without copying them

_IMAGES = "x_sizes[4] x_strides[5] y_sizes[4] y_strides[5]"
_INTEGERS = f"{_IMAGES} w_strides[4] axes[32] taps job groups inputs outputs bundle block width parts"
DIRECT = LibraryKernel("direct_convolution", "x y w bias", "result packed", _INTEGERS)


class _Axis(NamedTuple):
    size: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    is_transposed: bool = False
    bundle: int = 1

    @property
    def period(self) -> int:
        return self.bundle if self.bundle > 1 or not self.is_transposed else self.stride

    @property
    def step(self) -> int:
        return self.period // self.stride if self.is_transposed else self.period * self.stride

    @property
    def inputs(self) -> list[int]:
        """That a point reads. Each phase counts its own."""
        distances = range(-self.padding, self.size * self.dilation - self.padding, self.dilation)
        pairs = [(output, distance) for output in range(self.period) for distance in distances]
        if self.is_transposed:
            found = [(q - distance) // self.stride for q, distance in pairs if (q - distance) % self.stride == 0]
        else:
            found = [q * self.stride + distance for q, distance in pairs]
        return [*{*found}] if self.bundle > 1 else found

    @property
    def reach(self) -> int:
        return max(inputs := self.inputs) - min(inputs) + 1

    def share_inside(self, inputs: int, outputs: int) -> float:
        """Of all taps of all outputs, those that miss the padding."""
        narrow, wide = (inputs, outputs) if self.is_transposed else (outputs, inputs)
        starts = range(-self.padding, self.size * self.dilation - self.padding, self.dilation)
        spans = ((max(-(start // self.stride), 0), min(-((start - wide) // self.stride), narrow)) for start in starts)
        inside = sum(max(high - low, 0) for low, high in spans)
        return inside * (self.stride if self.is_transposed else 1) / (self.size * outputs)


class _Plan(NamedTuple):
    axes: Sequence[_Axis]
    block: int  # input channels
    width: int  # output channels, or those of a bundle


def _plan(axes: list[_Axis], inputs: int, outputs: Size) -> _Plan | None:
    if isinstance(outputs, int):
        axes[-1] = _bundled(axes[-1], outputs)
    taps, window = math.prod(len(axis.inputs) for axis in axes), math.prod(axis.reach for axis in axes)
    phases = math.prod(axis.period for axis in axes) // axes[-1].bundle
    most = min(max(USUAL_TERMS * phases // taps, MIN_BLOCK), MAX_BLOCK, MAX_TERMS // taps, MAX_WINDOW_FLOATS // window)
    size = math.prod(axis.size for axis in axes)
    if most < min(inputs, MIN_BLOCK) or phases > MAX_PHASES or size > MAX_TAPS or size * axes[-1].bundle > MAX_LINKS:
        return None
    columns = evaluate(outputs) * axes[-1].bundle
    return _Plan(axes, _share(inputs, most), _whole_lines(_share(columns, MAX_WIDTH)))


def _bundled(axis: _Axis, outputs: int) -> _Axis:
    lanes, unit = host_target().vector_bytes // 4, axis.stride if axis.is_transposed else 1

    def cost(each: _Axis) -> float:
        """A narrow tile waits for its loads."""
        return (math.ceil(each.bundle * outputs / lanes) + 0.25) * len(each.inputs) / each.period

    bundles = range(unit, 2 * LINE_FLOATS // outputs + 1, unit) if axis.dilation == 1 else ()
    return min((axis, *(axis._replace(bundle=bundle) for bundle in bundles)), key=cost)


def _share(total: int, most: int) -> int:
    """The size of each of the fewest equal parts, in whole lines if that needs no more of them."""
    size = math.ceil(total / math.ceil(total / most))
    return _whole_lines(size) if size < total and _whole_lines(size) <= most else size


def _whole_lines(floats: int) -> int:
    return math.ceil(floats / LINE_FLOATS) * LINE_FLOATS


class _Job(NamedTuple):
    kind: int
    x: Value
    y: Value
    w: Value
    bias: Value | None
    groups: Size
    plan: _Plan


def _job(node: Node, result: Value) -> _Job | None:
    is_forward = node.op == "aten.convolution.default"
    args: tuple[Any, ...] = (result, *node.args) if is_forward else node.args
    after, before, weight, bias, stride, padding, dilation, is_transposed, _, groups, *_ = args
    bias = bias if is_forward else None
    values = [value for value in (after, before, weight, bias) if value]
    if any(value.type.dtype != FLOAT32 or value.type.numel == 0 for value in values) or not beats_aten(FLOAT32):
        return None
    if is_forward:
        kind, x, y = TRANSPOSED if is_transposed else FORWARD, before, result
    elif result is node.outputs[0]:
        kind, x, y = FORWARD if is_transposed else TRANSPOSED, after, result
    else:
        kind, (x, y), weight = FILTER_GRADIENT, (after, before) if is_transposed else (before, after), result
    rank = len(weight.type.shape) - 2
    options = [weight.type.shape[2:], *(each * (rank // len(each)) for each in (stride, padding, dilation))]
    is_static = all(isinstance(number, int) for numbers in options for number in numbers)
    if not is_static or (bias and not bias.type.is_dense) or _tap_stride(weight.type) is None:
        return None
    axes = [_Axis()] * (4 - rank) + [*map(_Axis, *options, [kind == TRANSPOSED] * rank)]
    inputs, outputs = evaluate(x.type.shape[1] // groups), y.type.shape[1] // groups
    if groups != 1 and rank == 2 and inputs <= NARROW_GROUP <= evaluate(x.type.shape[1]):
        return None
    sides = zip(axes[-rank:], evaluate(x.type.shape[2:]), evaluate(y.type.shape[2:]), strict=True)
    if kind != FILTER_GRADIENT and math.prod(axis.share_inside(*sizes) for axis, *sizes in sides) < MIN_SHARE_INSIDE:
        return None
    plan = _plan(axes, inputs, outputs)
    return plan and _Job(kind, x, y, weight, bias, groups, plan)


def suits_direct(node: Node) -> bool:
    """For a convolution or its backward, whatever the layouts of its images."""
    return any(_job(node, result) for result in node.outputs[:2] if result)


def direct_convolution(node: Node, result: Value) -> Node | None:
    """The call that computes one result of a convolution or of its backward."""
    if not (job := _job(node, result)):
        return None
    kind, x, y, weight, bias, groups, plan = job
    given = _filters(plan, weight.type, kind, groups) | _image("x", x) | _image("y", y) | {"w": weight, "bias": bias}
    given["result"] = given.pop("w" if kind == FILTER_GRADIENT else "y")
    inputs, outputs = x.type.shape[1] // groups, y.type.shape[1] // groups
    units = groups * ((inputs + plan.block - 1) // plan.block) * ((outputs + plan.width - 1) // plan.width)
    floats = units * math.prod(len(axis.inputs) for axis in plan.axes) * plan.block * plan.width
    parts = _parts(x.type, y.type, evaluate(floats)) if kind == FILTER_GRADIENT else 1
    packed = Value(TensorType((parts * floats + LINE_FLOATS,), (1,), FLOAT32))
    call = DIRECT(node, **given, packed=packed, job=kind, groups=groups, inputs=inputs, outputs=outputs, parts=parts)
    return convolution_with_rerun(call, node)


def _tap_stride(weight: TensorType) -> Size | None:
    """If the taps of a filter are evenly spaced."""
    sides = [(size, stride) for size, stride in zip(weight.shape[2:], weight.strides[2:], strict=True) if size != 1]
    are_even = all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(sides))
    return (sides[-1][1] if sides else 1) if are_even else None


def _parts(x: TensorType, y: TensorType, floats: int) -> int:
    """Threads sum parts of the batch, few enough that their sums take much less memory than the images."""
    room = max(evaluate(x.numel + y.numel) // 4, 1 << 18)
    most = min(evaluate(y.numel) // evaluate(y.shape[1]) // PART_PIXELS, room // floats, MAX_PARTS)
    return 1 << max(most.bit_length() - 1, 0)


def _image(name: str, image: Value) -> dict[str, Any]:
    (batch, _, *sizes), (sample, channel, *strides) = image.type.shape, image.type.strides
    missing = 3 - len(sizes)
    return {
        name: image,
        f"{name}_sizes": (batch, *[1] * missing, *sizes),
        f"{name}_strides": (sample, *[0] * missing, *strides, channel),
    }


def _filters(plan: _Plan, weight: TensorType, job: int, groups: Size) -> dict[str, Any]:
    first, second, *_ = weight.strides
    channels = (first, second) if job == TRANSPOSED else (second, first)
    axes = [(*axis[:4], axis.period, axis.step, min(axis.inputs), axis.reach) for axis in plan.axes]
    return {
        "w_strides": (weight.shape[0] // groups * first, *channels, _tap_stride(weight)),
        "taps": math.prod(weight.shape[2:]),
        "axes": tuple(number for axis in axes for number in axis),
        "bundle": plan.axes[-1].bundle,
        "block": plan.block,
        "width": plan.width,
    }
