"""Each test compiles a function twice over one cache, changes something in between, and expects today's result."""

from unittest import mock

import pytest
import torch
from cache_workspace import Child, Workspace, train
from oracle import compare, leaf, strict

import foregrad


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    return Workspace(tmp_path, monkeypatch)


def check(function, *inputs):
    def observe(run):
        result = run(*inputs)
        return result, torch.autograd.grad(result.sum(), inputs[0]) if result.requires_grad else None

    compare(observe(function), observe(strict(function)))


def test_an_equal_trace_is_not_lowered_again():
    def function(x, w):
        return (x @ w).softmax(1) * torch.tensor([1.0, float("inf"), -0.0]).clamp(max=2)

    check(function, leaf(2, 3), leaf(3, 3))
    with mock.patch("foregrad.pipeline.decompose", side_effect=AssertionError):
        check(function, leaf(2, 3), leaf(3, 3))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cached_forward_serves_backwards_that_are_not_cached(dynamic):
    def function(x):
        return torch.nn.functional.layer_norm(x.sin(), (5,)).exp()

    strict(function, dynamic=dynamic)(leaf(3, 5))
    x = leaf(7 if dynamic else 3, 5)

    def penalty_gradient(run):
        return torch.autograd.grad(torch.autograd.grad(run(x).sum(), x, create_graph=True)[0].square().sum(), x)

    compare(penalty_gradient(function), penalty_gradient(strict(function, dynamic=dynamic)), rtol=1e-3, atol=1e-3)


def test_a_custom_operators_body_and_derivative():
    for factor in (2, 3):

        @torch.library.custom_op("test_staleness::scale", mutates_args=())
        def scale(x: torch.Tensor) -> torch.Tensor:
            return x * factor  # noqa: B023

        scale.register_fake(torch.empty_like)
        scale.register_autograd(lambda ctx, gradient, factor=factor: gradient * factor)
        check(lambda x, scale=scale: scale(x).sin(), leaf(3))


def test_a_compiled_function_calls_an_operator_that_torch_has_defined_again():
    x, compiled = torch.randn(3), strict(lambda x: torch.ops.test_staleness.shift(x).sin())
    for amount in (2, 3):

        @torch.library.custom_op("test_staleness::shift", mutates_args=())
        def shift(x: torch.Tensor) -> torch.Tensor:
            return x + amount  # noqa: B023

        shift.register_fake(torch.empty_like)
        compare((x + amount).sin(), compiled(x))


def test_a_decomposition():
    x = torch.randn(3)
    for rule in (torch.cos, torch.tanh):
        rules = {torch.ops.aten.sin.default: rule}
        compare(rule(x), foregrad.aot_function(torch.sin, decompositions=rules, options={"fallback": False})(x))


def test_an_option():
    def draw(function):
        torch.manual_seed(0)
        return function(torch.ones(64))

    fused = draw(strict(torch.rand_like, random="fused"))
    compare(draw(torch.rand_like), draw(strict(torch.rand_like)))
    assert not torch.equal(fused, draw(torch.rand_like))


def test_autocast():
    for enabled in (False, True, False):
        with torch.autocast("cpu", enabled=enabled):
            check(lambda x: x @ x, leaf(3, 3))


def test_the_default_dtype():
    x = torch.tensor([2**24 + 1])
    try:
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            check(lambda x: x / 3, x)
            check(lambda x: x > 2.0**24, x)  # the trace is the same, but the comparison is made in the default dtype
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_constant():
    for number in (1, 1.0, 2.0, 0.0, -0.0):
        check(lambda x, number=number: 1 / (x * number) + 1 / torch.tensor([number, 1]), torch.ones(2))


@pytest.mark.slow
def test_the_compiler(workspace):
    assert Child(train).warnings() == Child(train).warnings() == []
    runs = workspace.runs
    workspace.install_compiler(preamble=": another version")
    assert Child(train).warnings() == [] and workspace.runs == 2 * runs > 0


def test_a_backward_is_not_paired_with_a_forward_that_saves_other_values(workspace):
    def function(*planes):
        return sum(planes).cos()

    def check_at(size):
        inputs = [leaf(*shape) for shape in [(size, size, 1), (size, 1, size), (1, size, size)] * 2]
        compare(
            *(torch.autograd.grad(run(*inputs).sum(), inputs) for run in (function, strict(function, dynamic=True)))
        )

    check_at(2)
    (forward,) = [path for path in workspace.kernels.glob("*.json") if b'"cut"' in path.read_bytes()]
    before = forward.read_bytes().split(b'"cut"')[1].split(b"]")[0]
    forward.unlink()
    check_at(40)
    assert forward.read_bytes().split(b'"cut"')[1].split(b"]")[0] != before


def test_traces_that_differ_only_in_a_late_node_of_a_common_kind():
    def repeated(last):
        def function(x, y):
            for _ in range(3):
                x, y = (x - y) * 0.0, y.sin()
            return last(x, y)

        return function

    for last in lambda x, y: x - y, lambda x, y: y - x, lambda x, y: 1 / (y * 0.0) + x, lambda x, y: 1 / (y * -0.0) + x:
        check(repeated(last), leaf(3), leaf(3))
