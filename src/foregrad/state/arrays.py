"""NumPy arrays: those whose contents vary from call to call, and those that share memory with a tensor.

An array is guarded by its contents, until they have changed once. From then on the guard repeats what NumPy computes
from it, and the tensor that is made of the result is an input of the program.
"""

import collections
import contextlib
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from foregrad import torch_compat
from foregrad.capture.inputs import is_traced
from foregrad.capture.numbers import is_numpy_float
from foregrad.device_types import device_type
from foregrad.state.heap import UNSEEN, Heap, Refusal, size_hint
from foregrad.state.inputs import Inputs
from foregrad.state.kinds import Kind, kind_of
from foregrad.state.natives import FROM_ARRAYS, is_among, package_of
from foregrad.state.rebuild import NotRebuildable
from foregrad.state.writes import same_buffer

# NumPy's functions and methods, besides ufuncs, that do nothing but compute.
_COMPUTE = frozenset(
    {"array", "asarray", "asanyarray", "ascontiguousarray", "astype", "copy", "item", "tolist", "reshape", "ravel"}
    | {"flatten", "squeeze", "expand_dims", "transpose", "swapaxes", "moveaxis", "flip", "roll", "repeat", "tile"}
    | {"stack", "vstack", "hstack", "concatenate", "clip", "where", "round", "nan_to_num", "dot", "any", "all"}
    | {"sum", "mean", "std", "var", "min", "max", "cumsum", "cumprod", "argmin", "argmax", "argsort"}
)
OPERATORS: dict[str, Any] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv},
    **{"%": operator.mod, "**": operator.pow, "@": operator.matmul, "&": operator.and_, "|": operator.or_},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne},
}


class Arrays:
    def __init__(self, heap: Heap, inputs: Inputs) -> None:
        self.heap, self.reads, self.history, self.tracer = heap, heap.reads, inputs.history, inputs.tracer
        self._varies: dict[int, bool] = {}  # of known arrays
        self._uses = collections.Counter[str]()
        self._shared: list[tuple[Any, Any, Any]] = []  # an array, a copy of it, and a constant that was made of it
        heap.on_array = self.check_read

    def note_varying(self, value: Any) -> Any:
        if type(value) is np.ndarray and value in self.reads:
            self._varies[id(value)] = True
        return value

    def varies(self, value: Any) -> bool:
        if type(value) is not np.ndarray or value not in self.reads or value.dtype.hasobject:
            return False
        if id(value) not in self._varies:
            self._uses[path := self.reads.path_of(value)] += 1
            has_changed = self.history.has_changed(f"{path}[{self._uses[path]}]", hash(value.tobytes()))
            self._varies[id(value)] = has_changed or self._varies.get(id(value.base), False)
        return self._varies[id(value)]

    def check_promotion(self, operands: list[Any]) -> None:
        """NumPy widens a narrow array for an `np.float64`, but not for a `float`."""
        if any(issubclass(type(item), np.ndarray) and item.dtype.char in "efF" for item in operands):
            self._check_dtypes(operands)

    def _check_dtypes(self, operands: list[Any]) -> None:
        """For where an `np.float64` decides a dtype. torch takes a symbol for a `float`, so it must not vary."""
        items = (item for operand in operands for item in (operand if type(operand) in (list, tuple) else [operand]))
        if any(kind_of(item) is Kind.SYMBOLIC and is_numpy_float(item) for item in items):
            raise Refusal("takes a dtype from a NumPy number that varies")

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """The result, if NumPy computes it from an array that varies. Otherwise UNSEEN."""
        first: Any = args[0] if args else None
        operands = [*(first if type(first) in (list, tuple) else ()), *args]
        if is_among(function, FROM_ARRAYS) and type(function) is not type(torch.FloatTensor) and "dtype" not in kwargs:
            self._check_dtypes(args[:1])
        if np.ndarray not in map(type, operands) or kind_of(function) in (Kind.OBJECT, Kind.CONTAINER):
            return UNSEEN
        if package_of(function) == "numpy":
            self.check_promotion(args)
        is_listed = getattr(function, "__name__", None) in _COMPUTE and package_of(function) == "numpy"
        return self.compute(function, operands, args, kwargs) if is_listed or type(function) is np.ufunc else UNSEEN

    def compute(self, function: Any, operands: list[Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        heap = self.heap
        if heap.witness or not heap.is_strict or "out" in kwargs or not any(map(self.varies, operands)):
            return UNSEEN
        if Kind.TENSOR in map(kind_of, operands) or heap.writes.changed_buffers():
            return UNSEEN
        for operand in operands:
            self.check_read(operand)
        with contextlib.suppress(NotRebuildable, ArithmeticError, IndexError, TypeError, ValueError):
            function(*map(_read_only, args), **{name: _read_only(item) for name, item in kwargs.items()})
            return self.note_varying(heap.query(function, f"{function.__name__}()", *args, changes=True, **kwargs))
        return UNSEEN

    def as_index(self, key: Any) -> Any:
        """What a tensor is to be indexed with."""
        if type(key) is not np.ndarray or key.dtype != np.int64 or not key.ndim:
            return key
        with torch_compat.no_dispatch_modes(), torch_compat.no_function_modes():
            index = self.compute(torch.tensor, [key], [key], {})
        return key if index is UNSEEN else index

    # Memory that is shared with a tensor. A trace neither writes to it nor reads it.

    def share(self, array: Any, constant: Any) -> Any:
        """`constant` is the placeholder that was made of it, or None if that is an input. Gives it back."""
        if array not in self.reads:  # writing to any other is refused anyway
            self._shared.append((array, array.copy(), constant))
        return constant

    def check_read(self, array: Any) -> None:
        if not issubclass(type(array), np.ndarray):
            return
        whole = array.base if type(array.base) is np.ndarray else array
        if any(-whole.nbytes < whole.ctypes.data - start < size for start, size in self._written_memory()):
            raise Refusal("uses an array after writing to a tensor that shares its memory")

    def _written_memory(self) -> list[tuple[int, int]]:
        """The address and the size of each range."""
        is_written, inputs = torch_compat.version_of, zip(self.tracer.inputs, self.tracer.reals or (), strict=False)
        with torch_compat.no_function_modes():
            written = (real for added, real in inputs if not added.parts and is_written(added.tensor))
            reals = [real for real in written if device_type(real).is_host]
            storages = [real.untyped_storage() for real in reals if not is_traced(real)]
            arrays = [array for array, _, constant in self._shared if constant is not None and is_written(constant)]
        return [(item.data_ptr(), item.nbytes()) for item in storages] + [(a.ctypes.data, a.nbytes) for a in arrays]

    def check_end(self, kept: Iterable[Any]) -> None:
        """`kept` are the new objects that the function stores or returns."""
        if not all(same_buffer(array, before) for array, before, _ in self._shared):
            raise Refusal("writes to an array that shares its memory with a tensor")
        for value in kept:
            self.check_read(value)


def _read_only(value: Any) -> Any:
    """A dry run with these raises if the call would write to an argument."""
    if issubclass(type(value), np.ndarray):
        (value := value.view()).flags.writeable = False
    return size_hint(value)
