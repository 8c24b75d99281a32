"""Processes that compile side by side, and then have the machine to themselves, one after another.

Each is ``gpu_worker.py REQUEST_AS_JSON ANSWER_FILE``. It rewrites its answer whenever it knows more, and waits for a
line on its standard input between the stages "compiled" and "done".
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from harness import describe_death

WORKER = Path(__file__).with_name("gpu_worker.py")
TURN_SECONDS = 60
POLL_SECONDS = 0.05
# Each process starts with all of these empty. The last is the driver's and NVRTC's.
CACHES = ("FOREGRAD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR", "CUDA_CACHE_PATH")


def start_group(command: list[Any], log: Path, environment: dict[str, str], **options: Any) -> subprocess.Popen[bytes]:
    with log.open("ab") as file:
        options |= {"stdout": file, "stderr": file, "env": os.environ | environment}
        return subprocess.Popen(command, process_group=0, **options)


def stop_group(process: subprocess.Popen[bytes]) -> None:
    """With the workers that it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Job:
    def __init__(self, name: str, request: dict[str, Any], folder: Path) -> None:
        self.name, self.request, self.folder = name, request, folder
        self.answer_file, self.log = folder / "answer.json", folder / "log.txt"
        self.failure: str | None = None
        folder.mkdir(parents=True)

    def start(self) -> None:
        for name in CACHES:
            (self.folder / name).mkdir()
        command = [sys.executable, WORKER, json.dumps(self.request), self.answer_file]
        caches = {name: str(self.folder / name) for name in CACHES}
        self.process = start_group(command, self.log, caches, stdin=subprocess.PIPE, bufsize=0)

    def stop(self) -> None:
        if not self.process.stdin.closed:
            stop_group(self.process)
            self.process.stdin.close()

    def answer(self) -> dict[str, Any]:
        return json.loads(self.answer_file.read_text()) if self.answer_file.exists() else {"stage": "starting"}

    def output(self) -> str:
        return self.log.read_text(errors="replace") if self.log.exists() else ""

    def reaches(self, stage: str, deadline: float, idle: Callable[[], None]) -> bool:
        while True:
            has_ended, current = self.process.poll() is not None, self.answer()["stage"]
            if current == stage:
                return True
            if has_ended or time.monotonic() > deadline:
                ending = subprocess.CompletedProcess([], self.process.returncode, stderr=self.output())
                self.failure = f"{current}: {describe_death(ending) if has_ended else 'it ran out of time'}"
                self.stop()
                return False
            idle()
            time.sleep(POLL_SECONDS)


def run_in_turns(jobs: Iterable[Job], compile_limit: float, idle: Callable[[], None]) -> None:
    """`idle` is called often while the processes compile, and between their turns."""
    with contextlib.ExitStack() as running:
        jobs, deadline = list(jobs), time.monotonic() + compile_limit
        for job in jobs:
            job.start()
            running.callback(job.stop)
        for job in [job for job in jobs if job.reaches("compiled", deadline, idle)]:
            with contextlib.suppress(BrokenPipeError):  # its death is reported next
                os.write(job.process.stdin.fileno(), b"\n")
            job.reaches("done", time.monotonic() + TURN_SECONDS, lambda: None)
            job.stop()
            idle()
