"""Effects happen in order and exactly once, in forward and in backward."""

import functools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from oracle import ENTRIES, as_eager, check_scenario, everywhere, leaf, outcome
from torch._library.effects import EffectType
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

LOG = []


@torch.library.custom_op("effects::note", mutates_args=())
def note(label: str, x: torch.Tensor) -> None:
    LOG.append((label, x.detach().clone()))


@torch.library.custom_op("effects::noted", mutates_args=())
def noted(label: str, x: torch.Tensor) -> torch.Tensor:
    LOG.append((label, x.detach().clone()))
    return x.clone()


note.register_fake(lambda label, x: None)
noted.register_fake(lambda label, x: torch.empty_like(x))
noted.register_autograd(
    lambda ctx, grad: (None, noted(f"{ctx.label} backward", grad)),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "label", inputs[0]),
)
for operator in (note, noted):
    operator.register_effect(EffectType.ORDERED)


def taken():
    entries, LOG[:] = list(LOG), []
    return entries


@as_eager
def test_operators_keep_their_order_and_their_count(wrap):
    def function(x):
        late = x.exp().sum()
        note("first", late)
        note("second", x)
        note("second", x)
        noted("unused", x * 3)
        h = x * 2
        note("before a write", h)
        return noted("b", noted("a", h.relu_()).sin()) + late

    compiled, seen = wrap(function), []
    for _ in range(2):
        total = compiled(leaf(3)).sum()
        seen.append(taken())
        for _ in range(2):
            total.backward(retain_graph=True)
            seen.append(taken())
    assert [len(entries) for entries in seen] == [7, 2, 2] * 2
    return seen


@as_eager
def test_a_backward_has_only_the_effects_of_the_outputs_that_are_used(wrap):
    _, second = wrap(lambda x: (noted("a", x.sin()), noted("b", x.cos())))(leaf(3))
    second.sum().backward()
    return taken()


@torch.library.custom_op("effects::drifting", mutates_args=())
def drifting(x: torch.Tensor) -> torch.Tensor:
    """Its result depends on the generator, and on how many calls came before."""
    LOG.append(("drifting", x.detach().clone()))
    return x * len(LOG) + torch.rand_like(x)


drifting.register_fake(torch.empty_like)
drifting.register_autograd(lambda ctx, grad: grad)


def drifting_block(h):
    return F.dropout(drifting(F.dropout(h.sin(), 0.3)).cos(), 0.3).sin()


@everywhere
def test_a_checkpoint_calls_an_operator_again_with_the_same_random_numbers(wrap):
    compiled, seen = wrap(lambda x: checkpoint(drifting_block, x, use_reentrant=False) * torch.rand(9)), []
    for _ in range(2):
        result = compiled(x := leaf(9))
        seen += [torch.rand(2), result, torch.autograd.grad(result.sum(), x), torch.rand(2), taken()]
        assert len(seen[-1]) == 2
    return seen


@as_eager
def test_a_selective_checkpoint_that_saves_an_operator_calls_it_once(wrap):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.effects.drifting.default])
    compiled = wrap(
        lambda x: checkpoint(lambda h: drifting(h.sin()).cos(), x, use_reentrant=False, context_fn=contexts)
    )
    gradients = torch.autograd.grad(compiled(x := leaf(3)).sum(), x)
    assert len(taken()) == 1
    return gradients


@as_eager
def test_a_second_derivative_calls_a_checkpoints_operator_again(wrap):
    result = wrap(lambda x: checkpoint(drifting_block, x, use_reentrant=False))(x := leaf(9))
    (slope,) = torch.autograd.grad(result.sum(), x, create_graph=True)
    return slope, torch.autograd.grad(slope.sum(), x), torch.rand(2), taken()


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_checkpoint_with_an_operator_and_several_outputs_falls_back(entry):
    def block(h):
        return drifting(h).sin(), h.cos()

    def scenario(wrap):
        first, second = wrap(lambda x: checkpoint(block, x, use_reentrant=False))(x := leaf(3))
        return torch.autograd.grad((first * second).sum(), x), taken()

    with pytest.warns(UserWarning, match="leads to several outputs"):
        check_scenario(scenario, entry, fallback=True)


@pytest.mark.parametrize("entry", ENTRIES)
def test_printing(entry, capfd):
    def function(x):
        torch.ops.aten._print("start")
        torch._higher_order_ops.print("total {} of {name}", x.sum(), name=x)
        return x + 1

    def scenario(wrap):
        compiled, printed = wrap(function), []
        for start in range(2):
            compiled(torch.arange(start, start + 2.0))
            printed += sorted(capfd.readouterr().out.splitlines())  # C++ and Python have a buffer each
        assert len(printed) == 4
        return printed

    check_scenario(scenario, entry)


@pytest.mark.cpu_only
@as_eager
def test_a_failed_assertion_stops_what_follows_it(wrap):
    def function(x):
        note("before", x)
        torch._assert_async((x > 0).all(), "not positive")
        note("after", x)
        return x.log()

    compiled = wrap(function)
    return [(outcome(lambda sign=sign: compiled(torch.ones(2) * sign)), taken()) for sign in (1, -1)]


@pytest.fixture
def queue_class():
    """A C++ class from torch's own tests."""
    from torch.testing._internal.torchbind_impls import init_torchbind_implementations

    if not (library := next(Path(torch.__file__).parent.glob("lib/libtorchbind_test.*"), None)):
        pytest.skip("this build of torch does not ship its torchbind test classes")
    torch.ops.load_library(str(library))
    init_torchbind_implementations()
    return torch.classes._TorchScriptTesting._TensorQueue


@pytest.mark.cpu_only
def test_torchbind_methods(queue_class):
    def function(queue, x):
        queue.push(x.sin())
        queue.push(x.cos() * 2)
        return queue.pop() + x

    def scenario(wrap):
        queue, compiled = queue_class(torch.zeros(3)), wrap(function)
        return [compiled(queue, torch.randn(3)) for _ in range(3)], [queue.pop() for _ in range(queue.size())]

    check_scenario(scenario, "dynamo")


@pytest.mark.cpu_only
@pytest.mark.parametrize("entry", ENTRIES)
def test_operators_on_torchbind_objects(queue_class, entry):
    def function(queue, x):
        for power in (2, 3):
            torch.ops._TorchScriptTesting.queue_push(queue, x**power)
        return x + 1

    def scenario(wrap):
        queue, compiled = queue_class(torch.zeros(3)), wrap(function)
        return [compiled(queue, torch.randn(3)) for _ in range(2)], [queue.pop() for _ in range(queue.size())]

    check_scenario(scenario, entry)


@pytest.mark.cpu_only
def test_torchbind_methods_in_a_direct_trace_fall_back(queue_class):
    def scenario(wrap):
        queue = queue_class(torch.zeros(3))
        compiled = wrap(lambda x: queue.push(x * 2))
        return [compiled(torch.randn(3)) for _ in range(2)], [queue.pop() for _ in range(queue.size())]

    with pytest.warns(UserWarning, match="torchbind"):
        check_scenario(scenario, "direct", fallback=True)
