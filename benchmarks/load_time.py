"""Time a saved program's start: from `foregrad.load` to the end of its first step, less a steady step.

Each sample is a new process with an empty cache and no C compiler, which has imported torch and foregrad. Its steady
step is the median of the five that follow.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import foregrad


def measure(folder: Path) -> None:
    inputs, start = torch.load(folder / "inputs.pt"), time.perf_counter()
    model, ends = foregrad.load(folder / "program.fg"), [time.perf_counter()]
    for _ in range(6):
        model.zero_grad()
        model(*inputs).backward()
        ends.append(time.perf_counter())
    steady = statistics.median(after - before for before, after in itertools.pairwise(ends[1:]))
    extra = ends[1] - start - steady
    print(f"{extra:.2f} s more: load {ends[0] - start:.2f}, first step {ends[1] - ends[0]:.2f}, steady {steady:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="llama")
    parser.add_argument("--samples", type=int, default=5)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(arguments.measure)
    from workloads import WORKLOADS  # the measured process must do without the model's source

    model, inputs = WORKLOADS[arguments.workload]()
    compiled = foregrad.aot_module(model, options={"fallback": False})
    compiled(*inputs).backward()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        foregrad.save(compiled, path := Path(folder, "program.fg"))
        print(f"saved {path.stat().st_size / 2**20:.0f} MiB in {time.perf_counter() - start:.1f} s", flush=True)
        torch.save(inputs, Path(folder, "inputs.pt"))
        for sample in range(arguments.samples):
            environment = os.environ | {"CC": "no-compiler", "FOREGRAD_CACHE_DIR": f"{folder}/cache{sample}"}
            subprocess.run(
                [sys.executable, "-Werror::UserWarning", __file__, "--measure", folder], env=environment, check=True
            )


if __name__ == "__main__":
    main()
