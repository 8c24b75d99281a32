"""What training scripts commonly do stays one direct trace through `foregrad.compile`, with eager's results."""

import math
import random

import numpy as np
import pytest
import torch
from oracle import compare, compiled_variants, strict
from torch import nn

import foregrad
from foregrad import torch_compat
from foregrad.api import automatic

pytestmark = pytest.mark.slow

SCHEDULE = np.linspace(1, 2, 9)


def with_penalty(model, x, number, state):
    mixed = (x * torch.rand(x.shape[0], 1)).requires_grad_()
    return torch.autograd.grad(model(mixed).tanh().sum(), mixed, create_graph=True)[0].norm()


def with_queue(model, x, number, state):
    start = int(state["pointer"])
    state["queue"][start : start + 1] = x[:1]
    state["pointer"] += 1
    return model(x).mean()


def with_perplexity(model, x, number, state):
    if not math.isfinite(float((loss := model(x).square().mean()).detach())):
        raise ValueError("diverged")
    state["perplexity"] = math.exp(loss.item())
    return loss


LOSSES = {
    "len": lambda model, x, number, state: model(x).sum() / len(x),
    "generator": lambda model, x, number, state: model(x + torch.randn(x.shape, generator=state["generator"])).sum(),
    "schedules": lambda model, x, number, state: model(x).sum() * math.cos(number / 9) * SCHEDULE[number],
    "penalty": with_penalty,
    "queue": with_queue,
    "perplexity": with_perplexity,
}


def train(wrap, loss_of, before_update=None, after_update=None):
    torch.manual_seed(0)
    model, state = nn.Linear(3, 2), {"queue": torch.zeros(9, 3), "pointer": torch.zeros(1, dtype=torch.int64)}
    optimizer, state["generator"] = torch.optim.SGD(model.parameters(), 0.1), torch.Generator().manual_seed(1)

    def step(x, number):
        (loss := loss_of(model, x, number, state)).backward()
        before_update and before_update(model)
        optimizer.step()
        after_update and after_update(model)
        optimizer.zero_grad()
        return loss.detach()

    step = wrap(step)
    losses = [step(torch.randn(4 + number, 3), number) for number in range(7)]
    return losses, model.state_dict(), model.weight.grad, state["queue"], torch.tensor(state.get("perplexity", 0))


def check(*parts):
    with compiled_variants() as variants, pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch_compat, "dynamo_seeing_more")  # so that it cannot take over
        got = train(foregrad.compile(options={"fallback": False}), *parts)
    compare(train(lambda step: step, *parts), got, rtol=1e-4, atol=1e-5)
    assert 0 < len(variants) <= 3


@pytest.mark.parametrize("name", LOSSES)
def test_it_compiles_for_all_batch_sizes_and_step_numbers(name):
    check(LOSSES[name])


@pytest.mark.parametrize("is_before", [False, True])
def test_a_parameter_keeps_its_gradient_when_its_data_is_replaced(is_before):
    def clip(model):
        for parameter in model.parameters():
            parameter.data = parameter.data.clamp(-0.3, 0.3)

    check(LOSSES["len"], *[None] * (not is_before), clip)


def test_a_cumulative_average_in_batch_norm_compiles_once():
    def scenario(wrap):
        torch.manual_seed(0)
        compiled = wrap(model := nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, momentum=None)))
        for _ in range(3):
            (compiled(torch.randn(5, 3)) * compiled(torch.randn(5, 3))).sum().backward()
        return model.state_dict(), model[0].weight.grad

    with compiled_variants() as variants:
        compare(scenario(lambda model: model), scenario(strict), rtol=1e-4, atol=1e-4)
    assert len(variants) == 1


def test_an_error_in_a_trace_is_eagers_and_logs_nothing(caplog):
    compiled = foregrad.compile(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        compiled(torch.randn(1, 3))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        compiled(torch.randn(2, 4))
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_function_that_is_compiled_in_every_call_runs_eagerly(monkeypatch):
    def function(x):
        for _ in range(20):
            x = x * 2 if random.random() < 0.5 else x + 1
        return x

    def scenario(run):
        random.seed(0)
        return [run(torch.ones(2)) for _ in range(6)]

    monkeypatch.setattr(automatic, "MAX_IN_A_ROW", 2)
    with compiled_variants() as variants, pytest.warns(foregrad.FallbackWarning, match="in 2 calls in a row"):
        compare(scenario(function), scenario(foregrad.compile(function)))
    assert len(variants) == 2


def quotient(dividend, divisor):
    try:
        return dividend // divisor + (dividend / divisor > 1)
    except ZeroDivisionError:
        return -1


NUMBERS = {
    "a NumPy comparison": lambda x, n: x * ~(SCHEDULE[n] > 1.3) + isinstance(np.cos(n), np.floating),
    "a NumPy result": lambda x, n: torch.tensor(type(SCHEDULE[n] / 2) is np.float64) * x,
    "a negative base": lambda x, n: x * (n / 2 - 1) ** 2 + (-x.sum().item()) ** 3,
    "a NumPy sign": lambda x, n: x * ~(abs(n * SCHEDULE[n]) > 2),
    "a NumPy infinity": lambda x, n: x * min(9.0, SCHEDULE[n] / (3 - n)),
    "a caught division": lambda x, n: x * quotient(n * (n - 3), n - 3),
    "rounding": lambda x, n: x * round(n * 7, -1),
}


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_varies_behaves_as_its_own_kind(name):
    compiled, x = strict(function := NUMBERS[name], dynamic=True), torch.ones(2)
    compare(*([run(x, number) for number in range(6)] for run in (function, compiled)))


def test_a_numpy_number_is_given_back_as_one():
    compiled = strict(lambda x, rate: (x * rate, rate / 2), dynamic=True)
    with compiled_variants() as variants:
        found = [compiled(torch.ones(2), rate)[1] for rate in SCHEDULE]
    assert [*map(repr, found)] == [*map(repr, SCHEDULE / 2)] and len(variants) == 1


@pytest.mark.filterwarnings("ignore")
def test_observers_and_lazy_modules_set_themselves_up_eagerly_and_are_then_compiled():
    def scenario(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyLinear(4), torch.ao.quantization.get_default_qat_qconfig("x86").weight())
        runs = wrap(model[0]), wrap(model[1])
        return [runs[1](runs[0](torch.randn(3, 5))) for _ in range(3)], model.state_dict()

    with compiled_variants() as variants:
        compare(scenario(lambda module: module), scenario(foregrad.compile))
    assert len(variants) == 2


def test_an_operator_that_resizes_what_it_writes_runs_eagerly():
    @torch.library.custom_op("idioms::remember", mutates_args=["memory"])
    def remember(x: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
        return memory.resize_(x.shape).copy_(x) + 1

    remember.register_fake(lambda x, memory: torch.empty_like(x))
    memory = torch.zeros(1)
    with pytest.warns(foregrad.FallbackWarning, match="has resized an argument"):
        result = foregrad.compile(lambda x: remember(x, memory) * 2)(torch.ones(3))
    compare((torch.full((3,), 4.0), torch.ones(3)), (result, memory))


def test_file_names_in_a_batch_compile_nothing():
    compiled = foregrad.compile(lambda batch: [item.sin() for item in batch.values() if torch.is_tensor(item)])
    with compiled_variants() as variants:
        for size in range(2, 9):
            batch = {"x": torch.randn(size), "names": [f"{size}-{number}.png" for number in range(size)]}
            compare([batch["x"].sin()], compiled(batch))
    assert len(variants) <= 3


def test_instance_norm_in_a_checkpoint():
    def scenario(wrap):
        torch.manual_seed(0)
        model, x = (
            nn.Sequential(nn.Conv2d(2, 4, 1), nn.InstanceNorm2d(4, affine=True), nn.Tanh()),
            torch.randn(2, 2, 3, 3),
        )
        wrap(lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False))(x).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    compare(scenario(lambda function: function), scenario(strict), rtol=1e-4, atol=1e-4)
