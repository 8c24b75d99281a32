"""What buckets gain in a whole step that all-reduces each gradient of a narrow MLP by hand.

Start it with `torchrun --standalone --nproc-per-node 2`. The ways take turns.
"""

import math
import statistics
import time
from collections.abc import Callable
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

import foregrad
from foregrad.backends import buckets

ROUNDS = 60


def make_step() -> Callable[[Tensor], None]:
    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU()) for _ in range(8)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step(x: Tensor) -> None:
        model(x).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    dist.init_process_group("gloo")
    x, compiled = torch.randn(256, 128), foregrad.compile(make_step(), fullgraph=True)
    apart = mock.patch.object(buckets, "MIN_BUCKETED", math.inf)(compiled)
    steps = {"eager": make_step(), "foregrad without buckets": apart, "foregrad": compiled}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            start = time.perf_counter()
            step(x)
            seconds[name].append(time.perf_counter() - start)
    for name in steps if dist.get_rank() == 0 else ():
        print(f"{name}: {1e3 * statistics.median(seconds[name]):.1f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
