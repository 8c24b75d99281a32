"""Layer, RMS, group and batch normalization. They differ only in which dimensions they normalize over.

The Euclidean norm, which other normalizations are spelled with, is here too.
"""

from collections.abc import Sequence
from typing import Any

import torch

from foregrad.ir import prims
from foregrad.ir.types import dense_strides
from foregrad.operators.registry import Call, decomposes
from foregrad.operators.terms import Dims, Number, Term
from foregrad.tensor_types import to_torch_dtype


def _statistics(x: Term, dims: Sequence[int], in_one_pass: bool = False) -> tuple[Term, Term, Term]:
    """The mean, x less the mean, and the biased variance. One pass is for rows too long to stay in registers."""
    mean = x.mean(dims)
    centered = x - mean
    deviations = x.reduce("deviations", dims) if in_one_pass else (centered * centered).sum(dims)
    return mean, centered, deviations / x.count(dims)


def _as_running_mean(mean: Term, variance: Term) -> Term:
    """In ATen's layer and group norms it turns NaN after an infinite element, as the variance does."""
    return mean.builder.where(variance == variance, mean, variance)


def _inverse_deviation(variance: Term, eps: float) -> Term:
    return 1 / (variance + eps).apply("sqrt")


def _affine(normal: Term, weight: Term | None, bias: Term | None) -> Term:
    scaled = normal if weight is None else normal * weight
    return scaled if bias is None else scaled + bias


def _input_gradient(grad: Term, normal: Term, rstd: Term, dims: Sequence[int]) -> Term:
    """The gradient of x, given that of `normal`, which is x normalized over `dims`."""
    return (grad - grad.mean(dims) - normal * (grad * normal).mean(dims)) * rstd


def _sum_over(x: Term, dims: Sequence[int]) -> Term:
    return x.sum(dims) if dims else x


@decomposes("native_layer_norm")
def layer_norm(call: Call, x: Term, shape: Sequence[int], weight: Term | None, bias: Term | None, eps: float) -> Any:
    mean, centered, variance = _statistics(x.widened(), range(-len(shape), 0))
    rstd = _inverse_deviation(variance, eps)
    return _affine(centered * rstd, weight, bias), _as_running_mean(mean, variance), rstd


@decomposes("native_layer_norm_backward")
def layer_norm_backward(
    call: Call, grad: Term, x: Term, shape: Sequence[int], mean: Term, rstd: Term, weight: Term | None, *rest: Any
) -> Any:
    grad, rows = grad.widened(), range(len(x.shape) - len(shape))
    normal = (x - mean) * rstd
    grad_x = _input_gradient(_affine(grad, weight, None), normal, rstd, range(-len(shape), 0))
    return grad_x, _sum_over(grad * normal, rows), _sum_over(grad, rows)


@decomposes("_fused_rms_norm")
def rms_norm(call: Call, x: Term, shape: Sequence[int], weight: Term | None, eps: float | None) -> Any:
    x = x.widened()
    eps = torch.finfo(to_torch_dtype(x.dtype)).eps if eps is None else eps
    rstd = _inverse_deviation((x * x).mean(range(-len(shape), 0)), eps)
    return _affine(x * rstd, weight, None), rstd


@decomposes("_fused_rms_norm_backward")
def rms_norm_backward(
    call: Call, grad: Term, x: Term, shape: Sequence[int], rstd: Term, weight: Term | None, output_mask: Any
) -> Any:
    rows = range(len(x.shape) - len(shape))
    rstd = rstd.reshape((*x.shape[: len(rows)], *[1] * len(shape)))
    normal, scaled = x * rstd, _affine(grad.widened(), weight, None)
    return (scaled - normal * (scaled * normal).mean(range(-len(shape), 0))) * rstd, _sum_over(grad * normal, rows)


def _per_group(parameter: Term | None, rank: int, groups: int) -> Term | None:
    return None if parameter is None else parameter.reshape((groups, parameter.type.numel // groups, *[1] * (rank - 2)))


def _goes_by_channel(call: Call, x: Term) -> bool:
    """On the CPU, an image is summed channel by channel first, and only those sums are grouped.

    So it can stay channels-last between convolutions, and fills whole vectors however few channels a group has.
    """
    return len(x.shape) == 4 and not call.builder.target.has_independent_lanes


def _grouped(by_channel: Term, groups: int) -> Term:
    return by_channel.reshape(by_channel.shape[:2]).split_dim(1, groups)


def _for_each_channel(by_group: Term, x: Term, groups: int) -> Term:
    """Assembling stores it, which keeps the axis of groups out of the image's kernels."""
    spread = by_group.widened().reshape((x.shape[0], groups, 1)).expand((x.shape[0], groups, x.shape[1] // groups))
    type = spread.type._replace(strides=dense_strides(spread.shape))
    return x.builder.emit(prims.ASSEMBLE, ((spread.value,), (0,)), type).reshape((*x.shape[:2], 1, 1))


def _group_norm_by_channel(x: Term, weight: Term | None, bias: Term | None, groups: int, eps: float) -> Any:
    means, _, variances = _statistics(x, (2, 3))
    mean, _, between = _statistics(_grouped(means, groups), [2])
    variance = _grouped(variances, groups).mean(2) + between
    rstd = _inverse_deviation(variance, eps)
    normal = (x - _for_each_channel(mean, x, groups)) * _for_each_channel(rstd, x, groups)
    return _affine(normal, *_per_channel(x, weight, bias)), _as_running_mean(mean, variance), rstd


def _group_norm_backward_by_channel(grad: Term, x: Term, mean: Term, rstd: Term, weight: Any, groups: int) -> Any:
    (weight,), rstd = _per_channel(x, weight), _for_each_channel(rstd, x, groups)
    normal = (x - _for_each_channel(mean, x, groups)) * rstd
    sums = (grad * normal).sum((2, 3)), grad.sum((2, 3))
    means = (_grouped(_affine(total, weight, None), groups).mean(2) / x.count((2, 3)) for total in sums)
    slope, level = (_for_each_channel(mean, x, groups) for mean in means)
    return (_affine(grad, weight, None) - level - normal * slope) * rstd, *(total.sum(0) for total in sums)


@decomposes("native_group_norm")
def group_norm(
    call: Call, x: Term, weight: Term | None, bias: Term | None, n: int, c: int, hw: int, groups: int, eps: float
) -> Any:
    rank = len(x.shape)
    orders = [range(rank), (0, *range(2, rank), 1)][: 1 + (rank in (4, 5))]
    if not any(x.type.same_layout(x.type._replace(strides=dense_strides(x.shape, order))) for order in orders):
        return NotImplemented  # ATen refuses it
    if _goes_by_channel(call, x):
        return _group_norm_by_channel(x.widened(), weight, bias, groups, eps)
    mean, centered, variance = _statistics(
        x.widened().split_dim(1, groups), range(2, rank + 1), call.builder.target.has_deviations
    )
    rstd = _inverse_deviation(variance, eps)
    normalized = _affine(centered * rstd, _per_group(weight, rank, groups), _per_group(bias, rank, groups))
    return normalized, _as_running_mean(mean, variance), rstd


@decomposes("native_group_norm_backward")
def group_norm_backward(
    call: Call, grad: Term, x: Term, mean: Term, rstd: Term, weight: Term | None, n: int, c: int, hw: int, *rest: Any
) -> Any:
    rank, groups = len(x.shape), rest[0]
    if _goes_by_channel(call, x):
        return _group_norm_backward_by_channel(grad.widened(), x, mean, rstd, weight, groups)
    mean, rstd = (statistic.reshape((n, groups, *[1] * (rank - 1))) for statistic in (mean, rstd))
    grad, normal = grad.widened().split_dim(1, groups), (x.split_dim(1, groups) - mean) * rstd
    grad_x = _input_gradient(_affine(grad, _per_group(weight, rank, groups), None), normal, rstd, range(2, rank + 1))
    others = [0, *range(3, rank + 1)]
    return grad_x, (grad * normal).sum(others), grad.sum(others)


def _per_channel(x: Term, *vectors: Term | None) -> list[Any]:
    shape = (1, x.shape[1], *[1] * (len(x.shape) - 2))
    return [None if vector is None else vector.widened().reshape(shape) for vector in vectors]


@decomposes("native_batch_norm")
def batch_norm(
    call: Call,
    x: Term,
    weight: Term | None,
    bias: Term | None,
    running_mean: Term | None,
    running_variance: Term | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """In training, the results end with the updated running statistics."""
    weight, bias, old_mean, old_variance = _per_channel(x, weight, bias, running_mean, running_variance)
    if not training:
        rstd = _inverse_deviation(old_variance, eps)
        return _affine((x - old_mean) * rstd, weight, bias), old_mean, rstd  # on the CPU the last two are empty
    dims = [0, *range(2, len(x.shape))]
    count = x.count(dims)
    if count == 1:
        return NotImplemented
    mean, centered, variance = _statistics(x.widened(), dims, call.builder.target.has_deviations)
    rstd = _inverse_deviation(variance, eps)
    pairs = ((old_mean, mean), (old_variance, variance * (count / (count - 1))))
    updated = [momentum * new + (1 - momentum) * old for old, new in pairs if old is not None]
    if call.builder.target.rounds_as_gpu:
        return _affine(centered * rstd, weight, bias), mean, rstd, *updated
    # As ATen does on the CPU. `centered` rounds all elements the same way, which would show in the next layer's mean.
    scale = _affine(rstd, weight, None)
    return x.widened().apply("fma", scale, _affine(-mean, scale, bias)), mean, rstd, *updated


@decomposes("native_batch_norm_backward")
def batch_norm_backward(
    call: Call,
    grad: Term,
    x: Term,
    weight: Term | None,
    running_mean: Term | None,
    running_variance: Term | None,
    batch_mean: Term | None,
    batch_rstd: Term | None,
    training: bool,
    eps: float,
    output_mask: Any,
) -> Any:
    grad, dims = grad.widened(), [0, *range(2, len(x.shape))]
    if training:
        weight, mean, rstd = _per_channel(x, weight, batch_mean, batch_rstd)
    else:
        weight, mean, variance = _per_channel(x, weight, running_mean, running_variance)
        rstd = _inverse_deviation(variance, eps)
    normal, scale = (x - mean) * rstd, _affine(rstd, weight, None)
    grad_x = _input_gradient(grad, normal, scale, dims) if training else grad * scale
    return grad_x, (grad * normal).sum(dims), grad.sum(dims)


@decomposes("linalg_vector_norm")
def euclidean_norm(call: Call, x: Term, order: Number, dims: Dims, keepdim: bool, dtype: Any) -> Any:
    """Of one element ATen takes the absolute value, which cannot overflow."""
    if order != 2 or not x.dtype.is_float:
        return NotImplemented
    x = x.to(call.result.dtype)
    return x.apply("abs") if x.count(dims) == 1 else (x * x).sum(dims).apply("sqrt")
