"""Seeding, and generators other than the default one."""

import pytest
import torch
import torch.nn.functional as F
from oracle import check_scenario, compiled_variants, directly, leaf, outcome, strict
from torch.utils.checkpoint import checkpoint

import foregrad


def seeded(x, seed):
    before = torch.rand(3)
    torch.manual_seed(seed)
    return F.dropout(x, 0.5) + before


def forked(x, seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        noise = torch.randn(3)
    return x * noise + torch.rand(3)


def replayed(x, seed):
    state, first = torch.get_rng_state(), torch.rand(3)
    torch.set_rng_state(state)
    return x * first * torch.rand(3)


def with_a_new_generator(x, seed):
    generator = torch.Generator().manual_seed(seed)
    state, first = generator.get_state(), torch.randn(3, generator=generator)
    second = torch.randperm(3, generator=generator)
    return x[second] * first + torch.rand(3, generator=generator.set_state(state)) + torch.rand(3)


def seeded_in_a_checkpoint(x, seed):
    return checkpoint(lambda h: seeded(h, seed).sin(), x, use_reentrant=False)


def seeded_and_then_measured(x, seed):
    torch.manual_seed(seed)
    return x.repeat(9)[torch.rand(27) < 0.5].sum()


@pytest.mark.parametrize(
    "function", [seeded, forked, replayed, with_a_new_generator, seeded_in_a_checkpoint, seeded_and_then_measured]
)
def test_seeds_that_change(function):
    def scenario(wrap):
        step, x = wrap(function), leaf(3)
        results = (step(x, seed) for seed in (4, 4, 7, -3, 100))
        return [(y, torch.autograd.grad(y.sum(), x), torch.rand(2), torch.initial_seed()) for y in results]

    with compiled_variants() as variants:
        check_scenario(scenario, "direct", dynamic=True)
    assert len(variants) == 1


@directly
def test_a_generator_from_outside(wrap):
    def noisy(x, other):
        kept = torch.empty_like(x).bernoulli_(0.5, generator=held)
        chosen = torch.multinomial(x.softmax(0), 2, generator=other)
        counts = torch.poisson(x.detach().exp(), held)
        return x * kept + counts + torch.rand(6, generator=torch.default_generator), chosen

    held, other, x, step = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2), leaf(6), wrap(noisy)
    seen = []
    for number in range(4):
        y, chosen = step(x, other)
        seen += [y, chosen, torch.autograd.grad(y.sum(), x), torch.rand(2, generator=held), other.get_state()]
        held.manual_seed(number)
    return seen


@directly
def test_a_call_that_fails_leaves_a_generator_as_eager_does(wrap):
    generator = torch.Generator().manual_seed(3)
    step = wrap(lambda x, at: (x + torch.rand(3, generator=generator))[at] + torch.rand(1, generator=generator))
    return [(outcome(lambda at=at: step(torch.ones(3), torch.tensor([at]))), generator.get_state()) for at in (1, 5, 2)]


@pytest.mark.parametrize("function", [lambda: torch.Generator().manual_seed(1), lambda: torch.Generator().seed()])
def test_what_could_not_be_repeated_is_refused(function):
    with pytest.raises(foregrad.ForegradError, match="enerator"):
        strict(function)()
