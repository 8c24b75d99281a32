"""CUDA C++ expressions for primitives, on one element."""

import math
import struct
from collections.abc import Sequence

from foregrad.codegen.cpu.expressions import stored
from foregrad.codegen.nest import Member
from foregrad.ir import prims
from foregrad.ir.graph import Scalar
from foregrad.ir.types import FLOAT32, FLOAT64, DType

# A count, a mean and a sum of squared deviations: the running total of `prim.deviations`.
MOMENTS = {FLOAT32: DType("moments<f32>", 12), FLOAT64: DType("moments<f64>", 24)}

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS = {**_COMPARISONS, "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_FLOAT_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}  # on integers they must wrap, which C's need not
_LIBRARY = {name.removeprefix("prim.") for name in prims.MATH} - {"sigmoid"}
_LIBRARY |= {"sqrt", "fmod", "fma", "floor", "ceil", "trunc", "copysign", "abs", "round"}
_LIBRARY_NAMES = {"abs": "fabs", "round": "rint"}


def element_type(dtype: DType) -> str:
    return dtype.name if dtype in MOMENTS.values() else stored(dtype)


def held(dtype: DType) -> str:
    """The type that holds this dtype in registers."""
    return element_type(dtype.computed_in)


def literal(scalar: Scalar) -> str:
    type = held(scalar.dtype)
    if not scalar.dtype.is_float:
        number = int(scalar.value)
        return (
            f"{type}({number + 1}LL - 1)" if number == -(2**63) else f"{type}({number}{'LL' * (abs(number) >= 2**31)})"
        )
    if math.isfinite(scalar.value):
        return f"{type}({float(scalar.value)!r})"
    return f"{type}(from_bits({int.from_bytes(struct.pack('>f', scalar.value)):#x}))"


def cast(text: str, source: DType, target: DType) -> str:
    if held(source) != held(target):
        text = f"{held(target)}({text})"
    return text if target in (source, target.computed_in) else f"rounded<{element_type(target)}>({text})"


def pointwise(member: Member, operands: Sequence[str]) -> str:
    op, source, target = member.node.op, member.operands[0].dtype, member.result.dtype
    name, dtype = op.removeprefix("prim."), member.operands[-1].dtype
    if op == prims.DEVIATIONS:  # of one element
        return f"{operands[0]} - {operands[0]}"
    if op in (prims.COPY, prims.IOTA, prims.CHECK) or op in prims.REDUCTIONS:  # the last when it reduces nothing
        return cast(operands[0], source, target)
    if op == prims.WHERE:
        return "{} ? {} : {}".format(*operands)
    if sign := _OPERATORS.get(name) or (dtype.is_float and _FLOAT_OPERATORS.get(name)):
        return f" {sign} ".join(operands)
    if dtype.is_float and name in _LIBRARY:
        return f"{_LIBRARY_NAMES.get(name, name)}{'f' * (dtype == FLOAT32)}({', '.join(operands)})"
    return f"fg::{name}({', '.join(operands)})"


def accumulator(member: Member) -> DType:
    return MOMENTS[member.result.dtype] if member.node.op == prims.DEVIATIONS else member.result.dtype


def combiner(member: Member) -> str:
    return f"by_{prims.REDUCTIONS[member.node.op]}"


def identity(member: Member) -> str:
    dtype, function = member.result.dtype, prims.REDUCTIONS[member.node.op]
    if function == "moments":
        return f"{held(accumulator(member))}{{}}"
    return literal(Scalar(prims.identity(function, dtype), dtype))
