"""`foregrad ops`, and the three ways to build."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from foregrad.api.cli import main
from foregrad.native import compiler

EXAMPLES = Path(__file__).parents[1] / "examples/operators"

TABLE = """
- func: gate(Tensor x, Tensor y) -> Tensor
  body: sigmoid(x) * y
- func: total(Tensor a, Tensor b) -> Tensor
  dispatch:
    CPU: my_add
"""
USER = """
import logging, sys, torch
import my_ops, my_table
from foregrad.native import compiler

logging.basicConfig(level=logging.INFO, stream=sys.stdout)  # a loop that is left to ATen says so
x, y = torch.randn(2, 50, 3).unbind()
torch.testing.assert_close(my_table.gate(x, y), x.sigmoid() * y)
torch.testing.assert_close(my_table.total(x, y), x + y)
x.requires_grad_()
ours = my_ops.my_relu(torch.ops.built.my_add(x, y[0]))
torch.testing.assert_close(ours, (x + y[0]).relu())
torch.testing.assert_close(torch.autograd.grad(ours.sum(), x)[0], (ours > 0).float())
print(compiler.host_target().name, *my_ops.__all__)
"""


def build(*arguments):
    return main(["ops", "build", *map(str, arguments)])


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    (table := folder / "it's a table.yaml").write_text(TABLE)
    (source := folder / "my_ops.c").write_bytes((EXAMPLES / "my_ops.c").read_bytes())
    assert build(source, "--namespace", "built", "--name", "my-ops", "--version", "1.2rc1", "--out", folder) == 0
    assert build(table, source, "--namespace", "my_table", "--out", folder) == 0
    table.unlink()
    source.unlink()
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target", folder / "site"]
    subprocess.run([*install, *folder.glob("*.whl")], check=True)
    return folder


@pytest.mark.slow
def test_a_wheel_runs_with_no_compiler_on_each_instruction_set(installed, tmp_path):
    targets = compiler.architecture_targets()
    for target in targets[targets.index(compiler.host_target()) :]:
        environment = os.environ | {"CC": "no-compiler", "FOREGRAD_CACHE_DIR": str(tmp_path)}
        environment["ATEN_CPU_CAPABILITY"] = target.name if target.flags else "default"
        printed = subprocess.check_output(
            [sys.executable, "-c", USER], env=environment, cwd=installed / "site", text=True
        )
        assert printed == f"{target.name} my_add my_add_ my_relu my_relu_backward\n"


def test_what_a_wheel_holds(installed):
    with zipfile.ZipFile(next(installed.glob("my_ops-1.2rc1-py3-none-*.whl"))) as wheel:
        assert b"Requires-Dist: foregrad==" in wheel.read("my_ops-1.2rc1.dist-info/METADATA")
        assert sum(name.endswith(".so") for name in wheel.namelist()) == 1 + len(compiler.architecture_targets())
        assert not [name for name in wheel.namelist() if bytes(installed) in wheel.read(name)]
    assert "def gate(x: Tensor, y: Tensor) -> Tensor" in (installed / "site/my_table/__init__.pyi").read_text()


@pytest.mark.parametrize(
    ("file", "text", "options", "message"),
    [
        ("a.c", "int x = y;", [], "a.c:1:"),
        ("a.c", "int x;", [], "defines no operator"),
        ("a.c", None, [], "a.c"),
        ("a.txt", "", [], "neither a table nor a source"),
        ("a.yaml", "- func: f(Tensor x) -> Tensor\n  body: sigmod(x)\n", [], "a.yaml:"),
        ("a.c", "", ["--name", "my ops"], "cannot be installed and imported"),
        ("a.c", "", ["--name", "json"], "cannot be installed and imported"),
        ("a.c", "", ["--version", "1\nName: x"], "is not a version"),
    ],
)
def test_a_wrong_build_writes_nothing(tmp_path, capsys, file, text, options, message):
    if text is not None:
        (tmp_path / file).write_text(text)
    assert build(tmp_path / file, "--namespace", "wrong", "--out", tmp_path / "dist", *options) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "dist").exists()


def test_show(capsys):
    assert main(["ops", "show", "aten::relu"]) == 0
    assert "relu(Tensor self) -> Tensor" in capsys.readouterr().out
    assert main(["ops", "show", "aten::no_such_operator"]) == 1
    assert "no_such_operator" in capsys.readouterr().err


@pytest.mark.slow
def test_the_example_builds_in_three_ways():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "run.py"], text=True)
    assert [line.partition(":")[0] for line in printed.splitlines() if "match" in line] == ["inline", "files", "wheel"]
