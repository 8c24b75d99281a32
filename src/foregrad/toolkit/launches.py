"""What FG_LAUNCH does: it checks a C operator's arguments against its CUDA kernel's parameters, and launches that."""

import contextlib
import ctypes
import math
import re
import struct
import threading
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_void_p
from typing import Any, NamedTuple

import numpy as np
import torch

from foregrad.errors import CompilerMissing, ForegradError
from foregrad.native import cuda_units, units
from foregrad.native.cuda import driver
from foregrad.native.cuda_units import TYPES, Built
from foregrad.torch_compat import gpu

_SITE = re.compile(rb"\x01FG_LAUNCH\x01([^\x00\x01]*)\x01([^\x00]*)")
_NAME = re.compile(r"[A-Za-z_][\w:]*(<[\w:, <>*+-]*>)?", re.ASCII)
_SCALAR_T = re.compile(r"\bscalar_t\b")
_NONE, _INTEGER, _NUMBER = 11, 12, 13  # kinds of arguments. That of a tensor is the code of its elements' type
_HEAD = "=8q"  # the GPU, the blocks, the threads and the shared bytes
_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_CHECKED_ON = 80  # the architecture that sources are compiled for, to find their errors, where there is no GPU
_CALLBACK = ctypes.CFUNCTYPE(None, c_char_p, c_char_p, c_void_p, POINTER(c_char_p))

_thread = threading.local()


class _Launch(NamedTuple):
    """One kernel on one GPU, for one combination of kinds of arguments."""

    device: driver.Device
    function: c_void_p
    words: struct.Struct
    packing: struct.Struct
    parameters: tuple[int, ...]
    roundings: list[tuple[int, Callable[[float], Any]]]


class Launcher:
    """Serves one library."""

    def __init__(self, binary: bytes, unit: units.Unit | None) -> None:
        """Compiles the kernels, so that their errors are raised by the load."""
        self.unit, self.callback = unit, _CALLBACK(self._called)
        self.launches: dict[tuple[bytes, bytes, int], _Launch] = {}
        sites = dict(_name_and_place(match[0]) for match in _SITE.finditer(binary))
        for name, place in sites.items():
            if not _NAME.fullmatch(name):
                raise ForegradError(f"{place}: {name!r} is not the name of a kernel, such as 'add' or 'add<scalar_t>'.")
            if not (unit and unit.kernels):
                raise ForegradError(
                    f"{place}: there is no source for {name}. Give it in cuda_sources, or in a .cu file."
                )
        # These share one binary, and so the source's __device__ variables.
        self.fixed = {name: place for name, place in sites.items() if not _SCALAR_T.search(name)}
        self.templates = {name: place for name, place in sites.items() if name not in self.fixed}
        if unit and unit.kernels and torch.cuda.is_available():
            major, minor = torch.cuda.get_device_capability()
            cuda_units.build(unit, 10 * major + minor, self.fixed, self.templates)
        elif unit and unit.kernels:
            with contextlib.suppress(CompilerMissing):  # the library's CPU kernels still serve
                cuda_units.build(unit, _CHECKED_ON, self.fixed, self.templates)

    def _called(self, site: bytes, kinds: bytes, address: int, problem: Any) -> None:
        """An exception cannot pass through C, so the runtime raises its text."""
        try:
            self._launch(site, kinds, address)
            problem[0] = None
        except Exception as error:
            name, place = _name_and_place(site)
            _thread.problem = f"{place}: {name} cannot be launched. {error}".encode(errors="replace")
            problem[0] = _thread.problem

    def _launch(self, site: bytes, kinds: bytes, address: int) -> None:
        index = ctypes.c_int64.from_address(address).value
        if not (launch := self.launches.get((site, kinds, index))):
            launch = self.launches[site, kinds, index] = self._prepare(site, kinds, driver.device(index))
        words: Any = launch.words.unpack(ctypes.string_at(address, launch.words.size))
        blocks, threads, shared_bytes, arguments = words[1:4], words[4:7], words[7], list(words[8:])
        _check_limits(blocks, threads, shared_bytes)
        if 0 in blocks:  # as for an empty tensor
            return
        if shared_bytes > driver.MAX_SHARED_BYTES:
            with launch.device.made_current():
                status = driver.library().cuFuncSetAttribute(launch.function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
            driver.check(status, f"give a block {shared_bytes} bytes of shared memory")
        for position, rounded in launch.roundings:
            arguments[position] = rounded(arguments[position])
        queue = driver.Queue(launch.device, gpu.raw_stream(index))
        try:
            queue.launch(launch.function, launch.packing, blocks, threads, tuple(arguments), shared_bytes)
        except struct.error:
            _check_ranges(arguments, launch.parameters)
            raise

    def _prepare(self, site: bytes, letters: bytes, device: driver.Device) -> _Launch:
        kinds = [letter - ord("a") + 1 for letter in letters]
        built = self._built(*_name_and_place(site), kinds, device.architecture)
        if len(kinds) != len(built.parameters):
            raise ForegradError(f"It has {len(built.parameters)} parameters, but is given {len(kinds)} arguments.")
        codes = "".join(map(_packed_as, kinds, built.parameters, range(len(kinds))))
        words = struct.Struct(_HEAD + "".join({_INTEGER: "q", _NUMBER: "d"}.get(kind, "Q") for kind in kinds))
        names = [_spelled(parameter) for parameter in built.parameters]
        roundings = [(position, _ROUNDINGS[name]) for position, name in enumerate(names) if name in _ROUNDINGS]
        function = device.function(built.binary, built.symbol)
        return _Launch(device, function, words, driver.packer(codes), built.parameters, roundings)

    def _built(self, name: str, place: str, kinds: list[int], architecture: int) -> Built:
        assert self.unit
        if name in self.fixed:
            return cuda_units.build(self.unit, architecture, self.fixed, self.templates)[name]
        if not (dtype := next((kind for kind in kinds if kind < _NONE), None)):
            raise ForegradError("scalar_t stands for the type of its first tensor, but it is given none.")
        instance = _SCALAR_T.sub(TYPES[dtype][0], name)
        return cuda_units.build(self.unit, architecture, {instance: place})[instance]


def _name_and_place(site: bytes) -> tuple[str, str]:
    _, _, name, place = site.decode(errors="replace").split("\x01", 3)
    return name, place


def _spelled(parameter: int) -> str:
    return TYPES[parameter % cuda_units.POINTER][0] + " *" * (parameter >= cuda_units.POINTER)


def _packed_as(kind: int, parameter: int, position: int) -> str:
    """A pointer to void or to a structure such as float4 takes any tensor. No conversion drops a fraction."""
    if parameter >= cuda_units.POINTER:
        fits = kind == _NONE or (kind < _NONE and parameter - cuda_units.POINTER in (0, kind))
    else:
        is_float = _spelled(parameter) in (*_ROUNDINGS, "double")
        fits = bool(parameter) and (kind == _INTEGER or (kind == _NUMBER and is_float))
    if not fits:
        given = {_NONE: "None", _INTEGER: "an integer", _NUMBER: "a float"}.get(kind) or f"a tensor of {_spelled(kind)}"
        hint = " Pass the tensor itself, not its data." * (kind == _INTEGER and parameter >= cuda_units.POINTER)
        raise ForegradError(f"Its parameter {position + 1} is {_spelled(parameter)}, but is given {given}.{hint}")
    return "Q" if parameter >= cuda_units.POINTER else TYPES[parameter][1]


def _check_limits(blocks: driver.Dimensions, threads: driver.Dimensions, shared_bytes: int) -> None:
    if min(threads) < 1 or math.prod(threads) > driver.MAX_THREADS or threads[2] > 64:
        raise ForegradError(f"A block has 1 to {driver.MAX_THREADS} threads, and up to 64 along z, not {threads}.")
    if min(blocks) < 0 or blocks[0] > driver.MAX_BLOCKS or max(blocks[1:]) > 65535:
        raise ForegradError(
            f"A grid has up to {driver.MAX_BLOCKS} blocks along x and 65535 along y and z, not {blocks}."
        )
    if not 0 <= shared_bytes < 2**31:
        raise ForegradError(f"A block cannot have {shared_bytes} bytes of shared memory.")


def _check_ranges(arguments: list[Any], parameters: tuple[int, ...]) -> None:
    for position, (value, parameter) in enumerate(zip(arguments, parameters, strict=True)):
        try:
            struct.pack(f"={TYPES[parameter][1] if parameter < cuda_units.POINTER else 'Q'}", value)
        except struct.error:
            problem = f"Its parameter {position + 1} is {_spelled(parameter)}, which cannot hold {value}."
            raise ForegradError(problem) from None


def _to_float(number: float) -> float:
    """One that is too large becomes infinite, as in C, where `struct` would refuse it."""
    return ctypes.c_float(number).value


def _to_half(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float16(number))


def _to_bfloat16_bits(number: float) -> int:
    (bits,) = struct.unpack("=I", struct.pack("=f", _to_float(number)))
    return 0x7FC0 if math.isnan(number) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


_ROUNDINGS: dict[str, Callable[[float], Any]] = {
    "float": _to_float,
    "__half": _to_half,
    "__nv_bfloat16": _to_bfloat16_bits,
}
