"""A user's own Triton kernel is one node of a compiled graph."""

import functools

import pytest
import torch
import triton
import users_triton_kernels as kernels
from oracle import check_scenario, compare, steps
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation
from triton.runtime.interpreter import InterpretedFunction

import foregrad
from foregrad.capture.triton_pointers import written_by

SCALE = InterpretedFunction(kernels.scale.fn)


def test_only_pointers_that_may_be_stored_through_count_as_written():
    assert written_by(kernels.scale.fn) & {"source", "target"} == {"target"}
    assert written_by(kernels.through_a_helper.fn) == {"first", "second", "third"}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kernel", [SCALE, triton.heuristics({"BLOCK": lambda given: 32})(SCALE)])
def test_forward_and_backward(kernel, dynamic):
    scenario = functools.partial(kernels.with_a_backward(kernel), device="cpu")
    graphs = check_scenario(scenario, "direct", dynamic=dynamic)
    assert len(graphs) == (2 if dynamic else 6)
    assert all(steps(graph).count("prim.call") == 1 and "kernel" in steps(graph) for graph in graphs)


def test_one_that_overwrites_its_input():
    check_scenario(functools.partial(kernels.in_place(SCALE), device="cpu"), "direct")


def test_as_dynamo_hands_it_over():
    numbers = {"kernel_idx": kernel_side_table.add_kernel(SCALE)}
    numbers["constant_args_idx"] = kernel_side_table.add_constant_args({"BLOCK": 8})

    def function(x):
        given = {"source": x.sin(), "target": torch.empty_like(x), "factor": 2.0, "count": 20}
        triton_kernel_wrapper_mutation(**numbers, grid=[(3, 1, 1)], tma_descriptor_metadata={}, kwargs=given)
        return given["target"] + 1

    x = torch.randn(20)
    compare(x.sin() * 2 + 1, foregrad.aot_function(function, options={"fallback": False})(x))


def test_one_that_writes_to_a_part_of_a_tensor_falls_back():
    def scenario(wrap):
        def function(x):
            kernels.launch(SCALE, x, (out := torch.zeros(30))[5:6])
            return out

        return wrap(function)(torch.randn(20))

    with pytest.warns(foregrad.FallbackWarning, match="part of a tensor"):
        check_scenario(scenario, "direct", fallback=True)
