"""When each buffer of a schedule is last used, so that it can be freed then, or overwritten in place."""

from collections import defaultdict

from foregrad.codegen.fuse import Kernel, Schedule
from foregrad.ir import prims
from foregrad.ir.graph import Node, Value


class Lifetimes:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, graph = schedule, schedule.graph
        self.last_use = {
            buffer: position for position, step in enumerate(schedule.steps) for buffer in self._buffers(step)
        }
        self.last_use |= dict.fromkeys(map(schedule.root, graph.outputs), len(schedule.steps))
        self.freed_after: defaultdict[int, list[Value]] = defaultdict(list)
        for buffer, position in self.last_use.items():
            self.freed_after[position].append(buffer)
        self.borrowed = {*graph.inputs, *(node.output for node in graph.nodes if node.op == prims.CONSTANT)}

    def _buffers(self, step: Kernel | Node) -> list[Value]:
        if isinstance(step, Kernel):
            return [*step.nest.reads, *step.stored]
        return [*map(self.schedule.root, step.inputs), *step.results]

    def may_overwrite(self, value: Value, node: Node, position: int) -> bool:
        """Whether nothing else would see the value change."""
        root = self.schedule.root(value)
        is_read_once = [*map(self.schedule.root, node.inputs)].count(root) == 1
        return is_read_once and self.last_use[root] == position and root not in self.borrowed
