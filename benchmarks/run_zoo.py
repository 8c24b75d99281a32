"""Trains each model of the zoo eagerly and compiled, on batches of two shapes.

Configurations are shrunk, and weights are random. A model is right if its losses, gradients and buffers are eager's.
One that does not train eagerly once it is shrunk counts as not built. Each runs in its own process.

The report lists fallbacks, further compiles, the share of the forward's time outside compiled calls, the operators
left to ATen, compile time and step time. Times mean something only with --jobs 1.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import zoo
from rich.console import Console
from rich.table import Table
from zoo.trial import AS_DYNAMO, ENTRIES, NOT_BUILT, RAISES, RIGHT, WRONG, Outcome, trial

MOSTLY_COMPILED = 0.1  # of the time outside


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names, such as timm/ or /gpt")
    parser.add_argument("--entry", choices=[*ENTRIES], default="compile", help="foregrad.compile, or torch.compile")
    parser.add_argument("--sample", type=int, help="stop once this many models of a seeded draw have been built")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--realistic", action="store_true", help="larger models and batches, of one shape")
    parser.add_argument("--inductor", action="store_true", help="time it too")
    parser.add_argument("--profile", action="store_true", help="time the operators that are left to ATen")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="they share the cores (default: %(default)s)")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for a model (default: %(default)s)")
    parser.add_argument("--json", type=Path, default=Path("build/zoo.json"), help="default: %(default)s")
    return parser.parse_args(argv)


def _work(build: zoo.Builder, arguments: argparse.Namespace, sender: Any) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // arguments.jobs))
    sender.send(trial(build, arguments.entry, arguments.realistic, arguments.profile, arguments.inductor))


def outcomes(builders: list[tuple[str, zoo.Builder]], arguments: argparse.Namespace) -> Iterator[tuple[str, Outcome]]:
    """Forked, so that the libraries are imported once."""
    context, running, wanted = multiprocessing.get_context("fork"), dict[Any, Any](), arguments.sample or len(builders)
    while running or (builders and wanted):
        while builders and len(running) < min(arguments.jobs, wanted):
            (name, build), (receiver, sender) = builders.pop(0), context.Pipe(duplex=False)
            (process := context.Process(target=_work, args=(build, arguments, sender))).start()
            sender.close()
            running[receiver] = name, process, time.monotonic() + arguments.timeout
        for _, process, deadline in running.values():
            if time.monotonic() > deadline:
                process.kill()
        for ready in wait([*running], timeout=1):
            name, process, deadline = running.pop(ready)
            try:
                outcome = ready.recv()  # type: ignore[union-attr]
            except EOFError:
                outcome = Outcome(RAISES, "it took too long" if time.monotonic() > deadline else "its process died")
            process.join()
            wanted -= outcome.status != NOT_BUILT
            yield name, outcome


def summary(results: dict[str, Outcome]) -> Table:
    statuses = RIGHT, WRONG, RAISES, AS_DYNAMO, NOT_BUILT
    table = Table("Models", *statuses, "9/10 compiled", "compile, s", "speed against the faster peer")
    for group in sorted({name.rpartition("/")[0] for name in results}):
        chosen = [outcome for name, outcome in results.items() if name.rpartition("/")[0] == group]
        counts, ran = Counter(outcome.status for outcome in chosen), [outcome for outcome in chosen if outcome.step_ms]
        gains = [
            min(t for name, t in each.step_ms.items() if name != "foregrad") / each.step_ms["foregrad"] for each in ran
        ]
        figures = (
            [f"{statistics.median(o.compile_s for o in ran):.1f}", f"{statistics.geometric_mean(gains):.2f}"]
            if ran
            else []
        )
        mostly = sum(outcome.outside < MOSTLY_COMPILED for outcome in ran)
        table.add_row(group, *(str(counts[status]) for status in statuses), str(mostly), *figures)
    return table


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if a model was wrong, or raised where Dynamo itself does not."""
    arguments, console, results = parse_arguments(argv), Console(highlight=False, markup=False), dict[str, Outcome]()
    builders = [(name, build) for name, build in zoo.builders() if re.search(arguments.pattern, name)]
    random.Random(arguments.seed).shuffle(builders)
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for name, outcome in outcomes(builders, arguments):
        results[name] = outcome
        figures = f"{outcome.outside:.0%} outside, compiled in {outcome.compile_s:.1f} s" if outcome.step_ms else ""
        times = ", ".join(f"{way} {milliseconds:.1f} ms" for way, milliseconds in outcome.step_ms.items())
        parts = outcome.status, outcome.detail, figures, times, *outcome.fallbacks[:1]
        console.print(f"{name}: {'; '.join(filter(None, parts))}", soft_wrap=True)
        arguments.json.write_text(json.dumps({name: asdict(each) for name, each in results.items()}, indent=1) + "\n")
    console.print(summary(results))
    console.print(f"Written to {arguments.json}")
    return int(any(outcome.status in (WRONG, RAISES) for outcome in results.values()))


if __name__ == "__main__":
    sys.exit(main())
