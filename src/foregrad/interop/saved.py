"""Relates the tensors that another partitioner saves to the values of the trace."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from foregrad import torch_compat
from foregrad.interop.joint import JointGraph
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value, free_values, producers
from foregrad.partition import Partition
from foregrad.partition.joint import path_to
from foregrad.passes.decompose import decompose
from foregrad.plans.joint import read_by_checkpoints


class SavedGraphTensors:
    """`values` are those of the forward graph, and then tensors of the caller's.

    Those are saved too since compiled code may return an alias with a version counter of its own, or because a second
    derivative or a write in the backward needs them.
    """

    def __init__(
        self, joint: JointGraph, fakes: Sequence[Tensor], shown: Mapping[Value, Tensor], saves_reads: bool
    ) -> None:
        """`shown` has the forward graph's inputs and results. With `saves_reads`, only views are recomputed."""
        self.joint, self.fakes, trace = joint, fakes, joint.trace
        self.nodes = trace.forward.nodes
        self.results = [Value(joint.fakes.type_of(fake)) for fake in fakes]
        infos, backwards = trace.metadata.inputs, trace.backwards.values()
        changed = {info.input.value for info in infos if info.changes_contents_or_layout}
        kept = dict.fromkeys(value for backward in backwards for value in backward.graph.inputs)
        written = dict.fromkeys(value for backward in backwards for value in backward.written)
        updated = {info.data: info.input.live for info in infos if info.input.live in written and info.data}
        callers = {torch_compat.storage_id(fake): (updated.get(value, value), fake) for value, fake in shown.items()}
        aliases = {at: callers.get(torch_compat.storage_id(fake)) for at, fake in enumerate(fakes)}
        # For each saved tensor that lies in the caller's memory, whose that is and where it lies.
        self.places = {
            at: (found[0], self._offset(fakes[at], found[1]))
            for at, found in aliases.items()
            if found and found[0] not in changed
        }
        loose = {value for backward in backwards for value in backward.unchecked} if saves_reads else set()
        eagers = {*kept, *read_by_checkpoints(joint.forward_nodes)}
        eagers.update([view for view, root in prims.view_roots([*self.nodes]).items() if root in eagers])
        visible = {
            *(info.input.value for info in infos),
            *(info.place[0] for info in trace.metadata.tensors if info.place),
        }
        self.copied = {at for at, (value, _) in self.places.items() if value in visible and value not in eagers}
        self.places = {at: place for at, place in self.places.items() if at not in self.copied}
        held = dict.fromkeys([*(value for value, _ in self.places.values()), *written])
        shapes_only = {value for backward in backwards for value in backward.shapes_only}
        reserve = [value for value in kept if value not in shapes_only]
        self.spare = self._sources(reserve, held, [info.input.live for info in infos if info.input.live not in changed])
        self.values = [*self.results, *held, *self.spare]
        self.live = {at: self.values.index(value) for at, (value, _) in self.places.items() if value in loose}
        self.unchecked = [*self.live, *(at for at, value in enumerate(self.values) if value in loose and value in held)]

    def _offset(self, fake: Tensor, base: Tensor) -> Any:
        return self.joint.fakes.meaning_of(
            fake.storage_offset() - base.storage_offset() * base.itemsize // fake.itemsize
        )

    def _in_saved_memory(self) -> dict[Value, tuple[int, Tensor]]:
        holders = {torch_compat.storage_id(fake): at for at, fake in enumerate(self.fakes)}
        tensors = self.joint.translator.tensors.items()
        dense = ((value, tensor) for value, tensor in tensors if tensor is not None and not value.type.sparse)
        found = ((value, holders.get(torch_compat.storage_id(tensor)), tensor) for value, tensor in dense)
        type_of = self.joint.fakes.type_of  # a decomposition may give a result another type
        return {
            value: (at, tensor)
            for value, at, tensor in found
            if at is not None and type_of(tensor).holds_alike(value.type)
        }

    def _sources(self, reserve: Sequence[Value], held: Collection[Value], inputs: Collection[Value]) -> list[Value]:
        """The other inputs from which a backward under `create_graph` can rebuild what eager would have saved."""
        known = {*self._in_saved_memory(), *held}
        recipes = producers(node for node in self.nodes if not node.ordered)
        stops, found = {*known, *inputs}, dict[Value, None]()
        for value in reserve:
            path = path_to([value], stops, recipes) or ()
            found |= dict.fromkeys(source for source in path if source in stops and source not in known)
            known.update(path)
            stops.update(path)
        return [*found]

    def partition(self) -> Partition:
        """Each value of the trace that lies in a saved tensor's memory is a view of that tensor."""
        nodes, trace = tuple(self.nodes), self.joint.trace
        whole = decompose(Graph(tuple(free_values(nodes)), nodes, tuple(producers(nodes))))
        replayable = producers(node for node in whole.nodes if not node.ordered)
        saved = [Value(value.type) for value in self.values]
        for value, (at, tensor) in self._in_saved_memory().items():
            replayable[value] = Node(prims.VIEW, (saved[at], self._offset(tensor, self.fakes[at])), (value,))
        for value, holder in [*zip(self.values, saved, strict=True)][len(self.results) :]:
            replayable[value] = Node(prims.VIEW, (holder, 0), (value,))
        shapes_only = [value for backward in trace.backwards.values() for value in backward.shapes_only]
        return Partition(trace.forward, dict(zip(saved, saved, strict=True)), replayable, shapes_only)
