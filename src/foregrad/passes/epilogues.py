"""Finds each matmul that a kernel follows at once, for a backend to run the two as one call.

That waits until after fusion, since until then the partitioner may save what lies between the two.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from foregrad.ir.graph import Value
from foregrad.ir.schedule import Call, Kernel, Schedule

# It takes the matmul, the kernel and `Schedule.users`. None if they must stay apart.
Fuse = Callable[[Any, Kernel, Counter[Value]], Call | None]


def with_epilogues(
    schedule: Schedule, updates: Mapping[int, Value], is_matmul: Callable[[Any], bool], fuse: Fuse
) -> Schedule:
    if not any(map(is_matmul, schedule.calls)):
        return schedule
    users, calls = schedule.users(), [schedule.calls[0]]
    writers = Counter(buffer for call in schedule.calls if isinstance(call, Kernel) for buffer in call.stored)
    # A kernel may store an update straight into an input, and several may each write a part of one buffer.
    unfit = {schedule.root(schedule.graph.outputs[position]) for position in updates}
    unfit.update(buffer for buffer, count in writers.items() if count > 1)
    for previous, call in itertools.pairwise(schedule.calls):
        is_pair = isinstance(call, Kernel) and unfit.isdisjoint(call.stored) and is_matmul(previous)
        if is_pair and (fused := fuse(previous, call, users)):  # type: ignore[arg-type]
            calls[-1] = fused
        else:
            calls.append(call)
    return replace(schedule, calls=tuple(calls))
