"""The shapes of kernel that tests/cuda emulates, on a real GPU."""

import pytest
from kernel_cases import CASES, check_case


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_kernel(name, dynamic):
    check_case(name, "cuda", dynamic)
