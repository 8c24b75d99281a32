"""Kernels that follow each other are one native call, as far as memory allows."""

import pytest
import torch
from oracle import compare, compiled_variants, strict, uncached
from test_budget import Tower, gradients, measured_peak

from foregrad.backends.cpu import arena, calls, reuse

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def small_tensors_count(monkeypatch):
    for module, name in [(arena, "MAX_BYTES"), (reuse, "MIN_BYTES"), (calls, "MAX_HELD_BYTES")]:
        monkeypatch.setattr(module, name, 0)
    with uncached():
        yield


def measured():
    """The backward's native calls, and the peak."""
    torch.manual_seed(0)
    model, x = Tower(6), torch.randn(400, 64)
    with compiled_variants() as variants:
        compare(gradients(model, model, x), gradients(model, compiled := strict(model), x))
    backward = variants[-1].made_from[1].programs[-1]
    return sum(line.startswith("if error :=") for line in backward.lines), measured_peak(model, compiled, x)


def test_frees_wait_only_while_that_leaves_the_peak(monkeypatch):
    count, peak = measured()
    monkeypatch.setattr(calls, "MAX_SEQUENCE_BYTES", 0)
    most, least_peak = measured()
    assert count < most / 2 and peak == least_peak
