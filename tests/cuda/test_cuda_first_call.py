"""A graph's first call is checked against ATen, which takes over from a kernel that is wrong or will not start."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import CASES, check_against_eager
from oracle import compare, leaf, strict, uncached

import foregrad
from foregrad.backends.cuda import render
from foregrad.backends.gpu import first_call_check
from foregrad.native.cuda import driver


@pytest.fixture(autouse=True)
def compiled_anew():
    with uncached():
        yield


def train(wrap):
    def function(x, total):
        total.add_(x.detach().sum(0))
        return F.dropout(x.exp(), 0.5).cumsum(0).softmax(1)[:, 0].sum()

    torch.manual_seed(0)
    compiled, x, total = wrap(function), leaf(40, 30), torch.zeros(30)
    return [(loss := compiled(x, total), torch.autograd.grad(loss, x), total.clone()) for _ in range(3)]


def test_only_the_first_call_is_checked(launched):
    with mock.patch.object(first_call_check, "_is_close", wraps=first_call_check._is_close) as agrees:
        function, x = strict(lambda x: x.sin() * 2), torch.randn(9)
        for _ in range(3):
            compare(x.sin() * 2, function(x))
    assert (agrees.call_count, len(launched)) == (1, 3)


def test_a_wrong_kernel_is_caught_before_its_numbers_are_used(launched, monkeypatch):
    monkeypatch.setitem(render._LIBRARY, "exp", "expm1")
    with pytest.warns(foregrad.FallbackWarning, match="foregrad_.*exp.* gave other numbers") as warned:
        compare(train(lambda function: function), train(strict))
    assert len(warned) <= 2


def test_only_the_wrong_kernel_is_replaced(launched, monkeypatch):
    def function(x):
        return x.sin().cumsum(0).exp().cumsum(1).cos()

    monkeypatch.setitem(render._LIBRARY, "exp", "expm1")
    compiled, x = strict(function), torch.randn(4, 5)
    with pytest.warns(foregrad.FallbackWarning):
        for _ in range(3):
            compare(function(x), compiled(x))
    assert [sum(f"{name}f(" in source for source in launched) for name in ("sin", "expm1", "cos")] == [3, 1, 3]


@pytest.mark.parametrize("scale", [1, 2**-14, 2**-22])
def test_float16_gradients_that_are_hardly_representable_are_no_mismatch(launched, scale):
    def function(x, weight):
        return F.layer_norm(F.gelu(x) * x, (40,), weight).softmax(1)

    x, weight = leaf(60, 40, dtype=torch.float16), leaf(40, dtype=torch.float16)
    strict(function)(x, weight).backward((torch.randn(60, 40) * scale).half())
    assert launched and x.grad.isfinite().all()


def test_a_block_that_did_not_run_is_caught(launched):
    launch, x = driver.Queue.launch, torch.randn(200, 300)

    def skipping_a_block(queue, function, packing, grid, *rest):
        launch(queue, function, packing, (grid[0] - 1, *grid[1:]), *rest)

    with mock.patch.object(driver.Queue, "launch", skipping_a_block), pytest.warns(foregrad.FallbackWarning):
        compare(x.softmax(1), strict(lambda x: x.softmax(1))(x))


@pytest.mark.parametrize(
    "name", ["bfloat16", "integers", "argmax", "split batch norm", "max pool", "joined", "embedding", "index_add"]
)
def test_aten_does_all_the_work_if_nothing_can_be_launched(launched, name):
    function, *makers = CASES[name]
    inputs, compiled = [make("cpu") for make in makers], strict(function)
    refusal = foregrad.ForegradError("CUDA could not launch a kernel")
    with mock.patch.object(driver.Queue, "launch", side_effect=refusal), pytest.warns(match="could not launch"):
        check_against_eager(function, inputs, compiled)
    check_against_eager(function, inputs, compiled)
    assert not launched


def test_a_sum_that_cancels_is_no_mismatch(launched):
    x = torch.randn(3000, 40) * 100
    assert strict(lambda x: x.sum(0))(x - x.mean(0)).abs().max() < 0.1 and launched


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: x.gather(1, mask.sum(1, keepdim=True).long() - 1),
        lambda x, mask: x[0].index_select(0, ((x[:, 0] * 100).sigmoid() * 5).ceil().long()),
        lambda x, mask: x[0].index_add(0, ((x[:, 0] * 100).sigmoid() * 5).ceil().long(), x[:, 1]),
    ],
)
def test_an_index_that_the_disturbance_moves_out_of_range_is_no_error(launched, function):
    x, mask = torch.randn(60, 6), (torch.arange(6) <= torch.arange(60)[:, None] % 6).float()
    compare(function(x, mask), strict(function)(x, mask))
    assert launched


def test_a_check_that_runs_out_of_memory_is_left_out(launched, caplog):
    x = torch.randn(9)
    with mock.patch.object(first_call_check.Reference, "stores", side_effect=torch.OutOfMemoryError):
        compare(x.cos(), strict(torch.cos)(x))
        refusing = mock.patch.object(driver.Queue, "launch", side_effect=foregrad.ForegradError("refused"))
        with refusing, pytest.warns(match="refused"), pytest.raises(foregrad.ForegradError, match="lacks the memory"):
            strict(torch.cos)(x)
    assert "runs unchecked" in caplog.text
