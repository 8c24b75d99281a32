"""A gradient that is computed only if the engine needs it: for `retain_grad`, or to add another gradient to it.

It has no memory, so it must never reach the user's code.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from foregrad import torch_compat
from foregrad.ir.types import TensorType
from foregrad.tensor_types import to_torch_dtype


class DeferredGradient(Tensor):
    compute: Callable[[], Tensor]
    real_gradient: Tensor | None = None
    tangent: Tensor  # of the loss that it comes from

    __torch_function__ = torch_compat.no_torch_function_override

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = torch_compat.map_tensors(computed, (args, kwargs or {}))
        return op(*args, **kwargs)


def deferred(type: TensorType, compute: Callable[[], Tensor], tangent: Tensor) -> Tensor:
    gradient = torch_compat.make_wrapper(
        DeferredGradient, type.shape, strides=type.strides, dtype=to_torch_dtype(type.dtype), device=type.device
    )
    gradient.compute, gradient.tangent = compute, tangent
    return gradient


def computed(gradient: Tensor) -> Tensor:
    """Any other tensor is returned as it is."""
    if not isinstance(gradient, DeferredGradient):
        return gradient
    if gradient.real_gradient is None:
        gradient.real_gradient = gradient.compute()
    return gradient.real_gradient
