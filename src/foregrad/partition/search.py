"""Lowers a timeline's peak, by moving tasks and by dropping buffers that can be computed again.

Memory is given a price in time, which rises. At each price, a buffer that waits through a high point is dropped if
computing it again, just before its next use, costs less than keeping it. The changes never raise the peak and do not
depend on the target, which only says when to stop. So a lower target never ends at a higher peak.
It is greedy, as an exact solver would take minutes.
"""

import itertools
import math

from foregrad.partition.timeline import Buffer, Copy, Freedom, Run, Timeline

FIRST_PRICE, PRICE_STEP = 2.0, 1.5  # of a byte, in the units of a task's cost
MAX_EXCHANGE = 4  # the search ends where 1% less memory would take this many percent more time
HIGH = 0.85  # the part of the peak from which a point counts as high
MIN_SHARE = 2**-12  # of the peak, for a buffer to be worth dropping
MAX_DEPTH = 64  # of the recipes behind one buffer


def lower_peak(timeline: Timeline, target: int) -> None:
    """It may fail to reach the target."""
    price, cost = FIRST_PRICE, sum(run.task.cost for run in timeline.runs)
    while (before := timeline.peak) > target:
        _sweep(timeline, price, target)
        if timeline.peak > 0.98 * before:
            if price * timeline.peak > MAX_EXCHANGE * cost:
                break
            price *= PRICE_STEP
    _spare_repeats(timeline)


def _sweep(timeline: Timeline, price: float, target: int) -> None:
    """Early buffers go first, since they wait the longest."""
    for run in list(timeline.runs):
        if run.task.freedom is Freedom.FREE and timeline.peak > target and _is_present(timeline, run):
            _move(timeline, run)
    peak = timeline.peak
    for copy in [copy for run in timeline.runs for copy in run.outputs.values() if copy.buffer.size > MIN_SHARE * peak]:
        for first, reader in itertools.pairwise([copy.birth, *copy.uses]):
            if peak <= target:
                return
            if reader.part and copy.buffer.recipe() and _drop(timeline, copy, first, reader, price, peak):
                peak = timeline.peak
                break


def _is_present(timeline: Timeline, run: Run) -> bool:
    return timeline.runs[timeline.index(run)] is run


def _move(timeline: Timeline, run: Run) -> None:
    """A task that frees more than it allocates runs as early as it can, and one that allocates more as late."""
    outputs = [copy for copy in run.outputs.values() if copy.uses]
    freed = sum(buffer.size for buffer, copy in run.inputs.items() if copy.last is run)
    growth, runs, index = sum(copy.buffer.size for copy in outputs) - freed, timeline.runs, timeline.index(run)
    if growth < 0:
        waits = [
            copy for copy in run.inputs.values() if copy.buffer.is_pieced or (copy.last is run and copy.buffer.size)
        ]
        bounds = [timeline.walls[run.room - 1], *(copy.birth for copy in run.inputs.values())]
        bounds += [copy.uses[copy.uses.index(run) - 1] for copy in waits if copy.uses[0] is not run]
        place = max(map(timeline.index, bounds)) + 1
        passed = timeline.levels[place:index]
    else:
        place = min(map(timeline.index, [timeline.walls[run.room], *(copy.uses[0] for copy in outputs)]))
        passed = timeline.levels[index + 1 : place]
    peak = timeline.peak
    if abs(growth) <= MIN_SHARE * peak or not len(passed) or (high := passed.max()) < HIGH * peak:
        return
    first, last = (runs[place - 1], runs[index + 1]) if growth < 0 else (runs[index - 1], runs[place])
    high = max(high, timeline.levels[index])
    with timeline.tentatively() as keep:
        moved = timeline.add(run.task, runs[place], run.is_repeat)
        for copy in run.inputs.values():
            timeline.attach(moved, copy)
        for copy in outputs:
            _hand_over(timeline, copy, moved.outputs[copy.buffer])
        timeline.remove(run)
        if timeline.between(first, last).max() < high and timeline.peak <= peak:
            keep()


def _hand_over(timeline: Timeline, old: Copy, new: Copy) -> None:
    for reader in old.uses[::-1]:
        timeline.detach(reader, old.buffer)
        timeline.attach(reader, new)


def _drop(timeline: Timeline, copy: Copy, first: Run, reader: Run, price: float, peak: int) -> bool:
    """Frees the copy after `first`, if that pays."""
    waiting = timeline.between(first, reader)
    if not len(waiting) or (high := waiting.max()) < HIGH * peak:
        return False
    highest = timeline.runs[timeline.index(first) + 1 + int(waiting.argmax())]
    if _Supplier(timeline, copy, highest, reader, price).cost(copy.buffer) >= price * copy.buffer.size:
        return False
    with timeline.tentatively() as keep:
        readers = copy.uses[copy.uses.index(reader) :]
        for run in readers[::-1]:
            timeline.detach(run, copy.buffer)
        for run in readers:
            supplier = _Supplier(timeline, copy, highest, run, price)
            if supplier.cost(copy.buffer) == math.inf:
                return False
            timeline.attach(run, supplier.supply(copy.buffer))
        if timeline.between(first, reader).max() >= high or timeline.peak > peak:
            return False
        if copy.birth.is_repeat and not any(output.uses for output in copy.birth.outputs.values()):
            timeline.remove(copy.birth)
        keep()
    return True


class _Supplier:
    """Gets buffers to a reader without the dropped copy: each is kept through the highest point, or computed again."""

    def __init__(self, timeline: Timeline, dropped: Copy, highest: Run, reader: Run, price: float) -> None:
        self.timeline, self.dropped, self.highest, self.reader, self.price = timeline, dropped, highest, reader, price
        self.costs: dict[Buffer, float] = {}
        self.kept: dict[Buffer, Copy] = {}

    def cost(self, buffer: Buffer, depth: int = 0) -> float:
        if buffer not in self.costs:
            copy = self.timeline.latest(buffer, self.reader, self.dropped)
            keeping = math.inf if not copy else self.price * buffer.size * (copy.last.key < self.highest.key)
            recipe = buffer.recipe() if keeping and depth < MAX_DEPTH else None
            repeating = recipe.cost if recipe else math.inf
            for operand in recipe.reads if recipe else ():
                if repeating < keeping:
                    repeating += self.cost(operand, depth + 1)
            if copy and keeping <= repeating:
                self.kept[buffer] = copy
            self.costs[buffer] = min(keeping, repeating)
        return self.costs[buffer]

    def supply(self, buffer: Buffer) -> Copy:
        if buffer not in self.kept:
            recipe = buffer.recipe()
            assert recipe
            inputs = [*map(self.supply, recipe.reads)]
            run = self.timeline.add(recipe, self.reader)
            for copy in inputs:
                self.timeline.attach(run, copy)
            self.kept = run.outputs | self.kept
        return self.kept[buffer]


def _spare_repeats(timeline: Timeline) -> None:
    """Takes back the repeats that the peak does not depend on, dearest first."""
    peak = timeline.peak
    for run in sorted((run for run in timeline.runs if run.is_repeat), key=lambda run: -run.task.cost):
        earlier = {copy: timeline.latest(buffer, run) for buffer, copy in run.outputs.items() if copy.uses}
        if not earlier or not all(earlier.values()):
            continue
        with timeline.tentatively() as keep:
            for copy, other in zip(earlier, filter(None, earlier.values()), strict=True):
                _hand_over(timeline, copy, other)
            timeline.remove(run)
            if timeline.peak == peak:
                keep()
