"""Streams and generators, for real. A sleeping stream makes work that is out of order read stale memory."""

import threading

import pytest
import torch
from oracle import ENTRIES, check_scenario, compare, compiled_variants, strict
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import foregrad
from foregrad.runtime.region_runner import RegionRunner

DELAY = 50_000_000  # cycles
every_entry = pytest.mark.parametrize("entry", ENTRIES)


def leaf(device="cuda"):
    return torch.randn(64, 64, device=device, requires_grad=True)


@pytest.fixture
def backward_streams(monkeypatch):
    seen, backward = [], RegionRunner.backward

    def noting(*args):
        seen.append(torch.cuda.current_stream())
        return backward(*args)

    monkeypatch.setattr(RegionRunner, "backward", noting)
    return seen


@pytest.mark.parametrize("ends_on", ["cuda", "cpu"])
def test_backward_runs_on_the_stream_of_its_forward(backward_streams, ends_on):
    side = torch.cuda.Stream()

    def scenario(compile):
        step, seen = compile(lambda x: (x.sin() @ x).sum(0).to(ends_on)), []
        for _ in range(3):
            with torch.cuda.stream(side):
                torch.cuda._sleep(DELAY)
                y = step(x := leaf())
                total = y.sum()
                torch.cuda._sleep(DELAY)
            total.backward()
            torch.cuda.current_stream().wait_stream(side)
            seen += [y.clone(), x.grad.clone()]
            torch.cuda.synchronize()
        return seen

    check_scenario(scenario, "direct", rtol=1e-4, atol=1e-4)
    assert backward_streams == [side] * 3


@pytest.mark.parametrize("waits_by", ["stream", "event"])
def test_work_on_another_stream_keeps_its_order(backward_streams, waits_by):
    side, events = torch.cuda.Stream(), [torch.cuda.Event() for _ in range(2)]

    def forked(x):
        main = torch.cuda.current_stream()
        a = x.sin()
        if waits_by == "stream":
            side.wait_stream(main)
        else:
            events[0].record(main)
            side.wait_event(events[0])
        with torch.cuda.stream(side):
            b = a.exp()
            events[1].record(side)
        c = x.cos()
        main.wait_stream(side) if waits_by == "stream" else events[1].wait(main)
        return b * c

    def scenario(compile):
        step, seen = compile(forked), []
        for late in (side, side, torch.cuda.current_stream(), side):
            x = leaf()
            with torch.cuda.stream(late):
                torch.cuda._sleep(DELAY)
            (y := step(x)).sum().backward()
            seen += [y, x.grad]
            torch.cuda.synchronize()
        return seen

    check_scenario(scenario, "dynamo")
    assert backward_streams.count(side) == 4 < len(backward_streams)


def test_record_stream_and_synchronize_behind_dynamo():
    side = torch.cuda.Stream()

    def handed_over(x):
        a = x.sin()
        torch.cuda.current_stream().synchronize()
        a.record_stream(side)
        with torch.cuda.stream(side):
            b = a.exp()
        torch.cuda.synchronize()
        return b + 1

    torch.compiler.reset()
    step = strict(handed_over, "dynamo")
    with compiled_variants() as variants:
        for _ in range(3):
            x = torch.randn(64, device="cuda")
            torch.cuda._sleep(DELAY)
            compare(step(x), x.sin().exp() + 1)
    assert variants


def _switch(x):
    with torch.cuda.stream(torch.cuda.Stream()):
        return x.new_empty(0)


def _switch_in_cpp(x):
    with torch.Stream("cuda"):
        return x.new_empty(0)


@pytest.mark.parametrize(
    "action",
    [
        _switch,
        _switch_in_cpp,
        lambda x: torch.cuda.current_stream().wait_stream(torch.cuda.Stream()),
        lambda x: torch.cuda.Event().record(),
        lambda x: x.record_stream(torch.cuda.Stream()),
        lambda x: torch.cuda.synchronize(),
    ],
)
def test_a_direct_trace_refuses_streams(action):
    x, before = leaf(), torch.cuda.current_stream()
    with pytest.warns(foregrad.FallbackWarning, match=r"(?s)test_gpu_streams.py:\d+ uses a stream.*torch.compile"):
        compare(x.sin(), foregrad.aot_function(lambda x: (action(x), x.sin())[1])(x))
    assert torch.cuda.current_stream() == before


@every_entry
def test_a_graph_that_mixes_devices_in_both_directions(entry):
    def mixed(on_cpu, on_gpu, scale):
        up = on_cpu.sin().cuda() * on_gpu * scale
        return up.tanh(), (up.sum(0).cpu() * on_cpu).sum()

    def scenario(compile):
        step, seen = compile(mixed), []
        for _ in range(2):
            leaves = leaf("cpu"), leaf(), torch.tensor(0.5, requires_grad=True)
            torch.cuda._sleep(DELAY)
            first, second = step(*leaves)
            (first.sum().cpu() + second).backward()
            seen += [first, second, *(tensor.grad for tensor in leaves)]
        return seen

    check_scenario(scenario, entry, rtol=1e-4, atol=1e-3)


def test_a_steady_step_never_synchronises():
    step, x = strict(lambda x: functional.dropout(x @ x, 0.5).softmax(-1).square().sum()), leaf()
    step(x).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(x).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_call_from_a_fresh_thread():
    step, x, seen = strict(lambda x: x.sin() * 2), leaf(), []
    step(x)
    (thread := threading.Thread(target=lambda: seen.append(step(x)))).start()
    thread.join()
    compare([x.sin() * 2], seen)


def test_a_first_call_inside_the_users_capture_runs_eagerly():
    step, x = foregrad.aot_function(lambda x: x.sin() * 2), torch.randn(8, device="cuda")
    x.sin() * 2
    with pytest.warns(foregrad.FallbackWarning, match="captured"), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = step(x)
    x.normal_()
    graph.replay()
    compare(x.sin() * 2, y)


@every_entry
def test_draws_and_a_checkpoints_replay_are_eagers(entry):
    def noisy(x):
        inner = checkpoint(lambda x: functional.dropout(x.sin(), 0.5) * x, x, use_reentrant=False)
        return inner * torch.rand_like(x) + torch.rand(64).cuda()

    def scenario(compile):
        step, seen = compile(noisy), []
        for _ in range(2):
            (y := step(x := leaf())).sum().backward()
            seen += [y, x.grad]
        return seen, torch.rand(4), torch.rand(4, device="cuda")

    check_scenario(scenario, entry)


def test_previews_and_calls_that_are_given_up_draw_nothing():
    def counted(x):
        noise = torch.rand_like(x)
        return noise * 2 if (x > 0).sum().item() > 1 else noise + 1

    def scenario(compile):
        step = compile(counted)
        return [step(sign * torch.ones(8, device="cuda")) for sign in (1, -1, 1, -1)], torch.rand(4, device="cuda")

    check_scenario(scenario, "direct")


def _restoring(x):
    state = torch.cuda.get_rng_state()
    first = torch.rand_like(x)
    torch.cuda.set_rng_state(state)
    return first


@pytest.mark.parametrize(
    "change",
    [lambda x: torch.cuda.manual_seed(1), lambda x: torch.cuda.default_generators[0].set_offset(0), _restoring],
)
def test_changing_only_the_gpus_generator_falls_back(change):
    def scenario(compile):
        step, x = compile(lambda x: (change(x), x + torch.rand_like(x))[1]), torch.ones(8, device="cuda")
        return step(x), step(x), torch.rand(4, device="cuda")

    with pytest.warns(foregrad.FallbackWarning, match="random number generator"):
        check_scenario(scenario, "direct", fallback=True)
