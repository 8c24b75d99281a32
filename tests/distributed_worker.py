"""Runs on each of two ranks: the examples, with a count of what they compile, and scenarios against eager."""

import copy
import functools
import itertools
import os
import re
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from oracle import ENTRIES, check_scenario, compare, compiled_graphs, compiled_variants, leaf, strict
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import foregrad
from foregrad import pipeline, torch_compat
from foregrad.capture import data_parallel
from foregrad.ir.schedule import name_of
from foregrad.native import disk

EXAMPLES = Path(__file__).parents[1] / "examples" / "distributed"

disk._patience = 300  # or on a busy machine a rank would give up waiting for the other's build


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


def dtensors_of_varying_size(function):
    """Seven rows make unequal shards, whose sizes cannot vary."""
    torch.manual_seed(0)
    w, seen = distribute_tensor(torch.randn(4, 8), MESH, [Replicate()]).requires_grad_(), []
    for rows in (4, 6, 10, 7, 12):
        y = function(x := distribute_tensor(torch.randn(rows, 4), MESH, [Shard(0)]).requires_grad_(), w)
        for placement in (Shard(0), Shard(1)):
            tangent = distribute_tensor(torch.randn(rows, 8), MESH, [placement])
            seen += [y, *torch.autograd.grad(y, (x, w), tangent, retain_graph=True)]
    return [*map(opened, seen)]


def operands_that_must_be_gathered(wrap):
    torch.manual_seed(0)
    function, seen = wrap(lambda x, w: x @ w), []
    for rows in (4, 6, 10, 12):
        x, w = (distribute_tensor(torch.randn(count, 8), MESH, [Shard(1)]).requires_grad_() for count in (rows, 8))
        seen += [y := function(x, w), *torch.autograd.grad(y, (x, w), y.detach())]
    return [*map(opened, seen)]


def your_compiler_sees_each_wait():
    with compiled_graphs() as graphs:
        check_scenario(operands_that_must_be_gathered, "fx")
    modules = [graph for graph in graphs if isinstance(graph, torch.fx.GraphModule)]
    calls = [node for module in modules for node in module.graph.nodes if "c10d" in str(node.target)]
    starts = [node for node in calls if "wait" not in str(node.target)]
    assert starts and all(["wait" in str(user.target) for user in node.users] == [True] for node in starts)


def whole_steps_under_sequence_parallelism(wrap):
    """The norm's gradients are partial sums, and every other step adds to them."""
    torch.manual_seed(0)
    plan = {"0": SequenceParallel(), "1": ColwiseParallel(input_layouts=Shard(1)), "3": RowwiseParallel()}
    model = parallelize_module(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)), MESH, plan)
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []

    @wrap
    def step(x):
        model(x).square().mean().backward()
        optimizer.step()

    torch.manual_seed(dist.get_rank())
    for number in range(4):
        step(torch.randn(2, 3, 4))
        seen += copy.deepcopy([opened(tensor) for each in model.parameters() for tensor in (each, each.grad)])
        if number % 2:
            optimizer.zero_grad()
    return seen


def layer(x, w):
    return (x @ w).tanh()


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


def collectives_overlap_with_other_work():
    def function(x, w):
        work = dist.all_reduce(total := x * (dist.get_rank() + 1), async_op=True)
        busy = F.dropout(x @ w, 0.5) @ w
        late = collectives.all_reduce(x.sin() * dist.get_rank(), "max", dist.group.WORLD)
        work.wait()
        return busy + total + late

    with mock.patch.object(pipeline, "write_program", wraps=pipeline.write_program) as spy:
        check_scenario(
            lambda wrap: wrap(function)(torch.randn(3000, 40) + dist.get_rank(), torch.randn(40, 40) / 9), "direct"
        )
    names = [name for name in map(name_of, spy.call_args.args[0].calls) if re.search("call|c10d|wait|matmul|mm", name)]
    assert [name == "prim.wait" for name in names[-2:]] == [True] * 2 and "all_reduce" in names[1], names
    with pytest.raises(foregrad.ForegradError, match="does not wait"):
        strict(lambda x: dist.all_reduce(x, async_op=True) and x)(torch.ones(2))


def overlap_keeps_within_a_budget():
    """With no memory to spare only the in-place one runs beside the matmuls, since the other would keep its operand."""

    def function(x, w, is_functional):
        total = x.detach().repeat(4, 1).sin()
        if is_functional:
            total = collectives.all_reduce(total, "sum", dist.group.WORLD)
        else:
            dist.all_reduce(total)
        for _ in range(6):
            x = (x @ w).tanh().square()
        return (x * total[: len(x)]).sum()

    def scenario(wrap, *settings):
        x, w = torch.randn(8192, 64) + dist.get_rank(), (torch.randn(64, 64) / 8).requires_grad_()
        return torch.autograd.grad(wrap(function)(x, w, *settings), w)

    for budget, is_functional in itertools.product(("min", "1GiB"), (False, True)):
        torch.manual_seed(0)
        want = scenario(lambda function: function, is_functional)
        torch.manual_seed(0)
        with compiled_variants() as variants:
            compare(
                want, scenario(functools.partial(strict, memory_budget=budget), is_functional), rtol=1e-3, atol=1e-3
            )
        plan = variants[0].made_from[1]
        is_waited_for_later = any("finished(work" in line for line in plan.programs[0].lines)
        assert is_waited_for_later == (budget != "min" or not is_functional), (budget, is_functional)
        assert (plan.memory is not None) == (budget == "min")


def a_result_that_is_still_on_its_way(wrap):
    return wrap(torch.cos)(collectives.all_reduce(torch.rand(100_000), "sum", dist.group.WORLD)) + 0


def whole_steps_under_ddp(wrap, has_hook=False, has_inner_backward=True):
    torch.manual_seed(0)
    layers = nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)
    model, seen = DistributedDataParallel(nn.Sequential(*layers), gradient_as_bucket_view=has_hook), []
    if has_hook:
        model.register_comm_hook(None, default_hooks.allreduce_hook)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    forward = model if has_inner_backward else wrap(model)

    def step(x):
        with model.no_sync():
            forward(x[:4]).square().mean().backward()
        (loss := forward(x[4:]).sin().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    compiled = wrap(step) if has_inner_backward else step
    torch.manual_seed(dist.get_rank())
    for number in range(50):
        is_eager = number == 5 and dist.get_rank() == 1  # as if it alone had fallen back
        seen += [(step if is_eager else compiled)(torch.randn(8, 5)), copy.deepcopy(model.state_dict())]
    return seen


def small_all_reduces_share_a_message(entry, is_functional):
    """Rank 1 then runs eagerly, and then takes a branch that cuts the run in two."""

    def function(tensors, is_cut):
        results = [tensor * (dist.get_rank() + 2) for tensor in tensors]
        for at, tensor in enumerate(results):
            tensor = tensor + 0 * (results[4] @ results[4]) if is_cut and at == 5 else tensor
            if is_functional:
                results[at] = collectives.all_reduce(tensor, "max" if at == 3 else "sum", dist.group.WORLD)
            else:
                dist.all_reduce(tensor, dist.ReduceOp.MAX if at == 3 else dist.ReduceOp.SUM)
                results[at] = tensor
        return [result / 2 for result in results]

    torch.manual_seed(dist.get_rank())
    tensors = [*map(torch.randn, (3, (2, 3), 100_000, 4, 5, 6, (), 7, 8, 9)), torch.arange(3)]
    tensors += [torch.randn(2, 3).t()] * is_functional
    compiled, is_second, store = strict(function, entry), dist.get_rank() == 1, dist.group.WORLD.get_group_store()
    want, counts = function(tensors, False), []
    for call, is_cut in (compiled, False), (function if is_second else compiled, False), (compiled, is_second):
        before = torch_compat.collectives_so_far(dist.group.WORLD)
        compare(want, call(tensors, is_cut))
        counts.append(torch_compat.collectives_so_far(dist.group.WORLD) - before)
    assert counts == [5, len(tensors), len(tensors)], counts
    dist.barrier()
    assert not [key for key in getattr(store, "list_keys", list)() if "foregrad" in key]


def groups_in_another_order_on_each_rank(wrap):
    groups = [dist.new_group([0, 1]) for _ in range(2)]

    def function(x):
        order = groups[:: 1 - 2 * dist.get_rank()]
        totals = {group: [collectives.all_reduce(x * n, "sum", group) for n in range(2, 7)] for group in order}
        return [total + 1 for group in groups for total in totals[group]]

    return wrap(function)(torch.randn(3))


class SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient


def collectives_in_a_backward(wrap):
    warnings.filterwarnings("ignore", "torch.distributed.nn.functional", FutureWarning)

    def function(x):
        (y := x.exp()).register_hook(lambda gradient: differentiable.all_reduce(gradient, dist.ReduceOp.MAX))
        replayed = checkpoint(lambda x: differentiable.all_reduce(x.cos()).sin(), x, use_reentrant=False)
        return SumInBackward.apply(y).sin().sum() + torch.cat(differentiable.all_gather(replayed)).square().sum()

    x = (torch.randn(4, 3) + dist.get_rank()).requires_grad_()
    wrap(lambda x: function(x).backward())(x)
    return (loss := wrap(function)(x)), torch.autograd.grad(loss, x), x.grad


def backwards_of_several_outputs_keep_their_order(wrap):
    """As attention's query does, the first projection leads only to the last output. Rank 1 runs eagerly."""

    def function(*inputs):
        query, key, value = (SumInBackward.apply(x).sin() for x in inputs)
        return key, value, SumInBackward.apply(query * key + value).cos()

    inputs = [(torch.randn(5) + dist.get_rank()).requires_grad_() for _ in range(3)]
    outputs = [wrap(function)(*inputs), function(*inputs)][dist.get_rank()]
    return torch.autograd.grad(outputs[2].sum(), inputs, retain_graph=True), torch.autograd.grad(
        outputs[0].sum(), inputs[1]
    )


def projections_that_are_returned_on_the_way(wrap):
    """As a cache of keys is, under tensor parallelism."""
    torch.manual_seed(0)
    layers = (parallelize_module(nn.Linear(4, 4), MESH, ColwiseParallel()) for _ in range(2))
    query, key, x = *layers, leaf(3, 4)
    outputs = wrap(lambda x: ((keys := key(x)), (query(x) * keys).sum()))(x)
    return outputs, torch.autograd.grad(outputs[1], x)


def a_rank_that_dies_gives_the_other_an_error():
    dist.init_process_group("gloo")
    function = strict(lambda x: collectives.all_reduce(x.sin(), "sum", dist.group.WORLD).cos())
    function(torch.ones(3))
    dist.barrier()
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="onnection"):
            function(torch.ones(3))
    os._exit(0)


if sys.argv[1] == "death":
    a_rank_that_dies_gives_the_other_an_error()
elif sys.argv[1] != "scenarios":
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
    your_compiler_sees_each_wait()
    with compiled_variants() as variants:
        compare(operands_that_must_be_gathered(lambda f: f), operands_that_must_be_gathered(foregrad.compile))
    assert len(variants) < 4, len(variants)
    check_scenario(whole_steps_under_sequence_parallelism, "direct")
    for compiled in (foregrad.compile(layer, options={"fallback": False}), strict(layer, "dynamo")):
        with compiled_variants() as variants:
            compare(dtensors_of_varying_size(layer), dtensors_of_varying_size(compiled))
        assert len(variants) == 3, len(variants)
    collectives_overlap_with_other_work()
    overlap_keeps_within_a_budget()
    for entry, is_functional in itertools.product(("direct", "dynamo"), (False, True)):
        small_all_reduces_share_a_message(entry, is_functional)
    check_scenario(groups_in_another_order_on_each_rank, "direct")
    check_scenario(projections_that_are_returned_on_the_way, "direct")
    check_scenario(collectives_in_a_backward, "direct")
    check_scenario(backwards_of_several_outputs_keep_their_order, "direct")
    data_parallel.MIN_ANNOUNCED_BYTES = 40
    for settings in ({}, {"has_hook": True}, {"has_inner_backward": False}):
        want = whole_steps_under_ddp(lambda function: function, **settings)
        with compiled_variants() as variants:
            compare(want, whole_steps_under_ddp(strict, **settings), rtol=1e-4, atol=1e-5)
        assert len(variants) == 2, len(variants)
    dist.barrier()
    dist.destroy_process_group()
