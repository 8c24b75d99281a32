"""`foregrad.compile`, which chooses its own way, and `foregrad run`."""

import copy
import io
import random
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from oracle import compare, compiled_variants, leaf
from torch import nn

import foregrad
from foregrad import torch_compat
from foregrad.api import cli
from foregrad.jit.function import Compiled

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::foregrad.FallbackWarning")]


def observe(function, *inputs):
    return (result := function(*inputs)), torch.autograd.grad(result.sum(), inputs[0])


def test_a_module_keeps_its_face_and_can_be_copied():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh())
    compiled, x = foregrad.compile(model, mode="default"), leaf(2, 3)
    assert isinstance(compiled, nn.Sequential) and [*compiled.state_dict()] == [*model.state_dict()]
    with compiled_variants() as variants:
        for each in compiled, copy.deepcopy(compiled):
            compare(observe(model, x), observe(each, x))
    assert len(variants) == 2
    assert foregrad.compile(model, disable=True) is model


@pytest.mark.parametrize(("dynamic", "count"), [(None, 3), (True, 1), (False, 5)])
def test_a_size_varies_once_it_has_changed(dynamic, count):
    function = foregrad.compile(dynamic=dynamic)(lambda x: x.sin().cumsum(1))
    with compiled_variants() as variants:
        for shape in (4, 5), (4, 6), (4, 9), (3, 7), (8, 2):
            compare(observe(lambda x: x.sin().cumsum(1), x := leaf(*shape)), observe(function, x))
    assert len(variants) == count


def test_a_number_varies_once_it_has_changed():
    def function(x, scale, shift):
        return x * scale + shift

    compiled = foregrad.compile(function)
    with compiled_variants() as variants:
        for step in range(5):
            compare(observe(function, x := leaf(3), step / 7, step), observe(compiled, x, step / 7, step))
    assert len(variants) == 2


@pytest.mark.parametrize("kind", [dict, SimpleNamespace])
def test_a_batch_whose_names_numbers_and_sizes_change(kind):
    def function(batch):
        fields = batch if kind is dict else vars(batch)
        return fields["x"].sin() * fields["epoch"]

    compiled = foregrad.compile(function)
    with compiled_variants() as variants:
        for count in range(2, 9):
            batch = kind(x=torch.randn(count, 3), epoch=count, files=[f"{count}-{row}.png" for row in range(2)])
            compare(function(batch), compiled(batch))
    assert 0 < len(variants) <= 3


def test_a_size_of_the_state_varies_once_it_has_changed():
    def scenario(wrap):
        state = SimpleNamespace(keys=torch.ones(2, 3))

        def function(key):
            state.keys = torch.cat([state.keys, key[None]])
            return (state.keys @ key).softmax(0)

        return [*map(wrap(function), torch.arange(21.0).view(7, 3).sin())], state.keys

    with compiled_variants() as variants:
        compare(scenario(lambda function: function), scenario(foregrad.compile))
    assert len(variants) == 2


def test_a_bad_call_does_not_hand_later_ones_to_dynamo():
    compiled = foregrad.compile(lambda x, y: x @ y)
    with pytest.raises(RuntimeError):
        compiled(torch.ones(2, 3), torch.ones(2, 3))
    with compiled_variants() as variants, mock.patch.object(torch_compat, "dynamo_seeing_more", None):
        compare(torch.full((2, 2), 3.0), compiled(torch.ones(2, 3), torch.ones(3, 2)))
    assert variants


def test_what_scripts_expect_of_a_module_from_torch_compile():
    model, other = (nn.Sequential(nn.Linear(3, 4)) for _ in range(2))
    compiled = foregrad.compile(model)
    assert compiled._orig_mod is model
    compiled.load_state_dict(torch.compile(other).state_dict())
    compare(other.state_dict(), model.state_dict())


def test_a_branch_on_data_goes_through_dynamo_with_its_recurrent_layer():
    layer = nn.GRU(3, 4)

    def function(x):
        y = layer(x)[0]
        return y.sin() if x.sum().numpy(force=True) > 0 else y.cos()

    compiled = foregrad.compile(function)
    with compiled_variants() as variants:
        for sign in 1, -1, 1:
            x = (sign * torch.rand(5, 2, 3)).requires_grad_()
            compare(observe(function, x), observe(compiled, x))
    assert any(node.op == "prim.scan" for variant in variants for node in variant.made_from[1].trace.forward.nodes)
    assert not torch._dynamo.config.allow_rnn
    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        torch.compiler.reset()
        foregrad.compile(function, fullgraph=True)(x)


def test_two_paths_through_branches_are_traced_directly_and_more_go_through_dynamo(caplog):
    def function(x):
        x = torch.dropout(x, 0.2, True) if torch.rand(()) < 1 else x
        x = x.sin() if (x[0] >= 0).all() else x.cos()
        return x * 2 if x.isnan().any() else x

    def run(function, fills):
        torch.manual_seed(0)
        return [observe(function, torch.full((2, 30), fill, requires_grad=True)) for fill in fills]

    caplog.set_level("INFO", "foregrad.api.automatic")
    compiled = foregrad.compile(function)
    with compiled_variants() as variants:
        compare(run(function, [1.0, -1.0, 2.0, -3.0]), run(compiled, [1.0, -1.0, 2.0, -3.0]))
    assert len(variants) == 2 and not caplog.records
    compare(run(function, [torch.nan, 1.0, -1.0]), run(compiled, [torch.nan, 1.0, -1.0]))
    assert "Dynamo takes over" in caplog.text


def test_a_refused_trace_leaves_no_effect_twice():
    def scenario(wrap):
        seen = []

        def function(x):
            seen.append(random.random())
            return x * 2 if x.sum() > 0 else x

        random.seed(0)
        return [*map(wrap(function), torch.ones(3, 2))], seen

    compare(scenario(lambda function: function), scenario(foregrad.compile))


def test_what_no_compiler_can_take_runs_eagerly():
    with pytest.warns(foregrad.FallbackWarning, match="sparse"):
        assert foregrad.compile(lambda x: x * 2)(torch.eye(2).to_sparse()).is_sparse


SCRIPT = """
import sys, torch
model = torch.compile(torch.nn.Linear(3, 2), options={"epilogue_fusion": True})
branching = torch.compile(lambda x: x + 1 if torch.rand(()) < 0.5 else x)
for rows in 2, 4, 5:
    branching(model(torch.ones(rows, 3))).sum().backward()
print(sys.argv[1:])
sys.exit(3)
"""


def test_running_a_script(tmp_path):
    (script := tmp_path / "train it.py").write_text(SCRIPT)
    command = [sys.executable, "-c", "from foregrad.api import cli; cli.main()", "run", script, "--epochs", "2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "['--epochs', '2']\n")
    for part in "calls 3, direct traces 2", "compiled again because", f"Dynamo, because {script}:4", "compiling":
        assert part in done.stderr


def test_numpys_random_numbers_are_eagers_through_dynamo():
    def noisy(x):
        x = torch.from_numpy(x.sin().numpy())
        return x + torch.from_numpy(np.random.rand(4))

    def run(function):
        np.random.seed(0)
        return torch.stack([function(torch.ones(4)) for _ in range(3)])

    with compiled_variants() as variants:
        compare(run(noisy), run(foregrad.compile(noisy)))
    assert variants


@pytest.mark.parametrize("what", ["checkpointed block", "recurrent layer"])
def test_the_backend_warns_once_of_what_dynamo_skips(what):
    seen, layer = [], torch.nn.GRU(4, 4)

    def block(x):
        seen.append(1)
        return x.sin()

    def model(x):
        x = layer(x)[0] if "layer" in what else torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
        return head(x)

    def head(x):
        return x.cos()

    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with mock.patch("foregrad.api.backend._reported", set()), pytest.warns(match=what) as caught:
        for rows in (2, 3):
            torch.compile(model, backend="foregrad")(torch.ones(rows, 4, requires_grad=True))
    torch._dynamo.utils.counters.clear()
    assert sum("foregrad.compile" in str(each.message) for each in caught) == 1


def reloaded(compiled):
    foregrad.save(compiled, file := io.BytesIO())
    file.seek(0)
    return foregrad.load(file, trust=True)


def test_a_saved_function_keeps_its_varying_numbers():
    compiled, x = foregrad.compile(lambda x, scale: x * scale), torch.randn(4)
    compiled(x, 0.2), compiled(x, 0.3)
    assert torch.equal(reloaded(compiled)(x, 0.5), x * 0.5)


def test_a_saved_function_names_the_argument_that_it_refuses():
    compiled, x = foregrad.compile(lambda x, weights, mode: x * weights["w"]), torch.randn(4)
    compiled(x, weights={"w": x + 1}, mode="a")
    with pytest.raises(foregrad.ForegradError, match="It is in the argument 'weights'"):
        reloaded(compiled)(x, weights={"w": x.double()}, mode="a")
    with pytest.raises(foregrad.ForegradError, match="see the argument 'mode'"):
        reloaded(compiled)(x, weights={"w": x + 1}, mode="b")


def test_calls_through_dynamo_are_not_left_out_of_a_file_silently():
    compiled = foregrad.compile(lambda x: torch.from_numpy(x.sin().numpy()))
    compiled(torch.randn(4))
    with pytest.raises(foregrad.ForegradError, match="go through Dynamo"):
        reloaded(compiled)


def test_a_stock_module_is_named_by_the_line_that_compiles_it(caplog):
    with caplog.at_level("INFO", "foregrad"):
        foregrad.compile(torch.nn.Linear(2, 2))(torch.ones(2))
    assert f"Compiled {__file__}" in caplog.text


def test_running_a_script_that_is_not_there(capsys):
    with pytest.raises(SystemExit):
        cli.main(["run", "missing.py"])
    assert "there is no file 'missing.py'" in capsys.readouterr().err


def test_the_stance_force_eager_is_followed():
    compiled, x = foregrad.compile(lambda x: x + torch.compiler.is_compiling()), torch.zeros(2)
    assert compiled(x).sum() == 2
    with torch.compiler.set_stance("force_eager"):
        assert compiled(x).sum() == 0


def test_the_first_sizes_keep_their_own_variant_after_a_short_batch():
    compiled, used, run = foregrad.compile(torch.sin, options={"fallback": False}), [], Compiled._run

    def spy(self, variant, *args):
        used.append(variant.run)
        return run(self, variant, *args)

    with mock.patch.object(Compiled, "_run", spy):
        for x in map(torch.randn, (8, 5, 8, 6)):
            torch.testing.assert_close(compiled(x), x.sin())
    assert used[0] is used[2] is not used[1] is used[3]


def test_a_step_that_dynamo_splits_before_its_backward_still_trains(tmp_path):
    log = torch.compiler.disable(lambda: (tmp_path / "log").touch())

    def scenario(wrap):
        torch.manual_seed(0)
        model = nn.Linear(3, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            loss = model(x).square().sum()
            log()
            (loss / 2).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        step = wrap(step)
        return [step(torch.randn(4, 3)) for _ in range(3)]

    with compiled_variants() as variants:
        torch.testing.assert_close(scenario(foregrad.compile), scenario(lambda step: step))
    assert variants
