"""What a custom Function's backward or a hook does besides giving gradients is repeated, or else refused."""

import pytest
import torch
from oracle import directly, leaf, strict
from torch import nn

import foregrad
from foregrad.errors import Unsupported


def with_backward(backward, kept=None):
    def forward(ctx, x):
        ctx.scale, ctx.factors, ctx.x, ctx.ones = 1.0, [2.0, 3.0], x.detach(), torch.ones_like(x)
        if kept is not None:
            kept.append(ctx)
        return x * 1

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    apply = type("Custom", (torch.autograd.Function,), methods).apply
    return lambda x: apply(x) * 2


@pytest.mark.parametrize("how", ["nested backward", "assignment", "reading"])
def test_the_grad_of_a_parameter_is_left_alone(how):
    weight = leaf(2)

    def backward(ctx, tangent):
        if how == "nested backward":
            with torch.enable_grad():
                (ctx.x * weight).backward(tangent)
        elif how == "assignment":
            weight.grad = tangent * 2
        return tangent if how != "reading" or weight.grad is None else -tangent

    with pytest.raises(Unsupported, match="in its backward"):
        strict(with_backward(backward))(leaf(2))
    assert weight.grad is None


def counting(ctx, tangent):
    ctx.scale += 1
    return tangent * ctx.scale


def hooked_once(x):
    def hook(gradient):
        handle.remove()
        return gradient * 5

    handle = (y := x * 2).register_hook(hook)
    return y * 1


@pytest.mark.parametrize(
    "function", [with_backward(counting), with_backward(lambda ctx, tangent: tangent * ctx.factors.pop()), hooked_once]
)
def test_a_backward_that_would_differ_the_next_time_is_refused(function):
    with pytest.raises(Unsupported, match="changes what a ctx or a hook's closure holds"):
        strict(function)(leaf(2))


@directly
def test_each_variant_finds_what_an_earlier_one_dropped(wrap):
    def backward(ctx, tangent):
        scale, ctx.factors = ctx.factors[1] if ctx.factors else 0, None
        return tangent * scale

    run, x = wrap(with_backward(backward)), leaf(2)
    return [torch.autograd.grad(run(x), x, tangent) for tangent in (torch.ones(2), torch.ones(1).expand(2))]


def test_a_ctx_that_is_stored_outside_is_refused():
    with pytest.raises(Unsupported, match="stores or returns a new CustomBackward"):
        strict(with_backward(lambda ctx, tangent: tangent, kept=[]))(leaf(2))


def test_torch_load_is_refused(tmp_path):
    torch.save(2, path := tmp_path / "number.pt")
    with pytest.raises(Unsupported, match=r"calls torch\.load"):
        strict(lambda x: x * torch.load(path))(torch.ones(2))


@directly
def test_a_hook_that_is_always_called_follows_the_early_stop_of_a_checkpoint(wrap):
    layer, calls = nn.Linear(2, 2), torch.zeros(())

    def count(*_):
        calls.add_(1)

    layer.register_forward_hook(count, always_call=True)
    wrap(lambda x: torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False))(leaf(2, 2)).sum().backward()
    return calls


def test_a_buffer_that_is_marked_dirty_is_left_alone():
    class Adding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, total, x):
            ctx.mark_dirty(total)
            return total.add_(x)

    total = torch.zeros(2)
    with pytest.raises(Unsupported, match="as dirty"):
        strict(lambda x: Adding.apply(total, x) * 2)(leaf(2))
    assert total.grad_fn is None


@pytest.mark.parametrize("backward", [counting, lambda ctx, tangent: tangent * ctx.ones.add_(1)])
def test_a_backward_that_changes_its_ctx_is_not_given_to_dynamo(backward):
    x = leaf(2)
    with pytest.warns(foregrad.FallbackWarning, match="ctx"):
        result = foregrad.compile(with_backward(backward))(x).sum()
    result.backward(retain_graph=True)
    result.backward()
    assert x.grad.tolist() == [10, 10]
