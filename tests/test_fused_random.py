"""`options={"random": "fused"}`. The seeds are fixed, so each statistical test has one outcome."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from oracle import ENTRIES, compiled_graphs, leaf, steps, strict
from scipy import stats
from torch.utils.checkpoint import checkpoint

COUNT, SIGNIFICANCE = 200_000, 1e-3


def fused(function, entry="direct", **settings):
    return strict(function, entry, random="fused", **settings)


def philox(counter, stream, key):
    for _ in range(10):
        high, low = divmod(counter * 0xD256D193, 2**32)
        counter, stream, key = high ^ key ^ stream, low, (key + 0x9E3779B9) % 2**32
    return counter, stream


def test_the_numbers_are_philox():
    assert philox(0x243F6A88, 0x85A308D3, 0x13198A2E) == (0xDD7CE038, 0xF62A4C12)  # a known answer from Random123
    key, stream = (number % 2**32 for number in torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32).tolist())
    torch.manual_seed(0)
    expected = [philox(position, stream, key)[0] % 2**24 / 2**24 for position in range(37)]
    assert fused(lambda: torch.rand(37))().tolist() == expected


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (torch.rand_like, stats.uniform()),
        (lambda x: x.clone().uniform_(-2, 3), stats.uniform(-2, 5)),
        (torch.randn_like, stats.norm()),
        (lambda x: x.clone().normal_(1, 2), stats.norm(1, 2)),
    ],
)
def test_distribution(draw, distribution):
    with compiled_graphs() as graphs:
        numbers = fused(draw)(torch.empty(COUNT))
    assert steps(graphs[0]) == ["aten.randint.low", "kernel"]
    assert stats.kstest(numbers.cpu(), distribution.cdf).pvalue > SIGNIFICANCE


def test_dropout_keeps_its_share():
    kept = fused(lambda x: F.dropout(x, 0.3))(torch.ones(COUNT)).count_nonzero().item()
    assert stats.binomtest(kept, COUNT, 0.7).pvalue > SIGNIFICANCE


def test_draws_are_independent_between_elements_operators_kernels_and_calls():
    function = fused(lambda: (torch.rand(COUNT), torch.rand(COUNT), torch.rand(COUNT + 1)[:-1]))
    samples = [*function(), *function()]
    samples += [samples[0].roll(shift) for shift in (1, 16, 1024)]
    pairs = list(itertools.combinations(samples, 2))
    for a, b in pairs:
        cells = torch.bincount((a * 16).long() * 16 + (b * 16).long(), minlength=256)
        assert stats.chisquare(cells.cpu()).pvalue > SIGNIFICANCE / len(pairs)


def test_one_seed_gives_the_same_numbers_at_any_thread_count_and_with_symbolic_sizes():
    def draw(threads, dynamic):
        torch.set_num_threads(threads)
        torch.manual_seed(3)
        return fused(lambda x: F.dropout(x, 0.5) + torch.randn_like(x), dynamic=dynamic)(torch.ones(300, 1001))

    before = torch.get_num_threads()
    try:
        first, *others = [draw(threads, dynamic) for threads in (1, 2, 5) for dynamic in (False, True)]
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("region", [lambda body, x: body(x), lambda body, x: checkpoint(body, x, use_reentrant=False)])
def test_the_mask_is_drawn_again_and_not_saved(region, entry):
    torch.compiler.reset()
    x, identity, saved = leaf(64, 32), torch.eye(32), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = fused(lambda x: region(lambda h: F.dropout(h @ identity, 0.5), x), entry)(x)
    y.sum().backward()
    assert torch.equal(x.grad, (y != 0) * 2.0)
    assert all(tensor.numel() < x.numel() or tensor.is_set_to(x) for tensor in saved)  # a checkpoint saves its input


def test_an_unknown_choice_is_refused():
    with pytest.raises(ValueError, match="'eager' or 'fused'"):
        strict(torch.sin, random="fast")
