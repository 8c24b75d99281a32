"""What foregrad's side of the AOTAutograd API does beyond PyTorch's."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import as_it_is, check_scenario, compare, compiled_graphs, leaf, steps, strict
from torch import fx, nn
from torch._decomp import core_aten_decompositions

import foregrad

aten = torch.ops.aten
STRICT = {"fallback": False}


@torch.library.custom_op("test_fx::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return total.add_(x) * 2


accumulate.register_fake(lambda total, x: torch.empty_like(total))


def test_other_shapes_dtypes_and_constants_compile_again():
    compiled = strict(lambda x, n: x.reshape(-1) * n + x.shape[0], "fx")
    with compiled_graphs() as graphs:
        for x, n in [(torch.ones(2), 2), (torch.ones(3, 2), 2), (torch.ones(2).double(), 2), (torch.ones(2), 3)] * 2:
            compare(x.reshape(-1) * n + x.shape[0], compiled(x, n))
    assert len(graphs) == 4


def test_our_own_path_makes_no_fx_graph():
    x, rules = leaf(3), {aten.sin: lambda x: x * 2}
    with mock.patch.object(fx.Graph, "__init__", side_effect=AssertionError), compiled_graphs() as graphs:
        result = foregrad.aot_function(torch.sin, None, None, foregrad.default_partition, rules, options=STRICT)(x)
        compare([x * 2, x.cos().detach()], [result, *torch.autograd.grad(result.sum(), x)])
    assert [*map(steps, graphs)] == [["kernel"], ["kernel"]]


def test_nodes_carry_fake_values_and_the_users_line():
    with compiled_graphs() as graphs:
        strict(lambda x: x.sin(), "fx")(leaf(2, 3)).sum().backward()
    for module in graphs:
        for node in (node for node in module.graph.nodes if node.op == "call_function"):
            assert node.meta["val"].shape == node.meta["tensor_meta"].shape == (2, 3)
            assert "lambda x: x.sin()" in node.meta["stack_trace"]
    assert len(graphs) == 2


def test_an_absent_tangent_prunes_the_backward():
    def scenario(wrap):
        x, y = torch.zeros(4, requires_grad=True), leaf(4)
        first, _, third = wrap(lambda x, y: (x * 2, x.sqrt() * y, (x + 1).chunk(2)[0]))(x, y)
        return torch.autograd.grad(first.sum() + third.sum(), (x, y), allow_unused=True)

    check_scenario(scenario, "fx")


class Shifting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 1


def test_the_history_behind_an_unused_output_does_not_run():
    def scenario(wrap):
        x, y, seen = leaf(3), leaf(3), []
        first, _ = wrap(lambda x, h: (x.sin(), h.cos() * x))(x, hidden := Shifting.apply(y))
        hidden.register_hook(seen.append)
        first.sum().backward()
        return x.grad, y.grad, seen

    check_scenario(scenario, "fx")


class Asking(Shifting):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * (2 if gradient.is_contiguous() else 3)


def test_a_custom_backward_that_asks_sees_the_tangents_layout():
    def scenario(wrap):
        y = wrap(lambda x: Asking.apply(x))(x := leaf(2, 3))
        return [torch.autograd.grad(y, x, given, True) for given in (torch.randn(2, 3), torch.randn(3, 2).t())]

    check_scenario(scenario, "fx")


def test_pruning_a_backward_that_takes_no_sizes():
    from torch._functorch.partitioners import min_cut_rematerialization_partition as partition

    def function(x):
        return x.sin().unbind(1)

    compiled = foregrad.aot_function(function, as_it_is, None, partition, dynamic=True, options=STRICT)
    for x in (leaf(3, 2), leaf(5, 2)):
        compare(*(torch.autograd.grad(own(x)[0].sum(), x) for own in (function, compiled)))


@pytest.mark.parametrize(
    "norm", [nn.LayerNorm(3), nn.GroupNorm(2, 4), nn.BatchNorm1d(4)], ids=["layer", "group", "batch"]
)
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_norm_under_autocast(norm, is_captured):
    net, x = nn.Sequential(nn.Linear(3, 3), norm), leaf(2, 4, 3)
    with torch.autocast("cpu"):
        compiled = foregrad.aot_compile(foregrad.aot_capture(net, (x,)), as_it_is) if is_captured else strict(net, "fx")
        results = net(x), compiled(x)
    compare(*([own, *torch.autograd.grad(own.sin().sum(), [x, *net.parameters()])] for own in results))


def test_a_compiler_may_change_the_graph_that_it_is_given():
    def doubling(module, examples):
        for node in module.graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            node.update_arg(1, node.args[1] * 2)
        module.recompile()
        return module

    x = leaf(2)
    first, second = foregrad.aot_function(lambda x: (x * 3, x + 1), as_it_is, doubling)(x)
    gradients = [torch.autograd.grad(own.sum(), x, retain_graph=True)[0] for own in (first + second, first)]
    compare([torch.full((2,), 7.0), torch.full((2,), 6.0)], gradients)
    captured = foregrad.aot_capture(lambda x: x * 3, (x := x.detach(),))
    compare([x * 6] * 2, [foregrad.aot_compile(captured, doubling)(x) for _ in range(2)])


@pytest.mark.parametrize("compiler", [as_it_is, None])
def test_attention_and_a_loss_train_through_core_atens_decompositions(compiler):
    def function(x):
        return F.cross_entropy(F.scaled_dot_product_attention(x, x.sin(), x, is_causal=True)[0, 0], torch.arange(3))

    x = leaf(1, 1, 3, 4)
    compiled = foregrad.aot_function(function, compiler, decompositions=core_aten_decompositions(), options=STRICT)
    compare(*([loss := own(x), *torch.autograd.grad(loss, x)] for own in (function, compiled)))


def test_attention_is_decomposed_for_inference():
    args, rules = (torch.randn(1, 1, 3, 4),) * 3, core_aten_decompositions()
    module = foregrad.aot_capture(F.scaled_dot_product_attention, args, decompositions=rules).graph_module
    assert "bmm" in module.code and "attention" not in module.code


def test_an_lstm_trains_and_exports():
    class Module(nn.LSTM):
        def forward(self, x):
            return [super().forward(x)[0].sum()]

    net, x = Module(3, 2), torch.randn(4, 2, 3)
    module, _ = foregrad.aot_export_module(net, (x,), trace_joint=True, output_loss_index=0)
    want, got = (
        [loss := own(x)[0], *torch.autograd.grad(loss, [*net.parameters()])] for own in (net, strict(net, "fx"))
    )
    compare(want, got)
    with torch.no_grad():
        compare([own.detach() for own in want], module(*net.parameters(), x))


def test_a_saved_view_of_an_overwritten_weight_is_noticed():
    from torch._functorch.partitioners import default_partition

    weight = leaf(3, 3)
    result = foregrad.aot_function(lambda x, w: x @ w.t(), as_it_is, None, default_partition)(leaf(2, 3), weight)
    weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_recomputing_from_an_input_that_is_then_overwritten():
    def function(x, w):
        result = (x * 2 * w).sin().sin()
        x.zero_()
        return result

    partition, w = foregrad.min_cut_rematerialization_partition, leaf(1)
    compiled = foregrad.aot_function(function, as_it_is, None, partition, options=STRICT)
    compare(*(torch.autograd.grad(own(torch.arange(9.0), w).sum(), w) for own in (function, compiled)))


@pytest.mark.parametrize("compiler", [as_it_is, None])
def test_another_librarys_operator_that_writes(compiler):
    total, x = torch.ones(3), torch.arange(3.0)
    compiled = foregrad.aot_compile(foregrad.aot_capture(accumulate, (total, x)), compiler, options=STRICT)
    compare([(1 + x) * 2, 1 + x], [compiled(total, x), total])


def test_what_a_compiler_assumes_of_a_size_is_guarded():
    def compiler(module, examples):
        is_short = bool(examples[0].shape[0] < 8)
        return lambda x: [x * 0 + is_short]

    compiled = foregrad.aot_function(torch.neg, compiler, dynamic=True, options=STRICT)
    assert [compiled(torch.ones(size))[0].item() for size in (3, 20, 5)] == [1, 0, 1]


def test_only_the_backward_compiler_is_another():
    x = leaf(3)
    with compiled_graphs() as graphs:
        foregrad.aot_function(torch.sin, bw_compiler=as_it_is, options=STRICT)(x).sum().backward()
    compare(x.detach().cos(), x.grad)
    assert steps(graphs[0]) == ["kernel"] and isinstance(graphs[1], fx.GraphModule)


def test_an_error_that_the_function_catches_leaves_things_as_in_eager():
    def function(x, index):
        x.add_(torch.rand(3))
        try:
            return x[index]
        except IndexError:
            return x.sum()

    def scenario(wrap):
        compiled, x = wrap(function), torch.ones(3)
        return [compiled(x, torch.tensor([index])) for index in (1, 7)], x, torch.rand(2)

    with pytest.warns(foregrad.FallbackWarning, match="catches"):
        assert check_scenario(scenario, "fx", fallback=True)


def test_what_has_no_fx_form_falls_back():
    with pytest.warns(foregrad.FallbackWarning, match="depends on data"):
        compare(torch.ones(2), foregrad.aot_function(lambda x: x[x > 0], as_it_is)(torch.tensor([1.0, -1, 1])))


def curved(x, w):
    hidden = torch.nn.functional.layer_norm(torch.nn.functional.silu(x @ w + 1), [3])
    return (torch.nn.functional.dropout(hidden, 0.2).tanh().sum() * torch.linalg.det(w + 1)).square()


def second_derivatives(function):
    torch.manual_seed(1)
    x, w = leaf(2, 3, dtype=torch.float64), leaf(3, 3, dtype=torch.float64)
    (slope,) = torch.autograd.grad(function(x, w), w, create_graph=True)
    return slope, torch.autograd.grad(slope.square().sum(), (x, w))


@pytest.mark.parametrize("way", ["decompositions", "partitioner", "capture"])
def test_a_second_derivative_after(way):
    if way == "capture":
        examples = leaf(2, 3, dtype=torch.float64), leaf(3, 3, dtype=torch.float64)
        function = foregrad.aot_compile(foregrad.aot_capture(curved, examples), as_it_is)
    elif way == "partitioner":
        from torch._functorch.partitioners import min_cut_rematerialization_partition

        function = foregrad.aot_function(curved, as_it_is, None, min_cut_rematerialization_partition)
    else:
        rules = torch._decomp.get_decompositions([aten.silu, aten.silu_backward, aten.native_layer_norm_backward])
        function = foregrad.aot_function(curved, as_it_is, decompositions=rules, options={"fallback": False})
    compare(second_derivatives(curved), second_derivatives(function))


def test_a_second_derivative_of_an_edited_graph_is_refused():
    captured = foregrad.aot_capture(torch.sin, [x := leaf(3)])
    (sine,) = captured.graph_module.graph.find_nodes(op="call_function", target=aten.sin.default)
    sine.target = aten.tanh.default
    with pytest.raises(foregrad.ForegradError, match="create_graph"):
        torch.autograd.grad(foregrad.aot_compile(captured, as_it_is)(x).sum(), x, create_graph=True)


def test_a_saved_input_that_eager_does_not_save_may_be_overwritten():
    x, w = leaf(3), leaf(4, 3)
    partition = foregrad.min_cut_rematerialization_partition
    result, want = foregrad.aot_function(lambda x, w: (x + 1) * w, as_it_is, None, partition)(x, w), x.detach() + 1
    x.detach().zero_()
    compare(want.expand(4, 3), torch.autograd.grad(result.sum(), w)[0])


@pytest.mark.parametrize(
    "arguments", [{"fw_compiler": "inductor"}, {"decompositions": [aten.sin]}, {"decompositions": {torch.sin: abs}}]
)
def test_wrong_arguments(arguments):
    with pytest.raises(TypeError, match=next(iter(arguments))):
        foregrad.aot_function(torch.sin, **arguments)


def test_metadata_between_the_stages():
    def function(written, restrided, viewed, quiet):
        written.mul_(viewed.sum())
        restrided.t_()
        with torch.no_grad():
            quiet.add_(1)
        hidden = viewed * 2
        return hidden, 3, hidden[0], viewed[1], written

    def inputs():
        return torch.ones(2), torch.ones(2, 3), torch.ones(2, 2, requires_grad=True), torch.ones(1, requires_grad=True)

    captured, plain = foregrad.aot_capture(function, given := inputs()), foregrad.PlainAOTInput
    compare(inputs(), given)
    assert [(own.mutates_data, own.mutates_metadata, own.mutations_under_no_grad) for own in captured.inputs] == [
        (True, False, False),
        (False, True, False),
        (False, False, False),
        (True, False, True),
    ]
    assert [(own.desc.idx, own.kind, own.base) for own in captured.outputs] == [
        (0, "fresh", None),
        (2, "view_of_intermediate", foregrad.PlainAOTOutput(0)),
        (3, "view_of_input", plain(2)),
        (4, "input", plain(0)),
    ]

    def observe(run):
        results = run(*(given := inputs()))
        return results, given, torch.autograd.grad(sum(results[i].sum() for i in (0, 2, 3, 4)), given[2])

    compare(observe(function), observe(foregrad.aot_compile(captured, options=STRICT)))


def test_a_compiled_capture_takes_other_layouts_and_refuses_other_shapes():
    net = nn.Linear(3, 3)
    compiled = foregrad.aot_compile(foregrad.aot_capture(net, (torch.ones(3, 3),)), options=STRICT)
    x = torch.randn(3, 3).t()
    compare(net(x), compiled(x))
    with torch.no_grad():
        compare(net(x), compiled(x))
    with pytest.raises(foregrad.ForegradError, match=r"tensor 0 is float32\[2, 3\], and not float32\[3, 3\]"):
        compiled(torch.ones(2, 3))
    with pytest.raises(foregrad.ForegradError, match="tensor 0 needs a gradient"):
        compiled(leaf(3, 3))


def test_an_edit_may_use_any_torch_function_but_must_keep_the_signature():
    with contextlib.ExitStack() as stack:
        joint = foregrad.aot_export_joint_with_descriptors(stack, nn.Tanh(), (x := leaf(3),))
    graph = joint.graph_module.graph
    primal = graph.find_nodes(op="placeholder")[0]
    (tanh,) = primal.users
    with graph.inserting_before(tanh):
        tanh.args = (graph.call_method("flip", (primal, 0)),)
    compare(x.flip(0).tanh(), foregrad.aot_compile_joint_with_descriptors(joint, options=STRICT)(x))
    tanh.args[0].target, tanh.args[0].args = "double", (primal,)
    with pytest.raises(foregrad.ForegradError, match=r"no longer float32\[3\]"):
        foregrad.aot_compile_joint_with_descriptors(joint)
    graph.output_node().args = (graph.output_node().args[0][:1],)
    with pytest.raises(foregrad.ForegradError, match="An edit must keep them"):
        foregrad.aot_compile_joint_with_descriptors(joint)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(2, 2))

    def forward(self, batch):
        return self.function(self.weight, batch["image"])


@pytest.mark.parametrize(
    ("function", "joint", "message"),
    [
        (lambda w, x: [(x.t_() * w).sum()], False, r"""test_fx.py:\d+ changes .* "batch\['image'\]".*\n.*x\.t_\(\)"""),
        (lambda w, x: [(x.mul_(2) * w).sum()], True, r"""test_fx.py:\d+ writes .* "batch\['image'\]".*\n.*x\.mul_"""),
        (lambda w, x: [(w.detach().mul_(2) * x * w).sum()], True, r"test_fx.py:\d+ writes to the input 'weight'"),
        (lambda w, x: [x * w], True, "no newly computed scalar"),
        (lambda w, x: [(x * w).sum(), x * 2], True, "index 1 that requires grad"),
        (lambda w, x: [(x * w).sum().detach()], True, "does not require grad"),
        (lambda w, x: [x.sum()], True, "does not depend on 'weight'"),
    ],
)
def test_what_export_forbids(function, joint, message):
    with pytest.raises(foregrad.ForegradError, match=message):
        foregrad.aot_export_module(Calling(function), [{"image": leaf(2, 2)}], trace_joint=joint, output_loss_index=0)


def test_an_exported_backward_still_writes_to_its_inputs():
    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            ctx.count = count
            return x * count

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.count.add_(1), None

    model, count = Calling(lambda w, x: [Counting.apply(w, x).sum()]), torch.ones(2, 2)
    graph, signature = foregrad.aot_export_module(model, [{"image": count}], trace_joint=True, output_loss_index=0)
    loss, gradient = graph(model.weight.detach(), count)
    assert torch.equal(count, torch.full((2, 2), 2.0)) and torch.equal(gradient, count) and loss == model.weight.sum()
    assert signature.inputs_mutated_in_backward == signature.user_inputs


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: [x.add_(1) * 2], "changes the input 'x'"), (lambda x: [x[0]], "alias"), (lambda x: x * 2, "flat")],
)
def test_what_the_simple_export_forbids(function, message):
    with pytest.raises(foregrad.ForegradError, match=message):
        foregrad.aot_export_joint_simple(function, (torch.ones(2),), trace_joint=False)


def test_an_exported_graph_holds_for_other_inputs_than_its_examples():
    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = self.b = nn.Linear(3, 3, bias=False)
            self.register_buffer("steps", torch.zeros(()))
            self.offset = torch.randn(3)

        def forward(self, x, y):
            self.steps = self.steps + 1
            return [(self.a(x) - self.b(y) * self.steps + self.offset).square().sum()]

    net, x, y = Module(), torch.randn(2, 3), torch.randn(3, 2).t()
    module, signature = foregrad.aot_export_module(net, (x, x), trace_joint=True, output_loss_index=0)
    assert [*signature.buffers_to_mutate.values()] == ["steps"]
    assert [*signature.backward_signature.gradients_to_parameters.values()] == ["a.weight", "b.weight"]
    with torch.no_grad():
        results = module(net.a.weight, net.b.weight, net.steps, x, y)
    (loss,) = net(x, y)
    compare([net.steps, loss.detach(), *torch.autograd.grad(loss, net.a.weight), torch.zeros(3, 3)], results)


class Stateful(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight, self.plain = function, nn.Parameter(torch.randn(2)), torch.ones(2)
        self.register_buffer("mean", torch.randn(2))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def test_export_keeps_what_a_buffer_held_before_it_was_assigned_and_drops_other_assignments():
    def function(self, x):
        old, self.hidden = self.mean, self.weight * self.mean
        self.mean = old + x
        return self.hidden.square().sum(), old

    net, x = Stateful(function), torch.randn(2)
    module, signature = foregrad.aot_export_module(net, (x,), trace_joint=True, output_loss_index=0)
    assert len(signature.user_outputs) == 2 and not hasattr(net, "hidden")
    with torch.no_grad():
        results = module(*copy.deepcopy([*net.parameters(), *net.buffers()]), x)
    loss, old = net(x)
    compare([net.mean, loss.detach(), old, *torch.autograd.grad(loss, net.weight)], results)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: self.mean * x.item(), "the value of the input 'x'"),
        (lambda self, x: x * 2 if self.steps else x * 3, "the value of the input 'steps'"),
        (lambda self, x: setattr(self, "mean", x * 2), "'mean' another shape"),
        (lambda self, x: setattr(self, "plain", self.plain + x) or self.plain, "assigns the tensor 'plain'"),
    ],
)
def test_export_does_not_freeze_what_changes_between_calls(function, message):
    with pytest.raises(foregrad.ForegradError, match=message):
        foregrad.aot_export_module(Stateful(function), (torch.tensor(2.0),), trace_joint=False)


def test_a_tied_parameter_that_is_used_under_one_name_only():
    net, x = Stateful(lambda self, x: [(self.twin * x).sum()]), torch.randn(2)
    net.twin = net.weight
    module, _ = foregrad.aot_export_module(net, (x,), trace_joint=True, output_loss_index=0)
    compare([torch.zeros(2), x], module(net.weight, net.twin, *net.buffers(), x)[1:])


def test_exporting_dynamos_symbolic_graph():
    def backend(module, examples):
        return foregrad.aot_export_module(module, examples, trace_joint=False)[0]

    compiled = torch.compile(lambda x: x.sin() * x.shape[0], backend=backend, dynamic=True)
    for x in (torch.randn(3), torch.randn(5)):
        compare(x.sin() * len(x), compiled(x))


@pytest.mark.parametrize("context", [torch._subclasses.FakeTensorMode(), torch.device("meta")], ids=["fake", "meta"])
def test_exporting_a_model_that_has_no_data(context):
    with context:
        module, _ = foregrad.aot_export_module(nn.Linear(3, 2), (torch.empty(4, 3),), trace_joint=False)
    net, x = nn.Linear(3, 2), torch.randn(4, 3)
    compare([net(x)], module(net.weight, net.bias, x))
