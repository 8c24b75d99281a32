"""Table operators, kernels that NVRTC builds, and sources for nvcc, on a real GPU."""

import contextlib
import itertools
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from foregrad import ops
from foregrad.errors import CompilerMissing
from foregrad.native.cuda import driver, nvrtc
from foregrad.toolkit import table_programs
from foregrad.torch_compat import dispatcher

ROOT = Path(__file__).parents[2]
EXAMPLE = runpy.run_path(str(ROOT / "examples/operators/run_cuda.py"))
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
_numbers = itertools.count()


def randn(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


def compiled(function, **options):
    return torch.compile(function, backend="foregrad", fullgraph=True, options={"fallback": False}, **options)


@pytest.fixture
def launches(monkeypatch):
    made, launch = [], driver.Queue.launch
    monkeypatch.setattr(driver.Queue, "launch", lambda *arguments: made.append(arguments[1]) or launch(*arguments))
    return made


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_streams_graphs_and_threads(add):
    x = torch.zeros(1000, device="cuda")
    add(x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would read x before it is filled
        with no_synchronisation():
            result = add(x.fill_(1), x)
        assert_close(result, 2 * x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = add(x, x)
    x.fill_(3)
    graph.replay()
    assert_close(result, 2 * x)
    results = []
    (thread := threading.Thread(target=lambda: results.append(add(x, x)))).start()
    thread.join()
    assert_close(results, [2 * x])


# Table operators


@pytest.fixture
def table(tmp_path):
    text = (ROOT / "tests/data/example_ops.yaml").read_text().replace(", method", "")  # Tensor's are not ours to take
    (tmp_path / "ops.yaml").write_text(text)
    return ops.load(tmp_path / "ops.yaml", f"gpu_table{next(_numbers)}")


def swiglu(gate, up, beta=1):
    wide = torch.promote_types(gate.dtype, torch.float32)
    return (gate.to(wide) * torch.sigmoid(beta * gate.to(wide)) * up.to(wide)).to(gate.dtype)


def test_a_plain_tensor_is_recognised():
    assert dispatcher.is_plain_cuda(randn(2))


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_kernel_serves_all_sizes_and_numbers(table, launches, monkeypatch, dtype):
    table.swiglu(randn(4, 4, dtype=dtype), randn(4, dtype=dtype), beta=0.5)
    monkeypatch.setattr(table_programs, "program_of", None)
    for rows, columns, beta in ((3, 5, 1.0), (700, 333, -2.5), (64, 1024, 0.0)):
        gate, up = randn(rows, columns, dtype=dtype), randn(columns, dtype=dtype)
        assert_close(table.swiglu(gate, up, beta=beta), swiglu(gate, up, beta), check_stride=True)
    assert len(launches) == 4


def test_layouts_and_mixed_operands(table, launches):
    x = randn(33, 40)
    pairs = [(x.T, randn(66)[::2]), (x[:, 1:], x[:, :-1]), (x, x), (x, torch.tensor(2.0)), (x[0, 0], x[1, 1])]
    for gate, up in pairs:
        assert_close(table.swiglu(gate, up), swiglu(gate, up))
    whole = torch.arange(9, device="cuda")
    assert_close(table.my_add(whole, whole, alpha=3), 4 * whole)
    assert len(launches) == len(pairs) + 1
    assert table.swiglu(x[:0], x[:0]).shape == (0, 40)
    with pytest.raises(RuntimeError, match="device"):
        table.swiglu(x, x.cpu())


def test_in_place_and_out(table, launches, monkeypatch):
    gate, up, whole = randn(50, 60), randn(60), torch.zeros(50, 120, device="cuda")
    expected = swiglu(gate, up)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "copy_", None)
        table.swiglu(gate, up, out=whole[:, ::2])
        assert table.swiglu_(gate, up) is gate
    assert_close((gate, whole[:, ::2], whole[:, 1::2]), (expected, expected, 0 * expected))
    assert (len(launches), gate._version) == (2, 1)
    assert_close(table.swiglu(gate, up, out=randn(0)), swiglu(gate, up))


def test_a_reducing_body(table, launches):
    for rows, columns in ((2, 50_001), (5, 40), (300, 1000), (301, 1023)):
        launches.clear()
        x, weight = randn(rows, columns), randn(columns)
        assert_close(table.rms_norm(x, weight), torch.rms_norm(x, [columns], weight, 1e-6))
        assert launches
    assert len(launches) == 1


def test_derivatives_of_a_body(table):
    inputs = randn(3, 4, dtype=torch.float64, requires_grad=True), randn(4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(table.swiglu, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(table.swiglu, inputs)


def test_a_body_fuses_when_compiled(table, launches):
    gate, up = randn(30, 40), randn(40)
    function = compiled(lambda gate, up: table.swiglu(gate + 1, up).tanh())
    assert_close(function(gate, up), swiglu(gate + 1, up).tanh())
    assert len(launches) == 1


def test_a_body_in_other_modes(table):
    gate, up = randn(30, 40), randn(40)
    for mode in (torch.inference_mode(), torch.autocast("cuda")):
        with mode:
            assert_close(table.swiglu(gate + 0, up), swiglu(gate, up))


def test_a_body_on_streams_graphs_and_threads(table):
    check_streams_graphs_and_threads(table.my_add)


def test_a_body_without_nvrtc(table, launches, monkeypatch):
    def missing(*arguments):
        raise CompilerMissing("no NVRTC")

    monkeypatch.setattr(nvrtc, "build", missing)
    gate, up = randn(3, 4), randn(4)
    assert_close(table.swiglu(gate, up), swiglu(gate, up))
    assert not launches


# Kernels that C launches


@pytest.fixture
def my():
    return ops.load([ROOT / f"examples/operators/my_add.{suffix}" for suffix in ("c", "cu")], f"gpu_c{next(_numbers)}")


def test_the_example_for_nvrtc():
    EXAMPLE["check"](EXAMPLE["nvrtc"]())


@pytest.mark.parametrize("dtype", FLOATS)
def test_my_add(my, dtype):
    x, row = randn(200, 300, dtype=dtype).T, torch.arange(400, device="cuda")[::2]
    expected = x + 2 * row.to(dtype)
    assert_close(my.my_add(x, row, alpha=2), expected, check_stride=True)
    for out in (x.new_empty(0), x.new_empty(300, 400)[:, ::2]):
        assert_close(my.my_add(x, row, alpha=2, out=out), expected)
    assert_close((my.my_add_(x, row, alpha=2), x), (expected, expected))
    assert my.my_add(x[:0], row).shape == (0, 200)


def test_my_add_passes_the_checks(my):
    ops.check(my.my_add.default, randn(4, 3, requires_grad=True), randn(3, requires_grad=True), alpha=2.0)


def test_my_add_compiled_for_all_sizes(my):
    function = compiled(lambda x, y: my.my_add(x.sin(), y, alpha=2).cos(), dynamic=True)
    for rows in (3, 50):
        x, y = randn(rows, 7), randn(7)
        assert_close(function(x, y), (x.sin() + 2 * y).cos())


def test_my_add_on_streams_graphs_and_threads(my):
    check_streams_graphs_and_threads(my.my_add)


def test_my_add_with_a_cpu_tensor(my):
    with pytest.raises(RuntimeError, match="different devices"):
        my.my_add(randn(2), torch.ones(2))


def test_shapes_shared_memory_and_several_kernels():
    kernels = """
        __device__ float offset;
        __global__ void set_offset(float value) { offset = value; }
        __global__ void reverse(const float *x, float *out, int columns) {
            extern __shared__ float row[];
            int64_t start = int64_t(blockIdx.y) * columns;
            for (int k = threadIdx.x; k < columns; k += blockDim.x) row[k] = x[start + k];
            __syncthreads();
            for (int k = threadIdx.x; k < columns; k += blockDim.x) out[start + k] = row[columns - 1 - k] + offset;
        }"""
    host = """#include "foregrad_op.h"
        static void meta(fg_call *call) { fg_result(call, 0, FG_f32, 2, call->args[0].tensor.sizes); }
        static void reverse(fg_call *call) {
            fg_contiguous(call, 0);
            fg_tensor x = call->args[0].tensor;
            FG_LAUNCH("set_offset", (1, 1), call->args[1].number);
            FG_LAUNCH("reverse", (fg_dims(1, x.sizes[0], 1), 1024, 4 * x.sizes[1]), x, call->results[0], x.sizes[1]);
        }
        FG_OPERATOR("reverse(Tensor x, float offset) -> Tensor", .meta = meta, .cuda = reverse);"""
    myops = ops.load_inline(host, cuda_sources=kernels, namespace="gpu_rows")
    for x in (randn(70, 5).T, randn(3, 15_000)):  # the second needs more than 48 KiB
        assert_close(myops.reverse(x, 0.5), x.flip(1) + 0.5)
    with pytest.raises(RuntimeError, match="bytes of shared memory"):
        myops.reverse(randn(1, 1_000_000), 0)
    with pytest.raises(RuntimeError, match=r"parameter 1 is float \*, but is given a tensor of double"):
        myops.reverse(randn(2, 2).double(), 0)


# Sources for nvcc


@pytest.fixture(scope="module", autouse=True)
def extension(request):
    """It takes longer than all the rest, so it is built meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        is_needed = any("nvcc" in item.name for item in request.session.items if item.module is request.module)
        yield pool.submit(EXAMPLE["nvcc"]) if is_needed else None


def test_the_example_for_nvcc(extension):
    EXAMPLE["check"](extension.result())


def test_nvcc_on_streams_graphs_and_threads(extension):
    check_streams_graphs_and_threads(extension.result().my_add)
