"""Effects happen in order and exactly once, in forward and in backward."""

from pathlib import Path

import pytest
import torch
from oracle import ENTRIES, as_eager, check_scenario, leaf, outcome
from torch._library.effects import EffectType
from torch.utils.checkpoint import checkpoint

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


def test_recomputation_does_not_repeat_an_effect():
    torch.compiler.reset()
    function = torch.compile(
        lambda x: checkpoint(lambda h: noted("inside", h.sin()).cos(), x, use_reentrant=False),
        backend="foregrad",
        options={"fallback": False},
    )
    function(leaf(3)).sum().backward()
    assert [label for label, _ in taken()] == ["inside", "inside backward"]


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
