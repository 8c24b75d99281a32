"""Matches real tensors with types whose sizes may be formulas."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from foregrad import torch_private
from foregrad.capture.inputs import Edge
from foregrad.ir.sizes import Values, is_symbolic
from foregrad.ir.types import TensorType, dense_strides
from foregrad.runtime.source import SourceWriter
from foregrad.symbolic import from_torch
from foregrad.tensor_types import type_of, without_broadcast


def layout_guard(tensors: Sequence[Tensor], types: Sequence[TensorType]) -> Callable[[Sequence[Tensor], Values], bool]:
    """A check that tensors are like these, with the strides that the types have for a call's sizes."""
    writer = SourceWriter()
    varying = [(position, type) for position, type in enumerate(types) if is_symbolic(type.strides)]
    tests = [f"inputs[{position}].stride() == {type.strides}" for position, type in varying]
    matches = writer.bind(torch_private.tensor_guard(tensors, types))
    writer.lines.append(f"return {' and '.join([f'{matches}(*inputs)', *tests])}")
    return writer.define("guard")


def packed(tangent: Tensor) -> Tensor:
    """With no gaps between its elements, so that its `pattern` and its shape tell its strides."""
    return tangent if tangent.is_contiguous() or type_of(without_broadcast(tangent)).is_dense else tangent.contiguous()


def pattern(tangent: Tensor) -> Hashable:
    return None if tangent.is_contiguous() else (*type_of(tangent).dim_order, *map(bool, tangent.stride()))


def tangent_type(edge: Edge, tangent: Tensor, is_static: bool) -> TensorType:
    type = type_of(tangent)
    if is_static:
        return type
    shape = from_torch(tuple(torch_private.gradient_shape(*edge)))
    if tangent.is_contiguous():
        return type._replace(shape=shape, strides=dense_strides(shape))
    pairs = list(zip(shape, type.strides, strict=True))
    strides = dense_strides([size if stride else 1 for size, stride in pairs], type.dim_order)
    return type._replace(
        shape=shape, strides=tuple(new if old else 0 for new, (_, old) in zip(strides, pairs, strict=True))
    )
