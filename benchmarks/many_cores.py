"""Predicts a training step's parallel efficiency on more cores than this machine has. Nothing here is a measured speed.

Each workload is compiled for that many threads, and its real kernels run with one thread's share after another's
(many_cores.c). A parallel region is predicted to take as long as its slowest thread, plus a fixed time to wake the
team. All else is serial, apart from long calls of ATen, which are taken to scale as our own regions do. Each
task's time is its shortest in some interleaved rounds. Memory bandwidth and shared caches are not modelled.
"""

import argparse
import ctypes
import heapq
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from rich.console import Console
from rich.table import Table
from worker import compile_step
from workloads import WORKLOADS

from foregrad import torch_compat
from foregrad.backends import program
from foregrad.native import compiler, threads
from foregrad.plans.plan import FusedPlan

WAKE_SECONDS, LONG_CALL_SECONDS, ROUNDS = 5e-6, 2e-4, 5
SERIAL_OPERATORS = "aten.bernoulli", "aten.uniform", "aten.normal", "aten.rand"  # one generator, in order
HEADER = "void on_next_task(void);\n#define __atomic_fetch_add(...) (on_next_task(), __atomic_fetch_add(__VA_ARGS__))\n"


class Run(NamedTuple):
    serial: float  # seconds, as are the others
    in_aten: float
    times: Any  # as in many_cores.c


class Prediction(NamedTuple):
    seconds: float
    work: float  # seconds of all threads together, as are the next two
    serial: float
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
        self.team, self.count = (ctypes.c_int.in_dll(self.library, name) for name in ("team", "lap_count"))

    def timed(self, op: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start, result = time.perf_counter(), function(*args, **kwargs)
            seconds = time.perf_counter() - start
            self.in_aten += seconds * (seconds > LONG_CALL_SECONDS)
            return result

        return function if op.startswith(SERIAL_OPERATORS) else call

    def run(self, step: Callable[[], Any]) -> Run:
        torch.manual_seed(0)  # so that each round has the same tasks
        self.count.value, self.in_aten, start = 0, 0.0, time.perf_counter()
        step()
        seconds = time.perf_counter() - start
        times = np.array((ctypes.c_double * self.count.value).in_dll(self.library, "laps"))
        return Run(seconds - times[times >= 0].sum() - self.in_aten, self.in_aten, times)


def slowest_thread(region: Sequence[float], threads: int) -> float:
    """Each task goes to the thread that is free first."""
    first_other = len(region) - threads + 1
    ends = sorted([region[0], *region[first_other:]])
    for task in region[1:first_other]:
        heapq.heapreplace(ends, ends[0] + task)
    return max(ends)


def predict(runs: Sequence[Run], threads: int) -> Prediction:
    serial, in_aten, times = (np.min(figures, axis=0) for figures in zip(*runs, strict=True))
    regions = [region[:-1].tolist() for region in np.split(times, np.flatnonzero(times < 0) + 1)[:-1]]
    busy, slowest = sum(map(sum, regions)), sum(slowest_thread(region, threads) for region in regions)
    parallel = slowest + len(regions) * WAKE_SECONDS
    seconds = serial + parallel + in_aten * (parallel / busy if busy else 1)
    return Prediction(seconds, serial + busy + in_aten, serial, in_aten, busy / threads / (slowest or 1))


def predictions(simulator: Simulator, name: str, counts: list[int]) -> list[Prediction]:
    """For each number of threads."""
    steps, built = {}, WORKLOADS[name]()
    for count in counts:
        simulator.team.value = count
        steps[count] = compile_step(built, "foregrad.compile")
    rounds = []
    for _ in range(ROUNDS):
        rounds.append([])
        for count, step in steps.items():
            simulator.team.value = count
            rounds[-1].append(simulator.run(step))
    return [*map(predict, zip(*rounds, strict=True), counts)]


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
                    work = min(alone.work, found.work)  # or noise in the one thread's run would pass for a gain
                    figures = found.serial / work, found.in_aten / work, found.balance, work / count / found.seconds
                    table.add_row(name, str(count), *(f"{figure:.1%}" for figure in figures))
    Console().print(table)


if __name__ == "__main__":
    main()
