"""One compilation serves many sizes, and whatever it assumed of them is checked."""

import copy
import math

import pytest
import test_models
import torch
import torch.nn.functional as F
from oracle import ENTRIES, check_scenario, compare, compiled_graphs, compiled_variants, leaf, steps, strict

SHAPES = [(5, 6), (7, 18), (33, 4), (12, 40)]


def count_compilations(scenario, entry, dynamic=True):
    with compiled_variants() as variants:
        check_scenario(scenario, entry, dynamic=dynamic)
    return len(variants)


def over_shapes(function, shapes=SHAPES):
    def scenario(wrap):
        compiled, seen = wrap(function), []
        for shape in shapes:
            x = leaf(*shape)
            y = compiled(x)
            seen.append((y, y.stride(), torch.autograd.grad(y, x, torch.randn_like(y))))
        return seen

    return scenario


def writes(x):
    y = x * 2
    y[1:, 0] += x[:-1, 1]
    y[0] = 3
    return y.t_().unsqueeze_(0) + 1


FUNCTIONS = {
    "pointwise": lambda x: (x.sin() * x + 1).relu(),
    "reductions": lambda x: x.sum(0) * x.mean() + x.amax(1).sum() + x.var(0),
    "softmax": lambda x: x.softmax(0) + x.log_softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "products": lambda x: (x @ x.t())[None] @ x,
    "reshapes": lambda x: x.t().reshape(-1).view(x.shape[0], -1, 2).flip(2).flatten(1),
    "slices": lambda x: torch.cat([x[1:, : x.shape[1] // 2], x[:-1, x.shape[1] // 2 :] * 2], 1),
    "sizes_as_numbers": lambda x: x / x.shape[1] ** 0.5 + x.numel() + torch.arange(x.shape[1], device=x.device),
    "factories": lambda x: torch.ones(x.shape[0], x.shape[0]).tril() @ x + torch.full(x.shape, 2.0),
    "padding": lambda x: F.pad(x, (1, 2), value=3.0),
    "dropout": lambda x: F.dropout(x, 0.25) * x,
    "returned_view": lambda x: x[1:].t(),
    "writes": writes,
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_compilation_serves_every_size(name, entry):
    assert count_compilations(over_shapes(FUNCTIONS[name]), entry) == 1


@pytest.mark.parametrize("entry", ENTRIES)
def test_sizes_0_and_1_on_a_later_call(entry):
    shapes = [(5, 6), (1, 6), (4, 1), (0, 3), (7, 2), (1, 9)]
    assert count_compilations(over_shapes(lambda x: x.squeeze(0).cos().sum(-1) + x.sum(), shapes), entry) == 4


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_branch_on_a_size_is_guarded(entry):
    assert count_compilations(over_shapes(lambda x: x * 2 if x.shape[0] > 10 else x.sin()), entry) == 2


def test_sizes_that_were_equal_need_not_stay_so():
    def scenario(wrap):
        add = wrap(lambda a, b: a.sum(0) + b)
        return [add(leaf(a, b), leaf(c)) for a, b, c in [(4, 4, 4), (3, 5, 5), (6, 2, 2), (6, 2, 1)]]

    assert count_compilations(scenario, "direct") == 2
    add = strict(torch.add, fallback=True, dynamic=True)
    add(torch.ones(3), torch.ones(3))
    with pytest.raises(RuntimeError, match="must match"):
        add(torch.ones(3), torch.ones(4))


@pytest.mark.parametrize("entry", ENTRIES)
def test_inputs_and_tangents_in_other_layouts(entry):
    def scenario(wrap):
        function, seen = wrap(lambda x: x.cos() * 2), []
        for rows, columns in SHAPES:
            layouts = torch.randn(columns, rows).t(), torch.randn(rows, 50)[:, :columns]
            for x in layouts:
                y = function(x.requires_grad_())
                for tangent in (*layouts, torch.randn(columns).expand(rows, columns)):
                    seen.append((y, torch.autograd.grad(y, x, tangent, retain_graph=True)))
        return seen

    assert count_compilations(scenario, entry) == 2


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_pending_backward_keeps_its_own_sizes(entry):
    def scenario(wrap):
        function, inputs = wrap(lambda x: x.tanh().mean(0) ** 2), [leaf(*shape) for shape in SHAPES]
        firsts = torch.autograd.grad(sum(function(x).sum() for x in inputs), inputs, create_graph=True)
        return firsts, torch.autograd.grad(sum(first.square().sum() for first in firsts), inputs)

    assert count_compilations(scenario, entry) == 1


def test_written_inputs_are_checked_for_overlap_at_each_size():
    def scenario(wrap):
        function, memory = wrap(lambda a, b: a.add_(1) + b), torch.zeros(20)
        return [function(memory[:size], memory[5 : 5 + size]) for size in (3, 4, 8, 5)], memory

    assert count_compilations(scenario, "direct") == 2


def test_dynamo_makes_a_size_dynamic_once_it_has_changed():
    assert count_compilations(over_shapes(torch.sin, [(size, 3) for size in range(2, 9)]), "dynamo", None) == 2


def test_mark_dynamic():
    def scenario(wrap):
        function, inputs = wrap(lambda x: x.softmax(0)), [leaf(size, 3) for size in range(4, 9)]
        torch._dynamo.mark_dynamic(inputs[0], 0)
        return [*map(function, inputs)]

    assert count_compilations(scenario, "dynamo", None) == 1


@pytest.mark.parametrize("entry", ENTRIES)
def test_changing_numbers_neither_go_stale_nor_compile_again(entry):
    def scenario(wrap):
        function = wrap(lambda x, rate, count: ((x * rate).clamp(max=rate + 1)[:count] + count, count * 2))
        return [function(leaf(30), 0.1 * step, step + 2) for step in range(1, 12)]

    assert count_compilations(scenario, entry) == 1


def test_symbolic_arguments_look_like_plain_numbers():
    def scenario(wrap):
        function = wrap(lambda x, number: (x + 1 if isinstance(number, int) else x - 1) * number)
        return [function(leaf(3), number) for number in (2, 3, 2.0, 3.5)]

    assert count_compilations(scenario, "direct") == 2


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_returned_shape_follows_the_call(entry):
    def scenario(wrap):
        function = wrap(lambda x: (x + 1, x.shape, x.shape[0] * 2))
        return [function(leaf(*shape)) for shape in SHAPES]

    assert count_compilations(scenario, entry) == 1


def test_a_norm_is_still_one_kernel_each_way():
    x, weight = leaf(40, 24), torch.nn.Parameter(torch.ones(24))
    with compiled_graphs() as graphs:
        strict(lambda x: F.layer_norm(x, (24,), weight), dynamic=True)(x).backward(torch.ones(40, 24))
    assert [*map(steps, graphs)] == [["kernel"], ["kernel"]]


def check_lengths(model, batches, entry, dynamic):
    def scenario(wrap):
        own, seen = copy.deepcopy(model), []
        compiled = wrap(own)
        for batch in batches:
            loss = compiled(*batch)
            gradients = torch.autograd.grad(loss, list(own.parameters()))
            seen.append((loss, gradients, [buffer.clone() for buffer in own.buffers()]))
        return seen

    return count_compilations(scenario, entry, dynamic)


@pytest.mark.parametrize(
    ("entry", "dynamic", "compilations"), [pytest.param("dynamo", None, 2, marks=pytest.mark.long), ("direct", True, 1)]
)
@pytest.mark.slow
def test_llama_over_twenty_lengths(entry, dynamic, compilations):
    batches = [(torch.randint(99, (2, length)),) for length in range(11, 71, 3)]
    assert check_lengths(test_models.llama(False)[0], batches, entry, dynamic) == compilations


def test_convolutions_and_batch_norm_over_batch_sizes_and_resolutions():
    batches = [(torch.randn(size, 3, side, side), torch.randint(2, (size,))) for size, side in [(4, 32), (5, 48)]]
    model = test_models.resnet18(False)[0]
    model(*batches[0])  # its first call writes to its configuration, and so takes another path than later ones
    assert check_lengths(model, batches, "direct", True) == 1


@pytest.mark.parametrize("entry", ["direct", "fx"])
@pytest.mark.parametrize("rounded", [torch.sym_int, math.floor, math.ceil, round])
def test_a_size_that_is_rounded(rounded, entry):
    def function(x):
        return x.new_ones(rounded(x.shape[0] * 1.3)) * x.sum()

    compiled = strict(function, entry, dynamic=True)
    with compiled_variants() as variants:
        for size in (5, 6, 12):
            compare(function(x := leaf(size)), compiled(x))
    assert len(variants) == 1
