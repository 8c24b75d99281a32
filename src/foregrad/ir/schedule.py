"""A schedule: a graph's work as kernels, library calls and ATen calls, in the order that they run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Origin, Value, map_values
from foregrad.ir.loop_nest import Nest
from foregrad.ir.row_loops import Loops
from foregrad.ir.sizes import evaluate

_NOTABLE = prims.EXPENSIVE | prims.REDUCTIONS.keys() | {prims.GATHER, prims.SCATTER}
MAX_WORDS = 4  # in a kernel's name


@dataclass(frozen=True)
class Kernel:
    """A generated one."""

    nest: Nest
    loops: Loops
    stored: frozenset[Value]


@dataclass(frozen=True, eq=False, slots=True)
class LibraryCall(Node):
    """Of a backend's hand-written kernel. `op` is its name, and `kwargs` are its arguments."""

    parts: tuple[Kernel | Node, ...] = ()  # the work that is fused into it
    details: Any = None  # for its backend alone

    def with_inputs(self, change: Callable[[Value], Any]) -> Node:
        return replace(self, kwargs={name: map_values(change, item) for name, item in self.kwargs.items()})


@dataclass(frozen=True, eq=False, slots=True)
class Loop(Node):
    """A node with a body, and how that runs."""

    schedule: Any = None

    def with_inputs(self, change: Callable[[Value], Any]) -> Node:
        return replace(self, args=map_values(change, self.args))


@dataclass(frozen=True, eq=False, slots=True)
class Wait(Node):
    """For a collective, whose results are asynchronous values until then."""

    start: Any = None
    bucket: tuple[Node, ...] = ()  # the all-reduces that start together with it, after the last of them


Call = Kernel | Node


@dataclass(frozen=True)
class Schedule:
    """Views are no calls: `views` gives the root and offset of each."""

    graph: Graph
    calls: tuple[Call, ...]
    views: dict[Value, tuple[Value, int]]
    # A memory plan says whose memory each result takes over. Every other result is allocated just before its call.
    reused: dict[Value, Value] | None = None

    def root(self, value: Value) -> Value:
        return self.views[value][0] if value in self.views else value

    def buffers(self, call: Call) -> list[Value]:
        """Those that it reads or writes."""
        if isinstance(call, Kernel):
            return [*call.nest.reads, *call.stored]
        return [*map(self.root, call.inputs), *call.results]

    def users(self) -> Counter[Value]:
        """For each buffer, how many calls read or write it, and how many outputs lie in it."""
        used = (buffer for call in self.calls for buffer in {*self.buffers(call)})
        return Counter([*map(self.root, self.graph.outputs), *used])


def with_bodies(schedule: Schedule, schedule_body: Callable[[Any], Schedule]) -> Schedule:
    """`schedule_body` is given each loop's node."""

    def scheduled(call: Call) -> Call:
        if isinstance(call, Kernel) or not call.body:
            return call
        return Loop(call.op, call.args, call.outputs, call.origin, ordered=call.ordered, schedule=schedule_body(call))

    return replace(schedule, calls=tuple(map(scheduled, schedule.calls)))


def bytes_of(buffers: Iterable[Value]) -> int:
    """At the sizes that were traced."""
    return sum(evaluate(buffer.type.nbytes) for buffer in buffers)


def is_native(call: Call) -> bool:
    """Whether a backend runs it, and not ATen."""
    return isinstance(call, Kernel | LibraryCall)


def device_of(call: Call) -> str:
    return call.nest.device if isinstance(call, Kernel) else call.results[0].type.device


def name_of(call: Call) -> str:
    """In profiles. For our own kernels it is an identifier."""
    if isinstance(call, Loop):
        return f"foregrad_{call.op.removeprefix('prim.')}"
    return "_".join(["foregrad", *_words(call)]) if is_native(call) else call.op  # type: ignore[union-attr]


def _words(call: Call) -> list[str]:
    if not isinstance(call, Kernel):
        is_epilogue = isinstance(call, LibraryCall) and len(call.parts) == 1 and call.op.startswith("matmul")
        return [call.op, *(_words(call.parts[0]) if is_epilogue else ())]  # type: ignore[attr-defined]
    ops = sorted(dict.fromkeys(member.node.op for member in call.nest.members), key=lambda op: op not in _NOTABLE)
    return [op.removeprefix("prim.") for op in ops[:MAX_WORDS]]


def origin_of(call: Call) -> Origin:
    """A kernel goes by the line that most of its work came from, and is of the backward if any of that work is."""
    if isinstance(call, Node):
        return call.origin
    origins = [member.node.origin for member in call.nest.members]
    sources = Counter(origin.source for origin in origins if origin.source).most_common(1)
    phase = min((origin.phase for origin in origins), key=lambda phase: phase.value)
    return Origin(sources[0][0] if sources else None, phase)
