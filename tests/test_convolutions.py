"""Our own convolutions."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import channels_last, check_against_eager, results_and_gradients
from oracle import compiled_graphs, leaf, strict
from test_matmuls import kernels_of, threads

import foregrad
from foregrad import torch_compat
from foregrad.backends.cpu.library import direct_convolution

CHANNELS = [12, 17, 40, 64, 70, 133]
SIDES = [6, 7, 10, 13]


def padded(padding=1, **options):
    return lambda *operands: F.conv2d(*operands, padding=padding, **options)


def convolutions_in(kernels):
    return sorted(name.partition("[")[0] for _, name in kernels if re.search("conv|filter|matmul", name))


ALL_OURS = ["foregrad_convolution", "foregrad_convolution", "foregrad_filter_gradient"]


@pytest.mark.parametrize("seed", range(10))
def test_any_sizes_and_padding(seed):
    choose = random.Random(seed).choice
    inputs, outputs, layout = choose(CHANNELS), choose(CHANNELS), choose([channels_last, torch.clone])
    image = channels_last(torch.randn(choose([16, 19]), inputs, choose(SIDES), choose(SIDES)))
    operands = [image, layout(torch.randn(outputs, inputs, 3, 3)), torch.randn(outputs)][: choose([2, 3])]
    with threads(choose([1, 2, 3])):
        kernels = kernels_of(padded((seed % 3, seed // 3 % 3)), *(t.requires_grad_() for t in operands))
    assert convolutions_in(kernels) == ALL_OURS


@pytest.mark.parametrize(("dilation", "taps"), [(2, (1, 1)), (3, (0, 2)), (4, (2, 1)), (2, (0, 0))])
@pytest.mark.parametrize("is_masked", [False, True])
def test_dilation(dilation, taps, is_masked):
    image, weight = channels_last(torch.randn(3, 17, 23, 30)), torch.randn(40, 17, 3, 3)
    weight[:, :, 2, 1:] *= not is_masked
    layer = padded(tuple(dilation * count for count in taps), dilation=dilation)
    assert convolutions_in(kernels_of(layer, image.requires_grad_(), weight.requires_grad_(), leaf(40))) == ALL_OURS


def test_a_dilated_tap_that_meets_only_zeros_has_no_gradient():
    image, weight = torch.zeros(8, 16, 8, 8), leaf(16, 16, 3, 3)
    image[:, :, :, :2] = torch.randn(8, 16, 8, 2)
    want, got = (
        torch.autograd.grad(run(image, weight).sin().sum(), weight)[0]
        for run in (padded(2, dilation=2), strict(padded(2, dilation=2)))
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)
    assert not got[..., 2].any()


def test_one_large_image_with_gaps():
    image = channels_last(torch.randn(1, 40, 70, 61)).requires_grad_()
    kernels = kernels_of(lambda x, *rest: padded()(x[:, 3:35, 1:, ::2], *rest), image, leaf(20, 32, 3, 3), leaf(20))
    assert convolutions_in(kernels) == ALL_OURS


@pytest.mark.parametrize(("side", "stride"), [(3, 1), (3, 2), (1, 1)])
def test_symbolic_sizes(side, stride, monkeypatch):
    monkeypatch.setattr(direct_convolution, "MIN_SHARE_INSIDE", 0)

    def layer(image, weight, bias):
        return F.conv2d(image, weight.view(24, 32, side, side), bias, stride, side // 2)

    compiled, weight, bias = strict(layer, dynamic=True, profile=True), leaf(24 * 32 * side**2), leaf(24)
    for batch, height, width in [(9, 30, 21), (2, 4, 5), (5, 17, 8), (2, 2, 2)]:
        foregrad.kernel_times()
        check_against_eager(layer, [leaf(batch, 32, height, width), weight, bias], compiled)
        names = convolutions_in((row.phase, row.kernel) for row in foregrad.kernel_times())
        assert sum("foregrad" in name for name in names) == 3


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2)])
def test_only_some_gradients(wanted):
    operands = [torch.randn(4, 32, 9, 9), torch.randn(32, 32, 3, 3), torch.randn(32)]
    names = convolutions_in(kernels_of(padded(), *(t.requires_grad_(i in wanted) for i, t in enumerate(operands))))
    assert names == ALL_OURS[0 not in wanted : 2 + (1 in wanted)]


@pytest.mark.parametrize("bias", [False, True])
def test_one_by_one_filters_are_matmuls(bias):
    operands = [leaf(3, 40, 9, 11), leaf(70, 40, 1, 1), leaf(70)][: 2 + bias]
    assert convolutions_in(kernels_of(padded(0), *operands)) == ["foregrad_matmul"] * 3


@pytest.mark.parametrize(("image", "outputs"), [((9, 70, 1, 1), 20), ((3, 260, 9, 11), 257), ((5, 17, 31, 33), 18)])
def test_the_gradient_of_one_by_one_filters(image, outputs):
    operands = leaf(*image), leaf(outputs, image[1], 1, 1), leaf(outputs)
    assert all("foregrad" in name for name in convolutions_in(kernels_of(padded(0), *operands)))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sides", [(9,), (9, 6), (4, 5, 6)])
def test_the_gradient_of_a_bias_joins_the_kernel_before_it(sides, transposed):
    def layer(x, weight, bias):
        ones = [1] * len(sides)
        return torch.convolution(x, weight, bias, ones, ones, ones, transposed, [0] * len(sides), 2).tanh()

    operands = leaf(20, 32, *sides), (torch.randn(32, 16, *[2] * len(sides)) / 8).requires_grad_(), leaf(32)
    sums = [name for phase, name in kernels_of(layer, *operands) if phase == "backward" and "sum" in name]
    assert len(sums) == 1 and "mul" in sums[0]


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (1, 1)])
def test_emulated_bfloat16_is_computed_in_float32(size, stride, monkeypatch):
    def run(function, dtype):
        leaves = [operand.detach().to(dtype).requires_grad_() for operand in operands]
        result = function(*leaves)
        return [value.bfloat16() for value in (result, *torch.autograd.grad(result, leaves, result.detach().sign()))]

    monkeypatch.setattr(torch_compat, "multiplies_bfloat16", lambda: False)
    monkeypatch.setattr(torch_compat, "has_amx", lambda: False)
    image, *rest = (torch.randint(-5, 6, shape) for shape in ((3, 32, 9, 11), (20, 32, size, size), (20,)))
    operands, function = [channels_last(image), *rest], padded(size // 2, stride=stride)
    foregrad.kernel_times()
    assert all(map(torch.equal, run(strict(function, profile=True), torch.bfloat16), run(function, torch.float64)))
    assert any("recast" in row.kernel for row in foregrad.kernel_times())


@pytest.mark.parametrize("options", [{"dilation": 12, "padding": 12}, {"groups": 2}])
def test_what_aten_does_faster_stays_with_it(options):
    weight = leaf(32, 32 // options.get("groups", 1), 3, 3)
    assert "aten.convolution.default" in convolutions_in(kernels_of(padded(**options), leaf(4, 32, 12, 12), weight))


@pytest.mark.parametrize("stride", [1, 2])
def test_the_result_does_not_depend_on_the_threads(stride):
    operands, compiled, runs = [leaf(16, 70, 30, 30), leaf(80, 70, 3, 3), leaf(80)], strict(padded(stride=stride)), []
    for count in (1, 2, 7):
        with threads(count):
            runs.append(results_and_gradients(compiled, operands))
    assert all(torch.equal(first, later) for run in runs for first, later in zip(runs[0], run, strict=True))


def test_a_window_of_zeros_gives_zero():
    image, weight = torch.randn(4, 32, 12, 12) * (torch.rand(4, 1, 12, 12) < 0.1), torch.randn(32, 32, 3, 3)
    assert torch.equal(strict(padded())(image, weight) == 0, padded()(image, weight) == 0)


@pytest.mark.parametrize(("side", "stride"), [(1, 1), (3, 1), (3, 2)])
def test_an_empty_batch(side, stride):
    function, operands = padded(side // 2, stride=stride), [leaf(0, 32, 8, 8), leaf(32, 32, side, side)]
    torch.testing.assert_close(*(results_and_gradients(f, operands) for f in (strict(function), function)))


def test_a_strided_1x1_gradient_with_few_channels_keeps_eagers_layout():
    """oneDNN writes past its scratch memory if that one is channels-last."""

    def function(x, first, second):
        return F.conv2d(F.conv2d(x, first).relu(), second, stride=2)

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((5, 3, 14, 14), (12, 3, 3, 3), (16, 12, 1, 1))]
    with compiled_graphs() as graphs:
        check_against_eager(function, inputs, strict(function))
    strided = next(node for node in graphs[1].graph.nodes if node.op == "aten.convolution_backward.default")
    assert [value.type.dim_order for value in strided.inputs[:2]] == [[0, 1, 2, 3]] * 2
