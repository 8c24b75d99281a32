"""Lets a matmul with a small K ride in the one that it adds to, whose result then goes to memory once."""

from collections import Counter
from dataclasses import replace
from typing import Any

from foregrad.backends.cpu import library
from foregrad.backends.cpu.library.matmul import is_matmul
from foregrad.ir.graph import Node, producers
from foregrad.ir.schedule import Schedule
from foregrad.passes.rewrites.adapters import MAX_RANK


def with_riders(schedule: Schedule) -> Schedule:
    made_by = producers(call for call in schedule.calls if type(call) is Node and call.op.endswith("mm.default"))
    pairs: list[Any] = [(made_by[node.args[0]], node) for node in made_by.values() if _may_ride(node, made_by)]
    if not pairs:
        return schedule
    outputs = map(schedule.root, schedule.graph.outputs)
    users = Counter([*outputs, *(buffer for call in schedule.calls for buffer in schedule.buffers(call))])
    changed: dict[int, list[Any]] = {}
    for base, rider in pairs:
        whole: Any = library.replacement(base)[0]
        left, right = rider.args[1:]
        is_plain = is_matmul(whole) and whole.kwargs["count"] == 1 and base.output.type == rider.output.type
        if is_plain and users[base.output] == 2 and id(base) not in changed:
            strides = (*left.type.strides, *right.type.strides)
            given = {"rider_a": left, "rider_b": right, "rider_strides": strides, "rider_k": left.type.shape[1]}
            joined = replace(whole, kwargs={**whole.kwargs, **given}, outputs=rider.outputs)
            changed |= {id(base): [], id(rider): [joined]}
    return replace(schedule, calls=tuple(new for call in schedule.calls for new in changed.get(id(call), [call])))


def _may_ride(node: Node, matmuls: dict[Any, Node]) -> bool:
    if node.op != "aten.addmm.default" or node.kwargs or node.args[0] not in matmuls:
        return False
    k = node.args[1].type.shape[1]
    return isinstance(k, int) and 0 < k <= MAX_RANK and node.inputs.count(node.args[0]) == 1
