"""Cumulative sums along any dimension but the last, where ATen takes one element from each line that it reads."""

import math
from typing import Any

from foregrad.backends.cpu.library.registry import LibraryKernel, replaces
from foregrad.ir.graph import Node, Value
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import FLOAT32, dense_strides

MIN_INNER = 16  # elements after that dimension
CUMULATIVE_SUM = LibraryKernel("cumulative_sum", "x", "result", "outer length inner")


@replaces("cumsum")
def cumulative_sum(node: Node, x: Value, dim: int, dtype: Any) -> list[Node] | None:
    shape = x.type.shape
    plain = x.type._replace(strides=dense_strides(shape), dtype=FLOAT32)
    if not shape or not all(type.dtype == FLOAT32 and type.same_layout(plain) for type in (x.type, node.output.type)):
        return None
    dim %= len(shape)
    sizes = {"outer": math.prod(shape[:dim]), "length": shape[dim], "inner": math.prod(shape[dim + 1 :])}
    return [CUMULATIVE_SUM(node, x=x, result=node.output, **sizes)] if evaluate(sizes["inner"]) >= MIN_INNER else None
