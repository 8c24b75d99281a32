"""Attention in plain operators, so autograd gives its backward. They are those that passes/attention.py finds."""

import torch
from torch import Tensor

from foregrad import torch_compat


def _widened(operand: Tensor, dtype: torch.dtype, heads: int) -> Tensor:
    group, operand = heads // operand.shape[1], operand.to(dtype)
    return (operand.repeat_interleave(group, 1) if group > 1 else operand).to(torch.promote_types(dtype, torch.float32))


def scores_of(query: Tensor, key: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """Of operands that are first rounded to the dtype. The scores have at least 32 bits."""
    return _widened(query, dtype, query.shape[1]) @ _widened(key, dtype, query.shape[1]).mT * scale


def attended(scores: Tensor, value: Tensor, dtype: torch.dtype, like: Tensor) -> Tensor:
    """Its rows lie in the order of those of `like`."""
    result = torch_compat.safe_softmax(scores, -1) @ _widened(value, dtype, scores.shape[1])
    return _laid_out(result, _order_of(like)).to(dtype)


def with_gradient_like(operand: Tensor, like: Tensor) -> Tensor:
    """The rows of its gradient lie in the order of those of `like`."""
    view, order = operand.view_as(operand), _order_of(like)
    if view.grad_fn:
        view.grad_fn.register_hook(lambda found, _: tuple(x if x is None else _laid_out(x, order) for x in found))
    return view


def _order_of(like: Tensor) -> list[int]:
    return sorted(range(3), key=lambda dim: -like.stride()[dim])


def _laid_out(x: Tensor, order: list[int]) -> Tensor:
    return x.permute(*order, 3).contiguous().permute(*map(order.index, range(3)), 3)
