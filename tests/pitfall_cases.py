"""Model-written programs, one for each kind of fault that is easy to make: frozen state, strides, rounding, saves."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

CASES = {}
BROKEN_BY_DYNAMO = {"checkpoint_updates_a_buffer"}


def case(f):
    CASES[f.__name__] = f
    return f


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.temperature = nn.Linear(4, 4), 1.0

    def forward(self, x):
        return (self.layer(x) / self.temperature).softmax(-1)


@case
def float_attribute_is_annealed(wrap):
    """A schedule that sets a float on the module between steps takes effect."""
    model, x, seen = Tempered(), torch.randn(2, 4), []
    run = wrap(model)
    for model.temperature in (1.0, 0.5, 0.1):
        seen.append(run(x))
    return seen


@case
def dropout_rate_is_changed(wrap):
    model, x = nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5)), torch.randn(2, 4)
    run = wrap(model)
    run(x)
    model[1].p = 0.0
    return run(x)


class WarmingUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.steps = nn.Parameter(torch.ones(3)), 0

    def forward(self, x):
        self.steps += 1
        return x * self.scale * min(1.0, self.steps / 4)


@case
def forward_counts_its_steps(wrap):
    model = WarmingUp()
    run = wrap(model)
    return [run(torch.ones(3)) for _ in range(5)], model.steps


@case
def layers_dropped_by_python_random(wrap):
    def f(x):
        for k in range(2, 5):
            if random.random() < 0.5:
                x = x * k
        return x + 0

    random.seed(3)
    run = wrap(f)
    return [run(torch.ones(2)) for _ in range(6)]


@case
def mixup_weight_from_numpy(wrap):
    def f(a, b):
        share = float(np.random.beta(0.4, 0.4))
        return share * a + (1 - share) * b

    np.random.seed(0)
    run = wrap(f)
    return [run(torch.ones(2), torch.zeros(2)) for _ in range(3)]


@case
def forward_hook_collects_activations(wrap):
    model, kept = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), []
    model[0].register_forward_hook(lambda module, args, out: kept.append(out.detach()))
    run = wrap(model)
    for _ in range(3):
        run(torch.randn(2, 4))
    return kept


@case
def inner_grad_calls_the_callers_hook(wrap):
    def f(x):
        (slope,) = torch.autograd.grad(x.pow(3).sum(), x, create_graph=True)
        return slope.sum()

    x = torch.tensor([1.0, 2.0], requires_grad=True)
    x.register_hook(lambda grad: grad.clamp(max=5))
    return wrap(f)(x)


@case
def clone_protects_a_saved_input(wrap):
    """The second product saved a copy, so its backward does not care that x is overwritten."""
    x, w, v = torch.ones(3), torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    _, second = wrap(lambda x, w, v: (x * w, x.clone() * v))(x, w, v)
    x.add_(1)
    second.sum().backward()
    return v.grad


@case
def masked_convolution_leaks_nothing(wrap):
    """With the lower taps zeroed, as in PixelCNN, rows below cannot change a result by even one bit."""
    weight = torch.randn(64, 64, 3, 3)
    weight[:, :, 2] = 0
    weight.requires_grad_()
    x = torch.randn(8, 64, 32, 32)
    y = x.clone()
    y[:, :, 17:] *= 1e4
    run = wrap(lambda x, weight: F.conv2d(x, weight, padding=1).relu())
    return torch.equal(run(x, weight)[:, :, :17], run(y, weight)[:, :, :17])


@case
def one_infinite_pixel_stays_local(wrap):
    weight = torch.rand(64, 64, 3, 3, requires_grad=True)
    x = torch.rand(8, 64, 32, 32)
    x[0, 0, 9, 9] = torch.inf
    out = wrap(lambda x, weight: F.conv2d(x, weight, padding=1) + 1)(x, weight)
    return int(out.isnan().sum()), int(out.isinf().sum())


@case
def bound_rounds_in_bfloat16(wrap):
    """A scalar argument is rounded to 16 bits only where eager rounds it."""
    x = torch.full((64,), 0.9, dtype=torch.bfloat16, requires_grad=True)
    wrap(lambda x: F.hardtanh(x, -0.9, 0.9))(x).sum().backward()
    return x.grad


@case
def strides_of_an_intermediate(wrap):
    img = torch.arange(48.0).view(2, 3, 2, 4).contiguous(memory_format=torch.channels_last)
    return wrap(lambda img: img.roll(1, 0).as_strided((4, 3), (5, 1)) * 1.5)(img)


@case
def checkpoint_updates_a_buffer(wrap):
    norm, x = nn.BatchNorm1d(1), torch.tensor([[0.0], [2.0], [5.0]], requires_grad=True)
    wrap(lambda x: checkpoint(lambda x: norm(x).tanh(), x, use_reentrant=False))(x).sum().backward()
    return x.grad, norm.running_mean


@case
def python_complex_number(wrap):
    angle = torch.randn(4, requires_grad=True)
    wrap(lambda angle: torch.exp(1j * angle))(angle).real.sum().backward()
    return angle.grad


@case
def weight_norm_in_float16(wrap):
    layer = weight_norm(nn.Linear(8, 8)).half()
    out = wrap(layer)(torch.randn(2, 8).half())
    out.sum().backward()
    return out.shape, [bool(p.grad.isfinite().all()) for p in layer.parameters()]


class Switchable(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.adapter, self.enabled = nn.Linear(4, 4), nn.Linear(4, 4), True

    def forward(self, x):
        return self.base(x) + self.adapter(x) if self.enabled else self.base(x)


@case
def adapter_is_switched_off_and_on(wrap):
    """What peft's disable_adapter does for DPO's reference pass."""
    model, x, seen = Switchable(), torch.ones(1, 4), []
    run = wrap(model)
    for model.enabled in (True, False, True):
        seen.append(run(x))
    return seen


class Graph:
    """Callable, as PyTorch Geometric's Data is."""

    def __init__(self, x):
        self.x = x

    def __call__(self, name):
        return getattr(self, name)


@case
def field_of_an_argument_is_replaced(wrap):
    graph, run = Graph(x=torch.ones(3)), wrap(lambda graph: graph.x.sum())
    before = run(graph)
    graph.x = torch.zeros(3)
    return before, run(graph)
