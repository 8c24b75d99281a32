"""The compiler driver and its disk cache."""

import concurrent.futures
import multiprocessing
import os
import shlex
import shutil
import stat
import subprocess
import sys

import pytest

from foregrad.errors import CompilerMissing, Unsupported
from foregrad.native import cache, compiler

REAL_COMPILER = shlex.join(compiler.find_compiler())


def returning(number):
    return f"int answer(void) {{ return {number}; }}\n"


def answer(number):
    return compiler.build(returning(number)).result(timeout=60).answer()


class Workspace:
    """An empty cache, and a compiler that counts its runs."""

    def __init__(self, root):
        self.root = root
        self.kernels = root / "cache" / "kernels"
        self.compiler = root / "counting-cc"
        self.install_compiler()

    def install_compiler(self, preamble=""):
        self.compiler.write_text(f'#!/bin/sh\necho >> "{self.root}/runs"\n{preamble}\nexec {REAL_COMPILER} "$@"\n')
        self.compiler.chmod(0o755)

    @property
    def runs(self):
        log = self.root / "runs"
        return len(log.read_text()) if log.exists() else 0

    def only(self, suffix):
        (path,) = self.kernels.glob(f"*{suffix}")
        return path


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    workspace = Workspace(tmp_path)
    monkeypatch.setenv("FOREGRAD_CACHE_DIR", str(workspace.kernels.parent))
    monkeypatch.setenv("CC", shlex.quote(str(workspace.compiler)))
    return workspace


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
    assert all(path.is_file() for path in workspace.kernels.iterdir())


def test_the_default_folder_is_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("FOREGRAD_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.folder().is_relative_to(tmp_path)


DAMAGE = {
    "truncated": (".so", lambda path: os.truncate(path, 1000)),
    "altered": (".so", lambda path: path.write_bytes(path.read_bytes()[:-1] + b"!")),
    "missing": (".so", os.remove),
    "checksum garbled": (".sha256", lambda path: path.write_bytes(b"\xff\xfe")),
    "checksum missing": (".sha256", os.remove),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_entry_is_rebuilt_once(workspace, kind):
    suffix, damage = DAMAGE[kind]
    in_children(lambda: answer(1) == 1)
    damage(workspace.only(suffix))
    in_children(lambda: answer(1) == 1)
    assert answer(1) == 1
    assert workspace.runs == 2


def test_one_entry_cannot_pass_for_another(workspace):
    in_children(lambda: answer(1) == 1)
    first = workspace.only(".so")
    in_children(lambda: answer(2) == 2)
    (second,) = set(workspace.kernels.glob("*.so")) - {first}
    for suffix in (".so", ".sha256"):
        shutil.copy(second.with_suffix(suffix), first.with_suffix(suffix))
    assert answer(1) == 1


def test_the_key_covers_the_compiler_the_target_the_flags_and_the_prelude(workspace, monkeypatch):
    answer(1)
    workspace.install_compiler("# a newer release")
    answer(1)
    compiler.build(returning(1), compiler.Target("other", 16, ())).result()
    monkeypatch.setattr(compiler, "COMPILE_FLAGS", (*compiler.COMPILE_FLAGS, "-g"))
    answer(1)
    monkeypatch.setattr(compiler, "_prelude_digest", lambda: "edited")
    answer(1)
    assert workspace.runs == 5


def test_a_folder_that_cannot_be_made_is_not_needed(workspace):
    workspace.kernels.parent.write_text("a file is in the way")
    assert answer(1) == 1


def test_a_folder_that_others_can_write_is_not_used(workspace):
    workspace.kernels.mkdir(parents=True)
    workspace.kernels.chmod(0o777)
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
