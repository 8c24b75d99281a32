"""Matmuls and kernels that run chunk by chunk."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import check_against_eager
from oracle import compiled_graphs, leaf, sampled, strict
from test_matmuls import threads

import foregrad
from foregrad.backends.cpu import tiled_fusion
from foregrad.backends.cpu.library.instructions import matrix_instruction

pytestmark = pytest.mark.skipif(not matrix_instruction().beats_aten, reason="matmuls stay with ATen")


@pytest.fixture
def formed():
    with compiled_graphs(), mock.patch.object(tiled_fusion, "TiledFusion", wraps=tiled_fusion.TiledFusion) as spy:
        yield spy.call_args_list


@pytest.fixture
def tiny_chunks(monkeypatch):
    for name, value in {"CHUNK_BYTES": 256, "MIN_ROWS": 2, "MIN_CHUNKS": 4, "MAX_WEIGHT_BYTES": 1600}.items():
        monkeypatch.setattr(tiled_fusion, name, value)


def layers(x, first, second, bias):
    return (F.layer_norm(F.linear(x, first, bias).tanh(), (64,), bias) @ second).square().mean()


def test_a_deep_batch_through_small_layers(formed):
    check_against_eager(layers, [leaf(4096, 24), leaf(64, 24), leaf(64, 40), leaf(64)], strict(layers))
    forward, backward = (call.args for call in formed)
    assert len(forward[0]) == 4 and len(backward[0]) == 6 and len(backward[2]) == 3


@pytest.mark.parametrize("count", [1, 3])
def test_rows_that_vary_or_have_no_divisor(formed, count):
    weights = [leaf(64, 24), leaf(64, 40), leaf(64)]
    with threads(count):
        check_against_eager(layers, [leaf(4099, 24), *weights], strict(layers))
        compiled = foregrad.compile(layers, fullgraph=True)
        for rows in (4000, 4100, 2, 3, 257, 9001):
            check_against_eager(layers, [leaf(rows, 24), *weights], compiled)
    assert [(call.args[1].is_even, len(call.args[0])) for call in formed] == [
        (is_even, length) for is_even in (False, True, False) for length in (4, 6)
    ]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_are_as_near_to_float64_as_in_eager(formed, count, dtype):
    inputs = [(x / 4).to(dtype) for x in (leaf(4096, 24), leaf(64, 24), leaf(64, 40), leaf(64))]
    wide = [x.double() for x in inputs]
    with threads(count):
        runs = (strict(layers), inputs), (layers, inputs), (layers, wide)
        for ours, eagers, exact in zip(*(torch.autograd.grad(run(*xs), xs) for run, xs in runs), strict=True):
            assert (ours - exact).norm() < 2 * (eagers - exact).norm()
    assert any(chunk.call.op.endswith("16") for chunk in matmuls_in(formed))
    assert any(chunk.totals for chunk in matmuls_in(formed)) == (dtype == torch.bfloat16)


def matmuls_in(formed):
    return [chunk for call in formed for chunk in call.args[0] if hasattr(chunk.call, "op")]


def test_sums_are_repeatable_on_any_number_of_threads(formed):
    inputs, compiled = [leaf(4096, 24), leaf(64, 24), leaf(64, 40), leaf(64)], strict(layers)
    for count in (1, 3):
        with threads(count):
            first, second = (torch.autograd.grad(compiled(*inputs), inputs) for _ in range(2))
            assert all(map(torch.equal, first, second))
            check_against_eager(layers, inputs, compiled)
    assert formed


def test_an_error_in_one_chunk_is_raised(formed):
    x, weight, labels = torch.randn(4096, 32), torch.randn(32, 64), torch.zeros(4096, dtype=torch.int64)
    labels[4000] = 64
    with pytest.raises(IndexError):
        strict(lambda x, weight, labels: F.cross_entropy(x @ weight, labels))(x, weight, labels)
    assert formed


def test_a_lookup_whose_rows_lie_along_the_outermost_axis(formed):
    """As T5's bias for relative positions does. A chunk of that gradient would have no row to add."""

    def function(x, first, second, table, buckets):
        bias = F.embedding(buckets, table).permute(2, 0, 1)
        return ((x @ first).sin() @ second).mean() + (x.view(8, 128, 128) + bias).softmax(2).square().mean()

    inputs = [leaf(2048, 64), leaf(64, 64), leaf(64, 64), leaf(32, 8), torch.randint(32, (128, 128))]
    check_against_eager(function, inputs, strict(function))
    assert formed


STEPS = [
    *["x @ w", "F.linear(x, w, b)", "torch.addmm(y, x, w)"] * 3,
    *("x.tanh() * y", "x.softmax(1)", "x.softmax(0)", "x - x.mean(0)", "x * y.mean()", "x + y.sum(0).sin()"),
    *("x * b + x.amax(0)", "x.flip(0)", "x[order] + y", "y.index_add(0, order, x)", "x + y[:1]", "x.triu(-9)"),
    *("torch.cat([x[:, 8:], y[:, :8]], 1)", "torch.cat([x[24:], y[:24]])", "x.T.contiguous().T", "x @ (y.T @ x / 48)"),
    *("(x.view(2, 24, 20) * y[:24]).view(48, 20)", "x.view(20, 48).softmax(1).view(48, 20)", "F.dropout(x, 0.3)"),
    *("x * (x @ w[:, :1])", "x @ w.cos()", "F.layer_norm(x, (20,), b, b)", "x.clone().mul_(y)"),
]


def random_program(seed, steps=STEPS, rows=48):
    draw = random.Random(seed)
    lines = [f"x, y = ({draw.choice(steps)}).contiguous(), {draw.choice('xy')}" for _ in range(6)]
    source = "\n    ".join(
        ["def f(x, y, w, b, order):", "x, y0 = (x @ w).sin(), y", *lines, "return x + y + y0, w.sum() * b"]
    )
    exec(source, scope := {"torch": torch, "F": F})
    weight = (torch.randn(20, 20) / 4).requires_grad_()
    return scope["f"], [leaf(rows, 20), leaf(rows, 20), weight, leaf(20), torch.randperm(rows)]


def seeded(function):
    def call(*inputs):
        torch.manual_seed(0)
        return function(*inputs)

    return call


def check_random_program(seed, wrap=strict):
    function, inputs = random_program(seed)
    check_against_eager(seeded(function), inputs, seeded(wrap(function)))


@pytest.mark.parametrize("seed", sampled(range(12), 5))
def test_random_programs(formed, tiny_chunks, seed):
    check_random_program(seed)
    assert formed


FOR_ANY_ROWS = [
    *(step for step in STEPS if "24" not in step and "view" not in step),
    *("x / len(x) + y", "torch.cat([x[1:], y[:1]])", "x * (x @ y.T).mean(1, True)", "x.sum(0) / len(y) ** 0.5 + y"),
]


@pytest.mark.parametrize("seed", sampled(range(6), 3))
def test_random_programs_with_rows_that_vary(formed, tiny_chunks, seed):
    compiled = strict(function := random_program(seed, FOR_ANY_ROWS)[0], dynamic=True)
    for rows in (50, 47, 3, 131):
        x, y, weight, bias, order = random_program(seed, rows=rows)[1]
        inputs = [x, y, *map(torch.nn.Parameter, (weight, bias)), order]  # whose sizes do not vary
        check_against_eager(seeded(function), inputs, seeded(compiled))
    assert formed and not any(isinstance(call.args[1].rows, int) for call in formed)
