"""Bounds each block of a mask by interval arithmetic on its formula, which takes no work for each score.

Where the two bounds are equal the block is constant. Bounds that say nothing are NaN.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Scalar, Value
from foregrad.ir.types import BOOL, FLOAT32, INT64, Shape, dense_strides
from foregrad.operators.terms import Builder, Term
from foregrad.passes.tile_functions import BLOCK

LARGEST_INTEGER = 1 << 24  # sums of a few cannot overflow
Range = tuple[Term, Term]


def bounds_by_block(body: Graph, vectors: Mapping[Value, Value], shape: Shape, builder: Builder) -> list[Value]:
    ranges: dict[Any, Range | None] = {part: _by_block(Term(builder, whole)) for part, whole in vectors.items()}
    limits = [
        (low >= -LARGEST_INTEGER) & (high <= LARGEST_INTEGER)
        for low, high in filter(None, ranges.values())
        if low.dtype.is_integer
    ]
    for node in body.nodes:
        for number in (item for item in node.args if isinstance(item, Scalar)):
            constant = builder.full((), number.value, number.dtype)
            ranges[number] = constant, constant
            limits += [constant.apply("abs") <= LARGEST_INTEGER] * number.dtype.is_integer
        operands = [ranges[item] for item in node.args]
        found = _RULES[node.op](node, *operands) if node.op in _RULES and all(operands) else None
        if not found and node.output.type.dtype == BOOL:
            found = builder.full((), False, BOOL), builder.full((), True, BOOL)
        ranges[node.output] = found
    unknown = builder.full((), math.nan, FLOAT32)
    holds = functools.reduce(Term.__and__, limits, builder.full((), True, BOOL))
    sizes = (
        *(shape[dim] if any(v.type.shape[dim] != 1 for v in vectors.values()) else 1 for dim in (0, 1)),
        *map(_blocks, shape[2:]),
    )
    ends = ranges[body.outputs[0]] or (unknown, unknown)
    return [builder.where(holds, end.to(FLOAT32), unknown).expand(sizes).contiguous().value for end in ends]


def _blocks(length: Any) -> Any:
    return (length + BLOCK - 1) // BLOCK


def _by_block(vector: Term) -> Range:
    builder, (batch, heads, queries, keys) = vector.builder, vector.shape
    if (length := queries * keys) == 1:
        return vector.widened(), vector.widened()
    count, flat = _blocks(length), vector.reshape((batch, heads, length))
    index = builder.iota(count * BLOCK, INT64).apply("minimum", length - 1)  # the last block repeats its last element
    padded = flat.type._replace(shape=(shape := (batch, heads, count * BLOCK)), strides=dense_strides(shape))
    blocks = (
        builder.emit("aten.index_select.default", (flat.value, 2, index.value), padded).split_dim(2, count).widened()
    )
    along = (batch, heads, 1, count) if queries == 1 else (batch, heads, count, 1)
    return blocks.reduce("amin", 3).reshape(along), blocks.reduce("amax", 3).reshape(along)


def _copy(node: Node, x: Range) -> Range | None:
    source, target = x[0].dtype, node.output.type.dtype
    keeps_order = target.is_float or source in (BOOL, target) or (source.is_integer and target.itemsize >= 4)
    return (x[0].to(target), x[1].to(target)) if keeps_order else None


def _where(node: Node, condition: Range, chosen: Range, other: Range) -> Range:
    where, (always, ever) = condition[0].builder.where, condition
    low, high = chosen[0].apply("minimum", other[0]), chosen[1].apply("maximum", other[1])
    return where(always, chosen[0], where(ever, low, other[0])), where(always, chosen[1], where(ever, high, other[1]))


def _product(node: Node, a: Range, b: Range) -> Range | None:
    corners = [x * y for x in a for y in b]
    low, high = (functools.reduce(lambda x, y, f=f: x.apply(f, y), corners) for f in ("minimum", "maximum"))  # type: ignore[misc]
    return (low, high) if low.dtype.is_float else None


def _equal(a: Range, b: Range) -> Range:
    return (a[0] == b[1]) & (a[1] == b[0]), (a[0] <= b[1]) & (b[0] <= a[1])


def _negation(x: Range) -> Range:
    return ~x[1], ~x[0]


def _for(is_taken: Callable[[Any], bool], rule: Callable[..., Range]) -> Callable[..., Range | None]:
    return lambda node, *operands: rule(*operands) if is_taken(operands[0][0].dtype) else None


_of_numbers = functools.partial(_for, lambda dtype: dtype != BOOL)
_of_integers = functools.partial(_for, lambda dtype: dtype.is_integer)  # a NaN inside a block would compare as false
_of_truths = functools.partial(_for, lambda dtype: dtype == BOOL)
_RULES: dict[str, Callable[..., Range | None]] = {
    prims.COPY: _copy,
    prims.WHERE: _where,
    "prim.mul": _product,
    "prim.add": _of_numbers(lambda a, b: (a[0] + b[0], a[1] + b[1])),
    "prim.sub": _of_numbers(lambda a, b: (a[0] - b[1], a[1] - b[0])),
    "prim.neg": _of_numbers(lambda x: (-x[1], -x[0])),
    "prim.abs": _of_integers(
        lambda x: (x[0].apply("maximum", -x[1]).apply("maximum", 0), x[1].apply("maximum", -x[0]))
    ),
    "prim.lt": _of_integers(lambda a, b: (a[1] < b[0], a[0] < b[1])),
    "prim.le": _of_integers(lambda a, b: (a[1] <= b[0], a[0] <= b[1])),
    "prim.gt": _of_integers(lambda a, b: (a[0] > b[1], a[1] > b[0])),
    "prim.ge": _of_integers(lambda a, b: (a[0] >= b[1], a[1] >= b[0])),
    "prim.eq": _of_integers(_equal),
    "prim.ne": _of_integers(lambda a, b: _negation(_equal(a, b))),
    "prim.bitwise_and": _of_truths(lambda a, b: (a[0] & b[0], a[1] & b[1])),
    "prim.bitwise_or": _of_truths(lambda a, b: (a[0] | b[0], a[1] | b[1])),
    "prim.bitwise_not": _of_truths(_negation),
}
