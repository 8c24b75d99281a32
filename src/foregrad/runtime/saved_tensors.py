"""The tensors that a region's autograd node has saved.

Autograd checks and frees them all at once, and eager does so node by node. That shows only in a backward that runs part
of the region, and for tensors that eager holds outside autograd. And where eager saves a view of an input, it keeps the
memory that the input had, whatever is then assigned to its `.data`. All three are put right here.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.backends.source import SourceWriter
from foregrad.backends.support import KeepHistory
from foregrad.capture.regions import Region
from foregrad.capture.trace import Trace
from foregrad.errors import ForegradError, at_line
from foregrad.ir.graph import Value
from foregrad.ir.sizes import Values, evaluate
from foregrad.runtime.layouts import layout_guard
from foregrad.tensor_types import allocate, to_torch_dtype, type_of
from foregrad.torch_compat import version_now

SPARED = "spared"  # its key in the node's side channel
_RECOMPUTED = (
    "begins a function whose backward computes a value again from a tensor of shape {}, which has been overwritten.",
    "Write to that tensor after the backward, or give the function a clone of it.",
)


class Use(NamedTuple):
    """What one variant of the backward does with the saved tensors, by their positions."""

    takes: Collection[int]
    reads: Collection[int]  # for the gradients that are wanted
    checks: Collection[int]  # overwriting these is an error in eager
    frees: frozenset[Any]  # the traced nodes that could not run again in eager
    spares: Collection[int]  # for the nodes that could


class _Spared(NamedTuple):
    tensors: dict[int, Tensor]
    versions: dict[int, int]
    freed: frozenset[Any]


def _check_unchanged(tensor: Tensor, memory: Tensor) -> None:
    """Our backward reads one tensor, where eager's reads both the new contents and the old."""
    if not (tensor.is_set_to(memory) or torch.equal(tensor, memory)):
        raise ForegradError(
            "A tensor's `.data` was replaced between a compiled forward and its backward, which uses both that tensor "
            "and a view of it. Replace it after the backward."
        )


def _place_reader(positions: Sequence[int]) -> Callable[[Sequence[Tensor]], tuple[Any, ...]]:
    """A function that gives the storage and the offset of each. That takes a fraction of the time of an alias."""
    writer = SourceWriter()
    reads = (f"inputs[{at}].untyped_storage(), inputs[{at}].storage_offset(), " for at in positions)
    writer.lines.append(f"return ({''.join(reads)})")
    return writer.define("places")


class SavedTensors:
    def __init__(
        self,
        trace: Trace,
        region: Region,
        values: Sequence[Value],
        visible: Sequence[int],
        unchecked: Sequence[int],
        has_spare_inputs: bool,
    ) -> None:
        """The last four are as the plan gives them. The node saves `values`, then some outputs, then its token."""
        self.trace, self.values, self.unchecked, self.has_spare_inputs = trace, values, unchecked, has_spare_inputs
        owned = [(info, info.edge) for info in trace.metadata.tensors if info.owns_history and info.edge]
        self.outputs = [info for info, edge in owned if edge.node in region.nodes]
        self.edges = [edge for _, edge in owned if edge.node in region.nodes]
        # An output that eager saves is saved with its history, so that a second derivative passes through it.
        self.of_outputs = [at for at, info in enumerate(self.outputs) if info.place and info.place[0] in values]
        self.count = len(values) + len(self.of_outputs) + 1
        self.visible = [position for position in visible if position not in unchecked]
        inputs = {value for info in trace.metadata.inputs for value in (info.input.value, info.input.live)}
        backward = trace.backwards.get(region)
        self.as_objects, both = ({*backward.as_objects}, {*backward.as_both}) if backward else (set(), set())
        viewed = (inputs - self.as_objects) | both
        self.both = {position for position in self.visible if values[position] in both}
        self.viewed = [position for position in self.visible if values[position] in viewed]
        self.places_of = _place_reader(self.viewed)
        self.layouts_match = layout_guard({position: values[position].type for position in self.viewed})

    def set_aside(self, ctx: Any, saved: list[Tensor], blank: Tensor) -> None:
        ctx.unchecked = [saved[position] for position in self.unchecked]
        for position in self.unchecked:
            saved[position] = blank

    def with_memories(self, saved: list[Tensor], places: Sequence[Any], sizes: Values) -> list[Tensor]:
        """`places` are those of the `viewed` inputs as the forward saw them."""
        keeps_history = torch.is_grad_enabled()  # then a later backward must find the same memory too
        if not places or (not keeps_history and places == self.places_of(saved) and self.layouts_match(saved, sizes)):
            return saved
        for position, storage, offset in zip(self.viewed, places[::2], places[1::2], strict=True):
            tensor, type = saved[position], evaluate(self.values[position].type, sizes)
            memory = tensor.detach()
            if memory.untyped_storage() is not storage or (memory.storage_offset(), type_of(memory)) != (offset, type):
                memory = torch.empty(0, dtype=to_torch_dtype(type.dtype), device=type.device)
                memory.set_(storage, offset, type.shape, type.strides)
            if position in self.both:
                _check_unchanged(tensor, memory)
            elif keeps_history and tensor.requires_grad:
                saved[position] = KeepHistory.apply(tensor)
                saved[position].data = memory
            else:
                saved[position] = memory
        return saved

    def unpack(self, ctx: Any, use: Use | None) -> list[Tensor]:
        """Without a `use`, all of them must be there and unchanged."""
        spared = ctx.side_channel.get(SPARED)
        if spared and use and spared.freed.isdisjoint(use.frees) and spared.tensors.keys() >= {*use.reads}:
            saved = self._from_spared(spared, use, ctx.sizes)
        else:
            try:
                saved = list(ctx.saved_tensors[: self.count])
            except RuntimeError:
                if spared or not (use and (saved := self._despite_writes(ctx, use))):
                    raise
            saved = self.with_memories(saved, ctx.places, ctx.sizes)
        for position, tensor in zip(self.unchecked, ctx.unchecked if self.unchecked else (), strict=True):
            saved[position] = tensor
        if use and (spared or use.spares) and not torch_compat.backward_keeps_graph():
            self._spare(ctx, saved, use, spared)
        return saved

    def _despite_writes(self, ctx: Any, use: Use) -> list[Tensor]:
        """Empty if the error stands."""
        if not (saved := torch_compat.unchecked_saved_tensors(ctx)):
            return []
        positions = [*self.visible, *range(self.count, len(saved))]
        stale = {at for at, version in zip(positions, ctx.versions, strict=True) if version_now(saved[at]) != version}
        if not stale or max(stale) >= self.count or not stale.isdisjoint(use.checks):
            return []
        self._refuse_stale(saved, stale.intersection(use.reads))
        return saved[: self.count]

    def _from_spared(self, spared: _Spared, use: Use, sizes: Any) -> list[Any]:
        stale = {at for at, version in spared.versions.items() if version_now(spared.tensors[at]) != version}
        if not stale.isdisjoint(use.checks):
            raise RuntimeError("A tensor that the backward needs has been modified by an inplace operation.")
        self._refuse_stale(spared.tensors, stale.intersection(use.reads))
        saved = [*map(spared.tensors.get, range(self.count))]
        blanks = {at: allocate(evaluate(self.values[at].type, sizes)).zero_() for at in use.takes if saved[at] is None}
        return [blanks.get(at, tensor) for at, tensor in enumerate(saved)]

    def _refuse_stale(self, saved: Any, positions: Collection[int]) -> None:
        if positions:
            problem, remedy = _RECOMPUTED
            shape = list(saved[min(positions)].shape)
            raise ForegradError(at_line(self.trace.first_line, problem.format(shape), remedy)) from None

    def _spare(self, ctx: Any, saved: list[Tensor], use: Use, before: _Spared | None) -> None:
        kept = [at for at in use.spares if saved[at] is not None and (not before or at in before.tensors)]
        versions = before.versions if before else self._versions_when_saved(ctx)
        ctx.side_channel[SPARED] = _Spared(
            {at: saved[at].detach() for at in kept},
            {at: versions[at] for at in kept if at in versions},
            use.frees | before.freed if before else use.frees,
        )

    def _versions_when_saved(self, ctx: Any) -> dict[int, int]:
        """What went through saved-tensor hooks is not checked, as in eager."""
        is_checked = torch_compat.unchecked_saved_tensors(ctx)
        return dict(zip(self.visible, ctx.versions, strict=False)) if is_checked else {}
