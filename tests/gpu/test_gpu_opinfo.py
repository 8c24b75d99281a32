"""A slice of OpInfo on the GPU: every operator that is fused, those that models lean on, and a seeded few of the rest.

Without a GPU, name this file and give --device=cpu.
"""

import collections
import random

import pytest
import torch
from opinfo_cases import FUSED, OPERATORS, extreme_cases, sample_cases
from test_opinfo import FALLS_BACK, check_all

SAMPLES = {torch.float32: 3, torch.bfloat16: 2}
IN_MODELS = [
    *("gather", "scatter_add", "index_select", "index_add", "index_put", "__getitem__", "native_dropout_backward"),
    *(f"nn.functional.{name}" for name in ("embedding", "rms_norm", "batch_norm", "dropout", "conv2d", "max_pool2d")),
    "nn.functional.scaled_dot_product_attention",
]
# Those that are documented to fall back do so before a device matters.
OTHERS = random.Random(0).sample(sorted(set(OPERATORS).difference(FUSED, IN_MODELS, *FALLS_BACK.values())), 16)
OTHERS = [name for name in OTHERS if not name.startswith("jiterator")]  # these launch without the dispatcher
EVERY = OPERATORS | FUSED


def pairs(names):
    return [
        pytest.param(name, dtype, id=f"{name}-{str(dtype).removeprefix('torch.')}")
        for name in dict.fromkeys(names)
        for dtype in SAMPLES
        if all(dtype in EVERY[name].supported_dtypes(device) for device in ("cpu", "cuda"))
    ]


@pytest.fixture
def device(request):
    device = request.config.getoption("--device") or "cuda"
    torch.empty(1, device=device)  # the judge reads the GPU's generator once there is one
    return device


@pytest.mark.parametrize(("name", "dtype"), pairs([*IN_MODELS, *FUSED, *OTHERS]))
def test_samples(name, dtype, device):
    limit = SAMPLES[dtype] * (2 if name in IN_MODELS else 1)
    check_all(name, sample_cases(EVERY[name], dtype, limit, device), collections.Counter())


@pytest.mark.parametrize(("name", "dtype"), pairs(FUSED))
def test_extreme_values(name, dtype, device):
    check_all(name, extreme_cases(EVERY[name], dtype, device), collections.Counter())
