"""Changes of calling convention between the user's function and the one that is traced.

A wrapper is made from the caller's tensors. `inputs` are what the inner function takes instead. `before` adapts the
function for tracing, and `after` adapts the compiled result back. One with nothing to do returns what it was given.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foregrad import torch_private
from foregrad.capture.overlap import may_overlap
from foregrad.errors import Unsupported
from foregrad.ir.types import TensorType
from foregrad.runtime import support
from foregrad.runtime.program import Flat
from foregrad.tensor_types import type_of


def first_positions(tensors: Sequence[Tensor]) -> list[int]:
    """For each tensor, where that same object first stands."""
    first: dict[int, int] = {}
    return [first.setdefault(id(tensor), position) for position, tensor in enumerate(tensors)]


class Deduplicate:
    """The same tensor given twice is one input."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.first = first_positions(tensors)
        self.kept = sorted(set(self.first))
        self.inputs = [tensors[position] for position in self.kept]

    def before(self, function: Flat) -> Flat:
        order = {position: index for index, position in enumerate(self.kept)}
        return lambda inputs: function([inputs[order[position]] for position in self.first])

    def after(self, compiled: Flat) -> Flat:
        kept = self.kept
        if len(kept) == len(self.first):
            return compiled
        return lambda tensors: compiled([tensors[position] for position in kept])


class Overlap(NamedTuple):
    """Inputs that share memory, of which at least one is written."""

    members: tuple[int, ...]
    shifts: tuple[int, ...]  # of each from the first element of their base
    base: TensorType
    is_real_base: bool  # they are views of one tensor for autograd too
    requires_grad: bool


def find_overlaps(
    tensors: Sequence[Tensor], types: Sequence[TensorType], extents: Sequence[int], written: Collection[int]
) -> list[Overlap]:
    """Runs on every call of a function that writes to an input. `extents` are in bytes."""
    starts = [tensor.data_ptr() for tensor in tensors]
    clusters: list[list[int]] = []
    end = 0
    for position in sorted(range(len(starts)), key=starts.__getitem__):
        if extents[position]:
            if starts[position] >= end:
                clusters.append([])
            clusters[-1].append(position)
            end = max(end, starts[position] + extents[position])

    def clash(cluster: list[int]) -> bool:
        pairs = ((a, b) for a in cluster if a in written for b in cluster if a != b)
        return any(may_overlap(types[a], starts[a], types[b], starts[b]) for a, b in pairs)

    return sorted(_overlap(tensors, sorted(cluster)) for cluster in clusters if len(cluster) > 1 and clash(cluster))


def _overlap(tensors: Sequence[Tensor], members: list[int]) -> Overlap:
    group = [tensors[position] for position in members]
    if len({(torch_private.storage_id(tensor), tensor.dtype) for tensor in group}) > 1:
        raise Unsupported("The function writes to an input that overlaps another of a different storage or dtype.")
    base = _autograd_base(group[0])
    is_real_base = type_of(base).is_dense and all(_is_ordinary_view(tensor, base) for tensor in group)
    if not is_real_base:
        if any(tensor.requires_grad for tensor in group):
            raise Unsupported("The function writes to an input that overlaps another, and autograd does not link them.")
        base = _span(group)
    shifts = tuple(int(tensor.storage_offset() - base.storage_offset()) for tensor in group)
    return Overlap(tuple(members), shifts, type_of(base), is_real_base, base.requires_grad)


def _autograd_base(tensor: Tensor) -> Tensor:
    base = torch_private.base_of(tensor)
    return tensor if base is None else base


def _is_ordinary_view(tensor: Tensor, base: Tensor) -> bool:
    if tensor is base:
        return True
    follows_base = (tensor.grad_fn is not None) == tensor.requires_grad == base.requires_grad
    is_custom = torch_private.is_python_node(tensor.grad_fn)
    return torch_private.base_of(tensor) is base and tensor.dtype == base.dtype and follows_base and not is_custom


def _span(group: Sequence[Tensor]) -> Tensor:
    start = min(int(tensor.storage_offset()) for tensor in group)
    end = max(int(tensor.storage_offset()) + type_of(tensor).extent for tensor in group)
    return torch_private.reinterpret(group[0], (end - start,), (1,), start - group[0].storage_offset())


class SyntheticBases:
    """Overlapping inputs are replaced by one base, of which the traced function takes them as views."""

    def __init__(self, tensors: Sequence[Tensor], overlaps: Sequence[Overlap]) -> None:
        self.overlaps, self.types = overlaps, [*map(type_of, tensors)]
        merged = {position for overlap in overlaps for position in overlap.members}
        self.alone = [position for position in range(len(tensors)) if position not in merged]
        self.is_base = [_autograd_base(tensor) is tensor for tensor in tensors]
        self.returned: dict[int, int] = {}  # results that are one of the overlapping inputs
        self.inputs = self._inputs(tensors)

    def _inputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        groups = ((overlap, [tensors[position] for position in overlap.members]) for overlap in self.overlaps)
        bases = [_autograd_base(group[0]) if overlap.is_real_base else _span(group) for overlap, group in groups]
        return [*(tensors[position] for position in self.alone), *bases]

    def before(self, function: Flat) -> Flat:
        def with_views(inputs: list[Tensor]) -> list[Tensor]:
            views: dict[int, Any] = {}
            for overlap, base in zip(self.overlaps, inputs[len(self.alone) :], strict=True):
                for position, shift in zip(overlap.members, overlap.shifts, strict=True):
                    with torch.enable_grad():
                        is_base = overlap.is_real_base and self.is_base[position]
                        views[position] = base if is_base else support.restride(base, *self.types[position][:2], shift)
            tensors = views | dict(zip(self.alone, inputs, strict=False))
            results = function([tensors[position] for position in range(len(tensors))])
            for overlap in self.overlaps:
                for position in overlap.members:
                    view = views[position]
                    if (
                        view.restrided
                        or type_of(view) != self.types[position]
                        or view.requires_grad > overlap.is_real_base
                    ):
                        raise Unsupported(
                            "The function changes the strides or history of an input that overlaps another."
                        )
                    self.returned |= {index: position for index, result in enumerate(results) if result is view}
            return results

        return with_views if self.overlaps else function

    def after(self, compiled: Flat) -> Flat:
        unlinked = [position for overlap in self.overlaps if not overlap.is_real_base for position in overlap.members]

        def with_bases(tensors: list[Tensor]) -> list[Tensor]:
            results = compiled(self._inputs(tensors))
            torch.autograd.graph.increment_version([tensors[position] for position in unlinked])
            for index, position in self.returned.items():
                results[index] = tensors[position]
            return results

        return with_bases if self.overlaps else compiled
