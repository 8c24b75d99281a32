"""Between torch's tensors and the IR's types."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.ir.types import DType, TensorType, dense_strides
from foregrad.symbolic import from_torch


@functools.cache
def from_torch_dtype(dtype: torch.dtype) -> DType:
    return DType(str(dtype).removeprefix("torch."), dtype.itemsize)


def to_torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def type_of(tensor: Tensor) -> TensorType:
    shape, sparse = tuple(tensor.shape), tensor.is_sparse
    strides = dense_strides(shape) if sparse else tensor.stride()
    if torch_compat.has_symbolic_sizes(tensor):
        shape, strides = from_torch((shape, strides))
    device = "cpu" if tensor.is_cpu else str(tensor.device)
    return TensorType(shape, strides, from_torch_dtype(tensor.dtype), device, sparse)


def offset_of(tensor: Tensor) -> Any:
    return from_torch(tensor.storage_offset())


def tensors_in(item: Any) -> Iterator[Tensor]:
    """Of an operator's arguments or results, which nest only in lists and tuples."""
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, list | tuple):
        for part in item:
            yield from tensors_in(part)


def allocate(type: TensorType) -> Tensor:
    return torch.empty_strided(type.shape, type.strides, dtype=to_torch_dtype(type.dtype), device=type.device)


def reinterpret(root: Tensor, type: TensorType, offset: int) -> Tensor:
    """The memory of `root`, from its first element plus `offset`, as a new tensor that autograd knows nothing of."""
    dtype = to_torch_dtype(type.dtype)
    if dtype == root.dtype:
        return torch_compat.reinterpret(root, type.shape, type.strides, offset)
    start = int(root.storage_offset()) * root.itemsize // dtype.itemsize + offset
    return root.new_empty(0, dtype=dtype).set_(root.untyped_storage(), start, type.shape, type.strides)


def without_broadcast(tensor: Tensor) -> Tensor:
    """One element for each place in memory that a broadcast tensor shows several times."""
    shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())


def with_layout(tensor: Tensor, type: TensorType) -> Tensor:
    """A copy with the type's strides. Along a dimension that the type broadcasts, the tensor must be constant."""
    copy = allocate(type)
    target = without_broadcast(copy)
    target.copy_(tensor[tuple(map(slice, target.shape))])
    return copy
