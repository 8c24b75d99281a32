"""Checks, on each call, what a variant assumed about its tensors."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_private
from foregrad.capture.inputs import Input
from foregrad.errors import Unsupported
from foregrad.runtime.trees import Literal
from foregrad.runtime.wrappers import Overlap, find_overlaps, first_positions
from foregrad.tensor_types import type_of


def global_state() -> Hashable:
    """The modes that change what a function traces to."""
    autocast = torch_private.any_autocast() and [
        (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")
    ]
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        autocast and tuple(autocast),
        torch_private.function_mode_count() and torch.get_default_device(),
        torch_private.dispatch_mode_count(),
        torch_private.in_func_transform(),
    )


class Guard:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.types_match = torch_private.tensor_guard(tensors)
        self.first = first_positions(tensors)
        self.unique = sorted(set(self.first))
        self.types = [type_of(tensors[position]) for position in self.unique]
        self.extents = [type.extent * type.dtype.itemsize for type in self.types]
        self.written: set[int] = set()  # among the unique tensors
        self.overlaps: list[Overlap] = []
        self.facts: list[tuple[int, Any, Any]] = []  # a position, how to read something of it, and what that was

    def assume(self, position: int, tensor: Tensor, added: Input) -> None:
        readers = [_position] * added.reads_position + [_item] * (added.assumed_item is not None)
        self.facts += [(self.unique[position], read, read(tensor)) for read in readers]

    def find_overlaps(self, tensors: Sequence[Tensor]) -> list[Overlap]:
        return find_overlaps([tensors[position] for position in self.unique], self.types, self.extents, self.written)

    def __call__(self, tensors: Sequence[Tensor]) -> bool:
        if not self.types_match(*tensors):
            return False
        if len(self.unique) == len(tensors):
            if len(set(map(id, tensors))) != len(tensors):
                return False
        elif first_positions(tensors) != self.first:
            return False
        if self.facts and any(read(tensors[position]) != fact for position, read, fact in self.facts):
            return False
        try:
            return not self.written or self.find_overlaps(tensors) == self.overlaps
        except Unsupported:
            return False


def _position(tensor: Tensor) -> tuple[int, int]:
    return int(tensor.storage_offset()), tensor.untyped_storage().nbytes()


def _item(tensor: Tensor) -> Literal:
    return Literal(tensor.item())
