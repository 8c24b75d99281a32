"""Moves each update of an input up to where its operands are ready, so that a gradient dies as soon as it is made.

Nothing moves where all gradients are needed at once, as for clipping.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.schedule import Call, Kernel, Schedule, bytes_of
from foregrad.passes.failures import may_give_up
from foregrad.passes.lifetimes import Lifetimes

MIN_FREED_BYTES = 1 << 18  # for less, a kernel stays among those that it may be tiled or launched with


def update_early(schedule: Schedule, updates: Mapping[int, Value]) -> Schedule:
    if not updates or not prims.has_barrier(schedule.graph.nodes):
        return schedule
    lifetimes, calls = Lifetimes(schedule, updates), schedule.calls
    turns, start = list[tuple[int, int]](), 0  # a call runs after the one at its turn's first number
    made, used = dict[Value, int](), defaultdict[Value, int](int)  # the latest turns so far
    for position, call in enumerate(calls):
        turn = position
        if _holds_updates_back(call):
            start = position
        elif isinstance(call, Kernel) and made.keys().isdisjoint(call.stored):
            dying = [
                buffer
                for buffer in call.nest.reads
                if lifetimes.last_use[buffer] == position and buffer not in lifetimes.borrowed
            ]
            overwritten = [lifetimes.in_place[buffer] for buffer in call.stored if buffer in lifetimes.in_place]
            # Its other outputs are state that a first step creates, and that later steps hold all along.
            fresh = [buffer for buffer in call.stored if lifetimes.last_use[buffer] < len(calls)]
            if overwritten and bytes_of(dying) - bytes_of(fresh) >= MIN_FREED_BYTES:
                needs = [made.get(buffer, 0) for buffer in call.nest.reads]
                turn = max(start, *needs, *(used[buffer] for buffer in (*overwritten, *dying)))
        turns.append((turn, position))
        for buffer in schedule.buffers(call):
            used[buffer] = max(used[buffer], turn)
        made |= dict.fromkeys(call.stored if isinstance(call, Kernel) else call.results, turn)
    return replace(schedule, calls=tuple(calls[position] for _, position in sorted(turns)))


def _holds_updates_back(call: Call) -> bool:
    """No input may change before it."""
    return may_give_up(call) or (isinstance(call, Node) and call.op in prims.FENCES)
