"""Joins the operators of a C library to native/c/operators/runtime.c, and through torch's shim to the dispatcher."""

import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence
from ctypes import c_char_p, c_int, c_void_p
from typing import Any

from foregrad.errors import ForegradError, Unsupported
from foregrad.native import threads, units
from foregrad.toolkit import schemas
from foregrad.toolkit.launches import Launcher
from foregrad.torch_compat import registry

MAX_ARGUMENTS, MAX_RESULTS = 32, 8
# At -O1 it builds in little more than half the time.
RUNTIME = units.Unit((("/operators.c", b'#include "runtime.c"\n'),), flags=("-O1",), is_vectorised=False)

_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_KINDS = {"Tensor": "T", "Optional[Tensor]": "?", "int": "i", "float": "f", "bool": "b", "List[int]": "L"}

_runtime: list[ctypes.CDLL] = []


class _Operator(ctypes.Structure):
    """`fg_operator` in native/c/operators/interface.h."""

    _fields_ = (
        *(("schema", c_char_p), ("meta", c_void_p), ("kernel", c_void_p), ("cuda", c_void_p), ("loops", c_void_p)),
        *(("pointwise", c_int), ("derivatives", c_char_p), ("file", c_char_p), ("line", c_int)),
        *(("boxed", c_void_p), ("boxed_cuda", c_void_p), ("next", c_void_p)),
        *(("run", c_void_p), ("launch", c_void_p), ("name", c_char_p), ("kinds", c_char_p)),
        *(("result_count", c_int), ("returns_results", c_int), ("homes", c_int * MAX_RESULTS)),
    )


class Kernel:
    """One FG_OPERATOR, checked and ready to be registered. It must outlive its registration."""

    def __init__(self, address: int, launcher: Launcher) -> None:
        self._op = op = _Operator.from_address(address)
        self.file, self.line = op.file.decode(errors="replace"), op.line
        self.place = f"{self.file}:{self.line}"
        self.text, self.derivatives = ((text or b"").decode(errors="replace") for text in (op.schema, op.derivatives))
        self.is_pointwise, self._launcher = bool(op.loops or op.pointwise) and not op.meta, launcher
        self._libraries: list[c_void_p] = []
        try:
            self.schema: Any = schemas.parse(self.text)
        except ForegradError as error:
            raise ForegradError(f"{self.place}: {error}") from None
        self.name = ".".join(filter(None, (self.schema.name, self.schema.overload_name)))
        if "::" in self.name:
            raise self.error("the schema names a namespace. Leave it out: it is given when the source is loaded.")
        if (op.kernel and op.loops) or not (op.kernel or op.loops or op.cuda):
            raise self.error("an operator needs either `.kernel` or `.loops`, unless it has only `.cuda`.")
        if op.pointwise and op.meta:
            raise self.error("`.pointwise` takes the place of `.meta`. Leave it out, and call fg_broadcast there.")
        kinds = "".join(map(self._kind, self.schema.arguments))
        if len(kinds) > MAX_ARGUMENTS or not {*kinds} & {*"TUO"}:
            raise self.error(f"an operator takes at most {MAX_ARGUMENTS} arguments, and at least one `Tensor`.")
        self.written = [index for index, kind in enumerate(kinds) if kind in "UO"]
        self.homes = [self._home(result) for result in self.schema.returns] or self.written
        if len(self.homes) > MAX_RESULTS or ((op.loops or op.pointwise) and len(self.homes) != 1):
            raise self.error(f"an operator has at most {MAX_RESULTS} results, and a pointwise one has one.")
        if -1 in self.homes and not (op.meta or self.is_pointwise):
            raise self.error(
                "an operator that returns new tensors needs `.meta`, to declare them with fg_result, or `.pointwise`."
            )
        op.name, op.kinds = self.name.encode(), kinds.encode()
        op.result_count, op.returns_results = len(self.homes), bool(self.schema.returns)
        op.homes[: len(self.homes)] = self.homes
        op.run, op.launch = ctypes.cast(_runtime[0].fg_run, c_void_p), ctypes.cast(launcher.callback, c_void_p)

    def error(self, problem: str) -> ForegradError:
        return ForegradError(f"{self.place}: {problem}\n    {self.text}")

    def register(self, namespace: str) -> None:
        self._op.name = f"{namespace}::{self.name}".encode()
        # Every operator has the CPU's entry point, since its meta function is run through that.
        entries = {"CPU": self._op.boxed} | ({"CUDA": self._op.boxed_cuda} if self._op.cuda else {})
        for key, entry in entries.items():
            if _torch_cpu().aoti_torch_library_impl(self._library(namespace, key), self.name.encode(), c_void_p(entry)):
                raise self.error("torch refused the kernel.")

    def forbid_derivatives(self, namespace: str) -> None:
        _runtime[0].fg_forbid_derivatives(self._library(namespace, "Autograd"), self.name.encode())

    def withdraw(self) -> None:
        while self._libraries:
            _torch_cpu().aoti_torch_delete_library_object(self._libraries.pop())

    def _library(self, namespace: str, key: str) -> c_void_p:
        handle = c_void_p()
        file = c_void_p.from_buffer(self._op, _Operator.file.offset)  # torch keeps the pointer, so not a copy's
        start = _torch_cpu().aoti_torch_library_init_impl
        if start(namespace.encode(), key.encode(), file, self.line, ctypes.byref(handle)):
            raise self.error("torch refused the kernel.")
        self._libraries.append(handle)
        return handle

    def _kind(self, argument: Any) -> str:
        written_type = str(argument.real_type)
        if written_type not in _KINDS:
            hint = "Write `float` or `int` for a `Scalar`. " * ("number" in written_type)
            raise self.error(
                f"the type of `{argument.name}` cannot be passed to C. {hint}"
                "The types are Tensor, Tensor?, Tensor(a!), int, float, bool and int[]."
            )
        if argument.alias_info is None:
            return _KINDS[written_type]
        if written_type != "Tensor" or not argument.alias_info.is_write:
            raise self.error(f"`{argument.name}` has an alias annotation, but a C operator takes only `Tensor(a!)`.")
        return "O" if argument.kwarg_only or argument.name == "out" else "U"

    def _home(self, result: Any) -> int:
        if str(result.type) != "Tensor":
            raise self.error("a C operator returns only tensors.")
        if result.alias_info is None:
            return -1
        for index in self.written:
            if self.schema.arguments[index].alias_info.before_set == result.alias_info.before_set:
                return index
        raise self.error("a result with an alias annotation must be an argument that is written, as in `Tensor(a!)`.")


def build(wanted: Sequence[units.Unit], verbose: bool = False) -> list[bytes]:
    """The runtime is built beside the first units that need it."""
    if _runtime or all(unit.is_cpp for unit in wanted):
        return units.binaries(wanted, verbose=verbose)
    runtime, *built = units.binaries([RUNTIME, *wanted], verbose=verbose)
    units.supply(units.portable_name(RUNTIME), runtime)
    return built


def kernels_in(binary: bytes, unit: units.Unit | None = None) -> list[Kernel]:
    """`unit` has the CUDA kernels, if the library launches any."""
    if not _runtime:
        _runtime.append(_start_runtime())
    library, launcher = units.load(binary), Launcher(binary, unit)

    def addresses() -> Iterator[int]:
        address = hasattr(library, "fg_operators") and c_void_p.in_dll(library, "fg_operators").value
        while address:
            yield address
            address = _Operator.from_address(address).next

    return [Kernel(address, launcher) for address in reversed([*addresses()])]


def _start_runtime() -> ctypes.CDLL:
    runtime, shim = units.load(units.binaries([RUNTIME])[0]), _torch_cpu()
    functions = [_address(spellings.split()) for spellings in registry.NATIVE_FUNCTIONS]
    dtypes = [shim[f"aoti_torch_dtype_{name}"]() for name in _DTYPES]
    runtime.fg_start(
        (c_void_p * len(functions))(*functions),
        c_void_p(threads.runtime_address()),
        (c_int * len(dtypes))(*dtypes),
        shim.aoti_torch_device_type_cpu(),
    )
    return runtime


def _address(spellings: list[str]) -> c_void_p:
    for name in spellings:
        if hasattr(_torch_cpu(), name):
            return ctypes.cast(_torch_cpu()[name], c_void_p)
    raise Unsupported(f"C operators need the function {spellings[0]}, which this build of torch does not export.")


@functools.cache
def _torch_cpu() -> ctypes.CDLL:
    return ctypes.CDLL(f"{units.TORCH_FOLDER}/lib/libtorch_cpu.{'dylib' if sys.platform == 'darwin' else 'so'}")
