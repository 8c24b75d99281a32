"""A call or a backward that is like the earlier ones takes a shortcut, which an unusual one must not take."""

import gc

import pytest
import torch
from oracle import as_eager, compiled_variants, leaf, outcome, strict
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from foregrad import FallbackWarning


def loss(x, w):
    return (x @ w).tanh().sum()


def warmed(compiled, x, w):
    for _ in range(3):
        compiled(x, w).backward()
    x.grad = w.grad = None
    return compiled


@as_eager
def test_unusual_backwards_after_usual_ones(compile):
    x, w = leaf(3, 4), leaf(4, 4)
    function = warmed(compile(loss), x, w)
    function(x, w).backward(inputs=[w])
    seen = [x.grad, w.grad.clone()]
    (result := function(x, w)).backward(torch.tensor(3.0), retain_graph=True)
    result.backward()
    seen += [x.grad.clone(), outcome(result.backward)]
    (first,) = torch.autograd.grad(result := function(x, w), x, create_graph=True)
    (result + first.square().sum()).backward()
    return seen, x.grad, w.grad


@as_eager
def test_saved_tensors_change_after_usual_backwards(compile):
    x, w = leaf(3, 4), leaf(4, 4)
    function = warmed(compile(loss), x, w)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.t().contiguous().t(), lambda tensor: tensor):
        function(x, w).backward()
    checkpoint(function, x, w, use_reentrant=False).backward()
    result = function(x, w)
    w.detach().add_(1)
    return x.grad.clone(), w.grad.clone(), outcome(result.backward)


@as_eager
def test_inputs_come_to_overlap_after_usual_calls(compile):
    def update(a, b, c):
        a.add_(1)
        c.mul_(2)
        return b * 2

    function, memory = compile(update), torch.randn(12)
    seen = [function(*memory.split(4)) for _ in range(3)]
    seen += [function(memory[:4], memory[3:7], memory[8:]), function(memory[8:], memory[:4], memory[4:8])]
    a, b, c = (torch.randn(4) for _ in range(3))
    function(a, b, c)
    return seen, memory, [tensor._version > 0 for tensor in (a, b, c)]


def test_modes_change_after_usual_calls():
    """Dynamo would notice some of these, but a backend's result can be called without it."""
    x, w, given = leaf(3, 4), leaf(4, 4), []
    torch.compiler.reset()
    torch.compile(loss, backend=lambda *arguments: given.extend(arguments) or arguments[0])(x, w)
    call = torch._dynamo.lookup_backend("foregrad")(*given)
    with compiled_variants() as variants:
        function = warmed(lambda *args: call(*args)[0], x, w)
        assert len(variants) == 1
        with forward_ad.dual_level(), pytest.warns(FallbackWarning, match="dual tensor"):
            dual = forward_ad.make_dual(x.detach(), torch.ones(3, 4)).requires_grad_()
            got, want = (forward_ad.unpack_dual(own(dual, w)).tangent for own in (function, loss))
        torch.testing.assert_close(got, want)
        with torch.no_grad():
            assert not function(x, w).requires_grad
        with torch.autocast("cpu", torch.bfloat16):
            assert function(x, w).dtype == loss(x, w).dtype
        assert len(variants) == 3


def test_compiling_leaves_the_collector_as_it_was():
    before = gc.get_threshold()
    with compiled_variants() as variants:
        strict(loss)(leaf(3, 4), leaf(4, 4)).backward()
    assert variants and gc.get_threshold() == before
