"""A last layer multiplies only the rows that are read."""

import random

import pytest
import torch
import torch.nn.functional as F
from oracle import compare, compiled_graphs, leaf, sampled, strict
from torch import nn

from foregrad.backends.cpu.library import matmul
from foregrad.ir.types import FLOAT32
from foregrad.passes.dead_rows import masking

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not matmul.beats_aten(FLOAT32), reason="ATen's matmuls skip no rows"),
]
BATCH, LENGTH, WIDTH = 4, 24, 32


@pytest.fixture(autouse=True)
def small_layers(monkeypatch):
    monkeypatch.setattr(masking, "MIN_ROWS", 2)
    monkeypatch.setattr(masking, "MIN_WORK", 1 << 16)
    monkeypatch.setattr(matmul, "SMALL_WORK", 1 << 10)


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.norm = kind, nn.RMSNorm(WIDTH, 1e-6) if kind == "gated" else nn.LayerNorm(WIDTH)
        self.out, self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)
        self.gate = nn.Linear(WIDTH, 64, bias=False) if kind == "gated" else None

    def forward(self, x):
        x = x + F.dropout(self.out(x.cumsum(1)), 0.1)
        inner = self.up(normal := self.norm(x))
        inner = F.silu(self.gate(normal)) * inner if self.gate else getattr(F, self.kind)(inner)
        return self.norm(x + self.down(inner))


READERS = {
    "first": lambda hidden, labels: hidden[:, 0].sin().sum(),
    "last": lambda hidden, labels: hidden[:, -1, :].sin().sum(),
    "some": lambda hidden, labels: hidden[:, 2:12:3].sin().sum(),
    "indexed": lambda hidden, labels: hidden[torch.arange(len(labels)), labels.argmax(1)].sin().sum(),
    "labelled": lambda hidden, labels: F.cross_entropy(hidden.flatten(0, 1), labels.flatten(), reduction="sum"),
}


def inputs_for(length=LENGTH):
    labels = torch.randint(WIDTH, (BATCH, length)).masked_fill(torch.rand(BATCH, length) < 0.7, -100)
    return leaf(BATCH, length, WIDTH), labels


def observe(function, block, x, labels):
    torch.manual_seed(0)
    loss = function(x, labels)
    return loss, torch.autograd.grad(loss, [x, *block.parameters()])


def skipping(graphs):
    return sum(
        call.origin.has_zero_rows for graph in graphs for call in graph.calls if getattr(call, "op", "") == "prim.dot"
    )


def check(block, function, expected, lengths=(LENGTH,), tolerance=1e-4, **settings):
    with compiled_graphs() as graphs:
        compiled = strict(function, **settings)
        for inputs in map(inputs_for, lengths):
            compare(*(observe(run, block, *inputs) for run in (function, compiled)), rtol=tolerance, atol=tolerance)
    assert skipping(graphs) == expected


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", ["gelu", "gated"])
def test_only_live_rows_are_multiplied(kind, reader):
    block = Block(kind)
    check(block, lambda x, labels: READERS[reader](block(x), labels), 3 + (kind == "gated"))


@pytest.mark.parametrize("reader", sampled(["first", "last", "indexed", "labelled"], 2))
@pytest.mark.parametrize("entry", ["direct", "dynamo"])
def test_with_sizes_that_vary(reader, entry):
    block = Block("relu")
    check(block, lambda x, labels: READERS[reader](block(x), labels), 3, (23, 31), entry=entry, dynamic=True)


def test_under_autocast():
    def function(x, labels):
        with torch.autocast("cpu"):
            return block(x)[:, 0].float().sin().mean()

    check(block := Block("gelu"), function, 3 * matmul.beats_aten(FLOAT32._replace(name="bfloat16")), tolerance=2e-2)


@pytest.mark.parametrize("kind", ["gelu", "gated", "tanh"])
def test_what_is_not_finite_in_a_dead_row_spreads_as_in_eager(kind):
    def function(x, labels):
        return block(x)[:, 0].sum()

    block, choose = Block(kind), random.Random(kind).choice
    compiled, clean = strict(function), {name: tensor.clone() for name, tensor in block.state_dict().items()}
    for _ in range(30):
        block.load_state_dict(clean)
        x, labels = inputs_for()
        poisoned = choose([x[:, 1:], *block.parameters()]).detach()
        poisoned[tuple(choose(range(size)) for size in poisoned.shape)] = choose([torch.nan, torch.inf, -torch.inf])
        want, got = (observe(run, block, x, labels) for run in (function, compiled))
        compare(*([result.isfinite() for result in (loss, *gradients)] for loss, gradients in (want, got)))


def test_a_dead_row_that_overflows_only_inside_the_layer():
    def function(x, labels):
        return block.down(block.up(x).relu())[:, 0].sum()

    block, (x, labels) = Block("relu"), inputs_for()
    x.detach()[1, 5], block.up.weight.detach()[3] = 1e20, 1e20
    block.out = block.norm = None
    want, got = (observe(run, block, x, labels)[1] for run in (function, strict(function)))
    assert want[-2].isnan().any()
    compare([gradient.isnan() for gradient in want], [gradient.isnan() for gradient in got])


class Peeks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        ctx.save_for_backward(hidden)
        return hidden[:, 0].clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient[:, None] * ctx.saved_tensors[0]


def straight_through(hidden, labels):
    first = hidden[:, 0].sin().sum()
    hidden.data.copy_(labels[..., None] / 100)
    return first + hidden.sum()


def with_noise(hidden, labels):
    hidden.register_hook(lambda gradient: gradient + 0.5)
    return hidden[:, 0].sin().sum()


@pytest.mark.parametrize(
    "reader",
    [
        straight_through,
        with_noise,
        lambda hidden, labels: Peeks.apply(hidden).sum(),
        lambda hidden, labels: hidden[:, 0].sin().sum() + hidden[:, 1].sin().sum(),
        lambda hidden, labels: hidden[:, 0].sin().sum() + (hidden.view(torch.int32) >> 28).sum() / 100,
        lambda hidden, labels: hidden[torch.where(labels > 9)].sin().sum(),
        lambda hidden, labels: hidden[:, (labels > 25).sum().item() % 5 + 2].sin().sum(),
        lambda hidden, labels: hidden[..., :3].sin().sum(),
        lambda hidden, labels: hidden[:, 0].sin().sum() + hidden.detach().max(),
        lambda hidden, labels: hidden.log_softmax(1)[:, 0].sin().sum(),
        lambda hidden, labels: hidden[torch.arange(BATCH), hidden[..., 0].argmax(1)].sin().sum(),
    ],
)
def test_rows_that_matter_in_other_ways_are_kept(reader):
    block = Block("gelu")
    check(block, lambda x, labels: reader(block(x), labels), 0)


def test_a_second_derivative():
    def scenario(function):
        torch.manual_seed(0)
        x, _ = inputs_for()
        (slope,) = torch.autograd.grad(function(x), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *block.parameters()])

    def function(x):
        return block(x)[:, 3].sin().sum()

    block = Block("gated")
    with compiled_graphs() as graphs:
        compare(scenario(function), scenario(strict(function)), rtol=1e-3, atol=1e-3)
    assert skipping(graphs)


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_whole_step(is_hidden):
    def step(x):
        hidden = block(x)
        first = hidden[:, 0].sin().mean()
        (hidden.sin().mean() if is_hidden else first).backward()
        return first.detach()

    def scenario(function):
        torch.manual_seed(0)
        block.zero_grad()
        return function(inputs_for()[0]), [parameter.grad for parameter in block.parameters()]

    block = Block("gelu")
    with compiled_graphs() as graphs:
        compare(scenario(step), scenario(strict(step)))
    assert skipping(graphs) == (0 if is_hidden else 3)
