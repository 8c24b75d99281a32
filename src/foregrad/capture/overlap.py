"""Whether two strided layouts share memory."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from foregrad.ir.sizes import Size, pin
from foregrad.ir.types import TensorType

_MAX_WORK: Any = 10_000  # the exact question is NP-hard; past this much work the answer is "maybe"
_ANY_ADDRESS = 4096  # NumPy only does arithmetic on it


def may_overlap(first: TensorType, first_start: Size, second: TensorType, second_start: Size) -> bool:
    """Starts are in bytes."""
    first_end, second_end = (
        first_start + first.extent * first.dtype.itemsize,
        second_start + second.extent * second.dtype.itemsize,
    )
    if first_end <= second_start or second_end <= first_start:
        return False
    try:
        return np.shares_memory(_array(first, first_start), _array(second, second_start), max_work=_MAX_WORK)
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(type: TensorType) -> bool:
    """Errs towards yes for layouts that only `as_strided` can make."""
    reach = 0
    for stride, size in sorted(zip(type.strides, type.shape, strict=True)):
        if size > 1 and stride <= reach:
            return type.numel > 0
        reach += stride * (size - 1)
    return False


def _array(type: TensorType, start: Size) -> np.ndarray:
    size, address = type.dtype.itemsize, _ANY_ADDRESS + pin(start)
    shape, strides = tuple(map(pin, type.shape)), tuple(pin(stride) * size for stride in type.strides)
    interface = {"shape": shape, "strides": strides, "typestr": f"|V{size}", "data": (address, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))
