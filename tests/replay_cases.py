"""Loops that must give eager's numbers and settle into replays. They run on a GPU, and on a fake of its capture."""

import contextlib
import functools
import threading
from dataclasses import dataclass, field
from unittest import mock

import torch
from oracle import compare, strict
from torch import nn

from foregrad.backends.gpu import replay

CASES = []
STEPS, SETTLED = 10, 7


@dataclass
class Counts:
    calls: int = 0
    replays: int = 0
    captures: int = 0
    replayers: set = field(default_factory=set)

    def reset(self):
        self.calls = self.replays = self.captures = 0

    @property
    def is_settled(self):
        return self.calls == self.replays > 0 and not self.captures

    @property
    def recordings(self):
        return [recording for replayer in self.replayers for recording in replayer.recordings]


@contextlib.contextmanager
def counting():
    counts = Counts()

    def counted(owner, name, count):
        original = getattr(owner, name)

        def call(self, *args):
            setattr(counts, count, getattr(counts, count) + 1)
            counts.replayers.update([self] if owner is replay.Replayer else [])
            return original(self, *args)

        return mock.patch.object(owner, name, call)

    with (
        counted(replay.Replayer, "__call__", "calls"),
        counted(replay.Replayer, "_replay", "replays"),
        counted(replay.Recording, "__init__", "captures"),
    ):
        yield counts


def run(case, device, entry="direct", **tolerance):
    """A case takes the function that compiles, a device and the steps. Gives the counts of the last few steps."""

    def steps():
        for step in range(STEPS):
            if step == SETTLED:
                counts.reset()
            yield step

    torch.compiler.reset()
    torch.manual_seed(0)
    want = case(lambda target: target, device, range(STEPS))
    torch.manual_seed(0)
    with counting() as counts:
        got = case(lambda target: strict(target, entry, cuda_graphs=True), device, steps())
    compare(want, got, **tolerance)
    return counts


def case(function):
    CASES.append(function)
    return function


class Net(nn.Module):
    """It saves more tensors, and has more gradients, than would be cloned."""

    def __init__(self, device, dropout=0.0):
        super().__init__()
        self.layers, self.dropout = nn.ModuleList(nn.Linear(8, 8) for _ in range(6)).to(device), dropout

    def forward(self, x):
        for layer in self.layers:
            x = nn.functional.dropout(layer(x).tanh(), self.dropout)
        return x


def batch(device):
    return torch.randn(4, 8, device=device)


def loss_of(net):
    return lambda x: net(x).square().mean()


def gradients(net):
    return [parameter.grad for parameter in net.parameters()]


def descend(net):
    with torch.no_grad():
        for parameter in net.parameters():
            parameter.sub_(parameter.grad, alpha=0.1)
    net.zero_grad()


@case
def losses_kept_in_a_list(compile, device, steps):
    net, losses = Net(device), []
    step = compile(loss_of(net))
    for _ in steps:
        losses.append(step(batch(device)))
        losses[-1].backward()
        descend(net)
    return losses, [*net.parameters()]


@case
def views_and_storages_kept_from_a_later_step_on(compile, device, steps):
    step, views, storages = compile(lambda x: (x.sin(), x.cos())), [], []
    for number in steps:
        first, second = step(batch(device))
        if number >= 3:
            views.append(first[1:].detach())
            storages.append(second.untyped_storage())
        del first, second
    return views, [torch.empty(0, device=device).set_(storage) for storage in storages]


@case
def accumulated_gradients(compile, device, steps):
    net = Net(device)
    step = compile(loss_of(net))
    for _ in steps:
        for _ in range(3):
            step(batch(device)).backward()
        descend(net)
    return [*net.parameters()]


@case
def gradients_kept_across_steps(compile, device, steps):
    net, previous, changes = Net(device), None, []
    step = compile(loss_of(net))
    for _ in steps:
        step(batch(device)).backward()
        changes += [now - before for now, before in zip(gradients(net), previous or (), strict=False)]
        previous = gradients(net)
        descend(net)
    return changes


@case
def two_forwards_before_their_backwards(compile, device, steps):
    net = Net(device)
    step = compile(loss_of(net))
    for _ in steps:
        first, second = step(batch(device)), step(batch(device))
        first.backward()
        second.backward()
        descend(net)
    return [*net.parameters()]


@case
def retained_graph(compile, device, steps):
    net = Net(device)
    step = compile(loss_of(net))
    for _ in steps:
        loss = step(batch(device))
        loss.backward(retain_graph=True)
        step(batch(device))
        loss.backward()
        descend(net)
    return [*net.parameters()]


@case
def layers_that_share_a_step(compile, device, steps):
    layers = nn.ModuleList(Net(device) for _ in range(3))

    def layer(x, weights):
        for weight, bias in weights:
            x = x + nn.functional.linear(x, weight, bias).tanh()
        return x

    step = compile(layer)
    for _ in steps:
        x = batch(device).requires_grad_() * 1
        for net in layers:
            x = step(x, [(linear.weight, linear.bias) for linear in net.layers])
        x.square().mean().mul(0.01).backward()
        descend(layers)
    return [*layers.parameters()]


@case
def dropout(compile, device, steps):
    net = Net(device, dropout=0.25)
    step = compile(loss_of(net))
    for number in steps:
        if number == 8:
            torch.manual_seed(5)
        step(batch(device)).backward()
        descend(net)
    return [*net.parameters()], batch(device)


@case
def dropout_of_inputs_that_are_not_always_aligned(compile, device, steps):
    step = compile(lambda x: nn.functional.dropout(x, 0.5))
    return [step(torch.randn(65, device=device)[number % 2 :][:64]) for number in steps]


@case
def inputs_that_are_written(compile, device, steps):
    total, norm, seen = torch.zeros(4, 8, device=device), nn.BatchNorm1d(8).to(device), []

    def add(total, x):
        total.mul_(0.5).add_(x)
        return norm(x).sin()

    step = compile(add)
    for _ in steps:
        with torch.no_grad():
            seen += [step(total, batch(device)), total.clone()]
    return seen, [*norm.buffers()]


@case
def state_that_goes_round(compile, device, steps):
    there, back = (compile(lambda *xs, f=f: tuple(map(f, xs))) for f in (torch.sin, torch.cos))
    state = [batch(device) for _ in range(6)]
    for _ in steps:
        for _ in range(3):
            state = back(*there(*state))
    return state


@case
def inputs_with_gaps_offsets_and_broadcasts(compile, device, steps):
    step, data = compile(lambda a, b, c: a * b + c), torch.randn(STEPS, 4, 17, device=device)
    return [step(data[at, :, 1::2], data[at, 0, 3:11].expand(4, 8), data.flatten()[at : at + 8]) for at in steps]


@case
def gradients_that_are_one_tensor_or_the_tangent(compile, device, steps):
    step, kept = compile(lambda a, b, c, d: (a + b).sin() + c + d.t()), []
    for _ in steps:
        leaves = [torch.randn(4, 4, device=device, requires_grad=True) for _ in range(4)]
        step(*leaves).backward(tangent := torch.randn(4, 4, device=device))
        leaves[0].grad.mul_(2)
        kept += [tangent, *(leaf.grad for leaf in leaves)]
    return kept


@case
def outputs_that_share_memory_and_are_written(compile, device, steps):
    def several(x):
        y = x.exp()
        return y[1:], y.t(), y.view(torch.int16)[:, :2] * 0, x[:0] + 1

    step, kept = compile(several), []
    for _ in steps:
        outputs = step(batch(device))
        outputs[0].add_(1)
        kept.append(outputs)
    return kept


@case
def an_output_that_is_resized(compile, device, steps):
    step, seen = compile(lambda x: x.sin()), []
    for number in steps:
        seen.append((y := step(batch(device))).clone())
        if number == 3:
            y.resize_(4096)
        del y
    return seen


@case
def inference_mode_and_then_not(compile, device, steps):
    net, seen = Net(device, dropout=0.25), []
    step = compile(loss_of(net))
    for number in steps:
        with torch.inference_mode() if number < 3 else torch.no_grad():
            seen.append(step(batch(device)))
    return seen


@case
def fresh_threads(compile, device, steps):
    net, losses = Net(device), []
    step = compile(loss_of(net))

    def train():
        losses.append(step(batch(device)))
        losses[-1].backward()
        descend(net)

    for number in steps:
        if number in (0, 1, 8):
            (thread := threading.Thread(target=train)).start()
            thread.join()
        else:
            train()
    return losses, [*net.parameters()]


def _whole_steps(compile, device, steps, zeroes_first, **settings):
    net, seen = Net(device, dropout=0.2), []
    optimizer = torch.optim.AdamW(net.parameters(), 0.01, **settings)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)

    @compile
    def step(x):
        if zeroes_first:
            optimizer.zero_grad()
        (loss := loss_of(net)(x)).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
        if not zeroes_first:
            optimizer.zero_grad()
        return loss.detach()

    for _ in steps:
        seen.append(step(batch(device)))
        scheduler.step()
    return seen, [*net.parameters()], optimizer.state_dict(), gradients(net), torch.rand(3, device=device)


WHOLE_STEPS = {
    "plain": functools.partial(_whole_steps, zeroes_first=False),
    "zeroing first": functools.partial(_whole_steps, zeroes_first=True),
    "fused": functools.partial(_whole_steps, zeroes_first=False, fused=True),
}
