"""Changes of calling convention between the user's function and the one that is traced.

`inputs` maps the outer function's tensors to the inner one's. `before` adapts the outer function for tracing, and
`after` adapts the compiled inner function back. A wrapper with nothing to do returns the function that it was given.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.backends import support
from foregrad.capture.trace import Trace
from foregrad.errors import Unsupported
from foregrad.runtime.aliasing import Overlap
from foregrad.tensor_types import type_of

Flat = Callable[[list[Tensor]], list[Tensor]]


def first_positions(tensors: Sequence[Tensor]) -> list[int]:
    """For each tensor, where that same object first stands."""
    first: dict[int, int] = {}
    return [first.setdefault(id(tensor), position) for position, tensor in enumerate(tensors)]


class Deduplicate:
    """The same tensor given twice is one input."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.first = first_positions(tensors)
        self.kept = sorted(set(self.first))
        self.is_needed = len(self.kept) < len(tensors)

    def inputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[position] for position in self.kept]

    def before(self, function: Flat) -> Flat:
        order = {position: index for index, position in enumerate(self.kept)}
        return (lambda inputs: function([inputs[order[first]] for first in self.first])) if self.is_needed else function

    def after(self, compiled: Flat) -> Flat:
        return (lambda tensors: compiled(self.inputs(tensors))) if self.is_needed else compiled


class SyntheticBases:
    """Overlapping inputs are replaced by one base, of which the traced function takes them as views."""

    def __init__(self, tensors: Sequence[Tensor], overlaps: Sequence[Overlap]) -> None:
        self.overlaps, self.types = overlaps, [*map(type_of, tensors)] if overlaps else []
        merged = {position for overlap in overlaps for position in overlap.members}
        self.alone = [position for position in range(len(tensors)) if position not in merged]
        self.unlinked = [position for overlap in overlaps if not overlap.is_linked for position in overlap.members]
        self.returned: dict[int, int] = {}  # results that are one of the overlapping inputs
        self.advanced: list[int] = []  # the unlinked ones whose versions the function advances

    def inputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [*(tensors[position] for position in self.alone), *(o.base_of(tensors) for o in self.overlaps)]

    def before(self, function: Flat) -> Flat:
        def with_views(inputs: list[Tensor]) -> list[Tensor]:
            views = self._views(inputs[len(self.alone) :])
            tensors = views | dict(zip(self.alone, inputs, strict=False))
            results = function([tensors[position] for position in range(len(tensors))])
            self.advanced = [position for position in self.unlinked if torch_compat.version_of(views[position])]
            for position, view in views.items():
                gained_history = view.requires_grad and position in self.unlinked
                if view.restrided or type_of(view) != self.types[position] or gained_history:
                    raise Unsupported("The function changes the strides or history of an input that overlaps another.")
                self.returned |= {index: position for index, result in enumerate(results) if result is view}
            return results

        return with_views if self.overlaps else function

    def _views(self, bases: Sequence[Tensor]) -> dict[int, Any]:
        views = {}
        with torch.enable_grad():
            for overlap, base in zip(self.overlaps, bases, strict=True):
                for position, shift in zip(overlap.members, overlap.shifts, strict=True):
                    type, is_base = self.types[position], position == overlap.base_member
                    views[position] = base if is_base else support.restride(base, type.shape, type.strides, shift)
        # Each of these may have a version counter to itself.
        return views | {position: views[position].data for position in self.unlinked}

    def check(self, traced: Trace) -> None:
        """Autograd could not notice a write to one of the unlinked inputs if it saved their common memory."""
        saved = {value for backward in traced.backwards.values() for value in backward.graph.inputs}
        for overlap, info in zip(self.overlaps, traced.metadata.inputs[len(self.alone) :], strict=False):
            if not overlap.is_linked and info.input.live in saved:
                raise Unsupported(
                    "The backward needs an input that overlaps a written one, and autograd does not link them."
                )

    def after(self, compiled: Flat) -> Flat:
        def with_bases(tensors: list[Tensor]) -> list[Tensor]:
            results = compiled(self.inputs(tensors))
            torch.autograd.graph.increment_version([tensors[position] for position in self.advanced])
            for index, position in self.returned.items():
                results[index] = tensors[position]
            return results

        return with_bases if self.overlaps else compiled
