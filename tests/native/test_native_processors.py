"""What moves to another processor never runs an instruction that it lacks."""

import io
import platform
import shlex
import zipfile

import pytest
import torch
from cache_workspace import Workspace, answer
from oracle import compare, strict

import foregrad
from foregrad import torch_compat
from foregrad.errors import CompilerMissing
from foregrad.native import compiler, identity, library, toolkit, units
from foregrad.plans import program_cache

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86 processors")
pytestmark = pytest.mark.cpu_only

# It tells which processor it was built for, and runs on all of them.
REPORT = """
int answer(void) {
#if defined __ADX__
    return 2;
#elif defined __MOVBE__
    return 1;
#else
    return 0;
#endif
}
"""


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    return Workspace(tmp_path, monkeypatch)


@pytest.fixture
def move_to(workspace, monkeypatch):
    """Its compiler takes `native` for the processor that is named, as it would on that machine under the same name."""
    workspace.install_compiler(
        "for word; do shift; case $word in *=native) word=${word%native}$(printenv PROCESSOR);; esac; "
        'set -- "$@" "$word"; done'
    )

    def move(processor):
        monkeypatch.setenv("PROCESSOR", processor)
        monkeypatch.setattr(compiler.builds, "_futures", {})
        identity._resolved.cache_clear()

    return move


def add_to_cc(workspace, monkeypatch, flag):
    monkeypatch.setenv("CC", f"{shlex.quote(str(workspace.compiler))} {flag}")


def reported(binary):
    return library.load("report", binary).answer()


@on_x86
@pytest.mark.parametrize("place", ["CC", "flags"])
def test_native_is_resolved_in_keys(workspace, monkeypatch, move_to, place):
    def build():
        if place == "flags":
            return reported(*units.binaries([units.Unit((("/a.c", REPORT.encode()),), flags=("-march=native",))]))
        add_to_cc(workspace, monkeypatch, "-march=native")
        return compiler.build(REPORT).result().answer()

    for host, processor, number in [("a", "broadwell", 2), ("a", "haswell", 1), ("b", "broadwell", 2)]:
        monkeypatch.setattr(platform, "node", lambda host=host: host)
        move_to(processor)
        assert build() == number
    assert len([*workspace.kernels.glob("*.so")]) == 2


@on_x86
def test_tuning_and_flags_for_nvccs_host_compiler_are_resolved(workspace, move_to):
    for flags in (["-mtune=native"], ["-Xcompiler=-O3,-march=native"]):
        keys = [move_to(name) or identity.identity([str(workspace.compiler)], flags) for name in ("haswell", "znver1")]
        assert keys[0] != keys[1]


def test_a_compiler_that_does_not_say_what_native_is_shares_nothing():
    first = identity.identity(["true", "-mcpu=native"])
    identity._resolved.cache_clear()
    assert identity.identity(["true", "-mcpu=native"]) != first


@on_x86
@pytest.mark.parametrize("flag", ["-march=broadwell", "-madx"])
def test_binaries_that_travel_keep_to_their_target(workspace, monkeypatch, flag):
    add_to_cc(workspace, monkeypatch, flag)
    unit = units.Unit((("/a.c", REPORT.encode()),))
    assert compiler.build(REPORT).result().answer() == reported(*units.binaries([unit])) == 2
    monkeypatch.setitem(units._offers, units.portable_name(unit), *units.binaries([unit]))
    assert reported(compiler.binary(REPORT)) == reported(*units.binaries([unit], compiler.host_target())) == 0


@on_x86
def test_a_script_that_adds_instructions_gives_no_binaries_to_travel(workspace):
    workspace.install_compiler('set -- "$@" -march=native')
    compiled, x = strict(torch.sin), torch.randn(3)
    compiled(x)
    foregrad.save(compiled, file := io.BytesIO())
    assert not [name for name in zipfile.ZipFile(file).namelist() if name.endswith(".so")]
    compare(x.sin(), foregrad.load(io.BytesIO(file.getvalue()))(x))
    with pytest.raises(CompilerMissing, match="particular processors"):
        units.binaries([units.Unit((("/a.c", b""),))], compiler.GENERIC)
    assert answer(1) == 1


@pytest.mark.parametrize("flags", [["-arch=native"], ["-arch", "native"], ["--gpu-architecture=native"]])
def test_native_gpus_are_resolved_in_keys(monkeypatch, flags):
    def keys(capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
        return toolkit.identity(("true",), flags), toolkit.identity(("true",), ["-arch=sm_80"])

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    older, newer = keys((8, 0)), keys((9, 0))
    assert older[0] != newer[0] and older[1] == newer[1]


@pytest.mark.parametrize("feature", ["has_avx512_bf16", "has_amx"])
def test_a_step_is_keyed_by_whether_bfloat16_is_multiplied(feature, workspace, monkeypatch):
    x, keys, put = torch.ones(2, dtype=torch.bfloat16), [], program_cache.ProgramCache.put
    monkeypatch.setattr(
        program_cache.ProgramCache, "put", lambda self, key, entry: keys.append(key) or put(self, key, entry)
    )
    for multiplies in (False, True, False):
        monkeypatch.setattr(torch_compat, feature, lambda multiplies=multiplies: multiplies)
        compare(-x, strict(torch.neg)(x))
    assert len(keys) == len(set(keys)) == 2
