"""Streams and GPU generators with no GPU. Dynamo treats the CPU's streams as it does a GPU's."""

import contextlib
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from oracle import compare, compiled_variants, leaf, strict
from torch.utils.checkpoint import checkpoint

import foregrad
from foregrad import device_types
from foregrad.api import dynamo_streams
from foregrad.backends.gpu import device_type
from foregrad.backends.gpu.backward_streams import streams_for
from foregrad.backends.support import Miss
from foregrad.capture import rng, tracer
from foregrad.ir import prims
from foregrad.ir.graph import Node, Origin, Phase, Value
from foregrad.ir.types import FLOAT32, TensorType
from foregrad.jit import function, request
from foregrad.jit.rewinding import with_rewinding
from foregrad.torch_compat.detours import detoured

SIDE, EVENT = torch.Stream("cpu"), torch.Event("cpu")

# Behind Dynamo


@pytest.fixture
def log():
    """What happens to streams and events, and each call of a compiled piece, in order."""
    entries, call = [], function.Compiled.call

    class Fake:
        def __init__(self, index):
            pass

        def __enter__(self):
            entries.append("enter")

        def __exit__(self, *error):
            entries.append("exit")

        def __getattr__(self, name):
            return lambda *args: entries.append(name)

    def logged(self, *args):
        entries.append("piece")
        return call(self, *args)

    torch.compiler.reset()
    with mock.patch.object(dynamo_streams, "_fetch", Fake), mock.patch.object(function.Compiled, "call", logged):
        yield entries


def forked(x):
    a = x * 2
    SIDE.wait_stream(SIDE)
    with SIDE:
        b = checkpoint(torch.cos, a.sin(), use_reentrant=False)
        EVENT.record(SIDE)
    c = x.exp()
    EVENT.wait(SIDE)
    return b + c


def test_the_graph_is_cut_and_python_repeats_the_waits(log):
    x, step = leaf(3), strict(forked, "dynamo")
    for _ in range(2):
        log.clear()
        got, want = step(x), (x * 2).sin().cos() + x.exp()
        compare((want, torch.autograd.grad(want.sum(), x)), (got, torch.autograd.grad(got.sum(), x)))
        order = " ".join(log).replace("enter exit ", "")
        assert order == "piece wait_stream enter piece exit enter record exit piece wait piece"


def test_what_another_stream_reads_outlives_the_wait(log):
    results, call = [], function.Compiled.call

    def noting(self, *args):
        assert all(reference() is not None for reference in results)
        outputs = call(self, *args)
        results.extend(map(weakref.ref, outputs))
        return outputs

    with mock.patch.object(function.Compiled, "call", noting):
        strict(forked, "dynamo")(torch.randn(3))
    assert len(results) == 4


def test_a_graph_with_streams_is_not_replayed(log):
    with mock.patch.object(request, "link_replaying", side_effect=AssertionError):
        torch.compile(forked, backend="foregrad", mode="reduce-overhead")(torch.randn(3))
    assert "piece" in log


def test_control_flow_runs_on_its_stream(log):
    def branch(x):
        with SIDE:
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    compare(torch.ones(3).sin(), strict(branch, "dynamo")(torch.ones(3)))
    depths = [log[:at].count("enter") - log[:at].count("exit") for at, entry in enumerate(log) if entry == "piece"]
    assert len(depths) == 2 and all(depths)


def test_a_switch_inside_a_checkpoint_is_left_to_python():
    def inner(x):
        with SIDE:
            return x.sin()

    def outer(x):
        return checkpoint(inner, x * 2, use_reentrant=False)

    x = leaf(3)
    torch.compiler.reset()
    with pytest.warns(foregrad.FallbackWarning, match=r"test_cuda_streams.py:\d+ uses a stream or an event inside"):
        compare((x * 2).sin(), torch.compile(outer, backend="foregrad")(x))
    torch.compiler.reset()
    with pytest.raises(Exception, match="uses a stream or an event inside"):
        strict(outer, "dynamo")(x)


# Traced directly


@pytest.fixture
def current():
    """The current stream of a GPU that is not there."""
    handles = [0]
    with mock.patch.object(device_types, "current_streams", handles.copy):
        yield handles


@pytest.mark.parametrize(
    "action",
    [
        lambda x: torch.cuda.Stream.wait_event(SIDE, EVENT),
        lambda x: torch.cuda.Stream.synchronize(SIDE),
        lambda x: torch.cuda.Event.wait(EVENT),
        lambda x: torch.accelerator.set_stream(SIDE),
        lambda x: x.record_stream(SIDE),
        lambda x: SIDE.wait_stream(SIDE),
        lambda x: SIDE.wait_event(EVENT),
        lambda x: torch.Event.wait(EVENT, *[SIDE]),
        lambda x: EVENT.record(SIDE),
        lambda x, bound=SIDE.synchronize: bound(),
    ],
)
def test_stream_calls_are_refused(current, action):
    before = torch.cuda.Event.wait, torch._C._accelerator_setStream
    with pytest.raises(foregrad.ForegradError, match=r"(?s)test_cuda_streams.py:\d+ uses a stream.*torch.compile"):
        strict(lambda x: (action(x), x.sin())[1])(torch.ones(2))
    assert (torch.cuda.Event.wait, torch._C._accelerator_setStream) == before


def test_a_switch_that_python_does_not_see_falls_back(current):
    def switching(x):
        current[0] = 1
        try:
            return x.sin()
        finally:
            current[0] = 0

    with pytest.warns(foregrad.FallbackWarning, match=r"(?s)uses a stream.*return x.sin"):
        compare(torch.ones(2).sin(), foregrad.aot_function(switching)(torch.ones(2)))


def test_another_thread_may_use_streams_during_a_trace(current):
    event, record = mock.Mock(), tracer.Tracer.record

    def with_thread(*args):
        (thread := threading.Thread(target=torch.cuda.Stream.wait_event, args=(SIDE, event))).start()
        thread.join()
        return record(*args)

    with mock.patch.object(tracer.Tracer, "record", with_thread):
        strict(lambda x: x.sin())(torch.ones(2))
    event.wait.assert_called_once()


def test_nothing_is_traced_inside_the_users_capture():
    step, x = foregrad.aot_function(lambda x: (x.sin(), x.sum())), leaf(2, 2)
    with mock.patch.object(function, "is_capturing", lambda: True), pytest.warns(match="CUDA graph is being captured"):
        step(x)
    with compiled_variants() as variants:
        y, _ = step(x)
    assert variants
    with (
        mock.patch.object(device_types, "is_capturing", lambda: True),
        pytest.raises(RuntimeError, match="once before"),
    ):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("outputs", "work", "streams"),
    [
        (["cpu"], ["cpu"], None),
        (["cpu", "cuda:0"], ["cuda:0"], None),
        (["cpu"], ["cpu", "cuda:0"], ("cuda:0", [])),
        ([], ["cuda:1"], ("cuda:1", [])),
        (["cuda:1"], ["cuda:0", "cuda:1"], ("cpu", ["cuda:0"])),
    ],
)
def test_the_engine_is_shown_a_gpu_whenever_the_backward_uses_one(outputs, work, streams):
    assert streams_for(outputs, work) == streams


# Generators


@pytest.fixture
def gpus():
    """The CPU's kind of generator stands in for theirs."""
    generators = torch.Generator().manual_seed(7), torch.Generator().manual_seed(8)
    with (
        mock.patch.object(device_type, "gpu_count", lambda: 2),
        mock.patch.object(device_types, "current_streams", list),
        mock.patch.multiple(torch.cuda, default_generators=generators, init=lambda: None),
    ):
        yield generators


def draw(device, phase=Phase.FORWARD):
    return Node("aten.rand.default", ((),), (Value(TensorType((), (), FLOAT32, device)),), Origin(None, phase))


@pytest.mark.parametrize("restores_gpu", [True, False])
def test_a_draw_is_repeated_only_if_its_own_generator_was_restored(gpus, restores_gpu):
    with detoured((watcher := rng.RngOps()).start(AssertionError, lambda device: None)):
        states = torch.get_rng_state(), torch.cuda.get_rng_state(0)
        firsts = [watcher.record(draw(device), {}) for device in ("cuda:0", "cpu", "cuda:0")]
        torch.set_rng_state(states[0])
        if restores_gpu:
            torch.cuda.set_rng_state(states[1], "cuda:0")
        with contextlib.nullcontext() if restores_gpu else pytest.raises(NotImplementedError):
            for first in firsts:
                assert watcher.record(draw(first.results[0].type.device, Phase.BACKWARD), {}) is first


@pytest.mark.parametrize(
    "change",
    [
        lambda generator, state: generator.manual_seed(0),
        lambda generator, state: generator.set_offset(0),
        lambda generator, state: generator.set_state(state),
        lambda generator, state: generator.graphsafe_set_state(generator),
        lambda generator, state: torch.cuda.set_rng_state(state, 1),
        lambda generator, state: torch.cuda.set_rng_state(torch.cuda.get_rng_state(0), 1),
    ],
)
def test_changing_only_a_gpus_generator_is_refused(gpus, change):
    state = gpus[0].get_state()
    with pytest.raises(foregrad.ForegradError, match="random number generator"):
        strict(lambda x: (change(gpus[1], state), x + 1)[1])(torch.ones(2))
    assert gpus[1].initial_seed() == 8


def test_a_call_that_is_given_up_rewinds_the_gpus(gpus):
    def missing(tensors):
        torch.rand(3, generator=gpus[0])
        raise Miss

    nodes = [
        Node("aten.rand.default", (), (Value(TensorType((), (), FLOAT32)),), ordered=True),
        Node(prims.ASSUME, (), ()),
    ]
    trace, before = SimpleNamespace(forward=mock.Mock(nodes=nodes)), gpus[0].get_state()
    with pytest.raises(Miss), mock.patch("sys._current_frames", lambda: [None]):
        with_rewinding(missing, trace)([])
    assert gpus[0].get_state().equal(before)


def test_a_function_that_initialises_cuda_is_traced_again():
    with (
        mock.patch.object(request, "trace", wraps=request.trace) as trace,
        mock.patch.object(request, "default_generators", lambda: ["cpu", "cuda:0"][: 1 + trace.call_count]),
    ):
        strict(lambda x: x.sin())(torch.ones(2))
    assert trace.call_count == 2
