"""C expressions for primitives. Every value is a vector, even one that is the same in all lanes."""

import math
from collections.abc import Sequence

from foregrad.codegen.nest import Member
from foregrad.ir import prims
from foregrad.ir.graph import Scalar
from foregrad.ir.types import FLOAT32, FLOAT64, DType

_SUFFIXES = {
    **{"bool": "bool", "uint8": "u8", "int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64"},
    **{"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"},
}


def stored(dtype: DType) -> str:
    return _SUFFIXES[dtype.name]


def held(dtype: DType) -> str:
    """The suffix of the vector type that holds this dtype in registers."""
    return _SUFFIXES[dtype.computed_in.name]


def element_type(dtype: DType) -> str:
    return {"bool": "u8", "f16": "u16", "bf16": "u16"}.get(stored(dtype), stored(dtype))


def literal(scalar: Scalar) -> str:
    if not scalar.dtype.is_float:
        number = int(scalar.value)
        text = f"{number + 1}LL - 1" if number == -(2**63) else f"{number}{'LL' * (abs(number) >= 2**31)}"
    elif math.isnan(scalar.value):
        text = '__builtin_nan("")'
    else:
        text = repr(float(scalar.value)).replace("inf", "__builtin_inf()")
    return f"splat_{held(scalar.dtype)}({text})"


def cast(text: str, source: DType, target: DType) -> str:
    if held(source) != held(target):
        text = f"cast_{held(source)}_{held(target)}({text})"
    return text if target in (source, target.computed_in) else f"narrow_{stored(target)}({text})"


def pointwise(member: Member, operands: Sequence[str]) -> str:
    op, source, target = member.node.op, member.operands[0].dtype, member.result.dtype
    if op in (prims.COPY, prims.IOTA, prims.CHECK) or op in prims.REDUCTIONS:  # the last when it reduces nothing
        return cast(operands[0], source, target)
    return f"{op.removeprefix('prim.')}_{held(member.operands[-1].dtype)}({', '.join(operands)})"


class Reduction:
    """The expressions that carry out one reduction."""

    def __init__(self, member: Member) -> None:
        self.function, self.dtype = prims.REDUCTIONS[member.node.op], member.result.dtype
        # Summing in float64 keeps any length accurate, and costs little next to the memory traffic.
        self.accumulator = FLOAT64 if (self.function, self.dtype) == ("add", FLOAT32) else self.dtype
        self.suffix = held(self.accumulator)

    def identity(self, dtype: DType | None = None) -> str:
        return literal(Scalar(prims.identity(self.function, self.dtype), dtype or self.accumulator))

    def combine(self, total: str, more: str) -> str:
        return f"{self.function}_{self.suffix}({total}, {more})"

    def absorb(self, total: str, elements: str, lanes: str | None) -> str:
        """Takes in the first `lanes` lanes of `elements`, or all of them."""
        if lanes:
            elements = f"where_{held(self.dtype)}(first_lanes({lanes}), {elements}, {self.identity(self.dtype)})"
        return self.combine(total, cast(elements, self.dtype, self.accumulator))

    def finish(self, total: str, across_lanes: bool) -> str:
        if across_lanes:
            total = f"reduce_{self.function}_{self.suffix}({total})"
        return cast(total, self.accumulator, self.dtype)
