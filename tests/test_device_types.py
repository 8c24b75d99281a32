"""Only backends/ knows one device from another."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from oracle import compiled_variants, strict

import foregrad
from foregrad import torch_compat
from foregrad.capture.calls import hook_for
from foregrad.device_types import DeviceType, device_type
from foregrad.torch_compat import modes
from foregrad.torch_compat.profile_hook import hooked

pytestmark = pytest.mark.cpu_only

SOURCE = Path(foregrad.__file__).parent
COMPILER = "capture", "jit", "kernel", "operators", "partition", "passes", "plans", "runtime", "saving", "state"
ASKS = re.compile(r"""\.is_(cpu|cuda)\b|torch\.cuda|([=!]=|startswith\() ?[({]?"(cpu|cuda)""")


def test_the_compiler_never_asks_which_device_it_has():
    files = [path for layer in COMPILER for path in (SOURCE / layer).rglob("*.py")]
    assert files and [path for path in files if ASKS.search(path.read_text())] == []


def test_a_device_that_no_backend_knows_gets_the_defaults():
    assert type(device_type(torch.device("meta"))) is DeviceType
    assert device_type(torch.ones(1)).is_host and not device_type(torch.device("cuda:1")).is_host


@pytest.mark.parametrize("accelerator", ["mps", "xpu"])
def test_autocast_on_another_accelerator_is_guarded(accelerator):
    step, x, usual = strict(torch.sin), torch.ones(2), torch.get_autocast_dtype(accelerator)
    with (
        mock.patch.object(torch.accelerator, "current_accelerator", lambda: torch.device(accelerator)),
        mock.patch.object(torch_compat, "any_autocast", modes._any_autocast),
        compiled_variants() as variants,
    ):
        try:
            for is_on, dtype in [(False, torch.float16), (True, torch.float16), (True, torch.bfloat16)] * 2:
                torch.set_autocast_enabled(accelerator, is_on)
                torch.set_autocast_dtype(accelerator, dtype)
                step(x)
        finally:
            torch.set_autocast_enabled(accelerator, False)
            torch.set_autocast_dtype(accelerator, usual)
    assert len(variants) == 3


def test_a_device_type_may_use_a_default_generator_during_a_trace():
    tracer, cpu = mock.Mock(refuse=lambda *reason: RuntimeError(*reason)), device_type(torch.device("cpu"))
    with hooked(hook_for(tracer)):
        cpu.save_generator(torch.default_generator)
        with pytest.raises(RuntimeError, match="random number generator"):
            torch.default_generator.get_state()
