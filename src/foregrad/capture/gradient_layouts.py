"""Some of torch's derivatives fill a tensor in place in eager, and take another formula under a dispatch mode. These
give that formula's result the layout that eager's has."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.ir import prims
from foregrad.tensor_types import type_of
from foregrad.torch_compat import Operator

if TYPE_CHECKING:
    from foregrad.capture.tracer import Tracer

REFLECTS = frozenset({torch.linalg.householder_product, torch.orgqr, torch.ormqr, Tensor.orgqr, Tensor.ormqr})


def scatter_selected(tracer: Tracer, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    node = torch_compat.current_node()
    if node is None or node.name() != "MaskedSelectBackward0":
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
