"""Compare step time, compile time and peak memory of eager PyTorch, Inductor and foregrad.

Every backend runs through ``torch.compile(dynamic=False)``, eager included, so all pay for Dynamo's guards;
the backend "uncompiled" is the bare module, and "foregrad-dynamic" has ``dynamic=True``.
"foregrad.compile" traces directly, so its compile time includes all of its tracing. A step sets the gradients to
None, then runs forward and backward. With --task it is that under bfloat16 autocast, or the forward alone in eval mode,
or a compiled AdamW step on the workload's parameters.

Step time. One process per workload holds all backends. Each round takes one sample from each backend, in an
order that rotates, because a shared machine's speed drifts. A sample is the mean of as many steps as fill a
quarter of a second. The median sample is reported. foregrad's is also given as a share of the machine's ceilings,
measured just after it: eager's arithmetic in products, convolutions and attention against the FMA peak, and the least
traffic against a large copy.

Compile time. Each backend gets a new process, in which Dynamo has already compiled a trivial function. The
figure is the time inside the backend call plus the work that the backend put off: the time of ``torch.compile``
and the first step, less Dynamo's whole compilation (by its own timers), less a steady step, and at least zero.
So imports of the backend and a lazily compiled backward count, and Dynamo's tracing and guards do not. "Cold"
starts from empty caches, Inductor's precompiled headers included; "warm" is the next process, with those caches.
Each is one sample, as uncertain as the time of one step. Eager's warm figure would ideally be zero, and shows that.
Much of Inductor's cold start on a small model is work done once per machine (those headers, and probing for vector
instructions), as is building foregrad's hand-written kernels. --primed leaves such work out for every compiler, by
first compiling an unrelated function into the emptied caches from another process.

Peak memory. Taken in the warm process, where glibc runs with MALLOC_MMAP_THRESHOLD_=65536 so that freed tensors
go back to the system: VmHWM over steady steps, less the resident size before the model was compiled. It counts
gradients and the compiler's own memory, but not parameters. Linux only.

Whole step. Forward, backward, clipping, AdamW and a scheduler, in each of the ways in whole_step.py, each on its own
copy of the model. They are timed like the step above. The first three losses of foregrad's and of JAX's must be
eager's. Eager and foregrad make the argument checks of torch.distributions; Dynamo turns them off, and JAX has none.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import chart
import report
import whole_step
from harness import BACKENDS, MEASUREMENTS, TASKS, Harness, Result, compile_bytecode
from machine import describe_machine
from more_workloads import MORE_WORKLOADS
from other_models import OTHER_MODELS
from rich.console import Console
from workloads import WORKLOADS


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)

    def add_selection(flag: str, choices: list[str], default: list[str]) -> None:
        described = f"any of {', '.join(choices)} (default: {'all' if default == choices else ' '.join(default)})"
        parser.add_argument(flag, nargs="+", choices=choices, default=default, metavar="NAME", help=described)

    add_selection("--workloads", [*WORKLOADS, *MORE_WORKLOADS, *OTHER_MODELS], [*WORKLOADS, "ppo"])
    add_selection("--ways", [*whole_step.WAYS], [*whole_step.WAYS])
    add_selection("--backends", BACKENDS, ["eager", "inductor", "foregrad"])
    add_selection("--measure", MEASUREMENTS, MEASUREMENTS)
    parser.add_argument("--task", choices=TASKS, default="train", help="what a step is (default: %(default)s)")
    parser.add_argument("--chart", type=Path, help="draw the speed against eager as SVG")
    parser.add_argument("--rounds", type=int, default=5, help="samples of step time per backend (default: %(default)s)")
    parser.add_argument(
        "--cache-dir",
        type=Path,
        help="keep the compilers' caches here between runs; measuring cold empties WORKLOAD/BACKEND in it first",
    )
    parser.add_argument("--primed", action="store_true", help="leave once-per-machine work out of cold compile time")
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"), help="default: %(default)s")
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if "memory" in arguments.measure and sys.platform != "linux":
        print("Peak memory is left out: it is measured on Linux only.", file=sys.stderr)
        arguments.measure = [name for name in arguments.measure if name != "memory"]
    return arguments


def write_json(path: Path, header: dict[str, Any], results: report.Results, whole: report.Results) -> None:
    document = header | {
        "workloads": {
            workload: {backend: asdict(result) for backend, result in by_backend.items()}
            for workload, by_backend in results.items()
        },
        "whole": {name: {way: asdict(result) for way, result in by_way.items()} for name, by_way in whole.items()},
        "geometric_means": [asdict(mean) for mean in report.geometric_means(results)],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=2) + "\n")


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if foregrad failed on a workload. A peer's failure is only reported."""
    arguments = parse_arguments(argv)
    console, progress = Console(highlight=False), Console(stderr=True, highlight=False, style="dim")
    machine = describe_machine()
    compile_bytecode()
    header = {"machine": machine, "rounds": arguments.rounds, "primed": arguments.primed, "task": arguments.task}
    results: report.Results = {}
    whole: report.Results = {}
    with tempfile.TemporaryDirectory(prefix="foregrad-bench-") as scratch:
        caches = (arguments.cache_dir or Path(scratch)).resolve()
        for workload in arguments.workloads:
            harness = Harness(workload, arguments.backends, caches, progress.print, arguments.task)
            results[workload] = harness.measure(arguments.measure, arguments.rounds, arguments.primed)
            if "whole" in arguments.measure and arguments.task == "train":
                ways = [way for way in arguments.ways if way != "jax" or workload in whole_step.IN_JAX]
                whole[workload] = harness.measure_whole_steps(ways, arguments.rounds)
            # After each workload, so that an interrupted run keeps what it has.
            write_json(arguments.json, header, results, whole)
    report.show(console, results, whole, machine)
    if arguments.chart:
        arguments.chart.write_text(chart.speed_against_eager(results))
    console.print(f"Written to {arguments.json}", markup=False)
    return int(any(by_backend.get("foregrad", Result()).failure for by_backend in (*results.values(), *whole.values())))


if __name__ == "__main__":
    sys.exit(main())
