"""What foregrad's side of the AOTAutograd API does beyond PyTorch's."""

import contextlib
from unittest import mock

import pytest
import torch
from oracle import as_it_is, check_scenario, compare, compiled_graphs, leaf, steps, strict
from torch import fx, nn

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
            assert node.meta["val"].shape == (2, 3) and "lambda x: x.sin()" in node.meta["stack_trace"]
    assert len(graphs) == 2


def test_an_absent_tangent_prunes_the_backward():
    def scenario(wrap):
        x, y = torch.zeros(4, requires_grad=True), leaf(4)
        first, _, third = wrap(lambda x, y: (x * 2, x.sqrt() * y, (x + 1).chunk(2)[0]))(x, y)
        return torch.autograd.grad(first.sum() + third.sum(), (x, y), allow_unused=True)

    check_scenario(scenario, "fx")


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


def test_what_has_no_fx_form_falls_back():
    with pytest.warns(foregrad.FallbackWarning, match="depends on data"):
        compare(torch.ones(2), foregrad.aot_function(lambda x: x[x > 0], as_it_is)(torch.tensor([1.0, -1, 1])))


def test_a_second_derivative_through_decompositions_is_refused():
    x = leaf(3)
    result = foregrad.aot_function(torch.sin, as_it_is, decompositions={aten.cos: torch.sin})(x)
    with pytest.raises(foregrad.ForegradError, match="create_graph"):
        torch.autograd.grad(result.sum(), x, create_graph=True)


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
            self.a = self.b = nn.Parameter(torch.randn(3))
            self.register_buffer("steps", torch.zeros(()))
            self.offset = torch.randn(3)

        def forward(self, x, y):
            self.steps = self.steps + 1
            return [(x * self.a - y * self.b * self.steps + self.offset).square().sum()]

    net, x, y = Module(), torch.randn(2, 3), torch.randn(3, 2).t()
    module, signature = foregrad.aot_export_module(net, (x, x), trace_joint=True, output_loss_index=0)
    assert [*signature.buffers_to_mutate.values()] == ["steps"]
    assert [*signature.backward_signature.gradients_to_parameters.values()] == ["a", "b"]
    with torch.no_grad():
        results = module(net.a, net.b, net.steps, x, y)
    (loss,) = net(x, y)
    compare([net.steps, loss.detach(), *torch.autograd.grad(loss, net.a) * 2], results)


def test_exporting_a_model_that_has_only_fake_tensors():
    with torch._subclasses.FakeTensorMode():
        module, _ = foregrad.aot_export_module(nn.Linear(3, 2), (torch.empty(4, 3),), trace_joint=False)
    net, x = nn.Linear(3, 2), torch.randn(4, 3)
    compare([net(x)], module(net.weight, net.bias, x))
