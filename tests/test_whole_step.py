"""A function that calls `backward` and an optimizer is one program, and leaves everything as eager does."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from oracle import compare, compiled_graphs, compiled_variants, leaf, outcome, sampled, steps, strict
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import foregrad
from foregrad.ir.dot import matmul_of

pytestmark = pytest.mark.slow

STEPS = 50
OPTIMIZERS = {
    "sgd": lambda p, **how: optim.SGD(p, 0.1, **how),
    "momentum": lambda p, **how: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.01, **how),
    "dampened": lambda p, **how: optim.SGD(p, 0.01, momentum=0.5, dampening=0.2, maximize=True, **how),
    "amsgrad": lambda p, **how: optim.Adam(p, 0.01, amsgrad=True, weight_decay=0.1, **how),
    "adamw": lambda p, **how: optim.AdamW(p, 0.01, **how),
    "adagrad": lambda p, **how: optim.Adagrad(p, 0.05, lr_decay=0.1, weight_decay=0.01, **how),
    "rmsprop": lambda p, **how: optim.RMSprop(p, momentum=0.5, centered=True, **how),
}


def network():
    return nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4))


def batch():
    return torch.randn(8, 6), torch.randint(4, (8,))


def state_of(model, *optimizers):
    tensors = [(parameter, parameter.grad) for parameter in model.parameters()]
    return copy.deepcopy([tensors, [*model.buffers()], [optimizer.state_dict() for optimizer in optimizers]])


def follows_eager(scenario, variants=2, **tolerance):
    """By default one variant makes the optimizer's state, and one serves from then on."""
    torch.manual_seed(0)
    want = scenario(lambda function: function)
    torch.manual_seed(0)
    with compiled_variants() as made, compiled_graphs() as graphs:
        compare(want, scenario(strict), **tolerance)
    assert 0 < len(made) <= variants and len(graphs) == len(made)
    return graphs


def training(make_optimizer=OPTIMIZERS["adamw"], loss_of=F.cross_entropy, model_of=network, between=None):
    def scenario(wrap):
        model = model_of()
        optimizer, seen = make_optimizer(model.parameters()), []

        @wrap
        def step(x, y):
            loss = loss_of(model(x), y)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach(), norm

        for number in range(STEPS):
            seen += [step(*batch()), state_of(model, optimizer)]
            optimizer.param_groups[0]["lr"] *= 0.9 if number > 4 else 1
            if between:
                between(number, model, optimizer)
        return seen

    return scenario


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *((name, None) for name in OPTIMIZERS),
        *(pytest.param(name, "foreach", marks=[pytest.mark.long] * (at > 1)) for at, name in enumerate(OPTIMIZERS)),
        *((name, "fused") for name in OPTIMIZERS if name not in ("adagrad", "rmsprop")),
        pytest.param("adagrad", "fused", marks=pytest.mark.cpu_only),
    ],
)
def test_stock_optimizers(name, how):
    settings = {how: True} if how else {}
    graphs = follows_eager(training(lambda parameters: OPTIMIZERS[name](parameters, **settings)))
    assert {step for graph in graphs for step in steps(graph)} <= {"kernel", "prim.dot"}


@pytest.mark.parametrize("name", sampled(["Adadelta", "Adamax", "NAdam", "Adafactor", "Muon"], 2))
def test_other_optimizers(name):
    def make(parameters):
        return getattr(optim, name)([parameter for parameter in parameters if name != "Muon" or parameter.dim() == 2])

    tolerance = {"rtol": 0, "atol": 2e-3} if name == "Muon" else {}  # it computes in bfloat16
    follows_eager(training(make), 3, **tolerance)


def test_an_optimizer_of_the_users_own():
    class Lion(optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.01})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for parameter in group["params"]:
                    state = self.state[parameter]
                    mean = state.setdefault("mean", torch.zeros_like(parameter))
                    parameter.data.sub_(mean.lerp(parameter.grad, 0.1).tanh(), alpha=group["lr"])
                    mean.lerp_(parameter.grad, 0.01)

    follows_eager(training(Lion))


def test_eager_steps_and_state_dicts_in_between():
    def between(number, model, optimizer):
        if number == 3:
            model(batch()[0]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        if number == 6:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    follows_eager(training(between=between))


def test_counters_that_drift_apart():
    def between(number, model, optimizer):
        if number == 3:
            optimizer.state[model[0].bias]["step"] += 5

    follows_eager(training(between=between), 3)


def test_a_counter_too_large_to_advance():
    def scenario(wrap):
        count = torch.tensor(2.0**24 - 2)
        step = wrap(lambda x: x * (count.add_(1).item() - 2**24))
        return [step(torch.ones(2)) for _ in range(4)]

    follows_eager(scenario)


SCHEDULES = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 100),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.01, 100),
    "warm-up": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 100)),
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [20]),
    "in sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, 0.1, 1, 100), lr_scheduler.ExponentialLR(optimizer, 0.9)], [20]
    ),
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9),
}


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("name", sampled(SCHEDULES, 3))
def test_schedulers_and_groups(name, is_inside):
    torch.compile(torch.sin, backend="eager")  # Dynamo then wraps parts of every optimizer

    def scenario(wrap):
        model = network()
        groups = [{"params": model[0].parameters(), "weight_decay": 0}, {"params": model[3].parameters(), "lr": 0.02}]
        model[1].requires_grad_(False)
        scheduler, seen = SCHEDULES[name](optimizer := optim.AdamW(groups, 0.01)), []

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            if is_inside:
                scheduler.step()

        for _ in range(STEPS):
            step(*batch())
            if not is_inside:
                scheduler.step()
            seen += [state_of(model, optimizer), scheduler.get_last_lr()]
        return seen

    branches = {"one cycle": 1, "milestones": 1, "in sequence": 3}.get(name, 0)  # later, and with counters of their own
    follows_eager(scenario, 2 + branches * is_inside)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_accumulation_and_an_average_of_the_weights(set_to_none):
    def scenario(wrap):
        model, seen = network(), []
        model.unused, average = None, copy.deepcopy(model).requires_grad_(False)
        model.register_parameter("spare", nn.Parameter(torch.ones(3)))
        optimizer = optim.Adam(model.parameters())

        @wrap
        def step(x, y, updates):
            for rows in (slice(4), slice(4, 8)):
                (F.cross_entropy(model(x[rows]), y[rows]) / 2).backward()
            if updates:
                optimizer.step()
                optimizer.zero_grad(set_to_none)
                with torch.no_grad():
                    average[0].weight.lerp_(model[0].weight, 0.1)

        for number in range(STEPS):
            step(*batch(), number % 3 == 2)
            seen += [state_of(model, optimizer), state_of(average)]
        return seen

    follows_eager(scenario, 4)


def test_torchs_own_average_of_the_weights():
    def scenario(wrap):
        optimizer = optim.SGD((model := network()).parameters(), 0.1)
        average = optim.swa_utils.AveragedModel(model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.9))

        @wrap
        def step(x, y):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            average.update_parameters(model)

        return [(step(*batch()), state_of(average)) for _ in range(STEPS)]

    follows_eager(scenario)


def test_two_optimizers_and_two_backwards():
    def scenario(wrap):
        generator, critic = nn.Sequential(nn.Linear(3, 6), nn.Tanh()), network()
        optimizers = [optim.Adam(model.parameters(), 0.01) for model in (generator, critic)]

        @wrap
        def step(real):
            fake = generator(torch.randn(8, 3))
            optimizers[1].zero_grad()
            F.softplus(critic(fake.detach()) - critic(real)).square().mean().backward()
            optimizers[1].step()
            optimizers[0].zero_grad()
            (loss := F.softplus(-critic(fake)).mean()).backward()
            optimizers[0].step()
            return loss.item()

        losses = [step(batch()[0]) for _ in range(STEPS)]
        return torch.tensor(losses), state_of(generator, optimizers[0]), [*critic[0].parameters()]

    follows_eager(scenario)


def test_dropout_batch_norm_and_a_checkpoint():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rest = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout()), network()

        def forward(self, x):
            return checkpoint(lambda h: self.rest(F.dropout(h)), self.first(x), use_reentrant=False)

    graphs = follows_eager(training(OPTIMIZERS["momentum"], model_of=Model))
    assert sum(bool(dot and dot.addend) for dot in map(matmul_of, graphs[-1].calls)) == 3  # one is the replay


def test_autocast():
    def model_of():
        model = network()
        model.forward = torch.autocast(model[0].weight.device.type, torch.bfloat16)(model.forward)
        return model

    follows_eager(training(OPTIMIZERS["sgd"], model_of=model_of), rtol=0, atol=2e-2)


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler_skips_the_steps_that_eager_skips(fused):
    def scenario(wrap):
        model, seen = network(), []
        optimizer = optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler(model[0].weight.device.type, growth_interval=3)

        @wrap
        def step(x, y):
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        for number in range(STEPS):
            x, y = batch()
            step(x * (torch.inf if number in (4, 9) else 1), y)
            seen += [state_of(model, optimizer), scaler.get_scale()]
        return seen

    follows_eager(scenario, 3)


def test_gradients_have_eagers_layout_and_own_their_memory():
    def scenario(wrap):
        a, b, c = leaf(3, 4), leaf(3, 4), torch.randn(4, 3).t().requires_grad_()
        seed, gappy = torch.randn(3, 4), torch.randn(3, 8)[:, ::2].requires_grad_()
        wrap(lambda a, seed: (a + b + c + gappy).backward(seed))(a, seed)
        a.grad.mul_(2)
        return seed, [(tensor.grad, tensor.grad.stride()) for tensor in (a, b, c, gappy)]

    follows_eager(scenario, 1)


def test_chosen_inputs_hooks_and_leaves_that_are_made_inside():
    def scenario(wrap):
        a, b = leaf(3), leaf(3)
        a.register_hook(lambda gradient: gradient * 3)

        @wrap
        def step(x):
            x = x.detach().requires_grad_()
            (hidden := (a * x).sin()).retain_grad()
            (hidden * b).sum().backward(retain_graph=True)
            torch.autograd.backward([hidden.sum(), (a * b).sum()], inputs=[a])
            return x.grad, hidden.grad

        return [step(torch.randn(3)) for _ in range(3)], a.grad, b.grad

    follows_eager(scenario)


def test_a_custom_function_that_is_given_a_parameter():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return gradient * weight, 2 * gradient * x

    def scenario(wrap):
        weight = leaf(5)
        step = wrap(lambda x: (Scale.apply(x, weight) + weight.sin()).sum().backward())
        return [step(torch.randn(5)) for _ in range(3)], weight.grad

    follows_eager(scenario)


def test_a_loss_that_is_returned_has_used_up_its_history():
    def scenario(wrap):
        weight, other = leaf(4), leaf(4)

        @wrap
        def step():
            (loss := weight.sin().sum()).backward()
            return loss, other.cos().sum()

        loss, untouched = step()
        untouched.backward()
        return loss, outcome(loss.backward), weight.grad, other.grad

    torch.manual_seed(0)
    want = scenario(lambda function: function)
    torch.manual_seed(0)
    compare(want, scenario(strict))
    assert want[1] == "raised"


@pytest.mark.cpu_only
@pytest.mark.parametrize("zeroes_first", [False, True])
def test_an_error_leaves_the_state_as_eager_does(zeroes_first):
    def scenario(wrap):
        model, seen = network(), []
        optimizer = optim.AdamW(model.parameters())

        @wrap
        def step(x, y):
            if zeroes_first:
                optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        for number in range(50):
            x, y = batch()
            seen += [outcome(lambda: step(x, y + 9 * (number % 20 == 3))), state_of(model, optimizer)]  # noqa: B023
        return seen

    follows_eager(scenario, 3)


def _on_the_accumulator(weight, seen):
    (node := torch.autograd.graph.get_gradient_edge(weight).node).register_hook(lambda *_: seen.append(1))
    return node


@pytest.mark.parametrize(
    "add_hook", [_on_the_accumulator, lambda w, seen: w.register_post_accumulate_grad_hook(lambda _: seen.append(1))]
)
def test_a_hook_on_the_accumulation_falls_back_even_if_it_is_added_later(add_hook):
    weight, seen = leaf(4), []
    step = foregrad.aot_function(lambda: weight.sin().sum().backward())
    step(), step()
    kept = add_hook(weight, seen)
    with pytest.warns(foregrad.FallbackWarning, match="accumulation has hooks"):
        step()
    assert kept and seen == [1]
    compare(weight.detach().cos() * 3, weight.grad)


def test_a_backward_through_the_callers_history_falls_back():
    weight = leaf(4)
    with pytest.warns(foregrad.FallbackWarning, match="computed outside"):
        foregrad.aot_function(lambda h: h.sum().backward())(weight * 2)
    compare(torch.full((4,), 2.0), weight.grad)


@pytest.mark.parametrize("fused", [None, True])
def test_behind_dynamo_the_step_is_compiled_in_pieces(fused):
    scenario = training(lambda parameters: optim.AdamW(parameters, 0.01, fused=fused))
    torch.manual_seed(0)
    want = scenario(lambda function: function)
    torch.manual_seed(0)
    with compiled_variants() as made:
        compare(want, scenario(lambda function: strict(function, "dynamo")))
    assert 0 < len(made) < 10


@pytest.mark.long
def test_the_example_solves_cartpole():
    script = Path(__file__).parents[1] / "examples" / "ppo.py"
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and "Solved in" in result.stdout, result.stderr


def test_a_leaf_that_is_frozen_after_the_forward_gets_no_gradient():
    weight, bias = leaf(2), leaf(2)

    def step(x):
        loss = (x * weight + bias).sum()
        bias.requires_grad_(False)
        loss.backward()
        bias.requires_grad_(True)

    strict(step)(x := torch.randn(2))
    compare(x, weight.grad)
    assert bias.grad is None and bias.requires_grad


@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_new_tensor_leaves_the_step_with_its_gradient(is_leaf):
    weight = leaf(2)

    def step(x):
        made = x.clone().requires_grad_() if is_leaf else x * weight
        made.retain_grad()
        (made * 3).sum().backward()
        return made

    with pytest.warns(foregrad.FallbackWarning, match="has a .grad"):
        assert strict(step, fallback=True)(torch.ones(2)).grad.tolist() == [3, 3]
