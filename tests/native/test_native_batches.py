"""Kernels that are built together."""

import io
import zipfile

import pytest
import torch
from cache_workspace import Child, Workspace
from oracle import strict

import foregrad
from foregrad.errors import Unsupported
from foregrad.native import batches, compiler


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "core_count", lambda: 2)
    return Workspace(tmp_path, monkeypatch)


def source(number, factor=1):
    configured = f"#ifndef FACTOR\n#define FACTOR {factor}\n#endif\n"
    return f"{configured}static int rows(void) {{ return {number}; }}\nint kernel(void) {{ return FACTOR * rows(); }}\n"


def answers(*families):
    built = batches.build(families, ["rows"])()
    return [getattr(built[text].library, built[text].symbol)() for family in families for text in family]


def check(numbers):
    batches.core_count = lambda: 2
    assert answers([*map(source, numbers)]) == [*numbers]


def test_the_compiler_runs_once_for_each_core(workspace):
    assert answers([*map(source, range(10))]) == [*range(10)]
    assert workspace.runs == 2 and len([*workspace.kernels.glob("*.so")]) == 10


def test_families_are_kept_apart(workspace):
    assert answers([source(number) for number in range(9)], [source(1, factor=100)]) == [*range(9), 100]


def test_a_library_holds_only_so_many(workspace, monkeypatch):
    monkeypatch.setattr(batches, "MAX_KERNELS", 3)
    assert answers([*map(source, range(10))]) == [*range(10)] and workspace.runs == 4


def test_another_program_finds_each_kernel(workspace):
    Child(check, range(10)).warnings()
    assert answers([source(7), source(2), source(4)]) == [7, 2, 4] and workspace.runs == 2
    assert answers([source(3), source(50), source(7)]) == [3, 50, 7] and workspace.runs == 3


def test_processes_that_start_together_build_once(workspace):
    assert [child.warnings() for child in [Child(check, range(10)) for _ in range(3)]] == [[]] * 3
    assert workspace.runs == 2


def test_a_kernel_that_fails_does_not_spoil_the_others(workspace):
    good = [*map(source, range(5))]
    with pytest.raises(Unsupported, match="no_such_function"):
        answers([*good, source("no_such_function()")])
    assert answers(good) == [*range(5)]


def test_a_supplied_binary_needs_no_compiler(workspace, monkeypatch):
    compiler.supply(compiler.portable_name(source(1)), compiler.binary(source(1)))
    monkeypatch.setenv("CC", "no-such-compiler")
    assert answers([source(1)]) == [1]


@pytest.mark.cpu_only
def test_a_saved_program_holds_no_kernel_of_another(workspace):
    x = torch.randn(6, 40)
    strict(lambda x: [x.exp(), x[:3].sin(), x[:4].cos(), x[:5].tanh()])(x)
    (compiled := strict(lambda x: x.exp()))(x)
    foregrad.save(compiled, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        (binary,) = [archive.read(name) for name in archive.namelist() if name.endswith(".so")]
    assert b"kernel_" not in binary
