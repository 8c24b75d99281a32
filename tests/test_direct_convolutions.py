"""The library kernel for convolutions of any rank, stride, dilation, grouping and layout."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import check_against_eager, results_and_gradients
from oracle import leaf, strict
from test_depthwise import convolutions_in
from test_matmuls import kernels_of, threads
from test_properties import EXAMPLES

import foregrad
from foregrad.backends.cpu.library import direct_convolution
from foregrad.backends.cpu.library.instructions import matrix_instruction

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(not matrix_instruction().beats_aten, reason="they stay with ATen"),
]
ALL_OURS = ["foregrad_direct_convolution"] * 3
LAYOUTS = [
    torch.clone,
    lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    lambda x: x.repeat_interleave(2, -1)[..., ::2],
]


@pytest.fixture
def even_where_aten_is_faster(monkeypatch):
    monkeypatch.setattr(direct_convolution, "MIN_SHARE_INSIDE", 0)
    monkeypatch.setattr(direct_convolution, "NARROW_GROUP", 0)


def convolution(*options):
    return lambda x, weight, bias=None: F.conv1d(x, weight, bias, *options)


def filters(*shape):
    return (torch.randn(shape) / math.prod(shape[1:]) ** 0.5).requires_grad_()


def random_convolution(seed):
    choose = random.Random(seed).choice
    rank, is_transposed, groups = 1 + seed % 3, choose([False, True]), choose([1, 1, 1, 2, 5])
    inputs, outputs = (choose([1, 2, 3, 4, 7, 16, 24, *[70, 150] * (groups < 5), *[300] * (rank < 3)]) for _ in "io")

    def for_each_axis(*choices):
        return [choose(choices) for _ in range(rank)]

    size, stride = for_each_axis(1, 2, 3, 4, *[5, 7] * (rank < 3)), for_each_axis(1, 1, 2, 3)
    stride[0] += stride == [1, 1]  # other kernels take some of those
    dilation, padding = for_each_axis(1, 1, 1, 2), for_each_axis(0, 0, 1, 3)
    narrow = for_each_axis(*{1: [1, 9, 700, 2100], 2: [1, 5, 12, 37], 3: [1, 4, 9]}[rank])
    extra = [choose(range(each)) for each in stride]
    spans = [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(narrow, stride, size, dilation, strict=True)]
    padding = [min(each, (span - 1) // 2) for each, span in zip(padding, spans, strict=True)]
    wide = [span - 2 * p + e for span, p, e in zip(spans, padding, extra, strict=True)]
    x = choose(LAYOUTS)(torch.randn(choose([1, 2, 5]), groups * inputs, *(narrow if is_transposed else wide)))
    weight = filters(*((groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)), *size)
    operands = [x.requires_grad_(), choose(LAYOUTS[:2])(weight.detach()).requires_grad_(), leaf(groups * outputs)]
    options = stride, padding, dilation, is_transposed, [each * is_transposed for each in extra], groups
    return lambda x, weight, bias=None: torch.convolution(x, weight, bias, *options), operands[: choose([2, 3])]


def within_rounding(function, operands):
    """Against float64, since long sums cancel."""

    def run(function, dtype):
        leaves = [operand.detach().to(dtype).requires_grad_() for operand in operands]
        torch.manual_seed(0)
        result = function(*leaves)
        return result, *torch.autograd.grad(result, leaves, torch.randn(result.shape).to(dtype))

    foregrad.kernel_times()
    for got, want in zip(run(strict(function, profile=True), torch.float32), run(function, torch.float64), strict=True):
        torch.testing.assert_close(got.double(), want, rtol=0, atol=1e-5 * max(want.abs().max().item(), 1))
    return convolutions_in((row.phase, row.kernel) for row in foregrad.kernel_times() for _ in range(row.calls))


@pytest.mark.parametrize("seed", range(45 if EXAMPLES < 100 else 1500))
def test_any_convolution(seed, even_where_aten_is_faster):
    with threads([1, 2, 3, 7][seed % 4]):
        assert within_rounding(*random_convolution(seed)) == ALL_OURS


@pytest.mark.parametrize("seed", range(12))
def test_what_is_not_finite_spreads_as_in_eager(seed, even_where_aten_is_faster):
    function, operands = random_convolution(seed)
    operands = [operand.detach().contiguous() for operand in operands]
    spoilt = operands[seed // 3 % 2].view(-1)
    spoilt[seed * 7919 % len(spoilt)] = [math.inf, math.nan][seed // 6]
    want, got = (
        results_and_gradients(each, [operand.clone().requires_grad_() for operand in operands])
        for each in (function, strict(function))
    )
    torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-3, atol=1e-3)


def test_windows_that_lie_wholly_in_the_padding(even_where_aten_is_faster):
    assert convolutions_in(kernels_of(convolution(1, 300), leaf(2, 4, 3), filters(16, 4, 2), leaf(16))) == ALL_OURS


def test_aten_keeps_what_is_mostly_padding_and_windows_that_fit_no_cache():
    assert "aten.convolution.default" in convolutions_in(
        kernels_of(convolution(1, 30), leaf(2, 4, 3), filters(16, 4, 2))
    )
    names = convolutions_in(kernels_of(convolution(1, 0, 3000), leaf(1, 9, 6100), filters(16, 9, 3)))
    assert all(name.startswith("aten.") for name in names)


@pytest.mark.parametrize(("channels", "layout"), [(1, LAYOUTS[0]), (2, LAYOUTS[0]), (2, LAYOUTS[1])])
def test_filters_as_wide_as_the_image(channels, layout):
    operands = layout(torch.randn(3, channels, 20, 50)).requires_grad_(), filters(7, channels, 3, 50), leaf(7)
    assert within_rounding(lambda *operands: F.conv2d(*operands, (2, 1), (1, 0)), operands) == ALL_OURS


@pytest.mark.parametrize("after", [lambda y: y.mT.contiguous().sin(), torch.sum])
def test_a_signal_with_gaps_and_other_layouts_of_the_gradient(after):
    operands = leaf(3, 9, 99), filters(20, 6, 3), leaf(20)
    kernels = kernels_of(lambda x, *rest: after(F.conv1d(x[:, 1:7, 1::2], *rest)), *operands)
    assert convolutions_in(kernels) == ALL_OURS


@pytest.mark.parametrize("layer", [F.conv1d, F.conv_transpose1d])
def test_symbolic_sizes_and_channels(layer):
    def function(x, weight):
        return layer(x, weight.view(x.shape[1], x.shape[1], 3), None, 2, 1)

    compiled = strict(function, dynamic=True, profile=True)
    for batch, channels, length in [(9, 24, 700), (2, 24, 7), (5, 7, 257), (3, 90, 40)]:
        foregrad.kernel_times()
        weight = filters(channels, channels, 3).detach().flatten().requires_grad_()
        check_against_eager(function, [leaf(batch, channels, length), weight], compiled)
        assert convolutions_in((row.phase, row.kernel) for row in foregrad.kernel_times()) == ALL_OURS


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 2), (1, 2)])
def test_only_some_gradients(wanted):
    operands = [leaf(4, 8, 50), filters(32, 8, 3), leaf(32)]
    kernels = kernels_of(convolution(), *(t.requires_grad_(i in wanted) for i, t in enumerate(operands)))
    assert convolutions_in(kernels) == ALL_OURS[: 1 + len({*wanted} - {2})]


def test_no_result_depends_on_the_threads():
    operands, compiled, results = [leaf(3, 100, 900), filters(50, 100, 3), leaf(50)], strict(convolution()), []
    for count in (1, 5, 64):
        with threads(count):
            results.append([y := compiled(*operands), *torch.autograd.grad(y, operands, y)])
    assert all(torch.equal(first, other) for first, *others in zip(*results, strict=True) for other in others)
