"""Each block's matrices are split among the ranks, as DTensors.

    torchrun --standalone --nproc-per-node 2 examples/distributed/tensor_parallel.py

The collectives that DTensor needs become part of the compiled forward and backward.
"""

import torch
import torch.distributed as dist
from common import STRICT, Model, process_group, train_beside_eager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def split() -> Model:
    model, mesh = Model(), init_device_mesh("cpu", (dist.get_world_size(),))
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    for block in model.blocks:
        parallelize_module(block, mesh, plan | {"mix": RowwiseParallel(), "down": RowwiseParallel()})
    return model


if __name__ == "__main__":
    with process_group():
        model = torch.compile(split(), backend="foregrad", options=STRICT)
        train_beside_eager(model, split(), [17, 17, 24, 33], seed=0)  # every rank sees the same batch
