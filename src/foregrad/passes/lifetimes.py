"""When each buffer of a schedule is last used, so that it can be freed then, or overwritten in place."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.loop_nest import Nest
from foregrad.ir.schedule import Kernel, Schedule, bytes_of, is_native
from foregrad.passes.failures import is_asynchronous, may_give_up


class Lifetimes:
    def __init__(self, schedule: Schedule, updates: Mapping[int, Value]) -> None:
        """`updates` gives the input that an output is the new contents of, by that output's position."""
        self.schedule, graph = schedule, schedule.graph
        self.last_use = {
            buffer: position for position, call in enumerate(schedule.calls) for buffer in schedule.buffers(call)
        }
        self.last_use |= dict.fromkeys(map(schedule.root, graph.outputs), len(schedule.calls))
        self.in_place = self._in_place(updates) if updates else {}
        self.last_use |= dict.fromkeys(self.in_place.values(), len(schedule.calls))
        for position, call in reversed([*enumerate(schedule.calls)]) if schedule.reused else ():
            results = call.stored if isinstance(call, Kernel) else call.results
            self.last_use |= {operand: position for operand in map((schedule.reused or {}).get, results) if operand}
        self.freed_after: defaultdict[int, list[Value]] = defaultdict(list)
        for buffer, position in self.last_use.items():
            self.freed_after[position].append(buffer)
        self.borrowed = {*graph.inputs, *(node.output for node in graph.nodes if node.op == prims.CONSTANT)}
        for node in graph.nodes:
            if may_keep_tensors(node):
                self.borrowed.update(map(schedule.root, node.inputs), node.results)

    def _in_place(self, updates: Mapping[int, Value]) -> dict[Value, Value]:
        """The input for each buffer that its kernel may store straight into that input."""
        schedule, found = self.schedule, {}
        roots = Counter(map(schedule.root, schedule.graph.outputs))
        makers, first = defaultdict(list), 0
        for position, call in enumerate(schedule.calls):
            if isinstance(call, Kernel):
                for buffer in call.stored:
                    makers[buffer].append((position, call.nest))
            if may_give_up(call):
                first = position + 1  # a call that fails or is given up must have written nothing
        for index, target in updates.items():
            output = schedule.graph.outputs[index]
            buffer, offset = schedule.views.get(output, (output, 0))
            is_alike = not offset and buffer.type.holds_alike(target.type)
            if is_alike and roots[buffer] == 1 and len(makers[buffer]) == 1:
                position, nest = makers[buffer][0]
                is_free = self.last_use.get(target, 0) <= position and not any(m.reduced for m in nest.members)
                if is_free and position >= first and reads_only_where_it_writes(nest, target, buffer):
                    found[buffer] = target
        return found

    def live_bytes(self, unallocated: Collection[Value] = (), unfreed: Collection[Value] = ()) -> list[int]:
        """During each call, beyond those at the start."""
        seen, levels, level = {*unallocated}, list[int](), 0
        for position, call in enumerate(self.schedule.calls):
            made = {*(call.stored if isinstance(call, Kernel) else call.results)} - seen
            levels.append(level := level + bytes_of(made))
            level -= bytes_of(buffer for buffer in self.freed_after[position] if buffer not in unfreed)
            seen |= made
        return levels

    def may_overwrite(self, value: Value, node: Node, position: int) -> bool:
        """Whether nothing else would see the value change."""
        root = self.schedule.root(value)
        is_read_once = [*map(self.schedule.root, node.inputs)].count(root) == 1
        return is_read_once and self.last_use[root] == position and root not in self.borrowed


def may_keep_tensors(node: Node) -> bool:
    if node.op == prims.CALL:
        return not is_asynchronous(node)
    return not (is_native(node) or node.op.startswith(("aten.", "prim.")))


def reads_only_where_it_writes(nest: Nest, source: Value, result: Value) -> bool:
    writer = next(member for member in nest.members if member.result.buffer is result)
    same_place = writer.result._replace(buffer=source)
    reads = (access for member in nest.members for access in member.accesses if access.buffer is source)
    is_whole = writer.span == nest.axes and nest.size(nest.axes) == result.type.numel
    return is_whole and all(access == same_place for access in reads)
