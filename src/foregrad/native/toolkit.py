"""Finds the CUDA toolkit, for the sources that need nvcc, and CUDA's headers, which torch's own packages have too."""

import functools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch

from foregrad.errors import CompilerMissing, ForegradError

# ATen's own conversions and operators for 16-bit floats would clash with CUDA's.
_WITHOUT = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
FLAGS = (*(f"-D__CUDA_NO_{name}__" for name in _WITHOUT), "--expt-relaxed-constexpr", "-Xcompiler", "-fPIC")

_REMEDY = "Kernels that C launches with FG_LAUNCH need no toolkit."
_FAMILIES = {
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
}


def find_nvcc() -> tuple[str, ...]:
    """The command that runs it, with the same C++ compiler as the other files get."""
    if not torch.version.cuda:
        raise CompilerMissing(
            f"This CUDA source is built against torch, and torch {torch.__version__} has no CUDA. Install a CUDA build."
        )
    if home := _home():
        program, problem = shutil.which(os.path.join(home, "bin", "nvcc")), f"{home} has no bin/nvcc"
    else:
        program, problem = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"), "PATH has none"
    if not program:
        raise CompilerMissing(
            f"This CUDA source needs nvcc, but {problem}. Install the CUDA {torch.version.cuda} toolkit, "
            f"or set CUDA_HOME to its folder. {_REMEDY}"
        )
    host = shlex.split(os.environ.get("CXX", ""))
    return (program, "-ccbin", host[0]) if len(host) == 1 else (program,)


def flags_of_environment() -> list[str]:
    return [word for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS") for word in os.environ.get(name, "").split()]


def identity(nvcc: tuple[str, ...], flags: Sequence[str]) -> list[object]:
    """What decides its output beside the source. `-arch=native` stands for the GPUs that it can see."""
    is_native = re.search(r"(?<!\S)(-arch|--gpu-architecture)[= ]native\b", " ".join(flags))
    gpus = {*map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))} if is_native else ()
    return [_version(nvcc), flags, sorted(gpus)]


@functools.cache
def _version(nvcc: tuple[str, ...]) -> str:
    return _output([*nvcc, "--version"])


def architecture_flags(given: Sequence[str]) -> list[str]:
    """For the GPUs in TORCH_CUDA_ARCH_LIST or else in this machine, unless the `given` flags choose."""
    if any(re.match(r"-(arch|gencode|-gpu-architecture|-generate-code)\b", flag) for flag in given):
        return []
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    flags = []
    for item in _present() if listed in ([], ["native"]) else " ".join(_FAMILIES.get(n, n) for n in listed).split():
        if not (match := re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", item)):
            raise ForegradError(f"TORCH_CUDA_ARCH_LIST has {item!r}, which is no architecture. Write '8.0 9.0+PTX'.")
        number = match[1] + match[2]
        flags += [
            f"-gencode=arch=compute_{number},code={code}_{number}" for code in ("sm", "compute")[: 1 + bool(match[3])]
        ]
    return sorted(set(flags))


def _present() -> list[str]:
    if not torch.cuda.is_available():
        raise ForegradError("There is no GPU to build the CUDA source for. Set TORCH_CUDA_ARCH_LIST, as to '8.0 9.0'.")
    # A toolkit that fits torch may not know a GPU that is newer than torch. The driver then finishes the PTX.
    newest = max(divmod(int(number), 10) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list())))
    *others, last = sorted({min(torch.cuda.get_device_capability(n), newest) for n in range(torch.cuda.device_count())})
    return [*(f"{major}.{minor}" for major, minor in others), f"{last[0]}.{last[1]}+PTX"]


def include_flags(nvcc: Sequence[str]) -> list[str]:
    """The toolkit's headers come first. ATen also includes those of cuBLAS and cuSPARSE, which it may lack."""
    settings = [word.removeprefix("-I") for word in _setting(nvcc, "INCLUDES") + _setting(nvcc, "SYSTEM_INCLUDES")]
    folders = [*(word for word in settings if word != "-isystem"), *_packaged("*")]
    return [word for folder in folders for word in ("-isystem", folder)]


def runtime_flags(nvcc: Sequence[str]) -> list[str]:
    """They link CUDA's runtime as a shared library, so that it is the one that torch has loaded."""
    folders = [word.removeprefix("-L") for word in _setting(nvcc, "LIBRARIES") if not word.endswith("stubs")]
    return [*(flag for folder in folders for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")), "-lcudart"]


def runtime_headers(major: int) -> list[str]:
    """The folders that have headers such as cuda_fp16.h. Packages for CUDA 12 and 13 may be installed side by side,
    and those for the `major` release come first."""
    patterns = "cuda_*" if major == 12 else f"cu{major}", "cu[0-9]*", "cuda_*"
    packaged = dict.fromkeys(folder for pattern in patterns for folder in _packaged(pattern))
    folders = [*packaged, os.path.join(_home() or "/usr/local/cuda", "include")]
    return [path for folder in folders for path in (folder, os.path.join(folder, "cccl")) if os.path.isdir(path)]


def _home() -> str | None:
    return os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")


def _packaged(pattern: str) -> list[str]:
    return sorted(map(str, Path(torch.__file__).parents[1].glob(f"nvidia/{pattern}/include")))


def _setting(nvcc: Sequence[str], name: str) -> list[str]:
    """nvcc may be a link or a script, so only it knows where its toolkit is."""
    found = re.search(rf"^#\$ {name}=(.*)", _output([*nvcc, "--dryrun", "-c", "absent.cu"]), re.MULTILINE)
    return shlex.split(found[1]) if found else []


def _output(command: list[str]) -> str:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return os.fsdecode(result.stdout + result.stderr)
