"""A program that catches an error and goes on sees what it would see in eager."""

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    ENTRIES,
    as_eager,
    check_scenario,
    compiled_graphs,
    compiled_variants,
    directly,
    outcome,
    steps,
    strict,
    uncached,
)
from torch import nn

import foregrad
from foregrad.passes import lifetimes

pytestmark = pytest.mark.cpu_only
GOOD, BAD = torch.tensor([0, 1, 2]), torch.tensor([0, 1, 99])
FAILURES = {
    "lookup": lambda x, ids: F.embedding(ids, x),
    "target": lambda x, ids: F.cross_entropy(x, ids),
    "division": lambda x, ids: 5 // (ids - 99),
    "assertion": lambda x, ids: (torch._assert_async(ids.max() < 3), x.sum())[1],
    "one_hot": lambda x, ids: F.one_hot(ids, 3),
    "cholesky": lambda x, ids: torch.linalg.cholesky((5 - ids).float().diag()),
}
calls: list[str] = []


@torch.library.custom_op("after_errors::note", mutates_args=())
def note(x: torch.Tensor, word: str) -> None:
    calls.append(word)
    if word == "check" and x.max() > 50:
        raise RuntimeError("too large")


note.register_fake(lambda x, word: None)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("failure", FAILURES)
def test_only_the_writes_before_the_error_are_made(failure, entry):
    def function(before, both, after, x, ids):
        before.add_(1)
        both.mul_(2)
        result = FAILURES[failure](x + both, ids)
        both.sub_(5)
        after.add_(1)
        return result

    def scenario(wrap):
        run, tensors, seen = wrap(function), [*map(torch.clone, torch.randn(3, 4))], []
        for ids in (BAD, GOOD, BAD):
            versions = [own._version for own in tensors]
            seen.append(outcome(lambda ids=ids: run(*tensors, torch.ones(3, 4), ids)))
            seen += [(own.clone(), own._version > old) for own, old in zip(tensors, versions, strict=True)]
        return seen

    check_scenario(scenario, entry)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.BatchNorm1d(4), nn.BatchNorm1d(4)

    def forward(self, x, labels):
        return F.cross_entropy(self.first(F.dropout(x)), labels) + self.second(F.dropout(x)).square().mean()


@as_eager
def test_a_training_loop_that_skips_a_bad_batch(wrap):
    model = Classifier()
    run = wrap(model)
    losses = [outcome(lambda labels=labels: run(torch.randn(3, 4), labels)) for labels in (GOOD, BAD, GOOD)]
    return losses, dict(model.named_buffers()), torch.rand(3)


@as_eager
def test_history_and_strides(wrap):
    def function(x, y, ids):
        x.mul_(3), y.t_()
        return x[ids]

    source, y = torch.ones(3, requires_grad=True), torch.zeros(2, 3)
    x = source * 2
    return outcome(lambda: wrap(function)(x, y, BAD)), y.shape, torch.autograd.grad(x.sum(), source)


@directly
def test_python_state(wrap):
    class Counting(nn.Module):
        def forward(self, ids):
            self.started, self.total = self.started + 1, self.total + 1
            result = torch.ones(3)[ids]
            self.finished += 1
            return result

    model = Counting()
    model.started, model.finished, model.total = 0, 0, torch.zeros(())
    run = wrap(model)
    return [outcome(lambda ids=ids: run(ids)) for ids in (GOOD, BAD, GOOD)], model.started, model.finished, model.total


@pytest.mark.parametrize("check", [False, True])
def test_effects_before_the_error_are_not_repeated(check):
    def function(count, ids):
        note(count, "first")
        count.add_(1)
        note(ids, "check" if check else "second")
        torch._assert_async(ids.max() < 3)
        note(count.add_(1), "last")

    def scenario(wrap):
        calls.clear()
        count = torch.zeros(2)
        return outcome(lambda: wrap(function)(count, BAD)), count, [word for word in calls if word != "check"]

    check_scenario(scenario, "direct")


@pytest.mark.parametrize("entry", [*ENTRIES, "fx", "stored"])
def test_work_whose_result_is_unused_still_raises(entry):
    def function(x, first, second, third, fourth):
        F.embedding(first, x), x.gather(1, second[:, None]), 5 // (third - 99)
        F.cross_entropy(x * 2, fourth)
        return x.sin()

    def scenario(wrap):
        run, x = wrap(function), torch.ones(3, 4, requires_grad=True)
        batches = ([(BAD if at == bad else GOOD).clone() for at in range(4)] for bad in range(5))
        results = [outcome(lambda ids=ids: run(x, *ids)) for ids in batches]
        return results, torch.autograd.grad(results[-1].sum(), x)

    check_scenario(scenario, entry)


def test_unused_work_that_cannot_fail_is_dropped():
    with compiled_graphs() as graphs:
        strict(lambda x, ids: (x @ x.T, ids.cumsum(0) // 2, x.sin())[-1])(torch.ones(3, 4), GOOD)
    assert [*map(steps, graphs)] == [["kernel"]]


def test_a_function_that_catches_the_error():
    def factor(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(matrix + torch.eye(2))

    def scenario(wrap):
        run = wrap(factor)
        return [run(torch.eye(2) * scale) for scale in (4, 0, 9, 0)]

    with pytest.warns(foregrad.FallbackWarning, match="raised") as caught:
        assert check_scenario(scenario, "direct", fallback=True)
    assert len(caught) == 1


def test_a_captured_graph_raises_with_its_inputs_unchanged():
    count, x = torch.zeros(8), torch.ones(3, 4)
    captured = foregrad.aot_capture(lambda count, x, ids: (count.add_(1), F.embedding(ids, x))[1], (count, x, GOOD))
    program = foregrad.aot_compile(captured)
    with pytest.raises(IndexError):
        program(count, x, BAD)
    assert not count.any()


def test_a_saved_program_raises_its_own_error(tmp_path):
    (lookup := strict(nn.Embedding(3, 4)))(GOOD)
    foregrad.save(lookup, tmp_path / "lookup.fg")
    with pytest.raises(IndexError):
        foregrad.load(tmp_path / "lookup.fg")(BAD)


def test_a_call_is_not_made_again_once_it_has_overwritten_an_input(monkeypatch):
    """As when an operator raises that is not known to."""
    monkeypatch.setattr(lifetimes, "may_give_up", lambda step: False)
    count = torch.zeros(8)
    with uncached(), pytest.raises(RuntimeError):
        strict(lambda count, ids: (torch._assert_async(count.add_(1).sum() > 100), ids)[1])(count, GOOD)
    assert count.eq(1).all()


def test_a_call_that_does_not_fail_still_writes_in_place():
    def function(average, x, labels):
        average.lerp_(x.flatten(), 0.1)
        return F.cross_entropy(x, labels)

    with compiled_variants() as variants:
        strict(function)(torch.zeros(12), torch.randn(3, 4), GOOD)
    (program,) = variants[0].made_from[1].programs
    assert [*program.overwritten] == [0]
