"""Builds C kernels into loaded libraries, in the background and at most once."""

import concurrent.futures
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from foregrad.errors import CompilerMissing, Unsupported
from foregrad.native import cache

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

_INSTALL_ADVICE = (
    "Install one with `apt install gcc` (Debian, Ubuntu), `dnf install gcc` (Fedora) or `xcode-select --install` "
    "(macOS), or set CC to the path of GCC or Clang."
)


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


def build(source: str, target: Target | None = None) -> Future[ctypes.CDLL]:
    """Starts building `source` for `target`, which defaults to the host's.

    Raises `CompilerMissing` at once if there is no compiler. If the compiler fails, the future raises `Unsupported`.
    """
    target = target or host_target()
    compiler = find_compiler()
    flags = (*COMPILE_FLAGS, *target.flags)
    system = (sys.platform, platform.machine(), target.name)
    inputs = (source, _prelude_digest(), flags, LINK_FLAGS, _identity(compiler), system)
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:40]
    return _builds.start(key, source, (*compiler, *flags))


def find_compiler() -> tuple[str, ...]:
    """The command that runs the compiler. It has several words if `CC` does, as in `ccache gcc`."""
    if words := shlex.split(os.environ.get("CC", "")):
        if program := shutil.which(words[0]):
            return (program, *words[1:])
        raise CompilerMissing(f"foregrad needs a C compiler, but CC={words[0]} is not a program. {_INSTALL_ADVICE}")
    for name in ("cc", "gcc", "clang"):
        if program := shutil.which(name):
            return (program,)
    raise CompilerMissing(f"foregrad needs a C compiler, but PATH has no cc, gcc or clang. {_INSTALL_ADVICE}")


def _identity(compiler: tuple[str, ...]) -> list[object]:
    """Changes when the compiler is replaced. Asking it for its version would cost a process on every warm start."""
    identity: list[object] = [compiler]
    for program in filter(None, map(shutil.which, compiler)):
        status = os.stat(program)
        identity.append((os.path.realpath(program), status.st_size, status.st_mtime_ns))
    return identity


@functools.cache
def _prelude_digest() -> str:
    headers = [(path.name, path.read_bytes()) for path in sorted(PRELUDE_FOLDER.glob("*.h"))]
    return hashlib.sha256(repr(headers).encode()).hexdigest()


def _compile(command: tuple[str, ...], source: Path, binary: Path) -> None:
    arguments = [*command, "-I", str(PRELUDE_FOLDER), str(source), "-o", str(binary), *LINK_FLAGS]
    try:
        result = subprocess.run(
            arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
        )
    except OSError as error:
        raise Unsupported(f"The C compiler could not be started: {error}") from error
    if result.returncode != 0:
        output = result.stdout.decode(errors="replace")
        raise Unsupported(f"The C compiler failed on a kernel.\n    {shlex.join(arguments)}\n{output}")


class _Builds:
    """The builds that this process has started, and the threads that run them."""

    def __init__(self) -> None:
        self._futures: dict[str, Future[ctypes.CDLL]] = {}
        self._lock = threading.Lock()
        self._pool: ThreadPoolExecutor | None = None
        os.register_at_fork(
            before=self._finish_and_hold, after_in_parent=self._lock.release, after_in_child=self._restart
        )

    def start(self, key: str, source: str, command: tuple[str, ...]) -> Future[ctypes.CDLL]:
        with self._lock:
            future = self._futures.get(key)
            # A failure may have been passing (a full disk, a killed compiler), so it is not remembered.
            if future is None or future.cancelled() or (future.done() and future.exception()):
                if self._pool is None:
                    self._pool = ThreadPoolExecutor(_core_count(), thread_name_prefix="foregrad-build")
                compile_ = functools.partial(_compile, command)
                future = self._futures[key] = self._pool.submit(cache.load, cache.folder(), key, source, compile_)
            return future

    def _finish_and_hold(self) -> None:
        # A child inherits no threads, so a future that was pending at the fork would never finish there.
        self._lock.acquire()
        concurrent.futures.wait([future for future in self._futures.values() if not future.done()])

    def _restart(self) -> None:
        self._pool = None
        self._lock.release()


def _core_count() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


_builds = _Builds()
