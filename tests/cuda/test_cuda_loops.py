"""Losses in tiles and rolled loops, lowered for a GPU and run under emulation or in Triton's interpreter."""

import functools
from unittest import mock

import pytest
import test_logits
import test_rolling
import test_scan
import torch
from emulation import emulated
from interpretation import IS_FULL, interpreted
from oracle import compare, compiled_graphs, leaf, strict
from replay_cases import counting
from test_cuda_replay import FakeRecorder
from test_logits import LOSSES, head, inputs_for, small_tiles, tiles  # noqa: F401

from foregrad.backends import loops
from foregrad.backends.gpu import replay
from foregrad.backends.gpu.backend import Gpu
from foregrad.plans import plan

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_larger_than_on_the_cpu(monkeypatch):
    monkeypatch.setattr(Gpu, "tile_scale", 1)


@pytest.fixture(params=["cuda", "triton"][: 1 + IS_FULL])
def compile(request):
    with emulated() if request.param == "cuda" else interpreted() as launched:
        yield functools.partial(strict, gpu_backend=request.param)
    assert launched


@pytest.fixture
def counts():
    with mock.patch.object(replay, "recorder_for", lambda _, recorder=FakeRecorder(): recorder), counting() as counts:  # noqa: B008
        yield counts


@pytest.mark.parametrize("name", LOSSES if IS_FULL else ["plain", "dpo"])
def test_logits_are_never_whole_and_ignored_rows_never_computed(compile, name, tiles):  # noqa: F811
    with mock.patch.object(test_logits, "strict", compile):
        test_logits.check_tiles(name, False, tiles)


def test_a_capture_takes_all_rows_and_reads_no_tangent(compile, tiles):  # noqa: F811
    function, inputs = head(LOSSES["plain"]), inputs_for()
    with (
        mock.patch.object(loops, "is_capturing", lambda: True),
        mock.patch.object(plan, "is_capturing", lambda: True),
        mock.patch.object(plan.math, "isfinite", wraps=plan.math.isfinite) as isfinite,
    ):
        test_logits.check(function, inputs, compile(function))
    assert sum(tiles) == inputs[-1].numel()
    assert not any(isinstance(call.args[0], torch.Tensor) for call in isfinite.call_args_list)


def test_a_tiled_loss_is_replayed_for_any_labels(compile, counts):
    compiled = compile(function := head(LOSSES["plain"]), cuda_graphs=True)
    *inputs, labels = inputs_for()  # the fake capture runs its kernels, so it must not be given a buffer for these
    with compiled_graphs() as graphs:
        for ignored in 0.6, 0.1, 0.9, 0.5, 0:
            counts.reset()
            test_logits.check(function, (*inputs, labels.copy_(inputs_for(ignored)[-1])), compiled)
    test_logits.assert_never_whole(graphs)
    assert counts.replays == 2


@pytest.mark.parametrize("name", ["by_appending", "by_writing", "by_runge_kutta"][: 3 if IS_FULL else 1])
def test_a_python_loop_is_rolled_and_replayed(compile, counts, name):
    compiled = compile(function := getattr(test_rolling, name), cuda_graphs=True)
    with compiled_graphs() as graphs:
        for _ in range(5):
            counts.reset()
            inputs = leaf(8, 16, 6), (torch.randn(6, 6) / 3).requires_grad_()
            test_scan.check(function, compiled, inputs, inputs)
    assert len(test_scan.loops_in(graphs)) == counts.replays == 2


@pytest.mark.parametrize("has_loop", [False, True])
def test_a_number_that_changes_is_replayed_only_outside_a_loop(compile, counts, has_loop):
    def function(xs, rate):
        h = xs[0]
        for x in xs:
            h = (h * (rate if has_loop else 0.5) + x).tanh()
        return h * rate

    compiled, xs = compile(function, dynamic=True, cuda_graphs=True), torch.nn.Parameter(torch.randn(16, 8), False)
    with compiled_graphs() as graphs:
        for rate in 0.1, 0.2, 0.3, 0.4:
            compare(function(xs, rate), compiled(xs, rate))
    assert test_scan.loops_in(graphs) and bool(counts.replays) != has_loop


def test_a_while_loop_is_not_replayed(compile, counts):
    def function(x):
        return torch.while_loop(lambda x: x.sum() < 100, lambda x: (x * 1.5,), (x,))[0]

    compiled = compile(function, cuda_graphs=True)
    for scale in 1, 0.1, 5, 0.01:
        compare(function(x := torch.rand(8) * scale), compiled(x))
    assert not counts.replays


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_trip_is_one_matmul_and_copies_nothing(compile, dtype):
    def function(xs, weight, bias):
        h, hs = xs[0], []
        for x in xs:
            hs.append(h := (torch.nn.functional.linear(x, weight, bias) + h @ weight).tanh())
        return torch.stack(hs)

    inputs = [torch.randn(shape).div(3).to(dtype) for shape in ((24, 4, 8), (8, 8), (8,))]
    with (
        compiled_graphs() as graphs,
        mock.patch.object(loops.torch_compat, "copy_all", wraps=loops.torch_compat.copy_all) as copies,
    ):
        compare(function(*inputs), compile(function)(*inputs))
    (loop,) = test_scan.loops_in(graphs)
    assert sum(node.op == "prim.dot" for node in loop.body.nodes) == 1 and copies.call_count <= 2
