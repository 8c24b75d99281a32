"""A compilation and the process's other threads do not notice each other."""

import cProfile
import gc
import pstats
import queue
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from oracle import ENTRIES, check_scenario, compare, compiled_variants, leaf, strict
from torch import nn
from torch.nn import functional as F
from torch.utils import _python_dispatch
from torch.utils.checkpoint import checkpoint

import foregrad
from foregrad import pipeline
from foregrad.capture import turns
from foregrad.capture.tracer import Tracer
from foregrad.jit import variant
from foregrad.jit.compiling import compiling
from foregrad.jit.function import Compiled
from foregrad.native.frames import current_frames
from foregrad.options import Options
from foregrad.state.guard import Call

pytestmark = pytest.mark.cpu_only


def elsewhere(action):
    results = queue.SimpleQueue()
    threading.Thread(target=lambda: results.put(action()), daemon=True).start()
    return results.get(timeout=60)


@pytest.fixture
def meanwhile(monkeypatch):
    """Has another thread act at each node that is recorded, and at each graph that is decomposed."""

    def arrange(action):
        seen = []
        for owner, name in ((Tracer, "record"), (pipeline, "decompose")):
            original = getattr(owner, name)
            monkeypatch.setattr(
                owner, name, lambda *args, original=original: (seen.append(elsewhere(action)), original(*args))[1]
            )
        monkeypatch.setattr("foregrad.plans.program_cache.ProgramCache.get", lambda *args: None)
        return seen

    return arrange


def recomputed(x):
    return checkpoint(lambda x: F.dropout(x.sin(), 0.5).exp(), x, use_reentrant=False)


def selected(x):
    return x[torch.rand(x.shape) + torch.randn_like(x) > torch.randint(2, x.shape)].sin()


@pytest.mark.parametrize("function", [recomputed, selected])
def test_a_thread_that_draws_gets_its_own_numbers(meanwhile, function):
    x, drawn = leaf(40), meanwhile(lambda: torch.rand(2))
    torch.manual_seed(3)
    captured = variant.compile_variant(Compiled(function, Options(), None, True).request(None, [x], Call((x,), {})))
    drawn.append(torch.rand(2))
    torch.manual_seed(3)
    assert captured and len(drawn) > 3 and torch.cat(drawn).equal(torch.rand(2 * len(drawn)))


def test_a_thread_that_seeds_does_not_disturb_a_checkpoint(meanwhile):
    x, seen = leaf(40), meanwhile(lambda: torch.set_rng_state(torch.manual_seed(5).get_state()))
    recomputed(x)  # its first call in a process sets an attribute, for which the next would be traced again
    step = strict(recomputed)
    step(x).sum().backward()

    def observe(function):
        torch.manual_seed(1)
        return (result := function(x)), torch.autograd.grad(result.sum(), x), torch.rand(2)

    assert seen
    compare(observe(recomputed), observe(step))


@pytest.mark.parametrize("other_draws", [False, True])
def test_a_call_that_is_given_up_rewinds_only_its_own_draws(monkeypatch, other_draws):
    write_call, drawn = variant.write_call, []

    def with_neighbour(plan):
        call = write_call(plan)
        return lambda tensors: (other_draws and drawn.append(elsewhere(lambda: torch.rand(4))), call(tensors))[1]

    def function(x):
        noise = torch.rand(4)
        return noise if x.nonzero().shape[0] > 2 else -noise

    monkeypatch.setattr(variant, "write_call", with_neighbour)
    (step := strict(function))(torch.ones(4))
    torch.manual_seed(0)
    drawn.clear()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int)
        drawn.append(-step(torch.tensor([1.0, 1, 0, 0])))
    torch.manual_seed(0)
    stream = torch.rand(4, 4)
    assert torch.stack(drawn).equal(stream[[0, 2, 3]] if other_draws else stream[:1])


def shared_state():
    flags = torch.compiler.is_compiling(), torch.get_default_dtype(), torch.backends.mkldnn.enabled
    modes = _python_dispatch.is_in_torch_dispatch_mode(), sys.getprofile(), [*warnings.filters]
    methods = torch.cuda.Stream.wait_event, torch.cuda.Event.wait, torch._C._accelerator_setStream, torch.set_rng_state
    return repr((flags, modes, methods)), torch.get_rng_state().tolist()


@pytest.mark.parametrize("entry", ["direct", "dynamo", "fx"])
def test_another_thread_sees_nothing_change(meanwhile, entry):
    torch.compiler.reset()
    model, x = nn.LSTM(2, 3), leaf(2, 1, 2)
    function = (lambda x: model(x)[0]) if entry == "fx" else lambda x: x.tanh() @ x[0].T
    (step := strict(function, entry))(x.detach())
    before, seen = shared_state(), meanwhile(shared_state)
    step(x).sum().backward()
    assert seen and all(own == before for own in seen)


def test_garbage_is_collected_as_usual_while_there_are_other_threads():
    with ThreadPoolExecutor(1) as pool:
        before = pool.submit(gc.get_threshold).result()
        with compiling("a function"):
            assert pool.submit(gc.get_threshold).result() == before


def test_the_collectors_callbacks_are_no_part_of_the_function():
    times = []
    gc.callbacks.append(timing := lambda phase, info: times.append((phase, time.perf_counter())))
    try:
        (step := strict(lambda x: (gc.collect(0), x.sin())[1]))(torch.ones(2))
        gc.disable()
        times.clear()
        step(torch.ones(2))
    finally:
        gc.enable()
        gc.callbacks.remove(timing)
    assert not times


def test_a_backward_that_is_built_under_another_default_dtype(meanwhile):
    def function(x, counts):
        return x.sin() * (counts > 2**24 + 0.5)

    x, counts = leaf(2), torch.tensor([2**24 + 1, 2**25])
    want, got = function(x, counts), strict(function)(x, counts)
    seen = meanwhile(torch.get_default_dtype)
    torch.set_default_dtype(torch.float64)
    try:
        tangent = torch.ones(4, dtype=torch.float32)[::2]
        compare(*(torch.autograd.grad(own, x, tangent) for own in (want, got)))
    finally:
        torch.set_default_dtype(torch.float32)
    assert {*seen} == {torch.float64}


def test_torch_compile_works_on_another_thread_and_not_inside(meanwhile):
    graphs = []
    inner = torch.compile(
        lambda x: x.cos(), backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True
    )
    x = torch.ones(3)
    compare(x.cos().sin(), strict(lambda x: inner(x).sin())(x))
    assert not graphs
    seen = meanwhile(lambda: inner(x))
    compare(x.tan(), strict(lambda x: x.tan())(x))
    assert seen and len(graphs) == 1


def test_the_traced_function_is_told_that_it_is_compiled():
    from torch.compiler import is_compiling

    assert strict(lambda x: x + (is_compiling() is True))(torch.zeros(())) == 1
    assert is_compiling() is False


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_traced_function_may_wait_for_a_thread_that_compiles(monkeypatch, entry, in_backward):
    def train():
        strict(lambda x: x.cos(), entry)(x := leaf(3)).sum().backward()
        return torch.allclose(x.grad, -x.sin())

    class Waiting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert in_backward or elsewhere(train)
            return x * 2

        @staticmethod
        def backward(ctx, tangent):
            assert not in_backward or elsewhere(train)
            return tangent * 2

    torch.compiler.reset()
    monkeypatch.setattr(turns, "PATIENCE", 2)
    with compiled_variants() as variants, warnings.catch_warnings(action="ignore", category=foregrad.FallbackWarning):
        strict(lambda x: Waiting.apply(x), fallback=True)(x := leaf(3)).sum().backward()
    assert variants and x.grad.eq(2).all()


def test_a_trace_runs_while_dynamo_compiles_on_another_thread():
    def backend(graph, inputs):
        compare(x.sin(), elsewhere(lambda: strict(lambda x: x.sin())(x)))
        return graph

    x = torch.ones(3)
    compare(x.cos(), torch.compile(lambda x: x.cos(), backend=backend)(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + torch.default_generator.manual_seed(0).initial_seed() + torch.rand(3),
        lambda x: x + torch.initial_seed(),
        lambda x: (x + torch.rand(3), torch.get_rng_state()),
    ],
)
def test_reading_the_default_generator_falls_back(function):
    def scenario(wrap):
        step = wrap(function)
        return [(step(torch.ones(3)), torch.rand(2), torch.manual_seed(seed).initial_seed()) for seed in (4, 0, 5)]

    with pytest.warns(foregrad.FallbackWarning, match="random number generator"):
        check_scenario(scenario, "direct", fallback=True)


@pytest.mark.parametrize(
    "settings", [{}, {"bias": False, "batch_first": True}, {"bidirectional": True, "dropout": 0.5}]
)
def test_an_lstm_for_another_compiler(settings):
    def scenario(wrap):
        model, x = nn.LSTM(2, 3, 2, **settings), leaf(2, 2, 2)
        output, (hidden, memory) = wrap(model)(x)
        loss = output.square().sum() + (hidden * memory).sum()
        return output, output.stride(), hidden, memory, torch.autograd.grad(loss, [x, *model.parameters()])

    check_scenario(scenario, "fx")


def test_a_profiler_sees_the_trace_and_what_follows():
    def inside(x):
        return x.sin()

    def after():
        pass

    with cProfile.Profile() as profiler:
        strict(inside)(torch.ones(2))
        after()
        with pytest.raises(foregrad.ForegradError, match="random number generator"):
            strict(lambda: torch.default_generator.seed())()
    assert {"inside", "after", "__torch_dispatch__"} <= pstats.Stats(profiler).get_stats_profile().func_profiles.keys()


def test_no_collection_begins_while_the_frames_of_all_threads_are_read():
    with mock.patch("sys._current_frames", gc.isenabled):
        assert current_frames() is False
    assert gc.isenabled() and threading.get_ident() in current_frames()
