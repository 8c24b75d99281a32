"""A model reads and writes random Python state, which changes at random between its calls. `make fuzz` runs more."""

import collections
import os
import random
import re
import types

import numpy as np
import pytest
import torch
from oracle import ENTRIES, check_scenario
from torch import nn

SEEDS = range(300 if os.environ.get("FOREGRAD_TEST_FULL") else 6)
NUMBERS = (0.5, -1.5, 2.0, 0.0, 3, 1)
ACTIVATIONS = (torch.sin, torch.tanh, lambda x: x * x)

READS = (
    "x = x * LEVEL",
    "x = x + world.closure()",
    "x = x * self.scale",
    "x = x - self.shift",
    "x = x * world.config.scale if world.config.enabled else x",
    "x = x + getattr(world.config, 'extra', 0)",
    "x = x * world.table['a'] + world.table.get('b', 1)",
    "for item in world.items: x = x + item",
    "x = x * len(world.items)",
    "x = x + sum(world.table.values())",
    "x = x * 2 if 'b' in world.table else x",
    "x = self.activation(x)",
    "x = self.method(x)",
    "x = self.layer(x)",
    "x = self.dropout(x)",
    "x = x + world.tensor",
    "x = x * float(world.array[0])",
    "x = x * world.kind.level",
    "x = x * batch.weight + batch('x')",
    "x = x * random.random()",
    "x = x + float(np.random.rand())",
    "x = x + 1 if random.random() < 0.5 else x",
    "x = x * (self.steps % 3)",
    "x = x + self.last",
)
WRITES = (
    "self.steps += 1",
    "self.scale = self.scale * 0.5 + 1",
    "self.last = x.detach().mean(0)",
    "world.log.append(x.detach())",
    "world.log.append(self.scale)",
    "world.table['a'] = world.table['a'] + 1",
    "world.table['b'] = 2.0",
    "world.config.enabled = not world.config.enabled",
    "world.recent.append(self.steps)",
    "LEVEL = LEVEL + 0.25",
    "batch.seen = x.detach()",
)
CHANGES = (
    "LEVEL = number",
    "world.set_closure(number)",
    "world.closure = lambda number=number: number",
    "model.scale = number",
    "type(model).shift = number",
    "model.shift = number",
    "vars(model).pop('shift', None)",
    "world.config.scale = number",
    "world.config.enabled = not world.config.enabled",
    "world.config.extra = number",
    "vars(world.config).pop('extra', None)",
    "world.config = types.SimpleNamespace(scale=number, enabled=True)",
    "world.table['a'] = number",
    "world.table['b'] = number",
    "world.table.pop('b', None)",
    "world.items.append(number)",
    "world.items[-1:] = []",
    "world.items = [number]",
    "model.activation = activation",
    "model.layer = nn.Linear(3, 3)",
    "model.layer.bias = None",
    "model.layer.weight.requires_grad_(not model.layer.weight.requires_grad)",
    "model.dropout.p = abs(number) / 4",
    "model.train(not model.training)",
    "world.tensor = torch.randn(3)",
    "world.tensor = number",
    "world.array[0] = number",
    "world.kind.level = number",
    "batch.weight = number",
    "batch.x = torch.randn(2, 3)",
    "batch = Batch(torch.randn(2, 3), number)",
    "world.log.clear()",
    "model.steps = 0",
)
# Dynamo does not look for these, whatever the backend.
DIRECT_CHANGES = (
    "type(model).method = lambda self, x, activation=activation: activation(x)",
    "hooks.append(model.layer.register_forward_hook(lambda module, args, out, number=number: out * number))",
    "hooks.append(model.layer.register_forward_pre_hook(lambda module, args: world.log.append(args[0].detach())))",
    "hooks and hooks.pop().remove()",
)

PROGRAM = """
LEVEL, hooks = 1.5, []

class Batch:
    def __init__(self, x, weight):
        self.x, self.weight, self.seen = x, weight, None

    def __call__(self, name):
        return getattr(self, name)

class Model(nn.Module):
    shift = 0.5

    def __init__(self):
        super().__init__()
        self.first, self.layer, self.dropout = nn.Linear(3, 3), nn.Linear(3, 3), nn.Dropout(0.25)
        self.scale, self.steps, self.last, self.activation = 2.0, 0, torch.zeros(3), torch.cos

    def method(self, x):
        return x + 1

    def forward(self, x, batch):
        global LEVEL
        x = self.first(x)
        {body}
        return x.tanh()

def variable(value):
    def assign(new):
        nonlocal value
        value = new

    return lambda: value, assign

world = types.SimpleNamespace(
    config=types.SimpleNamespace(scale=2.0, enabled=True), table=dict(a=0.5), items=[1.0, 2.0], log=[],
    tensor=torch.ones(3), array=np.ones(2), kind=type("Kind", (), dict(level=2.0)), recent=collections.deque(maxlen=2),
)
world.closure, world.set_closure = variable(0.5)
model, batch = Model(), Batch(torch.randn(2, 3), 1.0)
"""


def relevant(changes, body):
    """Most of the changes should touch what the program uses."""
    words = set(re.findall(r"\w{3,}", " ".join(body))) - {"world", "self"}
    return [change for change in changes if words.intersection(re.findall(r"\w+", change))]


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("seed", SEEDS)
def test_state_that_changes_between_calls(seed, entry):
    chooser = random.Random(seed)
    body = chooser.sample(READS, 5) + chooser.sample(WRITES, chooser.randrange(3))
    chooser.shuffle(body)
    changes = CHANGES + DIRECT_CHANGES * (entry == "direct")
    changes += 3 * tuple(relevant(changes, body))
    rounds = [
        [(chooser.choice(changes), chooser.choice(NUMBERS), chooser.choice(ACTIVATIONS)) for _ in range(count)]
        for count in (0, 1, 0, 2, 1, 1, 2)
    ]
    print(*body, *rounds, sep="\n")

    def scenario(wrap):
        scope = {"__name__": "program", "nn": nn, "np": np} | {
            m.__name__: m for m in (collections, random, torch, types)
        }
        exec(PROGRAM.format(body="\n        ".join(body)), scope)
        model, world, seen = scope["model"], scope["world"], []
        run = wrap(model)
        random.seed(seed)
        np.random.seed(seed)
        for changes in rounds:
            for change, scope["number"], scope["activation"] in changes:
                exec(change, scope)
            result = run(torch.randn(2, 3), scope["batch"])
            seen += [result, torch.autograd.grad(result.sum(), model.first.weight), scope["LEVEL"], scope["batch"].seen]
            seen += [model.steps, model.scale, model.last, [*world.log], {**world.table}, [*world.recent]]
        return seen, world.config.enabled, random.random(), np.random.rand()

    check_scenario(scenario, entry)
