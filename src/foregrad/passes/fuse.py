"""Groups primitives into kernels, and orders the kernels among the operators that stay with ATen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Scalar, Value
from foregrad.ir.loop_nest import Access, Member, Nest, coalesce
from foregrad.ir.schedule import Call, Kernel, Schedule
from foregrad.ir.types import INT64, Shape, broadcast_shapes, broadcast_strides
from foregrad.passes.nest_patterns import Instance, Pattern
from foregrad.targets import has_kernels, is_on_one_device

MAX_SIBLINGS = 4  # earlier readers of a buffer that a new reader tries to join
MAX_REORDERED = (
    256  # groups that a merge may move. Otherwise each layer of a deep model would walk all the earlier ones
)


@dataclass(eq=False)
class _Group:
    rank: int  # in a topological order that is kept up to date
    node: Node | None = None
    nest: Instance | None = None
    before: set[_Group] = field(default_factory=set)
    after: set[_Group] = field(default_factory=set)
    merged_into: _Group | None = None

    def current(self) -> _Group:
        group = self
        while group.merged_into:
            group = group.merged_into
        return group


def fuse(graph: Graph) -> Schedule:
    """`graph` must be simplified."""
    fuser = _Fuser()
    for node in graph.nodes:
        fuser.add(node)
    return Schedule(graph, tuple(fuser.calls(graph.outputs)), fuser.views)


def unfused(graph: Graph) -> Schedule:
    """With every call left to ATen. `graph` must be simplified."""
    calls = tuple(node for node in graph.nodes if node.op not in (prims.VIEW, prims.BARRIER))
    return Schedule(graph, calls, {node.output: node.args for node in graph.nodes if node.op == prims.VIEW})


class _Fuser:
    def __init__(self) -> None:
        self.groups: list[_Group] = []
        self.views: dict[Value, tuple[Value, int]] = {}
        self.counters: set[Value] = set()
        self.fills: dict[Value, Scalar] = {}
        self.producer: dict[Value, _Group] = {}
        self.readers: defaultdict[Value, list[_Group]] = defaultdict(list)
        self.patterns: dict[Hashable, Pattern] = {}  # of single nodes
        self.last_ordered: list[_Group] = []
        self.fence = 0  # groups that rank below it are closed

    def root(self, value: Value) -> Value:
        return self.views[value][0] if value in self.views else value

    def add(self, node: Node) -> None:
        if node.op == prims.VIEW:
            self.views[node.output] = node.args
        elif node.op == prims.BARRIER:
            self.fence = len(self.groups)
        elif node.op == prims.ASSEMBLE:
            # Equal margins are one value. Reading it would join the padding of all layers into one early kernel.
            copies = [
                Node(prims.COPY, (self.fills.get(part, part),), node.outputs, node.origin) for part in node.args[0]
            ]
            pieces = [*map(self._add_nest, copies, (piece.type.shape for piece in node.args[0]), node.args[1])]
            self.producer[node.output] = self._new_group([piece.current() for piece in pieces])
        elif node.op == prims.SCATTER:
            x, index, addends, _ = node.args
            start = self._add_nest(Node(prims.COPY, (x,), node.outputs, node.origin), node.output.type.shape, 0)
            shape = broadcast_shapes([index.type.shape, addends.type.shape])
            added = self._add_nest(node, shape, 0, after=[self._new_group([start.current()])])
            self.producer[node.output] = self._new_group([added.current()])
        elif _has_kernel(node):
            shape = (node.args[0] if node.op in prims.REDUCTIONS else node.output).type.shape
            self.producer[node.output] = self._add_nest(node, shape, 0)
            if node.op == prims.IOTA:
                self.counters.add(node.output)
            elif node.op == prims.COPY and not node.inputs and node.args[0].dtype == node.output.type.dtype:
                self.fills[node.output] = node.args[0]
        else:
            before = self._producers([self.root(value) for value in node.inputs])
            group = self._new_group(before + self.last_ordered * node.ordered)
            group.node = node
            self.producer.update(dict.fromkeys(node.results, group))
            if node.ordered:
                self.last_ordered = [group]
            if node.op in prims.FENCES:
                self.fence = group.rank

    def _producers(self, buffers: list[Value]) -> list[_Group]:
        return [self.producer[buffer].current() for buffer in buffers if buffer in self.producer]

    def _new_group(self, before: list[_Group]) -> _Group:
        group = _Group(len(self.groups), before=set(before))
        for earlier in before:
            earlier.after.add(group)
        self.groups.append(group)
        return group

    def _add_nest(self, node: Node, shape: Shape, offset: int, after: Sequence[_Group] = ()) -> _Group:
        nest = self._instance(node, shape, offset)
        operands = [(nest.buffers[position], is_large) for position, is_large in nest.pattern.operands]
        group = self._new_group([*self._producers([buffer for buffer, _ in operands]), *after])
        group.nest = nest
        for buffer, _ in operands:
            for producer in self._producers([buffer]):
                self._try_merge(producer, group.current(), buffer)
        # Sharing a read saves memory traffic only if the buffer is as large as the loop.
        for buffer in (buffer for buffer, is_large in operands if is_large):
            for sibling in dict.fromkeys(reader.current() for reader in self.readers[buffer][-MAX_SIBLINGS:]):
                self._try_merge(sibling.current(), group.current(), buffer)
            self.readers[buffer].append(group)
        return group

    def _instance(self, node: Node, shape: Shape, offset: int) -> Instance:
        positions, facts = {node.output: 0}, list[Any]()
        for item in node.args:
            if type(item) is Value:
                root, start = self.views.get(item, (item, 0))
                is_read = not self._is_counter(item) and not (node.op == prims.SCATTER and not facts)
                item = item.type, root.type, start, positions.setdefault(root, len(positions)) if is_read else None
            facts.append(item)
        key, buffers = (node.op, node.output.type, shape, offset, *facts), (*positions,)
        if not (pattern := self.patterns.get(key)):
            pattern = self.patterns[key] = Pattern(coalesce(Nest(shape, (self.member(node, shape, offset),))), buffers)
        return Instance(pattern, buffers, (node,))

    def _is_counter(self, value: Value) -> bool:
        return (root := self.root(value)) in self.counters and root.type.dtype == value.type.dtype

    def member(self, node: Node, shape: Shape, offset: int) -> Member:
        def access(value: Value) -> Access:
            root, start = self.views.get(value, (value, 0))
            strides = broadcast_strides(value.type, shape)
            return Access(None if self._is_counter(value) else root, value.type.dtype, start, strides)

        type, reduced = node.output.type, 0
        operands = [access(item) if isinstance(item, Value) else item for item in node.args]
        if node.op == prims.IOTA:
            operands = [Access(None, type.dtype, 0, (1,))]
        elif node.op in prims.REDUCTIONS:
            reduced = sum(1 << dim for dim in node.args[1])
        result = Access(node.output, type.dtype, offset, broadcast_strides(type, shape))
        if node.op == prims.GATHER:
            operands[0], stride = _indexed(operands[0], node.args[0], node.args[-1])
            operands.append(stride)
        elif node.op == prims.SCATTER:
            result, stride = _indexed(result, node.output, node.args[-1])
            operands = [*operands[1:], stride]
        kept = tuple(operand for operand in operands if isinstance(operand, Access | Scalar))
        return Member(node, kept, result, (1 << len(shape)) - 1, reduced)

    def _try_merge(self, one: _Group, other: _Group, buffer: Value) -> None:
        first, second = (one, other) if one.rank < other.rank else (other, one)
        if first is second or first.rank < self.fence or not first.nest or not second.nest:
            return
        if not (nest := first.nest.merged_with(second.nest, buffer)) or not _make_adjacent(first, second):
            return
        first.merged_into, second.nest = second, nest
        for group in first.before:
            group.after.remove(first)
            group.after.add(second)
        for group in first.after:
            group.before.remove(first)
            group.before.add(second)
        second.before = (second.before | first.before) - {second}
        second.after = (second.after | first.after) - {second}

    def calls(self, outputs: tuple[Value, ...]) -> Iterator[Call]:
        groups = [group for group in self.groups if not group.merged_into]
        needed = set(map(self.root, outputs))
        for group in groups:
            if group.node:
                needed.update(map(self.root, group.node.inputs))
            elif group.nest:
                needed.update(group.nest.reads)
        # A kernel's turn is that of its last member, unless an earlier call needs it. To let that call wait instead
        # would run unrelated work ahead of its time, whose results take memory.
        due = {group: index for index, group in enumerate(groups)}
        for group in sorted(groups, key=lambda group: -group.rank):
            due[group] = min(due[other] for other in (group, *group.after))
        for group in sorted(groups, key=lambda group: (due[group], group.rank)):
            if group.node:
                yield group.node
            elif group.nest and (stored := needed.intersection(node.output for node in group.nest.nodes)):
                nest, loops = group.nest.pattern.finished
                yield Kernel(group.nest.named(nest), loops, frozenset(stored))


def member_of(node: Node, shape: Shape, views: dict[Value, tuple[Value, int]] | None = None) -> Member:
    fuser = _Fuser()
    fuser.views = views or {}
    return fuser.member(node, shape, 0)


def _has_kernel(node: Node) -> bool:
    is_known = node.op in prims.FUSABLE or node.op == prims.GATHER
    return is_known and all(has_kernels(value.type) for value in (*node.inputs, node.output)) and is_on_one_device(node)


def _indexed(access: Access, value: Value, dim: int) -> tuple[Access, Scalar]:
    """Where index 0 leads, and how far each further one moves."""
    strides = (*access.strides[:dim], 0, *access.strides[dim + 1 :])
    return access._replace(strides=strides), Scalar(value.type.strides[dim], INT64)


def _make_adjacent(first: _Group, second: _Group) -> bool:
    """Reorders so that all that follows `first` ranks after `second`. Fails if a path leads through a third group."""

    def reach(start: _Group, forward: bool) -> set[_Group]:
        found, stack = set[_Group](), [start]
        while stack and len(found) <= MAX_REORDERED:
            group = stack.pop()
            for neighbor in group.after if forward else group.before:
                if first.rank < neighbor.rank < second.rank and neighbor not in found:
                    found.add(neighbor)
                    stack.append(neighbor)
        return found

    followers = reach(first, forward=True)
    if not followers:
        return True
    if len(followers) > MAX_REORDERED or not followers.isdisjoint(second.before):
        return False
    if len(leaders := reach(second, forward=False)) > MAX_REORDERED:
        return False
    order = [*sorted(leaders, key=lambda group: group.rank), second, *sorted(followers, key=lambda group: group.rank)]
    for group, rank in zip(order, sorted(group.rank for group in order), strict=True):
        group.rank = rank
    return True
