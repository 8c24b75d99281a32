"""Generated kernels of each shape, and every library kernel, once. This slice is run again for other targets.

`make avx2-check` and `make neon-check` do that. FOREGRAD_TEST_FULL=1 takes more kernels.
"""

import os
import re
import shutil
import subprocess
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import CASES, channels_last, check_against_eager
from oracle import compiled_graphs, leaf, strict, uncached
from test_attention import check, operands
from test_matmuls import kernels_of

from foregrad.backends.cpu.library.instructions import INSTRUCTIONS, MatrixInstruction, matrix_instruction
from foregrad.backends.cpu.library.matmul import MATMULS
from foregrad.native.compiler import COMPILE_FLAGS, PRELUDE_FOLDER, find_compiler, host_target

pytestmark = pytest.mark.cpu_only

FEW = ["bfloat16", "float64", "transposed", "integers", "argmax", "channels-last batch norm", "cross entropy"]
CONVOLUTIONS = {  # the image's channels, the weight's shape, the stride, and the library kernels
    "3x3": (40, (17, 40, 3, 3), 1, {"convolution", "filter_gradient"}),
    "strided": (17, (40, 17, 3, 3), 2, {"direct_convolution"}),
    "1x1": (40, (70, 40, 1, 1), 1, {"matmul"}),
    "depthwise": (41, (41, 1, 5, 5), 2, {"depthwise"}),
}


def test_the_target_is_the_one_that_was_asked_for():
    if not (wanted := os.environ.get("ATEN_CPU_CAPABILITY")) or host_target().name == "neon":
        pytest.skip("none was")
    assert host_target().name == wanted.replace("default", "generic")


@pytest.mark.parametrize("name", CASES if os.environ.get("FOREGRAD_TEST_FULL") else FEW)
def test_generated_kernels(name):
    function, *makers = CASES[name]
    with compiled_graphs() as graphs:
        check_against_eager(function, [make("cpu") for make in makers], strict(function))
    assert graphs


def library_kernels_in(function, *inputs):
    return {name.partition("[")[0].removeprefix("foregrad_") for _, name in kernels_of(function, *inputs)}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    channels, shape, stride, expected = CONVOLUTIONS[name]

    def layer(x, weight, bias):
        return F.conv2d(x, weight, bias, stride, shape[2] // 2, groups=channels // shape[1])

    image = channels_last(torch.randn(3, channels, 13, 19)).requires_grad_()
    assert library_kernels_in(layer, image, leaf(*shape), leaf(shape[0])) >= expected


@pytest.mark.parametrize(("rows", "k", "columns"), [(1, 70, 33), (7, 17, 5), (131, 300, 97)])
def test_matmuls(rows, k, columns):
    assert "matmul" in library_kernels_in(F.linear, leaf(rows, k), leaf(columns, k), leaf(columns))


@pytest.mark.parametrize(("shape", "dim"), [((70, 17), 0), ((3, 90, 5, 417), 1), ((2, 3, 1, 64), -2)])
def test_cumulative_sums(shape, dim):
    assert "cumulative_sum" in library_kernels_in(lambda x: x.cumsum(dim), x := leaf(*shape))
    assert torch.equal(strict(lambda x: x.cumsum(dim))(x), x.cumsum(dim))


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention(is_causal):
    check(operands(70, 81, 24), None if is_causal else torch.randn(70, 81), is_causal=is_causal)


@pytest.mark.slow
def test_a_new_matrix_instruction():
    row = MatrixInstruction("sum -= -a * b", tile_vectors=4, beats_aten=True)
    with mock.patch.dict(INSTRUCTIONS, {host_target().name: row}), uncached():
        assert row.multiply_add in MATMULS["float32"].source
        assert ("forward", "foregrad_matmul[50, 97]") in kernels_of(torch.mm, leaf(50, 33), leaf(33, 97))


@pytest.mark.long
@pytest.mark.parametrize("is_clang", [False, True])
def test_the_register_tile_is_unrolled_and_stays_in_registers(is_clang):
    target = host_target()
    if target.name == "generic" or (is_clang and not shutil.which("clang")):
        pytest.skip("it needs a vector instruction set, and Clang")
    command = ["clang", *["--target=aarch64-linux-gnu"] * (target.name == "neon")] if is_clang else find_compiler()
    flags = *COMPILE_FLAGS, *target.flags, "-I", PRELUDE_FOLDER, "-S", "-x", "c", "-", "-o", "-"
    text = subprocess.check_output([*command, *flags], input=MATMULS["float32"].source, text=True)
    blocks = re.split(r"(?m)^\.L\w+:", re.search(r"(?ms)^multiply_rows\b.*?\.size", text)[0])
    loop = max((re.findall(r"fmla|vfmadd|[qyz]m*\d+, .*\bsp\b|mm\d+, .*%r[sb]p", block) for block in blocks), key=len)
    assert {*loop} <= {"fmla", "vfmadd"} and len(loop) == 4 * 6 * matrix_instruction().tile_vectors
