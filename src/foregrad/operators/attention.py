"""The operators that passes/attention.py puts in a graph.

A library kernel stands in for attention and its backward. The ones here run where there is no compiler, and check
a GPU's. The query, key and value may have 16 bits, to which the other operands of their matmuls are then rounded.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FORWARD, BACKWARD = "_foregrad.attention.default", "_foregrad.attention_backward.default"
# See passes/sinks.py. They run only in a backward that is not recognised. The second has the arguments of a softmax's.
SOFTMAX_WITH_SINKS, SINK_GRADIENT = "_foregrad.softmax_with_sinks.default", "_foregrad.sink_gradient.default"
# A keyword with `(body, operands, bound)` for a change of the scores, and then for that of their gradient. Each is as
# in passes/score_changes.py. The functions here take them as callables.
CHANGES = "changes"
Changes = Sequence[Callable[..., Tensor]]


class Numbers(NamedTuple):
    """What each of four is multiplied by. The gradients of the query and the key are those of their multiples."""

    query: float
    key: float
    scores: float
    kept: float  # the weights that dropout keeps
    fill: float  # in place of the scores where a mask of bools is true


def _rounded(x: Tensor, like: Tensor) -> Tensor:
    return x.to(like.dtype).to(torch.promote_types(like.dtype, torch.float32))


def _scores(query: Tensor, key: Tensor, numbers: Numbers) -> Tensor:
    return (_rounded(query, key) * numbers.query) @ (_rounded(key, key) * numbers.key).mT * numbers.scores


def _masked(scores: Tensor, mask: Tensor | None, numbers: Numbers, changes: Changes) -> Tensor:
    scores = changes[0](scores) if changes else scores
    if mask is None:
        return scores
    return scores.masked_fill(mask, numbers.fill) if mask.dtype == torch.bool else scores + mask


def _dropped(weights: Tensor, keep: Tensor | None, numbers: Numbers) -> Tensor:
    return weights if keep is None else weights * keep * numbers.kept


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keep: Tensor | None,
    by: list[float],
    is_safe: bool,
    changes: Changes = (),
) -> tuple[Tensor, Tensor]:
    """Also gives two statistics for each query, such that a weight is exp(score - first) * second.

    In the safe form, the second is 0 for a query that sees no key. Both are NaN if a weight is.
    """
    numbers = Numbers(*by)
    scores = _masked(_scores(query, key, numbers), mask, numbers, changes)
    level = scores.amax(-1, keepdim=True)
    level = level.masked_fill(level.isneginf(), 0)
    weights = (scores - level).exp()
    total = weights.sum(-1, keepdim=True)
    inverse = 1 / total.masked_fill(total == 0, torch.inf if is_safe else torch.nan)
    weights = _rounded(_dropped(weights * inverse, keep, numbers), key)
    return weights @ _rounded(value, key), torch.cat([level + 0 * total, inverse], -1)


def backward(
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
    changes: Changes = (),
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The last gradient is that of the softmax's input."""
    numbers = Numbers(*by)
    scores = _scores(query, key, numbers)
    weights = (_masked(scores, mask, numbers, changes) - statistics[..., :1]).exp() * statistics[..., 1:]
    grad_out = _rounded(grad_out, key)
    slopes = _dropped(grad_out @ _rounded(value, key).mT, keep, numbers)
    grad_scores = slopes = weights * (slopes - (slopes * weights).sum(-1, keepdim=True))
    if mask is not None and mask.dtype == torch.bool:
        slopes = slopes.masked_fill(mask, 0)
    slopes = _rounded(changes[1](scores, slopes) if changes[1:] else slopes, key) * numbers.scores
    grad_value = _rounded(_dropped(weights, keep, numbers), key).mT @ grad_out
    query, key = _rounded(query, key) * numbers.query, _rounded(key, key) * numbers.key
    return slopes @ key, slopes.mT @ query, grad_value, grad_scores


def softmax_with_sinks(scores: Tensor, dim: int, sinks: Tensor) -> Tensor:
    return torch.cat([scores, sinks], dim).softmax(dim)[..., :-1].contiguous()


def sink_gradient(grad_weights: Tensor, weights: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return (weights.sum(dim, keepdim=True) - 1) * (grad_weights * weights).sum(dim, keepdim=True)


_OPERANDS, _OPTIONS = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? keep", "float[] by, bool is_safe"
_library = torch.library.Library("_foregrad", "FRAGMENT")
_library.define(f"attention({_OPERANDS}, {_OPTIONS}) -> (Tensor, Tensor)")
_library.define(
    f"attention_backward({_OPERANDS}, Tensor out, Tensor statistics, Tensor grad_out, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
_library.define("softmax_with_sinks(Tensor scores, int dim, Tensor sinks) -> Tensor")
_library.define("sink_gradient(Tensor grad_weights, Tensor weights, int dim, ScalarType dtype) -> Tensor")
_library.impl("softmax_with_sinks", softmax_with_sinks, "CompositeExplicitAutograd")
_library.impl("sink_gradient", sink_gradient, "CompositeExplicitAutograd")
_library.impl("attention", forward, "CompositeExplicitAutograd")
_library.impl("attention_backward", backward, "CompositeExplicitAutograd")
