"""Builds primitive nodes from ordinary Python arithmetic. Table bodies and decompositions are both written on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from foregrad.ir import prims
from foregrad.ir.graph import Node, Origin, Scalar, Value
from foregrad.ir.sizes import Formula, Undecided, evaluate
from foregrad.ir.types import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    DType,
    Shape,
    TensorType,
    broadcast_shapes,
    broadcast_strides,
    broadcasts_to,
    dense_strides,
)
from foregrad.targets import target_of

Number = bool | int | float | Formula
Dims = int | Sequence[int] | None


def _binary(name: str, swapped: bool = False) -> Callable[[Term, Any], Term]:
    if swapped:
        return lambda self, other: self.builder.apply(name, other, self)
    return lambda self, other: self.builder.apply(name, self, other)


class Term:
    """A value under construction."""

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self.value = builder, value
        self.type, self.shape, self.dtype = value.type, value.type.shape, value.type.dtype

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __and__ = __rand__ = _binary("bitwise_and")
    __or__ = __ror__ = _binary("bitwise_or")
    __xor__ = __rxor__ = _binary("bitwise_xor")
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("lt", "le", "gt", "ge"))
    __eq__: Any = _binary("eq")
    __ne__: Any = _binary("ne")

    def __neg__(self) -> Term:
        return self.builder.apply("neg", self)

    def __invert__(self) -> Term:
        return self.builder.apply("bitwise_not", self)

    def __bool__(self) -> bool:
        raise Undecided("a tensor has no truth value while compiling; use where")

    def apply(self, function: str, *others: Term | Number) -> Term:
        return self.builder.apply(function, self, *others)

    def to(self, dtype: DType) -> Term:
        if dtype == self.dtype:
            return self
        return self.builder.emit(
            prims.COPY, (self.value,), self.type.densified()._replace(dtype=dtype, device=self.builder.device)
        )

    def widened(self) -> Term:
        return self.to(self.dtype.computed_in)

    def view(self, shape: Shape, strides: Shape, offset: int = 0) -> Term:
        return self.builder.emit(prims.VIEW, (self.value, offset), self.type._replace(shape=shape, strides=strides))

    def swapped(self) -> Term:
        """Its last two dimensions."""
        shape, strides = ((*items[:-2], items[-1], items[-2]) for items in (self.shape, self.type.strides))
        return self.view(shape, strides)

    def expand(self, shape: Shape) -> Term:
        return self if shape == self.shape else self.view(shape, broadcast_strides(self.type, shape))

    def reshape(self, shape: Sequence[int]) -> Term:
        shape = tuple(shape)
        if shape == self.shape:
            return self
        assert evaluate(math.prod(shape)) == evaluate(self.type.numel), (self.shape, shape)
        if [size for size in shape if size != 1] == [size for size in self.shape if size != 1]:
            strides = (stride for size, stride in zip(self.shape, self.type.strides, strict=True) if size != 1)
            return self.view(shape, tuple(1 if size == 1 else next(strides) for size in shape))
        return self.contiguous().view(shape, dense_strides(shape))

    def contiguous(self) -> Term:
        type = self.type._replace(strides=dense_strides(self.shape))
        return self if type.same_layout(self.type) else self.builder.emit(prims.COPY, (self.value,), type)

    def split_dim(self, dim: int, parts: int) -> Term:
        """Dimension `dim` as two, of which the first has size `parts`."""
        size, strides = self.shape[dim] // parts, self.type.strides
        shape = (*self.shape[:dim], parts, size, *self.shape[dim + 1 :])
        return self.view(shape, (*strides[:dim], strides[dim] * size, *strides[dim:]))

    def narrow(self, dim: int, start: int, length: int) -> Term:
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return self.view(shape, self.type.strides, start * self.type.strides[dim])

    def dims(self, dims: Dims) -> tuple[int, ...]:
        """Sorted and non-negative. As in ATen, no dimensions means all of them."""
        listed = [dims] if isinstance(dims, int) else dims or range(len(self.shape))
        return tuple(sorted(dim % len(self.shape) for dim in listed)) if self.shape else ()

    def count(self, dims: Dims) -> int:
        return math.prod(self.shape[dim] for dim in self.dims(dims))

    def index(self, dims: Dims) -> Term:
        """Each element's position among those that a reduction over `dims` combines."""
        count = self.count(dims)
        positions = self.builder.iota(count, INT32 if isinstance(count, int) and count < 2**31 else INT64)
        return positions.reshape([size if dim in self.dims(dims) else 1 for dim, size in enumerate(self.shape)])

    def reduce(self, function: str, dims: Dims) -> Term:
        dims = self.dims(dims)
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(self.shape))
        type = self.type._replace(shape=shape, strides=dense_strides(shape, self.type.dim_order))
        return self.builder.emit(f"prim.{function}", (self.value, dims), type)

    def sum(self, dims: Dims) -> Term:
        return self.reduce("sum", dims)

    def dot(self, right: Term, addend: Term | None = None, type: TensorType | None = None) -> Term:
        """The result is contiguous, unless its type is given."""
        shape = (*self.shape[:-1], right.shape[-1])
        args = self.value, right.value, None if addend is None else addend.value
        return self.builder.emit(prims.DOT, args, type or self.type._replace(shape=shape, strides=dense_strides(shape)))

    def mean(self, dims: Dims) -> Term:
        return self.sum(dims) / self.count(dims)


class Builder:
    """Collects the nodes that replace one operator."""

    def __init__(self, origin: Origin, device: str) -> None:
        self.origin, self.device = origin, device
        self.nodes: list[Node] = []
        self.target = target_of(device)
        self.default_dtype = FLOAT32  # of arithmetic on numbers alone

    def emit(self, op: str, args: tuple[Any, ...], type: TensorType) -> Term:
        self.nodes.append(Node(op, args, (Value(type),), self.origin))
        return Term(self, self.nodes[-1].output)

    def full(self, shape: Shape, number: Number, dtype: DType) -> Term:
        type = TensorType(shape, dense_strides(shape), dtype, self.device)
        return self.emit(prims.COPY, (Scalar(number, dtype.computed_in),), type)

    def iota(self, count: int, dtype: DType) -> Term:
        return self.emit(prims.IOTA, (), TensorType((count,), (1,), dtype, self.device))

    def where(self, condition: Term | bool, chosen: Term | Number, other: Term | Number) -> Any:
        if not isinstance(condition, Term):
            return chosen if condition else other
        dtype = self._common_dtype((chosen, other))
        return self._pointwise(prims.WHERE, (condition.to(BOOL), *self._cast((chosen, other), dtype)), dtype)

    def check(self, operand: Term | Number, ok: Term | bool, error: str) -> Term:
        dtype = self._common_dtype((operand,))
        return self._pointwise(prims.CHECK, (*self._cast((operand,), dtype), *self._cast((ok,), BOOL), error), dtype)

    def apply(self, function: str, *operands: Term | Number) -> Term:
        op, dtype = f"prim.{function}", self._common_dtype(operands)
        if function in _NEUTRAL:
            for term, other in (operands, operands[::-1]):
                if isinstance(term, Term) and not isinstance(other, Term) and other == _NEUTRAL[function]:
                    return term.to(dtype)
        return self._pointwise(op, self._cast(operands, dtype), BOOL if op in prims.PREDICATES else dtype)

    def define(self, value: Value, result: Term | Number, is_only_result: bool) -> None:
        """Makes `value` the result, cast to its dtype and laid out as its type says."""
        if not isinstance(result, Term):
            self.nodes.append(Node(prims.COPY, (Scalar(result, value.type.dtype.computed_in),), (value,), self.origin))
            return
        if result.type.numel == value.type.numel:
            result = result.reshape(value.type.shape)
        if not broadcasts_to(result.shape, value.type.shape):
            raise Undecided(f"whether {result.shape} is {value.type.shape}")
        last = self.nodes[-1] if self.nodes and self.nodes[-1].outputs == (result.value,) else None
        fits = (result.shape, result.dtype) == (value.type.shape, value.type.dtype)
        if self.target.pads_matmuls and last and last.op == prims.COPY:  # a rule may have asked for its layout
            fits = fits and result.type.same_layout(value.type)
        has_any_layout = last and last.op in prims.FUSABLE
        if (
            last
            and (has_any_layout or (last.op == prims.DOT and result.type == value.type))
            and fits
            and is_only_result
        ):
            self.nodes[-1] = Node(last.op, last.args, (value,), self.origin)
        else:
            self.nodes.append(Node(prims.COPY, (result.value,), (value,), self.origin))

    def _common_dtype(self, operands: Sequence[Term | Number]) -> DType:
        dtypes = [operand.dtype.computed_in for operand in operands if isinstance(operand, Term)]
        widest = max(dtypes, key=lambda dtype: (dtype.is_float, dtype.itemsize), default=self.default_dtype)
        return self.default_dtype if widest == BOOL and not all(map(_is_truth_value, operands)) else widest

    def _cast(self, operands: Iterable[Term | Number], dtype: DType) -> tuple[Term | Scalar, ...]:
        return tuple(item.to(dtype) if isinstance(item, Term) else Scalar(item, dtype) for item in operands)

    def _pointwise(self, op: str, operands: Sequence[Any], dtype: DType) -> Term:
        types = [operand.type for operand in operands if isinstance(operand, Term)]
        shape = broadcast_shapes([type.shape for type in types])
        leader = max((type for type in types if type.shape == shape), key=_extent, default=None)
        type = TensorType(shape, dense_strides(shape, leader.dim_order if leader else None), dtype, self.device)
        return self.emit(op, tuple(item.value if isinstance(item, Term) else item for item in operands), type)


# Operands that change nothing, bit for bit. Adding 0 is not among them: it turns -0.0 into 0.0.
_NEUTRAL = {"mul": 1, "bitwise_or": 0}


def _extent(type: TensorType) -> int:
    return evaluate(type).extent


def _is_truth_value(operand: Term | Number) -> bool:
    return isinstance(operand, Term | bool)
