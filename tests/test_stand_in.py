"""What `aot_module` gives can be used wherever the module can."""

import copy
import functools
import inspect
import io
import pickle
import weakref

import pytest
import torch
import transformers
from oracle import compare, compiled_variants, directly, strict
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import foregrad

pytestmark = pytest.mark.filterwarnings("error::foregrad.errors.FallbackWarning")
X = torch.ones(2, 3)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(3, 3), 2.0

    def forward(self, x, labels=None, *, shift=0):
        return self.layer(x) * self.scale + shift

    def predict(self, x):
        return self(x).argmax()

    def __len__(self):
        return 5


def test_it_has_the_class_signature_attributes_and_keys_of_the_model():
    run = strict(model := Model())
    assert isinstance(run, Model) and type(run).__name__ == "Model" and run.orig_module is model and len(run) == 5
    assert inspect.signature(run.forward) == inspect.signature(model.forward)
    assert inspect.signature(type(run).forward) == inspect.signature(Model.forward)
    assert [*run.state_dict()] == [*model.state_dict()] and [*run.children()] == [model.layer]
    run.scale, run.layer = 3.0, nn.Linear(3, 3)
    assert model.scale == 3.0 and model.layer is run.layer and not run.eval().training and not model.training
    with compiled_variants() as variants:
        compare([model(X, shift=1), model.predict(X)], [run(X, shift=1), run.predict(X)])
    assert len(variants) == 2


def test_it_loads_a_state_dict_with_or_without_the_prefix_of_a_wrapper():
    run = strict(Model())
    for prefix in ("", "orig_module."):
        other = Model()
        run.load_state_dict({prefix + key: value for key, value in other.state_dict().items()})
        compare(other(X), run(X))


def test_a_pickle_from_the_first_release_opens():
    recipe = (model := Model()), (None, None, None, None, 0, False, None), {"dynamic": False, "options": None}
    run = pickle.loads(b"cforegrad.api.direct\n_CompiledModule\n" + pickle.dumps(recipe, 2)[2:-1] + b"R.")
    with compiled_variants() as variants:
        compare(model(X), run(X))
    assert len(variants) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda run: pickle.load(io.BytesIO(pickle.dumps(run)))])
def test_a_copy_is_compiled_and_has_parameters_of_its_own(duplicate):
    before = (run := strict(Model()))(X)
    nn.init.zeros_((other := duplicate(run)).layer.weight)
    with compiled_variants() as variants:
        compare([before, other.orig_module(X)], [run(X), other(X)])
    assert len(variants) == 1


def test_hooks_and_a_wrapped_forward_run_once_around_the_compiled_call():
    run, calls = strict(model := Model()), []
    model.register_forward_hook(lambda *_: calls.append("model"))
    run.register_forward_hook(lambda module, args, result: calls.append(float(result.detach().sum() * 0)))
    forward = run.forward
    run.forward = lambda x: forward(x) + 1  # as Accelerate does for autocast
    compare(Model.forward(model, X) + 1, run(X))
    assert calls == ["model", 0.0] and "forward" not in vars(model)


def doubling(module, args, result):
    return result * 2


@directly
def test_copies_keep_its_hooks(wrap):
    run = wrap(Model())
    run.register_forward_hook(doubling)
    shallow, replica = copy.copy(run), run._replicate_for_data_parallel()
    shallow.scale = 5.0
    return [other(X) for other in (run, shallow, replica, copy.deepcopy(run), pickle.loads(pickle.dumps(run)))]


@directly
def test_a_hook_that_all_modules_have_runs_once(wrap):
    with nn.modules.module.register_module_forward_hook(doubling):
        return wrap(Model())(X)


@directly
def test_its_class_makes_plain_modules(wrap):
    run = wrap(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)))
    return run(X), run[:2](X), type(run)(nn.Tanh())(X), run.__class__ is nn.Sequential


@directly
def test_the_class_of_the_module_may_change(wrap):
    seen = []
    for through_stand_in in (False, True):
        run = wrap(model := nn.Linear(3, 3))
        run(X)
        parametrizations.weight_norm(target := run if through_stand_in else model)
        run.weight = torch.ones(3, 3)
        seen += [run(X), model(X), run.weight, run.state_dict(), repr(run)]
        parametrize.remove_parametrizations(target, "weight")
        seen += [run(X), model(X), repr(run)]
    return seen


@directly
def test_one_inside_another_is_followed(wrap):
    run = wrap(model := nn.Sequential(wrap(Model())))
    seen = [run(X)]
    model[0] = wrap(Model())
    seen.append(run(X))
    model[0].register_forward_hook(doubling)
    seen.append(run(X))
    model[0].forward = torch.sin
    return seen, run(X)


@directly
def test_it_may_be_given_to_torch_compile(wrap):
    torch.compiler.reset()
    run = wrap(model := Model())
    method = wrap(model.forward)
    seen = [torch.compile(run, backend="eager")(X), torch.compile(lambda x: method(run(x + 1)), backend="eager")(X)]
    seen.append(torch.compile(lambda x: run.forward(x + 1), backend="eager")(X))
    run.register_forward_hook(doubling)
    run.compile(backend="eager")
    return seen, run(X)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is (deprecated|not supported)")
def test_jit_trace_sees_its_operators():
    run = strict(model := Model(), fallback=True)
    run(X)
    with pytest.warns(foregrad.FallbackWarning, match="torch.jit.trace"):
        traced = torch.jit.trace(run, X)
    compare(model(X + 1), traced(X + 1))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_runs_eagerly():
    run = strict(model := torch.jit.script(nn.Linear(3, 3)), fallback=True)
    with pytest.warns(foregrad.FallbackWarning, match="TorchScript"):
        compare(model(X), run(X))


@directly
def test_a_copy_of_a_model_with_a_compiled_method_runs_its_own_parameters(wrap):
    model = Model()
    model.forward = wrap(model.forward)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    seen = [model(X), [*inspect.signature(model.forward).parameters]]
    nn.init.zeros_(model.layer.weight)
    return seen, model(X), [other(X) for other in copies]


def test_a_compiled_method_is_checked_and_saved_like_a_function(tmp_path):
    method = strict((model := Model()).forward)
    foregrad.check(method, X)
    compare(model(X), method(X))
    foregrad.save(method, tmp_path / "method.fg")
    compare(model(X), foregrad.load(tmp_path / "method.fg")(X))


def trained_losses(wrap, folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, **sizes))
    rows = [{"input_ids": ids, "labels": ids.where(ids > row, -100), "unused": row} for row, ids in
            enumerate(torch.randint(40, (12, 8)))]  # fmt: skip
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(
        folder, logging_steps=1, max_steps=3, save_strategy="no", report_to=[], use_cpu=True, **settings
    )
    trainer = transformers.Trainer(wrap(model), arguments, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.mark.slow
def test_trainer_trains_and_saves_it_as_it_does_the_model(tmp_path):
    losses, weights = trained_losses(lambda model: model, tmp_path / "eager")
    with compiled_variants() as variants:
        compiled_losses, compiled_weights = trained_losses(strict, tmp_path / "compiled")
    assert len(losses) == 3 and compiled_losses == pytest.approx(losses, abs=1e-4) and len(variants) == 1
    compare(weights, compiled_weights, rtol=1e-3, atol=1e-3)


def test_a_hook_of_all_modules_runs_once_beside_one_of_the_stand_in():
    run = strict(model := nn.Identity())
    run.register_forward_hook(lambda module, args, result: result * 2)
    with nn.modules.module.register_module_forward_hook(lambda module, args, result: result + 1):
        compare(model(X) * 2, run(X))


def test_what_a_library_keeps_for_a_module_is_found_through_its_stand_in():
    compiled = foregrad.compile(module := nn.Linear(2, 2))
    assert weakref.WeakKeyDictionary({module: 1})[compiled] == weakref.WeakKeyDictionary({compiled: 1})[module]
    assert compiled != copy.deepcopy(compiled)


@pytest.mark.parametrize("wrap", [functools.partial, foregrad.compile])
def test_a_copy_of_a_compiled_callable_trains_the_copy(wrap):
    model = nn.Linear(2, 2)
    model.compiled = foregrad.compile(wrap(model.forward), fullgraph=True)
    twin = copy.deepcopy(model)
    twin.compiled(torch.ones(2)).sum().backward()
    assert model.bias.grad is None and twin.bias.grad.tolist() == [1, 1]
