"""Some of torch's derivatives fill a tensor in place in eager, and take another formula under a dispatch mode. These
give that formula's result the layout and the zeros that eager's has."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foregrad import torch_private
from foregrad.ir import prims
from foregrad.tensor_types import type_of
from foregrad.torch_private import Operator

if TYPE_CHECKING:
    from foregrad.capture.tracer import Tracer

REFLECTS = frozenset({torch.linalg.householder_product, torch.orgqr, torch.ormqr, Tensor.orgqr, Tensor.ormqr})
_SHARE_AMONG_TIES = ("MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0")


def _is_in(*names: str) -> bool:
    node = torch_private.current_node()
    return node is not None and node.name() in names


def share_among_ties(tracer: Tracer, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A product with the mask would also make NaN of an infinite share, at every other element."""
    if not (_is_in(*_SHARE_AMONG_TIES) and op is torch.ops.aten.mul.Tensor):
        return NotImplemented
    mask, share = args
    if not (mask.dtype == torch.bool and mask.is_cpu and isinstance(share, Tensor) and share.dim() == 0):
        return NotImplemented
    with tracer:
        return share.new_empty(mask.shape).copy_(torch.where(mask, share, 0))


def scatter_selected(tracer: Tracer, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _is_in("MaskedSelectBackward0"):
        return NotImplemented
    scattered = tracer.values(tracer.call(op, args, kwargs))
    return tracer.memory.new_tensor(tracer.memory.emit(prims.COPY, (scattered,), type_of(args[0])))


def reflect(function: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The gradients of Householder reflectors and of their factors are laid out as those two are."""

    def lay_out(gradients: tuple[Tensor | None, ...], tangents: Any) -> tuple[Tensor | None, ...]:
        pairs = zip(args[:2], gradients, strict=False)
        changed = [None if gradient is None else torch.empty_like(like).copy_(gradient) for like, gradient in pairs]
        return *changed, *gradients[len(changed) :]

    result = function(*args, **kwargs)
    if result.grad_fn:
        result.grad_fn.register_hook(lay_out)
    return result
