"""One CUDA graph of a program, with the memory that it reads and fills.

An input is either pinned, and then must be at the same address in each call, or copied into a buffer. An output is
either lent, as a new tensor on the graph's own memory, or cloned. The graph may run again only when all that it lent
has been let go.
"""

import functools
import operator
import sys
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from foregrad import torch_compat
from foregrad.backends.gpu.graph_capture import Recorder
from foregrad.backends.program import Executable
from foregrad.backends.source import SourceWriter
from foregrad.errors import Unsupported
from foregrad.tensor_types import allocate, reinterpret, type_of
from foregrad.torch_compat.streams import announce_record_stream, storage_handle, storage_use_count

LENT: set[int] = set()  # the address of each output that any recording lends
_ALIGNMENT = 16  # bytes. ATen's dropout draws another mask for memory that it cannot read in vectors


class Recording:
    def __init__(
        self,
        recorder: Recorder,
        program: Executable,
        inputs: Sequence[Tensor],
        copied: Collection[int],
        cloned: Collection[int],
        uses_rng: bool,
    ) -> None:
        """`copied` are positions among the inputs, and `cloned` among the outputs. Nothing runs yet."""
        self.context, addresses = recorder.context(), addresses_of(inputs)
        pinned = [position for position in range(len(inputs)) if position not in copied]
        self.copied, self.pick_pinned = copied, operator.itemgetter(*pinned) if pinned else lambda addresses: ()
        self.pinned = self.pick_pinned(addresses)
        self.shifts = [(position, addresses[position] % _ALIGNMENT) for position in copied if uses_rng]
        storages = {position: inputs[position].untyped_storage() for position in pinned if addresses[position]}
        self.sources = {position: (weakref.ref(storage), storage.data_ptr()) for position, storage in storages.items()}

        writer = _Writer(recorder.device)
        given = [writer.buffer(tensor, at) if at in copied else tensor for at, tensor in enumerate(inputs)]
        launch, outputs = recorder.capture(program, given)
        self.replay = writer.function(launch, given, outputs, cloned)

        self.positions = writer.lent  # of the outputs on each storage
        self.storages = [outputs[sharers[0]].untyped_storage() for sharers in self.positions]
        self.handles = [*map(storage_handle, self.storages)]
        self.at_rest = [[count] * len(self.storages) for count in _AT_REST], [*map(_address, self.storages)]
        lent = [outputs[position].data_ptr() for sharers in self.positions for position in sharers]
        LENT.update(lent)
        weakref.finalize(self, LENT.difference_update, lent)
        self.readers: set[torch.Stream] = set()  # other streams that may still be using what it lent
        _lenders().update(dict.fromkeys(self.handles, self))

    def fits(self, context: Any, addresses: list[int]) -> bool:
        if self.pick_pinned(addresses) != self.pinned or context != self.context:
            return False
        return not self.shifts or all(addresses[position] % _ALIGNMENT == shift for position, shift in self.shifts)

    def is_free(self) -> bool:
        """A resize moves a storage away from where the graph writes."""
        return (_holders(self.storages, self.handles), [*map(_address, self.storages)]) == self.at_rest

    def held(self) -> list[list[int]]:
        """For each storage that is still in use, the positions of its outputs."""
        now = zip(*_holders(self.storages, self.handles), map(_address, self.storages), strict=True)
        before = zip(*self.at_rest[0], self.at_rest[1], strict=True)
        return [sharers for sharers, a, b in zip(self.positions, now, before, strict=True) if a != b]

    def lost(self) -> set[int]:
        """The pinned inputs whose memory is gone."""
        return {
            position
            for position, (reference, address) in self.sources.items()
            if (storage := reference()) is None or storage.data_ptr() != address
        }


@functools.cache
def _lenders() -> weakref.WeakValueDictionary[int, Recording]:
    """By the handle of a storage. `record_stream` tells only the allocator, which does not get lent memory back."""
    lenders = weakref.WeakValueDictionary[int, Recording]()

    def note(tensor: Tensor, stream: torch.Stream) -> None:
        if tensor.layout == torch.strided and (lender := lenders.get(storage_handle(tensor.untyped_storage()))):
            lender.readers.add(stream)

    announce_record_stream(note)
    return lenders


def addresses_of(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _holders(storages: list[UntypedStorage], handles: list[int]) -> list[list[int]]:
    """Tensors hold a storage in C++. Its Python object is shared, and counts there only once."""
    return [[*map(storage_use_count, handles)], [*map(sys.getrefcount, storages)]]


def _holders_at_rest() -> list[int]:
    """What one tensor and one list come to."""
    tensor = torch_compat.empty_cpu((1,), (1,), torch.uint8)
    storages = [tensor.untyped_storage()]
    return [count for (count,) in _holders(storages, [*map(storage_handle, storages)])]


_address, _AT_REST = UntypedStorage.data_ptr, _holders_at_rest()


class _Writer(SourceWriter):
    """The function that stands in for the program. It keeps one tensor on each storage that it lends."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.lent = device, list[list[int]]()

    def buffer(self, tensor: Tensor, position: int) -> Tensor:
        type, source = type_of(tensor), f"inputs[{position}]"
        shift = tensor.data_ptr() % _ALIGNMENT // tensor.itemsize
        memory = torch.empty(shift + type.extent, dtype=tensor.dtype, device=self.device)
        target = buffer = torch_compat.reinterpret(memory, type.shape, type.strides, shift)
        if not type.is_dense:  # all that it spans is copied, as its elements may share memory
            target = memory[shift:]
            source = f"{self.bind(torch_compat.reinterpret)}({source}, ({type.extent},), (1,), 0)"
        self.lines.append(f"{self.bind(target)}.copy_({source})")
        return buffer

    def function(
        self, launch: Callable[[], None], given: Sequence[Tensor], outputs: Sequence[Tensor], cloned: Collection[int]
    ) -> Executable:
        self.lines.append(f"{self.bind(launch)}()")
        sharing_input, sharing_output = by_storage(given), by_storage(outputs)
        # One object stays one object: autograd takes over a gradient that nothing else refers to.
        names = {id(tensor): f"inputs[{at}]" for at, tensor in enumerate(given)} | {id(None): "None"}
        for storage, positions in sharing_output.items():
            tensors = [outputs[position] for position in positions if id(outputs[position]) not in names]
            if storage in sharing_input:
                for tensor in tensors:
                    before = [at for at in sharing_input[storage] if given[at].data_ptr() <= tensor.data_ptr()]
                    owner = max(before, key=lambda at: given[at].data_ptr())
                    names[id(tensor)] = self._view(tensor, given[owner], f"inputs[{owner}]")
                continue
            root, name = self._root(tensors, is_cloned=any(position in cloned for position in positions))
            names |= {id(tensor): self._view(tensor, root, name) for tensor in tensors}
            if name in self.constants:
                self.lent.append(positions)
        for tensor in outputs:
            if id(tensor) not in names:  # it has no elements
                names[id(tensor)] = self._assign(f"{self.bind(allocate)}({self.bind(type_of(tensor))})")
        results = ", ".join(names[id(tensor)] for tensor in outputs)
        self.lines += [f"results = [{results}]", "inputs.clear()", "return results"]
        return self.define("replay")

    def _root(self, tensors: Sequence[Tensor], is_cloned: bool) -> tuple[Tensor, str]:
        """A flat tensor of all their storage."""
        finest = min(tensors, key=Tensor.element_size)
        if finest.device != self.device:
            raise Unsupported(f"it makes a tensor on {finest.device}")
        size = finest.untyped_storage().nbytes() // finest.itemsize
        root = torch_compat.reinterpret(finest, (size,), (1,), -finest.storage_offset())
        return root, self._assign(f"{self.bind(root)}.clone()") if is_cloned else self.bind(root)

    def _view(self, tensor: Tensor, root: Tensor, name: str) -> str:
        type, offset = type_of(tensor), (tensor.data_ptr() - root.data_ptr()) // tensor.itemsize
        if tensor.dtype != root.dtype:
            return self._assign(f"{self.bind(reinterpret)}({name}, {self.bind(type)}, {offset})")
        return self._assign(f"{self.bind(torch_compat.reinterpret)}({name}, {type.shape}, {type.strides}, {offset})")

    def _assign(self, expression: str) -> str:
        self.lines.append(f"t{len(self.lines)} = {expression}")
        return f"t{len(self.lines) - 1}"


def by_storage(tensors: Sequence[Tensor | None]) -> dict[int, list[int]]:
    """The positions of those that have elements."""
    positions: dict[int, list[int]] = {}
    for position, tensor in enumerate(tensors):
        if tensor is not None and tensor.numel():
            positions.setdefault(torch_compat.storage_id(tensor), []).append(position)
    return positions
