"""Describes a fused forward and its backwards as the tasks and buffers of a timeline."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from foregrad import backends
from foregrad.backends.registry import backend_of
from foregrad.ir import prims
from foregrad.ir.graph import Node, Value, producers
from foregrad.ir.schedule import Call, Kernel, LibraryCall, Schedule
from foregrad.ir.sizes import evaluate
from foregrad.partition.joint import Joint, Partition
from foregrad.partition.prices import scratch_of_call, span_of, time_of
from foregrad.partition.timeline import Buffer, Freedom, Task
from foregrad.passes.lifetimes import Lifetimes, may_keep_tensors
from foregrad.passes.repeat import kernel_for

Places = dict[Value, tuple[Buffer, int]]  # where the values of some calls lie: a buffer, and an offset in bytes


class Work(NamedTuple):
    calls: Sequence[Call]
    schedule: Schedule  # that they come from
    places: Places


class BackwardPart(NamedTuple):
    schedule: Schedule
    tangents: Sequence[Value]
    links: Mapping[Value, tuple[int, int]] = {}  # the earlier backward that makes a tangent, and which output it is
    updates: Mapping[int, Value] = {}
    uncounted: Collection[Value] = ()  # buffers that become an optimizer's state


class Tasks:
    """Unless `is_usual`, calls are as a budget runs them: with no arena and no tiled fusion."""

    def __init__(self, joint: Joint, partition: Partition, is_usual: bool, threads: int) -> None:
        self.joint, self.partition, self.is_usual, self.threads = joint, partition, is_usual, threads
        self.values: dict[Buffer, Value] = {}
        self.originals: dict[Buffer, Value] = {}  # of the copies that stand in for what the caller may overwrite
        self.owned: set[Buffer] = set()  # nobody else has seen these
        self.now: Places = {}  # the forward's values
        self.later: Places = {}  # the same, as a backward finds them
        self.arena_bytes = 0
        self.writers: defaultdict[Value, list[tuple[Call, float]]] = defaultdict(list)

    def of_step(self, forward: Schedule, updates: Mapping[int, Value], backwards: Sequence[BackwardPart]) -> list[Task]:
        tasks, kept = self._forward(forward, updates)
        outputs: list[list[Buffer]] = []
        passed_on = {link for part in backwards for link in part.links.values()}
        for number, part in enumerate(backwards):
            arriving = [outputs[n][position] for n, position in part.links.values()]
            backward_tasks, results = self.of_backward(part, arriving)
            tasks += backward_tasks
            outputs.append(results)
            kept += [buffer for position, buffer in enumerate(results) if (number, position) not in passed_on]
        for task in tasks:
            task.overwrites = [pair for pair in task.overwrites if pair[1] in self.owned]
        return [*tasks, Task([*dict.fromkeys(kept)], (), freedom=Freedom.OPENS)]

    def _forward(self, schedule: Schedule, updates: Mapping[int, Value]) -> tuple[list[Task], list[Buffer]]:
        visible, whole = len(self.joint.forward.outputs), self.partition.forward
        self.forward, self.hidden = schedule, dict([*zip(whole.outputs, schedule.graph.outputs, strict=True)][visible:])
        given = [*whole.inputs, *(holder for holder in self.partition.saved.values() if holder not in self.hidden)]
        self.given = {value: self._buffer(value, 0) for value in dict.fromkeys(given)}
        self.now |= {value: (self.given[value], 0) for value in whole.inputs}
        tasks = self._tasks(schedule, updates, (), self.now)
        roots = dict.fromkeys(map(schedule.root, schedule.graph.outputs[:visible]))
        outputs = [self.now[root][0] for root in roots]
        self.owned.difference_update(outputs)
        read = {buffer for task in tasks for buffer in task.reads}
        made_by, saved = producers(schedule.graph.nodes), {*map(schedule.root, self.hidden.values())}
        first, last = list[Task](), list[Task]()
        for value, (buffer, _) in list(self.now.items()):
            if value in self.given and value not in self.joint.exposed:
                self.later[value] = self.given[value], 0
                continue
            if value in self.given or value in roots:
                if buffer not in read:
                    continue
                (first if value in self.given else last).append(stand_in := self._stand_in(value))
                (buffer,) = stand_in.writes
            node = made_by.get(value)
            is_hinted = node and (node.op == prims.CONSTANT or (node.origin.recompute and not node.ordered))
            buffer.may_be_saved = value in saved or value in self.given or bool(node and not is_hinted)
            buffer.recipe = functools.cache(functools.partial(self._recipe, value))
            self.later[value] = buffer, 0
        start = Task((), [*self.given.values()], freedom=Freedom.OPENS)
        return [start, *first, *tasks, *last, Task(outputs, (), freedom=Freedom.WALL)], [*outputs]

    def _stand_in(self, value: Value) -> Task:
        node = Node(prims.DUPLICATE, (value,), (Value(value.type),))
        self.now[node.output] = (buffer := self._buffer(node.output, evaluate(span_of(value)))), 0
        self.originals[buffer] = value
        self.owned.add(buffer)
        return Task([self.now[value][0]], [buffer], skips_unread=True, work=Work([node], self.forward, self.now))

    def of_backward(self, part: BackwardPart, arriving: Sequence[Buffer] = ()) -> tuple[list[Task], list[Buffer]]:
        """Its tasks, the last of which has the part's places as its work, and its outputs."""
        graph, places = part.schedule.graph, Places()
        for value in graph.inputs:
            if value in part.tangents:
                places[value] = self._buffer(value, 0 if value in part.links else evaluate(span_of(value))), 0
            elif (holder := self.partition.saved[value]) in self.hidden:
                root, offset = self.forward.views.get(self.hidden[holder], (self.hidden[holder], 0))
                places[value] = self.later[root][0], offset * value.type.dtype.itemsize
            else:
                places[value] = self.given[holder], 0
        private = [value for value in graph.inputs if self.partition.saved.get(value) in self.hidden]
        tasks = self._tasks(part.schedule, part.updates, private, places, part.uncounted)
        tangents, read = [places[v][0] for v in part.tangents], {b for task in tasks for b in task.reads}
        # Another variant of this backward may need a saved value that this one never reads.
        unread = dict.fromkeys(places[value][0] for value in graph.inputs if value not in part.tangents).keys() - read
        outputs = [places[part.schedule.root(value)][0] for value in graph.outputs]
        reads = dict.fromkeys([*tangents, *arriving, *outputs, *(b for b in self.values if b in unread)])
        end = Task([*reads], (), freedom=Freedom.WALL, work=Work((), part.schedule, places))
        return [Task((), tangents, freedom=Freedom.OPENS), *tasks, end], outputs

    def _buffer(self, value: Value, size: int) -> Buffer:
        self.values[buffer := Buffer(size)] = value
        return buffer

    def _tasks(
        self,
        schedule: Schedule,
        updates: Mapping[int, Value],
        private: Collection[Value],
        places: Places,
        uncounted: Collection[Value] = (),
    ) -> list[Task]:
        schedule = backends.finished(schedule, {}) if self.is_usual else schedule
        replacements = ((whole, backends.library_calls(whole)) for whole in schedule.calls)
        calls = [(call, whole, len(replacement)) for whole, replacement in replacements for call in replacement]
        lifetimes = Lifetimes(replace(schedule, calls=tuple(call for call, _, _ in calls)), updates)
        elsewhere, reused, tasks, first_writers = set(lifetimes.in_place), None, list[Task](), dict[Buffer, Task]()
        elsewhere.update(uncounted)
        if self.is_usual:
            pooled, pool_bytes, reused = backends.placement(lifetimes, private)
            self.arena_bytes = max(self.arena_bytes, pool_bytes)
            elsewhere.update(pooled)
        for call, whole, count in calls:
            reads, writes = touched(schedule, call)
            continued = [places[value][0] for value in writes if value in places]
            for value in writes:
                is_ours = value not in elsewhere and not (isinstance(call, Node) and call.op == prims.CONSTANT)
                places.setdefault(value, (self._buffer(value, evaluate(span_of(value)) * is_ours), 0))
                self.owned.update([places[value][0]] * is_ours)
            tasks.append(task := self._task([call], schedule, places, time_of(whole) / count, reads, writes, reused))
            for value in writes if places is self.now else ():
                self.writers[value].append((call, task.cost))
            if isinstance(call, Node) and may_keep_tensors(call):
                self.owned.difference_update(task.reads, task.writes)
            for buffer in task.writes:
                first_writers.setdefault(buffer, task)
            for buffer in continued:
                buffer.is_pieced = True
                for writer in (task, first_writers[buffer]):
                    writer.freedom = Freedom.FIXED if writer.freedom is Freedom.FREE else writer.freedom
            task.reads, task.writes = [*task.reads, *continued], [b for b in task.writes if b not in continued]
            task.overwrites = [pair for pair in task.overwrites if pair[0] in task.writes and pair[0].size]
            if (isinstance(call, Node) and call.op in prims.FENCES) or not lifetimes.in_place.keys().isdisjoint(writes):
                task.freedom = Freedom.WALL
            elif isinstance(call, Node) and call.ordered:
                task.freedom = Freedom.FIXED
        return tasks

    def _task(
        self,
        calls: Sequence[Call],
        schedule: Schedule,
        places: Places,
        cost: float,
        reads: Sequence[Value],
        writes: Sequence[Value],
        reused: Mapping[Value, Value] | None = None,
    ) -> Task:
        first, operands = calls[0], [places[value][0] for value in reads]
        pairs: Iterable[tuple[Value, Value]] = ()
        if reused is not None:
            pairs = [(value, reused[value]) for value in writes if value in reused]
        elif isinstance(first, Kernel) and len(calls) == 1:
            whole = [v for v in reads if operands.count(places[v][0]) == 1 and self._is_whole(v, places)]
            pairs = backend_of(first.nest.device).overwritable(first, whole)
        return Task(
            [*dict.fromkeys(operands)],
            [places[value][0] for value in writes],
            cost,
            max(scratch_of_call(call, self.threads) for call in calls),
            [(places[result][0], places[operand][0]) for result, operand in pairs],
            isinstance(first, Kernel) and not self.is_usual,
            work=Work(calls, schedule, places),
        )

    def _is_whole(self, value: Value, places: Places) -> bool:
        buffer, offset = places[value]
        return not offset and span_of(self.values[buffer]) == span_of(value) and buffer in self.owned

    def _recipe(self, value: Value) -> Task | None:
        """Of a kernel, only the part that leads from its other results, and from memory, to the value."""
        calls, cost = list[Call](), 0.0
        for call, call_cost in self.writers[value]:
            if isinstance(call, Kernel) and (part := kernel_for(value, call)):
                call, call_cost = part, time_of(part)
            elif not _may_repeat(call):
                return None
            calls.append(call)
            cost += call_cost
        both = [touched(self.forward, call) for call in calls]
        reads = [v for v in dict.fromkeys(v for reads, _ in both for v in reads) if v is not value]
        if not calls or not all(v in self.later and v not in self.joint.volatile for v in reads):
            return None
        others = [value for value in both[0][1] if value not in self.later or value in self.given]
        task = self._task(calls, self.forward, self.later, cost, reads, [v for v in both[0][1] if v not in others])
        task.scratch += sum(evaluate(span_of(value)) for value in others)
        return task


def _may_repeat(call: Call) -> bool:
    """As a whole. A loop may not: its price leaves out its body, so it would seem cheap."""
    is_native_loop = isinstance(call, LibraryCall) and call.parts
    return isinstance(call, Node) and not (call.body or is_native_loop or call.ordered or call.op in prims.FENCES)


def touched(schedule: Schedule, call: Call) -> tuple[list[Value], list[Value]]:
    """The buffers that a call reads and those that it writes, in an order that is the same in every process."""
    if isinstance(call, Node):
        return [*dict.fromkeys(map(schedule.root, call.inputs))], call.results
    reads, members = call.nest.reads, call.nest.members
    operands = dict.fromkeys(access.buffer for member in members for access in member.accesses)
    results = dict.fromkeys(member.node.output for member in members)
    return [v for v in operands if v and v in reads], [v for v in results if v in call.stored]
