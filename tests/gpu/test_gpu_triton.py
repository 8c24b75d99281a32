"""Users' own Triton kernels, our attention, and our Triton backend in a whole step."""

import functools

import pytest
import torch
from oracle import ENTRIES, check_scenario, compiled_graphs, leaf, steps, strict
from replay_cases import WHOLE_STEPS, run
from test_computed_masks import PARTS, assert_no_mask, attention, filled, flash, observe

triton = pytest.importorskip("triton")
kernels = pytest.importorskip("users_triton_kernels")

TUNED = triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 64)], [])(kernels.scale)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("kernel", "settings"), [(kernels.scale, {"BLOCK": 32}), (TUNED, {})], ids=["plain", "tuned"])
def test_a_users_kernel_is_one_node(kernel, settings, dynamic, entry):
    scenario = functools.partial(kernels.with_a_backward(kernel, **settings), device="cuda")
    graphs = check_scenario(scenario, entry, dynamic=dynamic)
    assert all(steps(graph).count("prim.call") == 1 and "kernel" in steps(graph) for graph in graphs)


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_users_kernel_that_overwrites_its_input(entry):
    check_scenario(functools.partial(kernels.in_place(kernels.scale), device="cuda"), entry)


def test_a_whole_step_in_triton_is_replayed(monkeypatch):
    monkeypatch.setattr("replay_cases.strict", functools.partial(strict, gpu_backend="triton"))
    assert run(WHOLE_STEPS["plain"], "cuda").is_settled


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_matmul_with_an_epilogue(dtype):
    def layer(x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias).relu()

    inputs = [torch.randint(-1, 2, shape, device="cuda").to(dtype) for shape in ((1000, 200), (328, 200), (328,))]
    assert torch.equal(strict(layer, gpu_backend="triton")(*inputs), layer(*inputs))


@pytest.mark.parametrize("form", [flash, filled])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_attention_with_a_computed_mask_is_as_precise_as_eagers(form, dtype):
    function = attention(form, PARTS[0], PARTS[2])
    with torch.device("cuda"):
        documents, inputs = (torch.rand(2, 1100) < 0.01).cumsum(1), [leaf(2, 2, 1100, 64) for _ in range(3)]
        given = [x.to(dtype if form is flash else torch.float32) for x in inputs]
        with compiled_graphs() as graphs:
            got = observe(strict(function), *given, documents)
        want, exact = observe(function, *given, documents), observe(function, *(x.double() for x in given), documents)
    for ours, eagers, right in zip(*((result, *gradients) for result, gradients in (got, want, exact)), strict=True):
        assert (ours - right).norm() < 4 * (eagers - right).norm()
    assert_no_mask(graphs, 1100 * 1100)
