"""Tensor types. A type includes its strides: every value lies in memory exactly as its type says."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from foregrad.ir.sizes import Undecided, compare, evaluate

Shape = tuple[Any, ...]  # of `sizes.Size`. A symbolic size is at least 2, so `== 0` and `== 1` are always decided.

CHANNELS_LAST = (0, 2, 3, 1)  # an order of dimensions
FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
INTEGERS = frozenset({"uint8", "int8", "int16", "int32", "int64"})


class DType(NamedTuple):
    name: str  # as in torch, without the prefix
    itemsize: int

    def __repr__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.name in FLOATS

    @property
    def is_integer(self) -> bool:
        return self.name in INTEGERS

    @property
    def computed_in(self) -> DType:
        """The type that arithmetic on this one is carried out in."""
        if self.itemsize >= 4 or self == BOOL:
            return self
        return FLOAT32 if self.is_float else INT32


BOOL = DType("bool", 1)
INT32, INT64 = DType("int32", 4), DType("int64", 8)
BFLOAT16, FLOAT32, FLOAT64 = DType("bfloat16", 2), DType("float32", 4), DType("float64", 8)


class TensorType(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: DType
    device: str = "cpu"
    sparse: bool = False

    def __repr__(self) -> str:
        text = f"{'sparse ' * self.sparse}{self.dtype}{list(self.shape)}"
        if self.strides != dense_strides(self.shape):
            text += f" strides {list(self.strides)}"
        return text if self.device == "cpu" else f"{text} on {self.device}"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def extent(self) -> int:
        """How many elements of memory lie between the first element and the last, inclusive."""
        return self.numel and 1 + sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their extent with no gap and no overlap, in any order."""
        return self.numel == 0 or self.same_layout(self.densified())

    @property
    def is_broadcast(self) -> bool:
        return any(stride == 0 and size not in (0, 1) for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def dim_order(self) -> list[int]:
        """Dimensions from the outermost in memory to the innermost. Broadcast ones keep their place."""
        placed = [dim for dim, stride in enumerate(self.strides) if stride and self.shape[dim] != 1]
        by_stride = iter(sorted(placed, key=lambda dim: -evaluate(self.strides[dim])))
        return [next(by_stride) if dim in placed else dim for dim in range(len(self.shape))]

    def densified(self) -> TensorType:
        return self._replace(strides=dense_strides(self.shape, self.dim_order))

    def same_layout(self, other: TensorType) -> bool:
        """Whether both put each element at the same offset. The stride of a size-1 dimension plays no part."""
        return self.shape == other.shape and all(
            size == 1 or a == b for size, a, b in zip(self.shape, self.strides, other.strides, strict=True)
        )

    def holds_alike(self, other: TensorType) -> bool:
        """Whether a copy from one to the other would change nothing."""
        return (self.dtype, self.device) == (other.dtype, other.device) and self.same_layout(other)


def dense_strides(shape: Sequence[Any], dim_order: Iterable[int] | None = None) -> Shape:
    strides, stride = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if dim_order is None else list(dim_order)):
        strides[dim] = stride
        stride *= shape[dim] or 1
    return tuple(strides)


def never_overlaps(dims: Iterable[tuple[Any, Any]]) -> bool:
    """Whether dimensions with these sizes and strides are sure to reach no element twice, at any sizes."""
    ordered = [(1, 1), *sorted((dim for dim in dims if dim[0] != 1), key=lambda dim: evaluate(dim[1]))]
    return all(compare("<=", size * low, high) is True for (size, low), (_, high) in itertools.pairwise(ordered))


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes), default=0)
    padded = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    choices = [{*sizes} - {1} or {1} for sizes in zip(*padded, strict=True)]
    if any(len(sizes) > 1 for sizes in choices):
        raise Undecided(f"whether the shapes {shapes} broadcast")
    return tuple(sizes.pop() for sizes in choices)


def broadcasts_to(shape: Shape, full: Shape) -> bool:
    return len(shape) <= len(full) and all(a in (1, b) for a, b in zip(shape[::-1], full[::-1], strict=False))


def broadcast_strides(type: TensorType, shape: Shape) -> Shape:
    """The strides with which a tensor of this type is read when it is broadcast to `shape`."""
    strides = tuple(0 if size == 1 else stride for size, stride in zip(type.shape, type.strides, strict=True))
    return (0,) * (len(shape) - len(strides)) + strides
