"""Images stay channels-last through what lies between convolutions."""

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import channels_last, check_against_eager
from oracle import compare, compiled_graphs, leaf, strict

from foregrad.ir.schedule import Kernel

pytestmark = pytest.mark.cpu_only


def large_contiguous_images(graphs):
    stored = [value for graph in graphs for step in graph.calls if isinstance(step, Kernel) for value in step.stored]
    return [value for value in stored if value.type.shape[2:] == (9, 7) and value.type.strides[1] != 1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_group_norm_and_a_skip_connection(dynamic):
    def function(x, first, second, third, scale, bias):
        skip = F.conv2d(x, first).sin()
        joined = torch.cat([F.conv2d(skip, second), skip], 1)
        return F.conv2d(F.silu(F.group_norm(joined, 5, scale, bias)), third).square().mean()

    inputs = [channels_last(torch.randn(3, 4, 9, 7)), leaf(8, 4, 1, 1), leaf(12, 8, 1, 1), leaf(6, 20, 1, 1)]
    with compiled_graphs() as graphs:
        check_against_eager(function, [*inputs, leaf(20), leaf(20)], strict(function, dynamic=dynamic))
    assert len(graphs) == 2 and (dynamic or not large_contiguous_images(graphs))


@pytest.mark.parametrize(("affine", "dynamic"), [(False, False), (True, False), (True, True)])
def test_instance_norm(affine, dynamic):
    def function(x, first, second, *rest):
        normalized = F.instance_norm(F.conv2d(x, first), None, None, *rest, eps=1e-3)
        return F.conv2d(normalized.tanh(), second).square().mean()

    inputs = [channels_last(torch.randn(3, 4, 9, 7)), leaf(8, 4, 1, 1), leaf(6, 8, 1, 1), *[leaf(8), leaf(8)] * affine]
    with compiled_graphs() as graphs:
        check_against_eager(function, inputs, strict(function, dynamic=dynamic))
    assert len(graphs) == 2 and (dynamic or not large_contiguous_images(graphs))


@pytest.mark.parametrize("batch", [1, 3])
def test_other_slices_and_joins_of_a_convolution(batch):
    def function(x, weight):
        y = F.conv2d(x, weight)
        slices = y[:, 2:5], y[:, 1::2], y[:, :, 1:], y[-1:], y[:, 3:4], y.mT[:, 1:]
        joins = (torch.cat([y, y.cos()], dim) for dim in range(4))
        return *(part.sin() for part in (*slices, *joins)), F.pad(y, (0, 0, 0, 0, 1, 2)), y[:, 1:]

    check_against_eager(function, [leaf(batch, 4, 5, 5), leaf(6, 4, 1, 1)], strict(function))


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_group_norm_far_from_zero_and_with_an_infinity(layout):
    x = layout(torch.randn(3, 12, 6, 5) + torch.randn(12, 1, 1) + 100)
    compiled = strict(lambda x: F.group_norm(x, 3))
    compare(F.group_norm(x.double(), 3).float(), compiled(x), rtol=0, atol=3e-5)
    x[1, 5, 2, 2] = torch.inf
    assert torch.equal(compiled(x).isnan(), F.group_norm(x, 3).isnan())


def test_a_weight_that_dwarfs_its_images_is_not_copied():
    def function(x, weight):
        return F.conv2d(x.sin(), weight, padding=1).square().sum()

    with compiled_graphs() as graphs:
        check_against_eager(function, [leaf(2, 64, 2, 2), leaf(64, 64, 3, 3)], strict(function))
    stored = [value for graph in graphs for step in graph.calls if isinstance(step, Kernel) for value in step.stored]
    assert stored and all(value.type.numel < 64 * 64 for value in stored)
