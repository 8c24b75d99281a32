"""Silence, progress, Ctrl-C, copies, workers and threads."""

import copy
import gc
import inspect
import io
import itertools
import os
import pickle
import pty
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import ENTRIES, compare, compiled_variants, leaf, outcome, sampled, strict
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import foregrad
from foregrad.capture.placeholder import Placeholder
from foregrad.runtime.guards import global_state

pytestmark = pytest.mark.cpu_only

PACKAGE = os.path.dirname(foregrad.__file__)


def network():
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))


def observe(model, x):
    result = model(x)
    return result, torch.autograd.grad(result.square().sum(), [*model.parameters()])


WITHOUT_THE_TOOLKIT = """
import sys, pytest, torch, torch._dynamo

del torch._C._dispatch_dump, torch._C._any_requires_grad  # one for each of the toolkit's modules in torch_compat
import foregrad
from foregrad.api import cli

x, options = torch.randn(9, requires_grad=True), {"fallback": False}
function = lambda x: x.sin().sum()
for compiled in (
    foregrad.aot_function(function, options=options),
    torch.compile(function, backend="foregrad", options=options, fullgraph=True),
):
    result = compiled(x)
    assert result.grad_fn.name() != "SumBackward0"
    torch.testing.assert_close(torch.autograd.grad(result, x)[0], x.cos())
assert cli.main(["cache", "info"]) == 0
assert not [name for name in sys.modules if name.startswith("foregrad.toolkit")]
with pytest.raises(AttributeError, match="_dispatch_dump|_any_requires_grad"):
    foregrad.ops
"""


@pytest.mark.slow
def test_compiling_needs_no_private_name_that_only_the_toolkit_uses():
    subprocess.run([sys.executable, "-c", WITHOUT_THE_TOOLKIT], check=True, timeout=300)


@pytest.mark.slow
def test_the_rest_of_the_api_is_imported_when_it_is_used():
    script = "import sys, foregrad; assert 'foregrad.interop' not in sys.modules; from foregrad import *"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


SLOW_COMPILE = """
import sys, time, torch, foregrad
from foregrad.jit import compiling

compiling.QUIET_SECONDS = 0.05


def function(x):
    return x.sin()


slow = {torch.ops.aten.sin.default: lambda x: time.sleep(1) or x.cos()}
compiled = foregrad.aot_function(function, decompositions=slow, options={"fallback": False})
compiled(torch.ones(3, requires_grad=True)).sum().backward()
"""


@pytest.mark.slow
def test_progress_shows_on_a_terminal_and_nowhere_else(tmp_path):
    (script := tmp_path / "[red]slow.py").write_text(SLOW_COMPILE)
    (screen, terminal), shown = pty.openpty(), b""
    command, settings = [sys.executable, script], os.environ | {"TERM": "xterm", "COLUMNS": "300"}
    quiet = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=settings)
    with subprocess.Popen(command, stderr=terminal, env=settings) as process, open(screen, "rb", 0) as reader:
        os.close(terminal)
        with pytest.raises(OSError):  # at the end of a terminal's output
            while True:
                shown += reader.read(4096)
    assert (quiet.communicate()[0], quiet.returncode, process.returncode) == (b"", 0, 0)
    assert f"foregrad is compiling {script}:8".encode() in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l"), "the cursor is shown again"


def calls_until(limit, action):
    """Counts calls of the package's plain functions, and interrupts the one whose number is `limit`."""
    counter = itertools.count()

    def profile(frame, event, argument):
        code = frame.f_code
        is_plain = not code.co_flags & inspect.CO_GENERATOR and not code.co_name.startswith("__")
        if event == "call" and is_plain and code.co_filename.startswith(PACKAGE) and next(counter) == limit:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)
    return next(counter)


def process_state():
    hooks = len(nn.modules.module._global_forward_pre_hooks), torch._C._len_torch_function_stack()
    keys = str(torch._C._dispatch_tls_local_include_set()), str(torch._C._dispatch_tls_local_exclude_set())
    modes = global_state()._replace(operator_definitions=0)  # collecting another test's operators counts there
    return modes, gc.get_threshold(), gc.isenabled(), torch.compiler.is_compiling(), hooks, keys


@pytest.mark.parametrize("entry", sampled(ENTRIES, 1))
@pytest.mark.slow
def test_ctrl_c_anywhere_in_a_first_step(entry):
    model, x, interrupted = network(), torch.randn(5, 16), 0
    want, before = observe(model, x), process_state()

    def fresh():
        torch.compiler.reset()
        return strict(nn.Sequential(model), entry)

    with compiled_variants() as variants, pytest.MonkeyPatch.context() as patch:
        patch.setattr("foregrad.plans.program_cache.ProgramCache.get", lambda *args: None)
        total = min(calls_until(-1, lambda: observe(fresh(), x)) for _ in range(2))
        for limit in random.Random(0).sample(range(total), 30 if entry == "direct" else 8):
            compiled = fresh()
            try:
                calls_until(limit, lambda: observe(compiled, x))  # noqa: B023
            except KeyboardInterrupt:
                interrupted += 1
            assert process_state() == before
            compare(want, observe(compiled, x))
    assert interrupted == (30 if entry == "direct" else 8) < len(variants)


INTERRUPTED_BUILD = """
import signal, torch, foregrad

signal.signal(signal.SIGINT, signal.default_int_handler)
compiled, x = foregrad.aot_function(lambda x: x.sin().exp(), options={"fallback": False}), torch.ones(99)
try:
    compiled(x)
except KeyboardInterrupt:
    torch.testing.assert_close(compiled(x), x.sin().exp())
    print("recovered")
"""


@pytest.mark.slow
def test_ctrl_c_while_the_c_compiler_runs(tmp_path):
    """A terminal sends it to the compiler too."""
    (flag := tmp_path / "interrupt").touch()
    (wrapper := tmp_path / "cc").write_text(
        f'#!/bin/sh\nrm {flag} 2>/dev/null && kill -{signal.SIGINT:d} 0\nexec cc "$@"\n'
    )
    wrapper.chmod(0o700)
    settings = os.environ | {"CC": str(wrapper), "FOREGRAD_CACHE_DIR": str(tmp_path), "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", INTERRUPTED_BUILD]
    result = subprocess.run(command, env=settings, start_new_session=True, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("recovered\n", "")
    assert not [*tmp_path.glob("foregrad-*")]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_standard_modes(mode):
    torch.compiler.reset()
    with compiled_variants() as variants:
        compare((x := leaf(3)).sin(), torch.compile(lambda x: x.sin(), backend="foregrad", mode=mode)(x))
    assert variants


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))], ids=["copy", "pickle"]
)
def test_a_copy_has_its_own_parameters(entry, duplicate):
    torch.compiler.reset()
    model, other, x = nn.Sequential(network()), nn.Sequential(network()), torch.randn(5, 16)
    with compiled_variants() as variants:
        observe(compiled := strict(model, entry), x)
    twin = duplicate(compiled)
    torch.save(strict(other, entry).state_dict(), file := io.BytesIO())
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    compare([observe(other, x), observe(model, x)], [observe(twin, x), observe(compiled, x)])
    assert variants and "CompiledFunction" in twin(x).grad_fn.name()


def can_run_backward():
    """A CUDA build of torch refuses it in a child that was forked after one."""
    return outcome(torch.ones((), requires_grad=True).backward) != "raised"


class Transformed(torch.utils.data.Dataset):
    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 4

    def __getitem__(self, index):
        with torch.set_grad_enabled(can_run_backward()):
            result = self.model(torch.full((2000 + index % 2, 16), float(index)))
            return result.detach(), not torch.is_grad_enabled() or "CompiledFunction" in result.grad_fn.name()


@pytest.mark.parametrize(("entry", "start"), [("direct", "fork"), ("dynamo", "fork"), ("direct", "spawn")])
@pytest.mark.slow
def test_data_loader_workers(entry, start):
    """They meet a size that the parent has compiled for and run on its threads, and one that it has not."""
    torch.compiler.reset()
    dataset = Transformed(strict(model := nn.Sequential(network()), entry))
    dataset[0]
    with torch.no_grad():
        dataset.model(torch.ones(2000, 16))
    loader = DataLoader(dataset, None, num_workers=1 + (start == "fork"), multiprocessing_context=start, timeout=120)
    for (got, is_compiled), (want, _) in zip(loader, map(Transformed(model).__getitem__, range(4)), strict=True):
        compare(want, got)
        assert is_compiled


@pytest.mark.parametrize("entry", ENTRIES)
def test_four_threads_from_the_first_call_on(entry):
    torch.compiler.reset()
    model, inputs = nn.Sequential(network()), [torch.randn(300 + number % 2, 16) for number in range(200)]
    compiled = strict(model, entry)
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda x: observe(compiled, x), inputs)]
    compare([observe(model, x) for x in inputs], found, rtol=1e-4, atol=1e-3)
    assert all("CompiledFunction" in result.grad_fn.name() for result, _ in found)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := x * 2)
        return result

    @staticmethod
    def backward(ctx, tangent):
        return tangent * 2 + 0 * ctx.saved_tensors[0]


def written_through_a_view(x):
    (hidden := x * 2)[0].tanh_()
    return hidden


DISCARDED = {
    "a saved result": lambda x: x.tanh().softmax(0),
    "a write": written_through_a_view,
    "several outputs": lambda x: (hidden := x.exp(), hidden.relu().sum())[::-1],
    "a checkpoint": lambda x: checkpoint(lambda x: x.sigmoid().sin(), x, use_reentrant=False),
    "a Function": lambda x: Doubled.apply(x.exp()),
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("name", DISCARDED)
@pytest.mark.slow
def test_a_discarded_function_takes_its_trace_along(name, entry):
    def placeholders():
        torch.compiler.reset()
        while gc.collect():
            pass
        return sum(type(item) is Placeholder for item in gc.get_objects())

    def use():
        result = strict(DISCARDED[name], entry)(x := leaf(3, 4))
        result = result[0] if type(result) is tuple else result
        assert "CompiledFunction" in result.grad_fn.name()
        (slope,) = torch.autograd.grad(result.sum(), x, create_graph=entry == "direct")
        if slope.requires_grad:
            slope.sum().backward()

    before = placeholders()
    use()
    assert placeholders() <= before


def test_a_torch_that_lacks_a_private_name_gets_a_clear_message():
    code = "import torch; del torch._C._DisableAutocast; import foregrad"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ForegradError: foregrad cannot work with torch" in printed and "_DisableAutocast" in printed
    assert "AttributeError" not in printed
