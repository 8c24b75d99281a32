"""Reports as a few lines of text, and as one self-contained page."""

import functools
import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from foregrad.inspect.report import Report
from foregrad.ir.graph import Source

SLOWEST_SHOWN = 5


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `foregrad.explain` found. In a notebook it shows as the page."""

    summary: str
    path: Path
    html: str

    def __str__(self) -> str:
        return self.summary

    def __repr__(self) -> str:
        return f"<foregrad explanation in {str(self.path)!r}>"

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 90vh; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


def summary(reports: Sequence[Report], fallbacks: Sequence[str]) -> str:
    lines = [line for report in reports for line in _summary(report)]
    return "\n".join([*lines, *(f"Runs eagerly: {reason}" for reason in fallbacks)])


def _summary(report: Report) -> Iterator[str]:
    aten, operators = report.left_to_aten, sum(bool(row.id) for _, rows in report.graphs for row in rows)
    yield f"{_place(report.source) or 'A graph'}: {operators} operators were traced."
    if report.calls:
        ours, theirs = sum(bool(call.code) for call in report.calls), sum(group.count for group in aten)
        yield f"  time        {_time(report.seconds)}, in {ours} calls of our kernels and {theirs} of ATen"
    if report.levels:
        saved, peak = sum(group.amount for group in report.saved), max(level.size for level in report.levels)
        yield f"  memory      {_size(peak)} at the planned peak; {_size(saved)} saved for the backward"
    if aten:
        yield f"  in ATen     {', '.join(dict.fromkeys(group.what for group in aten))}"
    for group in report.slowest[:SLOWEST_SHOWN]:
        yield f"  {_time(group.amount):10}  {group.count} x {group.what}, {group.note}, {_place(group.source)}"
    yield from (f"  {note}" for note in report.history)


def render(title: str, reports: Sequence[Report], fallbacks: Sequence[str]) -> str:
    return _template().render(title=title, reports=reports, fallbacks=fallbacks)


@functools.cache
def _template() -> Any:
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"place": _place, "time": _time, "size": _size}
    return environment.get_template("page.html")


def _place(source: Source | None) -> str:
    return f"{PurePath(source.file).name}:{source.line}" if source else ""


def _time(seconds: float) -> str:
    return f"{1e3 * seconds:.{3 if seconds < 1e-3 else 1}f} ms"


def _size(size: float) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"
