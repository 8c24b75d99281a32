"""Builds C kernels into loaded libraries, in the background and at most once."""

import contextlib
import functools
import hashlib
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import torch

from foregrad.errors import CompilerMissing, Unsupported
from foregrad.native import cache, disk
from foregrad.native.builds import builds
from foregrad.native.identity import INSTRUCTION_FLAG, adds_instructions, identity
from foregrad.native.library import Library, load

PRELUDE_FOLDER = Path(__file__).parent / "c"

COMPILE_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-fPIC",
    "-pipe",
    "-nostdinc",
    "-ffp-contract=off",  # a * b + c rounds twice, as it does in eager
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fno-builtin",  # a lane loop that became a call to memcpy would spill every vector register around it
    "-fno-tree-vectorize",  # kernels arrive vectorised
    "-fno-stack-protector",
    "-Werror=implicit-function-declaration",
)
LINK_FLAGS = ("-shared", "-lm")

_X86_BASELINE = "-march=x86-64"  # a compiler may have been configured to assume more
_SCRATCH_BYTES = 32 * 2**20
_IN_MEMORY = "/dev/shm"
_offers: dict[str, bytes] = {}
_loaded: dict[bytes, Library] = {}  # the entries of kernels that were built together are alike

# For each language: the variable that names its compiler, the usual names, and the packages of Debian and Fedora.
_COMPILERS = {
    "C": ("CC", ("cc", "gcc", "clang"), "gcc", "gcc"),
    "C++": ("CXX", ("c++", "g++", "clang++"), "g++", "gcc-c++"),
}


@dataclass(frozen=True)
class Target:
    """An instruction set. The prelude tells which one it is built for from the macros that `flags` turn on."""

    name: str
    vector_bytes: int
    flags: tuple[str, ...]


AVX2 = Target("avx2", 32, ("-mavx2", "-mfma", "-mf16c", "-mbmi2", "-mtune=haswell"))
AVX512 = Target(
    "avx512",
    64,
    ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma", "-mbmi2", "-mtune=skylake-avx512"),
)
NEON = Target("neon", 16, ())
GENERIC = Target("generic", 16, ())


@functools.cache
def host_target() -> Target:
    """The instruction set that ATen's own kernels use here, so `ATEN_CPU_CAPABILITY` moves both."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return NEON
    return {"AVX512": AVX512, "AVX2": AVX2}.get(torch.backends.cpu.get_cpu_capability(), GENERIC)


def architecture_targets() -> tuple[Target, ...]:
    """Each target that `host_target` may give on a machine of this architecture."""
    return (AVX512, AVX2, GENERIC) if _is_x86() else (host_target(),)


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def target_flags(command: tuple[str, ...], target: Target) -> tuple[str, ...]:
    """Unless the command itself allows more, they keep the compiler to the target's instructions."""
    return (_X86_BASELINE, *target.flags) if _is_x86() and not adds_instructions(command) else target.flags


def for_any_processor(command: tuple[str, ...]) -> tuple[str, ...]:
    """The command without flags such as `-march=native`, for binaries that travel without their cache key."""
    if adds_instructions(plain := tuple(word for word in command if not INSTRUCTION_FLAG.match(word))):
        raise CompilerMissing(
            f"The script {command[0]} builds for particular processors, so others could not run its binaries. "
            "Set CC and CXX to the compilers themselves."
        )
    return plain


def build(source: str, target: Target | None = None, is_portable: bool = False) -> Future[Library]:
    """Starts building `source` for `target`, which defaults to the host's.

    Raises `CompilerMissing` at once if there is no compiler and no supplied binary that loads. If the compiler fails,
    the future raises `Unsupported`.
    """
    target = target or host_target()
    name = portable_name(source, target)
    if offered := supplied(name):
        return offered
    compiler = for_any_processor(find_compiler()) if is_portable else find_compiler()
    key = digest(name, identity(compiler))
    return builds.start(key, lambda: _load_or_compile(key, source, compiler, target))


def portable_name(source: str, target: Target | None = None) -> str:
    """A digest of all that decides whether a binary of `source` is of use here. Who compiled it does not."""
    target = target or host_target()
    system = (sys.platform, platform.machine(), target.name)
    return digest(source, prelude_digest(), COMPILE_FLAGS, _X86_BASELINE, target.flags, LINK_FLAGS, system)


def binary(source: str) -> bytes:
    """The bytes of a library of `source` that runs on any processor with the host's target."""
    return build(source, is_portable=True).result().data


def supply(name: str, data: bytes) -> None:
    """Offers `build` a binary for the source whose portable name is `name`. It stays out of the cache."""
    _offers[name] = data


def supplied(name: str) -> Future[Library] | None:
    """An offer is loaded when it is first asked for, so that one for another machine never is."""
    return builds.at_once(name, lambda: try_load(name, _offers.pop(name, None)))


def find_compiler(language: str = "C") -> tuple[str, ...]:
    """The command that runs the compiler. It has several words if `CC` or `CXX` does, as in `ccache gcc`."""
    variable, names, debian, fedora = _COMPILERS[language]
    words = shlex.split(os.environ.get(variable, ""))
    for name in words[:1] or names:
        if program := shutil.which(name):
            return (program, *words[1:])
    problem = f"{variable}={words[0]} is not a program" if words else "PATH has no {}, {} or {}".format(*names)
    raise CompilerMissing(
        f"foregrad needs a {language} compiler, but {problem}. Install one with `apt install {debian}` (Debian, "
        f"Ubuntu), `dnf install {fedora}` (Fedora) or `xcode-select --install` (macOS), or set {variable} to the path "
        "of GCC or Clang."
    )


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


@functools.cache
def prelude_digest() -> str:
    headers = (part for path in sorted(PRELUDE_FOLDER.glob("*.h")) for part in (path.name.encode(), path.read_bytes()))
    return hashlib.sha256(b"\0".join(headers)).hexdigest()


def _load_or_compile(key: str, source: str, compiler: tuple[str, ...], target: Target) -> Library:
    if library := cached(key, source):
        return library
    with disk.building(key):
        return try_load(key, disk.read(f"{key}.so")) or compiled(key, source, compiler, target)


def cached(key: str, source: str) -> Library | None:
    library = try_load(key, cache.get(f"{key}.so"))
    if library and not os.path.exists(disk.folder() / f"{key}.c"):  # the binary came from Redis
        disk.write_source(key, source)
    return library


def compiled(key: str, source: str, compiler: tuple[str, ...], target: Target) -> Library:
    """Runs the compiler, and puts the source and the binary into the cache."""
    kept, command = disk.write_source(key, source), (*compiler, *COMPILE_FLAGS, *target_flags(compiler, target))
    try:
        library = load(key, _compile(command, source, kept))
    except OSError as error:
        raise Unsupported(f"A kernel could not be built and loaded: {error}") from error
    cache.put(f"{key}.so", library.data)
    return library


def try_load(name: str, data: bytes | None) -> Library | None:
    try:
        return (_loaded.get(data) or _loaded.setdefault(data, load(name, data))) if data else None
    except OSError:  # built against another C library, perhaps
        return None


def _compile(command: tuple[str, ...], source: str, kept: Path | None) -> bytes:
    with scratch_folder() as scratch:
        text, output = Path(scratch, "kernel.c"), Path(scratch, "kernel.so")
        text.write_text(source, encoding="utf-8")
        arguments = [*command, "-I", str(PRELUDE_FOLDER), str(text), "-o", str(output), *LINK_FLAGS]
        if (report := run(arguments, scratch)) is None:
            return output.read_bytes()
    report = f"{shlex.join(arguments)}\n{report}"
    # The copy in the cache is the one that is still there to be read.
    raise Unsupported(f"The C compiler failed on a kernel.\n    {report.replace(str(text), str(kept or text))}")


def run(arguments: list[str], scratch: str) -> str | None:
    """Runs the compiler. Gives what it printed if it failed."""
    for _ in range(2):
        result = subprocess.run(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "TMPDIR": scratch},
            check=False,
        )
        if result.returncode != -signal.SIGINT:  # Ctrl-C reaches it too, and the program may well go on after that
            break
    return result.stdout.decode(errors="replace") if result.returncode else None


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """The temporary folder often shares the cache's disk, so it may be full too. Then memory will do."""
    with contextlib.suppress(OSError):
        if shutil.disk_usage(tempfile.gettempdir()).free > _SCRATCH_BYTES or not os.access(_IN_MEMORY, os.W_OK):
            return tempfile.TemporaryDirectory(prefix="foregrad-")
    return tempfile.TemporaryDirectory(prefix="foregrad-", dir=_IN_MEMORY)
