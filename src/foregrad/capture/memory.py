"""Functionalization by storage.

A placeholder is a storage, plus a shape, strides and an offset. A storage holds one graph value at a time, its root.
Reading a placeholder takes a view of the current root, and writing one replaces the root, so every alias sees the write
when it is next read, however the alias was made.
"""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.placeholder import ESCAPED, Placeholder, ViewCall, ViewKey, make_placeholder
from foregrad.errors import ForegradError
from foregrad.ir import prims
from foregrad.ir.graph import Node, Origin, Value
from foregrad.ir.sizes import Size, is_symbolic
from foregrad.ir.types import TensorType
from foregrad.tensor_types import offset_of, type_of


@dataclass(eq=False)
class Storage:
    root: Value
    start: int  # where the root's first element lies, in bytes
    recording: int  # the one that made it
    whole: Value | None = None  # a copy of all of an input's storage, once `as_strided` has left the input's elements


class Memory:
    def __init__(self, keeps_views: bool = False) -> None:
        # For a `prim.view` or a `prim.write`, the view operators that led from the root to the tensor.
        self.view_calls: dict[Value, list[ViewCall]] | None = {} if keeps_views else None
        self.views = weakref.WeakKeyDictionary[ViewKey, tuple[Placeholder, ViewCall]]()
        self.storages: dict[int, Storage] = {}
        self.handles: list[torch.UntypedStorage] = []  # held so that no identity is used twice
        self.nodes: list[Node] = []
        self.origin = Origin()
        self.recording = 0
        self.overwritten: dict[Storage, Value] = {}  # of earlier recordings, with the root that each had
        self.old_versions: list[tuple[Tensor, int]] = []

    @contextlib.contextmanager
    def undoing_writes(self) -> Iterator[None]:
        """For a backward, since each variant must start from memory as the forward left it."""
        try:
            yield
        finally:
            for storage, root in self.overwritten.items():
                storage.root = root
            while self.old_versions:
                torch_compat.set_version(*self.old_versions.pop())

    def emit(self, op: str, args: tuple[Any, ...], type: TensorType, **kwargs: Any) -> Value:
        self.nodes.append(Node(op, args, (Value(type),), self.origin, kwargs))
        return self.nodes[-1].output

    def fence(self, op: str, *args: Any) -> None:
        self.nodes.append(Node(op, args, (), self.origin, ordered=True))

    def new_tensor(self, root: Value, offset: int = 0, requires_grad: bool = False) -> Placeholder:
        tensor = make_placeholder(root.type, offset, requires_grad)
        self._register(tensor, Storage(root, offset * tensor.itemsize, self.recording))
        return tensor

    def resize(self, tensor: Tensor, type: TensorType) -> None:
        """A placeholder's storage cannot grow, so the tensor moves to another that stands for the same root."""
        storage, offset = self.storage(tensor), offset_of(tensor)
        if is_symbolic((type, storage.root.type, offset)):
            raise NotImplementedError("it resizes a tensor whose sizes vary")
        size = storage.start // tensor.itemsize + storage.root.type.extent
        larger = make_placeholder(type._replace(shape=(size,), strides=(1,)))
        self._register(larger, storage)
        with torch_compat.no_dispatch_modes():
            torch.ops.aten.set_.source_Storage_storage_offset(tensor, larger.untyped_storage(), offset, *type[:2])

    def _register(self, tensor: Tensor, storage: Storage) -> None:
        self.handles.append(tensor.untyped_storage())
        self.storages[torch_compat.storage_id(tensor)] = storage

    def storage(self, tensor: Tensor) -> Storage:
        try:
            return self.storages[torch_compat.storage_id(tensor)]
        except KeyError:
            raise ForegradError(ESCAPED) from None

    def viewed(self, tensor: Any) -> tuple[Placeholder, ViewCall] | None:
        """What the tensor was taken from, and how."""
        return self.views.get(tensor.view_key) if tensor.view_key else None

    def offset(self, tensor: Tensor, storage: Storage) -> Size:
        """From the root's first element, in the tensor's own elements."""
        start, misaligned = divmod(storage.start, tensor.itemsize)
        offset = offset_of(tensor) - start
        if misaligned or (offset < 0 and type_of(tensor).numel):
            raise NotImplementedError("it addresses memory outside the tensor that was passed in")
        return offset

    def read(self, tensor: Tensor) -> Value:
        storage, type = self.storage(tensor), type_of(tensor)
        value, offset = (
            (storage.whole, offset_of(tensor)) if storage.whole else (storage.root, self.offset(tensor, storage))
        )
        if offset or type[:-1] != value.type[:-1]:  # all but whether it is sparse
            if value.type.sparse:
                raise NotImplementedError("it takes a view of a sparse tensor")
            value = self._note_views(self.emit(prims.VIEW, (value, offset), type), tensor, storage)
        return self._apply_lazy_bits(tensor, value)

    def write(self, tensor: Tensor, value: Value) -> None:
        """Copies the value into the tensor, broadcasting and casting as `copy_` does."""
        storage, type = self.storage(tensor), type_of(tensor)
        root, offset = storage.root, self.offset(tensor, storage)
        if root.type.sparse:
            raise NotImplementedError("it writes to a sparse tensor")
        if type.numel == 0:
            return
        if storage.recording < self.recording:
            self.overwritten.setdefault(storage, root)
            self.old_versions.append((tensor, torch_compat.version_of(tensor)))
        if is_symbolic(value.type.shape + type.shape):  # sizes may be equal by assumption, and not in form
            pairs = zip(value.type.shape[::-1], type.shape[::-1], strict=False)
            shape = tuple(1 if old == 1 else size for old, size in pairs)[::-1]
            value = self.emit(prims.VIEW, (value, 0), value.type._replace(shape=shape))
        if tensor.is_conj() or tensor.is_neg():
            value = self._apply_lazy_bits(tensor, self.emit(prims.COPY, (value,), type.densified()))
        rearranged = type.is_dense and root.type.is_dense and type.numel == root.type.numel
        rearranged = rearranged and self.view_calls is None  # those start from the root as it was
        if offset == 0 and type.dtype == root.type.dtype and (rearranged or type.same_layout(root.type)):
            storage.root = self.emit(prims.COPY, (value,), type)
            return
        if (value.type.shape, value.type.dtype, value.type.device) != (type.shape, type.dtype, type.device):
            value = self.emit(prims.COPY, (value,), type.densified())
        storage.root = self._note_views(self.emit(prims.WRITE, (root, value, type, offset), root.type), tensor, storage)

    def _note_views(self, value: Value, tensor: Any, storage: Storage) -> Value:
        if self.view_calls is not None:
            calls: list[ViewCall] = []
            while (viewed := self.viewed(tensor)) and not tensor.restrided:
                tensor, call = viewed
                calls.insert(0, call)
            is_root = (
                self.storage(tensor) is storage and not storage.whole and type_of(tensor).same_layout(storage.root.type)
            )
            if is_root and not tensor.restrided and offset_of(tensor) * tensor.itemsize == storage.start:
                self.view_calls[value] = calls
        return value

    def _apply_lazy_bits(self, tensor: Tensor, value: Value) -> Value:
        """A conjugated or negated view holds other numbers than its memory does. Either change undoes itself."""
        if tensor.is_conj():
            value = self.emit("aten.conj_physical.default", (value,), value.type.densified())
        if tensor.is_neg():
            value = self.emit("aten.neg.default", (value,), value.type.densified())
        return value
