"""Finds the inputs that a write to another input would change. This runs on every call of a function that writes."""

import bisect
import operator
import sys
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.overlap import may_overlap
from foregrad.errors import NotSetUp, Unsupported, at_line
from foregrad.ir.sizes import is_symbolic
from foregrad.ir.types import TensorType
from foregrad.tensor_types import type_of


class Overlap(NamedTuple):
    """Inputs that share memory, of which at least one is written."""

    members: tuple[int, ...]
    shifts: tuple[int, ...]  # of each from the first element of their base
    base: TensorType
    is_linked: bool  # they are views of one tensor for autograd too
    base_member: int | None  # the one that is itself the base
    requires_grad: bool

    def base_of(self, tensors: Sequence[Tensor]) -> Tensor:
        group = [tensors[position] for position in self.members]
        return _autograd_base(group[0]) if self.is_linked else _span(group)


class OverlapFinder:
    def __init__(self, types: Sequence[TensorType], written: Collection[int], trains: bool) -> None:
        """In training, even disjoint views of one base affect each other: they share its history and its version."""
        self.types, self.written, self.trains = types, written, trains
        self.extents = [type.extent * type.dtype.itemsize for type in types]
        self.varying = [position for position, type in enumerate(types) if is_symbolic(type)]
        self.others = [position for position in range(len(types)) if position not in written]
        self.take_written = (
            operator.itemgetter(*written) if len(written) > 1 else lambda all: [all[at] for at in written]
        )
        self.apart: tuple[list[int], list[int], list[int]] | None = None  # see `_are_still_apart`

    def _are_still_apart(self, tensors: Sequence[Tensor]) -> bool:
        """Written inputs, such as parameters, mostly stay where they were. Then only the others need looking up."""
        starts = [*map(Tensor.data_ptr, self.take_written(tensors))]
        if not (known := self.apart) or known[0] != starts:
            lows = sorted(starts)
            highs = sorted(map(operator.add, starts, map(self.extents.__getitem__, self.written)))
            if not all(map(operator.le, highs, lows[1:])):
                return False
            self.apart = known = starts, [*lows, sys.maxsize], highs
        _, lows, highs = known
        for position in self.others:
            start = tensors[position].data_ptr()
            if lows[bisect.bisect(highs, start)] < start + self.extents[position]:
                return False
        return True

    def __call__(self, tensors: Sequence[Tensor]) -> list[Overlap]:
        if not (self.trains or self.varying) and self._are_still_apart(tensors):
            return []
        overlaps = self._find(tensors, self.written if self.trains else ())
        if overlaps and not self.trains:
            # A base is written back whole, so it must take in the other inputs that lie in it.
            return self._find(
                tensors, [position for overlap in overlaps if overlap.is_linked for position in overlap.members]
            )
        return overlaps

    def _find(self, tensors: Sequence[Tensor], as_their_bases: Collection[int]) -> list[Overlap]:
        types, extents = list(self.types), list(self.extents)
        for position in self.varying:
            types[position] = type = type_of(tensors[position])
            extents[position] = type.extent * type.dtype.itemsize
        starts = [*map(Tensor.data_ptr, tensors)]
        lows, highs = starts.copy(), [*map(operator.add, starts, extents)]
        for position in as_their_bases:
            if (base := torch_compat.base_of(tensors[position])) is not None:
                lows[position] = base.data_ptr()
                highs[position] = base.data_ptr() + type_of(base).extent * base.itemsize
        if all(map(operator.le, sorted(highs), sorted(lows)[1:])):  # each span ends before the next one starts
            return []
        spans = [*zip(lows, highs, strict=True)]
        clusters: list[list[int]] = []
        reach = 0
        for position in sorted(range(len(spans)), key=spans.__getitem__):
            if extents[position]:
                if spans[position][0] >= reach:
                    clusters.append([])
                clusters[-1].append(position)
                reach = max(reach, spans[position][1])

        def clash(a: int, b: int) -> bool:
            is_linked = self.trains and _autograd_base(tensors[a]) is _autograd_base(tensors[b])
            return is_linked or may_overlap(types[a], starts[a], types[b], starts[b])

        return sorted(
            _overlap(tensors, sorted(cluster))
            for cluster in clusters
            if len(cluster) > 1 and any(clash(a, b) for a in cluster if a in self.written for b in cluster if a != b)
        )


def _overlap(tensors: Sequence[Tensor], members: list[int]) -> Overlap:
    group = [tensors[position] for position in members]
    if len({(torch_compat.storage_id(tensor), tensor.dtype) for tensor in group}) > 1:
        raise Unsupported("The function writes to an input that overlaps another of a different storage or dtype.")
    base = _autograd_base(group[0])
    is_linked = type_of(base).is_dense and all(_is_ordinary_view(tensor, base) for tensor in group)
    if not is_linked:
        if any(tensor.requires_grad for tensor in group):
            problem = "writes to an input that overlaps another, and autograd does not link them."
            raise NotSetUp(at_line(None, problem, "Clone the one that is meant as a copy."))
        base = _span(group)
    shifts = tuple(int(tensor.storage_offset() - base.storage_offset()) for tensor in group)
    base_member = next((position for position in members if tensors[position] is base), None)
    return Overlap(tuple(members), shifts, type_of(base), is_linked, base_member, base.requires_grad)


def _autograd_base(tensor: Tensor) -> Tensor:
    base = torch_compat.base_of(tensor)
    return tensor if base is None else base


def _is_ordinary_view(tensor: Tensor, base: Tensor) -> bool:
    if tensor is base:
        return True
    follows_base = (tensor.grad_fn is not None) == tensor.requires_grad == base.requires_grad
    is_custom = torch_compat.is_python_node(tensor.grad_fn)
    return torch_compat.base_of(tensor) is base and tensor.dtype == base.dtype and follows_base and not is_custom


def _span(group: Sequence[Tensor]) -> Tensor:
    start = min(int(tensor.storage_offset()) for tensor in group)
    end = max(int(tensor.storage_offset()) + type_of(tensor).extent for tensor in group)
    return torch_compat.reinterpret(group[0], (end - start,), (1,), start - group[0].storage_offset())
