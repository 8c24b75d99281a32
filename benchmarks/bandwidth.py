"""Functions that memory alone should limit, and their speed as a share of a plain copy's."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from worker import Readings, compile_with

ELEMENTS = {"gpu": 2**27, "tiny": 2**18}  # 512 MiB of float32 is ten times an H100's L2 cache
CALLS = 8
HEAD_START_CYCLES = 10_000_000
BOUNDS = {torch.float32: 1e-5, torch.bfloat16: 2**-7}  # on the relative error of all results together


class Case(NamedTuple):
    function: Callable[..., Any]
    make_inputs: Callable[[], Sequence[Tensor]]


def cases(size: str) -> dict[str, Case]:
    count = ELEMENTS[size]

    def numbers(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype).normal_(0.5)  # off centre, so that sums do not cancel

    def rows(width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return numbers(count // width, width, dtype=dtype)

    def with_columns(columns: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return [rows(1024, dtype), *(numbers(1024, dtype=dtype) for _ in range(columns))]

    def layer_norm_saved() -> list[Tensor]:
        x, weight, bias = with_columns(2)
        return [rows(1024), x, *torch.native_layer_norm(x, (1024,), weight, bias, 1e-5)[1:], weight, bias]

    def layer_norm_backward(gradient: Tensor, x: Tensor, *saved: Tensor) -> Any:
        return torch.ops.aten.native_layer_norm_backward(gradient, x, [1024], *saved, [True] * 3)

    def pointwise(x: Tensor, y: Tensor) -> Tensor:
        return (x * y + 1).relu()

    def bias_and_gelu(x: Tensor, bias: Tensor) -> Tensor:
        return F.gelu(x + bias)

    def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, (1024,), weight, bias)

    def softmax(width: int, dtype: torch.dtype = torch.float32) -> Case:
        return Case(lambda x: x.softmax(-1), lambda: [rows(width, dtype)])

    half, odd = torch.bfloat16, (count // 1021 | 1, 1021)
    return {
        "pointwise": Case(pointwise, lambda: [numbers(count), numbers(count)]),
        "pointwise, bfloat16": Case(pointwise, lambda: [numbers(count, dtype=half), numbers(count, dtype=half)]),
        "bias and gelu": Case(bias_and_gelu, lambda: with_columns(1)),
        "bias and gelu, bfloat16": Case(bias_and_gelu, lambda: with_columns(1, half)),
        "bias and gelu, odd sizes": Case(bias_and_gelu, lambda: [numbers(*odd), numbers(odd[1])]),
        "transposed copy": Case(lambda x: x.t().contiguous(), lambda: [rows(8192)]),
        **{f"softmax over {width}": softmax(width) for width in (128, 1024, 4096, 50257)},
        "softmax over 4096, bfloat16": softmax(4096, half),
        "layer norm": Case(layer_norm, lambda: with_columns(2)),
        "layer norm, bfloat16": Case(layer_norm, lambda: with_columns(2, half)),
        "layer norm backward": Case(layer_norm_backward, layer_norm_saved),
        "column sum": Case(lambda x: x.sum(0), lambda: [rows(1024)]),
        "full sum": Case(lambda x: x.sum(), lambda: [numbers(count)]),
        "batch norm statistics": Case(
            lambda x: (x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0)),
            lambda: [numbers(count // (64 * 56 * 56), 64, 56, 56)],
        ),
        # Each row is looked up once, so the whole table counts as read.
        "embedding": Case(
            lambda ids, table: F.embedding(ids, table), lambda: [torch.randperm(count // 1024), rows(1024)]
        ),
    }


def inputs_of(case: Case, device: str) -> Sequence[Tensor]:
    with torch.device(device):
        return case.make_inputs()


def compile_case(case: Case, backend: str, device: str) -> Callable[..., Any]:
    function = compile_with(backend, case.function)
    function(*inputs_of(case, device))
    return function


def relative_error(want: Sequence[Tensor], got: Sequence[Tensor]) -> float:
    """Of all the elements together, in the Euclidean norm."""
    distance = sum((b.double() - a).square().sum() for a, b in zip(want, got, strict=True))
    return (distance / sum(a.double().square().sum() for a in want)).sqrt().item()


def seconds_on_gpu(call: Callable[[], Any]) -> float:
    """The GPU spins until all the calls are queued, so it never waits for Python."""
    for attempt in range(4):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(HEAD_START_CYCLES * 4**attempt)
        start.record()
        for _ in range(CALLS):
            call()
        end.record()
        was_queued_in_time = not start.query()
        end.synchronize()
        if was_queued_in_time:
            return start.elapsed_time(end) / 1e3 / CALLS
    raise RuntimeError("the function waits for the GPU")


def seconds_on_cpu(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def seconds_per_call(call: Callable[[], Any], device: str, rounds: int) -> float:
    call()
    return statistics.median((seconds_on_gpu if device == "cuda" else seconds_on_cpu)(call) for _ in range(rounds))


def copy_bytes_per_second(device: str, size: str, rounds: int) -> float:
    source, target = (torch.randn(ELEMENTS[size], device=device) for _ in range(2))
    return 2 * source.nbytes / seconds_per_call(lambda: target.copy_(source), device, rounds)


def measure(case: Case, function: Callable[..., Any], device: str, rounds: int, copy_speed: float) -> Readings:
    inputs = inputs_of(case, device)
    want, got = ([out] if isinstance(out := run(*inputs), Tensor) else out for run in (case.function, function))
    least_bytes = sum(tensor.nbytes for tensor in (*inputs, *want))
    seconds = seconds_per_call(lambda: function(*inputs), device, rounds)
    return {
        "us": 1e6 * seconds,
        "least_bytes": least_bytes,
        "gb_per_s": least_bytes / seconds / 1e9,
        "share_of_copy": least_bytes / seconds / copy_speed,
        "error": relative_error(want, got),
        "bound": BOUNDS[want[0].dtype],
    }
