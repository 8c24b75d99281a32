import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
from oracle import ENTRIES, check_scenario, leaf, strict
from torch.utils.checkpoint import checkpoint

import foregrad
from foregrad import torch_compat
from foregrad.jit import function as function_module


def branches(x):
    loss = x.sum()
    if loss > 10:
        return loss
    return -loss


def catches_errors(x):
    try:
        return x if x.sum() else -x
    except RuntimeError:
        return x


def seeds(x):
    torch.default_generator.manual_seed(0)
    return x + torch.rand(3)


def calls_backward(x):
    (y := x.square()).sum().backward(inputs=[y])
    return y.grad


def hooks_its_output(x):
    y = x * 2
    y.register_hook(torch.neg)
    return y


def writes_what_it_reads(x):
    y = x.detach().repeat(3, 1)
    return y.add_(y[:, :1])


REFUSED = {
    branches: "needs the value of a tensor",
    catches_errors: "needs the value of a tensor",
    seeds: "random number generator",
    calls_backward: "calls backward",
    hooks_its_output: "hook",
    writes_what_it_reads: "memory that it also reads",
}


@pytest.mark.parametrize("function", REFUSED)
def test_what_cannot_be_compiled_runs_eagerly_with_one_warning(function):
    def scenario(wrap):
        compiled = wrap(function)
        return [compiled(leaf(3)) for _ in range(3)]

    with pytest.warns(foregrad.FallbackWarning, match=REFUSED[function]) as caught:
        check_scenario(scenario, "direct", fallback=True)
    assert len(caught) == 1
    with pytest.raises(foregrad.ForegradError, match=REFUSED[function]):
        strict(function)(leaf(3))


def test_the_error_names_the_line_and_the_way_out():
    with pytest.raises(foregrad.DataDependentError) as caught:
        strict(branches)(torch.ones(3))
    place, code, remedy = str(caught.value).splitlines()
    assert place.startswith(f"{__file__}:{branches.__code__.co_firstlineno + 2} ")
    assert code == "    if loss > 10:"
    assert "torch.where" in remedy


def test_a_mistake_raises_what_eager_raises_and_does_not_warn():
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        warnings.simplefilter("error")
        strict(torch.mm, fallback=True)(torch.ones(2, 3), torch.ones(2, 3))
    assert not isinstance(caught.value, foregrad.ForegradError)


def test_a_gradient_through_the_history_of_an_input_falls_back():
    def scenario(wrap):
        x = leaf(3)
        return wrap(lambda x, u: torch.autograd.grad((u * x).sum(), x))(x, x.sin())

    with pytest.warns(foregrad.FallbackWarning, match="history"):
        check_scenario(scenario, "direct", fallback=True)


def test_a_refusal_inside_a_checkpoint_leaves_none_of_its_hooks_on():
    def inner(x):
        return x.sin() if x.cos().sum() > 0 else x.exp()

    def function(x):
        return checkpoint(lambda x: checkpoint(inner, x, use_reentrant=False), x, use_reentrant=False).tanh()

    with pytest.raises(foregrad.DataDependentError) as kept:
        strict(function)(leaf(3))
    assert kept.value and not torch_compat.has_saved_tensor_hooks()


def test_a_placeholder_that_escapes_explains_itself():
    log = []
    rules = {torch.ops.aten.sin.default: lambda x: log.append(x) or x.cos()}
    foregrad.aot_function(torch.sin, decompositions=rules)(torch.ones(2))
    with pytest.raises(foregrad.ForegradError, match="Return the tensor instead"):
        log[0] + 1


def test_endless_variants_end_in_eager():
    function = strict(lambda x, n: x[:n], fallback=True)
    with mock.patch.object(function_module, "MAX_VARIANTS", 3), pytest.warns(foregrad.FallbackWarning, match="3 times"):
        assert [len(function(torch.ones(9), n)) for n in range(6)] == list(range(6))


@pytest.mark.parametrize("entry", ENTRIES)
def test_without_a_c_compiler_the_warning_says_what_to_install(entry, monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.warns(foregrad.FallbackWarning, match="apt install gcc"):
        check_scenario(lambda wrap: wrap(lambda x: x.sin() + 1)(leaf(3)), entry, fallback=True)


@pytest.mark.slow
def test_the_backend_is_found_by_name_and_needs_none_of_the_stack_that_it_replaces():
    program = """
import torch
from unittest import mock
import torch._functorch.aot_autograd as theirs
x = torch.ones(3, requires_grad=True)
with mock.patch.object(theirs, "create_aot_state", side_effect=AssertionError):
    y = torch.compile(lambda x: x.sin().sum(), backend="foregrad", options={"fallback": False})(x)
    y.backward()
assert type(y.grad_fn).__module__.startswith(("foregrad", "torch.autograd")) and "Compiled" in y.grad_fn.name()
assert torch.allclose(x.grad, x.cos())
"""
    subprocess.run([sys.executable, "-c", program], check=True)
