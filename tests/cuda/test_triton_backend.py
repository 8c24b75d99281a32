"""Generated Triton source compiles for NVIDIA's and AMD's GPUs, and gives eager's results in Triton's interpreter."""

import sys
from unittest import mock

import pytest
import test_models
import torch
import torch.nn.functional as F
from interpretation import IS_FULL, interpreted
from kernel_cases import CASES, EVERY_PRIMITIVE, check_against_eager, check_case
from oracle import compare, leaf, strict, uncached
from test_cuda_programs import REDUCED, lstm, norm_gate

import foregrad
from foregrad.backends.triton import kernels, matmul

USUAL = ["bfloat16", "integers", "argmax", "split rows", "layer norm", "split batch norm", "index_add", "joined"]


@pytest.fixture
def launched():
    with interpreted() as sources:
        yield sources


def with_triton(function, *args, **options):
    return strict(function, *args, gpu_backend="triton", **options)


@pytest.mark.parametrize("dynamic", [False, True][: 1 + IS_FULL])
@pytest.mark.parametrize("name", CASES if IS_FULL else USUAL)
def test_kernel(launched, name, dynamic):
    check_case(name, "cpu", dynamic, gpu_backend="triton")
    assert launched


@pytest.mark.parametrize("name", EVERY_PRIMITIVE)
def test_every_primitive_compiles_for_both_makers_and_is_right(name):
    function, *makers = EVERY_PRIMITIVE[name]
    inputs = [make("cpu") for make in makers]
    with interpreted(compiles=True) as launched:
        compare(function(*inputs), with_triton(function)(*inputs))
    assert launched


@pytest.mark.parametrize("name", [*REDUCED, "norm_gate", "lstm"] if IS_FULL else ["lstm"])
def test_workload(launched, name):
    with mock.patch.object(test_models, "strict", with_triton):
        test_models.check_model((REDUCED | {"norm_gate": norm_gate, "lstm": lstm})[name], True, "direct")
    assert launched


@pytest.mark.filterwarnings("error::foregrad.FallbackWarning")
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.bfloat16, False), (torch.float16, True)])
def test_a_matmul_and_its_epilogue_are_one_launch(dtype, dynamic):
    def layer(x, weight, bias, residual):
        return F.gelu(F.linear(x.flatten(0, 1)[:, 3:], weight, bias[1:])) + residual.flatten(0, 1)

    compiled = with_triton(layer, dynamic=dynamic)
    with interpreted(compiles=True) as launched:
        for rows, k, columns in [(70, 40, 72), (33, 70, 200)][: 1 + dynamic]:
            shapes = (2, rows, k + 3), (columns, k), (columns + 1,), (2, rows, columns)
            inputs = [(torch.randn(shape) / 2).to(dtype).requires_grad_() for shape in shapes]
            launched.clear()
            got = compiled(*inputs)
            assert ["fg.dot" in source for source in launched] == [True]
            want, tangent = layer(*inputs), torch.randn_like(got)
            compare(*((y, torch.autograd.grad(y, inputs, tangent)) for y in (want, got)), rtol=2e-2, atol=6e-2)


def test_a_wrong_matmul_is_caught_in_its_first_call(launched, monkeypatch):
    def layer(x, weight):
        return (x @ weight).relu()

    text = matmul._Renderer._matrix
    monkeypatch.setattr(matmul._Renderer, "_matrix", lambda *args: text(*args).replace("48", "47", 1))
    inputs = [torch.randint(-2, 3, shape).bfloat16() for shape in ((64, 48), (48, 32))]
    with uncached(), pytest.warns(foregrad.FallbackWarning, match="matmul"):
        compare(layer(*inputs), with_triton(layer)(*inputs))


def test_one_dynamic_kernel_takes_other_numbers_and_grows_to_64_bit_positions(launched, monkeypatch):
    monkeypatch.setattr(kernels, "NARROW_LIMIT", 1000)
    function = with_triton(lambda x, scale: (x * scale).softmax(1), dynamic=True)
    for shape, scale in (((8, 16), 0.1), ((3, 50), -1e-50), ((41, 70), 3.0)):
        x = torch.randn(shape, dtype=torch.float64)
        compare((x * scale).softmax(1), function(x, scale))
    assert ["constexpr(tl.int64)" in source for source in launched] == [False, False, True]


def test_fused_draws_are_those_of_the_cpu():
    def drawn():
        torch.manual_seed(0)
        return with_triton(lambda x: F.dropout(x) + torch.rand_like(x), random="fused")(torch.ones(20, 30))

    want = drawn()
    with interpreted(compiles=True) as launched:
        assert torch.equal(drawn(), want) and launched


def test_second_derivatives_and_budgets_keep_the_backend(launched):
    def function(x):
        return x.sin().softmax(0)

    x = leaf(9)
    want, got = (torch.autograd.grad(run(x)[0], x, create_graph=True)[0] for run in (function, with_triton(function)))
    compare(*(torch.autograd.grad(gradient.square().sum(), x) for gradient in (want, got)))
    check_against_eager(function, [x], with_triton(function, memory_budget="min"))
    assert len(launched) >= 5


def test_a_bad_index_ends_in_an_assertion(launched):
    compiled, x = with_triton(lambda x, i: F.embedding(i, x)), torch.randn(5, 5)
    compiled(x, torch.arange(5))
    with pytest.raises(Exception, match="out of range"):
        compiled(x, torch.arange(1, 6))


def test_without_triton_the_function_runs_eagerly(launched):
    x, missing = torch.randn(7), mock.patch.dict(sys.modules, {"foregrad.backends.triton.compiler": None})
    with missing, pytest.warns(foregrad.FallbackWarning, match="Install `triton`"):
        compare(x.exp2(), with_triton(torch.exp2, fallback=True)(x))
