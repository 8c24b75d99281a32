"""Gives a linear function its derivatives at the innermost level of `torch.func.grad`, `vjp` or `jvp`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch import pyfunctorch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

Linear = Callable[[Sequence[Tensor]], Sequence[Any]]
_functorch: Any = torch._C._functorch
without_dead_wrapper = _functorch.unwrap_if_dead


def in_differentiating_transform() -> bool:
    innermost = _functorch.peek_interpreter_stack()
    return bool(innermost) and innermost.key() in (_functorch.TransformType.Grad, _functorch.TransformType.Jvp)


def call_one_level_down(function: Linear, transposed: Linear, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Unlike a custom Function, this lets the levels below, and autograd itself, record what `function` does."""
    interpreter = pyfunctorch.retrieve_current_functorch_interpreter()
    level = interpreter.level()

    class AtOneLevel(torch.autograd.function._SingleLevelFunction):
        @staticmethod
        def forward(ctx: Any, *given: Tensor) -> Any:
            unwrapped = [_functorch._unwrap_for_grad(tensor, level) for tensor in given]
            with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True), interpreter.lower():
                results = function(unwrapped)
            return tuple(_functorch._wrap_for_grad(result, level) for result in results)

        @staticmethod
        def backward(ctx: Any, *cotangents: Tensor) -> Any:
            return tuple(transposed(cotangents))

        @staticmethod
        def jvp(ctx: Any, *directions: Tensor) -> Any:
            return tuple(call_one_level_down(function, transposed, directions))

    wrapped = [
        tensor if _functorch.maybe_get_level(tensor) == level else _functorch._wrap_for_grad(tensor, level)
        for tensor in tensors
    ]
    with enable_single_level_autograd_function():
        return AtOneLevel.apply(*wrapped)  # type: ignore[attr-defined]
