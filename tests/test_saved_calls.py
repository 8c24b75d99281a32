"""A loaded program serves a call unlike the traced one only if the function could not tell them apart."""

import collections
import copy
import dataclasses
import pickle
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from oracle import compare, leaf, strict
from saved_sample import Sample
from test_saved import reloaded
from torch import nn
from torch.utils.checkpoint import checkpoint

import foregrad


def loaded_for(function, *args, **kwargs):
    (compiled := strict(function))(*args, **kwargs)
    return reloaded(compiled)


def refused(reason):
    return pytest.raises(foregrad.ForegradError, match=reason)


def transposed():
    return leaf(4, 3).t()


def sliced():
    return leaf(3, 5)[:, :4]


def writes_to_a_copy(x):
    (doubled := x * 2).contiguous().add_(1)
    return doubled


class AsksInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].stride(0)


@pytest.mark.parametrize(
    ("function", "allows_gaps"),
    [
        (lambda x: x * x.stride(0), False),
        (lambda x: x * 2 if x.is_contiguous() else x * 3, False),
        (lambda x: torch.as_strided(x, (2, 2), (1, 2)) * 2, False),
        (AsksInBackward.apply, False),
        (lambda x: (x * 2).as_strided((4,), (1,)) + 1, True),
        (writes_to_a_copy, True),
        (lambda x: F.dropout(x), True),
    ],
)
def test_strides_that_can_change_the_result(function, allows_gaps):
    loaded, x = loaded_for(function, leaf(3, 4)), sliced()
    with refused("strides"):
        loaded(transposed())
    if allows_gaps:
        compare(*(torch.manual_seed(1) and run(x) for run in (function, loaded)))
    else:
        with refused("strides"):
            reloaded(loaded)(x)


@pytest.mark.parametrize("function", [lambda x: x.contiguous(), lambda x: x.reshape(-1).mul_(2).sum()])
def test_a_copy_that_would_now_be_the_argument_itself(function):
    with refused("strides"):
        loaded_for(function, torch.randn(4, 3).t())(torch.randn(3, 4))


def test_what_asks_nothing_takes_any_strides_grad_mode_and_frozen_parameters():
    class Net(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                scale = x.reshape(-1).mean()
            return checkpoint(super().forward, x.contiguous(), use_reentrant=False).flatten() * scale

    loaded, x = loaded_for(net := Net(4, 2), leaf(3, 4)), transposed()
    compare(*(torch.autograd.grad(run(x).sum(), x) for run in (net, loaded)))
    with torch.no_grad():
        compare(net(x), loaded(x))
    compare(net(x), loaded.requires_grad_(False)(x))


def test_a_function_that_asks_about_grad_mode():
    def function(x):
        return x * 2 if torch.is_grad_enabled() else x * 3

    (compiled := strict(function))(x := leaf(3))
    compare(function(x.detach()), reloaded(compiled)(x.detach()))
    with torch.no_grad():
        with refused("grad mode"):
            reloaded(compiled)(x)
        compiled(x)
        compare(x * 3, reloaded(compiled)(x))


def test_a_module_that_asks_whether_it_is_frozen():
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if self.weight.requires_grad else 3)

    loaded = loaded_for(net := Net(2, 2), x := leaf(2))
    compare(net(x), loaded(x))
    with refused("needs a gradient"):
        loaded.requires_grad_(False)(x)


def test_a_function_that_asks_which_tensor_is_which():
    x, y = leaf(3), leaf(3)
    compare(x * x, loaded_for(torch.mul, x, y)(x, x))
    loaded = loaded_for(lambda a, b: a * b * (2 if a is b else 3), x, nn.Parameter(y))
    compare(x * y * 3, loaded(x, y))
    with refused("one and the same"):
        loaded(x, x)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale = 2

    def doubled(self):
        return self.x * 2

    def __neg__(self):
        return self.x * -1


@pytest.mark.parametrize(
    "function",
    [lambda b: b.x * b.scale, lambda b: b.doubled(), lambda b: -b, lambda b: b.x * (2 if isinstance(b, Batch) else 3)],
)
def test_a_function_that_uses_the_class_of_an_argument(function):
    loaded = loaded_for(function, batch := Batch(leaf(3)))
    moved, edited = (type("Batch", (Batch,), {"scale": scale})(batch.x) for scale in (2, 3))
    compare(function(batch), loaded(moved))
    for other in (types.SimpleNamespace(x=batch.x), edited):
        with refused(r"class of an argument.*not Batch\(scale=2\)"):
            loaded(other)


def test_a_function_that_reads_only_fields_takes_another_class():
    x, (first, second) = leaf(3), (collections.namedtuple(name, "x") for name in "AB")
    loaded = loaded_for(lambda a, b: a.x * b.x, Batch(x), first(x))
    compare(x * x, loaded(types.SimpleNamespace(x=x), second(x)))


def test_keywords_whose_order_the_function_sees():
    def function(*, scale, **parts):
        return torch.cat([*parts.values()]) * scale

    a, b = leaf(2), leaf(2)
    loaded = loaded_for(function, scale=2, a=a, b=b)
    compare(function(a=a, b=b, scale=2), loaded(a=a, b=b, scale=2))
    with refused("ordered otherwise"):
        loaded(scale=2, b=b, a=a)


def test_an_attribute_that_is_part_of_the_trace_cannot_be_set():
    loaded = reloaded(loaded_for(nn.Sequential(nn.LeakyReLU(0.1)), leaf(3)))
    loaded.note = loaded.get_submodule("0").note = "any other can"
    with refused("'negative_slope'"):
        loaded.get_submodule("0").negative_slope = 0.5


def test_the_two_stages_check_the_same():
    run = foregrad.aot_compile(foregrad.aot_capture(lambda x: x * x.stride(0), (leaf(3, 4),)))
    with refused("strides"):
        run(transposed())


@pytest.mark.cpu_only
def test_a_file_that_kept_no_answers_serves_with_a_warning():
    loaded, tokens = foregrad.load(Path(__file__).with_name("data") / "format_1.fg", trust=True), torch.arange(5)
    with torch.no_grad(), pytest.warns(UserWarning, match="0.1.0"):
        compare(Sample()(tokens, seen=torch.zeros(2)).loss, loaded.train()(tokens, seen=torch.zeros(2)).loss)


class Centring(nn.Module):
    scale = 2.0

    def __init__(self):
        super().__init__()
        self.mean, self.linear = None, nn.Linear(2, 2, bias=False)
        self.listed = [self.linear.weight]

    def forward(self, x):
        if self.training:
            self.mean = x.detach() * 5
        return self.linear(x @ self.listed[0]) * self.scale - (0 if self.mean is None else self.mean)


@pytest.fixture(scope="module")
def centring():
    compiled = strict(Centring())
    compiled.linear.weight.grad_dtype = torch.float64
    compiled.eval()(torch.ones(2))
    compiled.train()(torch.ones(2))
    compiled.mean = None
    return compiled


def test_what_was_none_is_checked_once_another_variant_has_assigned_it(centring):
    loaded, x = reloaded(centring), torch.ones(2)
    before = loaded.eval()(x)
    loaded.train()(x)
    with pytest.raises(foregrad.ForegradError, match="not made for this call"):
        loaded.eval()(x)
    loaded.mean = None
    compare(before, loaded(x))


def test_what_was_none_or_its_classs_cannot_be_set(centring):
    loaded = reloaded(centring)
    for module, name, value in (
        (loaded, "scale", 3.0),
        (loaded, "mean", 1),
        (loaded.linear, "bias", nn.Parameter(leaf(2))),
    ):
        with pytest.raises(foregrad.ForegradError, match=name):
            setattr(module, name, value)


def test_a_parameter_keeps_its_one_name_and_its_grad_dtype(centring):
    loaded = reloaded(centring)
    loaded(torch.ones(2)).sum().backward()
    assert [*loaded.state_dict()] == ["linear.weight"] and loaded.linear.weight.grad.dtype == torch.float64


@pytest.mark.parametrize("copying", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_a_copy_keeps_its_hooks_and_what_shares_its_parameters(centring, copying):
    loaded, x = reloaded(centring).eval(), torch.ones(2)
    plain = loaded(x)
    loaded.register_forward_hook(negated)
    twin, weight = copying((loaded, loaded.linear.weight))
    assert twin.linear.weight is weight is not loaded.linear.weight
    compare(-plain, twin(x))
    with pytest.raises(foregrad.ForegradError, match="hooks"):
        reloaded(loaded)


def negated(module, args, result):
    return -result
