"""Runs on each rank: FSDP2's inner modules in one trace give eager FSDP2's results, by the same collectives."""

import contextlib
import functools
import sys
from unittest import mock

import torch
import torch.distributed as dist
from oracle import compiled_graphs, compiled_variants
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import foregrad
from foregrad.torch_compat import fsdp


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(7), nn.Linear(7, 12), nn.Linear(12, 7)
        self.gain, self.unused = nn.Parameter(torch.rand(1)), nn.Parameter(torch.rand(3))  # one rank has no `gain`
        self.call = lambda function, x: function(x)

    def forward(self, x):
        return x + self.call(lambda x: self.down(self.up(self.norm(x)).tanh()), x) * self.gain


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Embedding(10, 7), nn.ModuleList(Block() for _ in range(3))
        self.call, self.shows_all = lambda block, x: block(x), False

    def forward(self, tokens):
        hidden = [self.embed(tokens)]
        for block in self.blocks:
            hidden.append(self.call(block, hidden[-1]))
        return hidden[-1].float().square().mean(), hidden[1 if self.shows_all else -1]


@contextlib.contextmanager
def collectives():
    """Gives the name and the size of each."""
    seen = []

    def logged(function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            seen.append((function.__name__, next(iter((*args, *kwargs.values()))).numel()))
            return function(*args, **kwargs)

        return call

    with mock.patch.multiple(dist, **{function.__name__: logged(function) for function in fsdp.collectives()}):
        yield seen


def train(prepare, wrap, mesh, between, **options):
    prepare(model := Model())
    for block in model.blocks:
        fully_shard(block, mesh=mesh, **options)
    run, data = wrap(fully_shard(model, mesh=mesh)), torch.Generator().manual_seed(mesh.get_coordinate()[-1])
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1, foreach=False), []
    for step in range(4):
        between(model, step)
        with torch.set_grad_enabled(step != 2):
            loss, _ = run(torch.randint(10, (4, 5 + step), generator=data))
        if loss.requires_grad:
            loss.backward()
        model.reshard()
        seen += [loss, *(None if p.grad is None else p.grad.to_local().clone() for p in model.parameters())]
        optimizer.step()
        optimizer.zero_grad(set_to_none=bool(step))
    return seen


def check(prepare=lambda model: None, is_whole=True, mesh=None, between=lambda *_: None, tolerance=1e-5, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    compiling = functools.partial(foregrad.compile, fullgraph=is_whole, options={"fallback": False})
    torch.compiler.reset()
    with collectives() as calls:
        want = train(prepare, lambda model: model, mesh, between, **options)
        wanted_calls = calls.copy()
        calls.clear()
        with compiled_variants() as variants:  # the last rank stays with FSDP2's hooks
            is_last = dist.get_rank() == dist.get_world_size() - 1
            got = train(prepare, (lambda model: model) if is_last else compiling, mesh, between, **options)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
    assert calls == wanted_calls, (calls, wanted_calls)
    assert is_last or (0 < len(variants) <= 3 if is_whole else variants), len(variants)


def no_gathered_weight_is_saved():
    model = Model()
    for module in (*model.blocks, model):
        fully_shard(module)
    with compiled_graphs() as graphs:
        foregrad.compile(model, fullgraph=True)(torch.zeros(4, 5, dtype=torch.int64))[0].backward()
    shapes = [{*part.type.shape} for part in graphs[0].graph.outputs]
    assert shapes and {7, 12} not in shapes, shapes


def later_changes_to_the_root_count():
    def results(wrap):
        model, seen = Model(), []
        for module in (*model.blocks, model):
            fully_shard(module)
        run, tokens, forward = wrap(model), torch.zeros(4, 5, dtype=torch.int64), model.forward
        run(tokens)[0].backward()
        model.forward = lambda tokens: [2 * forward(tokens)[0]]
        with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module == model)):
            (loss := run(tokens)[0]).backward()
        checkpoint(run, tokens, use_reentrant=False)[0].backward()
        return loss, sum(seen), [p.grad.to_local() for p in model.parameters() if p.grad is not None]

    torch.testing.assert_close(results(foregrad.compile), results(lambda model: model))


def with_adapters(model):
    model.requires_grad_(False)
    for block in model.blocks[::2]:
        block.up.requires_grad_(True)


def with_tied_weights(model):
    model.blocks[1].down.bias = model.blocks[1].norm.bias


def with_an_inner_backward(model):
    def forward(tokens):
        loss, hidden = Model.forward(model, tokens)
        if loss.requires_grad:
            loss.backward()
        return loss.detach(), hidden.detach()

    model.forward = forward


def whole():
    check()
    no_gathered_weight_is_saved()
    check(with_adapters)
    check(with_tied_weights, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32), tolerance=2e-2)


def refused():
    later_changes_to_the_root_count()
    again = functools.partial(checkpoint, use_reentrant=False)
    check(lambda model: setattr(model, "call", again), is_whole=False)
    check(lambda model: setattr(model.blocks[1], "call", again), is_whole=False)
    check(lambda model: setattr(model, "shows_all", True), is_whole=False)
    check(with_an_inner_backward, is_whole=False)
    check(between=lambda model, step: model.set_requires_gradient_sync(step != 1), is_whole=False)


def two_axes():
    def split(model):
        for block in model.blocks:
            parallelize_module(block, mesh["first"], {"up": ColwiseParallel(), "down": RowwiseParallel()})

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("second", "first"))
    check(mesh=mesh)
    check(split, mesh=mesh["second"])


dist.init_process_group("gloo")
globals()[sys.argv[1]]()
dist.barrier()
dist.destroy_process_group()
