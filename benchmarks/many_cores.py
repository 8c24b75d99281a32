"""Predicts a training step's parallel efficiency on more cores than this machine has. Nothing here is a measured speed.

Each workload is compiled for that many threads, and its real kernels run with one thread's share after another's
(many_cores.c). A parallel region is predicted to take as long as its slowest thread, plus a fixed time to wake the
team. All else is serial, apart from long calls of ATen, which are taken to scale as our own regions do. Memory
bandwidth and shared caches are not modelled, and this machine's noise counts as imbalance.
"""

import argparse
import ctypes
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from rich.console import Console
from rich.table import Table
from worker import compile_step
from workloads import WORKLOADS

from foregrad import torch_compat
from foregrad.backends import program
from foregrad.native import compiler, threads
from foregrad.plans.plan import FusedPlan

WAKE_SECONDS, LONG_CALL_SECONDS, ROUNDS = 5e-6, 2e-4, 3
SERIAL_OPERATORS = "aten.bernoulli", "aten.uniform", "aten.normal", "aten.rand"  # one generator, in order
HEADER = "void on_next_task(void);\n#define __atomic_fetch_add(...) (on_next_task(), __atomic_fetch_add(__VA_ARGS__))\n"


class Prediction(NamedTuple):
    seconds: float
    serial: float  # seconds, as is the next
    in_aten: float
    balance: float  # the mean thread's time in the regions, over the slowest one's


class Simulator:
    def __init__(self, folder: Path) -> None:
        command, self.in_aten = compiler.find_compiler(), 0.0
        source, built = Path(__file__).with_suffix(".c"), folder / "runtime.so"
        subprocess.run([*command, "-O2", "-shared", "-fPIC", source, "-o", built], check=True)
        self.library = ctypes.CDLL(str(built), ctypes.RTLD_GLOBAL)
        (header := folder / "tasks.h").write_text(HEADER)
        os.environ.update(CC=shlex.join([*command, "-include", str(header)]), FOREGRAD_CACHE_DIR=str(folder / "cache"))
        for name, _ in threads._runtime._fields_:
            setattr(threads._runtime, name, ctypes.cast(self.library[name], ctypes.c_void_p))
        self.team = ctypes.c_int.in_dll(self.library, "team")

    def timed(self, op: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start, result = time.perf_counter(), function(*args, **kwargs)
            seconds = time.perf_counter() - start
            self.in_aten += seconds * (seconds > LONG_CALL_SECONDS)
            return result

        return function if op.startswith(SERIAL_OPERATORS) else call

    def predict(self, step: Callable[[], Any]) -> Prediction:
        sums = [ctypes.c_double.in_dll(self.library, name) for name in ("measured", "predicted", "busy", "regions")]
        for total in sums:
            total.value = self.in_aten = 0.0
        start = time.perf_counter()
        step()
        seconds = time.perf_counter() - start
        measured, predicted, busy, regions = (total.value for total in sums)
        serial, parallel = seconds - measured - self.in_aten, predicted + regions * WAKE_SECONDS
        in_aten = self.in_aten * (parallel / busy if busy else 1)
        return Prediction(serial + parallel + in_aten, serial, self.in_aten, busy / self.team.value / (predicted or 1))


def predictions(simulator: Simulator, name: str, counts: list[int]) -> list[Prediction]:
    """The quickest of some interleaved rounds, for each number of threads."""
    steps, built = {}, WORKLOADS[name]()
    for count in counts:
        simulator.team.value = count
        steps[count] = compile_step(built, "foregrad.compile")
    rounds = []
    for _ in range(ROUNDS):
        rounds.append([])
        for count, step in steps.items():
            simulator.team.value = count
            rounds[-1].append(simulator.predict(step))
    return [*map(min, zip(*rounds, strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS], metavar="WORKLOAD")
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64], choices=range(2, 1025), metavar="N")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    headings = "Workload", "Threads", "Serial fraction", "In ATen", "Load balance", "Predicted efficiency"
    table, entry_point = Table(*headings, title="A prediction, not a measurement"), torch_compat.lasting_entry_point
    with tempfile.TemporaryDirectory() as folder:
        simulator = Simulator(Path(folder))
        with (
            mock.patch.object(torch, "get_num_threads", lambda: simulator.team.value),
            mock.patch.dict(program._SCOPE, get_num_threads=torch.get_num_threads),
            mock.patch.object(
                torch_compat, "lasting_entry_point", lambda op, *rest: simulator.timed(op, entry_point(op, *rest))
            ),
            mock.patch.object(FusedPlan, "is_cached", False),
        ):
            for name in arguments.workloads:
                alone, *others = predictions(simulator, name, [1, *arguments.threads])
                for count, found in zip(arguments.threads, others, strict=True):
                    shares = found.serial / alone.seconds, found.in_aten / alone.seconds, found.balance
                    figures = *shares, alone.seconds / count / found.seconds
                    table.add_row(name, str(count), *(f"{figure:.1%}" for figure in figures))
    Console().print(table)


if __name__ == "__main__":
    main()
