"""A branch on a tensor is compiled if one of its sides only raises."""

import pytest
import torch
from oracle import compare, compiled_graphs, leaf, steps, strict
from torch import distributions

import foregrad


def negated(x):
    if not (x > 0).all():
        raise ValueError(f"{x} is not positive")
    return x.log()


def plain(x):
    if (x <= 0).any():
        for position in range(2):
            message = "first" if x[position] <= 0 else "second"
        raise ValueError(message)
    return x.log()


def asserted(x):
    assert x.clamp(min=0).prod(), "zero"
    return x.log()


def in_the_else(x):
    if x.min() > 0:
        return x.log()
    raise ValueError("no")


def either(x):
    if x.isnan().any() or x.min() <= 0:
        raise ValueError("no")
    return x.log()


@pytest.mark.parametrize("function", [negated, plain, asserted, in_the_else, either])
def test_the_users_own_error_is_raised(function):
    compiled, good, bad = strict(function), torch.tensor([1.0, 2.0]), torch.tensor([1.0, -2.0])
    with pytest.raises((ValueError, AssertionError)) as want:
        function(bad)
    with compiled_graphs() as graphs:
        for _ in range(2):
            with pytest.raises(want.type) as got:
                compiled(bad)
            assert str(got.value).splitlines()[0] == str(want.value).splitlines()[0]
            compare(function(good), compiled(good))
    assert len(graphs) == 1


def test_a_branch_that_may_go_on_either_way_falls_back():
    def function(x):
        if x.sum() > 0:
            if x.dim() == 2:
                raise ValueError("no")
            x = x * 2
        return x + 1

    with pytest.warns(foregrad.FallbackWarning):
        compare(torch.full((2,), 3.0), foregrad.aot_function(function)(torch.ones(2)))


def test_a_check_that_the_function_catches():
    def function(x):
        try:
            return negated(x)
        except ValueError:
            return x * 0

    compiled = foregrad.aot_function(function)
    compare(torch.zeros(2), compiled(torch.ones(2)))
    with pytest.warns(foregrad.FallbackWarning):
        compare(torch.zeros(2), compiled(-torch.ones(2)))


@pytest.mark.parametrize(
    "make",
    [
        lambda p: distributions.Normal(p, p, validate_args=True),
        lambda p: distributions.Categorical(probs=p, validate_args=True),
        lambda p: distributions.Bernoulli(probs=p / 9, validate_args=True),
        lambda p: distributions.Independent(distributions.Laplace(p, p, validate_args=True), 1),
    ],
)
def test_distributions_check_their_arguments_before_any_update(make):
    def scenario(wrap):
        weight = leaf(4, 3)
        optimizer, seen = torch.optim.SGD([weight], 0.1), []

        @wrap
        def step(sign):
            policy = make(weight.sigmoid() + sign)
            action = policy.sample()
            (-policy.log_prob(action).mean() - policy.entropy().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()

        for shift in (0, 0, torch.nan, *[0] * 47):
            try:
                step(torch.full((3,), float(shift)))
            except ValueError as error:
                seen.append(str(error)[:30])
            seen.append(weight.detach().clone())
        assert len(seen) == 51
        return seen

    torch.manual_seed(0)
    want = scenario(lambda function: function)
    torch.manual_seed(0)
    with compiled_graphs() as graphs:
        compare(want, scenario(strict))
    assert len(graphs) == 1 and "aten._is_all_true.default" not in steps(graphs[0])
