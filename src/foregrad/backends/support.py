"""The few functions that generated programs call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.errors import Unsupported
from foregrad.ir.types import Shape, TensorType
from foregrad.passes.failures import WAIT
from foregrad.tensor_types import allocate, reinterpret, to_torch_dtype, type_of, with_layout

EFFECTS_DONE = "effects_done"  # a program's variable. It is None once something was done that may not be done again


class Miss(Exception):
    """A forward found that it assumed something false of its data. It has changed nothing yet."""


def duplicate(tensor: Tensor) -> Tensor:
    """A copy of all the memory that the tensor spans, with the same strides."""
    type = type_of(tensor)
    copy = allocate(type)
    copy.as_strided((type.extent,), (1,)).copy_(tensor.as_strided((type.extent,), (1,)))
    return copy


def with_generator(op: Callable[..., Any]) -> Callable[..., Any]:
    """It takes a generator's state in place of the generator, and overwrites it."""

    def call(*args: Any, generator: Tensor, **kwargs: Any) -> Any:
        results = op(*args, **kwargs, generator=(made := torch.Generator().set_state(generator)))
        generator.copy_(made.get_state())
        return results

    return call


def flatten(results: Any) -> list[Any]:
    if not isinstance(results, list | tuple):
        return [results]
    return [item for result in results for item in flatten(result)]


def finished(results: Any) -> Any:
    """A collective returns before its results are there."""
    for item in flatten(results):
        if isinstance(item, Tensor):
            torch_compat.operator_named(WAIT)(item)
        elif item is not None:  # which a rank outside the group gets
            item.wait()
    return results


def conform(result: Tensor | None, type: TensorType, addressed: bool) -> Tensor | None:
    """An ATen result with the layout and the dtype that were predicted for it."""
    actual = None if result is None else type_of(result)
    if result is not None and actual and (actual.shape, actual.dtype) == (type.shape, type.dtype):
        return result.as_strided(type.shape, type.strides) if actual.same_layout(type) else with_layout(result, type)
    # Shape rules only guess at workspaces and index tables, which go from one ATen call to another.
    if type.numel == 0 or not (addressed or type.dtype.is_float):
        return result
    if result is not None and actual and actual.shape == type.shape:
        return with_layout(result, type)
    raise Unsupported(f"An operator returned {actual} where its shape rule promised {type}.")


def resized(op: str) -> None:
    raise Unsupported(f"{op} has resized an argument that it writes to, which its shape rule does not.")


def restore_layout(saved: Tensor | None, type: TensorType) -> Any:
    if saved is None or type_of(saved) == type:
        return saved
    return conform(saved.detach(), type, addressed=False)


def alias(memory: Tensor, type: TensorType, offset: int) -> Tensor:
    """Shares memory and a version counter with the tensor, without being a view of it for autograd."""
    if to_torch_dtype(type.dtype) != memory.dtype:
        return reinterpret(memory, type, offset)
    return memory.detach().as_strided(type.shape, type.strides, memory.storage_offset() + offset).detach()


def restride(base: Tensor, shape: Shape, strides: Shape, shift: int) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + shift)


def write_back(memory: Tensor, contents: Tensor) -> None:
    """Unseen by autograd and by the version counter."""
    if contents.data_ptr() != memory.data_ptr():
        torch_compat.reinterpret(memory, tuple(contents.shape), contents.stride(), 0).copy_(contents)


class KeepHistory(torch.autograd.Function):
    """A tensor through which gradients reach an input's present history, even after the input gets a new one."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return gradients
