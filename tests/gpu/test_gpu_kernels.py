"""The shapes of kernel that tests/cuda emulates, on a real GPU."""

import pytest
from kernel_cases import BATCHED, CASES, check_against_eager, check_case
from oracle import strict


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_kernel(name, dynamic):
    check_case(name, "cuda", dynamic)


@pytest.mark.parametrize("name", BATCHED)
def test_kernels_that_share_a_launch(name):
    _, function, *makers = BATCHED[name]
    check_against_eager(function, [make("cuda") for make in makers], strict(function))
