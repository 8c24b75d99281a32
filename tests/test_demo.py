import math
import re
import subprocess
import sys
import warnings
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from foregrad.api import cli, demo
from foregrad.errors import FallbackWarning


def figures(output, label):
    (line,) = (line for line in output.splitlines() if label in line)
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]


def test_compiled_training_learns_and_follows_eager(capsys):
    assert cli.main(["demo", "--steps", "6"]) == 0
    output = capsys.readouterr().out
    first, last = figures(output, "first loss"), figures(output, "last loss")
    assert last[1] < first[1] - 0.5
    assert last[1] == pytest.approx(last[0], abs=1e-3)
    assert all(milliseconds > 0 for milliseconds in figures(output, "step time"))
    assert figures(output, "compile time")[0] > 0
    assert "curves agree" in output
    assert "fell back" not in output


@pytest.mark.parametrize(
    "spoil",
    [lambda loss: 2 * loss.detach() - loss, lambda loss: loss * math.nan],
    ids=["right loss with a wrong gradient", "not a number"],
)
def test_a_wrong_compiler_fails_the_demo(spoil, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda model, backend: lambda *batch: spoil(model(*batch)))
    assert cli.main(["demo", "--steps", "2"]) == 1
    assert "DISAGREE" in capsys.readouterr().out


def test_a_fallback_is_reported_with_its_reason(monkeypatch, capsys):
    def fall_back(model, backend):
        warnings.warn("no C compiler was found", FallbackWarning, stacklevel=1)
        return model

    monkeypatch.setattr(torch, "compile", fall_back)
    assert cli.main(["demo", "--steps", "2"]) == 0
    output = capsys.readouterr().out
    assert "fell back to eager" in output
    assert "no C compiler was found" in output


def test_the_chart_shows_where_the_curves_part():
    chart = demo.loss_chart([3.0, 2.0, 1.0], [3.0, 2.0, 3.0]).plain
    rows = [line.partition("|")[2] for line in chart.splitlines() if "|" in line]
    assert (rows[0], rows[-1]) == ("* f", "  e")


@pytest.mark.parametrize("steps", ["1", "-3", "many"])
def test_a_bad_step_count_is_refused(steps, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["demo", "--steps", steps])
    assert "at least 2" in capsys.readouterr().err


def test_the_installed_command_prints_its_version():
    command = Path(sys.executable).with_name("foregrad")
    assert subprocess.check_output([command, "--version"], text=True) == f"foregrad {version('foregrad')}\n"
