"""What a function did to its inputs, and how its outputs relate to them and to each other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor
from torch.autograd import forward_ad

from foregrad import torch_private
from foregrad.capture.inputs import Edge, Input, edge_of
from foregrad.capture.memory import Storage
from foregrad.capture.overlap import overlaps_itself
from foregrad.capture.placeholder import Placeholder, ViewCall
from foregrad.capture.regions import is_leaf
from foregrad.capture.tracer import Tracer
from foregrad.ir import prims
from foregrad.ir.graph import Value
from foregrad.ir.types import TensorType
from foregrad.tensor_types import type_of


class OutputKind(Enum):
    FRESH = auto()
    INPUT = auto()
    VIEW_OF_INPUT = auto()
    VIEW_OF_INTERMEDIATE = auto()


@dataclass(frozen=True, eq=False)
class OutputInfo:
    """A tensor that is handed to the caller, or that one is rebuilt from. Exactly one of the last three is set."""

    kind: OutputKind
    type: TensorType
    edge: Edge | None
    retains_grad: bool = False
    input: Input | None = None
    place: tuple[Value, int] | None = None  # a root and an offset; autograd does not know it for a view
    view: tuple[OutputInfo, ViewCall] | None = None  # taken again at run time, so that autograd knows


@dataclass(frozen=True)
class InputInfo:
    input: Input
    data: Value | None = None  # its new contents, in its original layout
    bumps_version: bool = False  # not so for a write through `.data`, or to batch norm's statistics
    restrides: tuple[ViewCall, ...] = ()
    rebound: OutputInfo | None = None  # the memory that `set_` or `.data =` pointed it at
    history: OutputInfo | None = None  # its new contents, if they were written under grad mode and need a gradient
    detached: bool = False
    requires_grad: bool | None = None  # if that changed
    edge: Edge | None = None  # afterwards

    @property
    def changes_contents_or_layout(self) -> bool:
        return bool(self.data or self.restrides or self.rebound or self.bumps_version)

    @property
    def is_mutated(self) -> bool:
        return self.changes_contents_or_layout or self.edge != self.input.edge


class Describer:
    """Must be used while the tracer records, since asking a view for its history can call operators."""

    def __init__(self, tracer: Tracer, inputs: Sequence[Input], results: Sequence[Tensor]) -> None:
        self.tracer, self.memory = tracer, tracer.memory
        self.standing_for = {id(added.tensor): added for added in inputs}
        self.owners = {added.storage: added for added in inputs}
        visible = {id(tensor): tensor for tensor in (*results, *(added.tensor for added in inputs))}
        self.sharing = Counter(map(self.memory.storage, visible.values()))
        self.known: dict[int, tuple[Tensor, OutputInfo]] = {}
        self.storages: set[Storage] = set()  # those that the caller will hold

    def output(self, tensor: Tensor) -> OutputInfo:
        if id(tensor) not in self.known:
            if torch_private.has_hooks(tensor):
                raise self.tracer.refuse("returns a tensor that it put a hook on.", "Register the hook outside.")
            if torch_private.in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None:
                raise self.tracer.refuse("returns a dual tensor.")
            self.known[id(tensor)] = tensor, self._describe(tensor)
        return self.known[id(tensor)][1]

    def _describe(self, tensor: Tensor) -> OutputInfo:
        type, edge, storage = type_of(tensor), edge_of(tensor), self.memory.storage(tensor)
        if id(tensor) in self.standing_for:
            return OutputInfo(OutputKind.INPUT, type, edge, tensor.retains_grad, input=self.standing_for[id(tensor)])
        is_shared = self.sharing[storage] > 1
        kind = OutputKind.VIEW_OF_INPUT if storage in self.owners else OutputKind.VIEW_OF_INTERMEDIATE
        is_lazy = tensor.is_conj() or tensor.is_neg()
        # Nobody can tell a dense view from a fresh tensor if nothing else shows its memory.
        if (is_shared or is_lazy or not type.is_dense) and (view := self._view(tensor, edge)):
            return OutputInfo(kind, type, edge, tensor.retains_grad, view=view)
        if is_lazy:
            raise self.tracer.refuse("returns a lazily conjugated or negated tensor.", "Call resolve_conj() on it.")
        is_view = storage in self.owners or (is_shared and torch_private.base_of(tensor) is not None)
        return OutputInfo(
            kind if is_view else OutputKind.FRESH, type, edge, tensor.retains_grad, place=self._place(tensor)
        )

    def _place(self, tensor: Tensor) -> tuple[Value, int]:
        storage = self.memory.storage(tensor)
        if storage.root.type.sparse and self.tracer.phase.value == "forward":
            raise self.tracer.refuse("returns a sparse tensor.")
        self.storages.add(storage)
        owner = self.owners.get(storage)
        if owner and self.memory.storage(owner.tensor) is not storage and storage.root is not owner.value:
            raise self.tracer.refuse("changes an input's memory and then points the input elsewhere.")
        return owner.value if owner else storage.root, self.memory.offset(tensor, storage)

    def _view(self, tensor: Tensor, edge: Edge | None) -> tuple[OutputInfo, ViewCall] | None:
        base = torch_private.base_of(tensor)
        if base is None or (edge and is_leaf(edge)):
            return None
        link, intact = tensor, True
        while link is not base and type(link) is Placeholder and link.viewed:
            if torch_private.is_python_node(link.grad_fn) or (link.grad_fn is None and edge_of(link)):
                return None if link is tensor else self._through(tensor)  # a custom derivative lies between
            intact &= not link.restrided
            link = link.viewed[0]
        if link is not base or self.memory.storage(base) is not self.memory.storage(tensor):
            raise self.tracer.refuse("returns a view of a tensor that was then pointed at other memory.")
        if intact and not base.restrided:  # type: ignore[attr-defined]
            return self._through(tensor)
        if tensor.dtype != base.dtype or tensor.is_conj() != base.is_conj() or overlaps_itself(type_of(base)):
            raise self.tracer.refuse("returns a view that cannot be rebuilt, since its base was restrided in place.")
        shift = tensor.storage_offset() - base.storage_offset()
        return self.output(base), ViewCall(None, (tuple(tensor.shape), tensor.stride(), shift), {}, edge is not None)

    def _through(self, view: Tensor) -> tuple[OutputInfo, ViewCall]:
        assert type(view) is Placeholder and view.viewed
        source, call = view.viewed
        if view.restrided or source.restrided:
            raise self.tracer.refuse("returns a restrided view of the result of a custom Function.")
        self.sharing[self.memory.storage(view)] += 1  # from here on, each link is a view to autograd too
        return self.output(source), call

    def input(self, added: Input) -> InputInfo:
        tensor, storage, type = added.tensor, added.storage, added.value.type
        if torch_private.has_hooks(tensor):
            raise self.tracer.refuse("puts a hook on one of its inputs.", "Register the hook outside.")
        edge, bumps_version = edge_of(tensor), torch_private.version_of(tensor) != added.version
        is_written = storage.root is not added.value
        if not (is_written or bumps_version or tensor.restrided or edge != added.edge or not self._in_place(added)):
            return InputInfo(added, edge=edge)
        data = rebound = history = None
        has_new_history = edge not in (None, added.edge) and edge and not is_leaf(edge)
        if self.memory.storage(tensor) is not storage or not (tensor.restrided or self._in_place(added)):
            if has_new_history or added.restrides:
                raise self.tracer.refuse("points an input at other memory, and changes its history or strides too.")
            rebound = OutputInfo(OutputKind.FRESH, type_of(tensor), None, place=self._place(tensor))
        elif tensor.restrided and not added.restrides:
            raise self.tracer.refuse("points an input at a view of itself.")
        if is_written:
            if overlaps_itself(type):
                raise self.tracer.refuse("writes to an input whose elements share memory.")
            grown = storage.root.type.extent > type.extent
            data = storage.root if grown else self.memory.emit(prims.VIEW, (storage.root, 0), type)
            if has_new_history and added.written_with_grad:
                history = OutputInfo(
                    OutputKind.FRESH, type_of(tensor), edge, place=(data, self.memory.offset(tensor, storage))
                )
        was_cut = added.edge is not None and not is_leaf(added.edge) and (edge is None or is_leaf(edge))
        requires_grad = (
            tensor.requires_grad if was_cut or (edge is None) != (added.edge is None) and not has_new_history else None
        )
        if has_new_history and not history and added.edge is None:
            raise self.tracer.refuse("makes an input require grad, and then restrides it.")
        return InputInfo(
            added, data, bumps_version, tuple(added.restrides), rebound, history, was_cut, requires_grad, edge
        )

    def _in_place(self, added: Input) -> bool:
        tensor = added.tensor
        same_start = tensor.storage_offset() * tensor.itemsize == added.storage.start
        return self.memory.storage(tensor) is added.storage and same_start and type_of(tensor) == added.value.type
