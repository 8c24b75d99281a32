"""Compare this checkout's step and compile times with another commit's.

Each side has a process of its own, and they take turns. A step's ratio is the median over pairs of turns. One pair of
processes can differ from the next by 5%, so there are --starts pairs. Cold and warm are their least time up to the end
of the first step, Dynamo's included. Cold starts from a cache that has only the once-per-machine work.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
NAMES = ["mlp", "norm_gate", "lstm", "pinn", "llama", "gpt2", "bert", "resnet18"]
TURN, PAUSE = 0.2, 0.05  # seconds. The pause lets the other side's threads stop spinning


def serve(name: str) -> None:
    """Prints the time of the first step, and then that of a step for each line that it reads."""
    import torch
    from worker import prepare_dynamo, unrelated_model
    from workloads import WORKLOADS

    prepare_dynamo(name)
    model, inputs = WORKLOADS.get(name, unrelated_model)()
    compiled = torch.compile(model, backend="foregrad", dynamic=False)
    leaves, duration = [*model.parameters(), *inputs], 0.0
    while True:
        start, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() - start < duration:
            for leaf in leaves:
                leaf.grad = None
            compiled(*inputs).backward()
            steps += 1
        duration = TURN
        print((time.perf_counter() - start) / steps, flush=True)
        if not sys.stdin.readline():
            return


class Side:
    def __init__(self, source: Path, cache: Path, name: str) -> None:
        environment = os.environ | {"PYTHONPATH": str(source), "FOREGRAD_CACHE_DIR": str(cache)}
        command = [sys.executable, __file__, "--serve", name]
        self.process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.first_step = self._answer()

    def _answer(self) -> float:
        assert self.process.stdout
        return float(self.process.stdout.readline())

    def step(self) -> float:
        assert self.process.stdin
        time.sleep(PAUSE)
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        return self._answer()

    def end(self) -> float:
        self.process.communicate()
        return self.first_step


def compare(name: str, sources: list[Path], primed: list[Path], rounds: int, starts: int) -> str:
    cold, warm, ratios = [list[float](), list[float]()], [list[float](), list[float]()], list[float]()
    for _ in range(starts):
        with tempfile.TemporaryDirectory() as folder:
            sides = list[Side]()
            for index, source in enumerate(sources):
                cache = shutil.copytree(primed[index], Path(folder, str(index)))
                cold[index].append(Side(source, cache, name).end())
                sides.append(Side(source, cache, name))
                warm[index].append(sides[-1].first_step)
            turns = [{side: side.step() for side in sides[:: (-1) ** turn]} for turn in range(rounds + 1)]
            ratios += [times[sides[1]] / times[sides[0]] for times in turns[1:]]
            for side in sides:
                side.end()
    low, median, high = statistics.quantiles(ratios)
    starts_text = " | ".join(f"{min(theirs):.2f} → {min(ours):.2f}" for theirs, ours in (cold, warm))
    return f"| {name} | {median:.3f} ({low:.2f} to {high:.2f}) | {starts_text} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--workloads", nargs="+", default=NAMES)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--starts", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(
            ["git", "archive", options.commit, "src"], cwd=ROOT, stdout=subprocess.PIPE, check=True
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        sources, primed = [Path(folder, "src"), ROOT / "src"], [Path(folder, "theirs"), Path(folder, "ours")]
        for source, cache in zip(sources, primed, strict=True):
            subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)
            Side(source, cache, "unrelated").end()
        print("| Workload | Step, ours over theirs (quartiles) | Cold, s | Warm, s |\n|---|--:|--:|--:|")
        for name in options.workloads:
            print(compare(name, sources, primed, options.rounds, options.starts), flush=True)


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main()
