"""Builds libraries of operators. Unlike a fused kernel, one may have several files and headers, or be C++ and CUDA."""

import concurrent.futures
import functools
import os
import platform
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from foregrad.errors import ForegradError
from foregrad.native import cache, compiler, dependencies, disk, library, toolkit
from foregrad.native.compiler import Target
from foregrad.native.identity import identity

FOLDER = compiler.PRELUDE_FOLDER / "operators"
TORCH_FOLDER = Path(torch.__file__).parent

# Authors may include the C library's headers, and leave plain loops to the vectoriser. torch's exceptions pass through.
_ONLY_FOR_KERNELS = ("-nostdinc", "-fno-tree-vectorize")
_C_FLAGS = (*(flag for flag in compiler.COMPILE_FLAGS if flag not in _ONLY_FOR_KERNELS), "-fexceptions")
_CPP_FLAGS = ("-std=c++20", "-O2", "-DTORCH_API_INCLUDE_EXTENSION_H")
_LOCAL_INCLUDE = re.compile(rb'(?:^|\r|\xef\xbb\xbf)[ \t]*#[ \t]*include[ \t]*"([^"\n\0]+)"', re.MULTILINE)

_offers: dict[str, bytes] = {}


@dataclass(frozen=True)
class Unit:
    """All that one library is built from."""

    sources: tuple[tuple[str, bytes], ...]  # each one's absolute path, which need not exist, and contents
    headers: tuple[tuple[str, bytes], ...] = ()
    flags: tuple[str, ...] = ()
    is_cpp: bool = False
    is_vectorised: bool = True  # if not, one binary serves every target
    kernels: tuple[tuple[str, bytes], ...] = ()  # the CUDA files that its C launches, which NVRTC builds later
    cuda_flags: tuple[str, ...] = ()

    @property
    def files(self) -> tuple[tuple[str, bytes], ...]:
        return *self.sources, *self.headers, *self.kernels

    @property
    def needs_nvcc(self) -> bool:
        return any(path.endswith(".cu") for path, _ in self.sources)

    def moved(self, old: str, new: str) -> "Unit":
        """With the files that are under the folder `old` under `new`."""
        sources, headers, kernels = (
            tuple((os.path.join(new, os.path.relpath(path, old)), text) for path, text in files)
            for files in (self.sources, self.headers, self.kernels)
        )
        return replace(self, sources=sources, headers=headers, kernels=kernels)


def includes(path: str, text: bytes) -> Iterator[tuple[str, str]]:
    """Each name that a file includes in quotes, with the path that it has if it lies beside that file."""
    for name in map(os.fsdecode, _LOCAL_INCLUDE.findall(text)):
        yield name, os.path.normpath(os.path.join(os.path.dirname(path), name))


def portable_name(unit: Unit, target: Target | None = None) -> str:
    """As `compiler.portable_name`. The folder that the files are in has no part in it."""
    unit = unit.moved(os.path.commonpath([os.path.dirname(path) for path, _ in unit.files]), "/")
    target = _target_of(unit, target)
    linked = (torch.__version__, sys.version_info[:2]) if unit.is_cpp else None
    system = (sys.platform, platform.machine(), target, linked)
    return compiler.digest(
        unit, compiler.prelude_digest(), _runtime_digest(), _C_FLAGS, _CPP_FLAGS, toolkit.FLAGS, system
    )


def supply(name: str, data: bytes) -> None:
    """Offers a binary for the unit whose portable name is `name`."""
    _offers[name] = data


def binaries(units: Sequence[Unit], target: Target | None = None, verbose: bool = False) -> list[bytes]:
    """Builds side by side those that are neither supplied nor cached, and loads none.

    With a `target` they are for other machines, and run on any processor that has it.
    """
    if len(units) <= 1:
        return [_binary(unit, target, verbose) for unit in units]
    with concurrent.futures.ThreadPoolExecutor(max(os.cpu_count() or 1, 2), "foregrad-build") as pool:
        return list(pool.map(lambda unit: _binary(unit, target, verbose), units))


def load(data: bytes) -> library.Library:
    """Each call gives a new copy, with its own static variables."""
    try:
        return library.load("operators", data)
    except OSError as error:
        raise ForegradError(f"The operators' library cannot be loaded: {error}") from None


def _target_of(unit: Unit, target: Target | None) -> Target:
    return (target or compiler.host_target()) if unit.is_vectorised else compiler.GENERIC


@functools.cache
def _runtime_digest() -> str:
    return compiler.digest([(path.name, path.read_bytes()) for path in sorted(FOLDER.glob("[!.]*.[ch]*"))])


def _binary(unit: Unit, target: Target | None, verbose: bool) -> bytes:
    name = portable_name(unit, target)
    if name in _offers and not target:
        return _offers[name]
    nvcc = toolkit.find_nvcc() if unit.needs_nvcc else ()
    program = compiler.find_compiler("C++" if unit.is_cpp else "C")
    program = compiler.for_any_processor(program) if target else program
    gpus = toolkit.architecture_flags(unit.cuda_flags) if nvcc else []
    paths = [path for path, _ in unit.sources]  # the binary tells where each operator is defined
    cuda_flags = [*unit.cuda_flags, *toolkit.flags_of_environment()] if nvcc else []
    tools = identity(program, [*unit.flags, *cuda_flags]), nvcc and toolkit.identity(nvcc, cuda_flags)
    read = dependencies.digests(unit.files, [*program[1:], *unit.flags, *cuda_flags])
    key = compiler.digest(name, paths, read, tools, gpus, platform.libc_ver())
    if data := cache.get(f"{key}.so"):
        if verbose:
            print(f"foregrad: {', '.join(paths)} came from the cache", file=sys.stderr)
        return data
    with disk.building(key):
        if not (data := disk.read(f"{key}.so")):
            host = [*program, *compiler.target_flags(program, _target_of(unit, target))]
            data = _compile(unit, host, nvcc, gpus, verbose)
            cache.put(f"{key}.so", data)
        return data


def _compile(unit: Unit, host: list[str], nvcc: Sequence[str], gpus: Sequence[str], verbose: bool) -> bytes:
    """Builds from copies, so that the binary is that of the text in its key even if a file is saved meanwhile."""
    with compiler.scratch_folder() as scratch:
        root, output = os.path.join(scratch, "root"), Path(scratch, "operators.so")
        for path, text in unit.files:
            Path(root + path).parent.mkdir(parents=True, exist_ok=True)
            Path(root + path).write_bytes(text)

        def run(command: list[str]) -> None:
            if verbose:
                print(f"foregrad: {shlex.join(command).replace(root, '')}", file=sys.stderr)
            if (report := compiler.run(command, scratch)) is not None:
                raise ForegradError(f"The operators do not compile.\n{report.replace(root, '').rstrip()}")

        inputs, mapped = [root + path for path, _ in unit.sources], f"-ffile-prefix-map={root}="
        if not unit.is_cpp:
            host, libraries = [*host, *_C_FLAGS, f"-I{compiler.PRELUDE_FOLDER}", f"-I{FOLDER}", mapped], []
        else:
            # Without OpenMP, at::parallel_for runs on one thread. Clang's would be a second runtime beside torch's.
            is_clang = any("clang" in Path(shutil.which(word) or word).resolve().name for word in host)
            openmp = ["-fopenmp"] * (sys.platform == "linux" and torch.backends.openmp.is_available() and not is_clang)
            libraries = [f"-L{TORCH_FOLDER / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"]
            host = [*host, *_cpp_flags(), f"-I{FOLDER}", "-fPIC", "-pipe", *openmp, mapped]
        if nvcc:
            # Each file takes tens of seconds, so they are built side by side.
            folders, objects = toolkit.include_flags(nvcc), [f"{path}.o" for path in inputs]
            defines = [flag for flag in unit.flags if flag.startswith(("-D", "-I"))]
            device = [*nvcc, *_cpp_flags(), *toolkit.FLAGS, *gpus, "-Xcompiler", mapped, *defines, *unit.cuda_flags]
            commands = [
                [*(device if path.endswith(".cu") else [*host, *unit.flags]), *folders, "-c", path, "-o", f"{path}.o"]
                for path in inputs
            ]
            with concurrent.futures.ThreadPoolExecutor(max(os.cpu_count() or 1, 2), "foregrad-build") as pool:
                list(pool.map(run, commands))
            inputs, libraries = objects, [*libraries, "-ltorch_cuda", "-lc10_cuda", *toolkit.runtime_flags(nvcc)]
        run([*host, *inputs, *unit.flags, "-o", str(output), *compiler.LINK_FLAGS, *libraries])
        return output.read_bytes()


def _cpp_flags() -> list[str]:
    """Those that both the C++ compiler and nvcc take."""
    folders = (TORCH_FOLDER / "include", TORCH_FOLDER / "include/torch/csrc/api/include", sysconfig.get_path("include"))
    flags = [*_CPP_FLAGS, f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    flags += [word for folder in folders for word in ("-isystem", str(folder))]
    return [*flags, "-include", str(FOLDER / "deferred.hpp")]
