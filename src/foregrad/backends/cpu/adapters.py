"""Lets a matmul with a small K ride in the one that it adds to, whose result then goes to memory once."""

from collections import Counter
from dataclasses import replace
from typing import Any

from foregrad.backends.cpu import library
from foregrad.backends.cpu.library.matmul import is_matmul
from foregrad.ir.dot import Dot, matmul_of
from foregrad.ir.graph import Node, producers
from foregrad.ir.schedule import Schedule
from foregrad.passes.rewrites.adapters import MAX_RANK


def with_riders(schedule: Schedule) -> Schedule:
    made_by = producers(call for call in schedule.calls if isinstance(call, Node) and matmul_of(call))
    pairs: list[Any] = [(made_by[node.args[2]], node) for node in made_by.values() if _may_ride(node, made_by)]
    if not pairs:
        return schedule
    outputs = map(schedule.root, schedule.graph.outputs)
    users = Counter([*outputs, *(buffer for call in schedule.calls for buffer in schedule.buffers(call))])
    changed: dict[int, list[Any]] = {}
    for base, rider in pairs:
        whole: Any = library.replacement(base)[0]
        left, right = rider.args[:2]
        is_plain = is_matmul(whole) and whole.kwargs["count"] == 1 and base.output.type == rider.output.type
        if is_plain and users[base.output] == 2 and id(base) not in changed:
            strides = (*left.type.strides, *right.type.strides)
            given = {"rider_a": left, "rider_b": right, "rider_strides": strides, "rider_k": left.type.shape[1]}
            joined = replace(whole, kwargs={**whole.kwargs, **given}, outputs=rider.outputs)
            changed |= {id(base): [], id(rider): [joined]}
    return replace(schedule, calls=tuple(new for call in schedule.calls for new in changed.get(id(call), [call])))


def _may_ride(node: Node, matmuls: dict[Any, Node]) -> bool:
    dot = Dot(*node.args)
    return dot.addend in matmuls and isinstance(dot.k, int) and dot.k <= MAX_RANK and node.inputs.count(dot.addend) == 1
