"""Generated CUDA source, built by NVRTC and run on the host, gives eager's results."""

import os

import pytest
from kernel_cases import CASES, EVERY_PRIMITIVE, check_case
from oracle import compare, sampled, strict

pytestmark = pytest.mark.slow

IS_FULL = bool(os.environ.get("FOREGRAD_TEST_FULL"))


@pytest.mark.parametrize("dynamic", [False, True][: 1 + IS_FULL])
@pytest.mark.parametrize("name", [*[*CASES][::2], *sampled([*CASES][1::2], 0)])
def test_kernel(launched, name, dynamic):
    check_case(name, "cpu", dynamic)
    assert launched


@pytest.mark.parametrize("name", EVERY_PRIMITIVE)
def test_every_primitive(launched, name):
    function, *makers = EVERY_PRIMITIVE[name]
    inputs = [make("cpu") for make in makers]
    compare(function(*inputs), strict(function)(*inputs))
    assert launched
