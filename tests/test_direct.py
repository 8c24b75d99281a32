"""aot_function and aot_module: what they take and return, and what makes them compile again."""

import copy
import dataclasses
import gc
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from oracle import compare, compiled_graphs, compiled_variants, directly, leaf, strict
from torch import nn

import foregrad

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: float


@directly
def test_nested_arguments_and_results(wrap):
    def function(pair, batch, *, extras):
        return {"sum": Pair(pair.first + extras["bias"][0], None), "batch": Batch(batch.x * batch.scale, 1.0), "n": 3}

    function, seen = wrap(function), []
    for scale in (2.0, 3.0):
        result = function(Pair(leaf(2), "text"), Batch(leaf(2), scale), extras={"bias": [leaf(2)]})
        seen.append((type(result["sum"]).__name__, result["sum"], vars(result["batch"]), result["n"]))
    return seen


@directly
def test_closures_and_modules_get_gradients(wrap):
    w, layer, raw = leaf(3), nn.Linear(3, 3), leaf(3)
    derived, listed = raw * 2, [leaf(3)]
    wrap(lambda x: (layer(x * w) * derived + listed[0]).sum())(torch.randn(3)).backward()
    return w.grad, layer.weight.grad, raw.grad, listed[0].grad


@directly
def test_a_tensor_that_is_both_an_argument_and_in_a_closure(wrap):
    held = [torch.ones(2)]
    function = wrap(lambda x: x + 10 * held[0])
    return function(held[0]), function(torch.zeros(2))


@directly
def test_replaced_parameters_modules_and_closures_are_followed(wrap):
    net, shift, x = nn.Sequential(nn.Linear(2, 2)), torch.zeros(2), torch.ones(2)
    function = wrap(lambda x: net(x) + shift)
    seen = [function(x)]
    net[0].weight = nn.Parameter(torch.ones(2, 2))
    seen.append(function(x))
    net[0] = nn.Tanh()
    seen.append(function(x))
    shift = torch.ones(2)
    seen.append(function(x))
    net = nn.Sigmoid()
    return seen, function(x)


@directly
def test_training_flags_hooks_and_freezing_are_guarded(wrap):
    net, x = nn.Sequential(nn.Linear(2, 2), nn.Dropout()), torch.ones(8, 2)
    function = wrap(net)
    seen = [function(x)]
    net[1].eval()
    seen.append(function(x))
    with net[0].register_forward_hook(lambda module, args, result: result * 2):
        seen.append(function(x))
    with nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: (args[0] + 1,) if module is net else None
    ):
        seen.append(function(x))
    net.requires_grad_(False)
    return seen, function(x)


@directly
def test_shapes_dtypes_strides_and_constants_are_guarded(wrap):
    function, x = wrap(lambda x, scale: x * scale), torch.arange(6).view(2, 3)
    calls = (x, 1), (x, 1.0), (x, True), (x.t(), 1), (x[:1], 1), (x.double(), 0.0), (x.double(), -0.0)
    results = [function(*call) for call in calls]
    return results, [(result.stride(), result.signbit()) for result in results]


@directly
def test_a_changed_array_or_one_element_tensor_is_not_stale(wrap):
    function, weights = wrap(lambda x, weights, n: x * float(weights.sum()) + n.item()), np.ones(2)
    first = function(torch.ones(2), weights, torch.tensor(1))
    weights += 1
    return first, function(torch.ones(2), weights, torch.tensor(1)), function(torch.ones(2), weights, torch.tensor(2))


def test_a_like_call_compiles_nothing():
    net = strict(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    data = torch.randn(12, 2)
    net(data[:4]).sum().backward()
    with compiled_graphs() as graphs:
        for batch in data.split(4):
            net(batch).sum().backward()
    assert graphs == []


def test_the_first_call_is_not_kept_alive():
    function, x = strict(lambda x: x.sin().sum()), leaf(3)
    function(x).backward()
    watched = weakref.ref(x)
    del x
    gc.collect()
    assert watched() is None


@directly
def test_one_compiled_function_calls_another(wrap):
    inner, x = wrap(torch.sin), leaf(3)
    alone = inner(x)
    return alone, torch.autograd.grad(wrap(lambda x: inner(x) * inner(x * 2))(x).sum(), x)


def test_a_directly_compiled_step_inside_torch_compile():
    inner, x = strict(lambda x: x.sin().sum()), leaf(3)
    torch.compile(lambda x: (inner(x * 2) + 1).backward(), backend="foregrad")(x)
    torch.testing.assert_close(x.grad, 2 * (2 * x).cos())


def test_a_copied_module_uses_its_own_parameters():
    original, x = strict(nn.Linear(2, 2)), torch.ones(2)
    before = original(x)
    duplicate = copy.deepcopy(original)
    nn.init.zeros_(duplicate.orig_module.weight)
    assert torch.equal(duplicate(x), duplicate.orig_module.bias)
    assert torch.equal(original(x), before)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"no option 'falback'\. Did you mean 'fallback'"):
        foregrad.aot_function(torch.sin, options={"falback": False})
    with pytest.raises(TypeError, match="must be a bool"):
        foregrad.aot_function(torch.sin, options={"fallback": "no"})
    with pytest.raises(TypeError, match="use aot_function"):
        foregrad.aot_module(torch.sin)
    with pytest.raises(TypeError, match="needs a callable"):
        foregrad.aot_function(3)


def test_tied_weights_and_a_repeated_argument_compile_once():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    net[1].weight = net[0].weight
    compiled, x, y = strict(lambda a, b: net(a) * b), torch.randn(3), torch.randn(3)
    with compiled_variants() as variants:
        for a, b in [(x, x), (x, y), (y, y), (y, x)]:
            compare(net(a) * b, compiled(a, b))
    assert len(variants) == 2
