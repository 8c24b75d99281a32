"""Attention masks that are never built as tensors."""

import random

import pytest
import torch
import torch.nn.functional as F
from oracle import compare, compiled_graphs, leaf, sampled, strict
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from foregrad.backends.cpu.library.instructions import matrix_instruction
from foregrad.ir.sizes import evaluate
from foregrad.passes.masks import subgraph

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not matrix_instruction().beats_aten, reason="attention stays with ATen"),
]


@pytest.fixture(autouse=True)
def small_masks(monkeypatch):
    monkeypatch.setattr(subgraph, "MIN_SCORES", 1)
    monkeypatch.setattr(subgraph, "MIN_VARYING_SCORES", 1)


# Of the positions of queries and keys, and a number for each token, each shaped to broadcast.
PARTS = [
    lambda q, k, of_q, of_k: k <= q,
    lambda q, k, of_q, of_k: (q - k).abs() < 70,
    lambda q, k, of_q, of_k: of_q == of_k,
    lambda q, k, of_q, of_k: (k > q - 90) & (of_k < 3),
    lambda q, k, of_q, of_k: (q + k) % 3 != 0,
    lambda q, k, of_q, of_k: ~((of_q > 2) | (k >= q + 40)),
]


def flash(query, key, value, seen):
    return F.scaled_dot_product_attention(query, key, value, seen)


def with_slopes(query, key, value, seen):
    distance = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
    bias = torch.linspace(0.1, 0.01, query.shape[1])[:, None, None] * -distance.abs()
    return flash(query, key, value, bias.masked_fill(~seen, -torch.inf))


def filled(query, key, value, seen):
    return (query @ key.mT / 4).masked_fill(~seen, -1e9).softmax(-1) @ value


def with_dropout(query, key, value, seen):
    return F.scaled_dot_product_attention(query, key, value, seen, 0.2)


def observe(function, *inputs):
    torch.manual_seed(1)
    return (result := function(*inputs)), torch.autograd.grad(result.sin().sum(), inputs[:3])


def assert_no_mask(graphs, scores, spare=0):
    buffers = {buffer for graph in graphs for call in graph.calls for buffer in graph.buffers(call)}
    assert sum(evaluate(buffer.type.numel) >= scores for buffer in buffers) <= spare


def inputs_of(length):
    return *(leaf(2, 2, length, 16) for _ in range(3)), (torch.rand(2, length) < 0.015).cumsum(1)


def attention(form, *parts):
    def function(query, key, value, documents):
        at, numbers = torch.arange(query.shape[2]), documents[:, None]
        first, second = (part(at[:, None], at, numbers[..., None], numbers[:, :, None]) for part in parts)
        return form(query, key, value, first & second)

    return function


@pytest.mark.parametrize("seed", sampled(range(8), 3))
def test_random_masks(seed):
    choose, form = random.Random(seed).choice, [flash, with_slopes, filled, with_dropout][seed % 4]
    function, is_dynamic = attention(form, choose(PARTS), choose(PARTS)), seed >= 4
    compiled = strict(function, dynamic=is_dynamic)
    with compiled_graphs() as graphs:
        for length in 333, 333 - 77 * is_dynamic:
            inputs = inputs_of(length)
            compare(observe(function, *inputs), observe(compiled, *inputs), rtol=1e-3, atol=1e-4)
    assert_no_mask(graphs, 333 * 333, spare=3 * (form is with_dropout))  # dropout's own mask


@pytest.mark.parametrize("form", [flash, filled])
def test_a_hidden_nan_spreads_as_in_eager(form):
    function, inputs = attention(form, PARTS[0], PARTS[1]), inputs_of(200)
    compiled = strict(function)
    for tensor in inputs[:3]:
        tensor.detach()[1, 0, 190, 3] = torch.nan
        compare(observe(function, *inputs), observe(compiled, *inputs), rtol=1e-3, atol=1e-4)
        tensor.detach()[1, 0, 190, 3] = 0


def test_huge_integers_are_not_trusted_to_bound_a_block():
    def function(query, key, value, numbers):
        return flash(query, key, value, numbers[:, None] - numbers >= 0)

    *inputs, _ = inputs_of(200)
    numbers = torch.where(torch.arange(200) % 64 < 32, 2**62 + 5, 1) * torch.where(torch.arange(200) < 64, -1, 1)
    compare(observe(function, *inputs, numbers), observe(strict(function), *inputs, numbers), rtol=1e-3, atol=1e-4)


def test_flex_attention_with_a_mask_stores_no_scores():
    def window(batch, head, q, k):
        return (k <= q) & (q - k < 50)

    blocks, at, inputs = create_block_mask(window, None, None, 256, 256, "cpu"), torch.arange(256), inputs_of(256)[:3]
    with compiled_graphs() as graphs:
        got = observe(strict(lambda *heads: flex_attention(*heads, block_mask=blocks)), *inputs)
    compare(observe(lambda *heads: flash(*heads, window(0, 0, at[:, None], at)), *inputs), got, rtol=1e-3, atol=1e-4)
    assert_no_mask(graphs, 256 * 256)
