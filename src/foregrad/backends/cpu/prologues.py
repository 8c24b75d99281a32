"""Lets a matmul read its right operand before a cast between float32 and bfloat16, and cast it while packing."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from foregrad.backends.cpu.library.matmul import is_matmul
from foregrad.ir.graph import Node, Value
from foregrad.ir.schedule import Call, Kernel, Schedule
from foregrad.ir.types import FLOAT32
from foregrad.passes.weight_casts import fits_prologue

MAX_READERS = 2  # of a weight that is narrowed. For more, as in a loop, it is better cast and packed once


def with_casts_in_prologues(schedule: Schedule) -> Schedule:
    sources = {cast.output: cast.args[0] for cast in map(_cast_in, schedule.calls) if cast}
    if not sources:
        return schedule
    readers, outputs = defaultdict[Value, list[Any]](list), {*map(schedule.root, schedule.graph.outputs)}
    for call in schedule.calls:
        for buffer in call.nest.reads if isinstance(call, Kernel) else map(schedule.root, call.inputs):
            readers[buffer].append(call)
    views, changed = {**schedule.views}, dict[int, Call]()
    for copy, source in [*sources.items()]:
        calls = readers[copy]
        is_right = all(
            is_matmul(call) and call.kwargs["count"] == 1 and schedule.root(call.kwargs["b"]) is copy for call in calls
        )
        is_shared = len(calls) > MAX_READERS and copy.type.dtype != FLOAT32
        if copy in outputs or is_shared or not is_right or len({*map(id, calls)}) < len(calls):
            del sources[copy]
            continue
        root, start = views.get(source, (source, 0))
        for call in calls:
            right = Value(call.kwargs["b"].type._replace(dtype=source.type.dtype))
            views[right] = root, start + views.get(call.kwargs["b"], (copy, 0))[1]
            changed[id(call)] = replace(call, kwargs={**call.kwargs, "b": right, "casts_b": 1})
    kept = (call for call in schedule.calls if not ((cast := _cast_in(call)) and cast.output in sources))
    return replace(schedule, calls=tuple(changed.get(id(call), call) for call in kept), views=views)


def _cast_in(call: Call) -> Node | None:
    nodes = [member.node for member in call.nest.members] if isinstance(call, Kernel) else []
    return nodes[0] if len(nodes) == 1 and fits_prologue(nodes[0]) else None
