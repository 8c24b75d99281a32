"""The two operators that `attention.py` puts in a graph.

A routine stands in for each. The kernels here run only where there is no compiler.
"""

from typing import NamedTuple

import torch
from torch import Tensor

FORWARD, BACKWARD = "_foregrad.attention.default", "_foregrad.attention_backward.default"


class Factors(NamedTuple):
    """What each is multiplied by. The gradients of the query and the key are those of their multiples."""

    query: float
    key: float
    scores: float
    kept: float  # the weights that dropout keeps


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, factors: Factors) -> Tensor:
    scores = (query * factors.query) @ (key * factors.key).mT * factors.scores
    return scores if mask is None else scores + mask


def _dropped(weights: Tensor, keep: Tensor | None, factors: Factors) -> Tensor:
    return weights if keep is None else weights * keep * factors.kept


def _forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, keep: Tensor | None, by: list[float], is_safe: bool
) -> tuple[Tensor, Tensor]:
    """Also gives two statistics for each query, such that a weight is exp(score - first) * second."""
    factors = Factors(*by)
    scores = _scores(query, key, mask, factors)
    level = scores.amax(-1, keepdim=True)
    level = level.masked_fill(level.isneginf(), 0)
    weights = (scores - level).exp()
    total = weights.sum(-1, keepdim=True)
    inverse = 1 / total.masked_fill(total == 0, 1 if is_safe else torch.nan)
    return _dropped(weights * inverse, keep, factors) @ value, torch.cat([level, inverse], -1)


def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keep: Tensor | None,
    out: Tensor,
    statistics: Tensor,
    grad_out: Tensor,
    by: list[float],
    is_safe: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    factors = Factors(*by)
    weights = (_scores(query, key, mask, factors) - statistics[..., :1]).exp() * statistics[..., 1:]
    slopes = _dropped(grad_out @ value.mT, keep, factors)
    slopes = weights * (slopes - (slopes * weights).sum(-1, keepdim=True)) * factors.scores
    grad_value = _dropped(weights, keep, factors).mT @ grad_out
    return slopes @ (key * factors.key), slopes.mT @ (query * factors.query), grad_value


_OPERANDS, _OPTIONS = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? keep", "float[] by, bool is_safe"
_library = torch.library.Library("_foregrad", "FRAGMENT")
_library.define(f"attention({_OPERANDS}, {_OPTIONS}) -> (Tensor, Tensor)")
_library.define(
    f"attention_backward({_OPERANDS}, Tensor out, Tensor statistics, Tensor grad_out, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor)"
)
_library.impl("attention", _forward, "CPU")
_library.impl("attention_backward", _backward, "CPU")
