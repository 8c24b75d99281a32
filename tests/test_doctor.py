import re
import stat

import pytest

from foregrad.api import cli
from foregrad.native import compiler, threads

pytestmark = pytest.mark.cpu_only


def doctor(capsys):
    status = cli.main(["doctor"])
    rows = re.findall(r"^(ok|note|FAIL|-) +(\w+) +(.*)", capsys.readouterr().out, re.MULTILINE)
    return status, {name: (state, text) for state, name, text in rows}


def script(folder, text):
    (path := folder / "cc").write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(stat.S_IRWXU)
    return str(path)


def test_a_healthy_machine(capsys):
    status, rows = doctor(capsys)
    assert [*rows] == ["torch", "compiler", "vectors", "OpenMP", "CUDA", "cache", "kernel"]
    assert status == 0 and {state for state, _ in rows.values()} == {"ok"}
    assert compiler.host_target().name in rows["vectors"][1]


def test_no_compiler(capsys, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    status, rows = doctor(capsys)
    assert (status, rows["compiler"][0], rows["kernel"][0]) == (1, "FAIL", "-")
    assert "apt install gcc" in rows["compiler"][1]


def test_a_compiler_that_builds_nothing(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", script(tmp_path, 'test "$1" = --version'))
    status, rows = doctor(capsys)
    assert (status, rows["compiler"][0]) == (1, "ok") and "The C compiler failed" in rows["kernel"][1]


def test_a_compiler_that_builds_wrong_kernels(capsys, monkeypatch, tmp_path):
    edit = 'for word; do case "$word" in *.c) sed -i s/tanh_/erf_/ "$word";; esac; done'
    monkeypatch.setenv("CC", script(tmp_path, f'{edit}; exec {compiler.find_compiler()[0]} "$@"'))
    status, rows = doctor(capsys)
    assert status == 1 and "wrong numbers" in rows["kernel"][1]


def test_what_only_slows_it_down(capsys, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FOREGRAD_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr(threads, "is_available", lambda: False)
    status, rows = doctor(capsys)
    assert (status, rows["OpenMP"][0], rows["cache"][0], rows["kernel"][0]) == (0, "note", "note", "ok")
    assert "Set FOREGRAD_CACHE_DIR" in rows["cache"][1]
