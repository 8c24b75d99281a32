"""Arguments, launch limits, variants and errors. The stand-in driver is compiled against NVIDIA's own header."""

import ctypes
import re
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from emulation import STREAM, host_driver
from kernel_cases import check_against_eager, numbers
from oracle import compare, compiled_graphs, steps, strict

import foregrad
from foregrad.backends.cuda import kernels, launcher
from foregrad.native.cuda import driver, nvrtc

EVERY_KIND = """extern "C" __global__ void __launch_bounds__(1) kinds(
    double *out, int small, long long large, float single, double wide) {
    out[0] = small, out[1] = large, out[2] = single, out[3] = wide;
}"""


def launch_every_kind(grid=(1, 1, 1), threads=1):
    out = torch.zeros(4, dtype=torch.float64)
    kernel = launcher.Launcher(EVERY_KIND, "kinds", threads, "Qiqfd", "cuda:0")
    kernel.launch(launcher.queue(0), grid, 0, False, out.data_ptr(), -3, -(2**40), 0.5, 0.1)
    return out.tolist()


def test_arguments_and_the_stream_arrive_from_any_thread(launched):
    results = [launch_every_kind()]
    thread = threading.Thread(target=lambda: results.append(launch_every_kind()))
    thread.start()
    thread.join()
    assert results == [[-3, -(2**40), 0.5, 0.1]] * 2
    assert ctypes.c_void_p.in_dll(host_driver(), "last_stream").value == STREAM


@pytest.mark.parametrize(("grid", "threads"), [((1, 1, 1), 1025), ((1, 65536, 1), 1), ((0, 1, 1), 1)])
def test_a_refused_launch_raises(launched, grid, threads):
    with pytest.raises(foregrad.ForegradError, match="could not launch a kernel"):
        launch_every_kind(grid, threads)


def test_too_many_parameters_are_refused():
    with pytest.raises(foregrad.ForegradError, match="512 parameters at most"):
        driver.packer("Q" * 513)


def test_misaligned_memory_gets_a_kernel_of_its_own(launched):
    function, memory = strict(torch.sin), torch.randn(50_000)
    for start in (0, 1, 4):
        compare(memory[start : start + 40_000].sin(), function(memory[start : start + 40_000]))
    assert ["FG_MISALIGNED" in source for source in launched] == [False, True, False]


def test_one_dynamic_kernel_takes_odd_sizes_and_grows_to_64_bit_positions(launched, monkeypatch):
    monkeypatch.setattr(kernels, "NARROW_LIMIT", 100_000)
    with compiled_graphs() as graphs:
        function = strict(lambda x: x.softmax(1), dynamic=True)
        for shape in ((128, 256), (3, 5), (70, 1024), (41, 1023), (100, 1024)):
            x = torch.randn(shape)
            compare(x.softmax(1), function(x))
    variants = [re.findall("FG_(MISALIGNED|WIDE)", source) for source in launched]
    assert len(graphs) == 1 and variants == [[], ["MISALIGNED"], [], ["MISALIGNED"], ["WIDE"]]


@pytest.mark.parametrize("bad", [-1, 5])
@pytest.mark.parametrize("function", [lambda x, i: F.embedding(i, x), F.cross_entropy])
def test_a_bad_index_ends_in_an_assertion(launched, function, bad):
    compiled, x = strict(function), torch.randn(5, 5)
    with pytest.raises(IndexError, match="out of"):  # the first call's check fails, and so it is made again eagerly
        compiled(x, torch.tensor([0, 1, bad, 3, 4]))
    compiled(x, torch.arange(5))
    with pytest.raises(foregrad.ForegradError, match="device-side assert"):
        compiled(x, torch.tensor([0, 1, bad, 3, 4]))


def test_fused_draws_are_those_of_the_cpu(request):
    def drawn():
        torch.manual_seed(0)
        return strict(lambda x: F.dropout(x) + torch.rand_like(x), random="fused")(torch.ones(200, 300))

    want = drawn()
    launched = request.getfixturevalue("launched")
    assert torch.equal(drawn(), want) and any("philox" in source for source in launched)


def test_deterministic_algorithms_leave_scatters_to_aten(launched):
    function, inputs = lambda w, i: F.embedding(i, w), [numbers(9, 8)("cpu"), torch.randint(9, (40,))]
    compiled = strict(function)
    with compiled_graphs() as graphs:
        check_against_eager(function, inputs, compiled)
        torch.use_deterministic_algorithms(True)
        try:
            check_against_eager(function, inputs, compiled)
        finally:
            torch.use_deterministic_algorithms(False)
    assert [steps(graph)[-1] for graph in graphs[1::2]] == ["kernel", "aten.embedding_dense_backward.default"]


def test_a_kernel_that_does_not_build_shows_the_log():
    with pytest.raises(foregrad.ForegradError, match=r"(?s)NVRTC failed.*nonsense"):
        nvrtc.build("__global__ void kernel() { nonsense(); }", 80).result()


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx():
    assert b".entry kinds" in nvrtc.build(EVERY_KIND, 990).result()


def test_a_driver_that_is_too_old_for_nvrtc_means_eager(launched):
    x, older = torch.randn(7), mock.patch.object(driver, "version", return_value=(nvrtc.version()[0] - 1, 8))
    with older, pytest.warns(foregrad.FallbackWarning, match="Update the driver"):
        compare(x.log1p(), strict(torch.log1p, fallback=True)(x))
    nvrtc.require_loadable(90, (nvrtc.version()[0], 0))
    with pytest.raises(foregrad.ForegradError, match="cannot load"):
        nvrtc.require_loadable(990, (nvrtc.version()[0], nvrtc.version()[1] - 1))


def test_without_nvrtc_the_function_runs_eagerly(launched):
    x = torch.randn(7)
    nvrtc.version.cache_clear()
    nvrtc._bindings.cache_clear()
    with mock.patch.dict("sys.modules", {"cuda.bindings": None}), pytest.warns(foregrad.FallbackWarning, match="extra"):
        compare(x.exp2(), strict(torch.exp2, fallback=True)(x))


@pytest.mark.parametrize("function", [torch.gather, lambda x, dim, i: x.scatter_add(dim, i, x)])
def test_indices_that_outgrow_their_tensor_are_refused_as_in_eager(launched, function):
    compiled, x = strict(lambda x, i: function(x, 1, i), dynamic=True, fallback=True), torch.randn(6, 9)
    index = torch.randint(9, (7, 4))
    compare(function(x, 1, index[:5]), compiled(x, index[:5]))
    with pytest.raises(RuntimeError, match="index"):
        compiled(x, index)
    assert len(launched) in (1, 2)
