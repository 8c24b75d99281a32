"""Our own one-dimensional convolutions."""

import random

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import check_against_eager
from oracle import leaf, strict
from test_depthwise import convolutions_in
from test_matmuls import kernels_of, threads

import foregrad
from foregrad.backends.cpu.library.instructions import matrix_instruction

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(not matrix_instruction().beats_aten, reason="they stay with ATen"),
]
ALL_OURS = ["foregrad_convolution_1d"] * 3


def convolution(*options):
    return lambda x, weight, bias=None: F.conv1d(x, weight, bias, *options)


def filters(*shape):
    return (torch.randn(shape) / (shape[1] * shape[2]) ** 0.5).requires_grad_()


@pytest.mark.parametrize("seed", range(24))
def test_any_sizes_and_windows(seed):
    choose = random.Random(seed).choice
    taps, stride, padding, dilation = choose([1, 2, 3, 7, 40]), choose([1, 1, 2, 5]), choose([0, 1, 9]), choose([1, 4])
    inputs, outputs, windows = choose([1, 3, 20, 90]), choose([16, 19, 70, 270]), choose([32, 45, 257, 600])
    length = (windows - 1) * stride + (taps - 1) * dilation + 1 - 2 * padding + choose(range(stride))
    x = choose([torch.clone, lambda x: x.mT.contiguous().mT])(torch.randn(choose([1, 2, 5]), inputs, length))
    operands = [x.requires_grad_(), filters(outputs, inputs, taps), leaf(outputs)][: choose([2, 3])]
    with threads(choose([1, 2, 3, 7])):
        assert convolutions_in(kernels_of(convolution(stride, padding, dilation), *operands)) == ALL_OURS


def test_windows_that_lie_wholly_in_the_padding():
    assert convolutions_in(kernels_of(convolution(1, 300), leaf(2, 4, 3), filters(16, 4, 2), leaf(16))) == ALL_OURS


@pytest.mark.parametrize("after", [lambda y: y.mT.contiguous().sin(), torch.sum])
def test_a_signal_with_gaps_and_other_layouts_of_the_gradient(after):
    operands = leaf(3, 9, 99), filters(20, 6, 3), leaf(20)
    kernels = kernels_of(lambda x, *rest: after(F.conv1d(x[:, 1:7, 1::2], *rest)), *operands)
    assert convolutions_in(kernels) == ALL_OURS


def test_symbolic_sizes():
    def layer(x, weight):
        return F.conv1d(x, weight.view(24, 8, 3), None, 2, 1)

    compiled, weight = strict(layer, dynamic=True, profile=True), leaf(24 * 8 * 3)
    for batch, length in [(9, 700), (2, 70), (5, 257)]:
        foregrad.kernel_times()
        check_against_eager(layer, [leaf(batch, 8, length), weight], compiled)
        assert convolutions_in((row.phase, row.kernel) for row in foregrad.kernel_times()) == ALL_OURS


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 2), (1, 2)])
def test_only_some_gradients(wanted):
    operands = [leaf(4, 8, 50), filters(32, 8, 3), leaf(32)]
    kernels = kernels_of(convolution(), *(t.requires_grad_(i in wanted) for i, t in enumerate(operands)))
    assert convolutions_in(kernels) == ALL_OURS[: 1 + len({*wanted} - {2})]


def test_no_result_depends_on_the_threads():
    operands, compiled, results = [leaf(1, 100, 900), filters(50, 100, 3), leaf(50)], strict(convolution()), []
    for count in (1, 5):
        with threads(count):
            results.append([y := compiled(*operands), *torch.autograd.grad(y, operands, y)])
    assert all(map(torch.equal, *results))
