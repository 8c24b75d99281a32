"""Runs on each of two ranks: the examples, with a count of what they compile, and scenarios against eager."""

import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from oracle import ENTRIES, check_scenario, compiled_variants, leaf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

EXAMPLES = Path(__file__).parents[1] / "examples" / "distributed"


def run_example(name):
    sys.path.insert(0, str(EXAMPLES))
    with compiled_variants() as variants:
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    print(f"compiled {len(variants)} variants\n", end="")


def opened(tensor):
    return [str(tensor.placements), tensor.shape, tensor.to_local().detach()]


def distributed_inputs_outputs_and_tangents(wrap):
    x = distribute_tensor(torch.randn(6, 4), MESH, [Shard(0)]).requires_grad_()
    w = distribute_tensor(torch.randn(4, 8), MESH, [Replicate()]).requires_grad_()
    y, total = wrap(lambda x, w: ((x @ w).tanh(), x.sum()))(x, w)
    seen = [y, total]
    for placement in (Shard(0), Shard(1), Replicate()):
        tangent = distribute_tensor(torch.randn(6, 8), MESH, [placement])
        seen += torch.autograd.grad(y, (x, w), tangent, retain_graph=True)
    return [*map(opened, seen)]


def a_mesh_as_an_argument(wrap):
    def function(x, mesh):
        return DTensor.from_local(x.sin(), mesh, [Partial()]).redistribute(mesh, [Shard(0)]).to_local() * 2

    x = (torch.randn(4, 3) + dist.get_rank()).requires_grad_()
    y = wrap(function)(x, MESH)
    return y, torch.autograd.grad(y.square().sum(), x)


def functional_collectives(wrap):
    all_gather = getattr(collectives, "all_gather_single", None) or collectives.all_gather_tensor  # its name in 2.11

    def function(x):
        gathered = all_gather(x * (dist.get_rank() + 1), 0, dist.group.WORLD)
        return collectives.all_reduce(gathered.exp(), "sum", dist.group.WORLD) + 1

    x = leaf(2, 3)
    y = wrap(function)(x)
    return y, torch.autograd.grad(y.sum(), x)


def collectives_in_place(wrap):
    def function(x):
        total, largest = x * (dist.get_rank() + 1), x + dist.get_rank()
        dist.all_reduce(total)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        dist.all_reduce(x)
        return total / largest

    x = torch.rand(5)
    return wrap(function)(x), x


def a_result_that_is_still_on_its_way(wrap):
    return wrap(torch.cos)(collectives.all_reduce(torch.rand(100_000), "sum", dist.group.WORLD)) + 0


if sys.argv[1] != "scenarios":
    run_example(sys.argv[1])
else:
    dist.init_process_group("gloo")
    MESH = init_device_mesh("cpu", (2,))
    for scenario in (
        distributed_inputs_outputs_and_tangents,
        a_mesh_as_an_argument,
        functional_collectives,
        collectives_in_place,
        a_result_that_is_still_on_its_way,
    ):
        for entry in ENTRIES:
            check_scenario(scenario, entry)
    dist.barrier()
    dist.destroy_process_group()
