"""Subclasses that follow `__tensor_flatten__` are compiled through the plain tensors inside them."""

import pytest
import torch
import torch.nn.functional as F
from oracle import ENTRIES, as_eager, check_scenario, compare, compiled_variants, directly, leaf, outcome
from torch.testing._internal.two_tensor import TwoTensor

import foregrad


def pair(*shape):
    return TwoTensor(torch.randn(shape), torch.randn(shape)).requires_grad_()


def opened(item):
    if isinstance(item, list | tuple):
        return [*map(opened, item)]
    if isinstance(item, TwoTensor):
        return ["pair", item.requires_grad, item.shape, opened([item.a, item.b])]
    return ["jagged", item.values(), item.offsets()] if item is not None and item.is_nested else item


@as_eager
def test_outputs_and_gradients_are_rebuilt(wrap):
    function, seen = wrap(lambda x, w: ((x @ w).tanh().softmax(1), w.sum())), []
    for _ in range(2):
        x, w = pair(4, 3), leaf(3, 5)
        y, total = function(x, w)
        seen += [y, total, torch.autograd.grad(y, (x, w), pair(4, 5).detach())]
    return opened(seen)


@as_eager
def test_nested_wrappers(wrap):
    x = TwoTensor(pair(3).detach(), pair(3).detach()).requires_grad_()
    y = wrap(lambda x: x.sin() * x)(x)
    return opened([y, torch.autograd.grad(y.sum(), x)])


@as_eager
def test_a_tangent_may_be_plain_or_share_a_part_with_an_input(wrap):
    x = pair(3)
    y = wrap(lambda x: x.exp() * 2)(x)
    tangents = torch.randn(3), TwoTensor(x.b, x.a), TwoTensor(x.a, x.a), x.detach()
    return opened([torch.autograd.grad(y, x, tangent, retain_graph=True) for tangent in tangents])


@as_eager
def test_a_plain_output_takes_a_wrapped_tangent(wrap):
    x = leaf(3)
    return opened(torch.autograd.grad(wrap(torch.cos)(x), x, pair(3).detach()))


@as_eager
def test_gradients_that_are_one_tensor_do_not_come_to_share_memory(wrap):
    a, b, tangent = pair(3), pair(3), pair(3).detach()
    function = wrap(lambda a, b: (a + b) * 2)
    function(a, b).backward(tangent)
    wrap(lambda a: a + 1)(a).backward(tangent)
    return opened([a.grad, b.grad, tangent])


@as_eager
def test_second_derivative(wrap):
    x = pair(4)
    (first,) = torch.autograd.grad(wrap(lambda x: x.tanh().square())(x).sum(), x, create_graph=True)
    return opened([first, torch.autograd.grad(first.square().sum(), x)])


@as_eager
def test_a_write_reaches_the_caller_and_its_version(wrap):
    x = pair(3).detach()
    before = x._version
    result = wrap(lambda x: x.mul_(2))(x)
    return opened(x), result is x, x._version > before


@as_eager
def test_overwriting_a_saved_wrapper_is_an_error(wrap):
    x = pair(3)
    y = wrap(torch.sin)(x)
    with torch.no_grad():
        x.add_(1)
    return outcome(lambda: y.sum().backward())


@directly
def test_a_parameter_that_is_a_wrapper(wrap):
    layer, seen = torch.nn.Linear(3, 2), []
    compiled = wrap(layer)
    for _ in range(2):
        layer.weight = torch.nn.Parameter(pair(2, 3).detach())
        compiled(torch.randn(4, 3)).sum().backward()
        seen.append(layer.weight.grad)
    return opened(seen)


@directly
def test_an_inner_backward_accumulates_for_wrappers(wrap):
    weight, first, second, seen = pair(3, 2), pair(4, 2), pair(4, 2), []
    turned, plain = pair(2, 4).detach().t().requires_grad_(), leaf(2)
    step = wrap(lambda x: ((x @ weight + (first + second) + turned) * plain).sin().backward(x[:, :2]))
    for _ in range(3):
        step(torch.randn(4, 3))
        gradients = [each.grad for each in (weight, first, second, turned, plain)]
        seen += [opened([*map(torch.clone, gradients)]), [*map(torch.Tensor.stride, gradients)]]
    return seen


@pytest.mark.parametrize("entry", ENTRIES)
def test_wrappers_of_varying_size(entry):
    def scenario(wrap):
        function, inputs = wrap(lambda x: x.cos().sum(0)), [pair(size, size + 3) for size in (3, 5, 8)]
        return opened([(y := function(x), torch.autograd.grad(y, x, y.detach())) for x in inputs])

    with compiled_variants() as variants:
        check_scenario(scenario, entry, dynamic=True)
    assert len(variants) == 1


def jagged(lengths):
    return torch.nested.nested_tensor([torch.randn(n, 8) for n in lengths], layout=torch.jagged, requires_grad=True)


@pytest.mark.parametrize("entry", ENTRIES)
def test_jagged_batches_share_one_compilation(entry):
    def scenario(wrap):
        weight, seen = torch.nn.Parameter(torch.randn(8, 8)), []
        function = wrap(lambda x: F.layer_norm(F.gelu(F.linear(x, weight)) + x, (8,)))
        for lengths in ([2, 5, 3], [4, 4, 9], [7, 2, 2, 6]):
            y = function(x := jagged(lengths))
            seen += [y + x, torch.autograd.grad(y.values().sin().sum(), (x, weight))]
        return opened(seen)

    with compiled_variants() as variants:
        check_scenario(scenario, entry, dynamic=True)
    assert len(variants) == 1


@pytest.mark.parametrize("make", [lambda rows: pair(rows, 8), lambda rows: jagged([rows, *[2] * rows])])
def test_sizes_may_vary_once_they_have_changed(make):
    compiled = foregrad.compile(torch.sin, options={"fallback": False})
    with compiled_variants() as variants:
        for x in map(make, (3, 4, 5, 6)):
            compare(*(opened([y := f(x), torch.autograd.grad(y, x, y.detach())]) for f in (torch.sin, compiled)))
    assert len(variants) == 2


@as_eager
def test_jagged_padding_and_pooling(wrap):
    def pool(x):
        return (x * x.sigmoid()).to_padded_tensor(0.0).sum(1) + x.unflatten(-1, (2, 4)).values().sum()

    x = jagged([2, 5, 3])
    y = wrap(pool)(x)
    return opened([y, torch.autograd.grad(y.square().sum(), x)])


@as_eager
def test_a_jagged_tensor_that_is_made_inside(wrap):
    values, offsets = leaf(7, 3), torch.tensor([0, 2, 7])
    y = wrap(lambda values, offsets: torch.nested.nested_tensor_from_jagged(values * 2, offsets).sin())(values, offsets)
    return opened([y, torch.autograd.grad(y.values().sum(), values)])


@pytest.mark.parametrize(("entry", "dynamic"), [("direct", False), ("direct", True), ("dynamo", False), ("fx", False)])
def test_a_wrapper_that_is_returned_as_a_view_shares_its_history(entry, dynamic):
    def scenario(wrap):
        seen, function = [], wrap(lambda x: (x.t()[1:], (y := x.sin()), y.view(-1)[: x.shape[0]]))
        for rows in (3, 4):
            source, scale = pair(rows, 2), leaf(1)
            of_input, y, of_result = function(x := source * 1)
            loss = (y * y).sum()
            of_result.mul_(scale)
            seen += [outcome(loss.backward), torch.autograd.grad(y.sum(), (source, scale))]
            of_input.mul_(scale)
            seen.append(torch.autograd.grad(x.sum(), scale))
        return [item if item == "raised" else opened(item) for item in seen]

    check_scenario(scenario, entry, dynamic=dynamic)


@directly
def test_the_values_of_a_jagged_input_are_a_view_of_it(wrap):
    source, scale = leaf(5, 2), leaf(1)
    x = torch.nested.nested_tensor_from_jagged(source * 1, torch.tensor([0, 2, 5]))
    values = wrap(lambda x: x.values())(x)
    return values._base is x._base, torch.autograd.grad((values * scale).sum(), source)


class Scaled(torch.Tensor):
    def __new__(cls, inner, scale):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @staticmethod
    def __tensor_unflatten__(parts, scale, *layout):
        return Scaled(parts["inner"], scale)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(*[item.inner * item.scale if type(item) is cls else item for item in args], **kwargs or {})


@directly
def test_a_wrapper_whose_init_sets_its_parts(wrap):
    scaled = Scaled(torch.ones(2), 2.0)
    return wrap(lambda x: x + scaled)(torch.ones(2))


@pytest.mark.parametrize("name", ["inner", "scale"])
def test_assigning_to_a_wrapper_runs_eagerly(name):
    def doubling(scaled):
        setattr(scaled, name, getattr(scaled, name) * 2)
        return scaled + 0

    function, scaled = foregrad.compile(doubling), Scaled(torch.ones(1), 1.0)
    with pytest.warns(foregrad.FallbackWarning, match="attribute of a subclass"):
        assert [function(scaled).item() for _ in range(3)] == [2, 4, 8]
