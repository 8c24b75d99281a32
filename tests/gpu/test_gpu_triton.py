"""Users' own Triton kernels, and our Triton backend in a whole step."""

import functools

import pytest
from oracle import ENTRIES, check_scenario, steps, strict
from replay_cases import WHOLE_STEPS, run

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
