"""A whole training step in each of the ways to run it: clipping, AdamW, and a scheduler."""

import contextlib
import copy
from collections.abc import Callable

import torch
from harness import GRAPHED
from torch import Tensor
from torch.distributions import Distribution
from workloads import Built

LR, DECAY = 1e-4, 0.9999
GPU_WAYS = {
    "uncompiled-fused": "eager, with fused AdamW",
    f"inductor-model{GRAPHED}": "Inductor on the model, with fused AdamW",
    f"inductor{GRAPHED}": "Inductor on the step",
    "foregrad": "aot_function on the step",
    f"foregrad{GRAPHED}": "aot_function on the step, with CUDA graphs",
}
PEERS = {
    "uncompiled": "eager",
    "uncompiled-fused": "eager, with fused AdamW",
    "inductor-model": "Inductor on the model, with fused AdamW",
    "inductor": "Inductor on the step",
}
WAYS = PEERS | {
    "jax": "JAX",
    "foregrad-model": "aot_function on the model, with fused AdamW",
    "foregrad": "aot_function on the step",
}
IN_JAX = "mlp", "ppo"


def make_step(built: Built, way: str, autocast: torch.dtype | None = None) -> Callable[[], Tensor]:
    """On a copy of the model. It gives the loss."""
    model, args = copy.deepcopy(built[0]), tuple(x.detach().requires_grad_(x.requires_grad) for x in built[1])
    parameters, device = [own for own in model.parameters() if own.requires_grad], args[0].device
    compiler, _, part = way.removesuffix(GRAPHED).partition("-")
    is_inductors = (compiler, part) == ("inductor", "")
    lr = torch.tensor(LR, device=device) if is_inductors else LR  # Dynamo would compile again for each new float
    optimizer = torch.optim.AdamW(parameters, lr, fused=bool(part) or None, capturable=is_inductors and args[0].is_cuda)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, DECAY)
    forward = _compiled(model, compiler, way.endswith(GRAPHED)) if part == "model" else model

    def step(*args: Tensor) -> Tensor:
        with torch.autocast(device.type, autocast) if autocast else contextlib.nullcontext():
            loss = forward(*args)
        loss.backward(inputs=parameters if any(x.requires_grad for x in args) else None)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    run = step if part else _compiled(step, compiler, way.endswith(GRAPHED))

    checks_arguments = compiler != "inductor"  # Dynamo turns these checks off for the whole process

    def scheduled() -> Tensor:
        if compiler == "inductor" and args[0].is_cuda:
            torch.compiler.cudagraph_mark_step_begin()
        if Distribution._validate_args != checks_arguments:
            Distribution.set_default_validate_args(checks_arguments)
        loss = run(*args)
        scheduler.step()
        return loss

    return scheduled


def _compiled(function: Callable[..., Tensor], compiler: str, replays: bool) -> Callable[..., Tensor]:
    if compiler == "inductor":
        return torch.compile(function, mode="reduce-overhead" if replays else None, dynamic=False)
    if compiler == "foregrad":
        import foregrad  # gpu_check.py reads this file where the package is not installed

        return foregrad.aot_function(function, options={"fallback": False, "cuda_graphs": replays})
    return function
