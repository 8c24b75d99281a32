"""Kernels that walk a tensor across its layout."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import check_against_eager
from oracle import compare, leaf, strict, uncached
from test_matmuls import threads

import foregrad
from foregrad.backends.cpu import transposes

pytestmark = pytest.mark.cpu_only

CASES = {
    "a load, with rows in tiles": (lambda x, y: x.sin() + y.t(), (83, 601), (601, 83)),
    "a store": (lambda x, y: (x * y).mT.contiguous(), (3, 70, 101), (3, 70, 101)),
    "rows with statistics": (lambda x, y: F.layer_norm(x + y.mT, (130,)), (3, 45, 130), (3, 130, 45)),
    "a row in each lane": (lambda x, w: F.layer_norm(x.mT, (67,), w), (5, 67, 53), (67,)),
    "sums of columns": (lambda x, y: (x * y.t()).sum(0), (150, 300), (300, 150)),
    "a broadcast": (lambda x, y: x * y.t(), (2, 140, 130), (130, 140)),
    "overlapping windows": (lambda x, y: x * y.unfold(1, 17, 1).permute(1, 2, 0), (40, 17, 33), (33, 56)),
    "beside float64": (lambda x, y: x.double().exp() + y.t(), (90, 200), (200, 90)),
}


@pytest.fixture
def found():
    blocks, find = [], transposes.find_blocks
    with (
        uncached(),
        mock.patch.object(transposes, "find_blocks", lambda *args: blocks.append(find(*args)) or blocks[-1]),
    ):
        yield blocks


def test_a_chunk_of_a_tiled_fusion_has_blocks_too(found):
    def function(image, weight):
        return (image.permute(0, 2, 3, 1).contiguous().sin() @ weight).tanh()

    inputs = torch.randn(4, 32, 32, 64), torch.randn(32, 128)
    foregrad.kernel_times()
    compare(function(*inputs), strict(function, profile=True)(*inputs), rtol=1e-4, atol=1e-4)
    assert ["tiled_fusion" in row.kernel for row in foregrad.kernel_times()] == [True] and any(found)


@pytest.mark.parametrize("name", CASES)
def test_blocks(name, found):
    function, *shapes = CASES[name]
    compiled = strict(function)
    for count in (1, 3):
        with threads(count):
            check_against_eager(function, [leaf(*shape) for shape in shapes], compiled)
    assert any(found)


def test_sizes_that_vary_may_shrink_below_a_block(found):
    compiled = strict(lambda x, y: (x + y.mT).mT.contiguous(), dynamic=True)
    for rows, columns in (130, 300), (3, 700), (257, 5), (16, 256):
        x, y = torch.randn(2, rows, columns), torch.randn(2, columns, rows)
        with threads(3):
            assert torch.equal(compiled(x, y), x.mT + y)
    assert any(found)


def test_in_place(found):
    x, y = torch.randn(3, 500, 300), torch.randn(3, 300, 500)
    want = x + y.mT
    with threads(2):
        strict(lambda x, y: y.mT.add_(x))(x, y)
    assert torch.equal(y.mT, want)
    assert any(found)


@pytest.mark.parametrize("seed", range(6))
def test_any_permutation(seed, found):
    generator = random.Random(seed)
    shape = generator.sample([2, 3, *generator.choices([16, 19, 47, 64, 270], k=2)], 4)
    orders = [generator.sample(range(4), 4) for _ in range(3)]
    x, y, z = (torch.empty_permuted(shape, order, dtype=torch.int32).random_(1 << 20) for order in orders)
    with threads(generator.choice([1, 2, 5])):
        assert torch.equal(strict(lambda x, y, z: (x + y * z).contiguous())(x, y, z), x + y * z)


@pytest.mark.parametrize("step", [2, 3, 4])
def test_near_lanes(step):
    def function(x):
        parts = [x[:, start::step] * (start + 2) for start in range(step)]
        return torch.stack(parts[::-1], -1)

    for length in (5, 16, 37):
        check_against_eager(function, [leaf(9, length * step)], strict(function))
