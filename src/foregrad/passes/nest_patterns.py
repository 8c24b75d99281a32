"""Loop nests up to the names of their buffers. Equal layers have equal ones, so each choice of fusion is made once."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.loop_nest import Access, Member, Nest, coalesce, merge
from foregrad.ir.row_loops import Loops
from foregrad.ir.sizes import evaluate
from foregrad.targets import target_of

MAX_MEMBERS = 160  # bounds the time that one kernel takes to build
MAX_BUFFERS = 48
# All that a kernel reads is alive at once, so a long chain of additions is cut unless its buffers are small.
MAX_LARGE_READS, FREE_READ_BYTES = 8, 1 << 22


class Pattern:
    """The first loop nest of its kind, with each of its buffers once."""

    def __init__(self, nest: Nest, buffers: tuple[Value, ...]) -> None:
        self.nest, self.buffers = nest, buffers
        self.merged: dict[Hashable, Pattern | None] = {}

    @functools.cached_property
    def operands(self) -> list[tuple[int, bool]]:
        """The first member's among the buffers, largest first, and whether each is about as large as the loop."""
        found = [access.buffer for access in self.nest.members[0].accesses if access.buffer]
        sizes, whole = {b: evaluate(b.type.numel) for b in found}, self.nest.likely_size(self.nest.axes)
        return [(self.buffers.index(b), 2 * sizes[b] > whole) for b in sorted(found, key=lambda b: -sizes[b])]

    @functools.cached_property
    def finished(self) -> tuple[Nest, Loops]:
        if loops := choose_loops(nest := coalesce(self.nest)):
            return nest, loops
        loops = choose_loops(self.nest)  # joining axes can change which one is vectorised
        assert loops
        return self.nest, loops


class Instance(NamedTuple):
    pattern: Pattern
    buffers: tuple[Value, ...]
    nodes: tuple[Node, ...]

    @property
    def reads(self) -> set[Value]:
        return {*self.buffers}.difference(node.output for node in self.nodes)

    def named(self, nest: Nest) -> Nest:
        """One of the pattern's, with these buffers and nodes."""
        if self.buffers is self.pattern.buffers:
            return nest
        names: Mapping[Value | None, Value] = dict(zip(self.pattern.buffers, self.buffers, strict=True))

        def renamed(access: Access) -> Access:
            return Access(names.get(access.buffer), access.dtype, access.offset, access.strides)

        members = (
            Member(node, tuple([renamed(x) if type(x) is Access else x for x in operands]), renamed(result), *axes)
            for node, (_, operands, result, *axes) in zip(self.nodes, nest.members, strict=True)
        )
        return Nest(nest.sizes, tuple(members))

    def merged_with(self, second: Instance, buffer: Value) -> Instance | None:
        """So that both walk that buffer alike. None if they cannot be one kernel."""
        positions = {value: position for position, value in enumerate(self.buffers)}
        key = second.pattern, positions[buffer], *map(positions.get, second.buffers)
        buffers = (*self.buffers, *[value for value in second.buffers if value not in positions])
        if key not in self.pattern.merged:
            nest = _merged(self.named(self.pattern.nest), second.named(second.pattern.nest), buffer)
            self.pattern.merged[key] = nest and Pattern(nest, buffers)
        pattern = self.pattern.merged[key]
        return Instance(pattern, buffers, self.nodes + second.nodes) if pattern else None


def _merged(first: Nest, second: Nest, buffer: Value) -> Nest | None:
    if first.device != second.device or len(first.members) + len(second.members) > MAX_MEMBERS:
        return None
    nest = merge(first, _access_to(first, buffer), second, _access_to(second, buffer))
    return nest if nest and _reads_are_bounded(nest) and choose_loops(nest) else None


def choose_loops(nest: Nest) -> Loops | None:
    # A gather reads memory. It lines up with what makes its source if that is expanded along the indexed axis.
    gathered = [member.accesses[0].buffer for member in nest.members if member.node.op == prims.GATHER]
    if gathered and any(member.result.buffer in gathered for member in nest.members):
        return None
    return target_of(nest.device).choose_loops(nest)


def _access_to(nest: Nest, buffer: Value) -> Access:
    accesses = (access for member in nest.members for access in (member.result, *member.accesses))
    return next(access for access in accesses if access.buffer is buffer)


def _reads_are_bounded(nest: Nest) -> bool:
    if len(nest.members) < MAX_LARGE_READS:
        return True
    sizes = [evaluate(buffer.type.nbytes) for buffer in nest.reads]
    return len(sizes) <= MAX_BUFFERS and sum(sizes) <= max(FREE_READ_BYTES, MAX_LARGE_READS * max(sizes, default=0))
