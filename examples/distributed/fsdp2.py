"""Sharded parameters, compiled block by block.

    torchrun --standalone --nproc-per-node 2 examples/distributed/fsdp2.py

FSDP2 gathers a block's parameters in hooks around it, so each block is compiled as if it were not sharded.
"""

import torch.distributed as dist
from common import STRICT, Model, process_group, train_beside_eager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def sharded(compile: bool) -> Model:
    model, mesh = Model(), init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        if compile:
            block.compile(backend="foregrad", options=STRICT)
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


if __name__ == "__main__":
    with process_group():
        train_beside_eager(sharded(compile=True), sharded(compile=False), [17, 17, 24, 33], seed=dist.get_rank())
