"""C expressions on vectors, in terms of native/c/foregrad.h."""

import math

from foregrad.ir.graph import Scalar
from foregrad.ir.types import DType
from foregrad.kernel.syntax import SUFFIXES, integer


def stored(dtype: DType) -> str:
    return SUFFIXES[dtype.name]


def held(dtype: DType) -> str:
    """The suffix of the vector type that holds this dtype in registers."""
    return SUFFIXES[dtype.computed_in.name]


def literal(scalar: Scalar) -> str:
    if not scalar.dtype.is_float:
        text = integer(int(scalar.value))
    elif math.isnan(scalar.value):
        text = "-" * (math.copysign(1, scalar.value) < 0) + '__builtin_nan("")'
    else:
        text = repr(float(scalar.value)).replace("inf", "__builtin_inf()")
    return f"splat_{held(scalar.dtype)}({text})"


def cast(text: str, source: DType, target: DType) -> str:
    if held(source) != held(target):
        text = f"cast_{held(source)}_{held(target)}({text})"
    return text if target in (source, target.computed_in) else f"narrow_{stored(target)}({text})"
