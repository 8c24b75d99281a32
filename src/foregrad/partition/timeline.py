"""The bytes that are alive while each task of a training step runs, kept up to date as tasks are repeated and moved.

It knows nothing of tensors. A task may run several times, and each run makes its own copies of the task's buffers.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import Any

import numpy as np

_key = attrgetter("key")


class Freedom(Enum):
    FREE = auto()
    FIXED = auto()  # it stays where it is
    WALL = auto()  # and nothing moves past it
    OPENS = auto()  # a wall that begins a new part: the forward, or one backward


@dataclass(eq=False)
class Buffer:
    size: int
    recipe: Callable[[], Task | None] = lambda: None  # how a backward can compute it again
    may_be_saved: bool = True
    is_pieced: bool = False  # the tasks that finish it count as its readers


@dataclass(eq=False)
class Task:
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    cost: float = 0  # its time, as the bytes that could be copied meanwhile
    scratch: int = 0
    overwrites: Sequence[tuple[Buffer, Buffer]] = ()  # a result, and an operand that it replaces if that dies here
    skips_unread: bool = False  # a result that nothing reads takes no memory
    freedom: Freedom = Freedom.FREE
    work: Any = None


@dataclass(eq=False)
class Run:
    task: Task
    key: tuple[float, ...]  # it sorts as the runs follow each other
    part: int  # 0 is the forward
    room: int  # how many walls come before it
    is_repeat: bool = False
    inputs: dict[Buffer, Copy] = field(default_factory=dict)
    outputs: dict[Buffer, Copy] = field(default_factory=dict)
    adjustment: int = 0  # its scratch, less the results that need no memory of their own

    def overwritten(self) -> dict[Copy, Copy]:
        """The operand that each result replaces."""
        found: dict[Copy, Copy] = {}
        for result, operand in self.task.overwrites:
            new, old = self.outputs[result], self.inputs.get(operand)
            if old and old.last is self and new.uses and new not in found and old not in found.values():
                found[new] = old
        return found


@dataclass(eq=False)
class Copy:
    buffer: Buffer
    birth: Run
    uses: list[Run] = field(default_factory=list)

    @property
    def last(self) -> Run:
        return self.uses[-1] if self.uses else self.birth

    @property
    def key(self) -> tuple[float, ...]:
        return self.birth.key


class Timeline:
    def __init__(self, tasks: Sequence[Task]) -> None:
        """A buffer that no earlier task writes is computed by its recipe, just before it is first read."""
        self.runs: list[Run] = []
        self.walls: list[Run] = []
        self.levels = np.zeros(len(tasks), np.int64)
        self.copies: defaultdict[Buffer, list[Copy]] = defaultdict(list)
        self.journal: list[Callable[[], None]] = []
        self.serials = itertools.count()
        part = -1
        for position, task in enumerate(tasks):
            part += task.freedom is Freedom.OPENS
            self.runs.append(run := Run(task, (position, math.inf), part, len(self.walls)))
            self.walls += [run] * (task.freedom in (Freedom.WALL, Freedom.OPENS))
            run.outputs = {buffer: Copy(buffer, run) for buffer in task.writes}
        for run in self.runs:
            self._enter(run)
        for run in list(self.runs):
            for buffer in run.task.reads:
                self._repeat_missing(buffer, run)
                self.attach(run, self.copies[buffer][-1])
        self.journal.clear()

    @property
    def peak(self) -> int:
        return int(self.levels.max())

    def index(self, run: Run) -> int:
        return bisect.bisect_left(self.runs, run.key, key=_key)

    def between(self, first: Run, last: Run) -> np.ndarray:
        return self.levels[self.index(first) + 1 : self.index(last)]

    def latest(self, buffer: Buffer, reader: Run, other_than: Copy | None = None) -> Copy | None:
        """The last copy that the reader could take. Only the forward can pass one on to another part."""
        for copy in reversed(self.copies[buffer]):
            is_passed_on = copy.birth.part == 0 and buffer.may_be_saved
            if copy is not other_than and copy.key < reader.key and (copy.birth.part == reader.part or is_passed_on):
                return copy
        return None

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[Callable[[], None]]:
        """Changes are taken back, unless the function that it gives is called after them."""
        yield self.journal.clear
        for undo in self.journal[::-1]:
            undo()
        self.journal.clear()

    def add(self, task: Task, before: Run, is_repeat: bool = True) -> Run:
        """The caller attaches its inputs."""
        run = Run(task, (*before.key[:-1], next(self.serials), math.inf), before.part, before.room, is_repeat)
        run.outputs = {buffer: Copy(buffer, run) for buffer in task.writes}
        self._insert(run)
        return run

    def remove(self, run: Run) -> None:
        """One whose outputs nothing reads, and with it the repeats that were only there for it."""
        stack = [run]
        while stack:
            makers = dict.fromkeys(copy.birth for copy in stack[-1].inputs.values())
            for buffer in list(stack[-1].inputs):
                self.detach(stack[-1], buffer)
            self._delete(stack.pop())
            stack += [run for run in makers if run.is_repeat and not any(copy.uses for copy in run.outputs.values())]

    def attach(self, run: Run, copy: Copy) -> None:
        last, run.inputs[copy.buffer] = copy.last, copy
        bisect.insort(copy.uses, run, key=_key)
        self._extend(last, copy.last, copy.buffer.size, copy)
        self.journal.append(lambda: self.detach(run, copy.buffer))

    def detach(self, run: Run, buffer: Buffer) -> None:
        copy = run.inputs.pop(buffer)
        last = copy.last
        copy.uses.remove(run)
        self._extend(copy.last, last, -buffer.size, copy)
        self.journal.append(lambda: self.attach(run, copy))

    def _extend(self, first: Run, last: Run, size: int, copy: Copy) -> None:
        if first is not last:
            self.levels[self.index(first) + 1 : self.index(last) + 1] += size
            for run in (first, last, copy.birth):
                self._adjust(run)

    def _adjust(self, run: Run) -> None:
        unread = [copy for copy in run.outputs.values() if not copy.uses] if run.task.skips_unread else []
        adjustment = run.task.scratch - sum(copy.buffer.size for copy in (*unread, *run.overwritten()))
        if adjustment != run.adjustment:
            self.levels[self.index(run)] += adjustment - run.adjustment
            run.adjustment = adjustment

    def _enter(self, run: Run) -> None:
        self.levels[self.index(run)] += sum(buffer.size for buffer in run.outputs)
        for buffer, copy in run.outputs.items():
            bisect.insort(self.copies[buffer], copy, key=_key)
        run.adjustment = 0
        self._adjust(run)

    def _insert(self, run: Run) -> None:
        following = self.runs[index := self.index(run)]
        passing = self.levels[index] - following.adjustment - sum(buffer.size for buffer in following.outputs)
        self.levels = np.concatenate((self.levels[:index], [passing], self.levels[index:]))
        self.runs.insert(index, run)
        self._enter(run)
        self.journal.append(lambda: self._delete(run))

    def _delete(self, run: Run) -> None:
        del self.runs[index := self.index(run)]
        self.levels = np.concatenate((self.levels[:index], self.levels[index + 1 :]))
        for buffer, copy in run.outputs.items():
            self.copies[buffer].remove(copy)
        self.journal.append(lambda: self._insert(run))

    def _repeat_missing(self, buffer: Buffer, reader: Run) -> None:
        stack = [buffer]
        while stack:
            if (copies := self.copies[stack[-1]]) and (stack[-1].may_be_saved or copies[-1].birth.part == reader.part):
                stack.pop()
                continue
            recipe = stack[-1].recipe()
            assert recipe
            if missing := [operand for operand in recipe.reads if not self.latest(operand, reader)]:
                stack += missing
                continue
            run = self.add(recipe, reader)
            for operand in recipe.reads:
                self.attach(run, self.copies[operand][-1])
