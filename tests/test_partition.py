import gc
import itertools
import math
import random
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import ENTRIES, check_scenario, compiled_graphs, leaf, steps, strict
from torch.utils.checkpoint import checkpoint

import foregrad
from foregrad.ir.graph import Phase
from foregrad.partition.min_cut import min_vertex_cut
from foregrad.plans import plan


def saved_by(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        function(*inputs)
    return [tensor for tensor in saved if tensor.numel()]


def double_cosine(a, b, c):
    return (a + b + c).cos().cos()


@pytest.mark.parametrize("seed", range(40))
def test_the_cut_is_the_cheapest_of_all(seed):
    choose, count = random.Random(seed), 9
    costs = [choose.choice([0, 1, 2, 5, 9, math.inf if at > 2 else 20]) for at in range(count)]
    edges = [(a, b) for a, b in itertools.combinations(range(count), 2) if b > 2 and choose.random() < 0.35]

    def price(cut):
        reached = {0, 1, 2} - {*cut}
        for a, b in edges:
            reached |= {b} if a in reached and b not in cut else set()
        return math.inf if reached & {2, 7, 8} else sum(costs[at] + 1 for at in cut)

    cuts = (cut for size in range(count) for cut in itertools.combinations(range(count), size))
    assert price(min_vertex_cut(costs, edges, [0, 1, 2], [2, 7, 8])) == min(map(price, cuts))


def test_min_cut_saves_one_tensor_where_eager_saves_two():
    inputs = leaf(64), leaf(64), leaf(64)
    (saved,) = saved_by(strict(double_cosine), *inputs)
    torch.testing.assert_close(saved, sum(inputs))
    assert len(saved_by(double_cosine, *inputs)) == 2


def test_default_partition_saves_what_eager_saves():
    inputs = leaf(64), leaf(64), leaf(64)
    function = foregrad.aot_function(
        double_cosine, partition_fn=foregrad.default_partition, options={"fallback": False}
    )
    assert len(saved_by(function, *inputs)) == len(saved_by(double_cosine, *inputs))
    torch.testing.assert_close(*(torch.autograd.grad(run(*inputs).sum(), inputs) for run in (function, double_cosine)))


def test_the_joint_graph_is_tagged_by_phase():
    with compiled_graphs(), mock.patch.object(plan, "divide", wraps=plan.divide) as divide:
        strict(torch.sin)(leaf(3))
    joint = divide.call_args.args[0]
    assert [(node.op, node.origin.phase) for node in joint.graph.nodes] == [
        ("prim.sin", Phase.FORWARD),
        ("prim.cos", Phase.BACKWARD),
        ("prim.mul", Phase.BACKWARD),
    ]


def test_a_dropout_mask_is_saved_as_bytes():
    (saved,) = saved_by(strict(lambda x: F.dropout(x, 0.5)), leaf(64))
    assert saved.dtype == torch.bool


def test_with_nothing_to_differentiate_nothing_is_saved():
    with compiled_graphs() as graphs:
        assert saved_by(strict(double_cosine), *torch.randn(3, 8)) == []
        with torch.no_grad():
            assert strict(double_cosine)(leaf(8), leaf(8), leaf(8)).grad_fn is None
    assert [len(graph.graph.outputs) for graph in graphs] == [1, 1]


@pytest.mark.parametrize("entry", ENTRIES)
def test_checkpoint_regions_are_computed_again(entry):
    def blocks(x, w):
        for _ in range(3):
            x = checkpoint(lambda h: (h @ w).sin() @ w.t(), x, use_reentrant=False)
        return x.sum()

    def scenario(wrap):
        x, w = leaf(5, 4, dtype=torch.float64), leaf(4, 9, dtype=torch.float64)
        function = wrap(blocks)
        wide = [tensor for tensor in saved_by(function, x, w) if tensor.shape == (5, 9)]
        return wide, torch.autograd.grad(function(x, w), (x, w))

    forward, backward = check_scenario(scenario, entry)
    assert steps(backward).count("prim.dot") == 2 * steps(forward).count("prim.dot") + 3


alive_when_called = []
saved_storages = []


@torch.library.custom_op("foregrad_tests::count_alive", mutates_args=())
def count_alive(x: torch.Tensor) -> torch.Tensor:
    alive_when_called.append(sum(storage() is not None for storage in saved_storages))
    return x.clone()


count_alive.register_fake(torch.empty_like)
count_alive.register_autograd(lambda ctx, gradient: count_alive(gradient))


@pytest.mark.parametrize("retain_graph", [False, True])
def test_saved_tensors_are_released_as_backward_goes(retain_graph):
    def layers(x):
        for _ in range(4):
            x = count_alive(x).cumsum(0).sin()
        return x.sum()

    def remember(tensor):
        if tensor.numel():
            saved_storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach()

    saved_storages.clear()
    with torch.autograd.graph.saved_tensors_hooks(remember, lambda tensor: tensor):
        loss = strict(layers)(leaf(8))
    gc.collect()
    alive_when_called.clear()
    loss.backward(retain_graph=retain_graph)
    assert alive_when_called == ([4, 4, 4, 4] if retain_graph else [3, 2, 1, 0])


@pytest.mark.parametrize(("rows", "columns", "count"), [(16, 10, 1), (64, 1000, 3)])
def test_small_values_are_saved_in_few_tensors(rows, columns, count):
    """The result, or else the matmul's and two numbers for each row."""
    x, weight, scales = torch.randn(rows, 8), leaf(8, columns), torch.randn(rows, columns)
    saved = saved_by(strict(lambda x, weight, scales: ((x @ weight).log_softmax(1) * scales).sum()), x, weight, scales)
    assert len([tensor for tensor in saved if tensor is not x and tensor is not scales]) == count
