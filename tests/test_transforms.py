"""Compiled functions that are called inside torch.func's transforms, and in forward mode."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from oracle import check_scenario, compiled_variants, leaf
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacfwd, jacrev, jvp, vjp, vmap

import foregrad

pytestmark = pytest.mark.slow


def layer(x, w):
    return (F.layer_norm(x @ w, (3,)).tanh() * x.detach().sum()).cumsum(0)


def total(function):
    return lambda x, w: function(x, w).sin().sum()


def duals(function, x, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x[0], x[1]), w))[:]


def forward_over_reverse(function, x, w):
    w = w.clone().requires_grad_()
    with forward_ad.dual_level():
        loss = total(function)(x[0], forward_ad.make_dual(w, w.detach().cos()))
        return forward_ad.unpack_dual(torch.autograd.grad(loss, w)[0])[:]


def inner_second_derivative(function, x, w):
    def slopes(w):
        return torch.autograd.grad(total(function)(x[0], w), w, create_graph=True)[0].square().sum()

    return grad(slopes)(w)


def backward_after(transformed):
    def run(function, x, w):
        w = w.clone().requires_grad_()
        return (y := transformed(function, x, w)), torch.autograd.grad(y.sin().sum(), w)

    return run


USES = {
    "vmap": lambda f, x, w: vmap(f, (0, None))(x, w),
    "vmap twice": lambda f, x, w: vmap(vmap(f, (1, None)), (None, 0))(x.T, torch.stack([w, -w])),
    "grad": lambda f, x, w: grad(total(f), (0, 1))(x[0], w),
    "grad under no_grad": lambda f, x, w: torch.no_grad()(grad(total(f)))(x[0], w.clone().requires_grad_()),
    "per sample": lambda f, x, w: vmap(grad(total(f), 1), (0, None))(x, w),
    "grad of vmap": lambda f, x, w: grad(total(vmap(f, (0, None))), 1)(x, w),
    "vjp": lambda f, x, w: vjp(f, x[0], w)[1](w[0]),
    "jacrev per sample": lambda f, x, w: vmap(jacrev(f, 1), (0, None))(x, w),
    "jvp": lambda f, x, w: jvp(f, (x[0], w), (x[1], w.cos())),
    "jacfwd": lambda f, x, w: jacfwd(f)(x[0], w),
    "grad of jvp": lambda f, x, w: grad(lambda w: jvp(lambda x: f(x, w), (x[0],), (x[1],))[1].square().sum())(w),
    "duals": duals,
    "second derivative inside grad": inner_second_derivative,
    "backward after vmap": backward_after(lambda f, x, w: vmap(f, (0, None))(x, w)),
    "backward after per sample": backward_after(lambda f, x, w: vmap(grad(total(f), 1), (0, None))(x, w)),
    "backward after jvp": backward_after(lambda f, x, w: jvp(lambda x: f(x, w), (x[0],), (x[1],))[1]),
}


@pytest.mark.parametrize("use", USES)
def test_each_use(use):
    def scenario(wrap):
        function = wrap(layer)
        return [USES[use](function, torch.randn(5, 4), torch.randn(4, 3)) for _ in range(3)]

    with compiled_variants() as variants:
        check_scenario(scenario, "direct", rtol=1e-3, atol=1e-3)
    assert len(variants) == 1


@pytest.mark.parametrize("randomness", ["different", "same"])
def test_per_sample_gradients_of_a_module(randomness):
    def scenario(wrap):
        model = wrap(nn.Sequential(nn.Conv1d(2, 3, 3), nn.Flatten(), nn.Dropout(0.3), nn.ReLU(), nn.Linear(12, 4)))

        def loss(weights, x, label):
            return F.cross_entropy(functional_call(model, weights, x[None]), label[None])

        gradients = vmap(grad(loss), (None, 0, 0), randomness=randomness)
        weights = [{name: torch.randn_like(weight) for name, weight in model.named_parameters()} for _ in range(3)]
        return [gradients(each, torch.randn(7, 2, 6), torch.randint(4, (7,))) for each in weights]

    with compiled_variants() as variants:
        check_scenario(scenario, "direct", rtol=1e-3, atol=1e-4)
    assert len(variants) == 1


def test_dual_tensors_in_a_closure():
    def scenario(wrap):
        held, seen = {}, []
        function = wrap(lambda x: layer(x, held["w"]))
        with forward_ad.dual_level(), torch.no_grad():
            for is_dual in True, False, True:
                held["w"] = forward_ad.make_dual(leaf(4, 3), torch.randn(4, 3)) if is_dual else leaf(4, 3)
                seen.append(forward_ad.unpack_dual(function(torch.randn(4)))[:])
        return seen

    check_scenario(scenario, "direct", rtol=1e-3, atol=1e-3)


def padded(ids, w):
    return F.embedding(ids, w, padding_idx=0).sin().sum()


def asking(ids, w):
    return (w if w.requires_grad and not ids.float().requires_grad else w.detach())[ids].sin().sum()


def enabling(ids, w):
    with torch.enable_grad():
        return w[ids].sin().sum()


@pytest.mark.parametrize("function", [padded, asking, enabling])
def test_what_could_tell_that_weights_have_a_row_for_each_example(function):
    def scenario(wrap):
        compiled = torch.no_grad()(wrap(function)) if function is enabling else wrap(function)
        return vmap(grad(compiled, 1), (0, None))(torch.randint(3, (4, 5)), torch.randn(3, 2))

    check_scenario(scenario, "direct")


def test_a_tensor_that_was_stored_in_an_earlier_transform():
    def scenario(wrap):
        held = {"last": torch.ones(3)}
        function = wrap(lambda x: held.update(last=(y := x.sin() * held["last"]).detach() + 1) or y.sum())
        return [grad(function)(torch.randn(3)) for _ in range(3)]

    check_scenario(scenario, "direct")


@pytest.mark.parametrize("function", [lambda x, w: (y := x * w, y[:2]), lambda x, w: (x * w, w.sin())])
def test_results_that_could_not_stand_alone_run_eagerly(function):
    def loss(function, x, w):
        first, second = function(x, w)
        return (second.mul_(3).sum() if second.shape == (2,) else float(second.sum() > 0)) + first.sum()

    with pytest.warns(foregrad.FallbackWarning):
        run = vmap(grad(loss, 2), (None, 0, None))
        check_scenario(lambda wrap: run(wrap(function), torch.randn(4, 3), torch.randn(3)), "direct", fallback=True)


def test_forward_mode_over_a_backward_runs_eagerly():
    with pytest.warns(foregrad.FallbackWarning, match="dual tensor"):
        check_scenario(lambda wrap: forward_over_reverse(wrap(layer), leaf(2, 4), leaf(4, 3)), "direct", fallback=True)


def test_nested_derivatives_run_eagerly():
    with pytest.warns(foregrad.FallbackWarning, match="nested derivatives"):
        check_scenario(
            lambda wrap: torch.func.hessian(total(wrap(layer)))(leaf(4), leaf(4, 3)), "direct", fallback=True
        )


def test_a_tensor_that_only_autograd_tracks_requires_grad_unless_it_is_an_argument():
    def scenario(wrap):
        w, x = leaf(3), torch.randn(3)
        function = wrap(lambda x, w: (x * w * (2 if w.requires_grad else 1)).sum())
        return grad(lambda x: function(x, w))(x), grad(function)(x, w), grad(lambda x: function(x, w.detach()))(x)

    check_scenario(scenario, "direct")


def test_the_first_call_is_not_kept_alive():
    function, x = foregrad.aot_function(torch.sin, options={"fallback": False}), torch.randn(2, 3)
    vmap(function)(x)
    watched = weakref.ref(x)
    del x
    gc.collect()
    assert watched() is None
