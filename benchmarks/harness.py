"""Runs one workload's measurements, each in a new process with the caches that it calls for."""

import compileall
import importlib.util
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

COMPILERS = ["inductor", "inductor-max-autotune", "foregrad", "foregrad-dynamic", "foregrad.compile"]
BACKENDS = ["uncompiled", "eager", *COMPILERS]
GRAPHED = "-reduce-overhead"  # after a backend's name, it selects that mode
MEASUREMENTS = ["step", "cold", "warm", "memory", "whole"]
TASKS = ["train", "autocast", "inference", "optimizer"]
WORKER = Path(__file__).with_name("worker.py")


@dataclass
class Result:
    """One backend on one workload. None means not measured."""

    step_ms: float | None = None
    cold_compile_s: float | None = None
    warm_compile_s: float | None = None
    peak_mib: float | None = None
    failure: str | None = None
    # The readings behind the figures above, by measurement.
    readings: dict[str, Any] = field(default_factory=dict)


class WorkerDied(Exception):
    """A worker process ended with no answer."""


class Harness:
    def __init__(
        self, workload: str, backends: list[str], caches: Path, announce: Callable[[str], None], task: str = "train"
    ) -> None:
        self.task = task
        self.workload, self.caches, self.announce = workload, caches / workload, announce
        # Inductor keeps precompiled headers under the temporary folder, whatever its cache folder is.
        self.headers = caches / "inductor-headers"
        self.results = {backend: Result() for backend in backends}

    def measure(self, wanted: Collection[str], rounds: int, primed: bool = False) -> dict[str, Result]:
        for backend in self.results:
            self.measure_starts(backend, wanted, primed)
        if "step" in wanted:
            self.measure_steps(rounds)
        return self.results

    def measure_starts(self, backend: str, wanted: Collection[str], primed: bool) -> None:
        result = self.results[backend]
        needs_warm_start = "warm" in wanted or "memory" in wanted
        is_compiler = backend.partition("@")[0] in COMPILERS
        if is_compiler and "cold" in wanted:
            self.prepare_cold_caches(backend, primed)
            if cold := self.run_alone("cold start", backend, job="start"):
                result.cold_compile_s, result.readings["cold"] = cold["compile_s"], cold
        elif is_compiler and needs_warm_start:
            # Even a kept cache may be stale: foregrad's key includes its own source.
            self.run_alone("filling the cache", backend, job="try")
        if needs_warm_start and (warm := self.run_alone("warm start", backend, job="start", track_memory=True)):
            result.readings["warm"] = warm
            if "warm" in wanted and backend != "uncompiled":
                result.warm_compile_s = warm["compile_s"]
            if "memory" in wanted:
                result.peak_mib = warm["peak_mib"]

    def prepare_cold_caches(self, backend: str, primed: bool) -> None:
        remove_folder(self.caches / (compiler := backend.partition("-")[0]))
        if primed:
            self.run_alone("priming", backend, job="prime")
        elif compiler == "inductor":
            remove_folder(self.headers)

    def measure_steps(self, rounds: int) -> None:
        try:
            self.interleave(rounds)
        except WorkerDied:
            # A crash takes all backends down. Find out whose it was, and time the others.
            for backend in self.working_backends():
                self.run_alone("looking for the crash", backend, job="try")
            try:
                self.interleave(rounds)
            except WorkerDied as death:
                for backend in self.working_backends():
                    self.results[backend].failure = f"only beside the other backends: {death}"

    def interleave(self, rounds: int) -> None:
        if not (backends := self.working_backends()):
            return
        for backend, answer in self.run_worker("step time", backends, job="steps", rounds=rounds).items():
            result = self.results[backend]
            if "failure" in answer:
                result.failure = answer["failure"]
            else:
                result.step_ms, result.readings["step"] = statistics.median(answer["samples_ms"]), answer

    def measure_whole_steps(self, ways: list[str], rounds: int) -> dict[str, Result]:
        try:
            answers = self.run_worker("whole steps", ways, job="whole", rounds=rounds)
        except WorkerDied as death:
            return {way: Result(failure=str(death)) for way in ways}
        return {
            way: Result(failure=answer["failure"])
            if "failure" in answer
            else Result(statistics.median(answer["samples_ms"]), readings={"step": answer})
            for way, answer in answers.items()
        }

    def working_backends(self) -> list[str]:
        return [backend for backend, result in self.results.items() if not result.failure]

    def run_alone(self, purpose: str, backend: str, **request: Any) -> dict[str, Any] | None:
        """A worker's answer for one backend, or None once that backend has failed."""
        result = self.results[backend]
        if result.failure:
            return None
        try:
            answer = self.run_worker(purpose, [backend], **request)[backend]
        except WorkerDied as death:
            answer = {"failure": str(death)}
        result.failure = answer.get("failure")
        return None if result.failure else answer

    def run_worker(
        self, purpose: str, backends: list[str], track_memory: bool = False, **request: Any
    ) -> dict[str, Any]:
        self.announce(f"{self.workload}: {purpose} ({', '.join(backends)})")
        request |= {"workload": self.workload, "backends": backends, "track_memory": track_memory, "task": self.task}
        with tempfile.TemporaryDirectory() as folder:
            answer_file = Path(folder, "answer.json")
            process = subprocess.run(
                [sys.executable, WORKER, json.dumps(request), answer_file],
                env=self.environment() | ({"MALLOC_MMAP_THRESHOLD_": "65536"} if track_memory else {}),
                capture_output=True,
                text=True,
                errors="replace",
            )
            if not answer_file.exists():
                raise WorkerDied(describe_death(process))
            return json.loads(answer_file.read_text())

    def environment(self) -> dict[str, str]:
        self.headers.mkdir(parents=True, exist_ok=True)
        return os.environ | {
            "FOREGRAD_CACHE_DIR": str(self.caches / "foregrad"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.caches / "inductor"),
            "TMPDIR": str(self.headers),
        }


def compile_bytecode() -> None:
    """pip has done it for torch, and does it for foregrad unless the install is editable."""
    compileall.compile_dir(Path(importlib.util.find_spec("foregrad").origin).parent, quiet=2)


def remove_folder(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def describe_death(process: subprocess.CompletedProcess[str]) -> str:
    if process.returncode < 0:
        return f"the process died: {signal.strsignal(-process.returncode)}"
    last_line = process.stderr.strip().rpartition("\n")[2]
    return f"the process exited with status {process.returncode}: {last_line}"
