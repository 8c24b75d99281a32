"""Runs on each rank: each kind of parallelism follows one eager process, through a checkpoint, on changing lengths."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from oracle import compiled_variants
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import foregrad

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "distributed"))
from common import STRICT, VOCABULARY, Model, process_group


def parallel(kind, mesh):
    model = Model()
    if kind == "ddp":
        return foregrad.compile(DistributedDataParallel(model), options=STRICT)
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    for block in model.blocks if kind != "fsdp2" else ():
        parallelize_module(block, mesh["tensor"], plan | {"mix": RowwiseParallel(), "down": RowwiseParallel()})
    if kind == "tensor":
        return foregrad.compile(model, options=STRICT)
    for block in model.blocks:
        if kind == "mixed":
            block.compile(backend="foregrad", options=STRICT)
        fully_shard(block, mesh=mesh["data"])
    fully_shard(model, mesh=mesh["data"])
    model = model if kind == "mixed" else foregrad.compile(model, options=STRICT)
    model.set_requires_gradient_sync(True)
    return model


def train(kind, folder):
    split = {"tensor": dist.get_world_size(), "mixed": 2}.get(kind, 1)
    mesh = init_device_mesh("cpu", (dist.get_world_size() // split, split), mesh_dim_names=("data", "tensor"))
    single, model, data = Model(), parallel(kind, mesh), torch.Generator().manual_seed(0)
    optimizers = [torch.optim.SGD(each.parameters(), 0.05, momentum=0.5) for each in (single, model)]
    for step in range(20):
        if step == 10:
            dcp.save(dict(enumerate(get_state_dict(model, optimizers[1]))), checkpoint_id=folder)
            optimizers[1] = torch.optim.SGD((model := parallel(kind, mesh)).parameters(), 0.05, momentum=0.5)
            dcp.load(state := dict(enumerate(get_state_dict(model, optimizers[1]))), checkpoint_id=folder)
            set_state_dict(model, optimizers[1], model_state_dict=state[0], optim_state_dict=state[1])
        tokens = torch.randint(VOCABULARY, (8, 9 + step % 7), generator=data)
        losses = single(tokens), model(tokens.chunk(mesh["data"].size())[mesh["data"].get_local_rank()])
        for loss, optimizer in zip(losses, optimizers, strict=True):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        dist.all_reduce(mean := losses[1].detach() / dist.get_world_size())
        torch.testing.assert_close(mean, losses[0].detach(), rtol=1e-4, atol=1e-4)


with process_group():
    for kind in "ddp", "fsdp2", "tensor", *["mixed"] * (dist.get_world_size() == 4):
        torch.compiler.reset()
        with compiled_variants() as variants:
            train(kind, Path(sys.argv[1], kind))
        assert 0 < len(variants) <= 4, (kind, len(variants))
