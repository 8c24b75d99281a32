"""Lets a kernel compute a cheap value again, where that moves fewer bytes than storing it and reading it back.

Fusion puts each primitive in one kernel. So a cast that feeds both a statistic and the normalization after it would be
stored, at twice the size of what it was cast from.
"""

from collections import defaultdict
from dataclasses import replace

from foregrad.ir import prims
from foregrad.ir.graph import Value
from foregrad.ir.loop_nest import Member, Nest, coalesce, merge, remap
from foregrad.ir.schedule import Kernel, Schedule
from foregrad.ir.sizes import evaluate
from foregrad.ir.stages import cost_of
from foregrad.passes.nest_patterns import choose_loops

MAX_COST = 48  # of what is repeated, in the units of `cost_of`
MIN_BYTES = 1 << 16  # a smaller value stays in cache


def repeat_cheap_work(schedule: Schedule) -> Schedule:
    positions = [position for position, call in enumerate(schedule.calls) if isinstance(call, Kernel)]
    if not positions:
        return schedule
    repeater = _Repeater(schedule)
    for position in reversed(positions):
        repeater.relieve(position)
    repeated = (repeater.kernels.get(position, call) for position, call in enumerate(schedule.calls))
    return replace(schedule, calls=tuple(call for call in repeated if not isinstance(call, Kernel) or call.stored))


def _bytes(value: Value) -> int:
    return evaluate(value.type.nbytes)


class _Repeater:
    def __init__(self, schedule: Schedule) -> None:
        self.kernels = {position: call for position, call in enumerate(schedule.calls) if isinstance(call, Kernel)}
        self.order = {value: position for position, node in enumerate(schedule.graph.nodes) for value in node.results}
        calls = (call for call in schedule.calls if not isinstance(call, Kernel))
        read = (*schedule.graph.outputs, *(value for node in calls for value in node.inputs))
        self.pinned = set(map(schedule.root, read))
        self.pinned.update(node.output for node in schedule.graph.nodes if node.op in (prims.ASSEMBLE, prims.SCATTER))
        self.readers: defaultdict[Value, set[int]] = defaultdict(set)
        for position, kernel in self.kernels.items():
            for buffer in kernel.nest.reads:
                self.readers[buffer].add(position)

    def relieve(self, position: int) -> None:
        """Frees a kernel of the stores that its readers can do without."""
        kernel = self.kernels[position]
        stored = set(kernel.stored)
        for member in reversed(kernel.nest.members):
            value = member.node.output
            if value in stored and value not in self.pinned and _bytes(value) >= MIN_BYTES:
                self._try_without(member, kernel.nest, stored)
        if stored != kernel.stored:
            pruned = (
                kernel_of(Nest(kernel.nest.sizes, tuple(_cone(kernel.nest, stored, set()))), stored) if stored else None
            )
            self._install(position, pruned or replace(kernel, stored=frozenset(stored)))

    def _try_without(self, member: Member, nest: Nest, stored: set[Value]) -> None:
        value, readers = member.node.output, sorted(self.readers[member.node.output])
        computed = {member.node.output for member in nest.members}
        totals = {member.node.output for member in nest.members if member.node.op not in prims.POINTWISE}
        if value in totals:
            return

        def traffic(cone: list[Member]) -> int:
            return sum(
                _bytes(leaf) * (len({*readers} - self.readers[leaf]) + (leaf in computed and leaf not in stored))
                for leaf in Nest(nest.sizes, tuple(cone)).reads
            )

        whole = _cone(nest, {value}, (stored | totals) - {value})
        cone = min([whole, [member]] if sum(map(cost_of, whole)) <= MAX_COST else [[member]], key=traffic)
        if traffic(cone) > 0.9 * _bytes(value) * (1 + len(readers)):
            return
        changed = [self._with_cone(self.kernels[reader], nest, cone) for reader in readers]
        if all(changed):
            for reader, kernel in zip(readers, filter(None, changed), strict=True):
                self._install(reader, kernel)
            stored.remove(value)
            stored.update(leaf for leaf in Nest(nest.sizes, tuple(cone)).reads & computed if self.readers[leaf])

    def _with_cone(self, reader: Kernel, source: Nest, cone: list[Member]) -> Kernel | None:
        nest = reader.nest
        for member in reversed(cone):
            if (value := member.node.output) not in nest.reads:
                continue
            axes = [axis for axis in range(len(source.sizes)) if member.span >> axis & 1]
            alone = remap(
                Nest(source.sizes, (member,)), [source.sizes[axis] for axis in axes], [(axis, 1) for axis in axes]
            )
            read = next(access for member in nest.members for access in member.accesses if access.buffer is value)
            if not (merged := merge(alone, alone.members[0].result, nest, read)):
                return None
            nest = merged
        # What the reader computes already, it must have just where the new members read it.
        results = {member.result.buffer: member.result for member in nest.members}
        if any(results.get(access.buffer, access) != access for m in nest.members for access in m.accesses):
            return None
        members = sorted(nest.members, key=lambda member: self.order[member.node.output])
        return kernel_of(Nest(nest.sizes, tuple(members)), set(reader.stored))

    def _install(self, position: int, kernel: Kernel) -> None:
        for buffer in self.kernels[position].nest.reads:
            self.readers[buffer].discard(position)
        for buffer in kernel.nest.reads if kernel.stored else ():
            self.readers[buffer].add(position)
        self.kernels[position] = kernel


def kernel_for(value: Value, kernel: Kernel) -> Kernel | None:
    """One that stores only this value, and reads the kernel's other results from memory."""
    members = _cone(kernel.nest, {value}, set(kernel.stored - {value}))
    return kernel_of(Nest(kernel.nest.sizes, tuple(members)), {value})


def _cone(nest: Nest, wanted: set[Value], given: set[Value]) -> list[Member]:
    """The members that it takes to get from `given` and from memory to `wanted`."""
    needed, members = set[Value | None](wanted), []
    for member in reversed(nest.members):
        if member.node.output in needed and member.node.output not in given:
            members.append(member)
            needed.update(access.buffer for access in member.accesses)
    return members[::-1]


def kernel_of(nest: Nest, stored: set[Value]) -> Kernel | None:
    """Without the axes that no member has."""
    spans = [any(member.span >> axis & 1 for member in nest.members) for axis in range(len(nest.sizes))]
    nest = coalesce(Nest(tuple(size if has else 1 for size, has in zip(nest.sizes, spans, strict=True)), nest.members))
    return Kernel(nest, loops, frozenset(stored)) if (loops := choose_loops(nest)) else None
