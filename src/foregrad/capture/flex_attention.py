"""`flex_attention` in plain operators. They are fused again, unless the function takes the scores' statistics."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from foregrad import torch_compat
from foregrad.capture.spelt_attention import attended, scores_of


class _IndexingByTensors(TorchFunctionMode):
    """torch would read an index that has no dimensions as a number, which under `vmap` it is not."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(type(index) is int or isinstance(index, Tensor) for index in indices):
                tensors = [torch.full((), at, device=args[0].device) if type(at) is int else at for at in indices]
                return torch.ops.aten.index(args[0], tensors)
        return function(*args, **kwargs or {})


def _for_each_score(function: Callable[..., Tensor], scores: Tensor, takes_score: bool, captured: Any) -> Tensor:
    def one(score: Tensor, *position: Tensor) -> Tensor:
        return function(*[score] * takes_score, *position, *captured)

    def mapped(inner: Any, dim: int) -> Any:
        return torch.vmap(inner, in_dims=(0, *(0 if other == dim else None for other in range(4))))

    positions = (torch.arange(size, device=scores.device) for size in scores.shape)
    with _IndexingByTensors():
        return functools.reduce(mapped, reversed(range(4)), one)(scores, *positions)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_mod_other_buffers: Sequence[Any] = (),
    mask_mod_other_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Also gives each query's logarithm of the sum of exponentials, and its highest score, both in base 2."""
    is_cast = torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64
    dtype = torch.get_autocast_dtype(query.device.type) if is_cast else query.dtype
    with torch_compat.no_autocast():
        scores = scores_of(query, key, scale, dtype)
        is_seen = _for_each_score(block_mask[-1], scores, False, mask_mod_other_buffers)
        scores = _for_each_score(score_mod, scores, True, score_mod_other_buffers).masked_fill(~is_seen, -math.inf)
        result = attended(scores, value, dtype, query)
        highest = scores.detach().amax(-1, keepdim=True)
        is_blank = highest.isneginf()
        total = (scores - highest.masked_fill(is_blank, 0)).exp().sum(-1, keepdim=True).masked_fill(is_blank, 1)
        return result, (total.log() + highest).squeeze(-1) / math.log(2), highest.squeeze(-1) / math.log(2)
