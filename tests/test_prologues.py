"""Weights that are cast or dequantised for a matmul: computed as they are packed, and never saved."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from oracle import compare, compiled_graphs, steps, strict

import foregrad
from foregrad.backends.cpu.library.matmul import beats_aten
from foregrad.tensor_types import type_of

WEIGHTS = {
    "cast": lambda w, scale, dtype: w.to(dtype),
    "scaled_by_row": lambda w, scale, dtype: w.to(dtype) * scale.to(dtype)[:, None],
    "scaled_by_column": lambda w, scale, dtype: (w.t().to(dtype) * scale.to(dtype)).t(),
    "shifted": lambda w, scale, dtype: (w.to(dtype) - 1) * 0.5,
    "sliced": lambda w, scale, dtype: (w.to(dtype) * scale.to(dtype)[:, None])[3:-20, 5:],
}


def small_integers(*shape):
    """Their sums are exact."""
    return torch.randint(-2, 3, shape, dtype=torch.int8)


def elements(kernel):
    return math.prod(map(int, re.findall(r"\d+", kernel.partition("[")[2])))


def saved_bytes(call):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        call()
    return sum(sizes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "n", "k"), [*((name, 301, 533) for name in WEIGHTS), ("scaled_by_row", 256, 1040)])
def test_a_quantised_weight_is_never_whole(name, n, k, dtype):
    def function(x, w, scale, bias):
        weight = WEIGHTS[name](w, scale, dtype)
        return F.linear(x[:, : weight.shape[1]], weight, bias[: len(weight)]).relu()

    def step(function):
        y = function(x, w, scale, bias)
        return y, torch.autograd.grad(y, x, torch.ones_like(y))

    x, w = small_integers(37, k).to(dtype).requires_grad_(), small_integers(n, k)
    scale, bias = 2.0 ** small_integers(n), small_integers(n).to(dtype)
    compiled = strict(function, profile=True)
    assert saved_bytes(lambda: compiled(x, w, scale, bias)) < 1.7 * w.nbytes
    foregrad.kernel_times()
    compare(step(function), step(compiled), rtol=0, atol=0)
    large = [row for row in foregrad.kernel_times() if "matmul" not in row.kernel and elements(row.kernel) > n * k / 2]
    if beats_aten(type_of(x).dtype):
        assert [(row.phase, row.kernel.partition("[")[0]) for row in large] == [("forward", "foregrad_copy")]  # to save


@pytest.mark.parametrize("has_codebook", [False, True])
def test_four_bits_in_groups_are_saved_as_they_are(has_codebook):
    codebook = torch.randn(16)

    def function(x, packed, scales):
        codes = torch.stack([packed >> 4, packed & 15], -1).view(256, -1, 32)
        values = codebook[codes.long()] if has_codebook else codes.float() - 8
        return F.linear(x, (values * scales).view(256, -1)).sin()

    x = torch.randn(8, 512, requires_grad=True)
    inputs = x, torch.randint(256, (256, 256), dtype=torch.uint8), torch.rand(256, 16, 1) / 100
    want, got = ((y := call(*inputs), torch.autograd.grad(y.sum(), x)) for call in (function, strict(function)))
    compare(want, got)
    assert saved_bytes(lambda: strict(function)(*inputs)) < 2 * inputs[1].nbytes


def test_a_weight_that_changes_before_the_backward_is_used_as_it_was():
    def step(wrap):
        x, w = torch.ones(4, 256, requires_grad=True), torch.ones(256, 256, dtype=torch.int8)
        y = wrap(lambda x, w: F.linear(x, w * 0.5))(x, w)
        w.add_(1)
        return torch.autograd.grad(y.sum(), x)

    compare(step(lambda function: function), step(strict))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_shifts_by_operator_are_fused(dtype):
    def function(x, by):
        return x >> by, x << by, x >> 3, x << 7, x >> 70

    x, by = (torch.arange(-100, 100) * 3).to(dtype), (torch.arange(200) % 70 - 2).to(dtype)
    with compiled_graphs() as graphs:
        compare(function(x, by), strict(function)(x, by))
    assert {*steps(graphs[0])} == {"kernel"}
