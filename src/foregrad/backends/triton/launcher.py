"""What a program calls to run Triton's kernels."""

import contextlib
import functools
import importlib
import struct
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from foregrad.backends.gpu.devices import index_of
from foregrad.backends.triton.kernels import WARP
from foregrad.backends.triton.render import NARROW, WIDE
from foregrad.errors import CompilerMissing, ForegradError
from foregrad.native.builds import builds
from foregrad.native.compiler import digest
from foregrad.torch_compat import gpu

FIRST_ARCHITECTURE = 80  # of NVIDIA's with bfloat16 and TF32
# Triton parses its kernels, which earlier releases cannot do on two threads at once (CPython's issue 106905).
_THREADS_CAN_PARSE = (3, 11, 8) <= sys.version_info < (3, 12) or sys.version_info >= (3, 12, 2)


def is_available() -> bool:
    """Whether Triton is installed, and its matrix instructions suit the current GPU."""
    try:
        target = importlib.import_module("foregrad.backends.triton.compiler").target_of(gpu.current_gpu())
    except Exception:  # its driver builds C code when it starts, which can fail in many ways
        return False
    return target.backend != "cuda" or target.arch >= FIRST_ARCHITECTURE


def build(source: str, name: str, threads: int, device: str, is_misaligned: bool = False) -> Future[Any]:
    try:
        compiler = importlib.import_module("foregrad.backends.triton.compiler")
    except ImportError as error:
        raise CompilerMissing(f"foregrad needs Triton here, and found none ({error}). Install `triton`.") from None
    arguments = source, name, threads // WARP, compiler.target_of(index_of(device)), is_misaligned
    start: Any = builds.start if _THREADS_CAN_PARSE else builds.at_once
    return start(digest(repr(arguments), device), lambda: compiler.compiled(*arguments))


class Queue:
    """The current stream of one GPU."""

    def __init__(self, index: int) -> None:
        self.index, self.stream, self.is_current = index, gpu.raw_stream(index), gpu.current_gpu() == index

    def launch(self, kernel: Any, grid: tuple[int, ...], arguments: tuple[int, ...]) -> None:
        try:
            with contextlib.nullcontext() if self.is_current else torch.cuda.device(self.index):
                kernel[grid](*arguments, stream=self.stream)
        except Exception as error:  # as when it needs more shared memory than this GPU has
            raise ForegradError(f"Triton could not launch a kernel: {error}") from error

    def failed(self, error: ForegradError) -> None:
        raise error


queue = Queue


class Launcher:
    """One kernel on one GPU. Its variants for misaligned memory and 64-bit positions are built when first needed."""

    def __init__(self, source: str, name: str, threads: int, codes: str, device: str) -> None:
        self.source, self.settings = source, (name, threads, device)
        self.packing, self.as_integers = struct.Struct(codes), struct.Struct(codes.replace("d", "q"))
        self.usual = build(source, *self.settings)
        self.variant: Callable[[bool, bool], Any] = functools.cache(self._variant)

    def _variant(self, is_misaligned: bool, is_wide: bool) -> Any:
        source = self.source.replace(NARROW, WIDE) if is_wide else self.source
        return build(source, *self.settings, is_misaligned).result()

    def launch(self, queue: Queue, grid: tuple[int, ...], misfit: int, is_wide: bool, *arguments: Any) -> None:
        try:
            integers = self.as_integers.unpack(self.packing.pack(*arguments))
            queue.launch(self.variant(misfit != 0, is_wide), grid, integers)
        except ForegradError as error:
            queue.failed(error)
