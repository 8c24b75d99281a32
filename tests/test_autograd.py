import threading

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    as_eager,
    check_scenario,
    compiled_graphs,
    directly,
    everywhere,
    leaf,
    outcome,
    steps,
    strict,
    without_dynamo,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import foregrad


def two_heads(x, first, second):
    trunk = x.sin()
    return (trunk * first).sum(), (trunk * second).sqrt().sum()


@as_eager
def test_an_unused_output_adds_no_nan_and_calls_no_hook(wrap):
    x, first, second = leaf(3), leaf(3), torch.zeros(3, requires_grad=True)
    called = []
    second.register_hook(called.append)
    wrap(two_heads)(x, first, second)[0].backward()
    return x.grad, first.grad, second.grad, called


@as_eager
def test_independent_outputs_are_differentiated_and_freed_separately(wrap):
    a, b = leaf(3), leaf(3)
    first, second = wrap(lambda a, b: (a.sin().sum(), b.cos().sum()))(a.exp(), b.exp())
    first.backward()
    second.backward()
    return a.grad, b.grad, outcome(first.backward)


@everywhere
def test_hooks_and_retained_gradients_on_logits_beside_their_loss(wrap):
    def model(x, w, y):
        logits = F.linear(x @ w.t(), w.t())
        return F.cross_entropy(logits.flatten(0, 1), y), logits

    w = leaf(5, 4)
    loss, logits = wrap(model)(torch.randn(2, 3, 4), w, torch.randint(4, (6,)))
    logits.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    logits.retain_grad()
    (loss + logits.mean()).backward()
    return logits.grad, w.grad


@everywhere
def test_every_hidden_state_has_its_own_gradient(wrap):
    def layers(x, w):
        states = [x @ w]
        for _ in range(4):
            states.append(states[-1] + (states[-1] @ w).tanh())
        return states

    w = leaf(3, 3)
    states = wrap(layers)(torch.randn(2, 3), w)
    return torch.autograd.grad(states[-1].sum() + states[1].prod(), [*states, w])


@everywhere
def test_unusual_tangents(wrap):
    x = leaf(3, 3)
    first, second = wrap(lambda x: (x.sin(), x * x))(x)
    shared, (zero,) = torch.randn(3, 3), torch.autograd.grad(x.sgn().sum(), x)
    pairs = (
        (shared, shared),
        (x.detach(), shared.t()),
        (torch._neg_view(shared), torch.ones(()).expand(3, 3)),
        (zero, shared),
    )
    return [torch.autograd.grad((first, second), x, pair, retain_graph=True) for pair in pairs]


@without_dynamo
def test_more_tangent_layouts_than_variants(wrap):
    x = leaf(2, 2)
    y = wrap(torch.sin)(x)
    tangents = [torch.randn(2, 2 + gap)[:, :2] for gap in range(20)]
    return [torch.autograd.grad(y, x, tangent, retain_graph=True) for tangent in tangents]


def test_only_the_gradients_asked_for_are_computed():
    x, w = leaf(2, 3), leaf(3, 3)
    with compiled_graphs() as graphs:
        torch.autograd.grad(strict(torch.mm)(x, w), x, torch.ones(2, 3))
    assert steps(graphs[1]) == ["prim.dot"]


@everywhere
def test_saved_tensor_hooks_that_change_the_layout(wrap):
    x, w = leaf(3, 4), leaf(4, 3)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous().double(), lambda t: t.float()):
        loss = wrap(lambda x, w: (x * w).sin().sum())(x.t(), w)
    return torch.autograd.grad(loss, (x, w))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_outside(use_reentrant):
    def gradients(wrap):
        torch.manual_seed(1)
        net, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()), leaf(3, 4)
        checkpoint(wrap(net), x, use_reentrant=use_reentrant).sum().backward()
        return x.grad, net[0].weight.grad

    torch.testing.assert_close(gradients(strict), gradients(lambda net: net))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@everywhere
def test_a_custom_derivative_on_a_view_of_an_input(wrap):
    x = leaf(3)
    whole, part = wrap(lambda x: (Reverse.apply(x), Reverse.apply(x)[1:]))(x)
    return torch.autograd.grad(whole.sum() + 2 * part.sum(), x)


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(w)
        return x * w, x + w

    @staticmethod
    def backward(ctx, product, total):
        return product * ctx.saved_tensors[0] + total + 1, 7 * product + total


@everywhere
def test_a_custom_function_of_a_closure_with_one_output_unused(wrap):
    x, w = leaf(3), leaf(3)
    product, _ = wrap(lambda x: Pair.apply(x * w, w))(x)
    return torch.autograd.grad(product.sum(), (x, w))


@everywhere
def test_a_sparse_gradient_from_two_lookups(wrap):
    table = nn.Embedding(6, 2, sparse=True)
    wrap(lambda a, b: table(a).sum() + table(b).sin().sum())(torch.tensor([1, 2]), torch.tensor([2])).backward()
    return table.weight.grad.is_sparse, table.weight.grad.to_dense()


@as_eager(rtol=1.6e-2, atol=1e-3)  # torch's tolerance for bfloat16, which the gradients pass through
def test_autocast_on_some_calls(wrap):
    net, x, seen = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(4, 8), []
    function = wrap(net)
    for enabled in (True, False, True):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=enabled):
            y = function(x)
        seen.append((y, torch.autograd.grad(y.float().sum(), net[0].weight)))
    return seen


@everywhere
def test_inference_mode_before_and_after_training(wrap):
    net, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), torch.randn(4, 3)
    function = wrap(net)
    with torch.inference_mode():
        before = function(x)
        again = function(before)
    gradient = torch.autograd.grad(function(x).sin().sum(), net[0].weight)
    return before, again, before.is_inference(), gradient, net[1].running_var


@everywhere
def test_grad_mode_turned_on_inside(wrap):
    def function(x):
        with torch.enable_grad():
            return x.sin(), x[1:]

    x = leaf(3)
    with torch.no_grad():
        results = wrap(function)(x)
        still_off = not torch.is_grad_enabled()
    return still_off, torch.autograd.grad(results[0].sum() + results[1].sum(), x)


@directly
def test_parameters_that_are_first_met_inside_a_transform(wrap):
    def function(x):
        slopes = torch.vmap(torch.func.jacrev(net))(x)
        return slopes.square().sum() + torch.func.grad(lambda x: (x @ w).sin().sum())(x).sum()

    net, w = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh()), leaf(3)
    result = wrap(function)(torch.randn(4, 3))
    return result, torch.autograd.grad(result, [w, *net.parameters()])


@everywhere
def test_transforms_inside(wrap):
    def function(x, w):
        per_example = torch.vmap(torch.func.grad(lambda row: (row @ w).tanh().sum()))(x)
        return per_example + torch.func.jvp(lambda t: t.sin() * t, (x,), (torch.ones_like(x),))[1]

    w = leaf(3, 2)
    result = wrap(function)(torch.randn(4, 3), w)
    return result, torch.autograd.grad(result.sum(), w)


@everywhere
def test_vectorized_jacobian_and_hessian(wrap):
    x = torch.randn(3)
    jacobian = torch.autograd.functional.jacobian(wrap(lambda t: t.sin() * t.sum()), x, vectorize=True)
    return jacobian, torch.autograd.functional.hessian(wrap(lambda t: t.sin().prod()), x, vectorize=True)


def test_calls_from_several_threads():
    w = leaf(64, 64)

    def function(x):
        return F.layer_norm(x @ w, (64,)).tanh().sum()

    compiled, inputs, results = strict(function), torch.randn(4, 200, 64), {}

    def work(position):
        results[position] = [torch.autograd.grad(compiled(inputs[position]), w) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(position,)) for position in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for position in range(4):
        want = torch.autograd.grad(function(inputs[position]), w)
        torch.testing.assert_close(results[position], [want] * 10, rtol=1e-4, atol=1e-4)


class Recomputed(torch.autograd.Function):
    """Runs autograd inside its own backward, through formulas that write to their temporaries."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return Recomputed.body(x)

    @staticmethod
    def body(x):
        y = x * 2
        y[1:].mul_(3)
        return y.sin()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(Recomputed.body(x), x, gradient)


@without_dynamo
def test_autograd_inside_a_custom_backward(wrap):
    x = leaf(3)
    return torch.autograd.grad(wrap(Recomputed.apply)(x).sum(), x)


@everywhere
def test_one_checkpoint_that_spans_several_outputs(wrap):
    def block(x):
        early = F.dropout(x, 0.5).sin()
        shared = F.dropout(x.cos(), 0.5).exp()
        return shared, (early * x + shared).sum()

    x = leaf(20)
    shared, total = wrap(lambda x: checkpoint(block, x, use_reentrant=False))(x)
    return torch.autograd.grad(total + shared.sum(), x)


@without_dynamo
def test_anomaly_detection_sees_the_compiled_backward(wrap):
    x = torch.zeros(2, requires_grad=True)
    with torch.autograd.set_detect_anomaly(True):
        return [
            outcome(lambda f=f: torch.autograd.grad(wrap(f)(x).sum(), x)) for f in (torch.sin, lambda t: t.sqrt() * t)
        ]


def _slope(x):
    return torch.autograd.grad(x.pow(3).sum(), x, create_graph=True)[0].sum()


@as_eager(entries=["direct", "fx"])
def test_an_inner_grad_calls_the_hooks_that_its_input_has_at_each_call(wrap):
    function, x, scale, limits, seen = wrap(_slope), leaf(3), leaf(3), [0.5], []

    def hook(gradient):
        seen.append(gradient.detach())
        return gradient.clamp(max=limits[0]) * scale

    results = [function(x)]
    with x.register_hook(hook):
        results += [function(x), function(x)]
        limits[0] = 0.25
        results.append(function(x))
    results.append(function(x))
    return results, seen, torch.autograd.grad(sum(results), (x, scale))


@pytest.mark.parametrize("entry", ["direct", "dynamo"])
def test_or_runs_eagerly(entry):
    def scenario(wrap):
        function, x = wrap(lambda x: _slope(x)), leaf(3)
        if entry == "dynamo":
            before = function(x)
            x.register_hook(lambda gradient: gradient * 2)
        else:
            before = function(x := x * 1)
            x.retain_grad()
        return before, function(x), x.grad

    with torch._dynamo.config.patch(trace_autograd_ops=True), pytest.warns(foregrad.FallbackWarning, match="a hook"):
        check_scenario(scenario, entry, fallback=True)


@everywhere
def test_a_hook_that_only_an_unused_output_leads_to_is_not_called(wrap):
    function, a, b = wrap(lambda a, b: (a.sin(), a * b)), leaf(3), leaf(3)
    function(a, b)[0].sum().backward()
    b.register_hook(lambda gradient: gradient * 2)
    first, second = function(a, b)
    first.sum().backward()
    second.sum().backward()
    return a.grad, b.grad
