"""Checks, on each call, what a variant assumed about its tensors."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_private
from foregrad.capture.trace import Trace
from foregrad.errors import Unsupported
from foregrad.runtime.aliasing import Overlap, OverlapFinder
from foregrad.runtime.trees import Literal
from foregrad.runtime.wrappers import Deduplicate, first_positions


def global_state() -> Hashable:
    """The modes that change what a function traces to."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch_private.any_autocast() and (_autocast("cpu"), _autocast("cuda")),
        torch_private.function_mode_count() and torch.get_default_device(),
        torch_private.dispatch_mode_count(),
        torch_private.in_func_transform(),
    )


def _autocast(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


class Guard:
    def __init__(self, tensors: Sequence[Tensor], trace: Trace | None = None) -> None:
        """The trace is one of these tensors, without duplicates, that took them all to be apart in memory."""
        self.types_match = torch_private.tensor_guard(tensors)
        self.leaves = [tensor.is_leaf for tensor in tensors]
        self.unique = Deduplicate(tensors)
        self.facts: list[tuple[int, Callable[[Tensor], Any], Any]] = []  # a position, what to read there, and that
        self.find_overlaps: OverlapFinder | None = None
        self.overlaps: list[Overlap] = []
        if trace is None:
            return
        inputs = trace.metadata.inputs
        for position, info in zip(self.unique.kept, inputs, strict=True):
            readers = [_position] * info.input.reads_position + [_item] * (info.input.assumed_item is not None)
            self.facts += [(position, read, read(tensors[position])) for read in readers]
        if written := {index for index, info in enumerate(inputs) if info.is_written}:
            self.find_overlaps = OverlapFinder([info.input.value.type for info in inputs], written, bool(trace.regions))
            self.overlaps = self.find_overlaps(self.unique.inputs(tensors))

    def __call__(self, tensors: Sequence[Tensor]) -> bool:
        if not self.types_match(*tensors) or [tensor.is_leaf for tensor in tensors] != self.leaves:
            return False
        if len(self.unique.kept) == len(tensors):
            if len(set(map(id, tensors))) != len(tensors):
                return False
        elif first_positions(tensors) != self.unique.first:
            return False
        if self.facts and any(read(tensors[position]) != fact for position, read, fact in self.facts):
            return False
        try:
            return not self.find_overlaps or self.find_overlaps(self.unique.inputs(tensors)) == self.overlaps
        except Unsupported:
            return False


def _position(tensor: Tensor) -> Any:
    return tensor.storage_offset(), tensor.untyped_storage().nbytes()


def _item(tensor: Tensor) -> Any:
    return Literal(tensor.item())
