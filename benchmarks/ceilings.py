"""How near a step comes to what the machine can do: its measured FMA peak, and its bandwidth for a large copy."""

import ctypes
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry, shape_wrapper
from workloads import Built

from foregrad.native.compiler import build, host_target
from foregrad.native.threads import runtime_address

CHAINS, TURNS = 12, 4_000_000  # enough independent sums to hide an FMA's latency
PEAK = f"""
#include "foregrad.h"
static void spin(void *result, int thread, int threads) {{
    vf32 sums[{CHAINS}], tiny = splat_f32(*(f32 *)result);
    _Pragma("GCC unroll 16") for (int i = 0; i < {CHAINS}; i++) sums[i] = splat_f32(i);
    for (int turn = 0; turn < {TURNS}; turn++)
        _Pragma("GCC unroll 16") for (int i = 0; i < {CHAINS}; i++) sums[i] = fma_f32(tiny, tiny, sums[i]);
    _Pragma("GCC unroll 16") for (int i = 1; i < {CHAINS}; i++) sums[0] += sums[i];
    if (sums[0][0] < 0) *(f32 *)result = sums[0][0];
}}
void kernel(const fg_runtime *runtime, int threads) {{
    f32 result = 1e-3f;
    fg_parallel(runtime, threads, spin, &result);
}}
"""


def best_seconds(call: Callable[[], Any]) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_flops() -> float:
    lanes, threads = host_target().vector_bytes // 4, torch.get_num_threads()
    kernel = build(f"#define FG_LANES {lanes}{PEAK}").result().kernel
    return (
        2 * lanes * CHAINS * TURNS * threads / best_seconds(lambda: kernel(ctypes.c_void_p(runtime_address()), threads))
    )


def copy_bytes_per_second() -> float:
    source, target = torch.ones(2, 2**26)
    return 2 * source.nbytes / best_seconds(lambda: target.copy_(source))


class _Counter(TorchDispatchMode):
    """torch's own one follows modules with hooks, which refuse a `torch.autograd.grad` inside the forward."""

    def __init__(self, formulas: dict[Any, Callable[..., int]]) -> None:
        super().__init__()
        self.formulas, self.total = formulas, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if formula := self.formulas.get(op.overloadpacket):
            self.total += formula(*args, **kwargs or {}, out_val=result)
        return result


def flops_of(built: Built) -> int:
    """Of the products and convolutions in eager's step, and of attention as if nothing were masked."""

    def attention(products: int, first: int) -> Callable[..., int]:
        return lambda *shapes, **options: 2 * products * math.prod(shapes[first]) * shapes[first + 1][-2]

    aten, (module, args) = torch.ops.aten, built
    flash = aten._scaled_dot_product_flash_attention_for_cpu, aten._scaled_dot_product_flash_attention_for_cpu_backward
    formulas = {flash[0]: shape_wrapper(attention(2, 0)), flash[1]: shape_wrapper(attention(5, 1))}
    with _Counter(flop_registry | formulas) as counter:
        module(*args).backward()
    return counter.total


def shares(built: Built, step_seconds: float) -> dict[str, float]:
    """The least traffic is to read each parameter and input in both passes, and to write its gradient."""
    module, args = built
    least_bytes = sum(tensor.nbytes * (2 + tensor.requires_grad) for tensor in (*module.parameters(), *args))
    peak, bandwidth = peak_flops(), copy_bytes_per_second()
    return {
        "peak_gflops": peak / 1e9,
        "copy_gb_per_s": bandwidth / 1e9,
        "share_of_fma_peak": flops_of(built) / step_seconds / peak,
        "share_of_bandwidth": least_bytes / step_seconds / bandwidth,
    }
