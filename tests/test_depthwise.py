"""Our own depthwise convolutions."""

import random

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import channels_last, check_against_eager, results_and_gradients
from oracle import leaf, strict
from test_matmuls import kernels_of, threads

import foregrad

pytestmark = pytest.mark.cpu_only


def depthwise(stride=1, padding=1, dilation=1):
    return lambda x, weight, bias=None: F.conv2d(x, weight, bias, stride, padding, dilation, len(weight))


def image(*shape):
    return channels_last(torch.randn(shape)).requires_grad_()


def convolutions_in(kernels):
    return [name.partition("[")[0] for _, name in kernels if "conv" in name or "depthwise" in name]


ALL_OURS = ["foregrad_depthwise"] * 3
WINDOWS = [  # size, stride, padding, dilation
    ((3, 3), 1, 1),
    ((3, 3), 2, 1),
    ((5, 5), 2, 2),
    ((7, 7), 1, 3),
    ((3, 11), (2, 1), (2, 5)),
    ((1, 13), (1, 2), (0, 6)),
    ((4, 2), 2, 0),
    ((2, 1), (1, 2), 4),
    ((3, 3), 1, 2, 2),
    ((2, 3), 1, (1, 11), (3, 9)),
    ((1, 5), 1, (0, 5), (1, 3)),
]


@pytest.mark.parametrize("seed", range(2 * len(WINDOWS)))
def test_any_sizes_and_windows(seed):
    choose, (size, *options) = random.Random(seed).choice, WINDOWS[seed % len(WINDOWS)]
    channels, layout = choose([16, 17, 40, 72]), choose([torch.clone, lambda w: w.mT.contiguous().mT])
    x = image(choose([1, 2, 9]), channels, choose([6, 11, 30]), choose([5, 8, 19, 42]))
    operands = [x, layout(torch.randn(channels, 1, *size)).requires_grad_(), leaf(channels)][: choose([2, 3])]
    with threads(choose([1, 2, 3])):
        assert convolutions_in(kernels_of(depthwise(*options), *operands)) == ALL_OURS


def test_an_image_with_gaps():
    kernels = kernels_of(lambda x, w: depthwise()(x[:, 3:35, 1:, ::2], w), image(2, 40, 9, 31), leaf(32, 1, 3, 3))
    assert convolutions_in(kernels) == ALL_OURS


def test_symbolic_sizes():
    def layer(x, weight):
        return F.conv2d(x, weight.view(24, 1, 3, 3), None, 2, 1, 1, 24)

    compiled, weight = strict(layer, dynamic=True, profile=True), leaf(24 * 9)
    for batch, height, width in [(9, 50, 41), (2, 4, 5), (5, 17, 8)]:
        foregrad.kernel_times()
        check_against_eager(layer, [image(batch, 24, height, width), weight], compiled)
        assert convolutions_in((row.phase, row.kernel) for row in foregrad.kernel_times()) == ALL_OURS


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 2), (1, 2)])
def test_only_some_gradients(wanted):
    operands = [image(4, 32, 9, 9), leaf(32, 1, 3, 3), leaf(32)]
    kernels = kernels_of(depthwise(), *(t.requires_grad_(i in wanted) for i, t in enumerate(operands)))
    assert convolutions_in(kernels) == ALL_OURS[: 1 + len({*wanted} - {2})]


@pytest.mark.parametrize(("channels", "outputs", "options"), [(16, 32, ()), (16, 16, (2, 1, 2)), (16, 16, (3,))])
def test_the_rest_stays_with_aten(channels, outputs, options):
    operands = image(2, channels, 9, 9), leaf(outputs, 1, 3, 3)
    kernels = kernels_of(lambda x, w: F.conv2d(x, w, None, *options, groups=channels), *operands)
    assert sorted(convolutions_in(kernels)) == ["aten.convolution.default", "aten.convolution_backward.default"]


def test_few_channels_go_to_the_direct_kernel():
    kernels = kernels_of(lambda x, w: F.conv2d(x, w, groups=8), image(2, 8, 9, 9), leaf(8, 1, 3, 3))
    assert convolutions_in(kernels) == ["foregrad_direct_convolution"] * 3


def test_the_result_does_not_depend_on_the_threads():
    operands, compiled, runs = [image(5, 70, 30, 30), leaf(70, 1, 3, 3), leaf(70)], strict(depthwise()), []
    for count in (1, 2, 7):
        with threads(count):
            runs.append(results_and_gradients(compiled, operands))
    assert all(torch.equal(first, later) for run in runs for first, later in zip(runs[0], run, strict=True))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("taps", "stride", "padding"), [(31, 1, 15), (4, 1, 3), (5, 2, 0)])
def test_in_one_dimension(taps, stride, padding, dynamic):
    def function(x, weight, bias):
        return F.conv1d(x.mT, weight, bias, stride, padding, 1, 24)

    weight, bias = torch.nn.Parameter(torch.randn(24, 1, taps)), torch.nn.Parameter(torch.randn(24))
    assert convolutions_in(kernels_of(function, leaf(3, 45, 24), weight, bias, dynamic=dynamic)) == ALL_OURS


@pytest.mark.parametrize("wanted", range(3))
def test_only_one_gradient_in_one_dimension(wanted):
    def function(*operands):
        return F.conv1d(*operands, padding=1, groups=16)

    operands = [
        torch.randn(shape, requires_grad=i == wanted) for i, shape in enumerate([(2, 16, 9), (16, 1, 3), (16,)])
    ]
    check_against_eager(function, operands, strict(function))


@pytest.mark.parametrize("shape", [(3, 24, 9, 11), (3, 24, 40)])
def test_bfloat16_is_widened(shape):
    def layer(x, weight):
        return (F.conv2d if x.dim() == 4 else F.conv1d)(x, weight, None, 2, 1, 1, 24)

    operands = (torch.randint(-3, 4, size) for size in (shape, (24, 1, *[3] * (len(shape) - 2))))
    kernels = kernels_of(layer, *(operand.bfloat16().requires_grad_() for operand in operands))
    assert convolutions_in(kernels) == ALL_OURS
