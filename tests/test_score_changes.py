"""Attention stays fused whatever is done to each score, and when its values have another size than its keys."""

import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import ENTRIES, check_scenario, compare, compiled_graphs, leaf, sampled, steps, strict, uncached
from test_attention import check_found, library_kernels, matmuls_in, operands, with_gradients
from torch.nn.attention import flex_attention as flex

from foregrad import pipeline
from foregrad.backends.cpu.library import attention
from foregrad.backends.cpu.library.instructions import matrix_instruction
from foregrad.ir.schedule import Kernel
from foregrad.passes.score_changes import UNBOUNDED, bound_of_changes
from foregrad.plans import plan, program_cache

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not matrix_instruction().beats_aten, reason="attention stays with ATen"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]
LOWEST = torch.finfo(torch.float32).min


def distances(scores):
    return torch.arange(scores.shape[-2])[:, None] - torch.arange(scores.shape[-1])


def per_head(scores):
    return torch.arange(1, scores.shape[1] + 1)[:, None, None] / 8


CHANGES = {
    "capped": lambda s: (s / 5).tanh() * 5,
    "alibi": lambda s: s / 4 - per_head(s) * distances(s).abs(),
    "temperature": lambda s: s * per_head(s),
    "clamped": lambda s: s.clamp(-2, 3),
    "squared": lambda s: F.relu(s / 8).square(),
    "local": lambda s: torch.where(distances(s) < 9, s, s.sigmoid()),
}
MASKS = {
    "none": lambda s: s,
    "added": lambda s: s + torch.where(distances(s) < 0, LOWEST, 0.0),
    "filled": lambda s: s.masked_fill((distances(s) < 0) | (distances(s) > 70), -math.inf),
}


def attention_with(*changes, dropout=0.0):
    def attend(query, key, value):
        scores = query @ key.mT
        for change in changes:
            scores = change(scores)
        return torch.dropout(scores.softmax(-1), dropout, True) @ value

    return attend


def with_value_size(tensors, size):
    return [*tensors[:2], *(torch.randn(*tensor.shape[:3], size) for tensor in tensors[2:])]


@pytest.mark.parametrize("name", sampled(CHANGES, 3))
def test_each_change(name):
    check_found(attention_with(CHANGES[name], MASKS["added"]), operands(150, 150))


@pytest.mark.parametrize("seed", sampled(range(5), 2))
def test_random_changes_masks_and_sizes(seed):
    chance = random.Random(seed)
    changes = [*chance.sample([*CHANGES.values()], 2), chance.choice([*MASKS.values()])]
    length, (batch, heads) = chance.choice([7, 64, 90, 200]), chance.choices([1, 2, 3], k=2)
    tensors = with_value_size(operands(length, length + 3, 16, batch, heads), chance.choice([5, 16, 40]))
    attend = attention_with(*changes, dropout=chance.choice([0, 0.2]))
    check_found(attend, tensors, entry=chance.choice(ENTRIES), dynamic=chance.choice([None, True]))


@pytest.mark.parametrize("size", sampled([24, 8, 130], 1))
def test_values_of_another_size(size):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    check_found(attend, with_value_size(operands(100, 100), size))


def test_a_bias_inside_the_first_matmul():
    def attend(query, key, value, bias):
        scores = bias.baddbmm(query.flatten(0, 1), key.flatten(0, 1).mT, alpha=0.25).unflatten(0, (2, 2))
        return MASKS["added"](scores).softmax(-1) @ value

    check_found(attend, operands(80, 80), torch.randn(4, 1, 80))


def test_a_learned_bias_under_a_mask():
    def scenario(compile):
        *inputs, gradient = operands(90, 90)
        inputs = [tensor.requires_grad_() for tensor in (*inputs, torch.randn(2, 90, 90))]
        attend = compile(lambda q, k, v, bias: attention_with(lambda s: s / 4 + bias, MASKS["filled"])(q, k, v))
        return torch.autograd.grad(attend(*inputs), inputs, gradient)

    with library_kernels():
        assert not matmuls_in(check_scenario(scenario, "direct"))


def bounds_in(function):
    with uncached(), mock.patch.object(attention, "bound_of_changes", wraps=bound_of_changes) as spy:
        check_found(function, operands(200, 200))
    return {bound_of_changes(*call.args) for call in spy.call_args_list}


def test_hidden_tiles_are_skipped_only_where_that_is_exact():
    assert bounds_in(attention_with(CHANGES["capped"], MASKS["added"])) == {(0, 5)}
    assert bounds_in(attention_with(CHANGES["alibi"], MASKS["filled"])) == {UNBOUNDED}
    # It is NaN where the mask hides it, which a sum keeps and a derivative spreads.
    assert bounds_in(attention_with(lambda s: s * (distances(s) + 70.0).sqrt() / 64, MASKS["added"])) == {None}
    assert None in bounds_in(attention_with(lambda s: s * (distances(s) + 70.0).sqrt() / 64, MASKS["filled"]))


@pytest.mark.parametrize("change", [lambda s: s, lambda s: s + 300 * per_head(s) * 8])
def test_large_scores_hide_no_tile_that_is_not_filled(change):
    tensors = operands(150, 150)
    tensors[0][..., 0], tensors[1][..., 0] = 16, 16  # which adds 256 to every score
    attend = attention_with(change, MASKS["filled"])
    with library_kernels():
        compare(with_gradients(attend, tensors), with_gradients(strict(attend), tensors), rtol=1e-3, atol=3e-3)


def test_a_change_that_is_not_pointwise_is_left_alone():
    attend, tensors = attention_with(lambda s: s / s.std(-1, keepdim=True)), operands(20, 20)
    with library_kernels([]):
        check_scenario(lambda compile: with_gradients(compile(attend), tensors), "direct")


def test_with_no_kernels():
    attend, tensors = attention_with(CHANGES["capped"], CHANGES["alibi"], MASKS["filled"]), operands(30, 30)
    with (
        uncached(),
        mock.patch.object(program_cache.ProgramCache, "put"),
        mock.patch.object(plan.Program, "encoded"),
        mock.patch.object(plan, "program_of", side_effect=lambda graph, *_: pipeline.aten_program(graph)) as spy,
    ):
        compare(with_gradients(attend, tensors), with_gradients(strict(attend), tensors))
    assert [sum("changes" in node.kwargs for node in call.args[0].nodes) for call in spy.call_args_list] == [1, 1]


def test_flex_attention_stores_no_scores():
    length, slopes = 1024, torch.rand(2) / 64
    mask = flex.create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < 100), None, None, length, length, "cpu")

    def attend(query, key, value):
        return flex.flex_attention(
            query, key, value, lambda s, b, h, q, k: 5 * (s / 5).tanh() - slopes[h] * (q - k), mask
        )

    def by_hand(query, key, value):
        scores = CHANGES["capped"](query @ key.mT / 4) - slopes[:, None, None] * (apart := distances(query @ key.mT))
        return scores.masked_fill((apart < 0) | (apart >= 100), -math.inf).softmax(-1) @ value

    tensors = operands(length, length, batch=1)
    with library_kernels(), compiled_graphs() as graphs:
        compare(with_gradients(by_hand, tensors), with_gradients(strict(attend), tensors))
    stored = [
        v
        for graph in graphs
        for call in graph.calls
        for v in (call.stored if isinstance(call, Kernel) else call.results)
    ]
    assert max(value.type.numel for value in stored) < length * length


def with_sinks(query, key, value, sinks, mask, is_shifted, dropout):
    scores = MASKS[mask](query @ key.mT * 0.3)
    wide = torch.cat([scores, sinks.reshape(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    wide = wide - wide.max(-1, keepdim=True).values if is_shifted else wide
    return F.dropout(wide.softmax(-1)[..., :-1], dropout) @ value


@pytest.mark.parametrize(
    ("mask", "is_shifted", "dropout", "entry", "dynamic"),
    [("added", True, 0.1, "direct", None), ("filled", False, 0, "dynamo", None), ("none", True, 0, "direct", True)],
)
def test_sinks(mask, is_shifted, dropout, entry, dynamic):
    def scenario(compile):
        *inputs, gradient = operands(150, 70, heads=3)  # the last queries see no key under a fill
        inputs = [tensor.requires_grad_() for tensor in (*inputs, torch.tensor([-3.0, 0.5, 9]))]
        out = compile(lambda *given: with_sinks(*given, mask, is_shifted, dropout))(*inputs)
        return out, torch.autograd.grad(out, inputs, gradient)

    with library_kernels():
        graphs = check_scenario(scenario, entry, dynamic=dynamic)
    assert not [op for graph in graphs for op in steps(graph) if op == "prim.dot" or "sink" in op or "max" in op]


def test_sinks_that_are_not_finite_and_second_derivatives():
    def scenario(compile):
        inputs = [tensor.requires_grad_() for tensor in operands(150, 70, heads=4)[:3]]
        attend = compile(lambda *given: with_sinks(*given, "filled", True, 0))
        extreme = attend(*inputs, torch.tensor([-math.inf, math.inf, math.nan, 1]).requires_grad_())
        first = torch.autograd.grad(attend(*inputs, sinks := leaf(4)).sin().sum(), sinks, create_graph=True)
        return extreme, first, torch.autograd.grad(first[0].square().sum(), [*inputs, sinks])

    check_scenario(scenario, "direct", rtol=1e-3, atol=1e-3)
