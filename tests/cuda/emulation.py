"""Runs the CUDA target with no GPU.

Under `emulated()`, graphs on CPU tensors are lowered as if they were on a GPU. Each kernel is built by the real NVRTC
for several architectures. Its source then runs on the host, through foregrad's launcher and a stand-in for the driver.
"""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import tempfile
from importlib.metadata import files
from pathlib import Path
from unittest import mock

import torch

from foregrad import targets
from foregrad.native import disk
from foregrad.native.builds import builds
from foregrad.native.compiler import digest
from foregrad.native.cuda import driver, nvrtc
from foregrad.plans import program_cache
from foregrad.torch_compat import gpu

HERE = Path(__file__).parent
ARCHITECTURES = (80, 90, 100) if os.environ.get("FOREGRAD_TEST_FULL") else (80, 90)
STREAM = 0x5EED_0000_0000
FLAGS = (
    "-std=c++20",
    "-O1",
    "-fPIC",
    "-shared",
    "-w",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",
)
TALLY = "FOREGRAD_TEST_CUDA_TALLY"  # a folder, with an empty file for each kernel that was compiled or run

build_with_nvrtc = nvrtc.build
_built_from = {}  # by the path of the library


def _tally(event, source):
    if TALLY in os.environ:
        Path(os.environ[TALLY], f"{digest(source)}.{event}").touch()


@functools.cache
def _own_digest():
    return digest([path.read_text() for path in sorted(HERE.glob("host_*"))], nvrtc.prelude())


def _host_library(source, *flags):
    path = disk.folder().with_name("emulated") / f"{digest(source, flags, _own_digest())}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            command = ["c++", *FLAGS, f"-I{HERE}", "-x", "c++", "-", *flags, "-o", f"{scratch}/built"]
            result = subprocess.run(command, input=source, text=True, capture_output=True)
            assert result.returncode == 0, result.stderr
            os.replace(f"{scratch}/built", path)
    return str(path)


@functools.cache
def host_driver():
    header = next(file.locate() for file in files("nvidia-cuda-runtime") if file.name == "cuda.h")
    ctypes.CDLL(_host_library('#include "host_fibers.cpp"'), ctypes.RTLD_GLOBAL)  # kernels call it
    return ctypes.CDLL(_host_library('#include "host_driver.cpp"', f"-I{header.parent}"))


def _build(source, architecture):
    binaries = [build_with_nvrtc(source, architecture) for architecture in ARCHITECTURES]

    def for_the_host():
        assert all(binary.result().startswith(b"\x7fELF") for binary in binaries)
        _tally("compiled", source)
        name = re.search(r"__launch_bounds__\(\d+\) (\w+)", source)[1]
        text = f'#include "host_threads.h"\n{source}\nEMULATE({name})\n'
        flags = (f"-I{nvrtc.PRELUDE_FOLDER}", "-fsanitize=alignment", "-nodefaultlibs", "-lm", "-lgcc", "-lc")
        _built_from[path := _host_library(text, *flags).encode()] = source
        return path

    return builds.start(digest("emulated", source), for_the_host)


def poisoned(shape, strides, dtype):
    """So that an element that no thread writes shows."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype)
    tensor.untyped_storage().fill_(0xFF)
    return tensor


@contextlib.contextmanager
def emulated():
    """Gives the list of the sources of the kernels that have been launched."""
    launched, sources, load, launch = [], {}, driver.Device.function, driver.Queue.launch

    def loading(device, binary, name):
        function = load(device, binary, name)
        sources[function.value] = _built_from[binary]
        return function

    def launching(queue, function, *arguments):
        launch(queue, function, *arguments)
        launched.append(sources[function.value])

    with (
        mock.patch.dict(targets.TARGETS, cpu=targets.TARGETS["cuda"]),
        mock.patch.object(program_cache, "environment", return_value=[*program_cache.environment(), "emulated"]),
        mock.patch.object(nvrtc, "build", _build),
        mock.patch.multiple(driver, library=host_driver, device=functools.cache(driver.Device)),
        mock.patch.multiple(gpu, raw_stream=lambda _: STREAM, current_gpu=lambda: 0, empty_on_current_gpu=poisoned),
        mock.patch.object(driver.Device, "function", loading),
        mock.patch.object(driver.Queue, "launch", launching),
    ):
        yield launched
    for source in set(launched):
        _tally("ran", source)
