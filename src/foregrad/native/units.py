"""Builds libraries of operators. Unlike a fused kernel, one may have several files, headers of its own, or be C++."""

import concurrent.futures
import functools
import hashlib
import os
import platform
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from foregrad import torch_private
from foregrad.errors import CompilerMissing, ForegradError
from foregrad.native import cache, compiler, disk, library
from foregrad.native.compiler import Target
from foregrad.native.identity import identity

FOLDER = compiler.PRELUDE_FOLDER / "operators"
TORCH_FOLDER = Path(torch.__file__).parent

# Authors may include the C library's headers, and leave plain loops to the vectoriser. torch's exceptions pass through.
_ONLY_FOR_KERNELS = ("-nostdinc", "-fno-tree-vectorize")
_C_FLAGS = (*(flag for flag in compiler.COMPILE_FLAGS if flag not in _ONLY_FOR_KERNELS), "-fexceptions")
_CPP_FLAGS = ("-std=c++20", "-O2", "-fPIC", "-pipe", "-DTORCH_API_INCLUDE_EXTENSION_H")

_offers: dict[str, bytes] = {}


@dataclass(frozen=True)
class Unit:
    """All that one library is built from."""

    sources: tuple[tuple[str, bytes], ...]  # each one's absolute path, which need not exist, and contents
    headers: tuple[tuple[str, bytes], ...] = ()
    flags: tuple[str, ...] = ()
    is_cpp: bool = False
    is_vectorised: bool = True  # if not, one binary serves every target

    def moved(self, old: str, new: str) -> "Unit":
        """With the files that are under the folder `old` under `new`."""
        sources, headers = (
            tuple((os.path.join(new, os.path.relpath(path, old)), text) for path, text in files)
            for files in (self.sources, self.headers)
        )
        return replace(self, sources=sources, headers=headers)


def portable_name(unit: Unit, target: Target | None = None) -> str:
    """As `compiler.portable_name`. The folder that the files are in has no part in it."""
    unit = unit.moved(os.path.commonpath([os.path.dirname(path) for path, _ in (*unit.sources, *unit.headers)]), "/")
    target = _target_of(unit, target)
    system = (sys.platform, platform.machine(), target, torch.__version__ if unit.is_cpp else None)
    return compiler.digest(unit, compiler.prelude_digest(), _own_digest(), _C_FLAGS, _CPP_FLAGS, system)


def supply(name: str, data: bytes) -> None:
    """Offers a binary for the unit whose portable name is `name`."""
    _offers[name] = data


def binaries(units: Sequence[Unit], target: Target | None = None) -> list[bytes]:
    """Builds side by side those that are neither supplied nor cached, and loads none."""
    if len(units) <= 1:
        return [_binary(unit, target) for unit in units]
    with concurrent.futures.ThreadPoolExecutor(max(os.cpu_count() or 1, 2), "foregrad-build") as pool:
        return list(pool.map(_binary, units, [target] * len(units)))


def load(data: bytes) -> library.Library:
    """Each call gives a new copy, with its own static variables."""
    try:
        return library.load("operators", data)
    except OSError as error:
        raise ForegradError(f"The operators' library cannot be loaded: {error}") from None


def _target_of(unit: Unit, target: Target | None) -> Target:
    return (target or compiler.host_target()) if unit.is_vectorised else compiler.GENERIC


@functools.cache
def _own_digest() -> str:
    files = [(path.name, path.read_bytes()) for path in sorted(FOLDER.glob("[!.]*.[ch]*"))]
    return hashlib.sha256(repr(files).encode()).hexdigest()


def _binary(unit: Unit, target: Target | None) -> bytes:
    name = portable_name(unit, target)
    if name in _offers:
        return _offers[name]
    program = _find_cpp_compiler() if unit.is_cpp else compiler.find_compiler()
    paths = [path for path, _ in unit.sources]  # the binary tells where each operator is defined
    key = compiler.digest(name, paths, identity(program), platform.libc_ver())
    if data := cache.get(f"{key}.so"):
        return data
    with disk.building(key):
        if not (data := disk.read(f"{key}.so")):
            data = _compile(unit, [*program, *_target_of(unit, target).flags])
            cache.put(f"{key}.so", data)
        return data


def _compile(unit: Unit, command: list[str]) -> bytes:
    """Builds from copies, so that the binary is that of the text in its key even if a file is saved meanwhile."""
    flags, libraries = _cpp_options() if unit.is_cpp else ([*_C_FLAGS, f"-I{compiler.PRELUDE_FOLDER}"], [])
    with compiler.scratch_folder() as scratch:
        root, output = os.path.join(scratch, "root"), Path(scratch, "operators.so")
        for path, text in (*unit.sources, *unit.headers):
            Path(root + path).parent.mkdir(parents=True, exist_ok=True)
            Path(root + path).write_bytes(text)
        command += [*flags, f"-I{FOLDER}", f"-ffile-prefix-map={root}=", *(root + path for path, _ in unit.sources)]
        command += [*unit.flags, "-o", str(output), *compiler.LINK_FLAGS, *libraries]
        if (report := compiler.run(command, scratch)) is None:
            return output.read_bytes()
    raise ForegradError(f"The operators do not compile.\n{report.replace(root, '').rstrip()}")


def _cpp_options() -> tuple[list[str], list[str]]:
    folders = (TORCH_FOLDER / "include", TORCH_FOLDER / "include/torch/csrc/api/include", sysconfig.get_path("include"))
    flags = [*_CPP_FLAGS, f"-D_GLIBCXX_USE_CXX11_ABI={int(torch_private.uses_cxx11_strings())}"]
    flags += [*(f"-isystem{folder}" for folder in folders), "-include", str(FOLDER / "deferred.hpp")]
    # Without OpenMP, at::parallel_for runs on one thread.
    flags += ["-fopenmp"] * (sys.platform == "linux" and torch.backends.openmp.is_available())
    return flags, [f"-L{TORCH_FOLDER / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"]


def _find_cpp_compiler() -> tuple[str, ...]:
    words = shlex.split(os.environ.get("CXX", ""))
    for name in words[:1] or ("c++", "g++", "clang++"):
        if program := shutil.which(name):
            return (program, *words[1:])
    raise CompilerMissing("C++ sources need a C++ compiler. Install g++ or clang++, or set CXX to the path of one.")
