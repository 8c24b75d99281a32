"""Chart step time against peak memory, for foregrad's budgets, Inductor's, and Hugging Face's checkpointing.

The model is a Llama of 12 layers (width 256, MLP 704, vocabulary 1,024) on batches of 16 by 256. Time and peak are
measured as in bench.py; "uncompiled" is eager. Our budgets are shares of eager's measured peak, then the peak that
checkpointing reaches, and "min". With --predictions it compares planned and measured peaks on workloads instead.
"""

import argparse
import tempfile
from pathlib import Path

import chart
from harness import Harness, Result, compile_bytecode
from report import format_figure
from rich import box
from rich.console import Console
from rich.table import Table

PEERS = ["uncompiled", "checkpointing", "inductor", "inductor@0.3", "inductor@0.1"]
SHARES = [0.6, 0.45, 0.3, 0.2]
PREDICTED = ["llama", "bert", "resnet18"]


def trade_off(caches: Path, rounds: int, console: Console) -> dict[str, Result]:
    harness = Harness("deep_llama", PEERS, caches, console.print)
    peaks = {name: result.peak_mib or 0 for name, result in harness.measure(["memory"], rounds).items()}
    budgets = sorted([*(share * peaks["uncompiled"] for share in SHARES), peaks["checkpointing"]], reverse=True)
    for backend in ("foregrad", *(f"foregrad@{int(budget)}MiB" for budget in budgets), "foregrad@min"):
        harness.results[backend] = Result()
        harness.measure_starts(backend, ["memory"], primed=False)
    return harness.measure(["step"], rounds)


def predictions(caches: Path, console: Console) -> dict[str, Result]:
    """A budget that is never reached gives the prediction for the usual steps."""
    harnesses = [Harness(name, ["foregrad@1TiB", "foregrad@min"], caches, console.print) for name in PREDICTED]
    return {f"{own.workload}, {name}": row for own in harnesses for name, row in own.measure(["memory"], 1).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7, help="samples of step time (default: %(default)s)")
    parser.add_argument("--cache-dir", type=Path, help="keep the compilers' caches here between runs")
    parser.add_argument("--chart", type=Path, default=Path("build/memory.svg"), help="default: %(default)s")
    parser.add_argument("--predictions", action="store_true")
    arguments, progress = parser.parse_args(), Console(stderr=True, highlight=False, style="dim")
    compile_bytecode()
    with tempfile.TemporaryDirectory(prefix="foregrad-bench-") as scratch:
        caches = (arguments.cache_dir or Path(scratch)).resolve()
        rows = predictions(caches, progress) if arguments.predictions else trade_off(caches, arguments.rounds, progress)
    table = Table("", "planned, MiB", "allocated, MiB", "resident, MiB", "step, ms", "", box=box.SIMPLE_HEAD)
    for name, row in rows.items():
        figures = *map(row.readings.get("warm", {}).get, ("planned_mib", "tensors_mib")), row.peak_mib, row.step_ms
        table.add_row(name, *map(format_figure, figures), row.failure)
    Console(highlight=False, markup=False).print(table)
    if not arguments.predictions:
        arguments.chart.parent.mkdir(parents=True, exist_ok=True)
        arguments.chart.write_text(chart.time_against_peak(rows))


if __name__ == "__main__":
    main()
