"""Data parallelism, with batches of varying length.

    torchrun --standalone --nproc-per-node 2 examples/distributed/ddp.py

Dynamo splits the graph at DDP's buckets, so each bucket's gradients are sent while the backward goes on.
"""

import torch
import torch.distributed as dist
from common import STRICT, Model, process_group, train_beside_eager
from torch.nn.parallel import DistributedDataParallel


def replicated() -> DistributedDataParallel:
    return DistributedDataParallel(Model(), bucket_cap_mb=2)  # small buckets, since the model is small


if __name__ == "__main__":
    with process_group():
        model = torch.compile(replicated(), backend="foregrad", options=STRICT)
        lengths = [length + dist.get_rank() for length in (17, 24, 9, 40, 31)]
        train_beside_eager(model, replicated(), lengths, seed=dist.get_rank())
