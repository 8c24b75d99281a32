"""Each program takes the namespace that it imports from, and must observe the same with PyTorch's as with ours."""

import contextlib
import copy
import dataclasses
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from oracle import compare, leaf
from torch import nn
from torch._functorch import aot_autograd, partitioners
from torch._functorch._aot_autograd import descriptors

import foregrad

aten = torch.ops.aten
PYTORCH = SimpleNamespace(**{**vars(descriptors), **vars(partitioners), **vars(aot_autograd)})
pytestmark = pytest.mark.filterwarnings("error::foregrad.FallbackWarning")


def as_pytorch(program):
    def test():
        observed = []
        for api in (PYTORCH, foregrad):
            torch.compiler.reset()
            torch.manual_seed(0)
            observed.append(program(api))
        compare(*observed)

    return test


class Recording:
    """A compiler that notes each graph's role, and its numbers of inputs and outputs."""

    def __init__(self, api):
        self.api, self.seen, self.graphs = api, [], []

    def __call__(self, role):
        def compile_(module, examples):
            self.graphs.append(module)
            self.seen.append((role, len(examples), len(module.graph.output_node().args[0])))
            return self.api.make_boxed_func(module.forward)

        return compile_


def targets(module):
    return [node.target for node in module.graph.nodes if node.op == "call_function"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Linear(4, 2)

    def forward(self, x):
        logits = self.head(self.norm(self.conv(x)).relu())
        return logits.square().mean(), logits.detach()


def state_of(module):
    return [*module.parameters(), *module.buffers()]


def trained(module, results):
    results[0].backward()
    return results, [parameter.grad for parameter in module.parameters()], [*module.buffers()]


@as_pytorch
def test_three_compilers(api):
    record, x, y = Recording(api), leaf(4), leaf(4)

    def function(x, y, scale):
        return {"a": x.sin() * scale, "b": (x * y).cos()}

    def compiled():
        return api.aot_function(function, record("fw"), record("bw"), inference_compiler=record("inference"))

    results = compiled()(x, y, 2)
    gradients = torch.autograd.grad(results["a"].sum() + results["b"].sum(), (x, y))
    with torch.no_grad():
        return results, gradients, compiled()(x, y, 2), record.seen


@as_pytorch
def test_the_other_compilers_default_to_the_forward_one(api):
    record, x = Recording(api), leaf(3)
    api.aot_function(torch.sin, record("only"))(x).sum().backward()
    return x.grad, api.aot_function(torch.sin, record("only"))(x.detach()), record.seen


@as_pytorch
def test_a_module(api):
    record, net = Recording(api), Net()
    compiled = api.aot_module(net, record("fw"), record("bw"))
    results = trained(net, compiled(torch.randn(5, 2, 4)))
    return (
        results,
        record.seen[0][:2],
        record.seen[1][2],
        [key.removeprefix("orig_module.") for key in compiled.state_dict()],
    )


@pytest.mark.parametrize("name", ["default_partition", "min_cut_rematerialization_partition"])
@pytest.mark.parametrize("owner", [PYTORCH, foregrad], ids=["pytorch's", "ours"])
def test_either_partitioner_works_on_either_joint_graph(owner, name):
    def program(api):
        record, inputs, descs = Recording(api), (leaf(64), leaf(64), leaf(64)), []

        def partition(joint, joint_inputs, **keywords):
            descs.extend(repr(node.meta["desc"]) for node in joint.graph.find_nodes(op="placeholder"))
            return getattr(owner, name)(joint, joint_inputs, **keywords)

        result = api.aot_function(lambda a, b, c: (a + b + c).cos().cos(), record("fw"), None, partition)(*inputs)
        gradients = torch.autograd.grad(result.sum(), inputs)
        assert record.seen[0] == ("fw", 3, 3 if name == "default_partition" else 2)
        return result, gradients, record.seen, descs

    as_pytorch(program)()


@as_pytorch
def test_decompositions_reach_both_graphs(api):
    record, x = Recording(api), leaf(2, 3)
    rules = {aten.cos.default: lambda x: (x + torch.pi / 2).sin(), aten.t.default: lambda x: x.permute(1, 0)}
    result = api.aot_function(lambda x: x.t().sin().cos_(), record("any"), decompositions=rules)(x)
    gradient = torch.autograd.grad(result.sum(), x)
    assert rules.keys().isdisjoint(target for graph in record.graphs for target in targets(graph))
    return result, gradient


@pytest.mark.parametrize("keeps", [False, True])
def test_input_mutations(keeps):
    def program(api):
        record, x = Recording(api), torch.ones(2, 3)

        def function(x):
            x[0].mul_(2)
            return x + 1

        result = api.aot_function(function, record("any"), keep_inference_input_mutations=keeps)(x)
        assert (aten.copy_.default in targets(record.graphs[0])) == keeps
        return result, x, x._version > 0, record.seen

    as_pytorch(program)()


@as_pytorch
def test_dynamic_sizes_and_static_parameters(api):
    record, weight = Recording(api), leaf(4, 5)
    compiled = api.aot_function(lambda w, x: (x @ w).view(-1).sin(), record("any"), num_params_buffers=1, dynamic=True)
    results = [compiled(weight, torch.randn(rows, 4)) for rows in (3, 7)]
    fakes = [node.meta["val"] for node in record.graphs[0].graph.find_nodes(op="placeholder")]
    varies = [[isinstance(size, torch.SymInt) and size.node.is_symbolic() for size in fake.shape] for fake in fakes]
    return results, torch.autograd.grad(results[1].sum(), weight), varies[0], varies[1][0], len(record.seen)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11's own function, the oracle, has no pre_grad_passes")
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_dynamo_backend(dynamic):
    def program(api):
        record, net = Recording(api), nn.Sequential(nn.Linear(4, 5), nn.ReLU())

        def relu_to_gelu(module, examples):
            for node in module.graph.find_nodes(op="call_function", target=F.relu):
                node.target, node.kwargs = F.gelu, {}
            module.recompile()
            return module

        def backend(module, examples):
            return api.aot_module_simplified(module, examples, record("fw"), record("bw"), pre_grad_passes=relu_to_gelu)

        compiled = torch.compile(lambda x: net(x), backend=backend, dynamic=dynamic)
        results = [trained(net, [compiled(torch.randn(rows, 4)).sum()]) for rows in (3, 6 if dynamic else 3)]
        assert aten.gelu.default in targets(record.graphs[0])
        return results, record.seen[0][:2], record.seen[1][2], len(record.seen)

    as_pytorch(program)()


@as_pytorch
def test_a_plain_module_simplified(api):
    record, net, x = Recording(api), Net(), torch.randn(5, 2, 4)
    compiled = api.aot_module_simplified(net, (x,), record("fw"))
    return trained(net, [*compiled(x)]), [name for name, _ in compiled.named_parameters()], record.seen[0][:2]


def by_position(module, signature):
    """The signature's fields, with each output's name replaced by its position."""
    outputs = {node.name: place for place, node in enumerate(module.graph.output_node().args[0])}
    fields = {field.name: getattr(signature, field.name) for field in dataclasses.fields(signature)}
    fields["inputs_mutated_in_backward"] = fields.pop("inputs_mutated_in_backward", [])  # older releases lack it
    fields |= vars(fields.pop("backward_signature") or SimpleNamespace())

    def convert(item):
        if isinstance(item, dict | list):
            return [*map(convert, item.items() if isinstance(item, dict) else item)]
        return tuple(map(convert, item)) if isinstance(item, tuple) else outputs.get(item, str(item))

    return {name: convert(item) for name, item in fields.items()}


@pytest.mark.parametrize("joint", [False, True])
def test_export_module(joint):
    def program(api):
        net, x = Net(), leaf(5, 2, 4)
        before = copy.deepcopy(state_of(net))
        module, signature = api.aot_export_module(net, [x], trace_joint=joint, output_loss_index=0)
        compare(before, state_of(net))
        if joint and api is PYTORCH:  # it forgets that the new contents of buffers come first
            signature.backward_signature.loss_output = signature.user_outputs[0]
        with torch.no_grad():
            return [result.detach() for result in module(*state_of(net), x)], by_position(module, signature)

    as_pytorch(program)()


@as_pytorch
def test_export_with_keywords_a_written_input_and_a_plain_tensor_attribute(api):
    class Module(nn.Module):
        def forward(self, pair, *, scale):
            pair[1].add_(1)
            return [pair[0] * scale * torch.tensor([1.0, 2.0]), pair[1].sum()]

    args, kwargs = ([torch.randn(2), torch.randn(3)],), {"scale": torch.randn(())}
    module, signature = api.aot_export_module(Module(), args, trace_joint=False, kwargs=kwargs)
    return [*module(*args[0], kwargs["scale"])], by_position(module, signature)


@as_pytorch
def test_tied_weights_are_exported_with_a_gradient_each(api):
    net, x = Net(), torch.randn(5, 2, 4)
    net.norm.bias = net.conv.bias
    module, signature = api.aot_export_module(net.eval(), [x], trace_joint=True, output_loss_index=0)
    with contextlib.ExitStack() as stack:
        joint = api.aot_export_joint_with_descriptors(stack, net, (x,))
        descs = [*map(repr, joint.graph_module.graph.output_node().meta["desc"])]
        compiled = api.aot_compile_joint_with_descriptors(joint)
    state = [*map(net.get_parameter, signature.parameters), *net.buffers()]
    with torch.no_grad():
        results = module(*state, x)
    return results, by_position(module, signature), descs, trained(net, compiled(*state, x))


@as_pytorch
def test_export_joint_simple(api):
    x, y = leaf(3), torch.randn(3)
    forward = api.aot_export_joint_simple(lambda x, y: (x * y, x.sin()), (x, y), trace_joint=False)
    joint = api.aot_export_joint_simple(lambda x, y: (x * y, x.sin()), (x, y), trace_joint=True)
    halves = api.default_partition(joint, (x, y), num_fwd_outputs=2)
    with torch.no_grad():
        results = halves[0](x, y)
        tangents = torch.ones(3), torch.full((3,), 2.0)
        return forward(x, y), joint([x, y], [*tangents]), results[:2], halves[1](*results[2:], *tangents)


@as_pytorch
def test_descriptors(api):
    net, x = Net(), leaf(5, 2, 4)
    with contextlib.ExitStack() as stack:
        joint = api.aot_export_joint_with_descriptors(stack, net, (x,))
        graph = joint.graph_module.graph
        descs = [node.meta["desc"] for node in graph.find_nodes(op="placeholder")]
        descs += graph.output_node().meta["desc"]
        assert isinstance(descs[0], api.ParamAOTInput) and descs[0].is_param()
        compiled = api.aot_compile_joint_with_descriptors(joint)
    specs = joint.params_spec, joint.buffers_spec, str(joint.in_spec), str(joint.out_spec)
    return trained(net, compiled(*state_of(net), x)), x.grad, [(repr(d), d and d.expr()) for d in descs], specs


@as_pytorch
def test_a_graph_compiles_as_it_was_edited(api):
    net, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), torch.randn(4, 3)
    with contextlib.ExitStack() as stack:
        joint = api.aot_export_joint_with_descriptors(stack, net, (x,))
        graph = joint.graph_module.graph
        graph.find_nodes(op="call_function", target=aten.tanh.default)[0].target = aten.sin.default
        output = graph.output_node()
        place = output.meta["desc"].index(api.GradAOTOutput(api.ParamAOTInput("0.bias")))
        gradient = output.args[0][place]
        with graph.inserting_before(output):
            scaled = graph.call_function(aten.mul.Tensor, (gradient, 10))
        scaled.meta = dict(gradient.meta)
        output.replace_input_with(gradient, scaled)
        joint.graph_module.recompile()
        compiled = api.aot_compile_joint_with_descriptors(joint)
    result = compiled(*net.parameters(), x)
    torch.testing.assert_close(result, net[0](x).sin())
    return trained(net, [result.sum()])


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.slow
def test_inductor_as_the_compiler(dynamic):
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table

    net = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU(), nn.BatchNorm1d(6), nn.Linear(6, 3))
    twin, rules = copy.deepcopy(net), select_decomp_table()
    compiled = foregrad.aot_module(twin, compile_fx_inner, decompositions=rules, dynamic=dynamic)
    for rows in (5, 9) if dynamic else (5,):
        x, labels = torch.randn(rows, 4), torch.randint(3, (rows,))
        compare(*(trained(run, [F.cross_entropy(run(x), labels)]) for run in (net, compiled)))


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return (torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False).mean(),)


def test_an_export_with_a_checkpoint_and_its_copies():
    model, x = Checkpointed(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)), torch.randn(3, 2)
    exported, _ = foregrad.aot_export_module(model, (x,), trace_joint=True, output_loss_index=0)
    parameters = [torch.randn_like(parameter).requires_grad_() for parameter in model.parameters()]
    loss = F.linear(F.linear(x, *parameters[:2]).tanh(), *parameters[2:]).mean()
    for module in (exported, copy.copy(exported), pickle.loads(pickle.dumps(exported))):
        compare([loss, *torch.autograd.grad(loss, parameters, create_graph=True)], [*module(*parameters, x)])
        with pytest.raises(foregrad.ForegradError, match="needs"):
            module(*parameters, torch.randn(6, 2))


def test_an_export_refuses_a_write_to_buffers_that_overlap():
    class Sharing(nn.Module):
        def forward(self, x):
            self.whole.add_(1)
            return (x * self.part,)

    model = Sharing()
    model.whole = nn.Buffer(torch.zeros(4))
    model.part = nn.Buffer(model.whole[:2])
    with pytest.raises(foregrad.ForegradError, match="shares memory"):
        foregrad.aot_export_module(model, (torch.ones(2),), trace_joint=False)


def test_a_recurrent_layer_compiles_with_descriptors():
    model, x = nn.GRU(1, 1), torch.ones(2, 1)
    joint = foregrad.aot_export_joint_with_descriptors(contextlib.ExitStack(), model, (x,))
    compare(model(x), foregrad.aot_compile_joint_with_descriptors(joint)(*model.parameters(), x))


class Collecting(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.last, self.all = {}, []

    def forward(self, x):
        y = super().forward(x)
        self.last["y"] = y * 2
        self.all.append(y.detach())
        return (y.sum(),)


@as_pytorch
def test_an_export_has_no_output_for_a_tensor_that_is_only_stored(api):
    model, x = Collecting(), torch.randn(3, 2)
    exported, signature = api.aot_export_module(model, (x,), trace_joint=True, output_loss_index=0)
    return [*exported(*model.parameters(), x)], len(signature.user_outputs)


def test_an_export_refuses_to_drop_a_write_that_the_next_call_would_read():
    state = {"total": torch.zeros(2)}

    def accumulate(x):
        state["total"] = state["total"] + x
        return (state["total"] * 2,)

    with pytest.raises(foregrad.ForegradError, match="reads and then assigns"):
        foregrad.aot_export_joint_simple(accumulate, (torch.ones(2),), trace_joint=False)


class Counting(nn.Linear):
    def __init__(self, scales):
        super().__init__(2, 2)
        self.calls, self.scales = 0, scales

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (self.calls if self.scales else 1)


@pytest.mark.parametrize(("scales", "forwards"), [(False, 2), (True, 5)])
def test_a_counter_compiles_fx_graphs_again_only_if_they_compute_with_it(scales, forwards):
    model, x, recording = Counting(scales), torch.randn(3, 2), Recording(foregrad)
    eager, compiled = copy.deepcopy(model), foregrad.aot_module(model, recording("forward"))
    for _ in range(5):
        compare(eager(x), compiled(x))
    assert (model.calls, len(recording.seen)) == (5, forwards)


def test_the_two_stages_serve_a_counter_unless_the_graph_computes_with_it():
    model, x = Counting(scales=False), torch.randn(3, 2)
    eager, compiled = copy.deepcopy(model), foregrad.aot_compile(foregrad.aot_capture(model, (x,)))
    for _ in range(3):
        compare(eager(x), compiled(x))
    assert model.calls == 3
    compiled = foregrad.aot_compile(foregrad.aot_capture(Counting(scales=True), (x,)))
    compiled(x)
    with pytest.raises(foregrad.ForegradError, match="calls"):
        compiled(x)


def test_our_min_cut_takes_a_checkpoint_that_updates_buffers():
    model, x = Checkpointed(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh()), torch.randn(3, 2)
    eager, recording = copy.deepcopy(model), Recording(foregrad)
    compiled = foregrad.aot_module(model, recording("any"), partition_fn=foregrad.min_cut_rematerialization_partition)
    compare(trained(eager, eager(x)), trained(model, compiled(x)))
    assert len(recording.seen) == 2
