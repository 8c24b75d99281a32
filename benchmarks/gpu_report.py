"""The document that gpu_check.py writes, as a short text."""

import collections
import re
import statistics
from typing import Any

from harness import GRAPHED
from report import AVERAGED_WORKLOADS, format_figure
from whole_step import GPU_WAYS

Document = dict[str, Any]
TEST_PARTS = ("exactness", "opinfo")
FAILURE_CHARACTERS = 5000
# The figure, the peer's backend and ours.
RATIOS = {
    "step, eager": ("step_ms", "uncompiled", "foregrad"),
    "step, Inductor": ("step_ms", "inductor", "foregrad"),
    "step with CUDA graphs, Inductor": ("step_ms", f"inductor{GRAPHED}", f"foregrad{GRAPHED}"),
    "cold compile, Inductor": ("cold_compile_s", "inductor", "foregrad"),
    "peak memory, Inductor": ("peak_mib", "inductor", "foregrad"),
}


def failures(document: Document) -> dict[str, str]:
    """All that fails the check. A peer's failure is only reported."""
    found = dict(document["problems"])
    for part in TEST_PARTS:
        found |= document.get(part, {}).get("failures", {})
    return found | {name: message for name, message in _failed_rows(document).items() if "foregrad" in name}


def _failed_rows(document: Document) -> dict[str, str]:
    tables = {"bandwidth": document.get("bandwidth", {}), **document.get("bench", {}), **document.get("whole", {})}
    rows = ((f"{table}, {name}", row) for table, own in tables.items() for name, row in own.items())
    return {name: row["failure"] for name, row in rows if "failure" in row}


def geometric_means(document: Document) -> list[dict[str, Any]]:
    """Of the peer's figure over foregrad's, in each precision."""
    ratios = collections.defaultdict(dict)
    for name, rows in document.get("bench", {}).items():
        workload, precision = name.split()
        for label, (figure, *backends) in RATIOS.items():
            theirs, ours = (rows.get(backend, {}).get(figure) for backend in backends)
            if theirs and ours and workload in AVERAGED_WORKLOADS:
                ratios[precision, label][workload] = theirs / ours
    return [
        {"precision": precision, "of": label, "ratio": statistics.geometric_mean(own.values()), "workloads": [*own]}
        for (precision, label), own in sorted(ratios.items())
    ]


def _grouped(messages: dict[str, str]) -> list[str]:
    """Failures that differ only in numbers are given once."""
    groups = collections.defaultdict(list)
    for name, message in messages.items():
        text = " ".join(message.split())[:200]
        groups[re.sub(r"\d+", "0", text[:100])].append((name.removeprefix("tests/"), text))
    lines, room = [], FAILURE_CHARACTERS
    for position, ((name, text), *others) in enumerate(ranked := sorted(groups.values(), key=len, reverse=True)):
        lines.append(f"{name}{f' and {len(others)} more' * bool(others)}: {text}")
        if (room := room - len(lines[-1])) < 0:
            return [*lines[:-1], f"... and {len(ranked) - position} other kinds of failure"]
    return lines


def _table(headings: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    aligned = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in (headings, *rows))
    return ["", *map("  ".join, aligned)] if rows else []


def _bench_table(bench: dict[str, Any]) -> list[str]:
    compilers = ["inductor", "foregrad"]
    columns = {
        "step, ms": ("step_ms", ["uncompiled", *compilers]),
        "CUDA graphs, ms": ("step_ms", [name + GRAPHED for name in compilers]),
        "cold compile, s": ("cold_compile_s", compilers),
        "peak, MiB": ("peak_mib", ["uncompiled", *compilers]),
    }

    def cell(own: dict[str, Any], figure: str, backends: list[str]) -> str:
        return " / ".join(format_figure(own.get(backend, {}).get(figure)) for backend in backends)

    rows = [[name, *(cell(own, *column) for column in columns.values())] for name, own in bench.items()]
    return _table(["[eager /] Inductor / foregrad", *columns], rows)


def _whole_step_table(whole: dict[str, Any]) -> list[str]:
    rows = [
        [label, *(format_figure(own.get(way, {}).get("step_ms")) for own in whole.values())]
        for way, label in GPU_WAYS.items()
    ]
    return _table(["whole step, ms", *(name.removeprefix("whole ") for name in whole)], rows if whole else [])


def _bandwidth_table(bandwidth: dict[str, Any]) -> list[str]:
    shares = {name: f"{row['share_of_copy']:.0%}" for name, row in bandwidth.items() if "share_of_copy" in row}
    cases = dict.fromkeys(name.rpartition(": ")[0] for name in bandwidth if name != "copy: eager")
    rows = [[case, *(shares.get(f"{case}: {backend}", "-") for backend in ("foregrad", "inductor"))] for case in cases]
    copy_speed = format_figure(bandwidth.get("copy: eager", {}).get("gb_per_s"))
    return _table([f"share of a copy's {copy_speed} GB/s", "foregrad", "Inductor"], rows)


def text(document: Document) -> str:
    failed = failures(document)
    lines = _grouped(document["problems"] | _failed_rows(document) | failed)
    lines += _bandwidth_table(document.get("bandwidth", {})) + _bench_table(document.get("bench", {}))
    lines += _whole_step_table(document.get("whole", {}))
    means = [
        [f"{mean['precision']} {mean['of']}", f"{mean['ratio']:.2f}", str(len(mean["workloads"]))]
        for mean in document["geometric_means"]
    ]
    lines += [*_table(["peer over foregrad", "geomean", "workloads"], means), ""]
    for part in TEST_PARTS:
        if part in document:
            lines.append(f"{part}: " + "{passed} passed, {failed} failed, {skipped} skipped".format(**document[part]))
    machine, times = document["machine"], (f"{part} {seconds:.0f} s" for part, seconds in document["seconds"].items())
    lines.append(f"{machine['gpu'] or machine['cpu']}, torch {machine['torch']}: {', '.join(times)}")
    return "\n".join([*lines, f"{len(failed)} failures" if failed else "All passed"])
