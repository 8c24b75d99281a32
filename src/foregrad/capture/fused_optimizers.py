"""The kernels behind `fused=True`, in plain operators. Those fuse with the gradients, and take numbers that vary."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad.ir import sizes
from foregrad.symbolic import from_torch, to_torch
from foregrad.torch_compat import FUSED_OPTIMIZERS

Tensors = Sequence[Tensor]


def _apply(
    rule: Callable[..., Sequence[Any]],
    rows: Iterable[Sequence[Any]],
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """A row is a gradient, a parameter and its state. From those the rule gives the last ones' new contents."""
    with torch.no_grad():
        for row in rows:
            wide = torch.promote_types(row[0].dtype, torch.float32)
            rest = (item if item is None else item.to(wide) for item in row[1:])
            gradient = row[0].to(wide) if grad_scale is None else row[0].to(wide) / grad_scale.reshape(())
            contents = None if grad_scale is None else gradient, *rule(-gradient if maximize else gradient, *rest)
            for target, new in zip(row, contents, strict=False):
                if new is not None:
                    target.copy_(new if found_inf is None else torch.where(found_inf.reshape(()) == 1, target, new))


def _correction(beta: Any, step: Tensor) -> Tensor:
    """1 - beta**step, in a form that keeps its digits in float32."""
    if not beta > 0:
        return 1 - beta**step
    return -torch.expm1(step * to_torch(sizes.apply("math.log({})", float, from_torch(beta))))


def _adam(
    is_decoupled: bool,
    parameters: Tensors,
    gradients: Tensors,
    means: Tensors,
    squares: Tensors,
    highest: Tensors,
    steps: Tensors,
    *,
    lr: Any,
    beta1: Any,
    beta2: Any,
    weight_decay: Any,
    eps: Any,
    amsgrad: bool,
    **rest: Any,
) -> None:
    def rule(gradient: Tensor, parameter: Tensor, mean: Tensor, square: Tensor, most: Any, step: Tensor) -> Any:
        if weight_decay != 0 and is_decoupled:
            parameter = parameter * (1 - lr * weight_decay)
        elif weight_decay != 0:
            gradient = gradient + parameter * weight_decay
        mean, square = mean * beta1 + gradient * (1 - beta1), square * beta2 + gradient * gradient * (1 - beta2)
        most = torch.maximum(most, square) if amsgrad else None
        spread = (most if amsgrad else square).sqrt() / _correction(beta2, step).sqrt() + eps
        return parameter - mean * (lr / _correction(beta1, step)) / spread, mean, square, most

    maxima = highest if amsgrad else itertools.repeat(None)
    _apply(rule, zip(gradients, parameters, means, squares, maxima, steps, strict=False), **rest)


def _sgd(
    parameters: Tensors,
    gradients: Tensors,
    velocities: Tensors,
    *,
    weight_decay: Any,
    momentum: Any,
    lr: Any,
    dampening: Any,
    nesterov: bool,
    is_first_step: bool,
    **rest: Any,
) -> None:
    def rule(gradient: Tensor, parameter: Tensor, velocity: Any) -> Any:
        gradient = gradient + parameter * weight_decay if weight_decay != 0 else gradient
        if velocity is not None:
            velocity = gradient if is_first_step else velocity * momentum + gradient * (1 - dampening)
            gradient = gradient + velocity * momentum if nesterov else velocity
        return parameter - gradient * lr, velocity

    _apply(rule, zip(gradients, parameters, velocities or itertools.repeat(None), strict=False), **rest)


def _adagrad(
    parameters: Tensors,
    gradients: Tensors,
    sums: Tensors,
    steps: Tensors,
    *,
    lr: Any,
    lr_decay: Any,
    weight_decay: Any,
    eps: Any,
    **rest: Any,
) -> None:
    def rule(gradient: Tensor, parameter: Tensor, total: Tensor, step: Tensor) -> Any:
        gradient = gradient + parameter * weight_decay if weight_decay != 0 else gradient
        total = total + gradient * gradient
        return parameter - gradient * (lr / (1 + (step - 1) * lr_decay)) / (total.sqrt() + eps), total

    _apply(rule, zip(gradients, parameters, sums, steps, strict=True), **rest)


_BY_NAME: dict[str, Any] = {"sgd": _sgd, "adagrad": _adagrad}
_BY_NAME |= {"adam": functools.partial(_adam, False), "adamw": functools.partial(_adam, True)}
UNFUSED: dict[Any, Callable[..., None]] = {FUSED_OPTIMIZERS[name]: plain for name, plain in _BY_NAME.items()}
