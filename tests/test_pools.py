"""On a CPU, max pooling keeps narrow positions and not its image, and its backward is one of our kernels."""

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import channels_last
from oracle import check_scenario, compiled_graphs, everywhere, leaf, steps, strict

pytestmark = pytest.mark.cpu_only
BACKWARD = "aten.max_pool2d_with_indices_backward.default"
CASES = {
    "overlapping": ((2, 19, 9, 12), {"kernel_size": 3, "stride": 2, "padding": 1}, torch.float32),
    "with a remainder": ((1, 16, 7, 11), {"kernel_size": (2, 3), "ceil_mode": True}, torch.float64),
    "with gaps": ((3, 32, 10, 9), {"kernel_size": (1, 2), "stride": (3, 4)}, torch.bfloat16),
    "every window": ((2, 17, 5, 4), {"kernel_size": 3, "stride": 1, "padding": (0, 1)}, torch.float16),
    "one row": ((2, 16, 2, 8), {"kernel_size": 2}, torch.float32),
    "past 16 bits": ((1, 16, 182, 181), {"kernel_size": 2}, torch.float32),
}


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("name", CASES)
def test_ties_and_special_values_win_as_in_eager(name, layout):
    shape, options, dtype = CASES[name]

    def scenario(wrap):
        x = torch.randn(shape).round()
        x[:, 1], x[:, 2, ::3, ::2] = -torch.inf, torch.nan
        x = layout(x.to(dtype)).requires_grad_()
        largest, positions = wrap(lambda x: F.max_pool2d(x, **options, return_indices=True))(x)
        return largest, positions, torch.autograd.grad(largest, x, torch.randint_like(largest, 1, 9))

    assert BACKWARD not in steps(check_scenario(scenario, "direct", rtol=0, atol=0)[-1])


@everywhere
def test_second_derivative(wrap):
    x, weight = leaf(2, 3, 8, 8, dtype=torch.float64), leaf(16, 3, 1, 1, dtype=torch.float64)
    pooled = wrap(lambda x, weight: F.max_pool2d(F.conv2d(x, weight).tanh(), 3, 2))(x, weight)
    (slope,) = torch.autograd.grad(pooled.square().sum(), x, create_graph=True)
    return slope, torch.autograd.grad(slope.square().sum(), weight)


def test_the_image_is_not_saved():
    def stem(x, weight, scale):
        return F.max_pool2d(F.batch_norm(F.conv2d(x, weight), None, None, scale, training=True).relu(), 2)

    inputs = torch.randn(2, 3, 8, 8), leaf(16, 3, 1, 1), leaf(16)
    with compiled_graphs() as graphs:
        strict(stem)(*inputs)
    saved = [(v.type.numel, v.type.dtype.name) for v in graphs[0].graph.outputs[1:] if v.type.numel > 400]
    assert sorted(saved) == [(2 * 16 * 4 * 4, "int16"), (2 * 16 * 8 * 8, "float32")]  # the second is for batch norm


UNPADDED = {
    "signal": ((2, 5, 67), lambda x: F.max_pool1d(x, 4, return_indices=True)),
    "few channels": ((3, 9, 41), lambda x: F.max_pool2d(x, (3, 2), (2, 3), return_indices=True)),
    "one place": ((2, 3, 4, 5), lambda x: F.max_pool2d(x, 1, 2, return_indices=True)),
    "volume": ((2, 3, 5, 6, 37), lambda x: F.max_pool3d(x, 2, return_indices=True)),
    "moving average": ((2, 5, 50), lambda x: [F.avg_pool1d(x, 7, 1)]),
    "with a divisor": ((3, 4, 5, 20), lambda x: [F.avg_pool3d(x, (2, 1, 3), 1, divisor_override=4)]),
    "a longer signal": ((2, 3, 20), lambda x: [F.interpolate(x, scale_factor=4)]),
    "a larger volume": ((2, 3, 2, 3, 5), lambda x: [F.interpolate(x, scale_factor=(2, 1, 4))]),
    "across channels": ((2, 9, 4, 6), lambda x: [F.local_response_norm(x, 5)]),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", UNPADDED)
def test_windows_without_padding_are_fused(name, dynamic):
    shape, pool = UNPADDED[name]

    def scenario(wrap):
        compiled, found = wrap(pool), []
        for extra in range(1 + dynamic):
            x = torch.randn(*shape[:-1], shape[-1] + 3 * extra).round()
            x[0, 0], x[1, 1, ::3] = -torch.inf, torch.nan
            results = compiled(x.requires_grad_())
            found += results, torch.autograd.grad(results[0], x, torch.randn(results[0].shape))
        return found

    graphs = check_scenario(scenario, "direct", dynamic=dynamic)
    left = {op for graph in graphs for op in steps(graph) if "pool" in op or "upsample" in op}
    assert all("max" in op and "backward" in op for op in left)


@pytest.mark.parametrize("pool", [torch.nn.AvgPool3d((2, 3, 1)), torch.nn.AdaptiveAvgPool3d((2, 1, 3))], ids=str)
def test_blocks_of_a_volume_are_fused(pool):
    def scenario(wrap):
        pooled = wrap(pool)(x := leaf(2, 3, 4, 6, 6))
        return pooled, torch.autograd.grad(pooled, x, torch.randn(pooled.shape))

    assert {op for graph in check_scenario(scenario, "direct") for op in steps(graph)} == {"kernel"}


def test_a_channels_last_volume_of_minus_infinity():
    x = torch.full((1, 2, 4, 2, 2), -torch.inf).contiguous(memory_format=torch.channels_last_3d)
    pool = torch.nn.MaxPool3d(2, return_indices=True)
    assert torch.equal(strict(pool)(x)[1], pool(x)[1])
