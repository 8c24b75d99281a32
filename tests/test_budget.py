"""Training within `memory_budget`."""

import copy
import io
import itertools
import logging
import os
import re
import threading
import warnings

import pytest
import test_models
import torch
import torch.nn.functional as F
from kernel_cases import check_against_eager
from oracle import ENTRIES, as_it_is, compare, compiled_graphs, compiled_variants, leaf, sampled, strict
from programs import pointwise_and_reductions, views_and_writes
from test_properties import EXAMPLES, check_memory, check_numbers, for_all
from test_tiled_fusion import check_random_program, random_program
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import foregrad
from foregrad.options import parse_options
from foregrad.partition import schedules
from foregrad.passes.logits import region, tiling
from foregrad.plans import budgeted

pytestmark = [pytest.mark.cpu_only, pytest.mark.slow]


@pytest.fixture
def planned(caplog):
    """Gives the peak of each plan so far."""
    caplog.set_level(logging.INFO, "foregrad.plans.budgeted")
    torch.compiler.reset()
    return lambda: [record.args[0] for record in caplog.records if record.name == "foregrad.plans.budgeted"]


@pytest.fixture(autouse=True)
def recycling_small_buffers(monkeypatch):
    monkeypatch.setattr(schedules, "MIN_RECYCLED_BYTES", 1)


class Tower(nn.Module):
    def __init__(self, depth=8, dropout=0.0, wrap=lambda block, x: block(x)):
        super().__init__()
        parts = (
            (nn.LayerNorm(64), nn.Linear(64, 192), nn.GELU(), nn.Dropout(dropout), nn.Linear(192, 64))
            for _ in range(depth)
        )
        self.blocks, self.wrap = nn.ModuleList(itertools.starmap(nn.Sequential, parts)), wrap

    def forward(self, x):
        for block in self.blocks:
            x = x + self.wrap(block, x)
        return x.square().mean()


def gradients(model, compiled, *args, loss=lambda result: result):
    torch.manual_seed(0)
    model.zero_grad()
    (result := loss(compiled(*args))).backward()
    return result.detach(), [p.grad for p in model.parameters() if p.grad is not None], torch.get_rng_state()


def measured_peak(model, compiled, *args, **settings):
    """Of the bytes that torch's allocator gives out in a second step."""
    gradients(model, compiled, *args, **settings)
    model.zero_grad()
    return peak_of(lambda: settings.get("loss", lambda result: result)(compiled(*args)).backward())


@pytest.mark.parametrize("entry", sampled(ENTRIES, 1))
def test_budgets_hold_and_change_no_gradient(entry, planned, monkeypatch):
    monkeypatch.setattr(budgeted, "RESERVE_BYTES", 0)
    model, x = Tower(dropout=0.2), torch.randn(1000, 64)
    want, eager_peak, peaks = gradients(model, model, x), measured_peak(model, model, x), []
    for budget in (int(0.45 * eager_peak), int(0.3 * eager_peak), "min"):
        compiled = strict(model, entry, memory_budget=budget)
        peaks.append(measured_peak(model, compiled, x))
        compare(want, gradients(model, compiled, x))
        assert peaks[-1] == pytest.approx(planned()[-1], rel=0.005)
        assert budget == "min" or peaks[-1] <= budget
    assert peaks[0] > peaks[1] > peaks[2]


def whole_step(model, wrap, lr=1e-3):
    optimizer = torch.optim.AdamW(model.parameters(), lr, eps=1e-4)

    @wrap
    def step(x):
        (loss := model(x)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def peak_of(step, *args):
    with profile(profile_memory=True) as profiler:
        step(*args)
    events, live, peak = [*profiler.profiler.kineto_results.experimental_event_tree()], {}, 0
    for event in events:
        events += event.children
    for event in sorted((event for event in events if event.name == "[memory]"), key=lambda e: e.start_time_ns):
        # By address, since the profiler also reports the release of what an earlier profile saw allocated.
        live[event.extra_fields.ptr] = max(event.extra_fields.alloc_size, 0)
        peak = max(peak, sum(live.values()))
    return peak


def test_a_budget_covers_a_whole_step(planned, monkeypatch):
    monkeypatch.setattr(budgeted, "RESERVE_BYTES", 0)
    model, x = Tower(4, dropout=0.2), torch.randn(1000, 64)
    budget, seen = int(0.35 * measured_peak(model, model, x)), []
    model.zero_grad()
    for wrap in (lambda function: function, lambda function: strict(function, memory_budget=budget)):
        step = whole_step(own := copy.deepcopy(model), wrap)
        torch.manual_seed(0)
        seen.append([[step(x) for _ in range(3)], copy.deepcopy(own.state_dict())])
    compare(*seen, rtol=1e-4, atol=1e-4)
    assert budget >= peak_of(step, x) == pytest.approx(planned()[-1], rel=0.005)


def test_a_gradient_dies_as_soon_as_its_parameter_is_updated():
    class Wide(nn.Sequential):
        def forward(self, ids):
            return super().forward(ids).square().mean()

    model = Wide(nn.Embedding(300, 300), *(nn.Linear(300, 300) for _ in range(8)))
    with compiled_variants() as variants:
        (step := whole_step(model, strict))(ids := torch.arange(4)), step(ids)
    (program,) = variants[-1].made_from[1].programs
    (arena,) = re.findall(r"blocks.take\((\d+)\)", "\n".join(program.lines))
    assert int(arena) + peak_of(step, ids) < 3 * model[0].weight.nbytes


@pytest.mark.parametrize("seed", range(40, 46) if EXAMPLES < 100 else range(40, 140))
def test_random_programs_inside_a_whole_step(seed, planned):
    function, inputs = random_program(seed)

    def scenario(wrap):
        leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        optimizer = torch.optim.SGD([x for x in leaves if x.requires_grad], 1e-3, momentum=0.5)

        @wrap
        def step():
            first, second = function(*leaves)
            (first.sin().mean() + second.mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return first.detach()[1:], second.detach()

        torch.manual_seed(0)
        return step(), step(), [x.detach() for x in leaves]

    compare(scenario(lambda function: function), scenario(with_the_least_memory), rtol=1e-3, atol=1e-3)
    assert planned()


def test_a_budget_holds_while_another_thread_is_busy(planned):
    model, x, (reading, writing) = Tower(dropout=0.2), torch.randn(1000, 64), os.pipe()
    (thread := threading.Thread(target=os.read, args=(reading, 1))).start()
    try:
        peak = measured_peak(model, strict(model, memory_budget="min"), x)
    finally:
        os.close(writing)
        thread.join()
        os.close(reading)
    assert peak == pytest.approx(planned()[0], rel=0.005)


def test_room_is_left_for_the_compiler_itself(planned):
    strict(Tower(dropout=0.2), memory_budget="12 MB")(torch.randn(1000, 64))
    assert 5_000_000 < planned()[0] <= 6_000_000


@pytest.mark.parametrize("name", sampled(["gpt2", "resnet18", "llama", "bert", "encoder_decoder"], 1))
@pytest.mark.slow
def test_models_with_the_least_memory(name, planned):
    model, args = getattr(test_models, name)(dropout=True)
    twin = copy.deepcopy(model)
    compare(gradients(model, strict(model), *args), gradients(twin, strict(twin, memory_budget="min"), *args))
    compare([*model.buffers()], [*twin.buffers()])
    assert len(planned()) == 1


def test_a_budget_that_is_ample_changes_nothing(planned):
    model, x = Tower(), torch.randn(1000, 64)
    with compiled_variants() as variants:
        for options in ({}, {"memory_budget": "1 GB"}):
            peak = measured_peak(model, strict(model, **options), x)
    usual, budgeted = ([program.parts for program in variant.made_from[1].programs] for variant in variants)
    assert usual == budgeted and peak < planned()[0]


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_budget_that_cannot_be_met_is_refused_with_the_smallest_that_can(entry, planned):
    model, x = Tower(depth=3), torch.randn(1000, 64)
    with pytest.raises(foregrad.MemoryBudgetError, match=r"test_budget.py:\d+") as refusal:
        strict(model, entry, fallback=True, memory_budget="100 kB")(x)
    smallest = re.search(r'is "(.*?)"', str(refusal.value))[1]
    limit = parse_options({"memory_budget": smallest}).memory_budget
    assert measured_peak(model, strict(model, entry, memory_budget=smallest), x) <= limit
    with pytest.raises(foregrad.MemoryBudgetError):
        strict(model, entry, memory_budget=planned()[-1] - 1)(x)


@pytest.mark.parametrize(
    ("given", "meant"),
    [(4096, 4096), (2e9, 2 * 10**9), ("512MiB", 2**29), (" 2 GB ", 2 * 10**9), ("1.5gib", 3 * 2**29), ("MIN", "min")],
)
def test_ways_to_give_it(given, meant):
    assert parse_options({"memory_budget": given}).memory_budget == meant


@pytest.mark.parametrize("given", [0, -5, 0.3, 1, True, float("inf"), float("nan"), "", "2 G", "30%", "-1MB", [2]])
def test_what_is_no_budget(given):
    with pytest.raises((ValueError, TypeError), match="memory_budget"):
        foregrad.aot_function(torch.sin, options={"memory_budget": given})


def test_another_compiler_cannot_have_one():
    with pytest.raises(ValueError, match="memory_budget"):
        foregrad.aot_function(torch.sin, as_it_is, options={"memory_budget": "min"})


@pytest.mark.parametrize("entry", sampled(ENTRIES, 1))
def test_sizes_that_outgrow_the_plan_get_another(entry, planned):
    model, budget = Tower(depth=6), 8_000_000
    compiled, counts = strict(model, entry, dynamic=True, memory_budget=budget), []
    for rows in (900, 500, 1000, 2000, 1500, 950):
        x = torch.randn(rows, 64)
        assert measured_peak(model, compiled, x) <= budget
        compare(gradients(model, model, x), gradients(model, compiled, x))
        counts.append(len(planned()))
    assert counts == [1, 1, 1, 2, 2, 2]
    with pytest.raises(foregrad.MemoryBudgetError):
        compiled(torch.randn(20_000, 64))


class WithFeatures(Tower):
    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x.logsumexp(1).mean(), x


@pytest.mark.parametrize("loss", [lambda y: y[0], lambda y: y[1].sum(), lambda y: y[0] + y[1].T[3].sum()])
def test_backward_from_any_outputs(loss):
    model, x, budget = WithFeatures(), torch.randn(1000, 64), 5_000_000
    compiled = strict(model, memory_budget=budget)
    assert measured_peak(model, compiled, x, loss=loss) <= budget
    compare(gradients(model, model, x, loss=loss), gradients(model, compiled, x, loss=loss), rtol=1e-4, atol=1e-3)


def test_a_retained_graph_and_a_second_derivative():
    model, x = Tower(depth=3, dropout=0.2).double(), leaf(200, 64, dtype=torch.float64)

    def observe(compiled):
        torch.manual_seed(0)
        loss = compiled(x)
        first = [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)]
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return first, torch.autograd.grad(slope.square().sum(), [*model.parameters()])

    compare(observe(model), observe(strict(model, memory_budget="min")))


def test_what_eager_does_not_save_may_be_overwritten_before_the_backward():
    def function(x, shift, weight):
        for _ in range(6):
            x = ((x + shift) @ weight).sin()
        return x.cos().sum(), x + 1

    def observe(compiled):
        torch.manual_seed(0)
        x, shift, weight = torch.randn(500, 32), torch.randn(32), (torch.randn(32, 32) / 6).requires_grad_()
        loss, other = compiled(x, shift, weight)
        for tensor in (x, shift, other.detach()):
            tensor.fill_(7)
        return torch.autograd.grad(loss, weight)

    compare(observe(function), observe(strict(function, memory_budget="min")), rtol=1e-4, atol=1e-3)


def saved_bytes(compiled, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        compiled(x)
    return sizes


@pytest.mark.parametrize("entry", ENTRIES)
def test_nothing_inside_a_checkpoint_is_saved(entry, planned):
    model, x = Tower(depth=4, wrap=lambda block, x: checkpoint(block, x, use_reentrant=False)), torch.randn(1000, 64)
    for budget in ("1GB", "min"):
        compiled = strict(model, entry, memory_budget=budget)
        assert max(saved_bytes(compiled, x)) == x.nbytes
        compare(gradients(model, model, x), gradients(model, compiled, x))


def test_effects_and_draws_happen_once():
    calls = []

    @torch.library.custom_op("test_budget::counted", mutates_args=("counter",))
    def counted(x: torch.Tensor, counter: torch.Tensor) -> torch.Tensor:
        calls.append(counter.add_(1).item())
        return x + 1

    counted.register_fake(lambda x, counter: torch.empty_like(x))

    def function(x, weight, counter):
        for _ in range(4):
            x = (x * counted(torch.rand_like(x), counter) @ weight).tanh()
        return x.sum()

    def observe(compiled):
        torch.manual_seed(0)
        x, weight, counter = leaf(300, 16), (torch.randn(16, 16) / 8).requires_grad_(), torch.zeros(())
        return torch.autograd.grad(compiled(x, weight, counter), (x, weight)), counter, torch.rand(3)

    compare(observe(function), observe(strict(function, memory_budget="min")), rtol=1e-4, atol=1e-4)
    assert calls == [1, 2, 3, 4] * 2


def test_a_checkpointed_head_is_still_computed_in_chunks(planned, monkeypatch):
    monkeypatch.setattr(region, "MIN_BYTES", 1 << 16)
    monkeypatch.setattr(tiling, "TILE_BYTES", 1 << 16)
    monkeypatch.setattr(tiling, "MIN_ROWS", 8)

    def function(x, weight, labels):
        x = x.sin().cos() * 2
        return checkpoint(lambda x: F.cross_entropy(F.linear(x, weight), labels), x, use_reentrant=False)

    inputs = [leaf(512, 16), leaf(1101, 16), torch.randint(1101, (512,))]
    check_against_eager(function, inputs, strict(function, memory_budget="min"))
    assert planned()[0] < 512 * 1101 * 4 / 3


def test_a_graph_break_is_pointed_out(planned):
    def function(x):
        x = x.sin().exp()
        torch._dynamo.graph_break()
        return x.cos().exp().sum()

    with pytest.warns(UserWarning, match=r"test_budget.py:\d+ splits the model"):
        check_against_eager(function, [leaf(50)], strict(function, "dynamo", memory_budget="1MB"))
    assert len(planned()) == 2
    with warnings.catch_warnings(action="error"):
        strict(lambda x: x.sin(), "dynamo", memory_budget="1MB")(leaf(50))


def test_a_saved_program_keeps_its_budget():
    model, x, budget = Tower(), torch.randn(1000, 64), 5_000_000
    want = gradients(model, compiled := strict(model, memory_budget=budget), x)
    foregrad.save(compiled, file := io.BytesIO())
    loaded = foregrad.load(io.BytesIO(file.getvalue()))
    assert measured_peak(loaded, loaded, x) <= budget
    compare(want, gradients(loaded, loaded, x))


def with_the_least_memory(function):
    return strict(function, memory_budget="min")


@pytest.mark.parametrize("seed", range(30, 36))
def test_random_programs_with_matmuls(seed, planned):
    check_random_program(seed, with_the_least_memory)
    assert planned()


def test_generated_programs(planned):
    for_all(pointwise_and_reductions(), 1, lambda drawn: check_numbers(drawn, with_the_least_memory), EXAMPLES // 3)
    for_all(views_and_writes(), 1, lambda drawn: check_memory(drawn, with_the_least_memory), EXAMPLES // 2)
    assert planned()


@pytest.mark.parametrize(("length", "is_bidirectional"), [(400, False), (150, True)])
def test_a_scan_is_checkpointed_along_time(length, is_bidirectional, planned, monkeypatch):
    def loss(x):
        return layer(x)[1][0].square().sum()

    def gradients(function):
        return torch.autograd.grad(function(x), [*layer.parameters()])

    monkeypatch.setattr(budgeted, "RESERVE_BYTES", 0)
    layer, x = nn.LSTM(8, 32, bidirectional=is_bidirectional), torch.randn(length, 16, 8)
    gradients(usual := strict(loss))
    compiled = strict(loss, memory_budget=(budget := peak_of(gradients, usual) // 3))
    with compiled_graphs() as graphs:
        compare(gradients(loss), gradients(compiled), rtol=1e-3, atol=1e-4)
    assert max(len(graph.calls) for graph in graphs) < 100
    assert peak_of(gradients, compiled) <= planned()[-1] <= budget
