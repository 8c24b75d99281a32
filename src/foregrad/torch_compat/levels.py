"""The levels of `torch.func`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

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
    """Gives a linear function its derivatives at the innermost level of `grad`, `vjp` or `jvp`.

    Unlike a custom Function, this lets the levels below, and autograd itself, record what `function` does.
    """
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


# The stack of transforms, and the wrappers that they put around tensors. A level's number is its position, from 1.

VMAP, GRAD, JVP = "Vmap", "Grad", "Jvp"
DUAL = "Dual"  # the level of `forward_ad`, which lies below them all and has no wrappers


class Level(NamedTuple):
    kind: str
    size: int = 0  # of a vmap's batch
    randomness: str = ""
    has_gradients_below: bool = True  # grad mode was on when it began


def current_levels() -> tuple[Level, ...]:
    levels = []
    for interpreter in map(pyfunctorch.coerce_cinterpreter, _functorch.get_interpreter_stack() or ()):
        if (kind := interpreter.key().name) == VMAP:
            levels.append(Level(kind, interpreter.batch_size(), interpreter.randomness()))  # type: ignore[attr-defined]
        else:
            levels.append(Level(kind, has_gradients_below=kind != GRAD or interpreter.prev_grad_mode()))  # type: ignore[attr-defined]
    is_dual = forward_ad._current_level >= 0 and all(level.kind != JVP for level in levels)  # jvp enters it too
    return *[Level(DUAL)] * is_dual, *levels


def current_layers() -> list[Any]:
    """What `with_layers` takes, outermost first."""
    layers = _pop_all()
    _push_all(layers)
    return layers


@contextlib.contextmanager
def with_layers(layers: Sequence[Any]) -> Iterator[None]:
    """Makes these the only transforms."""
    before = _pop_all()
    try:
        _push_all(layers)
        yield
    finally:
        _pop_all()
        _push_all(before)


def _pop_all() -> list[Any]:
    layers = []
    while _functorch.peek_interpreter_stack():
        layers.append(_functorch.pop_dynamic_layer_stack())
    return layers[::-1]


def _push_all(layers: Sequence[Any]) -> None:
    for layer in layers:
        _functorch.push_dynamic_layer_stack(layer)


@contextlib.contextmanager
def entered(level: Level) -> Iterator[None]:
    """A new vmap or jvp like that one."""
    is_vmap = level.kind == VMAP
    _functorch._vmap_increment_nesting(*level[1:3]) if is_vmap else _functorch._jvp_increment_nesting()
    try:
        yield
    finally:
        _functorch._vmap_decrement_nesting() if is_vmap else _functorch._jvp_decrement_nesting()


def with_forward_gradients() -> Any:
    return forward_ad._set_fwd_grad_enabled(True)


number_of = _functorch.maybe_get_level
batched, batch_first = _functorch._add_batch_dim, _functorch._remove_batch_dim
unbatched, wrapped, unwrapped = _functorch._unwrap_batched, _functorch._wrap_for_grad, _functorch._unwrap_for_grad
OneLevelFunction: Any = torch.autograd.function._SingleLevelFunction
allowing_one_level_functions = enable_single_level_autograd_function


def innermost(tensor: Tensor) -> Tensor:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor
