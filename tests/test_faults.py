"""A failure of foregrad's own passes, or of the C compiler, does not stop training."""

import warnings

import pytest
import torch
from cache_workspace import Workspace
from oracle import ENTRIES, check_scenario, compare, leaf, sampled, strict

import foregrad
from foregrad import pipeline
from foregrad.plans import budgeted, plan

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.delenv("FOREGRAD_VERIFY")
    return Workspace(tmp_path, monkeypatch)


def faulty(*args):
    raise KeyError("lost")


def loss(x, weight):
    return (torch.nn.functional.layer_norm(x @ weight, [5]).tanh() ** 3).sum()


def derivatives(function, after_forward=lambda: None, order=1):
    torch.manual_seed(0)
    x, weight, results = leaf(4, 3), leaf(3, 5), []
    for _ in range(2):
        results.append(function(x, weight))
        after_forward()
        for remaining in reversed(range(order)):
            results += torch.autograd.grad(results[-1].square().sum(), (x, weight), create_graph=remaining > 0)
    return results


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(("module", "name"), [(pipeline, "decompose"), (plan, "divide"), (pipeline, "fuse")])
def test_a_fault_in_a_pass_falls_back_with_one_warning(entry, module, name, monkeypatch):
    monkeypatch.setattr(module, name, faulty)
    with pytest.warns(foregrad.FallbackWarning, match=r"(?s)test_faults.py:\d+ .*KeyError.*layer_norm") as caught:
        check_scenario(lambda wrap: derivatives(wrap(loss)), entry, fallback=True)
    assert len(caught) == 1


def test_without_fallback_it_is_an_error_with_its_cause(monkeypatch):
    monkeypatch.setattr(pipeline, "fuse", faulty)
    with pytest.raises(foregrad.ForegradError, match="foregrad itself failed") as caught:
        derivatives(strict(loss))
    assert isinstance(caught.value.__cause__, KeyError)


def test_verifying_lets_it_through(monkeypatch):
    monkeypatch.setattr(pipeline, "fuse", faulty)
    monkeypatch.setenv("FOREGRAD_VERIFY", "1")
    with pytest.raises(KeyError):
        derivatives(strict(loss, fallback=True))


@pytest.fixture(params=["pass", pytest.param("early pass", marks=pytest.mark.slow), "compiler"])
def break_builds(request, workspace, monkeypatch):
    if request.param == "pass":
        return lambda: monkeypatch.setattr(pipeline, "fuse", faulty)
    if request.param == "early pass":
        return lambda: [monkeypatch.setattr(module, "with_image_layouts", faulty) for module in (plan, pipeline)]
    broken = workspace.root / "broken"  # a script cannot be rewritten while a build is running it
    workspace.install_compiler(f'test -e "{broken}" && exit 1')
    return broken.touch


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.slow
def test_a_backward_goes_on_without_kernels(break_builds, order):
    with warnings.catch_warnings(record=True, action="always") as caught:
        got = derivatives(strict(loss, fallback=True), break_builds, order)
    compare(derivatives(loss, order=order), got)
    assert "Compiled" in got[0].grad_fn.name()
    assert [str(warning.message).split(".")[0] for warning in caught] == [
        "foregrad runs this backward on ATen from now on"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("budget", sampled(["1GiB", "min"], 1))
def test_and_does_so_under_a_budget(budget, monkeypatch):
    def deep(x, weight):
        for _ in range(4):
            x = (x.repeat(8, 1)[:256] @ weight).tanh() @ weight.t()
        return x.sum() / 256

    def break_passes():
        monkeypatch.setattr(pipeline, "fuse", faulty)
        monkeypatch.setattr(budgeted, "write_program", faulty)

    with pytest.warns(foregrad.FallbackWarning, match="on ATen from now on") as caught:
        got = derivatives(strict(deep, fallback=True, memory_budget=budget), break_passes)
    compare(derivatives(deep), got, rtol=1e-3, atol=1e-4)
    assert len(caught) == 1 and (got[0].grad_fn.runner.source.plan.memory is None) == (budget != "min")


def test_or_raises_where_that_is_not_allowed(break_builds):
    with pytest.raises(foregrad.ForegradError, match="failed"):
        derivatives(strict(loss), break_builds)
