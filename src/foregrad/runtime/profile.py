"""Time per kernel, for `options={"profile": True}`."""

import atexit
import math
import sys
import threading
import time
from collections import Counter
from typing import NamedTuple

import torch

from foregrad.backends.watching import AfterCall, Start, WatchedProgram, Watcher
from foregrad.ir.graph import Node
from foregrad.ir.schedule import Kernel, name_of, origin_of

Site = tuple[str, str, str]  # the phase, the kernel, and the user's line

_seconds, _calls, _lock = Counter[Site](), Counter[Site](), threading.Lock()


class KernelTime(NamedTuple):
    seconds: float  # of all its calls together
    calls: int
    phase: str
    kernel: str
    line: str


class KernelTimes(list[KernelTime]):
    """It prints as a table."""

    def __str__(self) -> str:
        total = sum(row.seconds for row in self)
        rows = (
            f"{1e3 * seconds:10.3f} {seconds / total:6.1%} {calls:7}  {phase:8}  {kernel}  {line}"
            for seconds, calls, phase, kernel, line in self
        )
        return "\n".join([f"{'ms':>10} {'share':>6} {'calls':>7}  {'phase':8}  kernel and line", *rows])


def kernel_times() -> KernelTimes:
    """What has run under `options={"profile": True}` since this was last called, slowest first."""
    with _lock:
        rows = KernelTimes(KernelTime(seconds, _calls[site], *site) for site, seconds in _seconds.most_common())
        _seconds.clear()
        _calls.clear()
    return rows


def site_of(step: Kernel | Node) -> Site:
    source, phase, *_ = origin_of(step)
    sizes = step.nest.sizes if isinstance(step, Kernel) else next((result.type.shape for result in step.results), ())
    return phase.value, f"{name_of(step)}{list(sizes)}", f"{source.file}:{source.line}" if source else ""


class Stopwatch(Watcher):
    def __init__(self, is_reported: bool) -> None:
        """If it is reported, its times go to `kernel_times` too."""
        self.is_reported = is_reported
        self.programs: list[tuple[WatchedProgram, list[float]]] = []  # with the shortest time of each position so far

    def watch(self, step: WatchedProgram) -> Start:
        sites, gpus = [*map(site_of, step.schedule.calls)], {*step.devices} - {"cpu", "meta"}
        self.programs.append((step, shortest := [math.inf] * len(sites)))

        def now() -> float:
            for gpu in gpus:
                torch.accelerator.synchronize(gpu)
            return time.perf_counter()

        def start(inputs: object, sizes: object) -> AfterCall:
            last = now()

            def after_call(position: int, written: object) -> None:
                nonlocal last
                seconds = now() - last
                shortest[position] = min(shortest[position], seconds)
                if self.is_reported:
                    with _lock:
                        _seconds[sites[position]] += seconds  # type: ignore[assignment]
                        _calls[sites[position]] += 1
                last = time.perf_counter()

            return after_call

        return start


@atexit.register
def _report_unread() -> None:
    if _calls:
        print(kernel_times(), file=sys.stderr)
