"""Generated programs agree with eager. `make fuzz` runs 10,000 of each kind."""

import itertools
import os
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, reject, seed, settings
from oracle import compare, outcome, strict
from programs import at_other_sizes, pointwise_and_reductions, views_and_writes

from foregrad.errors import Unsupported
from foregrad.partition import strategies as partitioners

SEEDS, EXAMPLES = (range(20), 500) if os.environ.get("FOREGRAD_TEST_FULL") else (range(1), 60)
# A program that is refused for one of these reasons runs eagerly, and does not count as an example.
KNOWN_REFUSALS = (
    "memory that it also reads",
    "elements share memory",
    "an input that overlaps another",
    "modified by an inplace operation",
    "modified inplace",
    "its result has shape",  # an `out` that eager resizes, with a warning that it will stop doing so
    "a change of strides in place",
)


def for_all(programs, shard, check, examples=EXAMPLES):
    run = settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        # Shrinking can take minutes, which a run on a GPU does not have.
        phases=[Phase.generate] + [Phase.shrink] * (torch.get_default_device().type == "cpu"),
    )
    # With no fixed cost, these tiny tensors are saved as large ones would be.
    with mock.patch.object(partitioners, "TENSOR_COST", partitioners.TENSOR_COST * (shard % 2)):
        seed(shard)(run(given(programs)(lambda program: check(program))))()


def gradients(tensors, leaves):
    generator = torch.Generator().manual_seed(1)
    tensors = [tensor for tensor in tensors if tensor.grad_fn]
    draws = [torch.randint(-4, 5, tensor.shape, generator=generator, device="cpu") / 4 for tensor in tensors]
    tangents = [draw.to(tensor.device, tensor.dtype) for draw, tensor in zip(draws, tensors, strict=True)]
    return torch.autograd.grad(tensors, leaves, tangents, materialize_grads=True) if tensors else ()


def strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def observe_memory(program, wrap):
    function, arguments, leaves, scope = program.start()
    bases = [tensor for name, tensor in scope.items() if name.startswith("base")]
    tensors = [*wrap(function)(*arguments), *arguments, *bases]
    pairs = list(itertools.combinations(tensors, 2))
    seen = {
        "values": [tensor.detach().clone() for tensor in tensors],
        "layouts": [(strides(tensor), tensor.requires_grad) for tensor in tensors],
        "identical": [a is b for a, b in pairs],
        "shared": [
            a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() and a.numel() * b.numel() > 0
            for a, b in pairs
        ],
    }
    grads = outcome(lambda: gradients(tensors, leaves))
    tensors[0].detach().fill_(9)
    return seen | {"after a write": [tensor.detach() for tensor in tensors]}, grads


def check_memory(program, wrap=strict):
    want, want_grads = observe_memory(program, lambda function: function)
    try:
        got, got_grads = observe_memory(program, wrap)
    except Unsupported as error:
        if any(reason in str(error) for reason in KNOWN_REFUSALS):
            reject()
        raise
    compare(want, got)
    compare(want_grads, got_grads)


def observe_numbers(program, wrap, dtype=None):
    function, arguments, leaves, _ = program.start(dtype)
    results = wrap(function)(*arguments)
    return results, gradients(results, leaves)


def largest(tensor):
    return tensor.abs().nan_to_num(0, 0).max().item() if tensor.numel() else 0


def check_numbers(program, wrap=strict):
    results, grads = observe_numbers(program, lambda function: function)
    got_results, got_grads = observe_numbers(program, wrap)
    assert [strides(tensor) for tensor in got_results] == [strides(tensor) for tensor in results]
    truths = itertools.chain(*observe_numbers(program, lambda function: function, torch.float64))
    for want, got, truth in zip([*results, *grads], [*got_results, *got_grads], truths, strict=True):
        # Sums are taken in another order, so the bound follows the largest element and eager's own error.
        scale, eager_error = max(1, largest(truth)), largest(want - truth)
        compare(want, got, rtol=0, atol=4 * eager_error + 256 * torch.finfo(want.dtype).eps * scale)


@pytest.mark.parametrize("shard", SEEDS)
def test_views_writes_and_aliased_inputs(shard):
    for_all(views_and_writes(), shard, check_memory)


@pytest.mark.parametrize("shard", SEEDS)
def test_pointwise_work_broadcasts_and_reductions(shard):
    for_all(pointwise_and_reductions(), shard, check_numbers)


def with_one_dynamic_function(observe, check):
    def check_all(programs):
        compiled = strict(programs[0].start()[0], dynamic=True)
        for program in programs:
            try:
                observe(program, lambda function: function)
            except (RuntimeError, IndexError, ValueError):
                continue  # the program makes no sense at these sizes
            check(program, lambda function: compiled)

    return check_all


@pytest.mark.parametrize("shard", SEEDS)
def test_views_and_writes_with_symbolic_sizes(shard):
    check = with_one_dynamic_function(observe_memory, check_memory)
    for_all(at_other_sizes(views_and_writes()), shard, check, EXAMPLES // 3)


@pytest.mark.parametrize("shard", SEEDS)
def test_numbers_with_symbolic_sizes(shard):
    check = with_one_dynamic_function(observe_numbers, check_numbers)
    for_all(at_other_sizes(pointwise_and_reductions()), shard, check, EXAMPLES // 3)
