import copy
import dataclasses
import enum
import io
import json
import os
import pickle
import random
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import as_it_is, compare, compiled_graphs, leaf, strict
from saved_sample import Sample, exercise
from torch import nn

import foregrad
from foregrad.native import compiler
from foregrad.plans import program_cache
from foregrad.saving import program

SAMPLES = sorted(Path(__file__).with_name("data").glob("format_*.fg"))


def reloaded(compiled):
    foregrad.save(compiled, file := io.BytesIO())
    return foregrad.load(io.BytesIO(file.getvalue()))


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    """Call it to take away the C compiler, the cache and the kernels that are loaded."""

    def strip():
        monkeypatch.setenv("CC", "no-such-compiler")
        monkeypatch.setenv("FOREGRAD_CACHE_DIR", str(tmp_path / "empty"))
        monkeypatch.setattr(compiler.builds, "_futures", {})
        monkeypatch.setattr(compiler, "_offers", {})

    return strip


@pytest.mark.cpu_only
@pytest.mark.slow
def test_it_trains_in_a_process_with_no_source_and_no_compiler(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, use_cache=False
    )
    compiled, tokens = strict(LlamaForCausalLM(config)), torch.arange(24).view(2, 12)
    compiled(tokens, labels=tokens).loss.backward()
    foregrad.save(compiled, tmp_path / "llama.fg")
    script = """
def train(model):
    optimizer, tokens, losses = torch.optim.AdamW(model.parameters(), lr=0.01), torch.arange(24).view(2, 12), []
    for step in range(3):
        optimizer.zero_grad()
        output = model(batch := tokens + step, labels=batch)
        output.loss.backward()
        optimizer.step()
        losses += [output["loss"].item(), output[1].sum().item()]
    return losses
"""
    main = "print(train(foregrad.load('llama.fg'))); assert 'transformers' not in sys.modules"
    command = [sys.executable, "-Werror::UserWarning", "-c", f"import sys, torch, foregrad\n{script}\n{main}"]
    kept = {name: os.environ[name] for name in ("FOREGRAD_SIGNING_KEY_FILE", "PYTHONPATH") if name in os.environ}
    printed = subprocess.check_output(command, cwd=tmp_path, env={"PATH": "", "FOREGRAD_CACHE_DIR": "cache", **kept})
    exec(script, scope := {"torch": torch})
    assert json.loads(printed) == pytest.approx(scope["train"](compiled.orig_module), rel=1e-3)


def test_nothing_is_lowered_or_built_again(bare_machine):
    compiled = strict(Sample(), dynamic=True)
    exercise(compiled, 6)
    foregrad.save(compiled, file := io.BytesIO())
    bare_machine()
    with mock.patch("foregrad.pipeline.decompose", side_effect=AssertionError):
        loaded = foregrad.load(io.BytesIO(file.getvalue()))
        assert [*loaded.state_dict()] == [*compiled.state_dict()] and not loaded.training
        assert loaded.orig_module.head.weight is loaded.orig_module.embed.weight
        compare(exercise(compiled.orig_module, 9), exercise(loaded, 9))


@pytest.mark.cpu_only
@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
@pytest.mark.parametrize("has_compiler", [True, False])
def test_the_sample_of_each_format_opens_and_trains(path, has_compiler, bare_machine):
    if not has_compiler:
        bare_machine()
    with warnings.catch_warnings(action="error" if has_compiler else "ignore", category=foregrad.FallbackWarning):
        compare(exercise(Sample(), 7), exercise(foregrad.load(path, trust=True), 7))


def test_todays_format_has_a_sample():
    assert SAMPLES[-1].name == f"format_{program.archive.VERSION}.fg"


@pytest.mark.cpu_only
@pytest.mark.parametrize("has_compiler", [True, False])
def test_another_machine_rebuilds_or_runs_on_aten(has_compiler, bare_machine, monkeypatch):
    compiled = strict(Sample())
    exercise(compiled, 6)
    foregrad.save(compiled, file := io.BytesIO())
    monkeypatch.setattr(program_cache, "_package_digest", lambda: "another release")
    monkeypatch.setattr(compiler, "prelude_digest", lambda: "another prelude")
    if not has_compiler:
        bare_machine()
    with warnings.catch_warnings(record=True) as caught, compiled_graphs() as graphs:
        warnings.simplefilter("always", foregrad.FallbackWarning)
        compare(exercise(compiled.orig_module, 6), exercise(foregrad.load(io.BytesIO(file.getvalue())), 6))
    assert graphs and ["on ATen" in str(warning.message) for warning in caught] == [True] * (not has_compiler)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize("random_numbers", ["eager", "fused"])
def test_backwards_that_were_never_built_run_on_aten(random_numbers, bare_machine):
    def function(x, w, labels):
        hidden = F.dropout(F.layer_norm(torch.cat([x, x.erf()], 1) @ w, (4,)), 0.5)
        top, bottom = (hidden * Reversed.apply(hidden)).chunk(2)
        return F.cross_entropy(hidden, labels), top.softmax(1), bottom.amax(1), x.abs().sqrt()

    def observe(run):
        torch.manual_seed(1)
        loss, top, _, _ = run(x, w, labels)
        strided = torch.autograd.grad(top, (x, w), torch.arange(12.0).view(4, 3).t(), retain_graph=True)
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return loss, strided, torch.autograd.grad(first.square().sum(), w)

    x, w, labels = leaf(6, 2), leaf(4, 4), torch.arange(6) % 4
    x.data[0] = 0
    compiled = strict(function, random=random_numbers)
    compiled(x, w, labels)
    foregrad.save(compiled, file := io.BytesIO())
    want = observe(function if random_numbers == "eager" else compiled)
    bare_machine()
    with warnings.catch_warnings(action="error"):
        compare(want, observe(foregrad.load(io.BytesIO(file.getvalue()))), rtol=1e-3, atol=1e-4)


def test_a_third_derivative_must_have_run_before_saving():
    def third(run):
        result = run(x)
        for _ in range(3):
            (result,) = torch.autograd.grad(result.sum(), x, create_graph=True)
        return result

    compiled, x = strict(lambda x: x.sin() * x), leaf(3)
    compiled(x)
    with pytest.raises(foregrad.ForegradError, match="before saving"):
        third(reloaded(compiled))
    compare(third(compiled), third(reloaded(compiled)))


def test_a_function_brings_the_tensors_that_it_reaches():
    net, scale, total = nn.Linear(3, 2), leaf(2), torch.zeros(2)

    def function(x):
        total.add_(1)
        return net(x) * scale + total

    compiled, x = strict(function), torch.randn(4, 3)
    compiled(x)
    loaded = reloaded(compiled)
    assert sorted(loaded.state_dict()) == ["module0.bias", "module0.weight", "tensor0", "tensor1"]
    want, got = function(x), loaded(x)
    compare(want, got)
    compare(
        torch.autograd.grad(want.sum(), [scale, *net.parameters()]),
        torch.autograd.grad(got.sum(), [*loaded.parameters()]),
    )


def test_a_loaded_program_can_be_copied_trained_and_saved_again():
    compiled = strict(Sample())
    exercise(compiled, 6)
    loaded = reloaded(compiled)
    twin = copy.deepcopy(loaded)
    compare(exercise(compiled, 6), exercise(loaded, 6))
    exercise(twin, 6)
    compare(exercise(compiled, 6), exercise(reloaded(loaded), 6))
    compare([*loaded.parameters()], [*twin.parameters()])


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: float


def test_calls_are_checked():
    compiled, x = strict(lambda batch: Batch(batch.x.t().sort(0) * 1, batch.scale)), torch.randn(2, 3)
    compiled(Batch(x, 1.0))
    loaded, other = reloaded(compiled), torch.randn(3, 2).t()
    result = loaded(Batch(other, 1.0))
    assert type(result) is Batch
    compare([*other.t().sort(0), 1.0], [*result.x, result.scale])
    for batch, message in [
        (Batch(x, 1), "another value"),
        (Batch(x[:1], 1.0), r"\[1, 3\]"),
        (Batch(x.double(), 1.0), "64"),
    ]:
        with pytest.raises(foregrad.ForegradError, match=message):
            loaded(batch)
    with torch.autocast(x.device.type), pytest.raises(foregrad.ForegradError, match="autocast"):
        loaded(Batch(x, 1.0))


def test_keywords_in_another_order_an_enum_and_a_batch_that_was_a_slice():
    def function(*, inputs, labels, sign):
        return inputs - labels * sign.value

    compiled, tokens, sign = strict(function), torch.randn(2, 5), enum.Enum("Sign", {"PLUS": 1, "MINUS": -1})
    compiled(inputs=tokens[:, :-1], labels=tokens[:, 1:], sign=sign.MINUS)
    loaded, batch = reloaded(compiled), {"labels": torch.randn(2, 4), "inputs": torch.randn(2, 4)}
    compare(function(sign=sign.MINUS, **batch), loaded(sign=sign.MINUS, **batch))
    with pytest.raises(foregrad.ForegradError, match="another value"):
        loaded(sign=sign.PLUS, **batch)


def test_a_module_that_keeps_an_activation_and_a_table_of_tensors():
    class Module(nn.Linear):
        def forward(self, x):
            self.hidden = super().forward(x)
            return self.hidden * self.table["scale"]

    net, x = Module(3, 2), torch.randn(4, 3)
    net.table, compiled = {"scale": torch.randn(2)}, strict(net)
    compiled(x), compiled(x)
    loaded = reloaded(compiled)
    assert [*loaded.state_dict()] == [*compiled.state_dict()]
    compare([net(x + 1), net.hidden], [loaded(x + 1), loaded.orig_module.hidden])


def test_calls_that_a_loaded_program_could_not_tell_apart_are_not_saved():
    compiled = strict(lambda x, settings: x * settings.scale)
    for scale in (2, 3):
        compiled(torch.ones(2), type("Settings", (), {"scale": scale})())
    with pytest.raises(foregrad.ForegradError, match="only in their class"):
        reloaded(compiled)


@pytest.mark.cpu_only
def test_a_function_that_ran_eagerly_has_nothing_to_save():
    compiled = foregrad.aot_function(lambda x: x.numpy().sum())
    with pytest.warns(foregrad.FallbackWarning):
        compiled(torch.ones(2))
    with pytest.raises(foregrad.ForegradError, match="ran eagerly"):
        reloaded(compiled)


def test_a_mode_or_an_overlap_that_was_not_traced_is_refused():
    compiled = strict(nn.Dropout())
    compiled(torch.ones(3))
    with pytest.raises(foregrad.ForegradError, match="training flag"):
        reloaded(compiled).eval()(torch.ones(3))
    compiled, x = strict(lambda a, b: a.add_(1) * b), torch.ones(3)
    compiled(x, x.clone())
    with pytest.raises(foregrad.ForegradError, match="overlaps"):
        reloaded(compiled)(x, x)


def test_what_cannot_be_saved_leaves_the_old_file(tmp_path):
    (path := tmp_path / "program.fg").write_text("old")
    foreign, passing = foregrad.aot_function(torch.sin, as_it_is), strict(lambda f, x: f(x))
    foreign(torch.ones(2)), passing(torch.sin, torch.ones(2))
    for compiled, message in [(strict(torch.sin), "Call it first"), (foreign, "compiler"), (passing, "function")]:
        with pytest.raises(foregrad.ForegradError, match=message):
            foregrad.save(compiled, path)
    with pytest.raises(TypeError, match="aot_function"):
        foregrad.save(nn.Linear(2, 2), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("trust", [False, True])
def test_damage_is_a_clear_error_or_touches_nothing_that_is_used(trust):
    compiled, x = strict(nn.Linear(30, 30)), torch.randn(2, 30)
    want = compiled(x)
    foregrad.save(compiled, file := io.BytesIO())
    data, generator = file.getvalue(), random.Random(0)
    for broken in (b"", b"text", pickle.dumps(x), data[: len(data) // 2], data[:-1]):
        with pytest.raises(foregrad.ForegradError, match="damaged"):
            foregrad.load(io.BytesIO(broken), trust=trust)
    refused = 0
    for place in [*generator.sample(range(len(data)), 60), *generator.sample(range(len(data) - 600, len(data)), 120)]:
        try:
            flipped = data[:place] + bytes([data[place] ^ 16]) + data[place + 1 :]
            compare(want, foregrad.load(io.BytesIO(flipped), trust=trust)(x))
        except foregrad.ForegradError as error:
            refused += "damaged" in str(error)
    assert refused > 60


def test_the_file_is_json_c_and_bytes_and_a_later_version_is_refused():
    with zipfile.ZipFile(SAMPLES[-1]) as sample:
        assert {Path(name).suffix for name in sample.namelist()} == {"", ".json", ".c", ".so"}
        manifest = json.loads(sample.read("program.json"))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as later:
        later.writestr("program.json", json.dumps(manifest | {"version": 99}))
    with pytest.raises(foregrad.ForegradError, match="Upgrade foregrad"):
        foregrad.load(io.BytesIO(file.getvalue()))


def training_step(zeroes_first=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def step(x):
        if zeroes_first:
            optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if not zeroes_first:
            optimizer.zero_grad()
        return loss

    return step, model, optimizer


@pytest.mark.cpu_only
@pytest.mark.parametrize("before", [1, 3])
def test_a_whole_step_resumes_training(before, bare_machine):
    (eager, model, optimizer), compiled, x = training_step(), strict(training_step()[0]), torch.randn(4, 5)
    for _ in range(before):
        eager(x), compiled(x)
    foregrad.save(compiled, file := io.BytesIO())
    bare_machine()
    loaded = foregrad.load(io.BytesIO(file.getvalue()))
    with warnings.catch_warnings(action="error", category=foregrad.FallbackWarning):
        for number in range(50):
            optimizer.param_groups[0]["lr"] = loaded.lr0.fill_(0.01 * 0.9**number).item()
            compare(eager(x), loaded(x), rtol=1e-3, atol=1e-5)
    compare(model.state_dict(), loaded.module0.state_dict(), rtol=1e-3, atol=1e-4)
    loaded.module0.get_parameter("0.bias").grad = torch.ones(8)
    with pytest.raises(foregrad.ForegradError, match="has a gradient already"):
        loaded(x)


def test_a_parameters_hook_is_left_out_with_a_warning_and_can_be_registered_again():
    model, x = strict(nn.Linear(2, 1)), torch.ones(2)
    model.weight.register_hook(torch.neg)
    model(x).backward()
    with pytest.warns(UserWarning, match="hooks are not saved"):
        loaded = reloaded(model)
    loaded.weight.register_hook(torch.neg)
    loaded(x).backward()
    assert loaded.weight.grad.tolist() == model.weight.grad.tolist() == [[-1, -1]]


def test_a_step_that_leaves_gradients_is_not_saved():
    compiled = strict(training_step(zeroes_first=True)[0])
    for _ in range(3):
        compiled(torch.randn(4, 5))
    with pytest.raises(foregrad.ForegradError, match=r"End the step with zero_grad"):
        foregrad.save(compiled, io.BytesIO())
