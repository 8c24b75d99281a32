"""Time custom operators against their peers, in turns, and time loading them from an empty cache.

A ratio is ours over the peer's: the median over the rounds, with its quartiles. Loads are timed in new processes that
have imported torch and foregrad.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from foregrad import ops

EXAMPLE = Path(__file__).parents[1] / "examples/operators/my_ops.c"
PLAIN = """
#include "foregrad_op.h"
FG_LOOP(loops, f32) {
    FG_VECTORS(i, n) store_f32(out + i, 1, n, load_f32(in[0] + i, 1, n) + load_f32(in[1] + i, 1, n));
}
FG_OPERATOR("add(Tensor self, Tensor other) -> Tensor", .loops = loops);
"""
TABLE = """
- func: swiglu(Tensor gate, Tensor up, *, Scalar beta=1) -> Tensor
  body: gate * sigmoid(beta * gate) * up
- func: my_add(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
  body: self + alpha * other
"""


def load_table():
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "ops.yaml")).write_text(TABLE)
        return ops.load(path, namespace="table_ops")


LOADS = {
    "inline C": lambda: ops.load_inline(PLAIN, namespace="plain_ops").add,
    "my_ops.c": lambda: ops.load(EXAMPLE, namespace="c_ops").my_add,
    "table": lambda: load_table().swiglu,
}


def custom_ops() -> tuple[Callable, Callable]:
    @torch.library.custom_op("peer::swiglu", mutates_args=())
    def swiglu(gate: Tensor, up: Tensor) -> Tensor:
        return torch.nn.functional.silu(gate) * up

    @torch.library.custom_op("peer::my_add", mutates_args=())
    def my_add(a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def swiglu_backward(ctx, grad):
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), grad * torch.nn.functional.silu(gate)

    swiglu.register_autograd(swiglu_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    my_add.register_autograd(lambda ctx, grad: (grad, grad))
    return swiglu, my_add


def compare(label: str, ours: Callable, peer: Callable, a: Tensor, b: Tensor, rounds: int) -> None:
    torch.testing.assert_close(ours(a, b), peer(a, b))
    calls, times = 100 if a.numel() < 1000 else 1, {ours: [], peer: []}
    for round in range(rounds):
        for function in (ours, peer) if round % 2 else (peer, ours):
            start = time.perf_counter()
            for _ in range(calls):
                function(a, b)
            times[function].append((time.perf_counter() - start) / calls * 1e6)
    low, median, high = statistics.quantiles(own / other for own, other in zip(*times.values(), strict=True))
    medians = " / ".join(f"{statistics.median(samples):.1f}" for samples in times.values())
    print(f"  {label:<40}{median:5.2f}  ({low:.2f} to {high:.2f})  {medians} us", flush=True)


def compare_calls(rounds: int) -> None:
    plain, c_add, table = LOADS["inline C"](), LOADS["my_ops.c"](), load_table()
    tiny, learnt = [torch.randn(8) for _ in "ab"], [torch.randn(8, requires_grad=True) for _ in "ab"]
    print("Tiny tensors, against torch.add")
    compare("plain C operator", plain, torch.add, *tiny, rounds)
    compare("C my_add, with derivatives", c_add, torch.add, *tiny, rounds)
    print("Tiny tensors, against torch.library.custom_op")
    for name, peer in zip(("swiglu", "my_add"), custom_ops(), strict=True):
        compare(f"table {name}", getattr(table, name), peer, *tiny, rounds)
        compare(f"table {name}, recording gradients", getattr(table, name), peer, *learnt, rounds)
    print(f"Large tensors, against torch.add, on {torch.get_num_threads()} thread(s)")
    a, b = torch.randn(1000, 2000), torch.randn(1000, 2000)
    layouts = {
        "contiguous": (a, b),
        "every second element": (a[:, ::2], b[:, ::2]),
        "one transposed": (a, b.view(2000, 1000).T),
        "broadcast row": (a, b[0]),
        "broadcast column": (a, b[:, :1]),
        "broadcast row of 4": (a.view(-1, 4), b[0, :4]),
    }
    for layout, operands in layouts.items():
        compare(f"C my_add, {layout}", c_add, torch.add, *operands, rounds)
        compare(f"table my_add, {layout}", table.my_add, torch.add, *operands, rounds)


def time_load(name: str) -> None:
    a, start = torch.ones(8), time.perf_counter()
    LOADS[name]()(a, a)
    print(time.perf_counter() - start)


def compare_loads(samples: int) -> None:
    print("Loading from an empty cache, and the first call")
    for name in LOADS:
        times = []
        for _ in range(samples):
            with tempfile.TemporaryDirectory() as cache:
                environment = os.environ | {"FOREGRAD_CACHE_DIR": cache, "FOREGRAD_REDIS_URL": ""}
                times.append(
                    float(subprocess.check_output([sys.executable, __file__, "--load", name], env=environment))
                )
        print(f"  {name:<40}{statistics.median(times):5.2f} s ({min(times):.2f} to {max(times):.2f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--loads", type=int, default=3, help="processes for each kind of load")
    parser.add_argument("--load", choices=LOADS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.load:
        return time_load(arguments.load)
    torch.set_num_threads(arguments.threads)
    compare_calls(arguments.rounds)
    if arguments.loads:
        compare_loads(arguments.loads)


if __name__ == "__main__":
    main()
