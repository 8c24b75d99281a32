"""The shapes of kernel that tests/cuda emulates, on a real GPU."""

import pytest
from kernel_cases import BATCHED, CASES, EVERY_PRIMITIVE, check_against_eager, check_case
from oracle import compare, strict


@pytest.mark.parametrize(("backend", "dynamic"), [("cuda", False), ("cuda", True), ("triton", False)])
@pytest.mark.parametrize("name", CASES)
def test_kernel(name, backend, dynamic):
    check_case(name, "cuda", dynamic, gpu_backend=backend)


@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("name", EVERY_PRIMITIVE)
def test_every_primitive(name, backend):
    function, *makers = EVERY_PRIMITIVE[name]
    inputs = [make("cuda") for make in makers]
    compare(function(*inputs), strict(function, gpu_backend=backend)(*inputs))


@pytest.mark.parametrize("name", BATCHED)
def test_kernels_that_share_a_launch(name):
    _, function, *makers = BATCHED[name]
    check_against_eager(function, [make("cuda") for make in makers], strict(function))
