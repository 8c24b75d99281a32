"""Sizes and numbers that depend on the data."""

import pytest
import torch
import torch.nn.functional as F
from oracle import ENTRIES, check_scenario, compiled_variants, leaf, strict

import foregrad


@pytest.fixture(autouse=True)
def whole_graphs():
    """Otherwise Dynamo splits the function at each of these operators."""
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        yield


def over_data(function, calls=6):
    def scenario(wrap):
        compiled, seen = wrap(function), []
        for _ in range(calls):
            x = leaf(40, 3)
            y = compiled(x)
            seen.append((y, torch.autograd.grad(y.sum(), x)))
        return seen, torch.rand(2)

    return scenario


def assigns(x):
    y, chosen = x * 2, x > 0
    y[chosen] = x[chosen].exp()
    y[x[:, 0] < 0] = x.mean()
    return y


FUNCTIONS = {
    "assignment": assigns,
    "mask": lambda x: x[x > 0].exp().mean(),
    "rows": lambda x: (x[x[:, 0] > 0] @ x[:3]).softmax(0) * x[x[:, 0] > 0],
    "nonzero": lambda x: x[(x[:, 1] > 0).nonzero()[:, 0]].sin(),
    "masked_select": lambda x: x.masked_select(x < 0.3) * 2,
    "unique": lambda x: x.sum() * torch.unique((x * 5).long()),
    "float_item": lambda x: x / (x.abs().max().item() + 1),
    "integer_item": lambda x: x[: (x[:, 0] > 0).sum().item()].cos(),
    "random_mask": lambda x: F.dropout(x[torch.rand(40) > 0.5], 0.5),
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_compilation_serves_all_data(name, entry):
    with compiled_variants() as variants:
        check_scenario(over_data(FUNCTIONS[name]), entry)
    assert len(variants) == 1


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_call_that_is_given_up_has_drawn_and_written_nothing(entry):
    def function(x, keep, counter):
        counter += 1
        return F.dropout(x, 0.5)[keep].sum(0) + torch.rand(3, device=x.device)

    def scenario(wrap):
        compiled, counter = wrap(function), torch.zeros(())
        results = [compiled(leaf(6, 3), torch.arange(6) < kept, counter) for kept in (3, 1, 0, 5, 1, 0, 2)]
        return results, counter

    with compiled_variants() as variants:
        check_scenario(scenario, entry)
    assert len(variants) == 3


def test_experts_take_as_many_rows_as_the_router_gives_them():
    def route(x):
        choice = x.argmax(1)
        groups = x[choice.argsort(stable=True)].split(torch.bincount(choice, minlength=3).tolist())
        return torch.cat([group.tanh() * (expert + 1) for expert, group in enumerate(groups)])

    with compiled_variants() as variants:
        check_scenario(over_data(route), "direct")
    assert len(variants) == 1


def test_a_branch_on_an_item_takes_each_side():
    check_scenario(over_data(lambda x: x * 2 if x.sum().item() > 0 else x.sin(), calls=10), "direct")


def test_a_returned_item_is_a_number():
    def scenario(wrap):
        function = wrap(lambda x: (x.sum().item(), x.argmax().item(), torch.equal(x, x.abs())))
        return [function(torch.arange(start, 4.0)[:3]) for start in (1, -1)]

    check_scenario(scenario, "direct")


def test_an_item_is_logged_in_every_call():
    def scenario(wrap):
        log = []
        function = wrap(lambda x: log.append(x.sum().item() / 2))
        for start in range(3):
            function(torch.arange(start, start + 3.0))
        return log

    check_scenario(scenario, "direct")


@pytest.mark.parametrize("use", [lambda total: str(float(total)), lambda total: f"{total.item()}"])
def test_a_float_that_python_needs_is_refused(use):
    with pytest.raises(foregrad.DataDependentError):
        strict(lambda x: (x, use(x.sum())))(torch.ones(3))


def test_assumptions_that_keep_failing_end_in_eager():
    def scenario(wrap):
        function = wrap(lambda x: sum(x[x > 0].unbind()))
        return [function(torch.arange(20.0) - start) for start in range(14)]

    with compiled_variants() as variants, pytest.warns(foregrad.FallbackWarning, match="keep changing"):
        check_scenario(scenario, "direct", fallback=True)
    assert len(variants) == 8
