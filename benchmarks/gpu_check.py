"""Check foregrad on a GPU, with no network and nothing installed. It fails if anything of foregrad's does.

exactness   tests/gpu, and the tests that compare with eager, under ``pytest --device=cuda``, which turns TF32 off.
            Where pytest is not installed, each shape of kernel and each kind of replay, and no OpInfo.
opinfo      A slice of OpInfo in float32 and bfloat16.
bench       The workloads at GPU sizes, in float32 with torch's defaults and under bfloat16 autocast (with bfloat16
            inputs), for the bare module, Inductor and foregrad. mlp and lstm also run with mode="reduce-overhead".
whole       The whole training step of mlp and lstm, with clipping, AdamW and a scheduler, in the ways of whole_step.py.
bandwidth   Memory-bound functions on tensors far larger than the L2 cache. Their least traffic (each input read once,
            each result written once) over their time on the GPU, as a share of the same for a copy.

Each workload has a process for each precision, with empty caches. --jobs of them compile at once. Then they are timed
one at a time while the others sleep: the backends interleaved as in bench.py, the GPU synchronised around each sample.

Cold compile time is as in bench.py, with each compiler's own default for its pool of builders. Before it the process
has taken an eager step, and the compiler has compiled an unrelated function. That leaves out what is done once per
process, which is given as start_up_s. Processes that compile at once slow each other, and disturb the timings by
which Inductor chooses among kernels. --jobs 1 avoids both, and takes much longer.

Peak memory is the allocator's peak over a step, plus what the compiled function keeps between steps. It counts
gradients but not parameters or inputs.

With dropout off, foregrad's loss and gradients may be at most twice as far from a float64 run as eager's are.

The JSON and the two logs beside it are kept up to date, so a run that is killed leaves what it has found.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gpu_report
import suites
import torch
from gpu_report import TEST_PARTS
from harness import GRAPHED
from machine import describe_machine
from turns import Job, run_in_turns, start_group, stop_group
from whole_step import GPU_WAYS
from workloads import WORKLOADS

PARTS = [*TEST_PARTS, "bench", "whole", "bandwidth"]
PRECISIONS = ["float32", "bfloat16"]
BACKENDS = ["uncompiled", "foregrad", "inductor"]
LAUNCH_BOUND = ("mlp", "lstm")
EAGER_STEPS_AT_ONCE = 4
SAVE_SECONDS = 2


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    selections = {"--parts": PARTS, "--workloads": [*WORKLOADS], "--precisions": PRECISIONS, "--backends": BACKENDS}
    for flag, choices in selections.items():
        add(flag, nargs="+", choices=choices, default=choices, metavar="NAME", help=f"any of {', '.join(choices)}")
    add("--whole-steps", nargs="+", choices=WORKLOADS, default=LAUNCH_BOUND, metavar="NAME", help="for the part whole")
    add("--tests", nargs="+", metavar="PATH", help="run these for the part exactness, in place of its own")
    add("-k", dest="keyword", help="choose among the tests, as in pytest")
    add("--kernels", type=int, default=0, metavar="N", help="profile each step, and record its N longest kernels")
    add("--bandwidth-of-inductor", action="store_true", help="measure it beside foregrad's")
    add("--rounds", type=int, default=5, help="samples of each time (default: %(default)s)")
    add("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="processes at once (default: %(default)s)")
    add("--test-limit", type=float, default=240, metavar="S", help="for all the tests (default: %(default)s)")
    add("--compile-limit", type=float, default=240, metavar="S", help="for each process (default: %(default)s)")
    add("--limit", type=int, default=570, metavar="S", help="for the whole check; 0 for none (default: %(default)s)")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the check itself, at tiny sizes")
    add("--json", type=Path, default=Path("build/gpu-check.json"), help="default: %(default)s")
    arguments = parser.parse_args(argv)
    if min(arguments.rounds, arguments.jobs) < 1:
        parser.error("--rounds and --jobs must be at least 1")
    return arguments


@contextlib.contextmanager
def checkout_as_installed(scratch: Path) -> Iterator[None]:
    """For this process and its children. Dynamo finds the backend, and `save` the version, in package metadata."""
    project = tomllib.loads((suites.ROOT / "pyproject.toml").read_text())["project"]
    if not any(importlib.metadata.distributions(name=project["name"])):
        (metadata := scratch / f"{project['name']}-{project['version']}.dist-info").mkdir()
        (metadata / "METADATA").write_text(
            "Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".format(**project)
        )
        with (metadata / "entry_points.txt").open("w") as file:
            for group, points in project["entry-points"].items():
                print(f"[{group}]", *(f"{name} = {target}" for name, target in points.items()), sep="\n", file=file)
    before, inherited = dict(os.environ), filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = [str(suites.ROOT / "src"), str(scratch), *map(os.path.abspath, inherited)]
    # Many processes share the cores, and their work is on the GPU.
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), PYTHONUNBUFFERED="1", OMP_NUM_THREADS="2", HF_HUB_OFFLINE="1")
    os.environ.setdefault("FOREGRAD_CACHE_DIR", str(scratch / "cache"))
    sys.path.append(str(scratch))
    try:
        yield
    finally:
        sys.path.remove(str(scratch))
        os.environ.clear()
        os.environ.update(before)


@contextlib.contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    def stop(*_: Any) -> None:
        raise KeyboardInterrupt("it ran out of time")

    before = signal.signal(signal.SIGALRM, stop)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


class Check:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments, self.scratch, self.path = arguments, scratch, arguments.json.resolve()
        self.outcomes, self.jobs, self.saved_at = scratch / "outcomes.jsonl", list[Job](), 0.0
        self.test_parts = [part for part in TEST_PARTS if part in arguments.parts]
        self.document: dict[str, Any] = {
            "finished": False,
            "machine": describe_machine(),
            "settings": vars(arguments) | {"json": str(arguments.json)},
            "seconds": {},
            "problems": {},
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def run(self) -> None:
        for name, run in {"tests": self.run_tests, "benchmarks": self.run_benchmarks}.items():
            start = time.monotonic()
            run()
            self.document["seconds"][name] = time.monotonic() - start
        self.document["finished"] = True

    def run_tests(self) -> None:
        arguments, log = self.arguments, self.scratch / "pytest.txt"
        if not self.test_parts:
            return
        chosen = {"exactness": arguments.tests}
        files = [
            file for part in self.test_parts for file in chosen.get(part) or suites.files_of(part, arguments.device)
        ]
        command = suites.command_for(files, arguments.device, arguments.jobs, self.outcomes, arguments.keyword)
        print(f"Testing: {', '.join(self.test_parts)}", flush=True)
        deadline = time.monotonic() + arguments.test_limit
        process = start_group(command, log, {}, cwd=suites.ROOT, stdin=subprocess.DEVNULL)
        try:
            while (status := process.poll()) is None and time.monotonic() < deadline:
                self.save_now_and_then()
                time.sleep(0.1)
        finally:
            stop_group(process)
        has_failures = any(outcome["outcome"] == "failed" for outcome in suites.read_outcomes(self.outcomes).values())
        if status is None:
            self.document["problems"]["pytest"] = "it ran out of time"
        elif status != has_failures:  # 1 is pytest's status for failed tests
            self.document["problems"]["pytest"] = f"it exited with status {status}: {log.read_text()[-170:]}"
        self.save()
        print(*(f"{part}: {self.document[part]['failed']} failed" for part in self.test_parts), sep="\n", flush=True)

    def requests(self) -> Iterator[tuple[str, dict[str, Any]]]:
        arguments = self.arguments
        size = "gpu" if arguments.device == "cuda" else "tiny"
        shared = {"device": arguments.device, "size": size, "rounds": arguments.rounds}
        if "bandwidth" in arguments.parts:
            backends = ["foregrad", *["inductor"] * arguments.bandwidth_of_inductor]
            yield "bandwidth", shared | {"job": "bandwidth", "backends": backends}
        pairs = [(workload, precision) for workload in arguments.workloads for precision in arguments.precisions]
        for position, (workload, precision) in enumerate(pairs if "bench" in arguments.parts else ()):
            backends = [backend for backend in BACKENDS if backend in arguments.backends]
            backends += [name + GRAPHED for name in backends if name != "uncompiled" and workload in LAUNCH_BOUND]
            own = {"job": "workload", "workload": workload, "precision": precision, "backends": backends}
            lock = self.scratch / f"eager-{position % EAGER_STEPS_AT_ONCE}.lock"
            yield f"{workload} {precision}", shared | own | {"kernels": arguments.kernels, "lock": str(lock)}

        ways = [way for way in GPU_WAYS if way.partition("-")[0] in arguments.backends]
        for workload, precision in pairs if "whole" in arguments.parts else ():
            if workload in arguments.whole_steps:
                own = {"job": "whole", "workload": workload, "precision": precision, "kernels": arguments.kernels}
                yield f"whole {workload} {precision}", shared | own | {"backends": ways}

    def run_benchmarks(self) -> None:
        waiting = [Job(name, request, self.scratch / name.replace(" ", "-")) for name, request in self.requests()]
        while waiting:
            # The other parts compile quickly, and do not get a batch of their own.
            others = sum(job.request["job"] != "workload" for job in waiting)
            count = self.arguments.jobs + others * (self.arguments.jobs > others)
            batch, waiting = waiting[:count], waiting[count:]
            print(f"Compiling and timing: {', '.join(job.name for job in batch)}", flush=True)
            self.jobs += batch
            run_in_turns(batch, self.arguments.compile_limit, self.save_now_and_then)

    def save_now_and_then(self) -> None:
        if time.monotonic() > self.saved_at + SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        document, outcomes = self.document, suites.read_outcomes(self.outcomes)
        document |= {part: suites.summarise(outcomes, part) for part in self.test_parts}
        for job in self.jobs:
            part = {"workload": "bench", "whole": "whole"}.get(job.request["job"])
            table = document.setdefault(part, {}) if part else document
            table[job.name] = (answer := job.answer()).get("rows", {})
            document.setdefault("stages", {})[job.name] = answer["stage"]
            document["problems"] |= {job.name: job.failure} if job.failure else {}
        document["geometric_means"] = gpu_report.geometric_means(document)
        self.write(".json", json.dumps(document, indent=1) + "\n")
        if (log := self.scratch / "pytest.txt").exists():
            failed = [outcome for outcome in outcomes.values() if outcome["outcome"] == "failed"]
            sections = [f"==== {outcome['test']}\n{outcome['traceback']}\n" for outcome in failed]
            self.write(".tests.log", "\n".join([*sections, "==== pytest", log.read_text(errors="replace")]))
        if self.jobs:
            self.write(".bench.log", "\n".join(f"==== {job.name}\n{job.output()}" for job in self.jobs))
        self.saved_at = time.monotonic()

    def write(self, suffix: str, text: str) -> None:
        (draft := self.path.with_suffix(".draft")).write_text(text)
        draft.replace(self.path if suffix == ".json" else self.path.with_suffix(suffix))


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        print(f"torch {torch.__version__} in {sys.executable} sees no GPU.", file=sys.stderr)
        return 1
    with tempfile.TemporaryDirectory(prefix="foregrad-gpu-") as scratch, checkout_as_installed(Path(scratch)):
        check = Check(arguments, Path(scratch))
        try:
            with time_limit(arguments.limit):
                check.run()
        except KeyboardInterrupt as reason:
            check.document["problems"]["the check"] = str(reason) or "it was interrupted"
        check.save()
        print(f"Written to {arguments.json}\n\n{gpu_report.text(check.document)}", flush=True)
    return int(bool(gpu_report.failures(check.document)))


if __name__ == "__main__":

    def interrupt(*_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # make passes on a signal that the whole group has had
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    sys.exit(main())
