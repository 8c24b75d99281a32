"""Plans a training step that keeps within a number of bytes. docs/memory.md says what counts.

The plan is made after fusion, from the very calls that will run, so each allocation is known. Calls of the forward are
repeated in the backward as they are.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Node, Value, producers
from foregrad.ir.schedule import Schedule
from foregrad.ir.sizes import Formula
from foregrad.partition.joint import Joint, Partition
from foregrad.partition.prices import span_of
from foregrad.partition.schedules import Schedules
from foregrad.partition.search import lower_peak
from foregrad.partition.tasks import BackwardPart, Tasks
from foregrad.partition.timeline import Buffer, Freedom, Task, Timeline


class FusedStep(NamedTuple):
    """A training step as it would be without a budget. Its backwards are in the order that they run."""

    joint: Joint
    partition: Partition
    forward: Schedule
    updates: Mapping[int, Value]
    backwards: Sequence[BackwardPart]


class PlannedBackward(NamedTuple):
    schedule: Schedule
    saved: Sequence[int]  # which of its region's saved tensors it takes, before the tangents
    private: Sequence[Value]  # the inputs that it may overwrite
    peak: int  # of the whole step, while it runs


class UsualMemory:
    """What the step takes if it runs as it is."""

    def __init__(self, step: FusedStep, threads: int, most_held: int) -> None:
        """A sequence of kernels may put off freeing `most_held` bytes."""
        self.tasks = Tasks(step.joint, step.partition, True, threads)
        self.timeline = Timeline(self.tasks.of_step(step.forward, step.updates, step.backwards))
        temporaries = [copy for copies in self.timeline.copies.values() for copy in copies if copy.last.task.work]
        self.peak = self.timeline.peak + self.tasks.arena_bytes
        self.peak += min(most_held, sum(copy.buffer.size for copy in temporaries))

    @property
    def varying_sizes(self) -> list[Formula]:
        return [*dict.fromkeys(span for span in map(span_of, self.tasks.values.values()) if isinstance(span, Formula))]


class MemoryPlan:
    def __init__(self, step: FusedStep, threads: int, target: int) -> None:
        """Its peak is above the target if no plan was found that reaches it."""
        self.step, self.tasks = step, Tasks(step.joint, step.partition, False, threads)
        self.timeline = Timeline(self.tasks.of_step(step.forward, step.updates, step.backwards))
        lower_peak(self.timeline, target)
        self.peak, self.schedules = self.timeline.peak, Schedules(self.timeline, self.tasks)
        self.saved = [[copy.buffer for copy in self.schedules.saved_for(1 + n)] for n in range(len(step.backwards))]
        given = set(self.tasks.given.values())
        self.extra = [*dict.fromkeys(buffer for saved in self.saved for buffer in saved if buffer not in given)]

    def forward(self) -> Schedule:
        visible = self.step.forward.graph.outputs[: len(self.step.joint.forward.outputs)]
        return self.schedules.forward([*visible, *(self.tasks.values[buffer] for buffer in self.extra)])

    def partition(self, number: int, usual: Partition) -> Partition:
        """What is saved for one backward, and how a graph that was made for the usual cut gets its values from that."""
        tasks, whole, fused = self.tasks, self.step.partition, self.step.forward
        saved = {
            tasks.originals.get(buffer, tasks.values[buffer]): tasks.values[buffer] for buffer in self.saved[number]
        }
        replayable = {**usual.replayable, **producers(node for node in fused.graph.nodes if not node.ordered)}
        known = {*fused.graph.inputs, *producers(fused.graph.nodes)}
        for value, holder in whole.saved.items():
            if (kept := tasks.hidden.get(holder, value)) is not value and (
                value not in known or fused.root(kept) in saved
            ):
                replayable[value] = Node(prims.VIEW, (kept, 0), (value,))
        for node in whole.forward.nodes:  # the fused graph reads an input where the usual replay reads its copy
            if node.op == prims.DUPLICATE and node.output in usual.saved and node.args[0] in self.step.joint.held:
                replayable.setdefault(node.args[0], Node(prims.VIEW, (node.output, 0), node.inputs))
        outputs = *self.step.joint.forward.outputs, *(tasks.values[buffer] for buffer in self.extra)
        return Partition(replace(whole.forward, outputs=outputs), saved, replayable, usual.shapes_only)

    def backward(self, number: int) -> PlannedBackward:
        return self._planned(self.schedules, 1 + number, number, self.step.backwards[number], self.peak)

    def other_backward(self, number: int, part: BackwardPart, target: int) -> PlannedBackward:
        """For other tangents or fewer gradients than were planned for. What is saved can no longer change."""
        runs = self.schedules.parts[1 + number]
        read = {copy for run in runs for copy in run.inputs.values() if not copy.birth.part}
        passing = [copy for copies in self.timeline.copies.values() for copy in copies if copy.key < runs[0].key]
        others = Buffer(sum(copy.buffer.size for copy in passing if copy not in read and copy.last.key > runs[0].key))
        tasks, _ = self.tasks.of_backward(part)
        start, end = Task((), [others, *self.saved[number]], freedom=Freedom.OPENS), Task([others], ())
        end.freedom = Freedom.OPENS
        lower_peak(timeline := Timeline([start, *tasks, end]), target)
        return self._planned(Schedules(timeline, self.tasks), 1, number, part, timeline.peak)

    def _planned(
        self, schedules: Schedules, part: int, number: int, backward: BackwardPart, peak: int
    ) -> PlannedBackward:
        schedule = schedules.backward(part, backward.tangents)
        taken = [copy.buffer for copy in schedules.saved_for(part)]
        positions = {buffer: position for position, buffer in enumerate(self.saved[number])}
        private = [
            value for value, buffer in zip(schedule.graph.inputs, taken, strict=False) if buffer in self.tasks.owned
        ]
        return PlannedBackward(schedule, [positions[buffer] for buffer in taken], private, peak)
