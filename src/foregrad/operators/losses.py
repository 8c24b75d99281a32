"""Losses that check their operands. Negative log likelihood selects by comparing class numbers, so it joins the row
kernel of its log-softmax."""

from typing import Any

from foregrad.ir.sizes import evaluate
from foregrad.ir.types import FLOAT32, FLOAT64, INT64, broadcasts_to, dense_strides
from foregrad.operators.registry import Call, decomposes
from foregrad.operators.terms import Term

NONE, MEAN, SUM = range(3)
MANY_CLASSES = 128
LOWEST_LOG = -100  # where ATen cuts off the logarithm of a probability


def _targets(call: Call, x: Term, target: Term, ignore_index: int) -> tuple[Term, Term, Term]:
    """Which elements of x are their row's target, which rows count, and each one's class or -1."""
    classes = x.index(1 if len(x.shape) > 1 else 0)
    target = target.to(INT64).reshape((*x.shape[:1], 1, *x.shape[2:]) if len(x.shape) > 1 else (1,))
    counted = target != ignore_index
    valid = ~counted | ((target >= 0) & (target < classes.type.numel))
    wanted = call.builder.check(call.builder.where(counted, target, -1), valid, "bad_target")
    return classes == wanted.to(classes.dtype), counted, wanted


def _per_class(weight: Term, x: Term) -> Term:
    return weight.widened().reshape((weight.type.numel, *[1] * (len(x.shape) - 2)))


def _looked_up(weight: Term, classes: Term) -> Term:
    index = classes.apply("maximum", 0).reshape((classes.type.numel,))
    type = index.type._replace(dtype=weight.dtype, strides=(1,))
    return weight.builder.emit("aten.index_select.default", (weight.value, 0, index.value), type).reshape(classes.shape)


@decomposes("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(call: Call, x: Term, target: Term, weight: Term | None, reduction: int, ignore_index: int) -> Any:
    where, class_dim = call.builder.where, 1 if len(x.shape) > 1 else 0
    chosen, counted, wanted = _targets(call, x, target, ignore_index)
    losses = where(chosen, -x.widened(), 0).sum(class_dim)
    weights = counted.to(losses.dtype)
    if weight is not None:
        if evaluate(weight.type.numel) >= MANY_CLASSES:
            weights = where(counted, _looked_up(weight, wanted), 0)  # the mean's divisor then needs no tile
        else:
            weights = where(chosen, _per_class(weight, x), 0).sum(class_dim)
        losses *= weights
    if reduction == NONE:
        return losses, 0 if len(x.shape) > 1 else weights
    total_weight = weights.sum(None)
    return losses.sum(None) / total_weight if reduction == MEAN else losses.sum(None), total_weight


@decomposes("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    call: Call,
    grad: Term,
    x: Term,
    target: Term,
    weight: Term | None,
    reduction: int,
    ignore_index: int,
    total_weight: Term,
) -> Any:
    if len(x.shape) == 4 and not x.type.densified().same_layout(x.type._replace(strides=dense_strides(x.shape))):
        return NotImplemented  # ATen refuses it
    chosen, counted, _ = _targets(call, x, target, ignore_index)
    slope = -grad.widened().reshape(counted.shape if reduction == NONE else ())
    if reduction == MEAN:
        slope /= total_weight
    return call.builder.where(chosen, slope if weight is None else slope * _per_class(weight, x), 0)


@decomposes("binary_cross_entropy")
def binary_cross_entropy(call: Call, x: Term, target: Term, weight: Term | None, reduction: int) -> Any:
    is_alike = target.shape == x.shape and all(term.dtype == x.dtype for term in (target, weight) if term is not None)
    fits = weight is None or broadcasts_to(weight.shape, x.shape)
    if not (is_alike and fits) or x.dtype not in (FLOAT32, FLOAT64):  # ATen rounds narrower ones several times
        return NotImplemented
    x = call.builder.check(x, (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), "bad_probability")
    hit, miss = (chance.apply("maximum", LOWEST_LOG) for chance in (x.apply("log"), (-x).apply("log1p")))
    losses = (target - 1) * miss - target * hit
    losses = losses if weight is None else losses * weight
    return losses if reduction == NONE else losses.mean(None) if reduction == MEAN else losses.sum(None)
