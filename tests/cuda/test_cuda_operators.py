"""Operators for the GPU, with none: real NVRTC, and CPU tensors that are sent down the CUDA kernels' path."""

import ctypes
import functools
import itertools
import math
import re
import struct
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from foregrad import ForegradError, ops
from foregrad.errors import CompilerMissing
from foregrad.native import compiler, cuda_units, toolkit
from foregrad.native.cuda import driver, nvrtc
from foregrad.toolkit import sources, table_programs, wheel
from foregrad.torch_compat import dispatcher, gpu

ROOT = Path(__file__).parents[2]
EXAMPLE = [ROOT / "examples/operators/my_add.c", ROOT / "examples/operators/my_add.cu"]
STREAM = 0x5EED_0000_0001
_numbers = itertools.count()


@pytest.fixture
def namespace():
    return f"cuda_tests{next(_numbers)}"


def on_gpu(op, *args, **kwargs):
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)


# Table operators


@pytest.fixture
def table(launched, namespace, monkeypatch, tmp_path):
    monkeypatch.setattr(dispatcher, "is_plain_cuda", dispatcher.is_plain_cpu)
    monkeypatch.setattr(dispatcher, "are_plain_cuda_keys", dispatcher.are_plain_cpu_keys)
    monkeypatch.setattr(dispatcher, "are_plain_cpu_keys", lambda _: False)
    monkeypatch.setattr(dispatcher, "is_plain_cpu", lambda _: False)
    text = (ROOT / "tests/data/example_ops.yaml").read_text().replace(", method", "")  # Tensor's are not ours to take
    (tmp_path / "ops.yaml").write_text(text)
    return ops.load(tmp_path / "ops.yaml", namespace)


def swiglu(gate, up, beta=1):
    return gate * torch.sigmoid(beta * gate) * up


def test_one_kernel_serves_all_sizes_and_numbers(table, launched, monkeypatch):
    assert dispatcher.has_kernel(table.swiglu.default.name(), "CUDA")
    table.swiglu(torch.randn(4, 4).T, torch.randn(8)[::2], beta=0.5)
    monkeypatch.setattr(table_programs, "program_of", None)
    for rows, columns, beta in ((3, 5, 1.0), (70, 33, -2.5), (8, 8, 0.0)):
        gate, up = torch.randn(columns, rows).T, torch.randn(2 * columns)[::2]
        assert_close(table.swiglu(gate, up, beta=beta), swiglu(gate, up, beta), check_stride=True)
    assert (len(launched), len(set(launched))) == (4, 1)


def test_in_place_and_out_are_one_kernel(table, launched, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "copy_", None)
    gate, up, whole = torch.randn(5, 6), torch.randn(6), torch.zeros(5, 12)
    expected = swiglu(gate, up)
    table.swiglu(gate, up, out=whole[:, ::2])
    assert_close((whole[:, ::2], whole[:, 1::2]), (expected, torch.zeros(5, 6)))
    assert table.swiglu_(gate, up) is gate
    assert_close(gate, expected)
    assert (len(launched), gate._version, whole._version) == (2, 1, 1)


def test_results_that_cannot_be_stored_at_once(table):
    x = torch.randn(9)
    expected = swiglu(x[:-1], x[:-1])
    assert_close(table.swiglu(x[:-1], x[:-1], out=torch.empty(0)), expected)
    assert_close(table.swiglu(x[:-1], x[:-1], out=x[1:]), expected)
    assert_close(table.swiglu(x[:0], x[:0]), x[:0])
    with pytest.raises(RuntimeError, match="single memory location"):
        table.swiglu(x, x, out=torch.empty(1).expand(9))


def test_a_wrong_call_does_not_stop_later_kernels(table, launched):
    with pytest.raises(RuntimeError, match="must match"):
        table.swiglu(torch.randn(3), torch.randn(4))
    for _ in range(2):  # the second takes the shortcut
        gate, up = torch.randn(2, 4)
        assert_close(table.swiglu(gate, up), swiglu(gate, up))
    assert len(launched) == 2


def test_a_reducing_body_and_its_derivative(table, launched):
    inputs = torch.randn(5, 40, requires_grad=True), torch.randn(40, requires_grad=True)
    results = table.rms_norm(*inputs), torch.rms_norm(inputs[0], [40], inputs[1], 1e-6)
    assert_close(*((result, torch.autograd.grad(result.sum(), inputs)) for result in results))
    assert len(launched) == 1


def test_a_body_without_nvrtc(table, launched, monkeypatch):
    monkeypatch.setattr(nvrtc, "build", _missing)
    gate, up = torch.randn(3, 4), torch.randn(4)
    expected = swiglu(gate, up)
    assert_close((table.swiglu(gate, up), table.swiglu_(gate, up), gate), (expected,) * 3)
    assert not launched


def _missing(*args):
    raise CompilerMissing("no NVRTC")


def test_dispatch_keys_tell_a_plain_tensor():
    assert dispatcher.is_plain_cpu(torch.ones(1))
    assert not dispatcher.is_plain_cuda(torch.ones(1))


# Kernels that C launches


class Driver:
    """Reads a launch as cuda.h declares it. `kernel` is called with a reader of the launch's arguments."""

    def __init__(self):
        self.launches, self.symbols, self.attributes, self.kernel, self.status = [], [], [], lambda read: None, 0

    def __getattr__(self, name):
        return lambda *arguments: 0

    def cuDeviceGetAttribute(self, number, attribute, device):
        number._obj.value = {75: 9, 76: 0}[attribute]
        return 0

    def cuModuleLoadData(self, module, binary):
        self.binary = binary
        return 0

    def cuModuleGetFunction(self, function, module, symbol):
        assert self.binary.startswith(b"\x7fELF") and b".text." + symbol + b"\0" in self.binary
        self.symbols.append(symbol.decode())
        return 0

    def cuFuncSetAttribute(self, function, *setting):
        self.attributes.append(setting)
        return 0

    def cuLaunchKernelEx(self, configuration, function, slots, extra):
        words = struct.unpack_from("7IP", configuration)
        self.launches.append(SimpleNamespace(blocks=words[:3], threads=words[3:6], shared=words[6], stream=words[7]))
        self.kernel(
            lambda codes: [struct.unpack_from(c, ctypes.string_at(slots[k], 8))[0] for k, c in enumerate(codes)]
        )
        return self.status


@pytest.fixture
def mock(monkeypatch):
    library = Driver()
    monkeypatch.setattr(driver, "library", lambda: library)
    monkeypatch.setattr(driver, "device", functools.cache(driver.Device))
    monkeypatch.setattr(gpu, "raw_stream", lambda index: STREAM)
    return library


@pytest.fixture
def my(mock, namespace):
    def add(read):
        *addresses, alpha, out, count = read("PPfPq")
        a, b, out = (
            torch.frombuffer((ctypes.c_float * count).from_address(at), dtype=torch.float32) for at in (*addresses, out)
        )
        out.copy_(a + alpha * b)

    mock.kernel = add
    return ops.load(EXAMPLE, namespace)


def launching(statement, schema="f(Tensor x, Tensor? y=None, int n=0) -> ()"):
    return f"""#include "foregrad_op.h"
        static void f(fg_call *call) {{
            fg_tensor x = call->args[0].tensor, *y = &call->args[1].tensor; i64 n = call->args[2].integer;
            {statement};
        }}
        FG_OPERATOR("{schema}", .cuda = f);"""


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_example_compiles(architecture):
    (unit,) = sources.units_of(EXAMPLE, "example")
    codes = {f"add<{name}>": code for code, (name, _) in enumerate(cuda_units.TYPES) if 1 <= code <= 10}
    for name, built in cuda_units.build(unit, architecture, dict.fromkeys(codes, "my_add.c:1")).items():
        pointer = cuda_units.POINTER + codes[name]
        assert built.parameters == (pointer, pointer, codes[name], pointer, 6)
        assert built.binary.startswith(b"\x7fELF") and built.symbol.encode() in built.binary


def test_the_example_says_that_it_needs_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = subprocess.check_output([sys.executable, EXAMPLE[0].with_name("run_cuda.py")], text=True)
    assert "needs an NVIDIA GPU" in output


def test_a_pointwise_kernel_gets_inputs_like_its_result(my, mock):
    assert dispatcher.has_kernel(my.my_add.default.name(), "CUDA")
    x, row = torch.randn(20, 30).T, torch.arange(40)[::2]
    expected = torch.add(x, row, alpha=2.5)
    assert_close(on_gpu(my.my_add.default, x, row, alpha=2.5), expected, check_stride=True)
    assert vars(mock.launches[0]) == {"blocks": (3, 1, 1), "threads": (256, 1, 1), "shared": 0, "stream": STREAM}
    for out in (torch.empty(0), torch.empty(30, 20), torch.empty(30, 40)[:, ::2], torch.empty(30, 20).double()):
        on_gpu(my.my_add.out, x, row, alpha=2.5, out=out)
        assert_close(out.float(), expected)
    on_gpu(my.my_add_.default, x, row, alpha=2.5)
    assert_close(x, expected)
    assert mock.symbols == ["_Z3addIfEvPKT_S2_S0_PS0_x"]


def test_an_empty_tensor_launches_nothing(my, mock):
    assert on_gpu(my.my_add.default, torch.ones(0, 3), torch.ones(3)).shape == (0, 3)
    assert not mock.launches


def test_shapes_need_no_gpu(my):
    x, y = torch.empty(4, 3, device="meta").T, torch.empty(4, dtype=torch.float64, device="meta")
    result = my.my_add(x, y)
    assert (result.shape, result.stride(), result.dtype) == ((3, 4), (1, 3), torch.float64)


def test_tensors_in_the_wrong_place(my):
    with pytest.raises(RuntimeError, match="only a CUDA kernel, but its tensors are on the CPU"):
        my.my_add(torch.ones(2), torch.ones(2))
    with pytest.raises(RuntimeError, match="arguments 0 and 1 are on different devices"):
        on_gpu(my.my_add.default, torch.ones(2), torch.ones(2, device="meta"))


def test_a_failed_launch_raises(my, mock):
    mock.status = 701
    with pytest.raises(RuntimeError, match=r"my_add.c:\d+: add<scalar_t> cannot be launched.*error 701"):
        on_gpu(my.my_add.default, torch.ones(2), torch.ones(2))


def test_arguments_take_their_parameters_types(mock, namespace):
    kernel = """#include <cstdint>
        #include <cuda_fp16.h>
        #include <cuda_bf16.h>
        namespace mine { __global__ void __launch_bounds__(64) k(
            float4 *__restrict__ x, const int *none, bool b, int8_t c, short s, unsigned u, size_t z, long l, float f,
            float whole, float large, double d, __half h, __nv_bfloat16 bf) { x->x = INFINITY + NAN; } }"""
    grid = "(fg_dims(2, 3, 4), fg_dims(8, 4, 2), 50000)"
    arguments = "x, y, 1, -3, -300, 4000000000, n, -n, 0.1f, 7, 1e300, 0.1, 0.1, 0.1"
    myops = ops.load_inline(
        launching(f'FG_LAUNCH("mine::k", {grid}, {arguments})'), cuda_sources=kernel, namespace=namespace
    )
    seen, x = [], torch.ones(8)[4:]
    mock.kernel = lambda read: seen.extend(read("PP?bhINlfffdeh"))
    on_gpu(myops.f.default, x, None, 2**40)
    tenth = torch.tensor(0.1)
    assert seen[:8] == [x.data_ptr(), 0, True, -3, -300, 4_000_000_000, 2**40, -(2**40)]
    assert seen[8:] == [tenth.item(), 7, math.inf, 0.1, tenth.half().item(), tenth.bfloat16().view(torch.int16)]
    assert vars(mock.launches[0]) == {"blocks": (2, 3, 4), "threads": (8, 4, 2), "shared": 50000, "stream": STREAM}
    assert mock.attributes == [(8, 50000)]


def test_wrong_launches(mock, namespace):
    cases = {
        "(1, 1), x": "2 parameters, but is given 1 arguments",
        "(1, 1), y, 1": r"parameter 1 is float \*, but is given a tensor of int64_t",
        "(1, 1), (i64)x.data, 1": "Pass the tensor itself",
        "(1, 1), x, x": "parameter 2 is int, but is given a tensor of float",
        "(1, 1), x, 1.5": "parameter 2 is int, but is given a float",
        "(1, 1), x, 1LL << 31": "parameter 2 is int, which cannot hold 2147483648",
        "(1, 1025), x, 1": "1 to 1024 threads",
        "(1, fg_dims(32, 32, 2)), x, 1": "1 to 1024 threads",
        "(1, 0), x, 1": "1 to 1024 threads",
        "(1LL << 31, 1), x, 1": "up to 2147483647 blocks",
        "(fg_dims(1, 65536, 1), 1), x, 1": "65535 along y and z",
        "(1, 1, -4), x, 1": "-4 bytes of shared memory",
    }
    statements = " ".join(f'if (n == {n}) FG_LAUNCH("k", {case});' for n, case in enumerate(cases))
    kernel = "__global__ void k(float *x, int n) {}"
    myops = ops.load_inline(launching(statements), cuda_sources=kernel, namespace=namespace)
    for n, message in enumerate(cases.values()):
        with pytest.raises(RuntimeError, match=f"inline.c:4: k cannot be launched.*{message}"):
            on_gpu(myops.f.default, torch.ones(1), torch.ones(1, dtype=torch.int64), n)
    assert not mock.launches


def test_only_the_cuda_function_launches(mock, namespace):
    host = launching('FG_LAUNCH("k", (1, 1), x)').replace(".cuda", ".kernel")
    myops = ops.load_inline(host, cuda_sources="__global__ void k(float *x) {}", namespace=namespace)
    with pytest.raises(RuntimeError, match=r"FG_LAUNCH belongs in the function that is given as `\.cuda`"):
        myops.f(torch.ones(1))


def test_a_template_that_fails_for_one_dtype(mock, namespace):
    kernel = "template <class T> __global__ void k(T *x) {\n *x %= 2; }"
    myops = ops.load_inline(launching('FG_LAUNCH("k<scalar_t>", (1, 1), x)'), cuda_sources=kernel, namespace=namespace)
    on_gpu(myops.f.default, torch.ones(1, dtype=torch.int32))
    with pytest.raises(RuntimeError, match=r"(?s)do not compile.*inline.cu\(2\).*%= 2"):
        on_gpu(myops.f.default, torch.ones(1))


@pytest.mark.parametrize(
    ("name", "kernel", "message"),
    [
        ("k", "\n\n__global__ void k(float *x) { *x = absent; }", r"(?s)do not compile.*inline.cu\(3\).*= absent"),
        ("k", "__global__ void other(float *x) {}", r'inline.c\(4\).*"k" is undefined'),
        ("k<scalar_t>", "__global__ void other(float *x) {}", r'inline.c\(4\).*"k"'),
        ("k(); int", "__global__ void k(float *x) {}", "is not the name of a kernel"),
        ("k", None, "inline.c:4: there is no source for k"),
    ],
    ids=range(5),
)
def test_wrong_sources_register_nothing(namespace, name, kernel, message):
    with pytest.raises(ForegradError, match=message):
        ops.load_inline(launching(f'FG_LAUNCH("{name}", (1, 1), x)'), cuda_sources=kernel, namespace=namespace)
    assert not hasattr(getattr(torch.ops, namespace), "f")


def test_kernels_that_nothing_launches(namespace):
    with pytest.raises(ForegradError, match="Nothing launches the CUDA kernels"):
        ops.load_inline(cuda_sources="__global__ void k() {}", namespace=namespace)


def test_files_with_headers_and_flags(namespace, tmp_path):
    folder = tmp_path / 'odd "name" é'
    folder.mkdir()
    files = [folder / "host.c", folder / "kernel.cu"]
    files[0].write_text(launching('FG_LAUNCH("k", (1, 1), x)'))
    files[1].write_text('#include "../value.cuh"\n__global__ void k(float *x) { *x = value(); }')
    (tmp_path / "value.cuh").write_text("\nfloat value() { return VALUE; }")
    ops.load(files, namespace, extra_cuda_cflags=["-DVALUE=2"])
    with pytest.raises(ForegradError, match=re.escape(f"{tmp_path}/value.cuh(2)")):
        ops.load(files, namespace)


def test_an_edited_header_on_the_search_path_is_built_again(namespace, tmp_path):
    host = launching('FG_LAUNCH("k", (1, 1), x)')
    kernel, flags = "#include <value.cuh>\n__global__ void k(float *x) { *x = VALUE; }", [f"-I{tmp_path}"]
    (tmp_path / "value.cuh").write_text("#define VALUE 2")
    ops.load_inline(host, cuda_sources=kernel, namespace=namespace, extra_cuda_cflags=flags)
    (tmp_path / "value.cuh").write_text("#define VALUE edited")
    with pytest.raises(ForegradError, match="edited"):
        ops.load_inline(host, cuda_sources=kernel, namespace=namespace, extra_cuda_cflags=flags)


def test_the_cpu_kernel_serves_without_nvrtc(namespace, monkeypatch):
    monkeypatch.setattr(nvrtc, "build", _missing)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    loop = "FG_LOOP(loops, f32) { while (count--) out[count] = in[0][count] + in[1][count]; }\nstatic void add_cuda"
    host = EXAMPLE[0].read_text().replace("static void add_cuda", loop).replace(".pointwise = 1", ".loops = loops")
    myops = ops.load_inline(host, cuda_sources=EXAMPLE[1].read_text(), namespace=namespace)
    assert myops.my_add(torch.ones(1), torch.ones(1)) == 2


def test_a_wheel_carries_its_kernels(namespace, tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "architecture_targets", lambda: [compiler.host_target()])
    zipfile.ZipFile(wheel.build(EXAMPLE, namespace, namespace, "1.0", tmp_path)).extractall(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CC", "no-compiler")
    assert dispatcher.has_kernel(__import__(namespace).my_add.default.name(), "CUDA")


# Sources for nvcc

EXTENSION = {"name": "extension", "cpp_sources": "// declarations", "cuda_sources": "// kernels"}


def test_nvcc_needs_a_cuda_build_of_torch(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(CompilerMissing, match="has no CUDA"):
        ops.load_inline(**EXTENSION)


def test_nvcc_is_missing(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(CompilerMissing, match=r"needs nvcc.*set CUDA_HOME"):
        ops.load_inline(*EXTENSION.values())


def test_architectures(monkeypatch):
    def codes(listed, *flags):
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
        return [flag.partition("code=")[2].partition("code=")[2] for flag in toolkit.architecture_flags(flags)]

    assert codes("8.0;9.0a 12.0+PTX") == ["compute_120", "sm_120", "sm_80", "sm_90a"]
    assert codes("Hopper") == ["compute_90", "sm_90"]
    assert codes("8.0", "-arch=sm_90") == []
    with pytest.raises(ForegradError, match="'sm_90', which is no architecture"):
        codes("sm_90")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ForegradError, match=r"no GPU.*TORCH_CUDA_ARCH_LIST"):
        codes("")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(13, 0), (8, 6)].__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90a", "sm_120", "compute_120"])
    assert codes("native") == ["compute_120", "sm_120", "sm_86"]


def test_pytorchs_arguments(monkeypatch):
    built = []
    monkeypatch.setattr(sources, "_load", lambda units, *rest, **more: built.extend(units))
    ops.load_inline(name="ext", cpp_sources=["int a;", "int b;"], cuda_sources="int c;", functions="f")
    ((cpp, cuda),) = ([text.decode() for _, text in unit.sources] for unit in built)
    assert cpp.startswith("#include <torch/extension.h>\n#line 1\nint a;\nint b;\nPYBIND11_MODULE")
    assert cuda == "#include <torch/types.h>\n#include <cuda.h>\n#include <cuda_runtime.h>\n#line 1\nint c;"
    assert built[0].needs_nvcc and "-DTORCH_EXTENSION_NAME=ext" in built[0].flags
    with pytest.raises(ForegradError, match=r"not the name of a C\+\+ function"):
        ops.load_inline("ext", "int a;", functions=['f"); abort("'])
    with pytest.raises(TypeError, match="needs a namespace"):
        ops.load_inline("int a;")
