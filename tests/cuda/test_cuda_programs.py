"""Whole models and generated programs, lowered for a GPU and run under emulation."""

import functools
import os

import pytest
import test_models
import test_properties
import torch
import workloads
from more_workloads import MORE_WORKLOADS
from oracle import compiled_graphs, strict
from programs import at_other_sizes, pointwise_and_reductions, views_and_writes

from foregrad.backends.cuda import geometry
from foregrad.backends.gpu import loops
from foregrad.passes import repeat

IS_FULL = bool(os.environ.get("FOREGRAD_TEST_FULL"))
SEEDS, EXAMPLES = (range(4), 50) if IS_FULL else (range(1), 6)
REDUCED = {name: getattr(test_models, name) for name in ("llama", "gpt2", "bert", "resnet18")}


def norm_gate(dropout):
    return workloads.NormGate(256), tuple(torch.randn(200, 256, requires_grad=True) for _ in range(2))


def lstm(dropout):
    return workloads.Lstm(32), (torch.randn(4, 8, 32),)


@pytest.fixture(params=["as they are", "as if large"][not IS_FULL :])
def sizes(request, monkeypatch):
    """Small tensors get one lane to a thread and are never split, unless the thresholds shrink too."""
    if request.param == "as if large":
        monkeypatch.setattr(geometry, "SMALL", 0)
        monkeypatch.setattr(geometry, "ENOUGH_THREADS", 256)
        monkeypatch.setattr(repeat, "MIN_BYTES", 0)
        monkeypatch.setattr(loops, "BLOCK_ELEMENTS", 512)


@pytest.mark.parametrize("name", [name for name in workloads.WORKLOADS if name != "pinn"] if IS_FULL else ["resnet18"])
@pytest.mark.slow
def test_workload(launched, sizes, name):
    build = (workloads.WORKLOADS | REDUCED | {"norm_gate": norm_gate, "lstm": lstm})[name]
    test_models.check_model(build, True, "direct")
    assert launched


@pytest.mark.parametrize("name", MORE_WORKLOADS)
@pytest.mark.long
def test_further_workload(launched, sizes, name):
    test_models.check_model(functools.partial(MORE_WORKLOADS[name], size="tiny"), True, "direct")
    assert launched


def test_third_derivatives_of_the_physics_workload(launched, sizes):
    model, (points,) = workloads.pinn()
    points = points.detach()[:96].requires_grad_()
    with compiled_graphs() as graphs:
        want, got = (torch.autograd.grad(run(points), [*model.parameters()][:-1]) for run in (model, strict(model)))
    assert graphs and launched and test_models.relative_error(want, got) < 1e-4


@pytest.mark.parametrize("shard", SEEDS)
def test_pointwise_work_broadcasts_and_reductions(launched, sizes, shard):
    test_properties.for_all(pointwise_and_reductions(), shard, test_properties.check_numbers, EXAMPLES)
    assert launched


@pytest.mark.parametrize("shard", SEEDS)
def test_views_writes_and_aliased_inputs(launched, sizes, shard):
    test_properties.for_all(views_and_writes(), shard, test_properties.check_memory, EXAMPLES)
    assert launched


@pytest.mark.parametrize("shard", SEEDS)
def test_numbers_with_symbolic_sizes(launched, sizes, shard):
    check = test_properties.with_one_dynamic_function(test_properties.observe_numbers, test_properties.check_numbers)
    test_properties.for_all(at_other_sizes(pointwise_and_reductions()), shard, check, EXAMPLES // 2)
    assert launched
