"""`foregrad.check` passes what is right, and finds faults that are planted in each stage."""

import copy
import re
import runpy
from unittest import mock

import pytest
import test_models
import torch
import torch.nn.functional as F
from kernel_cases import CASES
from oracle import ENTRIES, leaf, sampled, strict, uncached
from torch import nn

import foregrad
from foregrad.backends.cpu import kernels
from foregrad.backends.cpu.library.registry import RULES
from foregrad.inspect.float64_run import Expected, Float64Run, judge

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()


@pytest.fixture
def miscompile(monkeypatch):
    """Replaces one word in the C of every kernel."""
    render = kernels.generate

    def plant(right, wrong):
        def faulty(*args, **options):
            rendered = render(*args, **options)
            return rendered._replace(source=re.sub(rf"\b{right}", wrong, rendered.source))

        monkeypatch.setattr(kernels, "generate", faulty)

    with uncached():
        yield plant


def network(x, weight):
    hidden = F.dropout(x @ weight, 0.2).view(-1, 4)
    bent = hidden.tanh()
    waved = (bent * 3).sin()
    return waved.softmax(1).square().sum()


def mismatch(*args):
    with pytest.raises(foregrad.MismatchError) as caught:
        foregrad.check(*args)
    return str(caught.value)


@pytest.mark.parametrize("name", sampled(["gpt2", "resnet18", "assorted_layers"], 1))
@pytest.mark.slow
def test_models_pass(name, capsys):
    model, args = getattr(test_models, name)(dropout=True)
    foregrad.check(model, *args)
    assert f"gradients: {len([*model.parameters()])}" in capsys.readouterr().out


@pytest.mark.parametrize("name", [*CASES][::4])
def test_kernels_pass(name, capsys):
    function, *makers = CASES[name]
    foregrad.check(function, *(make("cpu") for make in makers))
    assert "agrees with eager" in capsys.readouterr().out


def test_autocast_and_float64_pass(capsys):
    with torch.autocast("cpu"):
        foregrad.check(network, leaf(16, 8), leaf(8, 8))
    foregrad.check(network, leaf(16, 8, dtype=torch.float64), leaf(8, 8, dtype=torch.float64))
    assert capsys.readouterr().out.count("outputs: 1, gradients: 2") == 2


def test_the_callers_graph_survives():
    x = leaf(4, 8)
    foregrad.check(network, hidden := x.exp(), leaf(8, 8))
    assert x.grad is None
    hidden.sum().backward()
    assert x.grad.equal(hidden)


@pytest.mark.parametrize("entry", [None, *ENTRIES, "dynamic"])
@pytest.mark.parametrize(
    ("right", "wrong", "line", "phase"),
    [("tanh_", "erf_", "bent = hidden.tanh()", "forward"), ("cos_", "cosh_", "waved = (bent * 3).sin()", "backward")],
)
@pytest.mark.slow
def test_a_faulty_kernel_is_named_and_reproduced(miscompile, entry, right, wrong, line, phase):
    miscompile(right, wrong)
    compiled = strict(network, dynamic=True) if entry == "dynamic" else strict(network, entry) if entry else network
    message = mismatch(compiled, leaf(16, 8), leaf(8, 8))
    assert "the gradient of args[1] is off by" in message and ("output is off" in message) == (phase == "forward")
    assert re.search(rf"test_comparison.py:\d+ .* differs: foregrad_\w+, in the {phase}.*\n +(.*)", message)[1] == line
    script = re.search("run (.*)", message)[1]
    with open(script) as file:
        assert "softmax" not in (text := file.read()) and f"aten.{right[:-1]}.default" in text
    with pytest.raises(foregrad.MismatchError):
        runpy.run_path(script)
    miscompile("nothing", "")
    runpy.run_path(script)


def test_a_fault_between_convolutions(miscompile):
    miscompile("tanh_", "erf_")
    model = nn.Sequential(nn.Conv2d(4, 16, 3), nn.Tanh(), nn.Conv2d(16, 4, 3))
    assert "the gradient of 0.weight" in (message := mismatch(model, torch.randn(2, 4, 9, 9)))
    assert "differs: foregrad_tanh" in message


def test_a_faulty_product(miscompile):
    def swapped(node, *args):
        return [node.with_inputs(dict(zip(node.inputs, node.inputs[::-1], strict=True)).get)]

    with mock.patch.dict(RULES, {"prim.dot": swapped}):
        assert re.search(r"differs: aten.mm.*\n +hidden = ", mismatch(network, leaf(8, 8), leaf(8, 8)))


def test_a_wrong_mutation(miscompile):
    def update(average, x):
        average.add_(x.tanh())

    miscompile("tanh_", "erf_")
    assert "what is written to args[0] is off" in mismatch(update, average := torch.zeros(9), torch.randn(9))
    assert not average.any()


def test_python_state_that_has_changed_passes(capsys):
    settings = {"scale": 2}
    compiled = strict(lambda x: x * settings["scale"])
    compiled(leaf(3))
    settings["scale"] = 3
    foregrad.check(compiled, leaf(3))
    assert "agrees with eager" in capsys.readouterr().out


def test_faults_before_the_kernels():
    compiled = foregrad.aot_function(torch.sin, decompositions={torch.ops.aten.sin.default: torch.tanh})
    assert "your own compiler or decompositions" in mismatch(compiled, leaf(3))
    assert 'random="fused"' in mismatch(strict(network, random="fused"), leaf(16, 8), leaf(8, 8))


def test_what_cannot_be_compiled_does_not_pass():
    with pytest.raises(foregrad.DataDependentError):
        foregrad.check(lambda x: x if x.sum() > 0 else -x, leaf(3))


def test_the_float64_run_is_eager_in_float64():
    def observe(model, x):
        torch.manual_seed(0)
        hidden = F.dropout(model(x), 0.5)
        hidden[:, :2].mul_(3).sin_()
        return [hidden, *torch.autograd.grad(hidden.square().sum(), [*model.parameters()]), model[1].running_var]

    model, x = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)), torch.randn(9, 6)
    wanted = observe(copy.deepcopy(model).double(), x.double())
    with Float64Run() as in_float64:
        found = observe(model, x)
    for want, got in zip(wanted, found, strict=True):
        torch.testing.assert_close(in_float64.expected(got).precise, want.detach(), rtol=1e-11, atol=1e-11)


def test_the_bound_follows_eagers_own_error():
    precise = torch.tensor([1.0, torch.inf, torch.nan], dtype=torch.float64)
    exact, rough = (Expected(precise.float() + error, precise) for error in (0, 1e-3))
    assert judge(precise.float() + 5e-3, exact).differs and not judge(precise.float() + 5e-3, rough).differs
    assert judge(precise.float() + 0.1, rough).differs
    for wrong in ([torch.nan, torch.inf, torch.nan], [1, -torch.inf, torch.nan], [1, torch.inf, 0]):
        assert judge(torch.tensor(wrong), rough).differs
