"""How much of its communication a step hides behind its computation, under DDP and under FSDP2.

One process trains a deep MLP. In place of each collective, a thread that stands for the link sleeps
for as long as its bytes would take, at a speed at which all of them take --share of the step. The hidden part is what
that does not add.
"""

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (it registers the backend "fake")

import foregrad
from foregrad.torch_compat import fsdp


class Link:
    def __init__(self) -> None:
        self.seconds_per_byte, self.bytes, self.thread = 0.0, 0, ThreadPoolExecutor(1)

    def send(self, count: int) -> Future[None]:
        self.bytes += count
        return self.thread.submit(time.sleep, count * self.seconds_per_byte)

    def all_reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        future, buffer = torch.futures.Future[Tensor](), bucket.buffer()
        self.send(buffer.nbytes).add_done_callback(lambda _: future.set_result(buffer))
        return future

    def carrying(self, collective: Callable[..., Any]) -> Callable[..., Any]:
        """In place of an all-gather or a reduce-scatter."""

        @functools.wraps(collective)
        def call(output: Tensor, input: Tensor, async_op: bool = False, **_: Any) -> Any:
            shard = min(output.numel(), input.numel())
            output.view(-1, shard).copy_(input[:shard].clone())
            work = SimpleNamespace(wait=self.send(2 * shard * input.itemsize).result)
            return work if async_op else work.wait()

        return call


def with_ddp(model: nn.Module, link: Link, is_compiled: bool) -> Callable[[Tensor], Tensor]:
    ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    ddp.register_comm_hook(link, Link.all_reduce)
    return foregrad.compile(step_of(ddp), fullgraph=True) if is_compiled else step_of(ddp)


def with_fsdp2(model: Any, link: Link, is_compiled: bool) -> Callable[[Tensor], Tensor]:
    """It overlaps by streams, and so on a CPU eager does not."""
    for module in (*model, model):
        fully_shard(module)
    return step_of(foregrad.compile(model, fullgraph=True) if is_compiled else model)


def step_of(model: nn.Module) -> Callable[[Tensor], Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step(x: Tensor) -> Tensor:
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure(step: Callable[[Tensor], Tensor], link: Link, share: float, rounds: int) -> tuple[float, float]:
    """A step's seconds with no latency, and the part of the latency that it hides."""
    x = torch.randn(2048, 512)

    def seconds(communication: float) -> float:
        link.seconds_per_byte, link.bytes = communication and communication / link.bytes, 0
        start = time.perf_counter()
        step(x)
        return time.perf_counter() - start

    alone = min(seconds(0) for _ in range(5))
    return alone, 1 - statistics.median(seconds(share * alone) - seconds(0) for _ in range(rounds)) / (share * alone)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=0.4)
    parser.add_argument("--rounds", type=int, default=15)
    options, link = parser.parse_args(), Link()
    model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512), nn.GELU()) for _ in range(16)))
    for collective in fsdp.collectives():
        setattr(dist, collective.__name__, link.carrying(collective))
    for kind, make_step, backend, ranks in ("DDP", with_ddp, "gloo", 1), ("FSDP2", with_fsdp2, "fake", 2):
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=ranks)
        for name in "eager", "foregrad":
            step = make_step(copy.deepcopy(model), link, name == "foregrad")
            alone, hidden = measure(step, link, options.share, options.rounds)
            print(f"{kind}, {name}: a step takes {1e3 * alone:.0f} ms, and hides {hidden:.0%}")
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
