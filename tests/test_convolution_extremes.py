"""Zeros, huge numbers and infinities in a convolution reach the results that they reach in eager, and no others."""

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import channels_last
from oracle import check_scenario, compare, leaf, strict
from test_matmuls import threads

import foregrad

pytestmark = pytest.mark.cpu_only


def padded(x, weight):
    return F.conv2d(x, weight, padding=1)


def all_three(function, x, weight, tangent):
    operands = [t.detach().requires_grad_() for t in (x, weight)]
    result = function(*operands)
    return [result.detach(), *torch.autograd.grad(result, operands, tangent)]


def operands(inputs=24, outputs=20):
    return torch.randn(3, inputs, 11, 12), torch.randn(outputs, inputs, 3, 3), torch.randn(3, outputs, 11, 12)


def test_hidden_rows_change_no_bit_of_the_gradient_of_the_other_taps():
    (x, weight, tangent), run = operands(), strict(padded)
    weight[:, :, 2], tangent[:, :, 7:] = 0, 0
    before = all_three(run, x, weight, tangent)[2]
    x[:, :, 7:] *= 3
    assert torch.equal(all_three(run, x, weight, tangent)[2][:, :, :2], before[:, :, :2])


@pytest.mark.parametrize("mask", ["none", "raster", "centre", "one", "random"])
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_zeros_are_where_eager_has_them(mask, layout):
    """Single pixels show each result's receptive field. The channels fill more than one block."""
    (x, weight, tangent), run = operands(140, 70), strict(padded)
    if mask == "raster":
        weight[:, :, 2], weight[:, :, 1, 2] = 0, 0
    if mask in ("raster", "centre"):
        weight[:, :, 1, 1] *= torch.ones(70, 140).tril()
    weight[40, 133, 0, 1] *= mask != "one"
    weight *= torch.rand_like(weight) < (0.3 if mask == "random" else 1)
    for density in (1, 0.02, 0.0005):
        x, tangent = (t * (torch.rand_like(t) < density) for t in (x, tangent))
        x[0, 133, 5, 5] = tangent[0, 40, 5, 6] = 1.7
        want, got = (all_three(f, x, layout(weight), tangent) for f in (padded, run))
        compare(want, got, rtol=1e-4, atol=2e-4)
        assert not any(ours[theirs == 0].any() for theirs, ours in zip(want, got, strict=True))


def test_masked_filters_give_one_result_at_any_number_of_threads():
    (x, weight, tangent), run, runs = operands(140, 70), strict(padded), []
    weight[:64, :70, 0] = 0
    for count in (1, 5):
        with threads(count):
            runs.append(all_three(run, x, weight, tangent))
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize(("operand", "huge"), [(0, 1e6), (0, 1e38), (1, 1e12), (2, 1e6), (2, 1e38)])
def test_a_huge_number_in_a_corner_stays_out_of_the_sums_that_miss_it(operand, huge):
    tensors = [operand.clamp(-2, 2) for operand in operands()]
    tensors[operand][1, 5, 0, 0] = huge
    want, got = (all_three(f, *tensors) for f in (padded, strict(padded)))
    for theirs, ours in zip(want, got, strict=True):
        compare(theirs[theirs.abs() < 100], ours[theirs.abs() < 100], rtol=1e-4, atol=2e-4)
        compare(theirs, ours, rtol=1e-4, atol=huge * 1e-6)


def test_pixels_whose_sum_overflows_in_the_transform():
    x, weight, tangent = operands()
    x[0, 3, 4:6, 4:6] = 3e38
    want, got = (all_three(f, x, weight / 64, tangent / 64) for f in (padded, strict(padded)))
    assert all(result.isfinite().all() for result in (*want, *got))
    compare(want, got, rtol=1e-4, atol=1e31)


KINDS = {  # the image without its batch, the weight, the stride and the padding
    "3x3": ((24, 9, 10), (20, 24, 3, 3), 1, 1),
    "strided": ((24, 9, 10), (20, 24, 3, 3), 2, 1),
    "7x7": ((3, 12, 12), (16, 3, 7, 7), 2, 3),
    "1x1": ((24, 9, 10), (20, 24, 1, 1), 1, 0),
    "depthwise": ((32, 9, 10), (32, 1, 3, 3), 2, 1),
    "wide depthwise": ((32, 9, 10), (32, 1, 7, 7), 1, 3),
    "1-D": ((8, 70), (16, 8, 3), 2, 1),
    "wide 1-D": ((8, 70), (16, 8, 9), 1, 4),
    "depthwise 1-D": ((32, 70), (32, 1, 9), 1, 4),
}


def check_extremes(kind, batch, layout=torch.clone, dtype=torch.float32, entry="direct", dynamic=None):
    image, filters, stride, padding = KINDS[kind]

    def layer(x, weight):
        convolve = F.conv1d if len(image) == 2 else F.conv2d
        return convolve(x, weight, None, stride, padding, 1, image[0] // filters[1])

    def scenario(wrap):
        run, seen = wrap(layer), []
        for operand in range(3):
            for special, end in [(torch.inf, 0), (-torch.inf, -1), (torch.nan, 0)]:
                tensors = [layout(torch.randn(batch, *image)).to(dtype), torch.randn(filters).to(dtype)]
                tensors.append(torch.randn_like(layer(*tensors)))
                tensors[operand][end, end, ..., end] = special
                seen.append(all_three(run, *tensors))
        return seen

    check_scenario(scenario, entry, dynamic=dynamic, rtol=torch.finfo(dtype).eps * 4, atol=torch.finfo(dtype).eps * 800)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [pytest.param(1, marks=pytest.mark.slow), 4])
def test_infinities_beside_the_padding(kind, batch):
    """Eager multiplies the padding for one small image, and for a batch only in some of oneDNN's kernels."""
    check_extremes(kind, batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"layout": channels_last}, {"dtype": torch.bfloat16}, {"entry": "dynamo"}, {"entry": "stored"}, {"dynamic": True}],
)
@pytest.mark.parametrize("kind", ["3x3", "wide depthwise"])
def test_infinities_in_other_forms(kind, options):
    check_extremes(kind, 4, **options)


def test_a_sequence_of_kernels_goes_on_after_an_infinity():
    """Also from the cache, and under the profiler, which calls them one by one."""

    def layers(x, weight):
        return padded(padded(x, weight).tanh(), weight) * 2

    x, weight = torch.rand(4, 16, 8, 8), leaf(16, 16, 3, 3) / 8
    x[1, 3, 0, 0] = torch.inf
    want = all_three(layers, x, weight, x)
    compare(want, all_three(strict(layers), x, weight, x), rtol=1e-4, atol=1e-4)
    with torch.profiler.profile():
        compare(want, all_three(foregrad.aot_function(layers), x, weight, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
def test_pooling_beside_the_padding(pool):
    def scenario(wrap):
        x, tangent = channels_last(torch.randn(2, 16, 9, 9)), torch.randn(2, 16, 5, 5)
        x[0, 0], x[0, 1, 0, 0], x[0, 2, 8, 8] = -torch.inf, torch.inf, torch.nan
        tangent[:, :4, 0, 0], tangent[:, 4, 4, 4] = torch.inf, torch.nan
        result = wrap(lambda x: pool(x, 3, 2, 1))(x.requires_grad_())
        return result, torch.autograd.grad(result, x, tangent)

    check_scenario(scenario, "direct")
