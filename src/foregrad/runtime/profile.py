"""Time per kernel, for `options={"profile": True}`."""

import atexit
import sys
import threading
import time
from collections import Counter
from typing import NamedTuple

import torch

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


class Stopwatch:
    def __init__(self, devices: list[str]) -> None:
        self.devices = devices
        self.last = self._now()

    def lap(self, site: Site) -> None:
        seconds = self._now() - self.last
        with _lock:
            _seconds[site] += seconds  # type: ignore[assignment]
            _calls[site] += 1
        self.last = time.perf_counter()

    def _now(self) -> float:
        for device in self.devices:
            torch.accelerator.synchronize(device)
        return time.perf_counter()


@atexit.register
def _report_unread() -> None:
    if _calls:
        print(kernel_times(), file=sys.stderr)
