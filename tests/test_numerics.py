import math

import pytest
import torch
import torch.nn.functional as F
from oracle import as_eager, check_scenario, directly, leaf, outcome, strict
from torch.utils.checkpoint import checkpoint

SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 1e-40, 3e38]


@directly
def test_signed_zeros_survive(wrap):
    def function(x):
        return x * 0, x + 0, x - 0, 0 - x, -x, x * -0.0, x.abs(), x.round(), x.sqrt(), x.tanh(), x.relu(), x / math.inf

    results = wrap(function)(torch.tensor(SPECIAL))
    return results, [result.signbit() & ~result.isnan() for result in results]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_tail_gives_the_same_bits_as_the_body(dtype):
    function = strict(lambda x: (x.exp() * x.tanh() + x.erf() - x.sin()).sigmoid().log() / x)
    column = torch.randn(64, 1, dtype=dtype)
    results = function(column.repeat(1, 21)[:, :19])
    assert torch.equal(results, results[:, :1].expand(64, 19))


@pytest.mark.cpu_only
def test_near_overflow_every_element_is_as_in_atens_scalar_loop():
    def function(x):
        return x.sinh(), x.cosh(), x.fmod(1e-38), x % 1e-38

    strided = torch.full((128,), 89.0)[::2]
    torch.testing.assert_close(strict(function)(strided.contiguous()), function(strided), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_low_precision_operator_rounds_as_in_eager(dtype):
    def scenario(wrap):
        return wrap(lambda a, b: ((a * b + a) / 3 - b).float())(*(torch.randn(2, 1000) * 30).to(dtype))

    check_scenario(scenario, "direct", rtol=0, atol=0)


@directly
def test_type_promotion(wrap):
    def function(flags, small, large, half, scalar):
        mixed = flags + small, small * large, small / 2, small * 2.5, half * scalar, small + scalar, flags.sum()
        return *mixed, large > 2.5, half == 0.1, small * 100, torch.where(flags, small, half), large.to(torch.uint8)

    small, large = torch.tensor([-128, 3, 127], dtype=torch.int8), torch.tensor([2**62, 3, -7])
    half, scalar = torch.tensor([0.1, 2, 3], dtype=torch.bfloat16), torch.tensor(1.5, dtype=torch.float64)
    return wrap(function)(torch.tensor([True, False, True]), small, large, half, scalar)


@as_eager
def test_empty_and_zero_dimensional_tensors(wrap):
    def function(empty, scalar):
        return (empty * scalar).sum(0), empty.softmax(1), empty.mean(), scalar.softmax(0), scalar.sum(0).exp()

    inputs = leaf(0, 3), leaf()
    results = wrap(function)(*inputs)
    return results, torch.autograd.grad(results, inputs, [torch.ones_like(result) for result in results])


@directly
def test_sums_down_long_columns_and_variances_far_from_zero(wrap):
    x = torch.full((300_000, 16), 0.1)
    return wrap(lambda x, y: (x.sum(0), y.var(1), y.std()))(x, torch.randn(3, 5000) + 1e4)


@pytest.mark.cpu_only
@as_eager
def test_bad_targets_and_divisors_raise_and_leave_the_function_usable(wrap):
    loss, remainder, x = wrap(F.cross_entropy), wrap(lambda a, b: a % b), torch.randn(2, 5)
    losses = [outcome(lambda t=t: loss(x, torch.tensor([0, t]))) for t in (5, -1, 2**32, -100, 4)]
    return losses, [outcome(lambda b=b: remainder(torch.arange(-9, 10), torch.full((19,), b))) for b in (0, -4)]


@pytest.mark.slow
def test_more_than_two_to_the_31_elements():
    rows, width = 2**15 + 1, 2**16
    column = torch.zeros(rows, 1, dtype=torch.uint8)
    column[-1] = 7
    spread = strict(lambda column, row: column + row)(column, torch.ones(width, dtype=torch.uint8))
    assert spread[-1].tolist() == [8] * width and spread[-2, -1] == 1
    total, position = strict(lambda x: (x.sum(), x.argmax()))(spread)
    assert (total.item(), position.item()) == ((rows + 7) * width, 2**31)


@as_eager
def test_one_seed_gives_the_numbers_that_eager_draws(wrap):
    def function(x):
        torch.rand(5, device=x.device)  # unused, but it moves the stream
        noise = torch.randn_like(x) + torch.empty(4, 30).t().normal_() + torch.randperm(4, device=x.device)
        return F.dropout(x.t(), 0.3).t() * noise + F.dropout(x, 0.3) + torch.bernoulli(x.sigmoid())

    function, x = wrap(function), leaf(30, 4)
    first, second = function(x), function(x)
    return first, second, torch.autograd.grad(first.sum(), x), torch.rand(3)


@as_eager
def test_nested_checkpoints_never_draw_again(wrap):
    def inner(x):
        return F.dropout(x.sin(), 0.5) * torch.bernoulli(x.detach().sigmoid())

    def outer(x):
        return checkpoint(inner, F.dropout(x, 0.2), use_reentrant=False).exp()

    x = leaf(50)
    y = wrap(lambda x: checkpoint(outer, x, use_reentrant=False) * F.dropout(x))(x)
    return y, torch.autograd.grad(y.sum(), x), torch.rand(3)


@directly
def test_a_nan_keeps_its_sign(wrap):
    def function(x, given):
        filled = torch.full_like(x, -math.nan)
        return x.copysign(math.nan), x.copysign(-math.nan), x.copysign(filled), filled.signbit(), x.copysign(given)

    compiled, x = wrap(function), torch.randn(50)
    return [compiled(x, given) for given in (math.nan, -math.nan, math.nan)]


@directly
def test_a_nan_that_is_read_from_a_tensor_keeps_its_sign(wrap):
    compiled, x = wrap(lambda x, given: x.copysign(given.item())), torch.randn(50)
    return [compiled(x, torch.tensor(given)) for given in (math.nan, -math.nan, math.nan)]


@directly
def test_labels_may_be_bytes(wrap):
    x, labels = leaf(6, 200), torch.tensor([0, 156, 199, 3, 156, 7], dtype=torch.uint8)  # -100 would wrap to 156
    loss = wrap(F.cross_entropy)(x, labels)
    return loss, torch.autograd.grad(loss, x)
