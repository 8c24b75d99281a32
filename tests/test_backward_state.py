"""Python that a direct trace runs in its backward reads what eager's would, when eager's would."""

import random
import threading
from types import SimpleNamespace

import pytest
import torch
from oracle import check_scenario, compiled_variants, leaf, strict
from torch import nn
from torch.utils.checkpoint import checkpoint

import foregrad


def reversal(state):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * -state.value

    return lambda x: Reverse.apply(x.sin()).cos()


def through_context(state):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, settings):
            ctx.settings = settings
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return torch.mul(gradient, ctx.settings.value), None

    return lambda x: Reverse.apply(x.sin(), state).cos()


def hooked(state):
    def function(x):
        (y := x.sin()).register_hook(lambda gradient: gradient / state.value)
        return y.cos()

    return function


def checkpointed(state, **options):
    return lambda x: checkpoint(lambda x: (x * state.value).sin(), x, **{"use_reentrant": False, **options}).cos()


READERS = [reversal, through_context, hooked, checkpointed]


@pytest.mark.parametrize("reader", READERS)
def test_a_number_that_changes_between_steps_is_taken_at_run_time(reader):
    def scenario(wrap):
        state, seen = SimpleNamespace(), []
        function = wrap(reader(state))
        for state.value in (0.5, 0.25, 2.5, 3.5):
            for tangent in (torch.randn(3), torch.ones(()).expand(3)):
                seen += torch.autograd.grad(function(x := leaf(3)), x, tangent)
            (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
            seen += torch.autograd.grad(slope.sum(), x)
        return seen

    with compiled_variants() as variants:
        check_scenario(scenario, "direct")
    assert len(variants) == 2


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("reader", READERS)
def test_a_change_between_forward_and_backward_is_seen_and_ends_in_eager(reader, create_graph):
    def scenario(wrap):
        state, seen = SimpleNamespace(value=0.5), []
        function = wrap(reader(state))
        for late in (0.5, 0.25, 2.5):
            y, state.value = function(x := leaf(3)), late
            seen += torch.autograd.grad(y.sum(), x, create_graph=create_graph)
        return seen

    with pytest.warns(foregrad.FallbackWarning, match="value, which changes between forward and backward"):
        check_scenario(scenario, "direct", fallback=True)


def test_the_backward_reads_the_objects_of_its_own_call():
    def function(x, settings):
        (y := x.sin()).register_hook(lambda gradient: gradient * settings("scale"))
        return y.cos()

    class Settings(SimpleNamespace):
        def __call__(self, name):
            return getattr(self, name)

    def scenario(wrap):
        run, first, second, x = wrap(function), Settings(scale=2), Settings(scale=2), leaf(3)
        results = run(x, first), run(x, second), run(x, second)
        first.scale = 5
        seen = [torch.autograd.grad(results[1].sum(), x)]
        second.scale = 7
        return seen + [torch.autograd.grad(y.sum(), x) for y in results[::2]]

    check_scenario(scenario, "direct")


def test_what_the_forward_stores_for_its_backward():
    def scenario(wrap):
        state, seen = SimpleNamespace(), []

        def function(x):
            state.mask, state.settings = x > 0, (settings := {"scale": 2})
            (y := x.sin()).register_hook(lambda gradient: gradient * state.mask * settings["scale"])
            return y.cos()

        function = wrap(function)
        for _ in range(3):
            seen += torch.autograd.grad(function(x := leaf(8)).sum(), x)
        y, _ = function(x), function(leaf(8))
        z = function(x)
        state.settings["scale"] = 3
        return seen, torch.autograd.grad(z.sum(), x), torch.autograd.grad(y.sum(), x)

    check_scenario(scenario, "direct")


@pytest.mark.parametrize("effect", ["append", "count", "print", "draw"])
def test_an_effect_in_the_backward_runs_eagerly(effect, capsys):
    def scenario(wrap):
        model, kept = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), []
        model.count = 0
        hooks = {
            "append": lambda module, inputs, outputs: kept.append(outputs[0]),
            "count": lambda *_: setattr(model, "count", model.count + 1),
            "print": lambda *_: print("backward"),
            "draw": lambda module, inputs, outputs: (inputs[0] * random.random(),),
        }
        model[1].register_full_backward_hook(hooks[effect])
        run = wrap(model)
        random.seed(0)
        for _ in range(3):
            run(torch.randn(2, 3)).sum().backward()
        return kept, model.count, capsys.readouterr().out, model[0].weight.grad

    with pytest.warns(foregrad.FallbackWarning):
        check_scenario(scenario, "direct", fallback=True)


def test_what_another_thread_appends_is_not_the_backwards_doing():
    log = []

    @torch.library.custom_op("backward_state_test::pause", mutates_args=())
    def pause(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @pause.register_fake
    def _(x):
        (thread := threading.Thread(target=log.append, args=("other",))).start()
        thread.join()
        return torch.empty_like(x)

    def function(x):
        log.append("function")
        (y := x * 2).register_hook(lambda gradient: pause(gradient))
        return y.sin().sum()

    strict(function)(x := leaf(3)).backward()
    torch.testing.assert_close(x.grad, 2 * (2 * x).cos())
    assert log.count("function") == 1 and "other" in log


def test_a_checkpoint_under_a_default_device():
    def scenario(compile):
        with torch.device("cpu"):
            x = leaf(5)
            compile(lambda x: checkpoint(lambda x: x.sin() * torch.ones(5), x, use_reentrant=False))(x).sum().backward()
        return x.grad

    check_scenario(scenario, "direct")
