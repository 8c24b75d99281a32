"""Writes to inputs, and inputs and outputs that share memory."""

import pytest
import torch
from oracle import ENTRIES, check_scenario, directly, everywhere, leaf, outcome, strict, without_dynamo
from torch import nn

import foregrad


def layout(tensor):
    return tuple(tensor.shape), tensor.stride(), tensor.requires_grad, tensor.is_leaf


@everywhere
def test_gradient_flows_through_a_write_to_a_view(wrap):
    def function(h, w):
        h[:, 1].mul_(w).sin_()
        return h.sum(0)

    x, w = leaf(3, 2), leaf(3)
    h = x * 1
    result = wrap(function)(h, w)
    return result, h, torch.autograd.grad(result.square().sum() + h.prod(), (x, w))


@everywhere
def test_a_written_input_that_is_a_view_updates_its_base(wrap):
    x, w = leaf(4, 3), leaf(3)
    base = x * 1
    wrap(lambda part, w: part.mul_(w).relu_())(base[::2], w)
    return base, torch.autograd.grad(base.square().sum(), (x, w))


@everywhere
def test_a_write_gives_a_plain_input_history(wrap):
    buffer, w = torch.ones(3), leaf(3)
    wrap(lambda buffer, w: buffer.add_(w.exp()))(buffer, w)
    return buffer, torch.autograd.grad(buffer.sum(), w)


@everywhere
def test_gradient_of_an_output_by_a_written_input(wrap):
    def function(h):
        before = h.clone().sin()
        h.mul_(3)
        return (h.cos() + before).sum()

    x = leaf(3)
    h = x * 1
    return torch.autograd.grad(wrap(function)(h), (h, x))


@without_dynamo
def test_version_counters_advance_only_where_eager_advances_them(wrap):
    def function(plain, hidden, read):
        plain[0] = 1
        hidden.data.mul_(read)

    tensors = [torch.ones(2) * 2 for _ in range(3)]
    wrap(function)(*tensors)
    return tensors, [tensor._version > 0 for tensor in tensors]


@everywhere
def test_an_input_that_eager_does_not_save_may_be_overwritten(wrap):
    w, x = leaf(3), torch.randn(3)
    loss = wrap(lambda w, x: (w + x).sin().sum() + (w * (x * 2)).sum())(w, x)
    x.zero_()
    return torch.autograd.grad(loss, w)


@everywhere
def test_an_output_that_eager_does_not_save_may_be_overwritten(wrap):
    def function(w):
        h = w.cumsum(0)
        return h, (h + 1).sin().sum()

    w = leaf(3)
    h, loss = wrap(function)(w)
    h.mul_(5)
    return torch.autograd.grad(loss + h.sum(), w)


@everywhere
def test_overwriting_what_eager_saves_is_an_error(wrap):
    w, x = leaf(3), torch.randn(3)
    product, power = wrap(lambda w, x: (w * x, w.exp().view(3, 1)))(w, x)
    x.zero_()
    power.detach().zero_()
    return outcome(lambda: product.sum().backward()), outcome(lambda: power.sum().backward())


@pytest.mark.filterwarnings("error::foregrad.FallbackWarning")
@pytest.mark.parametrize("make", [lambda: leaf(3), lambda: leaf(3)[:2]], ids=["leaf", "view of a leaf"])
def test_a_write_to_a_leaf_raises_as_in_eager(make):
    tensor = make()
    before = tensor.detach().clone()
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        strict(lambda x: x.add_(1), fallback=True)(tensor)
    assert torch.equal(tensor, before)


@without_dynamo
def test_restriding_and_writing_an_input_with_history(wrap):
    def function(h):
        early = h * 2
        h.t_().unsqueeze_(0).mul_(3)
        return early

    x = leaf(2, 3)
    h = x + 1
    early = wrap(function)(h)
    return h, layout(h), torch.autograd.grad(early.sin().sum() + h[0, 2].sum(), x)


@without_dynamo
def test_changing_whether_inputs_require_grad(wrap):
    def function(cut, marked):
        used = cut * 2
        cut.detach_()
        return used + cut * marked.requires_grad_()

    x, marked = leaf(3), torch.randn(3)
    cut = x * 3
    wrap(function)(cut, marked).sum().backward()
    return layout(cut), layout(marked), x.grad, marked.grad


@everywhere
def test_outputs_keep_their_identity(wrap):
    def function(x):
        y = x + 1
        return x, y, y, x.contiguous()

    x = leaf(3)
    same, first, second, also_same = wrap(function)(x)
    return same is x, also_same is x, first is second


@everywhere
def test_a_view_of_an_input_can_be_written_afterwards(wrap):
    x = leaf(2, 3)
    h = x * 1
    row, _ = wrap(lambda h: (h.t()[1], h + 1))(h)
    row.mul_(4)
    return h, layout(row), torch.autograd.grad(h.square().sum(), x)


@everywhere
def test_gradient_by_a_returned_view(wrap):
    def function(x):
        hidden = x.sin()
        first = hidden[:, 0]
        return hidden, first, first.square().sum() + hidden.sum()

    x = leaf(2, 3)
    hidden, first, loss = wrap(function)(x)
    return torch.autograd.grad(loss, (first, hidden, x))


@everywhere
def test_pieces_of_a_split_share_memory_and_refuse_writes(wrap):
    x = leaf(4, 2)
    top, bottom = wrap(lambda x: (x * 2).chunk(2))(x)
    shared = top.untyped_storage().data_ptr() == bottom.untyped_storage().data_ptr()
    return shared, torch.autograd.grad((top * bottom).sum(), x), outcome(lambda: top.mul_(2))


@everywhere
def test_a_copy_that_changes_nothing_is_still_a_copy(wrap):
    x = torch.ones(2, 2)
    results = wrap(lambda x: (x.clone(), x * 1, x.t().clone(), torch.tensor([1.0, 2.0])))
    for _ in range(2):
        outputs = results(x)
        for position, output in enumerate(outputs):
            output.add_(position + 1)
    return x, outputs


@everywhere
def test_equal_gradients_do_not_share_memory(wrap):
    a, b, x = leaf(4), leaf(4), torch.randn(20, 4)
    wrap(lambda a, b, x: ((x + a) + (x + b)).sin().sum())(a, b, x).backward()
    a.grad.zero_()
    return a.grad, b.grad


@everywhere
def test_one_tensor_given_twice_and_then_two_tensors(wrap):
    def function(a, b):
        a.mul_(2)
        return a + b

    function, x = wrap(function), leaf(3)
    h = x * 1
    results = function(h, h), function(x * 1, x * 1)
    return results, torch.autograd.grad(sum(results).sum() + h.sum(), x)


@everywhere
def test_overlapping_views_with_history_at_changing_offsets(wrap):
    def function(a, b):
        a.mul_(3)
        return a, (b * b).sum()

    function, seen = wrap(function), []
    for shift in (1, 2, 3, 0):
        x = leaf(6)
        base = x * 1
        a = base[:3]
        same, loss = function(a, base[shift : shift + 3])
        seen.append((same is a, base, loss, torch.autograd.grad(loss + base.sum(), x)))
    return seen


@without_dynamo
def test_an_argument_that_overlaps_a_closure(wrap):
    state = torch.arange(4.0)
    function = wrap(lambda x: x.add_(1).sum() + state.sum())
    return function(torch.ones(2)), function(state[1:3]), function(state.detach()[2:]), function(state), state


@everywhere
def test_interleaved_inputs_that_do_not_overlap(wrap):
    base = torch.arange(8.0)
    return wrap(lambda even, odd: even.add_(odd) * odd)(base[::2], base[1::2]), base


@without_dynamo
def test_as_strided_follows_the_offset_of_each_call(wrap):
    base = torch.arange(8.0)
    function = wrap(lambda x: x.as_strided((2,), (1,), 3) * 2)
    return function(base[1:6]), function(base[2:7])


@without_dynamo
def test_a_module_that_assigns_its_state(wrap):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.hidden = nn.Linear(2, 2), None
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            self.hidden = self.cell(x if self.hidden is None else x + self.hidden).tanh()
            return self.hidden.sum()

    module = Recurrent()
    function = wrap(module)
    loss = sum(function(torch.ones(2)) for _ in range(4))
    return module.hidden, module.calls, torch.autograd.grad(loss, module.cell.weight)


@without_dynamo
def test_a_copy_onto_itself_and_a_write_to_nothing_give_a_new_history(wrap):
    def function(h, empty, w):
        h.copy_(h)
        empty.add_(w)
        return h.t()

    x, w = leaf(2, 3), leaf(1)
    h, empty = x * 1, leaf(0) * 1
    return torch.autograd.grad(wrap(function)(h, empty, w).square().sum() + empty.sum(), (x, w))


@without_dynamo
def test_as_strided_reads_between_and_around_the_elements_of_an_input(wrap):
    function = wrap(lambda x: x.as_strided((2, 3), (1, 2), 0) * 2)
    return [function(torch.randn(12)[3:9:2]) for _ in range(2)]


@pytest.mark.parametrize("is_written", [True, False])
def test_a_view_whose_base_was_restrided_gets_eagers_gradient(is_written):
    def scenario(wrap):
        def function(h):
            view = h[0] if is_written else h.view(-1)
            h.t_()
            return view.mul_(2) if is_written else view

        x = leaf(4, 4)
        return torch.autograd.grad(wrap(function)(x * 1).square().sum(), x)

    with pytest.warns(foregrad.FallbackWarning, match="a change of strides in place"):
        check_scenario(scenario, "direct", fallback=True)


@everywhere
def test_a_lone_view_is_still_a_view(wrap):
    """Writing to a view drops its hooks."""
    x = leaf(4)
    y = wrap(lambda x: (x * 2).view(2, 2))(x)
    y.register_hook(lambda gradient: gradient * 10)
    before = torch.autograd.grad(y.sum(), x, retain_graph=True)
    return y._is_view(), before, torch.autograd.grad(y.mul_(3).sum(), x)


@directly
def test_only_the_written_one_of_two_unlinked_inputs_gets_a_new_version(wrap):
    x, w = torch.randn(4), leaf(4)
    product, alias = x * w, x.data
    result = wrap(lambda x, alias: alias[1:].add_(1).sum() + x)(x, alias)
    return result, x._version, alias._version > 0, torch.autograd.grad(product.sum(), w)


def test_a_backward_that_needs_an_unlinked_input_runs_eagerly():
    def scenario(wrap):
        x, w = torch.randn(4), leaf(4)
        product = wrap(lambda x, alias, w: alias.add_(1).sum() + x * w)(x, x.data, w)
        x.zero_()
        return outcome(product.sum().backward)

    with pytest.warns(foregrad.FallbackWarning, match="does not link"):
        check_scenario(scenario, "direct", fallback=True)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("layer", [torch.nn.functional.linear, torch.mul, lambda x, w: x @ w[:, :2].sin()])
def test_data_that_is_replaced_before_the_backward(layer, create_graph, entry):
    """Eager sees that where it saved the tensor itself, and not where it saved a view."""

    def scenario(wrap):
        function, seen = wrap(lambda x, weight: layer(x, weight).sum()), []
        for _ in range(3):
            loss = function(x := leaf(3, 3), weight := leaf(3, 3))
            weight.data = weight.data + 1
            seen += (
                torch.autograd.grad(loss, x, create_graph=create_graph) if create_graph else [loss.backward(), x.grad]
            )
            seen += torch.autograd.grad(seen[-1].square().sum(), weight) if create_graph else [weight.grad]
        return seen

    check_scenario(scenario, entry)


@pytest.mark.parametrize("use", [torch.mul, lambda w, u: w * u[None], lambda w, u: w / torch.mv(w.outer(w), u)])
def test_data_that_is_replaced_in_each_of_two_calls_before_one_backward(use):
    def scenario(wrap):
        def function(w, u):
            u.data = u.data * 2 + w.detach()
            return use(w, u).sum()

        function, w, u = wrap(function), leaf(3), torch.randn(3)
        (function(w, u) + function(w, u)).backward()
        return w.grad, u

    check_scenario(scenario, "direct")


def test_data_that_is_replaced_where_eager_saves_the_tensor_and_a_view_of_it():
    def scenario(wrap, change=0):
        loss = wrap(lambda x, w: (x @ w + x @ w.t()).sum())(x := leaf(3, 3), weight := leaf(3, 3))
        weight.data = weight.data + change
        return torch.autograd.grad(loss, (x, weight))

    check_scenario(scenario, "direct")
    with pytest.raises(foregrad.ForegradError, match="Replace it after the backward"):
        scenario(strict, 1)


@pytest.mark.parametrize(
    "other",
    [lambda memory: memory[0].clone() + 1, lambda memory: memory[1], lambda memory: memory[0].t()],
    ids=["storage", "offset", "strides"],
)
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_saved_view_keeps_its_memory_when_the_data_is_replaced(other, entry):
    def scenario(wrap):
        step, gradients = wrap(lambda x, weight: (x @ weight.t()).tanh().sum()), []
        for is_replaced, create_graph in (False, False), (True, False), (False, False), (True, True):
            memory, x, weight = torch.randn(2, 4, 4), leaf(3, 4), nn.Parameter(torch.empty(0))
            weight.data = memory[0]
            loss = step(x, weight)
            if is_replaced:
                weight.data = other(memory)
            if create_graph:
                loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            loss.backward()
            gradients += x.grad, weight.grad
        return gradients

    check_scenario(scenario, entry)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_saved_view_keeps_its_memory_for_a_second_backward(requires_grad, entry):
    def scenario(wrap):
        x, weight = leaf(3, 4), nn.Parameter(torch.randn(4, 4), requires_grad)
        loss = wrap(lambda x, weight: (x @ weight.t()).tanh().sum())(x, weight)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        weight.data = torch.randn(4, 4)
        slope.square().sum().backward()
        return x.grad, weight.grad

    check_scenario(scenario, entry)
