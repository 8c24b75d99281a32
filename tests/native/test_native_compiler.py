"""The compiler driver and its disk cache."""

import concurrent.futures
import multiprocessing
import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile

import pytest
from cache_workspace import Workspace, answer, returning

from foregrad.errors import CompilerMissing, Unsupported
from foregrad.native import compiler, disk
from foregrad.native.identity import identity


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    return Workspace(tmp_path, monkeypatch)


def in_children(check, count=1):
    """Runs `check` in forked processes, which leave nothing loaded or remembered in this one."""
    children = [multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not check())) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
        child.kill()
    assert [child.exitcode for child in children] == [0] * count


def test_equal_sources_build_once_in_a_process(workspace):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, [1, 2] * 4)) == [1, 2] * 4
    assert workspace.runs == 2


def test_processes_that_start_together_build_once(workspace):
    in_children(lambda: answer(1) == 1, count=3)
    assert workspace.runs == 1


def test_a_warm_start_runs_no_process(workspace, monkeypatch):
    in_children(lambda: answer(1) == 1)
    monkeypatch.delattr(subprocess, "Popen")
    assert answer(1) == 1


def test_the_cache_is_private_and_keeps_the_source(workspace):
    answer(1)
    assert stat.S_IMODE(workspace.kernels.stat().st_mode) == 0o700
    assert workspace.only(".c").read_text() == returning(1)
    assert workspace.only(".c").stem == workspace.only(".so").stem
    assert stat.S_IMODE(workspace.only(".so").stat().st_mode) == 0o600
    assert {path.suffix for path in workspace.kernels.iterdir()} == {".c", ".so", ".tally"}


def test_the_default_folder_is_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("FOREGRAD_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert disk.folder().is_relative_to(tmp_path)


DAMAGE = {
    "empty": lambda path: os.truncate(path, 0),
    "truncated": lambda path: os.truncate(path, 1000),
    "altered": lambda path: path.write_bytes(path.read_bytes().replace(b"answer", b"ANSWER")),
    "missing": os.remove,
    "checksum garbled": lambda path: path.write_bytes(path.read_bytes()[:-2] + b"\xff\xfe"),
    "checksum missing": lambda path: path.write_bytes(disk.read(path.name)),
    "writable by others": lambda path: path.chmod(0o666),
    "intact but not loadable": lambda path: disk.write(path.name, b"for another system"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_entry_is_rebuilt_once(workspace, kind):
    in_children(lambda: answer(1) == 1)
    DAMAGE[kind](workspace.only(".so"))
    in_children(lambda: answer(1) == 1)
    assert answer(1) == 1
    assert workspace.runs == 2


def test_one_entry_cannot_pass_for_another(workspace):
    in_children(lambda: answer(1) == 1)
    first = workspace.only(".so")
    in_children(lambda: answer(2) == 2)
    (second,) = set(workspace.kernels.glob("*.so")) - {first}
    shutil.copy(second, first)
    assert answer(1) == 1


def test_a_loaded_kernel_outlives_its_entry(workspace):
    loaded = compiler.build(returning(1)).result()
    stored = disk.read(workspace.only(".so").name)
    os.truncate(workspace.only(".so"), 0)
    assert loaded.answer() == 1
    assert compiler.binary(returning(1)) == stored


def test_a_copy_of_the_compiler_elsewhere_is_the_same_compiler(workspace, monkeypatch):
    in_children(lambda: answer(1) == 1)
    (workspace.root / "elsewhere").mkdir()
    copy = shutil.copy(workspace.compiler, workspace.root / "elsewhere")
    os.utime(copy, (0, 0))
    monkeypatch.setenv("CC", shlex.quote(copy))
    assert answer(1) == 1
    assert workspace.runs == 1


def test_the_compiler_behind_a_launcher_counts(workspace, monkeypatch):
    links = workspace.root / "links"
    links.mkdir()
    (links / "counting-cc").symlink_to(shutil.copy(workspace.compiler, workspace.root / "ccache"))
    monkeypatch.setenv("PATH", f"{links}:{workspace.root}")
    commands = [("counting-cc",), ("ccache", "counting-cc")]
    before = [identity(command) for command in commands]
    workspace.install_compiler("# a newer release")
    assert all(identity(command) not in before for command in commands)


@pytest.mark.parametrize("named_as", ["{folder}/inner", "inner", '"$(dirname "$0")/inner"', "$INNER_CC"])
def test_the_compiler_behind_a_script_counts(workspace, monkeypatch, named_as):
    inner, script = workspace.compiler.rename(workspace.root / "inner"), workspace.root / "outer"
    script.write_text(f'#!/bin/sh\nexec {named_as.format(folder=workspace.root)} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("INNER_CC", str(inner))
    before = identity((str(script),))
    inner.write_text(inner.read_text() + "# a newer release\n")
    assert identity((str(script),)) != before and workspace.runs == 0


def test_a_portable_name_covers_the_system_but_not_the_compiler(monkeypatch):
    names = [compiler.portable_name(returning(1))]
    monkeypatch.setenv("CC", "no-such-compiler")
    assert compiler.portable_name(returning(1)) == names[0]
    names.append(compiler.portable_name(returning(2)))
    for setting, value in {
        "platform.machine": lambda: "riscv64",
        "foregrad.native.compiler.host_target": lambda: compiler.Target("other", 16, ()),
        "foregrad.native.compiler.prelude_digest": lambda: "edited",
        "foregrad.native.compiler.COMPILE_FLAGS": ("-g",),
    }.items():
        monkeypatch.setattr(setting, value)
        names.append(compiler.portable_name(returning(1)))
    assert len(set(names)) == len(names)


def test_a_supplied_binary_needs_no_compiler_and_is_not_cached(workspace, monkeypatch):
    data = compiler.binary(returning(1))
    disk.clear()
    monkeypatch.setenv("CC", "no-such-compiler")
    compiler.supply(compiler.portable_name(returning(1)), data)
    assert answer(1) == answer(1) == 1
    assert compiler.binary(returning(1)) == data
    assert not list(workspace.kernels.iterdir())


def test_a_supplied_binary_that_cannot_be_loaded_is_built(workspace, monkeypatch):
    name = compiler.portable_name(returning(1))
    compiler.supply(name, b"for another system")
    assert answer(1) == 1
    compiler.supply(name, b"for another system")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(CompilerMissing):
        answer(1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can load a library from memory")
def test_kernels_need_no_temporary_folder(workspace, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(workspace.root / "missing"))
    assert [answer(number) for number in range(4)] == [0, 1, 2, 3]


def test_the_key_covers_the_compiler_the_target_the_flags_and_the_prelude(workspace, monkeypatch):
    answer(1)
    workspace.install_compiler("# a newer release")
    answer(1)
    compiler.build(returning(1), compiler.Target("other", 16, ())).result()
    monkeypatch.setattr(compiler, "COMPILE_FLAGS", (*compiler.COMPILE_FLAGS, "-g"))
    answer(1)
    monkeypatch.setattr(compiler, "prelude_digest", lambda: "edited")
    answer(1)
    monkeypatch.setenv("CC", f"{os.environ['CC']} -g")
    answer(1)
    assert workspace.runs == 6


def test_a_folder_that_cannot_be_made_is_not_needed(workspace):
    workspace.kernels.parent.write_text("a file is in the way")
    with pytest.warns(RuntimeWarning, match="FOREGRAD_CACHE_DIR"):
        assert answer(1) == 1
    assert compiler.binary(returning(1))


def test_a_folder_that_others_can_write_is_not_used(workspace):
    workspace.kernels.mkdir(parents=True)
    workspace.kernels.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert answer(1) == 1
    assert not list(workspace.kernels.iterdir())


def test_a_child_can_build_and_can_finish_what_its_parent_started(workspace):
    workspace.install_compiler("sleep 0.2")
    pending = compiler.build(returning(1))
    in_children(lambda: pending.result(timeout=30).answer() == 1 and answer(2) == 2)
    assert answer(3) == 3


def test_a_failed_compile_shows_the_compilers_output(workspace):
    with pytest.raises(Unsupported, match="no_such_function") as caught:
        compiler.build("int answer(void) { return no_such_function(); }").result()
    assert str(workspace.only(".c")) in str(caught.value)
    assert not list(workspace.kernels.glob("*.so"))


def test_a_failure_is_not_remembered(workspace):
    workspace.install_compiler(f'test -e "{workspace.root}/repaired" || exit 1')
    with pytest.raises(Unsupported):
        answer(1)
    (workspace.root / "repaired").touch()
    assert answer(1) == 1


def test_a_wrong_lane_count_is_refused(workspace):
    with pytest.raises(Unsupported, match="FG_LANES must be"):
        compiler.build('#define FG_LANES 3\n#include "foregrad.h"\n').result()


def test_cc_may_carry_arguments(workspace, monkeypatch):
    monkeypatch.setenv("CC", f"{os.environ['CC']} -DNUMBER=7")
    assert answer("NUMBER") == 7


@pytest.mark.parametrize("cc", ["", "no-such-compiler"])
def test_a_missing_compiler_says_what_to_install(monkeypatch, tmp_path, cc):
    monkeypatch.setenv("CC", cc)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(CompilerMissing, match=r"apt install.*dnf install.*xcode-select"):
        compiler.build(returning(1))


@pytest.mark.parametrize(
    ("machine", "capability", "name", "vector_bytes"),
    [
        ("x86_64", "AVX512", "avx512", 64),
        ("x86_64", "AVX2", "avx2", 32),
        ("x86_64", "DEFAULT", "generic", 16),
        ("aarch64", "SVE256", "neon", 16),
        ("arm64", "DEFAULT", "neon", 16),
    ],
)
def test_the_target_follows_aten(monkeypatch, machine, capability, name, vector_bytes):
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: capability)
    target = compiler.host_target.__wrapped__()
    assert (target.name, target.vector_bytes) == (name, vector_bytes)
