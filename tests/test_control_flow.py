"""The higher-order operators that Dynamo emits, against the plain Python that each stands for."""

import functools

import pytest
import torch
import torch.nn.functional as F
from oracle import ENTRIES, as_eager, check_scenario, compare, compiled_variants, leaf, steps, strict
from test_scan import scan_plainly
from torch._higher_order_ops import hints_wrapper, scan
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import foregrad


def check_against(plain, function, calls, entry, **settings):
    """Gives how many variants were compiled."""
    torch.compiler.reset()
    compiled = strict(function, entry, **settings)
    with compiled_variants() as variants:
        for arguments in calls:
            leaves = [item for item in arguments if item.requires_grad]
            want, got = plain(*arguments), compiled(*arguments)
            compare(want, got)
            compare(*(torch.autograd.grad(side.sum(), leaves, materialize_grads=True) for side in (want, got)))
    assert variants
    return len(variants)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("entry", ENTRIES)
def test_cond(entry, dynamic):
    def function(x, w):
        return torch.cond(x.sum() > 0, lambda h: (h @ w).sin(), lambda h: h.cos(), (x * 2,)) + 1

    def plain(x, w):
        return ((x * 2 @ w).sin() if x.sum() > 0 else (x * 2).cos()) + 1

    calls = [((torch.rand(4 + step * dynamic, 3) * (-1) ** step).requires_grad_(), leaf(3, 3)) for step in range(6)]
    assert check_against(plain, function, calls, entry, dynamic=dynamic) <= 4


def looped(x, count):
    return torch.while_loop(lambda i, h: i < count, lambda i, h: (i + 1, (h * x).tanh()), (count * 0, x + 1))[1]


def looped_plainly(x, count):
    return functools.reduce(lambda h, _: (h * x).tanh(), range(count), x + 1)


@pytest.mark.parametrize("entry", ENTRIES)
def test_while_loop_compiles_its_body_and_not_each_trip_count(entry):
    calls = [(leaf(5), torch.tensor(count)) for count in (3, 0, 1, *range(10, 30))]
    assert check_against(looped_plainly, looped, calls, entry) <= 4


def test_while_loop_without_gradients_is_one_variant():
    compiled, x = strict(looped), torch.randn(5)
    with compiled_variants() as variants:
        for count in map(torch.tensor, (3, 0, 1, 40)):
            compare(looped_plainly(x, count), compiled(x, count))
    assert len(variants) == 1


def choose(predicate, if_true, if_false, operands):
    return (if_true if predicate else if_false)(*operands)


def chained(cond, x, w, signs):
    """The branch that is not taken would give NaN."""
    for sign in signs:
        x = cond(sign > 0, lambda h, s: (h @ w).sin() * s.sqrt(), lambda h, s: h.cos() * (-s).sqrt(), (x, sign))
    return x


@pytest.mark.parametrize("entry", ["direct", "stored"])
def test_one_variant_serves_every_path(entry):
    calls = [(leaf(4, 3), leaf(3, 3), leaf(4)) for _ in range(12)]
    assert check_against(*(functools.partial(chained, way) for way in (choose, torch.cond)), calls, entry) == 1


def test_second_derivatives_of_branches_inside_a_scan():
    def function(cond, scan, x, w):
        def step(h, sign):
            new = chained(cond, h, w, sign[None])
            return new, new.sum()

        return scan(step, x, signs)[0]

    def second(run):
        first = torch.autograd.grad(run(x, w).sum(), (x, w), create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), (x, w))

    x, w = leaf(4, 3), leaf(3, 3)
    compiled = strict(functools.partial(function, torch.cond, scan))
    with compiled_variants() as variants:
        for signs in torch.randn(3, 5):  # noqa: B007
            compare(second(functools.partial(function, choose, scan_plainly)), second(compiled))
    assert len(variants) == 1


@pytest.mark.parametrize("entry", ENTRIES)
def test_scan(entry):
    def function(xs, w):
        last, ys = scan(lambda h, x: ((h @ w + x).tanh(), h * x), torch.ones(3), xs, reverse=True)
        return ys + last

    def plain(xs, w):
        h, ys = torch.ones(3), []
        for x in xs.flip(0):
            h, ys = (h @ w + x).tanh(), [h * x, *ys]
        return torch.stack(ys) + h

    check_against(plain, function, [(leaf(6, 3), leaf(3, 3))], entry)


def test_modes_reach_across_control_flow():
    def function(x, choose):
        with torch.no_grad(), torch.autocast(x.device.type, torch.bfloat16):
            inside = choose(x.sum() > 0, lambda h: h @ h, lambda h: -(h @ h), (x + 1,)) @ x
        return inside * (x @ x)

    check_against(lambda x: function(x, choose), lambda x: function(x, torch.cond), [(leaf(3, 3),)], "dynamo")


def test_cond_inside_a_checkpoint():
    def function(x):
        return checkpoint(lambda h: torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,)), x, use_reentrant=False)

    calls = [(torch.full((3,), number, requires_grad=True),) for number in (1.0, -1.0, 2.0)]
    check_against(lambda x: x.sin() if x.sum() > 0 else x.cos(), function, calls, "dynamo")


@as_eager
def test_nested_compile_regions(wrap):
    block = torch.compiler.nested_compile_region(lambda h, w: F.dropout((h @ w).tanh(), 0.3))
    x, weights = leaf(4, 3), [leaf(3, 3) for _ in range(3)]
    y = wrap(lambda x, a, b, c: block(block(block(x, a), b), c))(x, *weights)
    return y, torch.autograd.grad(y.sum(), [x, *weights])


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(
    ("choice", "products"), [(CheckpointPolicy.MUST_SAVE, 4), (CheckpointPolicy.PREFER_RECOMPUTE, 6)]
)
def test_a_selective_checkpoint_follows_its_policy(choice, products, entry):
    def policy(context, op, *args, **kwargs):
        return choice if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)

    def block(x, w):
        return (F.dropout((x @ w).sin(), 0.5) @ w).cos()

    def scenario(wrap):
        x, w = leaf(4, 3), leaf(3, 3)
        y = wrap(lambda x, w: checkpoint(block, x, w, use_reentrant=False, context_fn=contexts))(x, w)
        return y, torch.autograd.grad(y, (x, w), torch.ones(4, 3))

    assert steps(check_scenario(scenario, entry)[1]).count("prim.dot") == products


def test_an_unknown_operator_falls_back():
    torch.compiler.reset()
    x = torch.randn(3, 2)
    function = strict(lambda x: hints_wrapper(lambda x: x.sin(), (x,), {}, hints={}) + 1, "dynamo", fallback=True)
    with pytest.warns(foregrad.FallbackWarning, match="higher-order operator hints_wrapper"):
        compare(x.sin() + 1, function(x))


def test_a_while_loop_with_a_random_condition():
    def function(loop, x):
        return loop(lambda h: torch.rand(()) < 0.7, lambda h: (h * 2,), (x + 0,))[0]

    def plainly(goes_on, body, carried):
        while goes_on(*carried):
            carried = body(*carried)
        return carried

    def run(function):
        torch.manual_seed(0)
        return [function(leaf(2)) for _ in range(4)]

    compare(run(functools.partial(function, plainly)), run(strict(functools.partial(function, torch.while_loop))))
