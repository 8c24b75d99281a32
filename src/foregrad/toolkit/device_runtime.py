"""Builds native/device/runtime.cpp, and connects it to the functions that manage a device's memory."""

import atexit
import ctypes
import operator
import platform
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from foregrad import native, torch_compat
from foregrad.errors import ForegradError
from foregrad.native import cache, compiler, disk
from foregrad.native.identity import identity
from foregrad.native.library import load
from foregrad.native.units import TORCH_FOLDER
from foregrad.torch_compat import dispatcher

_SOURCE = Path(native.__file__).parent / "device" / "runtime.cpp"
_DONE, _OUT_OF_MEMORY, _FAILED = 1, 2, 3


@dataclass(frozen=True)
class Driver:
    """What the user gave to `register`."""

    name: str
    allocate: Callable[[int], int]
    free: Callable[[int], object]
    copy_to_device: Callable[[int, memoryview], object]
    copy_to_host: Callable[[int, memoryview], object]


class _Reply(ctypes.Structure):
    _fields_: ClassVar = [("status", ctypes.c_int), ("address", ctypes.c_void_p), ("message", ctypes.c_char * 1024)]


_Allocate = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Reply), ctypes.c_size_t)
_Copy = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Reply), ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_Free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Runtime:
    def __init__(self, driver: Driver) -> None:
        """Changes nothing in torch yet, so a failed build can be tried again."""
        self.driver, self.library = driver, _load()
        self.callbacks = _Allocate(self._allocate), _Copy(self._copy), _Free(self._free)

    def open(self) -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # torch keeps the callbacks for good
        self.library.fg_open((ctypes.c_void_p * 3)(*(ctypes.cast(item, ctypes.c_void_p) for item in self.callbacks)))
        atexit.register(self.library.fg_close)

    def wrap_number(self, number: complex) -> Tensor:
        """The tensor that stands for the 2 in `x * 2`. It has less say in the result's dtype than other tensors."""
        dtypes = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
        tensor = torch.scalar_tensor(number, dtype=dtypes[type(number)], device="cpu")
        self.library.fg_mark_as_number(ctypes.c_void_p(dispatcher.address_of_impl(tensor)))
        return tensor

    @torch_compat.hidden_from_dynamo
    def _allocate(self, reply: Any, size: int) -> None:
        try:
            address = self.driver.allocate(size)
            if not hasattr(address, "__index__") or not 0 < operator.index(address) < 2**63:
                raise ValueError(f"allocate returned {address!r}, but an address is a positive int")
            reply.contents.address, reply.contents.status = operator.index(address), _DONE
        except BaseException as error:  # none can cross C++
            self._report(reply.contents, f"allocate {size} bytes", error)

    @torch_compat.hidden_from_dynamo
    def _copy(self, reply: Any, destination: int, source: int, size: int) -> None:
        try:
            data = memoryview(bytearray(size))
            self.driver.copy_to_host(source, data)
            self.driver.copy_to_device(destination, data)
            reply.contents.status = _DONE
        except BaseException as error:
            self._report(reply.contents, f"copy {size} bytes", error)

    @torch_compat.hidden_from_dynamo
    def _free(self, address: int) -> None:
        self.driver.free(address)

    def _report(self, reply: _Reply, action: str, error: BaseException) -> None:
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        problem = "is out of memory, and could not" if exhausted else "could not"
        message = f"{self.driver.name} {problem} {action}: {error!r}"
        reply.status = _OUT_OF_MEMORY if exhausted else _FAILED
        reply.message = message[:250].encode(errors="replace")  # a character takes up to 4 bytes


def _load() -> ctypes.CDLL:
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    command, flags = compiler.find_compiler("C++"), ["-std=c++20", "-shared", "-fPIC", "-pipe", "-DNDEBUG", abi]
    if sys.platform == "darwin":
        flags += ["-undefined", "dynamic_lookup"]
    system = sys.platform, platform.machine(), torch.__version__, torch.version.git_version
    key = compiler.digest(_SOURCE.read_bytes(), flags, identity(command), system)
    with disk.building(key):
        if library := compiler.try_load(key, cache.get(f"{key}.so")):
            return library
        library = load(key, _compile([*command, *flags]))
        cache.put(f"{key}.so", library.data)
        return library


def _compile(command: list[str]) -> bytes:
    with compiler.scratch_folder() as scratch:
        output = Path(scratch, "device.so")
        command = [*command, "-isystem", str(TORCH_FOLDER / "include"), str(_SOURCE), "-o", str(output)]
        command += ["-L", str(TORCH_FOLDER / "lib"), "-lc10", "-ltorch_cpu"]
        if (report := compiler.run(command, scratch)) is not None:
            report = f"{shlex.join(command)}\n{report}"
            raise ForegradError(f"The C++ compiler failed on the device's allocator.\n    {report}")
        return output.read_bytes()
