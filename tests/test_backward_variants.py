"""A backward that is recorded after its forward has run finds all that it needs, as eager's does."""

import functools
import os
import random

import pytest
import torch
import torch.nn.functional as F
from oracle import as_eager, check_scenario, compare, directly, everywhere, leaf, outcome, strict
from torch import nn
from torch.autograd import forward_ad, grad
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import foregrad

replayed = functools.partial(checkpoint, use_reentrant=False)


@everywhere
def test_a_checkpoint_updates_a_buffer(wrap):
    norm, x = nn.BatchNorm1d(1), torch.tensor([[0.0], [2.0], [5.0]], requires_grad=True)
    function = wrap(lambda x: replayed(lambda x: norm(x).tanh(), x))
    first, second = function(x), function(x * 2)
    versions = [buffer._version for buffer in norm.buffers()]
    first.sum().backward(retain_graph=True)
    (first * second).sum().backward()
    advanced = [buffer._version > before for buffer, before in zip(norm.buffers(), versions, strict=True)]
    return x.grad, [*norm.buffers()], advanced


@directly
def test_a_replay_overwrites_a_buffer_that_it_does_not_read(wrap):
    layer, x = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)), leaf(2)
    total = wrap(lambda x: replayed(layer, x).sum())(x)
    return [grad(total, x, retain_graph=True) for _ in range(2)], [*layer.buffers()]


@directly
def test_two_differentiable_backwards_reach_a_node_that_only_a_saved_tensor_leads_to(wrap):
    x = leaf(3)
    y = wrap(lambda x: (x * 2).sin_())(x)
    slopes = [grad(y, x, tangent, create_graph=True)[0] for tangent in (torch.randn(3), leaf(3))]
    return grad(sum(slopes).sum(), x)


@directly
def test_a_hook_that_reads_its_closure_only_for_some_tangents(wrap):
    def function(x):
        hidden, first, second = x * 2, x.cumsum(0), x.cumsum(1)
        hidden.register_hook(lambda gradient: gradient * (first if gradient.is_contiguous() else second))
        return hidden.clone()

    y = wrap(function)(x := leaf(2, 2))
    return [grad(y, x, tangent, retain_graph=True) for tangent in (torch.randn(2, 2), torch.randn(2, 2).t())]


@pytest.mark.slow
@directly
def test_a_buffer_is_updated_under_create_graph_and_saved_tensor_hooks(wrap):
    norm, x = nn.BatchNorm1d(2), leaf(3, 2)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        y = wrap(lambda x: replayed(lambda x: norm(x).tanh(), x))(x)
    (slope,) = grad(y.square().sum(), x, create_graph=True)
    return grad(slope.square().sum(), norm.weight), [*norm.buffers()]


def test_a_checkpoint_that_updates_a_buffer_for_two_outputs_runs_eagerly():
    def scenario(wrap):
        norm, x = nn.BatchNorm1d(2), leaf(3, 2)
        first, second = wrap(lambda x: replayed(lambda x: (x.sin(), norm(x).tanh()), x))(x)
        return grad((first * second).sum(), x), [*norm.buffers()]

    with pytest.warns(foregrad.FallbackWarning, match="updates a buffer in a checkpoint"):
        check_scenario(scenario, "direct", fallback=True)


@pytest.mark.slow
@as_eager(entries=["direct"], rtol=1.6e-2, atol=1e-2)
def test_a_replay_leaves_nothing_in_the_cache_of_autocast(wrap):
    layer, x = nn.Linear(4, 4), leaf(3, 4)
    with torch.autocast(x.device.type, torch.bfloat16):
        before = layer(x)
        gradients = grad(wrap(lambda x: replayed(lambda x: layer(x).tanh(), x))(x).sum(), (x, layer.weight))
        return before, gradients, layer(x)


@directly
def test_a_selective_checkpoint_with_another_layout_or_create_graph(wrap):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    x, w = leaf(3, 3), leaf(3, 3)
    function = wrap(lambda x, w: replayed(lambda x: (x @ w).sin(), x, context_fn=contexts))
    return [grad(function(x, w).sum(), (x, w), create_graph=create_graph) for create_graph in (False, True)]


@pytest.mark.slow
@as_eager(entries=["direct", "stored"])
def test_second_derivatives_that_read_more_than_the_first(wrap):
    def function(x):
        shifted = x + 3 * torch.eye(3, dtype=x.dtype)
        return torch.linalg.det(shifted) + torch.linalg.eigvalsh(shifted + shifted.t()).square().sum()

    x = leaf(3, 3, dtype=torch.float64)
    return grad(grad(wrap(function)(x), x, create_graph=True)[0].square().sum(), x)


class Branching(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x + 1)
        ctx.options = {"scale": x + 2}
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        if second is None:
            return first * ctx.saved_tensors[0]
        return first + second if first.is_contiguous() else ctx.options["scale"] * second


class Shifting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * (second + 1).exp()


@everywhere
def test_a_custom_function_makes_something_of_an_absent_tangent(wrap):
    x = leaf(3)
    return grad(wrap(lambda x: Shifting.apply(x))(x)[0].sum(), x)


@directly
def test_a_custom_function_that_reads_its_state_only_for_some_tangents(wrap):
    x = leaf(3)
    first, second = wrap(Branching.apply)(x)
    return grad(first.sum(), x, retain_graph=True), grad(first.sum() + second.sum(), x)


def two_products(x, w, v):
    return x * w, x.clone() * v


@as_eager(entries=["direct", "dynamo", "fx"])
def test_a_clone_protects_a_saved_input(wrap):
    x, w, v = torch.ones(3), leaf(3), leaf(3)
    first, second = wrap(two_products)(x, w, v)
    total = wrap(lambda *inputs: sum(two_products(*inputs)).sum())(x, w, v)
    x.add_(1)
    both = outcome(lambda: grad(total, (w, v), retain_graph=True))
    return grad(second.sum(), v), outcome(first.sum().backward), both, grad(total, v)


@everywhere
def test_one_outputs_backward_recomputes_nothing_from_what_only_another_saves(wrap):
    x, w, v = torch.randn(3), leaf(3), leaf(4, 3)
    y, second = wrap(lambda x, w, v: ((y := (x * w).exp()), (x.cos() + y.detach().sin()) * v))(x, w, v)
    x.add_(1)
    y.detach().add_(1)
    return grad(second.sum(), v)


@as_eager
def test_an_optimizer_step_between_the_gradients_of_two_networks(wrap):
    x, scale, w = torch.randn(16, 4), leaf(4), leaf(16, 4)
    loss = wrap(lambda x, scale, w: ((x * scale * scale).relu() * w).sum())(x, scale, w)
    with torch.no_grad():
        scale.sub_(grad(loss, scale, retain_graph=True)[0])
    return grad(loss, w, retain_graph=True), outcome(lambda: grad(loss, scale))


@as_eager(entries=["direct", "dynamo", "stored"])
def test_a_saved_input_is_changed_through_data(wrap):
    x, w = leaf(3), leaf(3)
    loss = wrap(lambda x, w: (F.silu(x) * w).sin().sum())(x, w)
    x.data.add_(1)
    both = grad(loss, (x, w), retain_graph=True)
    x.detach().add_(1)
    return both, grad(loss, w)


def test_a_large_value_that_cannot_be_computed_again_is_an_error_with_a_way_out():
    x, w = leaf(1 << 15), leaf(1 << 15)
    loss = strict(lambda x, w: (F.silu(x) * w).sum())(x, w)
    x.detach().add_(1)
    with pytest.raises(foregrad.ForegradError, match=r"(?s)test_backward_variants.py:\d+ .*a clone of it"):
        grad(loss, w)


class Remembering(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.scale, None


@as_eager(entries=["direct", "dynamo", "fx", "stored"])
def test_a_tensor_that_is_held_outside_autograd_is_read_as_it_then_is(wrap):
    x, scale = leaf(3), torch.randn(3)
    y = wrap(lambda x, scale: Remembering.apply(x, scale) + x * scale.cos())(x, scale)
    scale.add_(1)
    return grad(y.sum(), x)


@as_eager(entries=["direct", "dynamo", "fx"])
def test_only_the_nodes_that_ran_are_freed(wrap):
    a, b, c = leaf(3), leaf(3), leaf(3)
    loss = wrap(lambda a, b, c: ((a * 2).cumsum(0).sin() + b.cumsum(0).cos() + c.exp()).sum())(a, b, c)
    seen = [grad(loss, a), outcome(lambda: grad(loss, a)), grad(loss, b)]
    return seen, outcome(lambda: grad(loss, b)), grad(loss, c), outcome(loss.backward)


@as_eager
def test_a_penalty_spares_the_layers_that_it_does_not_pass_through(wrap):
    x, w = leaf(2, 3), leaf(3, 3)
    y = wrap(lambda x, w: (x @ w).sum() + w.cumsum(0).sin().sum())(x, w)
    grad(y, x, create_graph=True)[0].square().sum().backward()
    y.backward()
    return x.grad, w.grad


def test_what_is_spared_is_only_what_the_rest_needs():
    a, b = leaf(1000), leaf(3)
    loss = strict(lambda a, b: a.cumsum(0).sin().sum() + b.cumsum(0).sin().sum())(a, b)
    grad(loss, a)
    assert [tensor.shape for tensor in loss.grad_fn.side_channel["spared"].tensors.values()] == [(3,)]


class Layers(nn.Module):
    """A random program of two outputs."""

    def __init__(self, choose):
        super().__init__()
        self.weight, self.linear, self.norm = nn.Parameter(torch.randn(4, 4) / 2), nn.Linear(4, 4), nn.LayerNorm(4)
        self.batch_norms = nn.ModuleList(nn.BatchNorm1d(4) for _ in range(4))
        self.conv = nn.Conv2d(1, 1, 1).requires_grad_(choose.random() < 0.5)
        self.plan = [(choose.sample(sorted(LAYERS), 2), choose.random() < 0.4) for _ in range(choose.randint(1, 4))]
        self.exit = choose.randrange(len(self.plan))

    def forward(self, x):
        states = []
        for position, (names, is_replayed) in enumerate(self.plan):
            block = functools.partial(self.block, position, names)
            states.append(x := replayed(block, x) if is_replayed else block(x))
        return x * 1, states[self.exit] + self.weight.cos()

    def block(self, position, names, x):
        return functools.reduce(lambda x, name: LAYERS[name](self, position, x), names, x)


def _with_a_written_view(net, position, x):
    x = x + 1
    x[1:].sin_()
    return x


LAYERS = {
    "linear": lambda net, position, x: net.linear(x).tanh(),
    "product": lambda net, position, x: x @ net.weight,
    "batch norm": lambda net, position, x: net.batch_norms[position](x).sigmoid(),
    "layer norm": lambda net, position, x: net.norm(x) * x,
    "dropout": lambda net, position, x: F.dropout(x, 0.3),
    "gate": lambda net, position, x: F.silu(x) * net.weight[0],
    "log sigmoid": lambda net, position, x: F.logsigmoid(x + 1),
    "pool": lambda net, position, x: x + F.max_pool2d(net.conv(x[None, None] + 1), 2).sum(),
    "gather": lambda net, position, x: (x + 1).gather(1, torch.tensor([[1, 0, 3, 3]]).expand(4, 4)),
    "attention": lambda net, position, x: ((x[None] @ x[None].mT).softmax(-1) @ x[None])[0],
    "determinant": lambda net, position, x: x * torch.linalg.det(x.tanh() / 8 + torch.eye(4, dtype=x.dtype)),
    "solve": lambda net, position, x: torch.linalg.solve(x.tanh() / 8 + torch.eye(4, dtype=x.dtype), x),
    "written view": _with_a_written_view,
}
TANGENTS = [lambda t: None, lambda t: t, lambda t: t.t(), lambda t: t[0].expand(4, 4), lambda t: t.repeat(1, 2)[:, ::2]]


def random_backwards(seed, wrap):
    choose, seen = random.Random(seed), []
    torch.manual_seed(seed)
    net, x = Layers(choose).double(), leaf(4, 4, dtype=torch.float64)
    function, leaves = wrap(net), [x, *(own for own in net.parameters() if own.requires_grad)]
    calls = [function(x) for _ in range(choose.randint(1, 2))]
    for _ in range(3):
        outputs, wanted = choose.choice(calls), choose.sample(leaves, choose.randint(1, len(leaves)))
        tangents = [choose.choice(TANGENTS[position:])(torch.randn_like(x)) for position in (choose.randint(0, 1), 1)]
        pairs = [pair for pair in zip(outputs, choose.sample(tangents, 2), strict=True) if pair[1] is not None]
        options = {"retain_graph": True, "allow_unused": True}
        roots, seeds = zip(*pairs, strict=True)
        found = grad(roots, wanted, seeds, create_graph=choose.random() < 0.4, **options)
        if again := [own.square().sum() for own in found if own is not None and own.requires_grad]:
            found += grad(sum(again), leaves, materialize_grads=True, **options)
        seen.append([None if own is None else own.detach() for own in found])
    return seen, [*net.buffers()]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(300) if os.environ.get("FOREGRAD_TEST_FULL") else [0, 73])
def test_random_programs_with_random_backwards(seed):
    options = {"memory_budget": "min"} if seed % 4 == 3 else {}
    got = random_backwards(seed, lambda net: strict(net, dynamic=seed % 4 == 2, **options))
    compare(random_backwards(seed, lambda net: net), got, rtol=1e-6, atol=1e-6)


class Boxed(torch.Tensor):
    """It has no `__tensor_flatten__`."""

    @staticmethod
    def __new__(cls, inner):
        boxed = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device)
        boxed.inner = inner
        return boxed

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(Boxed, lambda boxed: boxed.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, Boxed, op(*args, **kwargs))


def sliced(x, w):
    hidden = F.layer_norm(x @ w.t(), [3]).sin()
    hidden[1:, ::2] *= 2
    return torch.fft.rfft(hidden).real + hidden.sum(0)[:2].exp()


@everywhere
def test_tangents_that_no_kernel_can_take(wrap):
    x, w = leaf(3, 4), leaf(3, 4)
    y, (tangent, direction) = wrap(sliced)(x, w), torch.randn(2, 2, 3).mT

    def backward(tangent):
        return grad(y, (x, w), tangent, retain_graph=True)

    with forward_ad.dual_level():
        duals = [[*forward_ad.unpack_dual(own)] for own in backward(forward_ad.make_dual(tangent, direction))]
    pushed = functools.partial(torch.func.jvp, backward, (tangent,))
    batched = torch.vmap(lambda direction: pushed((direction,))[1])(torch.randn(2, 3, 2))
    return duals, [own.inner for own in backward(Boxed(tangent))], pushed((direction,)), batched


@as_eager(entries=["direct"], rtol=1e-9, atol=1e-9)
def test_a_subclass_as_the_tangent_of_a_backward_that_is_differentiated(wrap):
    x, w = leaf(3, 4, dtype=torch.float64), leaf(3, 4, dtype=torch.float64)
    (first,) = grad(wrap(sliced)(x, w), x, Boxed(torch.randn(2, 3, dtype=x.dtype).t()), create_graph=True)
    (second,) = grad(first.square().sum(), w, create_graph=True)
    return [own.inner.detach() for own in (first, second, *grad(second.sum(), x))]


@directly
def test_a_dual_tangent_of_a_backward_that_is_differentiated(wrap):
    x, direction = leaf(3), leaf(3)
    y = wrap(torch.sin)(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.randn(3), direction)
        primal, tangent = forward_ad.unpack_dual(grad(y, x, dual, create_graph=True)[0])
    return primal, tangent, grad((primal * tangent).sum(), (x, direction))


TRANSFORMS = {
    "jvp": lambda backward, tangent: sum(torch.func.jvp(backward, (tangent,), (tangent.cos(),))),
    "grad": lambda backward, tangent: torch.func.grad(lambda given: backward(given).sin().sum())(tangent),
    "vjp": lambda backward, tangent: torch.func.vjp(backward, tangent)[1](tangent.cos())[0],
    "hessian": lambda backward, tangent: torch.func.hessian(lambda given: backward(given).sin().sum())(tangent),
    "unbatched": lambda backward, tangent: torch.func.grad(
        lambda given: torch.vmap(lambda scale: backward(given) * scale)(torch.arange(3.0)).square().sum()
    )(tangent),
    "closure": lambda backward, tangent: torch.func.grad(lambda scale: (backward(tangent) * scale).sum())(tangent),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_tangent_of_torch_func_under_create_graph(name):
    def scenario(wrap):
        x, tangent = leaf(2, dtype=torch.float64), leaf(2, dtype=torch.float64)
        y = wrap(lambda x: x.sin().exp() * x.sum())(x)
        result = TRANSFORMS[name](lambda given: grad(y, x, given, create_graph=True)[0], tangent)
        return result, grad(result.square().sum(), (x, tangent))

    check_scenario(scenario, "direct")


def test_a_tangent_of_torch_func_for_a_hook_under_create_graph_is_an_error_with_a_way_out():
    def function(x):
        (hidden := x.sin()).register_hook(torch.tanh)
        return hidden.cos()

    y = strict(function)(x := leaf(3))
    with pytest.raises(foregrad.ForegradError, match="Leave create_graph out"):
        torch.func.jvp(lambda tangent: grad(y, x, tangent, create_graph=True), (torch.ones(3),), (torch.ones(3),))
