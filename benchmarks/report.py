"""The benchmark's results as ratios and tables."""

import statistics
from dataclasses import dataclass
from typing import Any

from harness import BACKENDS, COMPILERS, Result
from rich import box
from rich.console import Console
from rich.table import Table
from whole_step import PEERS as WHOLE_PEERS
from whole_step import WAYS
from workloads import WORKLOADS

Results = dict[str, dict[str, Result]]  # by workload, then backend

HEADINGS = {
    "step_ms": "step, ms",
    "cold_compile_s": "cold compile, s",
    "warm_compile_s": "warm compile, s",
    "peak_mib": "peak, MiB",
}
_SHARES = (
    "{}: {share_of_fma_peak:.0%} of {peak_gflops:.0f} GFLOP/s, {share_of_bandwidth:.0%} of {copy_gb_per_s:.1f} GB/s"
)
PEERS = [backend for backend in BACKENDS if backend != "foregrad"]
# pinn needs a Dynamo setting that is off by default, so it stands apart.
AVERAGED_WORKLOADS = [workload for workload in WORKLOADS if workload != "pinn"]


@dataclass
class GeometricMean:
    """Of the peer's figure divided by foregrad's, over the workloads on which both have one."""

    peer: str
    figure: str
    ratio: float
    workloads: list[str]


def ratio(by_backend: dict[str, Result], peer: str, figure: str) -> float | None:
    """The peer's figure over foregrad's: above 1, foregrad is ahead."""
    if "compile" in figure and peer not in COMPILERS:
        return None
    theirs, ours = (getattr(by_backend.get(backend, Result()), figure) for backend in (peer, "foregrad"))
    return theirs / ours if theirs and ours and min(theirs, ours) > 0 else None


def geometric_means(results: Results) -> list[GeometricMean]:
    means = []
    for peer in PEERS:
        for figure in HEADINGS:
            ratios = {
                workload: value
                for workload in AVERAGED_WORKLOADS
                if (value := ratio(results.get(workload, {}), peer, figure))
            }
            if ratios:
                means.append(GeometricMean(peer, figure, statistics.geometric_mean(ratios.values()), list(ratios)))
    return means


def format_figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.3f}"


def new_table(title: str, second_heading: str, figures: list[str]) -> Table:
    table = Table("workload", second_heading, title=title, box=box.SIMPLE_HEAD, title_justify="left")
    for figure in figures:
        table.add_column(HEADINGS[figure].replace(", ", ",\n"), justify="right")
    return table


def figures_table(results: Results, figures: list[str]) -> Table:
    table = new_table("Measured", "backend", figures)
    for workload, by_backend in results.items():
        for row, (backend, result) in enumerate(by_backend.items()):
            values = [getattr(result, figure) for figure in figures]
            cells = ["[red]failed" if result.failure and value is None else format_figure(value) for value in values]
            table.add_row(workload if row == 0 else "", backend, *cells)
    return table


def ratios_table(results: Results, figures: list[str]) -> Table:
    table = new_table("Peer over foregrad (above 1, foregrad is ahead)", "peer", figures)
    means = geometric_means(results)
    for peer in PEERS:
        for workload, by_backend in results.items():
            ratios = [ratio(by_backend, peer, figure) for figure in figures]
            if any(ratios):
                table.add_row(workload, peer, *(f"{value:.2f}" if value else "-" for value in ratios))
        if cells := {mean.figure: format_mean(mean) for mean in means if mean.peer == peer}:
            table.add_row("geomean", peer, *(cells.get(figure, "-") for figure in figures), style="bold")
    return table


def format_mean(mean: GeometricMean) -> str:
    """A mean over only some of the workloads says so."""
    counted, expected = len(mean.workloads), len(AVERAGED_WORKLOADS)
    return f"{mean.ratio:.2f}" if counted == expected else f"({counted}/{expected}) {mean.ratio:.2f}"


def whole_step_table(whole: Results) -> Table:
    table = Table("", *whole, title="Whole step, ms", box=box.SIMPLE_HEAD, title_justify="left")
    times = [{way: result.step_ms for way, result in by_way.items() if result.step_ms} for by_way in whole.values()]
    for way, label in WAYS.items():
        table.add_row(label, *(format_figure(own.get(way)) for own in times))
    fastest = [min((own[way] for way in WHOLE_PEERS if way in own), default=None) for own in times]
    ratios = (peer and own.get("foregrad") and peer / own["foregrad"] for peer, own in zip(fastest, times, strict=True))
    table.add_row("fastest of the first four, over the last", *(f"{x:.2f}" if x else "-" for x in ratios), style="bold")
    return table


def show(console: Console, results: Results, whole: Results, machine: dict[str, Any]) -> None:
    everything = [result for by_backend in results.values() for result in by_backend.values()]
    figures = [figure for figure in HEADINGS if any(getattr(result, figure) is not None for result in everything)]
    if figures:
        console.print(figures_table(results, figures))
    if (ratios := ratios_table(results, figures)).row_count:
        console.print(ratios)
    if whole:
        console.print(whole_step_table(whole))
    for workload, by_backend in (*results.items(), *whole.items()):
        for backend, result in by_backend.items():
            if "peak_gflops" in (own := result.readings.get("step", {})):
                console.print(_SHARES.format(workload, **own))
            if result.failure:
                console.print(f"{backend} failed on {workload}: {result.failure}", style="red", markup=False)
    console.print("{cpu}, {vector_instructions}, {threads} threads, torch {torch}".format(**machine), markup=False)
