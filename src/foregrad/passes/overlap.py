"""Starts each collective as soon as its operands can be ready, and waits for it only where its results are needed.

Collectives keep their order, so ranks agree whatever variant each one runs, or if it runs eagerly. A run of all-reduces
that nothing hides becomes a bucket, which backends/buckets.py may send as one.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from foregrad.ir import prims
from foregrad.ir.graph import Node, Value, values_in
from foregrad.ir.schedule import Call, Kernel, Schedule, Wait, bytes_of
from foregrad.passes.failures import Effect, effect_of, is_asynchronous, may_give_up
from foregrad.passes.lifetimes import Lifetimes

MAX_AHEAD = 2  # collectives whose results wait for their first reader. More would only take memory
MAX_SMALL_BYTES = 1 << 18  # of an all-reduce that takes less time to copy than to start
MIN_BUCKETED = 3  # after the first of a run, which goes alone


def overlap_collectives(schedule: Schedule, spare_bytes: int | None = None) -> Schedule:
    """If that would take more than `spare_bytes`, they only wait late, or else not even that."""
    if all(effect_of(call) is not Effect.COLLECTIVE for call in schedule.calls):
        return schedule
    orders = [schedule.calls] if schedule.reused else [_started_early(schedule), schedule.calls]  # a plan fixes it
    for order in orders:
        overlapped = replace(schedule, calls=tuple(_with_buckets([*_with_waits(schedule, order)])))
        if spare_bytes is None:
            return overlapped
        before, after = _live_bytes(schedule), _live_bytes(overlapped)
        if all(after[call] - level <= spare_bytes for call, level in before.items()):
            return overlapped
    return schedule


def _live_bytes(schedule: Schedule) -> dict[int, int]:
    """By the identity of each call."""
    return dict(zip(map(id, schedule.calls), Lifetimes(schedule, {}).live_bytes(), strict=True))


def _reads(schedule: Schedule, call: Call) -> list[Value]:
    return [*call.nest.reads] if isinstance(call, Kernel) else [*map(schedule.root, call.inputs)]


def _writes(call: Call) -> list[Value]:
    return [*call.stored] if isinstance(call, Kernel) else call.results


def _started_early(schedule: Schedule) -> list[Call]:
    """A collective takes along the kernels that finish its operands. A call runs after the one at its turn."""
    calls, writers, first_readers = schedule.calls, defaultdict[Value, list[int]](list), dict[Value, int]()
    sources = list[list[int]]()
    for position, call in enumerate(calls):
        sources.append([at for buffer in (*_reads(schedule, call), *_writes(call)) for at in writers[buffer]])
        for buffer in _reads(schedule, call):
            first_readers.setdefault(buffer, position)
        for buffer in _writes(call):
            writers[buffer].append(position)
    turns, soonest, uses = [*range(len(calls))], list[int](), list[int]()
    wall, has_started = 0, False
    for position, call in enumerate(calls):
        ready, effect = max([wall, *(soonest[at] for at in sources[position])]), effect_of(call)
        if effect is Effect.COLLECTIVE:
            takes_memory = bool(_writes(call)) and not _is_light(call)
            held_back = uses[-MAX_AHEAD : -MAX_AHEAD + 1] if not _is_light(call) else []
            turns[position] = wall = min(position, max([ready, *held_back]))
            pending, has_started = [*sources[position]], True
            while pending:
                if turns[at := pending.pop()] > wall:
                    turns[at] = wall
                    pending += sources[at]
            uses += [min(first_readers.get(value, 0) for value in _writes(call))] if takes_memory else []
        elif effect is Effect.ANY or (may_give_up(call) and not has_started):  # so that the call can be made again
            wall = position
        is_movable = isinstance(call, Kernel) or call.op == prims.EMPTY
        soonest.append(ready if is_movable and wall != position else turns[position])
    return [calls[position] for position in sorted(range(len(calls)), key=turns.__getitem__)]


def _is_all_reduce(call: Call) -> bool:
    if not (isinstance(call, Node) and is_asynchronous(call)):
        return False
    return call.op == "_c10d_functional.all_reduce.default" or call.args[0] is torch.distributed.all_reduce


def _is_light(call: Any) -> bool:
    """Whether starting it early takes next to no memory."""
    return _is_all_reduce(call) and (bool(call.writes) or bytes_of(call.results) <= MAX_SMALL_BYTES)


def _with_waits(schedule: Schedule, calls: Sequence[Call]) -> Iterator[Call]:
    running: dict[Any, None] = {}
    for call in calls:
        read, is_start = {*_reads(schedule, call)}, isinstance(call, Node) and is_asynchronous(call)
        overdue = [*filter(_holds_more, running)][: -MAX_AHEAD + 1] if is_start and _holds_more(call) else []
        taken = {*map((schedule.reused or {}).get, _writes(call))} - {None}  # whose memory a plan hands on
        overdue += [start for start in running if taken and not taken.isdisjoint(schedule.buffers(start))]
        for start in [start for start in running if start in overdue or not read.isdisjoint(start.results)]:
            del running[start]
            yield _wait_for(start)
        yield call
        if is_start:
            running[call] = None
    yield from map(_wait_for, running)


def _with_buckets(calls: Sequence[Call]) -> Iterator[Call]:
    """A bucket waits for its first all-reduce, so it is only for a run that would be waited for at once anyway."""
    run, buckets = list[Any](), dict[Any, tuple[Node, ...]]()
    for call in calls:
        if _is_all_reduce(call):
            run.append(call)
        elif not (isinstance(call, Kernel) or call.op == prims.EMPTY):
            if isinstance(call, Wait) and call.start in run and len(run) > MIN_BUCKETED:
                buckets |= dict.fromkeys(run, (*run,))
            run = []
        yield replace(call, bucket=buckets.get(call.start, ())) if isinstance(call, Wait) else call


def _holds_more(start: Any) -> bool:
    """Whether an operand is larger than its results, as a reduce-scatter's is."""
    return any(bytes_of([operand]) > bytes_of(start.results) for operand in start.inputs)


def _wait_for(start: Node) -> Wait:
    """It keeps all the memory that the collective uses."""
    overwritten = {*values_in(map(start.argument, start.writes))}
    used = *(value for value in start.inputs if value not in overwritten), *start.results
    return Wait(prims.WAIT, used, (), start.origin, ordered=True, start=start)
