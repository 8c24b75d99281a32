"""The operators that cannot go through the CPU's memory: those that make, resize and view a device's tensors.

The CPU's kernels for these only edit a tensor's metadata, so they serve as long as they have no storage to grow.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.torch_compat import dispatcher
from foregrad.torch_compat.dispatcher import call_cpu_kernel

aten = torch.ops.aten

_METADATA_ONLY = (
    aten.view.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.as_strided.default,
    aten.unfold.default,
    torch_compat.operator_named("aten._reshape_alias.default"),
    aten.is_set_to.default,
    aten.set_.source_Tensor,  # this and the next call `_set_storage`
    aten.set_.source_Storage,
)


def kernels() -> dict[torch_compat.Operator, Callable[..., Any]]:
    return {
        aten.empty.memory_format: functools.partial(_make, aten.empty.memory_format),
        aten.empty_strided.default: functools.partial(_make, aten.empty_strided.default),
        aten.resize_.default: _resize,
        aten.set_.default: lambda tensor: tensor.set_(torch.UntypedStorage(0, device=tensor.device)),
        aten.set_.source_Storage_storage_offset: _set_storage,
        aten.record_stream.default: lambda tensor, stream: None,
        **{op: functools.partial(call_cpu_kernel, op) for op in _METADATA_ONLY},
    }


def can_take_data(tensor: Tensor, other: Tensor) -> bool:
    """Whether `tensor.data = other` may be done. Without it `Module.to` makes new parameters, and unties tied ones."""
    return tensor.layout == other.layout and not any(
        item.is_meta or item.is_quantized or item.is_nested for item in (tensor, other)
    )


def _make(op: torch_compat.Operator, *args: Any, device: torch.device, **options: Any) -> Tensor:
    if options.pop("pin_memory", False):
        raise RuntimeError(f"Only the CPU's memory can be pinned, not that of {device}.")
    model = op(*args, device=torch.device("meta"), **options)  # checks the arguments, and chooses the strides
    storage = torch.UntypedStorage(model.untyped_storage().nbytes(), device=device)
    tensor = dispatcher.empty_on_custom_device(model.dtype)
    return call_cpu_kernel(aten.set_.source_Storage_storage_offset, tensor, storage, 0, model.shape, model.stride())


def _resize(tensor: Tensor, shape: Sequence[int], **options: Any) -> Tensor:
    if tuple(shape) != tensor.shape:
        _reserve(tensor.untyped_storage(), tensor.itemsize, int(tensor.storage_offset()), shape, ())
    return call_cpu_kernel(aten.resize_.default, tensor, shape, **options)


def _set_storage(tensor: Tensor, storage: Any, offset: int, shape: Sequence[int], strides: Sequence[int] = ()) -> Any:
    if storage.device == tensor.device:  # or else the kernel refuses
        _reserve(storage, tensor.itemsize, offset, shape, strides)
    return call_cpu_kernel(aten.set_.source_Storage_storage_offset, tensor, storage, offset, shape, strides)


def _reserve(storage: Any, itemsize: int, offset: int, shape: Sequence[int], strides: Sequence[int]) -> None:
    """With no strides, the tensor is dense."""
    if all(size > 0 for size in shape):
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=False))
        needed = (offset + (last + 1 if strides else math.prod(shape))) * itemsize
        if needed > storage.nbytes():
            storage.resize_(needed)
