"""`foregrad doctor`: tries each thing that foregrad needs, and says how to get what is missing."""

import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import entry_points, version
from unittest import mock

import torch

from foregrad.api.direct import aot_function
from foregrad.errors import ForegradError
from foregrad.native import compiler, disk, remote, threads
from foregrad.native.cuda import nvrtc


class Hindrance(Exception):
    """foregrad works, but less well than it could."""


def _torch() -> str:
    if not entry_points(group="torch_dynamo_backends", name="foregrad"):
        raise ForegradError('torch.compile cannot find backend="foregrad". Install the package with pip.')
    return f"{torch.__version__}, with foregrad {version('foregrad')} on Python {platform.python_version()}"


def _compiler() -> str:
    command = compiler.find_compiler()
    result = subprocess.run([*command, "--version"], capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise ForegradError(f"{shlex.join(command)} does not run. Set CC to the path of GCC or Clang.\n{result.stderr}")
    return f"{shlex.join(command)}: {result.stdout.partition(chr(10))[0]}"


def _vectors() -> str:
    if (target := compiler.host_target()) is compiler.GENERIC:
        is_lowered = "ATEN_CPU_CAPABILITY" in os.environ
        remedy = "Unset ATEN_CPU_CAPABILITY." if is_lowered else "AVX2, AVX-512 and NEON are faster."
        raise Hindrance(f"Kernels use no particular instruction set. {remedy}")
    return f"{target.name}, {8 * target.vector_bytes} bits"


def _openmp() -> str:
    if not threads.is_available():
        raise Hindrance(
            "torch has loaded no OpenMP runtime, so kernels run on one thread. Use a build from pytorch.org."
        )
    return f"torch's own runtime, {torch.get_num_threads()} threads"


def _cuda() -> str:
    if not torch.cuda.is_available():
        return "not used: " + ("no GPU was found" if torch.version.cuda else "this build of torch has none")
    return f"{torch.cuda.get_device_name()}, NVRTC {'.'.join(map(str, nvrtc.version()))}; {_kernel('cuda')}"


def _cache() -> str:
    try:
        limit, folder = disk.limit(), disk.private_folder()
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        raise Hindrance(
            f"{error}. Each process compiles anew. Set FOREGRAD_CACHE_DIR to a folder of your own."
        ) from None
    size = sum(status.st_size for status in disk.files().values())
    try:
        server = remote.configured()
        shared = f"; Redis has {len(server.keys(remote.team_prefix()))} entries" if server else ""
    except (ValueError, remote.Unavailable) as error:
        raise Hindrance(f"{error} Correct or unset FOREGRAD_REDIS_URL.") from None
    return f"{folder}, {size / 2**20:.0f}M of {limit / 2**20:.0f}M{shared}"


def _kernel(device: str = "cpu") -> str:
    def function(x: torch.Tensor) -> torch.Tensor:
        return (x.tanh() * x).sum(1)

    x = torch.linspace(-3, 3, 1 << 17, device=device).view(256, -1).requires_grad_()
    # A cached kernel would prove nothing.
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, FOREGRAD_CACHE_DIR=empty, FOREGRAD_REDIS_URL=""),
    ):
        results = [run(x) for run in (aot_function(function, options={"fallback": False}), function)]
        gradients = [torch.autograd.grad(result.sum(), x)[0] for result in results]
    if not all(got.allclose(want, rtol=1e-4, atol=1e-5) for got, want in (results, gradients)):
        raise ForegradError("A kernel gave wrong numbers. Take any flags out of CC, or try another compiler.")
    return "a forward and a backward were built, and agree with eager"


_CHECKS: dict[str, Callable[[], str]] = {
    "torch": _torch,
    "compiler": _compiler,
    "vectors": _vectors,
    "OpenMP": _openmp,
    "CUDA": _cuda,
    "cache": _cache,
    "kernel": _kernel,
}


def run() -> int:
    """Gives 1 if something keeps foregrad from compiling."""
    failed = []
    for name, check in _CHECKS.items():
        try:
            state, text = ("-", "not tried") if check is _kernel and "compiler" in failed else ("ok", check())
        except Hindrance as hindrance:
            state, text = "note", str(hindrance)
        except (ForegradError, OSError, ValueError) as error:
            state, text = "FAIL", str(error).strip()
            failed.append(name)
        print(f"{state:5}{name:10}{text}")
    if failed:
        print(f"Until that is fixed, compiled functions may run eagerly: {', '.join(failed)}.", file=sys.stderr)
    return int(bool(failed))
