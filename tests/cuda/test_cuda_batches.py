"""Kernels that do not depend on each other share a launch, and a whole step has a part that never changes."""

from unittest import mock

import pytest
import test_whole_step
import torch
import torch.nn.functional as F
from kernel_cases import BATCHED, check_against_eager
from oracle import compare, strict
from replay_cases import WHOLE_STEPS, run
from test_cuda_replay import FakeRecorder
from torch import nn

from foregrad.backends.cuda import batches
from foregrad.backends.gpu import replay

pytestmark = pytest.mark.slow


def launches_of(action, launched):
    before = len(launched)
    action()
    return len(launched) - before


@pytest.mark.parametrize("name", BATCHED)
def test_independent_kernels(launched, name):
    most, function, *makers = BATCHED[name]
    inputs, compiled = [make("cpu") for make in makers], strict(function)
    check_against_eager(function, inputs, compiled)
    assert 0 < launches_of(lambda: compiled(*inputs), launched) <= most


def test_an_optimizer_takes_a_few_launches_for_all_parameters(launched):
    def scenario(wrap):
        torch.manual_seed(0)
        parameters = [nn.Parameter(torch.randn(3 + number % 4, 50)) for number in range(150)]
        step = wrap(torch.optim.SGD(parameters, 0.1, momentum=0.9).step)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            count = launches_of(step, launched)
        return parameters, count

    (want, _), (got, count) = scenario(lambda step: step), scenario(strict)
    compare(want, got)
    assert count == 2  # their arguments do not fit into one


def test_the_casts_of_weights_and_of_their_gradients_are_gathered(launched):
    weights, x = [torch.randn(8 * n + 8, 8 * n, requires_grad=True) for n in range(1, 6)], torch.randn(4, 8).double()

    def function(x):
        for weight in weights:
            x = F.linear(x, weight.double())
        return x

    compiled, results = strict(function), []
    assert launches_of(lambda: results.append(compiled(x)), launched) == 1
    assert launches_of(lambda: results.append(torch.autograd.grad(results[0], weights, results[0])), launched) == 1
    compare((want := function(x), torch.autograd.grad(want, weights, want)), results)


def test_one_launch_has_few_codes(launched, monkeypatch):
    monkeypatch.setattr(batches, "MAX_CODES", 2)
    tensors = [torch.randn(size) for size in (3, 4, 4, 5, 6)]
    compare([x.sin() for x in tensors], strict(lambda *tensors: [x.sin() for x in tensors])(*tensors))
    assert len(launched) == 2


def test_an_input_is_overwritten_only_after_its_readers_have_run(launched):
    def function(a, b):
        total = a.t() @ b + a.sum()
        a.add_(b)
        b.copy_(b.flip(0) * a.mean())
        return total

    want, got = ([torch.arange(36.0).view(6, 6), torch.eye(6)] for _ in range(2))
    compare((function(*want), want), (strict(function)(*got), got))
    assert launched


def test_a_whole_step(launched):
    test_whole_step.follows_eager(test_whole_step.training())
    assert launched


@pytest.mark.parametrize("name", WHOLE_STEPS)
def test_a_whole_step_is_one_replay_while_its_learning_rate_changes(launched, name):
    with mock.patch.object(replay, "recorder_for", return_value=FakeRecorder()):
        counts = run(WHOLE_STEPS[name], "cpu")
    assert counts.is_settled and counts.replays == 3 and len(counts.recordings) == 1
