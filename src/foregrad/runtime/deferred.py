"""A gradient that is computed only if somebody looks at it: a hook, `retain_grad`, or a sum with another gradient."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from foregrad import torch_compat
from foregrad.ir.types import TensorType
from foregrad.tensor_types import to_torch_dtype


class DeferredGradient(Tensor):
    """It has no memory. Every function that is given it gets the real gradient."""

    _compute: Callable[[], Tensor] | None
    _real: Tensor
    _tangent: Tensor  # of the loss that it comes from
    _receiver: Any  # the autograd node that can do with that instead

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = torch_compat.map_tensors(computed, (args, kwargs or {}))
        return function(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def deferred(type: TensorType, compute: Callable[[], Tensor], tangent: Tensor, receiver: Any) -> Tensor:
    """Only inside a backward. If anything still holds it when that ends, it is computed, before any weight changes."""
    gradient = torch_compat.make_wrapper(
        DeferredGradient, type.shape, strides=type.strides, dtype=to_torch_dtype(type.dtype), device=type.device
    )
    gradient._compute, gradient._tangent, gradient._receiver = compute, tangent, receiver
    find = weakref.ref(gradient)
    torch_compat.after_backward(lambda: computed(find()))
    return gradient


def computed(gradient: Any) -> Any:
    """Anything else is returned as it is."""
    if type(gradient) is not DeferredGradient:
        return gradient
    if gradient._compute:
        gradient._real, gradient._compute, gradient._receiver = gradient._compute(), None, None
    return gradient._real


def handed_over(gradient: Tensor, receiver: Any) -> Tensor | None:
    """The tangent that stands for it, if it was deferred for this node and nobody has looked."""
    return gradient._tangent if type(gradient) is DeferredGradient and gradient._receiver is receiver else None
