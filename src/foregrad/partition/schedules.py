"""Turns the runs of a timeline back into schedules."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from foregrad.backends.registry import backend_of
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Scalar, Value
from foregrad.ir.loop_nest import Access, Nest
from foregrad.ir.schedule import Call, Kernel, Schedule, is_native
from foregrad.partition.tasks import Tasks, Work, touched
from foregrad.partition.timeline import Copy, Freedom, Run, Timeline

MIN_RECYCLED_BYTES = 1 << 16  # the C library has smaller blocks at hand
Moves = Mapping[Value, tuple[Value, int]]  # the buffer that now holds a value, and the offset in bytes


class Schedules:
    def __init__(self, timeline: Timeline, tasks: Tasks) -> None:
        self.timeline, self.tasks = timeline, tasks
        self.parts: defaultdict[int, list[Run]] = defaultdict(list)
        for run in timeline.runs:
            self.parts[run.part].append(run)
        self.reused = self._reused()

    def saved_for(self, part: int) -> list[Copy]:
        read = (copy for run in self.parts[part] for copy in run.inputs.values())
        return sorted(dict.fromkeys(copy for copy in read if not copy.birth.part), key=lambda copy: copy.key)

    def forward(self, outputs: Sequence[Value]) -> Schedule:
        schedule, values = self.tasks.forward, self.tasks.values
        calls = [call for run in self.parts[0] for call in _needed_calls(run)]
        stand_ins = [call for call in calls if isinstance(call, Node) and call.op == prims.DUPLICATE]
        graph = Graph(schedule.graph.inputs, (*schedule.graph.nodes, *stand_ins), tuple(outputs))
        return Schedule(graph, tuple(calls), schedule.views, self._reused_in(0, lambda copy: values[copy.buffer]))

    def backward(self, part: int, tangents: Sequence[Value], keeps_names: bool = False) -> Schedule:
        """It takes what is saved for it, and then the tangents. Each copy of a forward's buffer is a new value,
        unless it is saved and `keeps_names`."""
        runs, values, saved = self.parts[part], self.tasks.values, self.saved_for(part)
        made = [copy for run in runs if run.is_repeat for copy in run.outputs.values()]
        new = {copy: Value(values[copy.buffer].type) for copy in (*(() if keeps_names else saved), *made)}
        renamer = _Renamer()

        def name(copy: Copy) -> Value:
            return new.get(copy) or values[copy.buffer]

        def moves(run: Run, touched_values: Iterable[Value]) -> Moves:
            found, copies = dict[Value, tuple[Value, int]](), run.inputs | run.outputs
            for value in touched_values:
                buffer, offset = run.task.work.places.get(value, (None, 0))
                found[value] = (name(copies[buffer]) if buffer in copies else Value(value.type)), offset
            return found

        for run in runs:
            for call in _needed_calls(run):
                schedule = run.task.work.schedule
                renamer.add(call, schedule.views, moves(run, (v for side in touched(schedule, call) for v in side)))
        last: Work = runs[-1].task.work
        moved = moves(runs[-1], map(last.schedule.root, last.schedule.graph.outputs))
        outputs = {v: renamer.value(v, last.schedule.views, moved) for v in last.schedule.graph.outputs}
        inputs = *map(name, saved), *tangents
        graph = Graph(inputs, tuple(renamer.nodes), tuple(outputs[output] for output in last.schedule.graph.outputs))
        return Schedule(graph, tuple(renamer.calls), renamer.views, self._reused_in(part, name))

    def _reused_in(self, part: int, name: Callable[[Copy], Value]) -> dict[Value, Value]:
        return {name(new): name(old) for new, old in self.reused.items() if new.birth.part == part}

    def _reused(self) -> dict[Copy, Copy]:
        """Fresh pages are slow, so a dead buffer waits for the next one of its size wherever the peak leaves room."""
        levels, peak, reused = self.timeline.levels.copy(), self.timeline.peak, dict[Copy, Copy]()
        idle: defaultdict[Hashable, list[tuple[int, Copy]]] = defaultdict(list)
        for index, run in enumerate(self.timeline.runs):
            if run.task.freedom is Freedom.OPENS:
                idle.clear()
            reused |= (overwritten := run.overwritten())
            for copy in run.outputs.values():
                if copy.uses and copy not in overwritten and (waiting := idle.get(self._kind(copy))):
                    wait = levels[waiting[-1][0] + 1 : index]
                    if wait.max(initial=0) + copy.buffer.size <= peak:
                        wait += copy.buffer.size
                        reused[copy] = waiting.pop()[1]
            for copy in run.inputs.values():
                if copy.last is run and copy not in overwritten.values() and (kind := self._kind(copy)):
                    idle[kind].append((index, copy))
        return reused

    def _kind(self, copy: Copy) -> Hashable:
        """Only what our own kernels write has one."""
        work = copy.birth.task.work
        if copy.buffer.size < MIN_RECYCLED_BYTES or copy.buffer not in self.tasks.owned or not work:
            return None
        type, call = self.tasks.values[copy.buffer].type, work.calls[0]
        is_plain = is_native(call) and not getattr(call, "parts", ()) and type.is_dense
        return (type.dtype, type.numel) if is_plain and backend_of(type.device).recycles_buffers else None


def _needed_calls(run: Run) -> Sequence[Call]:
    """Without the results that were only there to be saved."""
    work: Work | None = run.task.work
    unread = {buffer for buffer, copy in run.outputs.items() if not copy.uses}
    if not work or (run.task.freedom is Freedom.FREE and len(unread) == len(run.outputs)):
        return ()
    if not unread or not isinstance(kernel := work.calls[0], Kernel):
        return work.calls
    return [replace(kernel, stored=frozenset(v for v in kernel.stored if work.places[v][0] not in unread))]


class _Renamer:
    def __init__(self) -> None:
        self.calls, self.nodes = list[Call](), list[Node]()
        self.views: dict[Value, tuple[Value, int]] = {}

    def add(self, call: Call, views: Mapping[Value, tuple[Value, int]], moves: Moves) -> None:
        def with_outputs(node: Node) -> Node:
            outputs = tuple(output and moves.get(output, (output,))[0] for output in node.outputs)
            return node if outputs == node.outputs else replace(node, outputs=outputs)

        def moved(access: Access) -> Access:
            if not access.buffer or access.buffer not in moves:
                return access
            buffer, offset = moves[access.buffer]
            return access._replace(buffer=buffer, offset=access.offset + offset // access.dtype.itemsize)

        if isinstance(call, Node):
            self.calls.append(node := with_outputs(call.with_inputs(lambda v: self.value(v, views, moves))))
            self.nodes.append(node)
            return
        members = [
            member._replace(
                node=with_outputs(member.node),
                operands=tuple(arg if isinstance(arg, Scalar) else moved(arg) for arg in member.operands),
                result=moved(member.result),
            )
            for member in call.nest.members
        ]
        stored = frozenset(moves[value][0] for value in call.stored)
        self.calls.append(Kernel(Nest(call.nest.sizes, tuple(members)), call.loops, stored))
        self.nodes += [member.node for member in members]

    def value(self, value: Value, views: Mapping[Value, tuple[Value, int]], moves: Moves) -> Value:
        root, start = views.get(value, (value, 0))
        buffer, offset = moves[root]
        start += offset // value.type.dtype.itemsize
        if (buffer.type, start) == (value.type, 0):
            return buffer
        self.nodes.append(node := Node(prims.VIEW, (buffer, start), (Value(value.type),)))
        self.views[node.output] = node.args
        return node.output
