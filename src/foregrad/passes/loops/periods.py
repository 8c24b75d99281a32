"""Finds a stretch of a traced graph that does the same thing again and again."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from foregrad.ir.graph import Node, Value
from foregrad.passes.provenance import Provenance

MIN_TRIPS = 8
MAX_PERIODS = 6  # that are looked into


class Inside(NamedTuple):
    """An operand that this trip made, or the one before."""

    is_carried: bool
    node: int
    output: int
    offset: Any


class Outside(NamedTuple):
    """One from before the loop, which lies this much further into its buffer than in the trip before."""

    step: Any


class Repeat(NamedTuple):
    start: int
    period: int
    trips: int
    operands: Sequence[Sequence[Inside | Outside]]  # for each node of a trip


def repeats(nodes: Sequence[Node], kinds: Sequence[int | None], places: Provenance) -> Iterator[Repeat]:
    """The longest first. Nodes of one kind differ only in their operands, and one of kind None is in no loop."""
    ids = np.array([-1 - at if kind is None else kind for at, kind in enumerate(kinds)])
    stretches = sorted((_longest(ids, period) for period in _periods(ids)), key=lambda s: (s[2] - s[1], s[2]))
    finder = None
    for start, length, period in stretches[:MAX_PERIODS]:
        if length >= MIN_TRIPS * period:
            finder = finder or _Finder(nodes, places)
            yield from finder.repeat(start, length, period)


def _periods(ids: Any) -> set[int]:
    positions = defaultdict[int, list[int]](list)
    for at, number in enumerate(ids.tolist()):
        positions[number].append(at)
    common = (found for found in positions.values() if len(found) >= MIN_TRIPS)
    return {
        found[(first := len(found) // parts) + gap] - found[first]
        for found in common
        for parts in (2, 4)
        for gap in (1, 2)
    }


def _longest(ids: Any, period: int) -> tuple[int, int, int]:
    breaks = np.flatnonzero(np.concatenate([[True], ids[period:] != ids[:-period], [True]]))
    best = int(np.argmax(np.diff(breaks)))
    return int(breaks[best]), int(breaks[best + 1] - breaks[best]) - 1 + period, period


class _Finder:
    def __init__(self, nodes: Sequence[Node], places: Provenance) -> None:
        self.nodes = nodes
        place_of = functools.cache(places.place_of)
        self.reads = [[*map(place_of, node.inputs)] for node in nodes]
        self.made: dict[Value, tuple[int, int]] = {
            value: (at, index) for at, node in enumerate(nodes) for index, value in enumerate(node.outputs) if value
        }

    def repeat(self, start: int, length: int, period: int) -> Iterator[Repeat]:
        first = start + self._best_cut(start + length // period // 2 * period, period)
        trips = [self._operands(at, period) for at in range(first + period, start + length - period + 1, period)]
        runs = [[*run] for key, run in groupby(range(len(trips)), trips.__getitem__) if key]
        if len(run := max(runs, key=len, default=[])) >= MIN_TRIPS // 2:
            operands: Any = trips[run[0]]
            yield Repeat(first + period * (1 + run[0]), period, len(run), operands)

    def _best_cut(self, start: int, period: int) -> int:
        """Where a trip begins, so that the fewest values are carried."""
        last_read: dict[Value, int] = {}
        for at in range(start, start + 2 * period):
            last_read |= {
                place.root: at for place in self.reads[at] if self.made.get(place.root, (-1,))[0] >= start - period
            }
        crossing = np.zeros(4 * period, int)
        for value, last in last_read.items():
            crossing[self.made[value][0] + 1 - start + period : last + 1 - start + period] += 1
        return int(np.argmin(crossing[period : 2 * period]))

    def _operands(self, start: int, period: int) -> tuple[Any, ...] | None:
        found = []
        for at in range(start, start + period):
            operands: list[Inside | Outside] = []
            for place, earlier in zip(self.reads[at], self.reads[at - period], strict=True):
                node, output = self.made.get(place.root, (-1, 0))
                if node >= start - period:
                    operands.append(Inside(node < start, (node - start) % period, output, place.offset))
                elif place.root is earlier.root:
                    operands.append(Outside(place.offset - earlier.offset))
                else:
                    return None
            found.append(tuple(operands))
        return tuple(found)
