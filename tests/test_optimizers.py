"""A compiled optimizer step follows eager's, fuses, and updates in place."""

from unittest import mock

import pytest
import torch
from oracle import as_eager, check_scenario, compiled_variants, everywhere, leaf, steps, strict

from foregrad import torch_compat

OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.1}),
    "momentum": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    "adamw": (torch.optim.AdamW, {"lr": 0.01}),
    "amsgrad": (torch.optim.Adam, {"lr": 0.01, "amsgrad": True, "weight_decay": 0.1}),
    "rmsprop": (torch.optim.RMSprop, {"momentum": 0.5, "centered": True}),
}
SHAPES = [(300, 70), (70,), (3, 5, 2, 2)]


def training(name, foreach, schedule=False):
    def scenario(wrap):
        parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in SHAPES]
        kind, settings = OPTIMIZERS[name]
        optimizer = kind(parameters, foreach=foreach, **settings)
        step = wrap(optimizer.step)
        for _ in range(12 if schedule else 4):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            versions = [parameter._version for parameter in parameters]
            step()
            assert all(parameter._version > version for parameter, version in zip(parameters, versions, strict=True))
            optimizer.param_groups[0]["lr"] *= 0.9 if schedule else 1
        return parameters, [list(state.values()) for state in optimizer.state.values()]

    return scenario


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_kernels_alone(name, foreach):
    last = steps(check_scenario(training(name, foreach), "dynamo")[-1])
    assert set(last) == {"kernel"}
    assert len(last) <= len(SHAPES) * (1 if OPTIMIZERS[name][0] is torch.optim.SGD else 2)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_a_scheduled_learning_rate_does_not_compile_again(name, foreach):
    with compiled_variants() as variants:
        check_scenario(training(name, foreach, schedule=True), "dynamo")
    assert len(variants) <= 2


@pytest.mark.cpu_only
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["momentum", "adamw"])
def test_a_step_allocates_nothing(name, foreach):
    torch.compiler.reset()
    parameter = torch.nn.Parameter(torch.randn(50, 20))
    parameter.grad = torch.randn(50, 20)
    kind, settings = OPTIMIZERS[name]
    step = strict(kind([parameter], foreach=foreach, **settings).step, "dynamo")
    with mock.patch.object(torch_compat, "empty_cpu", wraps=torch_compat.empty_cpu) as allocate:
        step()
        step()
        allocate.reset_mock()
        with compiled_variants() as variants:
            step()
    assert not variants
    assert not allocate.called


@as_eager
def test_updates_that_read_each_other_see_the_old_values(wrap):
    def function(a, b, c):
        old = a.clone()
        a.copy_(b * 2)
        b.copy_(old + 1)
        c.copy_(c.t() - 1)
        return old * 3

    tensors = [torch.randn(40, 40) for _ in range(3)]
    return wrap(function)(*tensors), tensors


@everywhere
def test_counters_are_read_before_and_after_they_change(wrap):
    def function(x, count, other):
        old = count.clone()
        count.add_(other)
        other.copy_(old)
        return (x * count.clone() + old).sin(), count.clone(), other[None]

    x, counters, compiled = leaf(5, 7), (torch.tensor(1.0), torch.tensor(3.0)), wrap(function)
    results = [compiled(x, *counters) for _ in range(3)]
    sum(own[0] for own in results).sum().backward()
    return results, counters, x.grad


@as_eager
def test_foreach_operators_are_differentiable(wrap):
    def function(a, b):
        scaled = torch._foreach_mul([a, b], [2.0, 3.0])
        torch._foreach_addcmul_(scaled, [a, b], [a, b], 0.5)
        return torch._foreach_maximum(scaled, 0.0), torch._foreach_pow(2.0, scaled), torch._foreach_norm(scaled)

    a, b = leaf(3), leaf(2, 2)
    results = wrap(function)(a, b)
    return results, torch.autograd.grad(sum(item.sum() for group in results for item in group), (a, b))
