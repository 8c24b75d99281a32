"""Attention on a GPU with computed masks and changed scores, in Triton's interpreter."""

import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from emulation import emulated
from interpretation import IS_FULL, interpreted
from oracle import compare, compiled_graphs, leaf, steps, strict, uncached
from test_computed_masks import PARTS, assert_no_mask, attention, filled, flash, observe, with_dropout, with_slopes
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint
from triton.runtime.interpreter import InterpreterBuilder

import foregrad
from foregrad.backends.gpu import attention as rule
from foregrad.backends.triton import attention as writer
from foregrad.backends.triton import launcher
from foregrad.passes.masks import subgraph

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::foregrad.FallbackWarning")]
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture(autouse=True)
def small_masks(monkeypatch):
    for module, name in (subgraph, "MIN_SCORES"), (subgraph, "MIN_VARYING_SCORES"), (rule, "MIN_SCORES"):
        monkeypatch.setattr(module, name, 1)


@pytest.fixture
def launched():
    with interpreted() as sources:
        yield sources


def with_triton(function, **options):
    return strict(function, gpu_backend="triton", **options)


def inputs_of(length, dtype=torch.float32, batch=1):
    heads = (torch.randn(batch, length, 2, 12).to(dtype).transpose(1, 2).requires_grad_() for _ in range(3))
    return *heads, (torch.rand(batch, length) < 0.015).cumsum(1)


def check(function, inputs, compiled=None, count=2):
    with compiled_graphs() as graphs:
        compare(observe(function, *inputs), observe(compiled or with_triton(function), *inputs), **CLOSE)
    assert sum("attention" in step for graph in graphs for step in steps(graph)) == count
    return graphs


def capped(query, key, value, seen):
    return ((query @ key.mT / 3).tanh() * 3 + torch.where(seen, 0, torch.finfo().min)).softmax(-1) @ value


@pytest.mark.parametrize("seed", range(30 if IS_FULL else 3))
def test_random_masks(launched, seed):
    choose, form = random.Random(seed).choice, [flash, capped, filled, with_slopes, with_dropout][seed % 5]
    function, is_dynamic = attention(form, choose(PARTS), choose(PARTS)), seed % 4 == 2

    def static_heads(query, key, value, documents):
        return function(*(x[..., :8] for x in (query, key, value)), documents)

    compiled = with_triton(static_heads, dynamic=is_dynamic)
    graphs = check(static_heads, inputs_of(201, batch=2), compiled)
    assert_no_mask(graphs, 201 * 201, spare=3 * (form is with_dropout))
    if is_dynamic:
        check(static_heads, inputs_of(140, batch=2), compiled, count=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32][: 1 + 2 * IS_FULL])
def test_it_compiles_for_both_makers_and_multiplies_in_the_operands_dtype(dtype):
    function, (*inputs, documents) = attention(flash, PARTS[0], PARTS[2]), inputs_of(130, dtype)
    with interpreted(compiles=True) as launched:
        got = observe(with_triton(function), *inputs, documents)
    want, exact = observe(function, *inputs, documents), observe(function, *(x.double() for x in inputs), documents)
    for ours, eagers, right in zip((got[0], *got[1]), (want[0], *want[1]), (exact[0], *exact[1]), strict=True):
        assert (ours.dtype, ours.stride()) == (eagers.dtype, eagers.stride())
        assert (ours - right).norm() < 2 * (eagers - right).norm()
    name = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}[dtype]
    assert sum(f"'in0': '*{name}'" in source for source in launched if "tl.dot" in source) == 5


def test_wide_heads_take_smaller_tiles(launched):
    check(attention(flash, PARTS[0], PARTS[1]), (*(leaf(1, 1, 200, 40) for _ in range(3)), torch.zeros(1, 200)))
    assert any("BLOCK = tl.constexpr(32)" in source for source in launched)


def test_hidden_tiles_are_skipped(launched):
    function = with_triton(attention(flash, PARTS[0], lambda q, k, *_: q - k < 64))
    with mock.patch("interpretation._create_dot", autospec=True, side_effect=InterpreterBuilder.create_dot) as dots:
        observe(function, *inputs_of(5 * 64))
    assert dots.call_count == 2 * (5 + 4) * (2 + 3 + 4)  # heads, tiles, and the matmuls of the three kernels


@pytest.mark.parametrize("form", [flash, filled][: 1 + IS_FULL])
def test_a_hidden_nan_spreads_as_in_eager(launched, form):
    function, inputs = attention(form, PARTS[0], PARTS[1]), inputs_of(200)
    compiled = with_triton(function)
    for tensor in inputs[:3]:
        tensor.detach()[0, 0, 190, 3] = torch.nan
        compare(observe(function, *inputs), observe(compiled, *inputs), **CLOSE)
        tensor.detach()[0, 0, 190, 3] = 0


@pytest.mark.parametrize("form", [flash, filled, capped])
def test_queries_that_see_no_key(launched, form):
    check(attention(form, PARTS[1], lambda q, k, *_: (q > 70) & (q < 150)), inputs_of(200))


def test_large_scores_outweigh_a_finite_mask(launched):
    def function(query, key, value, seen):
        return flash(query, key, value, torch.where(seen, 0, -2000.0))

    query, key, value, documents = inputs_of(200)
    query.detach()[0, 0, 3], key.detach()[0, 0, 190] = 30, 30
    check(attention(function, PARTS[0], PARTS[1]), (query, key, value, documents))


def test_a_mask_of_32_bits_is_not_rounded_to_the_operands_dtype(launched):
    def function(query, key, value, seen):
        return flash(query, key, value, seen * (300 + torch.arange(seen.shape[-1]) % 3 / 2))

    function, inputs = attention(function, PARTS[0], PARTS[0]), inputs_of(70, torch.bfloat16)
    compare(function(*inputs), with_triton(function)(*inputs), rtol=0.02, atol=0.02)
    assert any("tl.dot" in source for source in launched)


@pytest.mark.parametrize("form", [flash, capped][: 1 + IS_FULL])
def test_a_checkpoint_stores_no_scores_either(launched, form):
    def block(*operands):
        return checkpoint(lambda *given: form(*given).cos(), *operands, use_reentrant=False)

    assert_no_mask(check(attention(block, PARTS[0], PARTS[2]), inputs_of(130), count=3), 130 * 130)


def test_flex_attention_with_grouped_heads_and_a_learned_bias(launched):
    at, bias, slopes = torch.arange(100), leaf(4, 100, 100), torch.rand(4)
    blocks = create_block_mask(lambda b, h, q, k: k <= q, None, None, 100, 100, "cpu")

    def flexible(query, key, value):
        def change(score, b, h, q, k):
            return score + bias[h, q, k] + slopes[h] * (k - q)

        return flex_attention(query, key, value, change, blocks, enable_gqa=True)

    def plain(query, key, value):
        mask = (bias + slopes[:, None, None] * (at - at[:, None])).masked_fill(at > at[:, None], -math.inf)
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    inputs = leaf(1, 4, 100, 16), leaf(1, 2, 100, 16), leaf(1, 2, 100, 24)
    want, got = (torch.autograd.grad(f(*inputs).sin().sum(), (*inputs, bias)) for f in (plain, with_triton(flexible)))
    compare(want, got, **CLOSE)
    assert any("attention_forward" in source for source in launched)


def test_a_mask_that_is_passed_in_stays_with_torch(launched):
    graphs = check(flash, (*inputs_of(70)[:3], torch.rand(70, 70) < 0.5))
    assert not any("foregrad" in step for graph in graphs for step in steps(graph) if "attention" in step)


def test_the_cuda_backend_calls_it_between_its_own_kernels(launched):
    function = attention(flash, PARTS[0], PARTS[2])
    with emulated() as in_cuda:
        check(function, inputs_of(130), strict(function))
    assert in_cuda and launched and all("tl.dot" in source for source in launched)


def test_a_whole_step_with_a_number_that_varies_under_a_budget(launched):
    def scenario(wrap):
        torch.manual_seed(0)
        layer, x, at = torch.nn.Linear(8, 48), torch.randn(1, 130, 8), torch.arange(130)
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)

        @wrap
        def step(window):
            heads = layer(x).view(1, 130, 3, 2, 8).permute(2, 0, 3, 1, 4)
            flash(*heads, (at[:, None] - at).abs() < window).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        for window in 10, 70, 30:
            step(window)
        return layer.state_dict()

    compare(scenario(lambda f: f), scenario(lambda f: with_triton(f, dynamic=True, memory_budget="min")), **CLOSE)
    assert sum("def foregrad_attention_by_keys" in source for source in launched) == 3


def test_without_triton_it_stays_with_torch():
    function = attention(flash, PARTS[0], PARTS[2])
    with emulated(), uncached():
        assert not launcher.is_available()
        check(function, inputs_of(130), strict(function))


def test_aten_takes_over_from_a_wrong_kernel(launched):
    function, inputs = attention(capped, PARTS[0], PARTS[2]), inputs_of(130)
    text = writer._KERNELS.read_text().replace("result * shrink", "result").replace("of_k * KEY_FACTOR", "of_k * 1.01")
    with uncached(), mock.patch.object(writer, "_KERNELS", mock.Mock(read_text=lambda: text)):
        with pytest.warns(foregrad.FallbackWarning, match="foregrad_attention") as warnings:
            check(function, inputs, compiled := with_triton(function))
        compare(observe(function, *inputs), observe(compiled, *inputs), **CLOSE)
    assert len(warnings) == 2
