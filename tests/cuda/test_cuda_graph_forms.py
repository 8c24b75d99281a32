"""Graphs that only a trace on a GPU has. They are written out here, since autograd needs the GPU to be there."""

import struct
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from emulation import ARCHITECTURES, build_with_nvrtc
from kernel_cases import check_against_eager, numbers
from oracle import compare, compiled_graphs, steps, strict

from foregrad.backends.cuda import launcher
from foregrad.backends.gpu.first_call_check import FirstCallCheck
from foregrad.backends.program import execute
from foregrad.capture.shapes import predict
from foregrad.capture.symbols import Symbols
from foregrad.ir.graph import Graph, Node, Value
from foregrad.ir.types import TensorType, dense_strides
from foregrad.operators import matmuls
from foregrad.passes.decompose import decompose
from foregrad.pipeline import aten_program, program_of
from foregrad.tensor_types import from_torch_dtype, type_of

aten = torch.ops.aten
ATTENTION = {
    "flash": lambda q: (q, q, q, 0.1, True),
    "efficient": lambda q: (q, q, q, None, True, 0.1, True),
    "cudnn": lambda q: (q, q, q, None, True, 0.1, True),
}


def value(*shape, dtype=torch.float16, device="cuda:0"):
    return Value(TensorType(shape, dense_strides(shape), from_torch_dtype(dtype), device))


def add_call(nodes, op, *args):
    types = predict(op, args, {}, Symbols(enabled=False))
    types = [types] if isinstance(types, TensorType) else types
    nodes.append(Node(str(op), args, tuple(Value(t) if isinstance(t, TensorType) else None for t in types)))
    return nodes[-1].results


def built_for_a_gpu(inputs, nodes, outputs):
    with mock.patch.object(launcher, "architecture_of", return_value=90), compiled_graphs() as graphs:
        step = program_of(decompose(Graph(tuple(inputs), tuple(nodes), tuple(outputs))), {})
    for _language, source, *_ in step.parts["cuda"]["kernels"].values():
        assert all(build_with_nvrtc(source, arch).result().startswith(b"\x7fELF") for arch in ARCHITECTURES)
    return step, steps(graphs[0])


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_stays_with_aten_between_kernels(name):
    nodes, x, op = [], value(2, 4, 128, 64), getattr(aten, f"_scaled_dot_product_{name}_attention").default
    (query,) = add_call(nodes, aten.silu.default, x)
    attended = add_call(nodes, op, *ATTENTION[name](query))[0]
    step, taken = built_for_a_gpu([x], nodes, add_call(nodes, aten.tanh.default, attended))
    assert taken == ["kernel", str(op), "kernel"] and step.is_replayable


def test_a_number_on_the_cpu_is_passed_by_value():
    nodes, x, number = [], value(300, 200), value(dtype=torch.float64, device="cpu")
    step, taken = built_for_a_gpu([x, number], nodes, add_call(nodes, aten.mul.Tensor, x, number))
    ((*_, codes, device),) = step.parts["cuda"]["kernels"].values()
    assert (taken, codes, device, step.is_replayable) == (["kernel"], "QQd", "cuda:0", False)


def test_a_number_that_a_cpu_kernel_computes_reaches_the_gpu():
    nodes, x, number = [], value(300, 200), value(dtype=torch.float64, device="cpu")
    (root,) = add_call(nodes, aten.sqrt.default, number)
    step, _ = built_for_a_gpu([x, number], nodes, add_call(nodes, aten.mul.Tensor, x, root))
    with (
        mock.patch.multiple(launcher, Launcher=mock.DEFAULT, queue=mock.DEFAULT) as mocks,
        mock.patch("foregrad.backends.gpu.backend.allocator"),
        mock.patch.object(FirstCallCheck, "start", return_value=None),
    ):
        execute(step.link(), [torch.empty(300, 200), torch.tensor(9.0, dtype=torch.float64)], None)
    assert mocks["Launcher"].return_value.launch.call_args.args[-1] == 3


def test_each_device_has_its_own_kernels():
    nodes, x = [], value(300, 200, device="cpu")
    (sine,) = add_call(nodes, aten.sin.default, x)
    for device in ("cuda:0", "cuda:1"):
        nodes.append(
            Node("aten._to_copy.default", (sine,), (value(300, 200, device=device),), kwargs={"device": device})
        )
        (sine,) = add_call(nodes, aten.sin.default, nodes[-1].output)
    step, taken = built_for_a_gpu([x], nodes, [sine])
    assert taken == ["kernel", "aten._to_copy.default"] * 2 + ["kernel"]
    assert len(step.parts["cpu"]["kernels"]) == 1 and [
        launcher[-1] for launcher in step.parts["cuda"]["kernels"].values()
    ] == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize("shape", [(2**33,), (2**21, 2**12), (3, 2**31 + 1), (2**31 + 8, 2)])
def test_enormous_tensors_stay_within_the_limits_of_a_launch(shape):
    nodes, x = [], value(*shape)
    results = [*add_call(nodes, aten._softmax.default, x, -1, False), *add_call(nodes, aten.amax.default, x, (0,))]
    step, _ = built_for_a_gpu([x], nodes, results)
    grids = [eval(line.split(", ", 1)[1].partition(")")[0] + ")") for line in step.lines if line.startswith("launch")]
    assert grids and all(0 < x < 2**31 and 0 < y < 2**16 for x, y, _ in grids)
    assert all(
        threads <= 1024 and struct.calcsize(codes) <= 4096
        for *_, threads, codes, _ in step.parts["cuda"]["kernels"].values()
    )
    assert "FG_WIDE" in step.parts["cuda"]["kernels"]["launch0"][1]


def run_operator(op, args, wanted):
    """With kernels, and as a saved program does that has none."""
    values = tuple(Value(type_of(item)) if isinstance(item, torch.Tensor) else item for item in args)
    outputs = tuple(Value(type_of(result)) for result in wanted)
    inputs = tuple(item for item in values if isinstance(item, Value))
    graph = decompose(Graph(inputs, (Node(str(op), values, outputs),), outputs), repeatable=False)
    assert all(node.op.startswith("prim.") for node in graph.nodes)
    for step in (program_of(graph, {}), aten_program(graph)):
        got = execute(step.link(), [item.detach() for item in args if isinstance(item, torch.Tensor)], None)
        compare([result.detach() for result in wanted], got)


@pytest.mark.parametrize("eps", [None, 0.1])
def test_fused_rms_norm_and_its_backward(launched, eps):
    x, weight, tangent = numbers(5, 30, 256)("cpu"), numbers(256)("cpu"), torch.randn(5, 30, 256)
    result = F.rms_norm(x, (256,), weight, eps)
    rstd = (x.square().mean(-1, keepdim=True) + (eps or torch.finfo(x.dtype).eps)).rsqrt()
    run_operator(aten._fused_rms_norm.default, (x, (256,), weight, eps), [result, rstd])
    gradients = torch.autograd.grad(result, (x, weight), tangent)
    run_operator(aten._fused_rms_norm_backward.default, (tangent, x, (256,), rstd, weight, (True, True)), gradients)
    assert launched


def test_the_primitives_that_only_gpus_have_run_on_aten_too(launched):
    x, index, source = torch.randn(4, 6, 5), torch.randint(6, (9,)), torch.randn(4, 9, 5)
    run_operator(aten.index_select.default, (x, 1, index), [x.index_select(1, index)])
    run_operator(aten.index_add.default, (x, 1, index, source), [x.index_add(1, index, source)])
    arguments = x, None, None, None, None, True, 0.1, 1e-5
    run_operator(aten.native_batch_norm.default, arguments, aten.native_batch_norm(*arguments))


def test_native_dropout_and_its_backward(launched):
    def observe(wrap):
        torch.manual_seed(1)
        result, mask = wrap(lambda x: torch.native_dropout(x.sin(), 0.3, True))(x)
        return result, mask, torch.autograd.grad(result.square().sum(), x)

    x = numbers(200, 300)("cpu")
    compare(observe(lambda function: function), observe(strict))
    assert launched


def test_matmuls_with_odd_sizes_are_padded(launched, monkeypatch):
    monkeypatch.setattr(matmuls, "MIN_SIZE", 0)
    monkeypatch.setattr(matmuls, "MIN_MULTIPLICATIONS", 0)
    inputs = [numbers(*shape, dtype=torch.bfloat16)("cpu") for shape in ((21, 19), (35, 19), (35,))]
    with compiled_graphs() as graphs:
        check_against_eager(F.linear, inputs, strict(F.linear))
    calls = [node for graph in graphs for node in graph.graph.nodes if node.op == "prim.dot"]
    strides = [max(value.type.strides) for node in calls for value in (*node.inputs[:2], node.output)]
    assert len(calls) == 3 and all(stride % 8 == 0 for stride in strides)
