"""Lends kernels the OpenMP runtime that torch loaded. A second runtime's idle threads would spin against the first."""

import contextlib
import ctypes
import sys
from pathlib import Path

import torch


class _Runtime(ctypes.Structure):
    """`fg_runtime` in c/parallel.h."""

    _fields_ = (("parallel", ctypes.c_void_p), ("thread_number", ctypes.c_void_p), ("team_size", ctypes.c_void_p))


def _find_runtime() -> _Runtime:
    torch_cpu = Path(torch.__file__).parent / "lib" / f"libtorch_cpu.{'dylib' if sys.platform == 'darwin' else 'so'}"
    # The dynamic linker's own order: a preloaded runtime wins over the one that torch links.
    for scope in (None, str(torch_cpu)):
        with contextlib.suppress(OSError, AttributeError):
            library = ctypes.CDLL(scope)
            functions = (library.GOMP_parallel, library.omp_get_thread_num, library.omp_get_num_threads)
            return _Runtime(*(ctypes.cast(function, ctypes.c_void_p) for function in functions))
    return _Runtime()


_runtime = _find_runtime() if torch.backends.openmp.is_available() else _Runtime()


def runtime_address() -> int:
    """The address of the process's `fg_runtime`, for a kernel to pass to `fg_parallel`."""
    return ctypes.addressof(_runtime)


def is_available() -> bool:
    return bool(_runtime.parallel)
