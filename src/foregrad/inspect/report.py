"""The facts about one compiled variant that the summary and the page show.

Lines of source, traced nodes and kernels have ids, and each row lists those that it is linked to.
"""

import functools
import linecache
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from foregrad import backends
from foregrad.inspect import memory
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Source, Value
from foregrad.ir.printer import Names, statement
from foregrad.ir.schedule import Call, LibraryCall, name_of, origin_of
from foregrad.jit.function import Compiled
from foregrad.plans.plan import FusedPlan, Plan
from foregrad.runtime.profile import Stopwatch, site_of

CONTEXT_LINES = 3


class Row(NamedTuple):
    id: str
    links: Sequence[str]
    text: str
    seconds: float = 0


class TimedCall(NamedTuple):
    """One position of a schedule."""

    row: Row
    phase: str
    source: Source | None
    scheduled: Call
    code: str  # empty unless the kernel is ours


class Group(NamedTuple):
    """Things that are alike, and come from one line."""

    what: str
    source: Source | None
    note: str
    count: int  # type: ignore[assignment]
    amount: float  # seconds or bytes, of all together
    links: Sequence[str]


class Report:
    def __init__(self, function: Compiled, plan: Plan) -> None:
        self.function, self.plan, self.source = function, plan, function.source
        self.line_ids: dict[Source, str] = {}
        self.timed = plan.watcher.programs if isinstance(plan.watcher, Stopwatch) else []
        self.calls = [*self._calls()]
        self.codes = {code: f"C{n}" for n, code in enumerate(dict.fromkeys(call.code for call in self.calls)) if code}
        self.seconds = sum(call.row.seconds for call in self.calls)
        backwards = [program.traced for program, _ in self.timed[1:]]
        backwards = backwards or [backward.graph for backward in plan.trace.backwards.values()]
        makers, names = defaultdict[Value, list[str]](list), Names()
        for call in self.calls:
            for value in (value for node in memory.nodes_of(call.scheduled) for value in node.results):
                makers[value.layout_copy_of or value].append(call.row.id)
        graphs = [plan.trace.forward, *dict.fromkeys(backwards)]
        self.graphs = [(_title(n), [*self._listing(n, graph, names, makers)]) for n, graph in enumerate(graphs)]

    def lines(self, sources: Iterable[Source | None]) -> list[str]:
        """Their ids."""
        return [self.line_ids.setdefault(line, f"L{len(self.line_ids)}") for line in dict.fromkeys(sources) if line]

    def _calls(self) -> Iterator[TimedCall]:
        for number, (watched, times) in enumerate(self.timed):
            for position, (call, seconds) in enumerate(zip(watched.schedule.calls, times, strict=True)):
                lines = self.lines(node.origin.source for node in memory.nodes_of(call))
                row = Row(f"K{number}_{position}", lines, site_of(call)[1], seconds if seconds < math.inf else 0)
                phase = "backward" if number else "forward"
                yield TimedCall(row, phase, origin_of(call).source, call, watched.sources[position])

    def _listing(self, number: int, graph: Graph, names: Names, makers: dict[Value, list[str]]) -> Iterator[Row]:
        new = [value for value in graph.inputs if value not in names]
        yield from (Row("", (), f'{names[value]}: "{value.type}"  # an input') for value in new)
        for position, node in enumerate(graph.nodes):
            kernels = dict.fromkeys(kernel for value in node.results for kernel in makers[value])
            yield Row(f"N{number}_{position}", [*self.lines([node.origin.source]), *kernels], statement(node, names))
        yield Row("", (), f"return {', '.join(names[value] for value in graph.outputs)}")

    @property
    def files(self) -> dict[str, dict[int, Row]]:
        """The lines that were traced and those around them, by their numbers."""
        seconds, files = defaultdict[Source | None, float](float), defaultdict[str, dict[int, Row]](dict)
        for call in self.calls:
            seconds[call.source] += call.row.seconds
        for file, line in self.line_ids:
            for near in (Source(file, number) for number in range(line - CONTEXT_LINES, line + CONTEXT_LINES + 1)):
                if (text := linecache.getline(*near)) or near.line == line:
                    files[file][near.line] = Row(self.line_ids.get(near, ""), (), text.rstrip(), seconds[near])
        return {file: dict(sorted(rows.items())) for file, rows in files.items()}

    @property
    def slowest(self) -> list[Group]:
        return self._grouped((c.row.text, c.source, c.phase, c.row.seconds, c.row.id) for c in self.calls)

    @property
    def left_to_aten(self) -> list[Group]:
        return self._grouped(
            (name_of(call), source, _why_aten(call), row.seconds, row.id)
            for row, _, source, call, _ in self.calls
            if isinstance(call, Node) and not isinstance(call, LibraryCall) and call.op not in prims.ALL
        )

    @functools.cached_property
    def saved(self) -> list[Group]:
        found = memory.saved(self.plan) if isinstance(self.plan, FusedPlan) else ()
        return self._grouped((*choice, "") for choice in found)

    @property
    def recomputed(self) -> list[Group]:
        calls = (call for call in self.calls if call.phase == "backward")
        return self._grouped((*choice, c.row.id) for c in calls for choice in memory.recomputed(self.plan, c.scheduled))

    @functools.cached_property
    def levels(self) -> list[memory.Level]:
        return memory.levels(self.plan, torch.get_num_threads()) if isinstance(self.plan, FusedPlan) else []

    @property
    def history(self) -> list[str]:
        notes = [*self.function.history]
        plans = (v.made_from[1] for variants in self.function.variants.values() for v in variants if v.made_from)
        for plan in (candidate for candidate in plans if isinstance(candidate, FusedPlan)):
            if (others := len(plan.finals) - len(plan.trace.backwards)) > 0:
                notes.append(f"A backward was compiled {others} more times, for other tangents or wanted gradients.")
            notes += ["A backward was compiled again, for create_graph=True."] * bool(plan.nested)
        return [note + f" ({count} times)" * (count > 1) for note, count in Counter(notes).items()]

    def _grouped(self, items: Iterable[tuple[str, Source | None, str, float, str]]) -> list[Group]:
        """The largest first."""
        alike = defaultdict[tuple[str, Source | None, str], list[tuple[float, str]]](list)
        for what, source, note, amount, kernel in items:
            alike[what, source, note].append((amount, kernel))
        groups = []
        for (what, source, note), members in alike.items():
            amounts, kernels = zip(*members, strict=True)
            links = [*self.lines([source]), *filter(None, dict.fromkeys(kernels))]
            groups.append(Group(what, source, note, len(members), sum(amounts), links))
        return sorted(groups, key=lambda group: -group.amount)


def _title(number: int) -> str:
    return "forward" if not number else "backward" + f" {number}" * (number > 1)


def _why_aten(call: Call) -> str:
    assert isinstance(call, Node)
    if call.ordered:
        return "it draws random numbers, or has an effect"
    if backends.library_rules(call.op):
        return "ours is not for these sizes, dtypes or this processor"
    return "we have no kernel for it with these arguments"
