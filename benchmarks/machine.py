"""What the operating system says about the machine and this process."""

import os
import platform
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch


def read_field(path: str, name: str) -> str | None:
    """The value on the first "name: value" line of a file in /proc."""
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    fields = (line.partition(":") for line in lines)
    return next((value.strip() for key, _, value in fields if key.strip() == name), None)


def read_memory_mib(counter: str) -> float:
    kibibytes = read_field("/proc/self/status", counter)
    if kibibytes is None:
        raise OSError(f"this system does not report {counter}")
    return int(kibibytes.removesuffix("kB")) / 1024


def reset_peak_memory() -> None:
    """Sets VmHWM to the present resident size; see proc_pid_clear_refs(5)."""
    Path("/proc/self/clear_refs").write_text("5")


def c_compiler_version() -> str | None:
    if not shutil.which("cc"):
        return None
    return subprocess.run(["cc", "--version"], capture_output=True, text=True).stdout.partition("\n")[0]


def describe_machine() -> dict[str, Any]:
    return {
        "cpu": read_field("/proc/cpuinfo", "model name") or platform.machine(),
        "vector_instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30, 1),
        "system": platform.platform(),
        "cc": c_compiler_version(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "python": platform.python_version(),
        "torch": str(torch.__version__),  # with its build, which the package's version may leave out
        **{package: version(package) for package in ("transformers", "foregrad")},
    }
