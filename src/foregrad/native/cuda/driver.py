"""Loads kernels and launches them, in the primary context that torch uses too.

It calls the driver through ctypes, where a launch costs one `struct.pack_into` and one call of four arguments.
"""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_void_p

from foregrad.errors import ForegradError

CONFIGURATION = "7I4xQQI4x"  # CUlaunchConfig: grid, block, shared bytes, stream, and the attributes with their count
SLOT_BYTES, MAX_PARAMETER_BYTES = 8, 4096
MAX_BLOCKS, MAX_THREADS, MAX_SHARED_BYTES = 2**31 - 1, 1024, 48 * 1024
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*

Dimensions = tuple[int, int, int]


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int, action: str) -> None:
    if status:
        library().cuGetErrorString(status, byref(text := c_char_p()))
        raise ForegradError(f"CUDA could not {action}: {(text.value or b'unknown').decode()} (error {status}).")


def version() -> tuple[int, int]:
    """The newest release of CUDA that the driver knows."""
    check(library().cuDriverGetVersion(byref(number := c_int())), "tell its version")
    return number.value // 1000, number.value % 1000 // 10


class Device:
    def __init__(self, index: int) -> None:
        driver, handle, self.context, major, minor = library(), c_int(), c_void_p(), c_int(), c_int()
        check(driver.cuInit(0) or driver.cuDeviceGet(byref(handle), index), f"find GPU {index}")
        check(driver.cuDevicePrimaryCtxRetain(byref(self.context), handle), f"use GPU {index}")
        for number, attribute in ((major, _MAJOR), (minor, _MINOR)):
            check(driver.cuDeviceGetAttribute(byref(number), attribute, handle), f"describe GPU {index}")
        self.architecture = 10 * major.value + minor.value
        self._functions: dict[tuple[bytes, str], c_void_p] = {}

    def is_current(self) -> bool:
        """Not so while another GPU is, nor on a thread that has yet to call CUDA."""
        library().cuCtxGetCurrent(byref(current := c_void_p()))
        return current.value == self.context.value

    @contextlib.contextmanager
    def made_current(self) -> Iterator[None]:
        check(library().cuCtxPushCurrent_v2(self.context), "switch to a GPU")
        try:
            yield
        finally:
            library().cuCtxPopCurrent_v2(byref(c_void_p()))

    def function(self, binary: bytes, name: str) -> c_void_p:
        """It stays loaded, since a launch or a CUDA graph may still need it when its caller is gone."""
        if (binary, name) not in self._functions:
            with self.made_current():
                check(library().cuModuleLoadData(byref(module := c_void_p()), binary), "load a kernel")
                check(library().cuModuleGetFunction(byref(found := c_void_p()), module, name.encode()), f"find {name}")
            self._functions[binary, name] = found
        return self._functions[binary, name]


@functools.cache
def device(index: int) -> Device:
    return Device(index)


def packer(codes: str) -> struct.Struct:
    """For a kernel whose parameters have these codes of the `struct` module. Each one gets a slot of its own."""
    if len(codes) * SLOT_BYTES > MAX_PARAMETER_BYTES:
        raise ForegradError(f"A CUDA kernel may have {MAX_PARAMETER_BYTES // SLOT_BYTES} parameters at most.")
    slots = (f"{code}{SLOT_BYTES - struct.calcsize(f'={code}')}x" for code in codes)
    return struct.Struct(f"={CONFIGURATION}{''.join(slots)}")


class _Scratch(threading.local):
    """The driver copies what it is given during a launch, so each thread needs only one of these."""

    def __init__(self) -> None:
        start = struct.calcsize(f"={CONFIGURATION}")
        memory = (ctypes.c_uint64 * ((start + MAX_PARAMETER_BYTES) // 8))()
        first = ctypes.addressof(memory) + start
        slots = range(first, first + MAX_PARAMETER_BYTES, SLOT_BYTES)
        self.both = memory, (c_void_p * len(slots))(*slots)


_scratch = _Scratch()


class Queue:
    """A stream of one GPU, for the calling thread to launch on until that thread switches to another GPU."""

    __slots__ = ("device", "is_current", "memory", "slots", "start", "stream")

    def __init__(self, device: Device, stream: int) -> None:
        self.device, self.stream, self.is_current = device, stream, device.is_current()
        self.start, (self.memory, self.slots) = library().cuLaunchKernelEx, _scratch.both

    def launch(
        self,
        function: c_void_p,
        packing: struct.Struct,
        grid: Dimensions,
        block: Dimensions,
        arguments: tuple[int | float, ...],
        shared_bytes: int = 0,
    ) -> None:
        packing.pack_into(self.memory, 0, *grid, *block, shared_bytes, self.stream, 0, 0, *arguments)
        if self.is_current:
            status = self.start(self.memory, function, self.slots, None)
        else:
            with self.device.made_current():
                status = self.start(self.memory, function, self.slots, None)
        if status:
            check(status, f"launch a kernel on {grid} blocks of {block} threads")

    def failed(self, error: ForegradError) -> None:
        """A stand-in for a queue may have another way to go on."""
        raise error
