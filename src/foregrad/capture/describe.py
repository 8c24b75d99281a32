"""Reads a trace's metadata off its placeholders, once the function has returned."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad

from foregrad import torch_compat
from foregrad.capture.inputs import Edge, Input, edge_of
from foregrad.capture.memory import Storage
from foregrad.capture.metadata import InputInfo, Metadata, OutputInfo, OutputKind
from foregrad.capture.overlap import overlaps_itself
from foregrad.capture.placeholder import Placeholder, ViewCall
from foregrad.capture.regions import is_leaf
from foregrad.capture.subclasses import is_wrapper, parts_of, shell_of
from foregrad.capture.tracer import Tracer
from foregrad.ir import prims
from foregrad.ir.graph import Phase, Value
from foregrad.symbolic import from_torch
from foregrad.tensor_types import offset_of, type_of
from foregrad.torch_compat import base_of


def describe(tracer: Tracer, inputs: Sequence[Input], results: Sequence[Tensor]) -> Metadata:
    """Call it while the tracer records, since asking a view for its history can call operators."""
    describer = _Describer(tracer, inputs, results)
    changes = tuple(map(describer.input, inputs))
    if any(added.storage.whole for added in inputs) and any(info.changes_contents_or_layout for info in changes):
        raise tracer.refuse("writes to an input, and uses as_strided to read between or around the elements of one.")
    outputs = tuple(map(describer.output, results))
    tensors = [info for _, info in describer.known.values()]
    tensors += describer.bare_parts
    tensors += [part for change in changes for part in (change.rebound, change.history) if part]
    placeholders = tuple(tensor for tensor, _ in describer.known.values())
    return Metadata(changes, outputs, tuple(tensors), frozenset(describer.storages), placeholders)


class _Describer:
    def __init__(self, tracer: Tracer, inputs: Sequence[Input], results: Sequence[Tensor]) -> None:
        self.refuse, self.memory, self.phase = tracer.refuse, tracer.memory, tracer.phase
        self.standing_for = {id(added.tensor): added for added in inputs}
        self.owners = {added.storage: added for added in inputs}
        visible = {
            id(part): part for tensor in (*results, *(added.tensor for added in inputs)) for part in parts_of(tensor)
        }
        counts = Counter(map(self.memory.storage, visible.values()))
        self.shared = {storage for storage, count in counts.items() if count > 1}
        tensors = {id(tensor): tensor for tensor in (*results, *(added.tensor for added in inputs))}.values()
        self.family_sizes = Counter(id(tensor if (base := base_of(tensor)) is None else base) for tensor in tensors)
        self.known: dict[int, tuple[Tensor, OutputInfo]] = {}
        self.storages: set[Storage] = set()
        self.bare_parts: list[OutputInfo] = []
        # An FX graph returns a lone view itself, and not the memory behind it.
        pairs = zip(results, tracer.results, strict=False) if tracer.phase == Phase.FORWARD else ()
        self.shown = {
            id(part): value for tensor, held in pairs for part, value in zip(parts_of(tensor), held, strict=True)
        }

    def output(self, tensor: Tensor) -> OutputInfo:
        if id(tensor) not in self.known:
            if torch_compat.has_hooks(tensor):
                raise self.refuse("returns a tensor that it put a hook on.", "Register the hook outside.")
            if torch_compat.in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None:
                raise self.refuse("returns a dual tensor.")
            self.known[id(tensor)] = tensor, self._output(tensor)
        return self.known[id(tensor)][1]

    def _output(self, tensor: Tensor) -> OutputInfo:
        info = OutputInfo(OutputKind.FRESH, type_of(parts_of(tensor)[0]), edge_of(tensor), tensor.retains_grad)
        if id(tensor) in self.standing_for:
            return replace(info, kind=OutputKind.INPUT, input=self.standing_for[id(tensor)])
        if view := self._subclass_view(tensor, info.edge):
            is_inputs = self.memory.storage(parts_of(tensor)[0]) in self.owners
            return replace(
                info, kind=OutputKind.VIEW_OF_INPUT if is_inputs else OutputKind.VIEW_OF_INTERMEDIATE, view=view
            )
        if shell := shell_of(tensor):
            return replace(info, wraps=(shell, tuple(map(self._part, parts_of(tensor)))))
        storage, is_lazy = self.memory.storage(tensor), tensor.is_conj() or tensor.is_neg()
        # The calls that led to a dense view need not be repeated if nothing else shows its memory.
        is_seen_as_view = storage in self.shared or is_lazy or not (info.type.is_dense or id(tensor) in self.shown)
        if storage in self.owners:
            info = replace(info, kind=OutputKind.VIEW_OF_INPUT)
        elif is_seen_as_view and base_of(tensor) is not None:
            info = replace(info, kind=OutputKind.VIEW_OF_INTERMEDIATE)
        if is_seen_as_view and (view := self._view(tensor, info.edge)):
            return replace(info, view=view)
        if is_lazy:
            raise self.refuse("returns a lazily conjugated or negated tensor.", "Call resolve_conj() on it.")
        is_lone_view = info.edge is not None and base_of(tensor) is not None and not _has_own_history(tensor)
        return replace(info, place=self._place(tensor), is_lone_view=is_lone_view and self.phase == Phase.FORWARD)

    def _subclass_view(self, tensor: Tensor, edge: Edge | None) -> tuple[OutputInfo, ViewCall] | None:
        """For a view that is a subclass, or is taken of one. Autograd has noted the calls that led to it."""
        base = base_of(tensor)
        if base is None or not (is_wrapper(tensor) or is_wrapper(base)) or self.phase != Phase.FORWARD:
            return None
        is_base_seen = self.family_sizes[id(base)] > 1
        if _has_own_history(tensor) or not (is_base_seen or (edge and not self.shown)):
            return None
        if (numbers := torch_compat.view_arguments(tensor)) is None:
            if is_base_seen:
                raise self.refuse("returns a view of a subclass that cannot be taken again.", "Return a clone of it.")
            return None
        replay = functools.partial(torch_compat.take_view_again, tensor)
        return self.output(base), ViewCall(replay, from_torch(numbers), {}, edge is not None or not base.requires_grad)

    def _part(self, part: Tensor) -> OutputInfo:
        """History belongs to the wrapper. A part that has none keeps its identity, which jagged offsets need."""
        if type(part) is not Placeholder:
            raise self.refuse(
                "returns a subclass that it built around a tensor from outside.", "Pass that as an argument."
            )
        if id(part) in self.standing_for or not part.requires_grad:
            return self.output(part)
        self.bare_parts.append(OutputInfo(OutputKind.FRESH, type_of(part), None, place=self._place(part)))
        return self.bare_parts[-1]

    def _place(self, tensor: Tensor) -> tuple[Value, Any]:
        storage = self.memory.storage(tensor)
        if storage.root.type.sparse and self.phase == Phase.FORWARD:
            raise self.refuse("returns a sparse tensor.")
        self.storages.add(storage)
        owner = self.owners.get(storage)
        if id(tensor) in self.shown and not (owner or storage in self.shared):
            return self.shown[id(tensor)], 0
        return owner.value if owner else storage.root, self.memory.offset(tensor, storage)

    def _view(self, tensor: Any, edge: Edge | None) -> tuple[OutputInfo, ViewCall] | None:
        """How to take the view again, or None if its history is not that of a view."""
        base: Any = base_of(tensor)
        if base is None or is_wrapper(base) or _has_own_history(tensor):
            return None
        chain, viewed = [tensor], self.memory.viewed
        while chain[-1] is not base and (link := viewed(chain[-1])) and not _has_own_history(chain[-1]):
            chain.append(link[0])
        start = chain[-1]
        if self.memory.storage(start) is not self.memory.storage(tensor) or not (start is base or viewed(start)):
            raise self.refuse("returns a view of a tensor that was then pointed at other memory.")
        self.shared.add(self.memory.storage(tensor))  # so that each link is rebuilt as a view too
        if (link := viewed(tensor)) and not any(view.restrided for view in chain):
            return self.output(link[0]), link[1]
        # The recorded calls no longer apply, so the view is taken in one step.
        if start is not base or tensor.dtype != base.dtype or tensor.is_conj() or overlaps_itself(type_of(base)):
            raise self.refuse("returns a view that cannot be rebuilt, since strides were changed in place.")
        geometry = *type_of(tensor)[:2], offset_of(tensor) - offset_of(base)
        return self.output(base), ViewCall(None, geometry, {}, edge is not None or not base.requires_grad)

    def input(self, added: Input) -> InputInfo:
        tensor = added.tensor
        if torch_compat.has_hooks(tensor) or tensor.retains_grad:
            raise self.refuse("puts a hook on one of its inputs, or retains its gradient.", "Do that outside.")
        bumps_version = torch_compat.version_of(tensor) != added.version
        info = InputInfo(added, None, bumps_version, tuple(added.restrides), edge=edge_of(tensor))
        if added.parts:
            if info.edge != added.edge or not {id(part.tensor) for part in added.parts} <= {*map(id, parts_of(tensor))}:
                raise self.refuse("changes the history of an input that is a subclass, or replaces what it holds.")
            return info
        if added.storage.root is not added.value:
            info = replace(info, data=self._contents(added))
        if self._is_rebound(added):
            stays_leaf = all(edge and is_leaf(edge) for edge in (info.edge, added.edge))  # set_ renews its accumulator
            if added.restrides or not (info.edge == added.edge or stays_leaf):
                raise self.refuse("points an input at other memory, and changes it in another way too.")
            return replace(info, rebound=OutputInfo(OutputKind.FRESH, type_of(tensor), None, place=self._place(tensor)))
        return info if info.edge == added.edge else self._with_new_edge(info)

    def _contents(self, added: Input) -> Value:
        root, type = added.storage.root, added.value.type
        if overlaps_itself(type):
            raise self.refuse("writes to an input whose elements share memory.")
        has_grown = root.type.extent > type.extent
        return root if has_grown or root.type == type else self.memory.emit(prims.VIEW, (root, 0), type)

    def _is_rebound(self, added: Input) -> bool:
        """By `set_` or by assigning to `.data`."""
        tensor = added.tensor
        if self.memory.storage(tensor) is not added.storage:
            return True
        has_moved = type_of(tensor) != added.value.type or self.memory.offset(tensor, added.storage) != 0
        return has_moved and not added.restrides

    def _with_new_edge(self, info: InputInfo) -> InputInfo:
        added, edge = info.input, info.edge
        if edge is None or is_leaf(edge):
            return replace(info, detached=bool(added.edge and not is_leaf(added.edge)), requires_grad=edge is not None)
        if added.edge and added.restrides and not added.written_with_grad:
            return info  # repeating those gives it the same history
        # An empty tensor, or one that is copied onto itself, gets a new history and no new contents.
        data = info.data or self.memory.emit(prims.DUPLICATE, (self._contents(added),), added.value.type)
        place = data, self.memory.offset(added.tensor, added.storage)
        return replace(info, data=data, history=OutputInfo(OutputKind.FRESH, type_of(added.tensor), edge, place=place))


def _has_own_history(view: Tensor) -> bool:
    """It came out of a custom Function, or was made a leaf."""
    return torch_compat.is_python_node(view.grad_fn) or (view.grad_fn is None and edge_of(view) is not None)
