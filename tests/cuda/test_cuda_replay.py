"""When steps are replayed: on CPU tensors, with a fake capture that works on raw addresses as the real one does."""

import contextlib
import dataclasses
import gc
import threading
import weakref
from unittest import mock

import pytest
import replay_cases
import torch
from oracle import compare, compiled_variants, strict
from replay_cases import CASES, Net, batch, counting, loss_of, run

from foregrad.backends.gpu import graph_capture, replay
from foregrad.backends.program import Program
from foregrad.jit import request
from foregrad.tensor_types import type_of
from foregrad.torch_compat import streams


def by_address(tensor):
    """The same memory, without holding it."""
    if tensor is None or not tensor.numel():
        return tensor
    size = type_of(tensor).extent * tensor.itemsize
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, size)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


class FakeRecorder:
    device = torch.device("cpu")

    def __init__(self):
        self.stream, self.errors, self.is_capturing = 0, [], False
        self.waits = []

    def context(self):
        return None if self.is_capturing else (self.stream, torch.is_inference_mode_enabled())

    def wait_for_rng_ops(self):
        pass

    def wait_for(self, readers):
        self.waits.append(readers)

    def may_capture(self):
        return True

    def capture(self, step, inputs):
        if self.errors:
            raise self.errors.pop()
        before, state = [tensor.untyped_storage().clone() for tensor in inputs], torch.get_rng_state()
        outputs = step([*inputs], {})
        torch.set_rng_state(state)
        for tensor, contents in zip(inputs, before, strict=True):
            tensor.untyped_storage().copy_(contents)
        borrowed = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        storages = [tensor.untyped_storage() for tensor in outputs]
        targets = [None if at.data_ptr() in borrowed else weakref.ref(at) for at in storages]
        addresses = [None if target is None else target().data_ptr() for target in targets]
        sources = [*map(by_address, inputs)]

        def launch():
            for target, address, result in zip(targets, addresses, step([*sources], {}), strict=True):
                if address:
                    assert target().data_ptr() == address, "it would write to freed memory"
                    target().copy_(result.untyped_storage())

        return launch, outputs


@pytest.fixture
def fake():
    def link(step):
        return replay.link_replaying(dataclasses.replace(step, is_replayable=True))

    recorder = FakeRecorder()
    with (
        mock.patch.object(replay, "recorder_for", lambda _: recorder),
        mock.patch.object(request, "link_replaying", link),
    ):
        yield recorder


def replaying(function):
    return strict(function, cuda_graphs=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_loops_match_eager_and_settle(fake, case):
    assert run(case, "cpu").is_settled


def test_a_plain_loop_has_one_recording_for_each_step_and_copies_only_what_is_new(fake):
    counts = run(replay_cases.losses_kept_in_a_list, "cpu", "dynamo")
    assert sorted(len(recording.copied) for recording in counts.recordings) == [1, 2]  # the batch, and the tangent


def test_shared_layers_copy_no_saved_tensors(fake):
    counts = run(replay_cases.layers_that_share_a_step, "cpu")
    assert len(counts.recordings) == 6
    assert max(len(recording.copied) for recording in counts.recordings) <= 2


def test_recordings_are_bounded_when_many_outputs_are_kept(fake):
    def keep_all(compile, device, steps):
        step = compile(lambda x: [x * number for number in range(2, 8)])
        return [step(batch(device)) for _ in steps]

    counts = run(keep_all, "cpu")
    assert len(counts.recordings) == replay.MAX_ALIKE and not counts.replays


def test_parameters_that_keep_moving_are_copied(fake):
    def move(compile, device, steps):
        weight, step, seen = torch.nn.Parameter(batch(device)), compile(lambda w: w.sin()), []
        for _ in steps:
            weight.data = batch(device)
            seen.append(step(weight).detach().clone())
        return seen

    counts = run(move, "cpu")
    assert counts.replays == counts.calls and len(counts.recordings) == 1


def test_a_new_input_that_is_overwritten_is_never_copied(fake):
    def double(compile, device, steps):
        step, batches = compile(lambda x: x.mul_(2)), [batch(device) for _ in range(replay_cases.STEPS)]
        return [step(batches[number]) for number in steps], batches

    assert not run(double, "cpu").replays


def test_an_input_that_is_read_outside_its_elements_is_never_copied(fake):
    def around(compile, device, steps):
        step = compile(lambda x: x.as_strided((8,), (1,), 0) * 2)
        return [step(batch(device)[1]) for _ in steps]

    assert not run(around, "cpu").replays


def test_a_step_that_prints_is_never_replayed(fake):
    step = replaying(lambda x: (torch.ops.aten._print("hello"), x.sin())[1])
    with counting() as counts:
        for _ in range(3):
            step(torch.ones(2))
    assert not counts.replays


def test_outputs_have_version_counters_of_their_own(fake):
    step, x = replaying(lambda x: x.exp()), torch.randn(3, requires_grad=True)
    with counting() as counts:
        for _ in range(4):
            y = step(x)
            assert y._version == 0
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                y.add_(1).sum().backward()
            del y
    assert counts.replays == 3


def test_a_failed_capture_is_not_tried_again_and_changes_nothing(fake, caplog):
    fake.errors = [RuntimeError("operation not permitted when stream is capturing")]
    counts = run(replay_cases.inputs_that_are_written, "cpu")
    assert counts.calls and not (counts.replays or counts.captures)
    assert caplog.text.count("runs without one: operation not permitted") == 1


def test_a_capture_that_runs_out_of_memory_is_tried_once_more(fake):
    fake.errors = [torch.OutOfMemoryError()]
    assert run(replay_cases.inputs_that_are_written, "cpu").is_settled


@pytest.mark.parametrize("breaks", [False, True])
def test_a_capture_is_fenced_by_the_callers_stream_and_a_broken_one_is_repaired(breaks):
    calls = mock.MagicMock()
    calls.cuda.CUDAGraph().capture_end.side_effect = [RuntimeError("invalidated"), None] if breaks else None
    calls.cuda.stream().__exit__.return_value = False
    recorder = graph_capture.Recorder(torch.device("cpu", 0))
    recorder._new_stream = lambda: calls.own
    calls.private.synchronizing_afterwards().__exit__.return_value = False
    calls.reset_mock()
    with (
        mock.patch.object(torch, "cuda", calls.cuda),
        mock.patch.object(graph_capture, "streams", calls.private),
        pytest.raises(RuntimeError, match="invalidated") if breaks else contextlib.nullcontext(),
    ):
        recorder.capture(calls.step, [])
    names = [name.rpartition(".")[2] for name, _, _ in calls.mock_calls]
    order = [name for name in names if name.startswith(("wait", "capture", "step", "close"))]
    repair = ["close_pool", "capture_begin", "capture_end"] * breaks
    assert order == ["wait_stream", "capture_begin", "step", "capture_end", *repair, "wait_stream"]
    assert gc.isenabled()


def test_graphs_that_are_alive_never_share_a_stream_and_so_a_workspace():
    class Graph:
        replay = capture_begin = capture_end = lambda *args, **kwargs: None

    recorder, cuda = graph_capture.Recorder(torch.device("cpu", 0)), mock.MagicMock(CUDAGraph=Graph)
    recorder._new_stream = recorder.wait_for_rng_ops = mock.Mock
    with mock.patch.object(torch, "cuda", cuda):
        kept = [recorder.capture(mock.Mock(), []) for _ in range(2)]
        kept[0] = None
        recorder.capture(mock.Mock(), [])
    first, second, third = (call.args[0] for call in cuda.stream.call_args_list)
    assert first is third is not second


def test_a_replay_waits_for_the_streams_that_its_results_were_recorded_on(fake):
    step, x, side, recorded = replaying(lambda x: x.sin()), torch.randn(4), torch.Stream("cpu"), []
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("record_stream", lambda tensor, stream: recorded.append(stream), "CPU")
        for _ in range(3):
            step(x)
        x.record_stream(side)
        step(x)[1:].record_stream(side)
        assert not fake.waits
        for _ in range(2):
            compare(x.sin(), step(x))
    assert fake.waits == [{side}] and recorded == [side, side]


def test_another_thread_synchronises_only_after_the_capture(monkeypatch):
    order = []
    monkeypatch.setattr(torch._C, "_cuda_synchronize", original := lambda: order.append("synchronize"), raising=False)
    with streams.synchronizing_afterwards():
        (thread := threading.Thread(target=torch._C._cuda_synchronize)).start()
        thread.join(0.05)
        order.append("capture")
    thread.join()
    assert order == ["capture", "synchronize"] and torch._C._cuda_synchronize is original


def test_a_capture_that_holds_the_generator_waits_until_no_other_thread_can_draw(monkeypatch):
    monkeypatch.setattr(streams, "CAPTURE_HOLDS_GENERATOR", True)
    recorder, started, done = graph_capture.Recorder(torch.device("cpu", 0)), threading.Event(), threading.Event()
    (loader := threading.Thread(target=lambda: (started.set(), done.wait(), torch.rand(1)))).start()
    started.wait()
    is_allowed = recorder.may_capture()
    done.set()
    loader.join()
    assert not is_allowed and recorder.may_capture()


def test_each_stream_has_its_own_recording_and_the_users_capture_has_none(fake):
    step, x = replaying(lambda x: x.sin()), torch.randn(3)
    with counting() as counts:
        for fake.stream in (0, 0, 1, 1, 0, 1):
            compare(x.sin(), step(x))
        fake.is_capturing = True
        compare(x.sin(), step(x))
    assert (counts.calls, counts.replays, counts.captures) == (7, 4, 2)


def test_attentions_backward_gets_its_seed_on_the_host():
    op = "aten._scaled_dot_product_efficient_attention_backward.default"
    step = Program(["return op0(*inputs)"], {}, {"op0": (op, False)}, {}, [], False, False, {})
    seed, offset = mock.Mock(), mock.Mock()
    with mock.patch.object(replay.torch_compat, "callable_for", return_value=lambda *args: args[7:9]):
        backward = replay.link_beside_replays(step)
        assert backward([*range(7), seed, offset, 0.1]) == (seed.cpu(), offset.cpu())
        assert backward([*range(7), seed, offset, 0.0]) == (seed, offset)
    for name, (rate, position) in replay.SEEDED_BY_FORWARD.items():
        names = [argument.name for argument in replay.torch_compat.operator_named(name)._schema.arguments]
        assert [names[rate], *names[position : position + 2]] == ["dropout_p", "philox_seed", "philox_offset"]


@pytest.mark.parametrize(
    ("mode", "replays"),
    [("default", False), ("max-autotune-no-cudagraphs", False), ("reduce-overhead", True), ("max-autotune", True)],
)
def test_modes(fake, mode, replays):
    torch.compiler.reset()
    step, x = torch.compile(lambda x: x.sin(), backend="foregrad", mode=mode), torch.randn(3)
    with counting() as counts:
        for _ in range(3):
            compare(x.sin(), step(x))
    assert bool(counts.replays) == replays


def test_an_unknown_mode():
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"no mode 'reduce_overhead'\. Did you mean 'reduce-overhead'"):
        torch.compile(lambda x: x.sin(), backend="foregrad", mode="reduce_overhead")(torch.ones(2))


def test_on_the_cpu_the_mode_changes_nothing():
    torch.compiler.reset()
    loss, x = loss_of(Net("cpu")), batch("cpu")
    step = torch.compile(loss, backend="foregrad", mode="reduce-overhead")
    with counting() as counts, compiled_variants() as variants:
        for _ in range(3):
            compare(loss(x), step(x))
    assert variants and not counts.calls
