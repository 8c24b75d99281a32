"""Python loops, which are rolled back up into scans."""

import random

import pytest
import torch
import torch.nn.functional as F
from oracle import ENTRIES, compare, compiled_graphs, leaf, sampled, strict
from test_scan import BODIES, check, loops_in

pytestmark = pytest.mark.slow


def by_appending(xs, weight):
    h, outputs = torch.zeros_like(xs[:, 0]), []
    for t in range(xs.shape[1]):
        outputs.append(h := (h @ weight + xs[:, t] @ weight.t()).tanh())
    return torch.stack(outputs, 1)


def by_writing(xs, weight):
    h, outputs = torch.zeros_like(xs[:, 0]), torch.zeros_like(xs)
    for t in reversed(range(xs.shape[1])):
        outputs[:, t] = h = (h @ weight).tanh() * xs[:, t]
    return outputs


def by_runge_kutta(xs, weight):
    def slope(y):
        return F.silu(y @ weight / 4)

    y = xs[:, 0]
    for _ in range(xs.shape[1]):
        first = slope(y)
        second = slope(y + 0.01 * first)
        y = y + 0.02 / 4 * (first + 2 * second + slope(y + 0.02 * second))
    return y


def one_way_and_back(xs, weight):
    there, back = by_appending(xs, weight), []
    h = xs.mean(1)
    for t in reversed(range(xs.shape[1])):
        back.insert(0, h := (h @ weight).sin() * xs[:, t])
    return there * torch.stack(back, 1)


def both_ways_at_once(xs, weight):
    h = g = xs[:, 0]
    there, back = [], []
    for t in range(xs.shape[1]):
        there.append(h := (h @ weight + xs[:, t]).tanh())
        back.append(g := (g @ weight).sin() * xs[:, -1 - t])
    return torch.stack(there, 1) * torch.stack(back[::-1], 1)


def with_noise(xs, weight):
    h = xs[:, 0]
    for t in range(xs.shape[1]):
        h = F.dropout((h @ weight + xs[:, t]).tanh(), 0.2) + 0.1 * torch.randn(h.shape)
    return h


def test_random_numbers_are_drawn_before_the_loop():
    inputs = leaf(8, 20, 6), leaf(6, 6)
    with compiled_graphs() as graphs:
        check(with_noise, strict(with_noise), inputs, inputs)
    assert [loop.ordered for loop in loops_in(graphs)] == [True, False, False]


@pytest.mark.parametrize("entry", sampled(ENTRIES, 1))
@pytest.mark.parametrize("function", [by_appending, by_writing, by_runge_kutta, one_way_and_back, both_ways_at_once])
def test_a_longer_loop_has_no_more_kernels(function, entry):
    counts = []
    for length in 20, 40:
        torch.compiler.reset()
        inputs = leaf(8, length, 6), (torch.randn(6, 6) / 3).requires_grad_()
        with compiled_graphs() as graphs:
            check(function, strict(function, entry), inputs, inputs)
        assert len(loops_in(graphs)) == (4 if function is one_way_and_back else 2)
        counts.append([len(graph.calls) for graph in graphs])
    assert counts[0] == counts[1]


@pytest.mark.parametrize("seed", sampled(range(8), 1))
def test_random_loops(seed):
    choose = random.Random(seed).choice
    first, second, third = (choose(BODIES) for _ in range(3))
    step = choose([lambda t: t, lambda t: -1 - t])
    odd, writes, weight = choose([None, 0, 3, 15]), choose([False, True]), (torch.randn(6, 6) / 3).requires_grad_()

    def function(h, xs):
        c, listed, written = torch.ones_like(h), [], torch.zeros_like(xs)
        for t in range(len(xs)):
            h, c = first(h, xs[t], weight).tanh(), second(c, h, weight).sin()
            h = h * 2 if t == odd else h
            listed.append(third(c, xs[step(t)], weight))
            if writes:
                written[step(t)] = listed[-1]
        return h, written if writes else torch.cat([item[None] for item in listed]), listed[5]

    inputs = leaf(batch := choose([1, 3, 8]), 6), leaf(16, batch, 6)
    with compiled_graphs() as graphs:
        check(function, strict(function), inputs, [*inputs, weight], order=1 + (seed == 1))
    names = {name for body in (first, second, third) for name in body.__code__.co_names}
    assert loops_in(graphs) or "cumsum" in names


@pytest.mark.parametrize(
    ("carried", "added", "size"),
    [(torch.int64, torch.float32, 0.4), (torch.bfloat16, torch.bfloat16, 0.1), (torch.float32, torch.float16, 4000)],
)
def test_a_total_is_rounded_in_each_trip(carried, added, size):
    def function(total, xs):
        for x in xs.unbind():
            total = (total + x.sum(1)).to(carried)
        return total

    inputs = torch.full((4,), 256, dtype=carried), torch.full((16, 4, 3), size, dtype=added)
    with compiled_graphs() as graphs:
        compare(function(*inputs), strict(function)(*inputs), rtol=0, atol=0)
    assert loops_in(graphs)


def test_a_whole_step_and_inference():
    def scenario(wrap):
        torch.manual_seed(0)
        xs, weight = torch.randn(8, 20, 6), (torch.randn(6, 6) / 3).requires_grad_()
        optimizer = torch.optim.SGD([weight], 0.1)

        def step():
            by_appending(xs, weight).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        wrap(step)()
        with torch.no_grad():
            return weight, wrap(by_runge_kutta)(xs, weight)

    with compiled_graphs() as graphs:
        compare(scenario(lambda function: function), scenario(strict))
    *training, inference = loops_in(graphs)
    assert len(training) == 2 and [value.type.shape for value in inference.results] == [(8, 6)]
