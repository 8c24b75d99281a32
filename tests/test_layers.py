"""Layers that need shape logic to fuse."""

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import channels_last, check_against_eager
from oracle import check_scenario, compiled_graphs, compiled_variants, leaf, steps, strict, unrolled

from foregrad.ir.schedule import Kernel

pytestmark = [pytest.mark.cpu_only, pytest.mark.slow]

RESAMPLERS = {
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "nearest, by size": lambda x: F.interpolate(x, (x.shape[2], 4 * x.shape[3])),
    "average": lambda x: F.avg_pool2d(x, (2, 3)),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
    "shuffle": lambda x: F.pixel_shuffle(x, 3),
    "unshuffle": lambda x: F.pixel_unshuffle(x, 2),
}
LEFT_TO_ATEN = {
    "a factor with an inexact inverse": lambda x: F.interpolate(x, scale_factor=41),
    "a scale that is not the factor": lambda x: F.interpolate(x, scale_factor=2.08),
    "overlapping windows": lambda x: F.avg_pool2d(x, 4, 2, 1),
    "windows with gaps": lambda x: F.avg_pool2d(x, 1, 2),
    "another divisor": lambda x: F.avg_pool2d(x, 2, divisor_override=3),
    "uneven windows": lambda x: F.adaptive_avg_pool2d(x, 5),
}
OTHERS = {
    "glu": lambda x: F.glu(x, 1),
    "glu along rows": lambda x: F.glu(x.flatten(1)),
    "prelu": lambda x: F.prelu(x, x[0, :, 0, 0]),
    "repeat": lambda x: x.repeat(2, 1, 3, 1, 2),
    "normalize": lambda x: F.normalize(x, dim=1),
    "the largest": lambda x: x.max(1)[0],
    "padding": lambda x: F.pad(x, (0, 0, 2, 1)),
    "steps": lambda x: x[:, 2::2, :, 1::4].sin(),
    "steps that end early": lambda x: x[:, :-7:3, 1:4:2].sin(),
}


def left_to_aten(function, *inputs, **options):
    with compiled_graphs() as graphs:
        check_against_eager(function, inputs, strict(function, **options))
    return {step for graph in graphs for step in steps(graph)} - {"kernel"}


def image(layout=torch.clone, dtype=torch.float32):
    return layout(torch.randn(2, 18, 6, 12, dtype=dtype)).requires_grad_()


@pytest.mark.parametrize(("layout", "dtype"), [(torch.clone, torch.float32), (channels_last, torch.bfloat16)])
@pytest.mark.parametrize("name", [*RESAMPLERS, *OTHERS])
def test_they_fuse(name, layout, dtype):
    assert not left_to_aten((RESAMPLERS | OTHERS)[name], image(layout, dtype))


@pytest.mark.parametrize("name", [*RESAMPLERS, *OTHERS])
def test_sizes_that_vary(name):
    function = (RESAMPLERS | OTHERS)[name]
    compiled = strict(function, dynamic=True)
    for shape in (2, 18, 6, 12), (3, 36, 8, 10):
        check_against_eager(function, [leaf(*shape)], compiled)


@pytest.mark.parametrize("entry", ["direct", "dynamo", "fx"])
@pytest.mark.parametrize(
    ("mode", "rank"),
    [("nearest", 1), ("nearest", 2), ("nearest-exact", 3), ("linear", 1), ("bilinear", 2), ("bicubic", 2)],
)
def test_a_scale_that_is_not_whole_at_sizes_that_vary(mode, rank, entry):
    def function(x):
        return F.interpolate(x, scale_factor=2.1, mode=mode), F.interpolate(x, scale_factor=1.1, mode=mode)

    torch.compiler.reset()
    compiled = strict(function, entry, dynamic=True)
    with compiled_variants() as variants:
        for side in (5, 7, 12):
            check_against_eager(function, [leaf(2, 3, *[side] * rank)], compiled)
    assert len(variants) == (3 if entry == "fx" else 1)


def test_a_scale_that_changes():
    def function(x, scale):
        return F.interpolate(x, scale_factor=scale)

    torch.compiler.reset()
    compiled, x = strict(function, "dynamo", dynamic=True), torch.randn(2, 3, 5, 7)
    for scale in (1.5, 2.1, 1.1):
        assert torch.equal(compiled(x, scale), function(x, scale))


@pytest.mark.parametrize("name", LEFT_TO_ATEN)
def test_other_resampling_stays_exact(name):
    has_fused_forward = name in ("windows with gaps", "another divisor")
    assert len(left_to_aten(LEFT_TO_ATEN[name], image())) == 2 - has_fused_forward


@pytest.mark.parametrize("resample", [*RESAMPLERS.values(), lambda x: F.pad(x, (1, 2, 2, 1), "reflect")])
def test_an_image_stays_channels_last_between_convolutions(resample):
    def function(x, first, second):
        return F.conv2d(resample(F.conv2d(x, first)), second)

    channels = resample(torch.empty(1, 36, 6, 12)).shape[1]
    with compiled_graphs() as graphs:
        check_against_eager(function, [image(), leaf(36, 18, 1, 1), leaf(5, channels, 1, 1)], strict(function))
    types = [value.type for graph in graphs for call in graph.calls for value in graph.buffers(call)]
    assert {t.strides[1] < t.strides[2] for t in types if t.shape[:2] in ((2, 36), (2, channels))} == {True}


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_binary_cross_entropy(reduction):
    def loss(x, target, weight):
        return F.binary_cross_entropy(x, target, weight, reduction=reduction)

    x, target, weight = torch.rand(7, 30), torch.rand(7, 30), torch.rand(30)
    x[0], x[1], target[:, 0], target[:, 1] = 0, 1, 0, 1
    with compiled_graphs() as graphs:
        torch.testing.assert_close((compiled := strict(loss))(x, target, weight), loss(x, target, weight))
    assert {*steps(graphs[0])} == {"kernel"}
    for operands in (x + 0.5, target), (x, -target), (x * torch.nan, target):
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            compiled(*operands, weight)
    with pytest.raises(RuntimeError, match="broadcast"):
        compiled(x[:, :1], target[:, :1], weight)


@pytest.mark.parametrize("operator", [torch.scatter, torch.scatter_add])
def test_a_scatter_of_one_element_in_each_row(operator):
    x, index, source = torch.randn(5, 40), torch.randint(40, (5, 1)), torch.randn(5, 1)
    x[:, ::2] = -0.0
    with compiled_graphs() as graphs:
        got = (compiled := strict(lambda x, index, source: operator(x, -1, index, source)))(x, index, source)
    assert torch.equal(got.view(torch.int32), operator(x, -1, index, source).view(torch.int32))
    assert {*steps(graphs[0])} == {"kernel"}
    for wrong in (-1, 40, 1 << 32):
        with pytest.raises(RuntimeError, match="out of bounds"):
            compiled(x, torch.full_like(index, wrong), source)


SLICES = {
    "a loop over time": (lambda x: [x[:, t] for t in range(12)], 1),
    "with gaps, out of order": (lambda x: [x[:, 9:11], x[:, 1:3], x[:, 4:5]], 1),
    "overlapping": (lambda x: [x[:, 1:5], x[:, 4:6]], 3),
    "along two dimensions": (lambda x: [x[1], x[:, 2]], 3),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SLICES)
def test_the_gradients_of_slices_are_put_together_and_not_added(name, dtype):
    take, whole_tensors = SLICES[name]

    def function(x):
        return torch.cat([part.flatten() for part in take(x)]) * 2

    x = leaf(3, 12, 20, dtype=dtype)
    gradient = torch.randn_like(function(x)).relu() * -1  # with negative zeros
    with compiled_graphs() as graphs, unrolled():
        got, want = (torch.autograd.grad(run(x), x, gradient)[0] for run in (strict(function), function))
    assert torch.equal(got.view(torch.int16), want.view(torch.int16))
    stored = {value for call in graphs[1].calls if isinstance(call, Kernel) for value in call.stored}
    assert sum(value.type.shape == x.shape for value in stored) == whole_tensors


def test_slices_of_a_batch_whose_size_varies():
    def function(x):
        return x[:, 0] * x[:, 2].sin() + x[-1, 1] + x[0, 1]

    compiled = strict(function, dynamic=True)
    for shape in (5, 3, 20), (7, 4, 9):
        check_against_eager(function, [leaf(*shape)], compiled)


@pytest.mark.parametrize(("entry", "dynamic", "bias"), [("direct", True, False), ("dynamo", False, True)])
@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell])
def test_a_recurrent_cell_fuses_around_its_products(kind, entry, dynamic, bias):
    def scenario(wrap):
        cell, xs = kind(7, 20, bias), [leaf(5, 7), leaf(5, 7)]
        state = wrap(lambda first, second: cell(second, cell(first)))(*xs)
        return state, torch.autograd.grad(sum(part.sin().sum() for part in state), [*xs, *cell.parameters()])

    forward = steps(check_scenario(scenario, entry, dynamic=dynamic)[0])
    assert [step for step in forward if step != "kernel"] == ["prim.dot"] * 4


@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell])
def test_a_recurrent_cell_under_autocast_and_with_a_state_that_does_not_fit(kind):
    cell, x = kind(7, 20), torch.randn(5, 7)
    compiled = strict(lambda x, state: cell(x, state))
    state = cell(x)
    with torch.autocast("cpu"):
        torch.testing.assert_close(compiled(x, state), cell(x, state), rtol=1.6e-2, atol=1e-2)
    with pytest.raises(RuntimeError, match="batch size"):
        compiled(x, cell(x[:1]))
