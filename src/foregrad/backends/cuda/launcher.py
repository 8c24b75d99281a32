"""What a program calls to run CUDA kernels.

Launches go through ctypes, as the wrappers of `cuda.bindings` would cost more than the driver's own work.
"""

import functools
from collections.abc import Callable
from ctypes import c_void_p
from typing import Any

from foregrad.backends.cuda.kernels import variant_of
from foregrad.backends.gpu.devices import index_of
from foregrad.errors import ForegradError
from foregrad.native.cuda import driver, nvrtc
from foregrad.torch_compat import gpu


def architecture_of(device: str) -> int:
    architecture = driver.device(index_of(device)).architecture
    nvrtc.require_loadable(architecture, driver.version())
    return architecture


def queue(index: int) -> driver.Queue:
    return driver.Queue(driver.device(index), gpu.raw_stream(index))


class Launcher:
    """One kernel on one GPU. Its variants for misaligned memory and 64-bit positions are built when first needed."""

    def __init__(self, source: str, name: str, threads: int, codes: str, device: str) -> None:
        self.source, self.name, self.block, self.device = source, name, (threads, 1, 1), device
        self.packing = driver.packer(codes)
        self.usual = nvrtc.build(source, architecture_of(device))
        self.variant: Callable[[bool, bool], c_void_p] = functools.cache(self._load)

    def _load(self, is_misaligned: bool, is_wide: bool) -> c_void_p:
        binary = nvrtc.build(variant_of(self.source, is_misaligned, is_wide), architecture_of(self.device)).result()
        return driver.device(index_of(self.device)).function(binary, self.name)

    def launch(self, queue: driver.Queue, grid: driver.Dimensions, misfit: int, is_wide: bool, *arguments: Any) -> None:
        try:
            queue.launch(self.variant(misfit != 0, is_wide), self.packing, grid, self.block, arguments)
        except ForegradError as error:
            queue.failed(error)
