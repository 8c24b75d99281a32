"""A seeded sample of benchmarks/zoo, and that its comparison can fail."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import zoo
from zoo import trial

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "run_zoo.py"


@pytest.mark.long
@pytest.mark.parametrize(("entry", "seed", "count"), [("compile", 0, 2), ("backend", 1, 2)])
def test_a_sample(entry, seed, count, tmp_path):
    options = "--entry", entry, "--seed", seed, "--sample", count, "--jobs", 1, "--json", tmp_path / "zoo.json"
    subprocess.run([sys.executable, SCRIPT, "transformers/(causal|masked)/", *map(str, options)], check=True)
    built = [each for each in json.loads((tmp_path / "zoo.json").read_text()).values() if each["step_ms"]]
    assert [(each["status"], each["fallbacks"]) for each in built] == [(trial.RIGHT, [])] * count
    assert all(each["compile_s"] > 0 for each in built)


def test_a_wrong_gradient_is_found():
    def build(is_realistic):
        return zoo.Specimen(torch.nn.Linear(3, 2), lambda model, x: model(x).sum(), lambda n: (torch.randn(2 + n, 3),))

    def miscompile(model, options):
        model.bias.register_hook(lambda gradient: gradient * 1.01)
        return model

    with mock.patch.dict(trial.ENTRIES, compile=miscompile), mock.patch.object(trial.usage, "current"):
        outcome = trial.trial(build, "compile", False, False, False)
    assert (outcome.status, outcome.detail.split()[0]) == (trial.WRONG, "bias.grad")


@pytest.mark.parametrize(("near", "status"), [(5e-6, trial.RIGHT), (1e-3, trial.WRONG)])
def test_only_a_relu_next_to_zero_may_go_the_other_way(near, status):
    def build(is_realistic):
        model = torch.nn.PReLU(3, init=1.0)
        x = torch.tensor([[4.0, -2.0, -near]])
        return zoo.Specimen(model, lambda model, x: (model.weight - 1 + x).relu().sum(), lambda n: (x,))

    def miscompile(model, options):
        model.weight.data[2] += 2 * near
        return model

    with mock.patch.dict(trial.ENTRIES, compile=miscompile), mock.patch.object(trial.usage, "current"):
        outcome = trial.trial(build, "compile", False, False, False)
    assert outcome.status == status and outcome.detail
