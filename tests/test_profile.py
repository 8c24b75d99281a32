"""Where the time goes: foregrad's own table, and torch's profiler."""

import subprocess
import sys

import pytest
import torch
from oracle import ENTRIES, leaf, strict

import foregrad


def function(x, weight):
    hidden = (x @ weight).tanh()
    return hidden.cumsum(0).softmax(1)[:, 0].sum()


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_kernel_has_its_time_and_its_line(entry):
    compiled, first = strict(function, entry, profile=True), function.__code__.co_firstlineno
    foregrad.kernel_times()
    for _ in range(3):
        compiled(leaf(30, 20), leaf(20, 10)).backward()
    rows = foregrad.kernel_times()
    lines = {(row.phase, row.kernel): row.line for row in rows}
    assert lines["forward", "foregrad_tanh[300]"] == lines["backward", "foregrad_matmul[20, 10]"]
    assert lines["forward", "foregrad_tanh[300]"] == f"{__file__}:{first + 1}"
    assert lines["forward", "aten.cumsum.default[30, 10]"] == f"{__file__}:{first + 2}"
    assert all(row.seconds > 0 and row.calls % 3 == 0 for row in rows) and rows == sorted(rows, key=lambda row: -row[0])
    assert len(str(rows).splitlines()) == 1 + len(rows) and not foregrad.kernel_times()


def test_times_that_nobody_read_are_printed_at_exit():
    program = "import foregrad, torch; foregrad.aot_function(torch.sin, options={'profile': True})(torch.ones(9))"
    assert "foregrad_sin[9]" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr


def test_kernels_have_names_in_torchs_profiler():
    compiled, inputs = strict(function), (leaf(30, 20), leaf(20, 10))
    compiled(*inputs).backward()
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(result := compiled(*inputs), function(*inputs))
        result.backward()
    names = [event.name for event in profile.events()]
    assert (names.count("foregrad_matmul"), names.count("foregrad_tanh")) == (3, 1)
