"""Lets a float32 matmul read a bfloat16 right operand as it is, and widen it while packing."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from foregrad.backends.cpu.library.matmul import is_matmul
from foregrad.ir.graph import Node, Value
from foregrad.ir.schedule import Call, Kernel, Schedule
from foregrad.passes.widening import is_widening


def without_widened_copies(schedule: Schedule) -> Schedule:
    sources = {cast.output: cast.args[0] for cast in map(_cast_in, schedule.calls) if cast}
    if not sources:
        return schedule
    readers, outputs = defaultdict[Value, list[Any]](list), {*map(schedule.root, schedule.graph.outputs)}
    for call in schedule.calls:
        for buffer in call.nest.reads if isinstance(call, Kernel) else map(schedule.root, call.inputs):
            readers[buffer].append(call)
    views, changed = {**schedule.views}, dict[int, Call]()
    for wide, narrow in [*sources.items()]:
        calls = readers[wide]
        is_right = all(is_matmul(call) and schedule.root(call.kwargs["b"]) is wide for call in calls)
        if wide in outputs or not is_right or len({*map(id, calls)}) < len(calls):
            del sources[wide]
            continue
        root, start = views.get(narrow, (narrow, 0))
        for call in calls:
            right = Value(call.kwargs["b"].type._replace(dtype=narrow.type.dtype))
            views[right] = root, start + views.get(call.kwargs["b"], (wide, 0))[1]
            changed[id(call)] = replace(call, kwargs={**call.kwargs, "b": right, "widens": 1})
    kept = (call for call in schedule.calls if not ((cast := _cast_in(call)) and cast.output in sources))
    return replace(schedule, calls=tuple(changed.get(id(call), call) for call in kept), views=views)


def _cast_in(call: Call) -> Node | None:
    nodes = [member.node for member in call.nest.members] if isinstance(call, Kernel) else []
    return nodes[0] if len(nodes) == 1 and is_widening(nodes[0]) else None
