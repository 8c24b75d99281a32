"""Prints the time per element of each vectorised function beside ATen's, on one thread and in cache."""

import functools
import time

import torch
from native_kernels import DTYPES, Kernels, layouts, map_kernel

NAMES = ("exp", "exp2", "expm1", "sigmoid", "tanh", "erf", "log", "log2", "log10", "log1p", "sin", "cos", "pow")
ELEMENTS = 32768


def nanoseconds_per_element(*calls):
    """The best of many interleaved runs of each call."""
    best = [float("inf")] * len(calls)
    for _ in range(1000):
        for k, call in enumerate(calls):
            start = time.perf_counter_ns()
            call()
            best[k] = min(best[k], time.perf_counter_ns() - start)
    return [nanoseconds / ELEMENTS for nanoseconds in best]


def measure(name, T, layout):
    operands = [torch.rand(ELEMENTS, dtype=DTYPES[T]) * 4 for _ in range(2 if name == "pow" else 1)]
    text = map_kernel("kernel", T, [T] * len(operands), f"{name}_{T}({', '.join('ab'[: len(operands)])})")
    out = torch.empty_like(operands[0])
    ours = Kernels(layout, text, "foregrad_math.h").bind("kernel", [out, *operands], ELEMENTS)
    return nanoseconds_per_element(ours, functools.partial(getattr(torch, name), *operands, out=out))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for_f32, for_f64 = layouts()[:2]
    print(f"| ns per element, {for_f32.target.name} | f32 | ATen f32 | f64 | ATen f64 |\n|---|---|---|---|---|")
    for name in NAMES:
        times = measure(name, "f32", for_f32) + measure(name, "f64", for_f64)
        print(f"| {name} | " + " | ".join(f"{value:.2f}" for value in times) + " |")
