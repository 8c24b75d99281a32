"""Each script in examples/trainers saves, resumes, and gives eager's losses through both entries."""

import functools
import runpy
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from oracle import compiled_variants, sampled
from test_finetune import tiny_gpt2  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::foregrad.errors.FallbackWarning")]


@functools.cache
def losses(script, way, *arguments):
    torch.compiler.reset()
    AcceleratorState._reset_state(reset_partial_state=True)
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "trainers" / script))["main"](way, *arguments)


def check(script, way, *arguments):
    with compiled_variants() as variants:
        assert losses(script, way, *arguments) == pytest.approx(losses(script, "eager", *arguments), rel=1e-4)
    assert any(variant.made_from[0].trace.regions for variant in variants)
    return variants


@pytest.mark.parametrize("way", sampled(["compile", "name"], 1))
@pytest.mark.parametrize("library", ["accelerate", "lightning", "stable_baselines"])
def test_a_small_model(library, way):
    check(f"with_{library}.py", way)


@pytest.mark.long
@pytest.mark.parametrize("way", ["compile", "name"])
def test_adapters_with_gradient_checkpointing(way, tiny_gpt2):  # noqa: F811
    variants = check("with_peft.py", way, tiny_gpt2, 4, True)
    trained = [v.made_from[0].trace.forward for v in variants if v.made_from[0].trace.regions]
    assert any("_safe_softmax" in node.op for graph in trained for node in graph.nodes)  # of the layer's attention
