"""CUDA graphs, for real."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
from oracle import compare, strict
from replay_cases import (
    CASES,
    WHOLE_STEPS,
    Net,
    batch,
    counting,
    descend,
    gradients,
    loss_of,
    losses_kept_in_a_list,
    run,
)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from foregrad.backends.gpu import replay

DELAY = 20_000_000  # cycles


def replaying(function):
    return strict(function, cuda_graphs=True)


@contextlib.contextmanager
def never_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_loops_match_eager_and_settle(case):
    assert run(case, "cuda").is_settled


@pytest.mark.parametrize("name", WHOLE_STEPS)
def test_a_whole_step_is_one_replay_while_its_learning_rate_changes(name):
    counts = run(WHOLE_STEPS[name], "cuda")
    assert counts.is_settled and counts.replays == 3 and len(counts.recordings) == 1


def test_the_mode_replays_and_a_steady_step_neither_synchronises_nor_grows():
    torch.compiler.reset()
    net = Net("cuda")
    step, sizes = torch.compile(loss_of(net), backend="foregrad", mode="reduce-overhead"), []
    with counting() as counts:
        for number in range(10):
            counts.reset()
            net.zero_grad()
            with never_synchronising() if number > 2 else contextlib.nullcontext():
                (loss := step(x := batch("cuda"))).backward()
            sizes.append(torch.cuda.memory_reserved())
    assert (counts.calls, counts.replays, len(counts.recordings)) == (2, 2, 2)
    assert sizes[-1] <= sizes[3]
    want = loss_of(net)(x)
    compare((want, torch.autograd.grad(want, [*net.parameters()])), (loss, gradients(net)))


def test_memory_is_returned_with_the_function():
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    x = torch.randn(4096, 4096, device="cuda")
    before, step = reserved(), replaying(lambda x: (x.sin() @ x).sum())
    for _ in range(3):
        step(x)
    assert reserved() >= before + x.nbytes
    del step
    assert reserved() < before + x.nbytes


@pytest.mark.parametrize(
    ("backend", "dtype", "rate", "replays_backward"),
    [
        (SDPBackend.EFFICIENT_ATTENTION, torch.float32, 0.0, True),
        (SDPBackend.EFFICIENT_ATTENTION, torch.float32, 0.25, True),
        (SDPBackend.EFFICIENT_ATTENTION, torch.float32, 0.25, False),
        (SDPBackend.FLASH_ATTENTION, torch.float16, 0.25, True),
    ],
)
def test_attention(backend, dtype, rate, replays_backward):
    def attend(compile, device, steps):
        step, seen = compile(lambda q: nn.functional.scaled_dot_product_attention(q, q, q, dropout_p=rate)), []
        for _ in steps:
            q = torch.randn(2, 2, 16, 16, device=device, dtype=dtype, requires_grad=True)
            with sdpa_kernel(backend):
                y = step(q)
            with (
                contextlib.nullcontext()
                if replays_backward
                else mock.patch.object(replay, "recorder_for", lambda _: None)
            ):
                y.backward(torch.ones_like(y))
            seen += [y.detach().clone(), q.grad.clone()]
        return seen

    counts = run(attend, "cuda", **{} if dtype == torch.float32 else {"rtol": 4e-3, "atol": 4e-3})
    assert counts.replays == (counts.calls if replays_backward else counts.calls // 2) > 0


def test_convolution_batch_norm_and_embedding():
    def train(compile, device, steps):
        layers = nn.Embedding(10, 6), nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh()
        net = nn.Sequential(*layers).to(device, torch.float64)
        step = compile(loss_of(net))
        for _ in steps:
            step(torch.randint(10, (2, 3, 6), device=device)).backward()
            descend(net)
        return [*net.parameters(), *net.buffers()]

    assert run(train, "cuda").is_settled


def test_callers_on_two_streams_get_eagers_numbers():
    def alternate(compile, device, steps):
        step, sides, seen = compile(lambda x: x * torch.rand_like(x)), [torch.cuda.Stream() for _ in range(2)], []
        x = batch(device)
        torch.cuda.synchronize()
        for _ in steps:
            for side in sides:
                with torch.cuda.stream(side):
                    torch.cuda._sleep(DELAY if side is sides[0] else 0)
                    seen.append(step(x))
        torch.cuda.synchronize()
        return seen

    assert run(alternate, "cuda").is_settled


def test_a_capture_does_not_disturb_a_replay_that_is_still_queued():
    def overlap(compile, device, steps):
        first, second = compile(lambda x: x * torch.rand_like(x)), compile(lambda x: x + torch.rand_like(x))
        x, seen = batch(device), []
        for number in steps:
            torch.cuda._sleep(DELAY)
            seen += [first(x), *([second(x)] if number in (0, 4) else [])]
        return seen

    assert run(overlap, "cuda").is_settled


def test_a_step_that_synchronises_runs_as_usual_and_leaves_cuda_usable(caplog):
    def solve(compile, device, steps):
        def noisy_inverse(total, x):
            total.add_(1)
            return torch.linalg.inv(x + torch.rand_like(x) + 8 * torch.eye(4, device=device))

        step, total = compile(noisy_inverse), torch.zeros(2, device=device)
        return [step(total, torch.randn(4, 4, device=device)) for _ in steps], total, batch(device)

    assert not run(solve, "cuda").replays
    assert caplog.text.count("cannot be captured") == 1
    torch.empty(8).pin_memory()
    torch.cuda.empty_cache()
    assert run(losses_kept_in_a_list, "cuda").is_settled


def test_inside_the_users_own_capture():
    net, x, side = Net("cuda"), batch("cuda"), torch.cuda.Stream()
    step = replaying(loss_of(net))
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(x).backward()
            net.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        (loss := step(x)).backward()
    x.normal_()
    graph.replay()
    want = loss_of(net)(x)
    compare((want, torch.autograd.grad(want, [*net.parameters()])), (loss, gradients(net)))


def test_a_result_that_another_stream_still_reads_is_not_overwritten():
    step, side, copies = replaying(lambda x: x * 2), torch.cuda.Stream(), []
    for number in range(6):
        result = step(torch.full((1024,), float(number), device="cuda"))
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**8)
            copies.append(result.clone())
        result.record_stream(side)
        del result
    torch.cuda.synchronize()
    assert [copy.unique().item() for copy in copies] == [0, 2, 4, 6, 8, 10]


def test_a_change_of_matmul_precision_is_followed():
    step, x, before = (
        replaying(lambda x: x @ x),
        torch.randn(256, 256, device="cuda"),
        torch.backends.cuda.matmul.allow_tf32,
    )
    try:
        for torch.backends.cuda.matmul.allow_tf32 in (True, True, True, False, False, False):
            compare(x @ x, step(x))
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before
