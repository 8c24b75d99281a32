"""A whole training step in each of the ways to run it: clipping, AdamW, and a scheduler outside the step."""

import contextlib
import copy
from collections.abc import Callable

import torch
from harness import GRAPHED
from torch import Tensor
from workloads import Built

WAYS = {
    "uncompiled": "eager, with fused AdamW",
    f"inductor-model{GRAPHED}": "Inductor on the model, with fused AdamW",
    f"inductor{GRAPHED}": "Inductor on the step",
    "foregrad": "aot_function on the step",
    f"foregrad{GRAPHED}": "aot_function on the step, with CUDA graphs",
}


def make_step(built: Built, way: str, autocast: torch.dtype | None = None) -> Callable[[], Tensor]:
    """On a copy of the model. It gives the loss."""
    model, args = copy.deepcopy(built[0]), tuple(x.detach() for x in built[1])
    parameters, device = [*model.parameters()], args[0].device
    is_fused, is_inductors = way == "uncompiled" or "-model" in way, way == f"inductor{GRAPHED}"
    # Dynamo would compile again for each new float.
    lr = torch.tensor(1e-4, device=device) if is_inductors else 1e-4
    optimizer = torch.optim.AdamW(parameters, lr, fused=is_fused or None, capturable=is_inductors and args[0].is_cuda)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    forward = torch.compile(model, mode="reduce-overhead", dynamic=False) if "-model" in way else model

    def step(*args: Tensor) -> Tensor:
        with torch.autocast(device.type, autocast) if autocast else contextlib.nullcontext():
            loss = forward(*args)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    run = torch.compile(step, mode="reduce-overhead", dynamic=False) if is_inductors else step
    if way.startswith("foregrad"):
        import foregrad  # gpu_check.py reads WAYS where the package is not installed

        run = foregrad.aot_function(step, options={"fallback": False, "cuda_graphs": way.endswith(GRAPHED)})

    def scheduled() -> Tensor:
        if way.startswith("inductor"):
            torch.compiler.cudagraph_mark_step_begin()
        loss = run(*args)
        scheduler.step()
        return loss

    return scheduled
