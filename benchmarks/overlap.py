"""How much of DDP's communication a step hides behind its backward.

One process trains a deep MLP. In place of each all-reduce, a thread that stands for the link sleeps for as long as the
bucket would take, at a speed at which all buckets take --share of the step. The hidden part is what that does not add.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import foregrad


class Link:
    def __init__(self) -> None:
        self.seconds_per_byte, self.thread = 0.0, ThreadPoolExecutor(1)

    def all_reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        future, buffer = torch.futures.Future[Tensor](), bucket.buffer()
        self.thread.submit(lambda: (time.sleep(buffer.nbytes * self.seconds_per_byte), future.set_result(buffer)))
        return future


def make_step(model: nn.Module, link: Link, wrap: Callable[[Any], Any]) -> Callable[[Tensor], Tensor]:
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1)
    ddp.register_comm_hook(link, Link.all_reduce)
    optimizer = torch.optim.SGD(ddp.parameters(), 1e-3)

    def step(x: Tensor) -> Tensor:
        (loss := ddp(x).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return wrap(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=0.4)
    parser.add_argument("--rounds", type=int, default=15)
    options, link, x = parser.parse_args(), Link(), torch.randn(2048, 512)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(512, 512), nn.LayerNorm(512), nn.GELU())))
    ways = {"eager": lambda step: step, "foregrad": lambda step: foregrad.compile(step, fullgraph=True)}
    for name, wrap in ways.items():
        step = make_step(model, link, wrap)

        def seconds(communication: float, step: Any = step) -> float:
            link.seconds_per_byte = communication / sum(weight.nbytes for weight in model.parameters())
            start = time.perf_counter()
            step(x)
            return time.perf_counter() - start

        alone = min(seconds(0) for _ in range(5))
        added = statistics.median(seconds(options.share * alone) - seconds(0) for _ in range(options.rounds))
        print(f"{name}: a step takes {1e3 * alone:.0f} ms, and hides {1 - added / (options.share * alone):.0%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
