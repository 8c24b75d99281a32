"""Gathers and scatters along neighbouring dimensions. On the CPU, each index must stand for a contiguous run."""

import math
from collections.abc import Sequence
from typing import Any

from foregrad.ir import prims
from foregrad.ir.graph import Node
from foregrad.ir.sizes import Undecided, evaluate
from foregrad.ir.types import BOOL, INT32, INT64, Shape, broadcast_shapes, dense_strides
from foregrad.operators.bodies import fits
from foregrad.operators.registry import Call, decomposes
from foregrad.operators.terms import Builder, Number, Term

BAG_MEAN, BAG_MAX = 1, 2  # modes of an embedding bag


def _is_indexable(shape: Shape, dim: int, index: Term) -> bool:
    return index.dtype in (INT32, INT64) and bool(shape) and shape[dim] != 1


def _comparable(index: Term, size: int) -> Term:
    return index if isinstance(size, int) and size < 2**31 else index.to(INT64)


def _checked(index: Term, size: int, error: str) -> Term:
    index, builder = _comparable(index, size), index.builder
    is_valid = (index >= 0) & (index < size)
    if not builder.target.reports_errors:
        return builder.check(index, is_valid, "bad_index")
    return builder.check(builder.where(is_valid, index, 0), is_valid, error)  # the kernel goes on to its end


def _require_runs(x: Term, index: Term, dim: int, shape: Shape) -> None:
    """Single elements are left to ATen on the CPU, whose lanes would take turns."""
    runs = (axis for axis, stride in enumerate(x.type.strides) if stride == 1 and axis != dim)
    if not x.builder.target.has_independent_lanes and not any(
        index.shape[axis] == 1 and shape[axis] != 1 for axis in runs
    ):
        raise Undecided("a kernel would gain nothing")


def _wrapped(index: Term, size: int) -> Term:
    return index.builder.where(index < 0, _comparable(index, size) + size, index)


def _gather(x: Term, index: Term, dim: int, error: str) -> Term:
    shape = broadcast_shapes([(*x.shape[:dim], 1, *x.shape[dim + 1 :]), index.shape])
    _require_runs(x, index, dim, shape)
    type = x.type._replace(shape=shape, strides=dense_strides(shape))
    return x.builder.emit(prims.GATHER, (x.value, _checked(index, x.shape[dim], error).value, dim), type)


def _scatter(x: Term, index: Term, addends: Term, dim: int, error: str) -> Term:
    if not x.builder.target.has_atomics and x.dtype != x.dtype.computed_in:
        raise Undecided("ATen rounds after each addition")
    x, index = x.widened(), _checked(index, x.shape[dim], error)
    result = x.builder.emit(prims.SCATTER, (x.value, index.value, addends.to(x.dtype).value, dim), x.type.densified())
    _require_runs(result, index, dim, addends.shape)
    return result


def _in_place_of(dim: int, x: Term, index: Term) -> tuple[Term, Term]:
    """Both with the rank of a result in which the dimensions of `index` stand for `dim`."""
    before, after = x.shape[: dim + 1], x.shape[dim + 1 :]
    return (
        x.reshape((*before, *[1] * (len(index.shape) - 1), *after)),
        index.reshape((*[1] * dim, *(index.shape or [1]), *[1] * len(after))),
    )


def _without_repeats(index: Term) -> Term:
    """An expanded index is read and checked once, and its lanes then move together."""
    shape = tuple(size if stride else 1 for size, stride in zip(index.shape, index.type.strides, strict=True))
    return index.view(shape, index.type.strides)


def _lies_within(index: Term, x: Term, but_for: int | None = None) -> bool:
    """torch's shape rule has checked this for sizes that vary, and made it a condition."""
    pairs = enumerate(zip(evaluate(index.shape), evaluate(x.shape), strict=False))
    return len(index.shape) == len(x.shape) and all(length <= size for dim, (length, size) in pairs if dim != but_for)


def _with_one_index(x: Term, indices: Sequence[Term | None]) -> tuple[Term, int, Term]:
    """A view of x in which the indexed dimensions are one, that dimension, and an index without negatives."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    first, last = min(given, default=0), max(given, default=-1)
    if len(given) != last + 1 - first or not given or not all(_is_indexable(x.shape, *pair) for pair in given.items()):
        raise Undecided("its indices are masks, or lie apart")
    if first == last:
        return x, first, _wrapped(given[first], x.shape[first])
    (shape, strides, *_), flat = x.type, None
    if any(strides[dim] != strides[dim + 1] * shape[dim + 1] for dim in range(first, last)):
        raise Undecided("the indexed dimensions have gaps")
    for dim, index in given.items():
        index = _checked(_wrapped(index.to(INT64), shape[dim]), shape[dim], "bad_index")
        flat = index if flat is None else flat * shape[dim] + index
    assert flat is not None
    shape = *shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]
    return x.view(shape, (*strides[:first], *strides[last:])), first, flat


def _results(call: Call, result: Term) -> Any:
    """An operator that writes its first argument also returns it, and that is no output of its node."""
    return (None, result) if call.node.writes else result


@decomposes("index_select")
def index_select(call: Call, x: Term, dim: int, index: Term) -> Any:
    if not _is_indexable(x.shape, dim, index):
        return NotImplemented
    dim %= len(x.shape)
    is_special = dim == 1 and x.type.strides == dense_strides(x.shape)  # ATen raises another error there
    return _gather(*_in_place_of(dim, x, index), dim, "bad_position" if is_special else "bad_index")


@decomposes("embedding")
def embedding(call: Call, weight: Term, index: Term, *options: Any) -> Any:
    return index_select(call, weight, 0, index)


@decomposes("index.Tensor")
def index(call: Call, x: Term, indices: Sequence[Term | None]) -> Any:
    x, dim, index = _with_one_index(x, indices)
    return _gather(*_in_place_of(dim, x, index), dim, "bad_index")


@decomposes("gather")
def gather(call: Call, x: Term, dim: int, index: Term, sparse_grad: bool) -> Any:
    if not _is_indexable(x.shape, dim, index) or not _lies_within(index, x, dim % len(x.shape)):
        return NotImplemented
    dim %= len(x.shape)
    shape = (*index.shape[:dim], x.shape[dim], *index.shape[dim + 1 :])
    return _gather(x.view(shape, x.type.strides), _without_repeats(index), dim, "bad_position")


def _one_in_each_row(call: Call, x: Term, dim: int, index: Term, source: Term | Number) -> Term | None:
    """Which elements are chosen, if the index has one for each row along `dim`, as in the gradient of a maximum."""
    if call.node.writes or not _is_indexable(x.shape, dim, index):  # in place, it touches far less than all of x
        return None
    rows = tuple(1 if axis in x.dims(dim) else size for axis, size in enumerate(x.shape))
    if index.shape != rows or (isinstance(source, Term) and (source.shape, source.dtype) != (rows, x.dtype)):
        return None
    positions = x.index(dim)
    return positions == _checked(index, x.shape[dim], "bad_position").to(positions.dtype)


def gather_as_sum(node: Node) -> list[Node] | None:
    """For one index in each row. It reads the whole row, which is free where that is being computed."""
    builder = Builder(node.origin, node.output.type.device)
    x, dim, index = node.with_inputs(lambda value: Term(builder, value)).args[:3]
    is_chosen = _one_in_each_row(Call(builder, node.output.type, node), x, dim, index, 0) if x.dtype.is_float else None
    if is_chosen is None:
        return None
    builder.define(node.output, builder.where(is_chosen, x, 0).sum(dim), is_only_result=True)
    return builder.nodes


@decomposes("scatter.src", "scatter.value")
def scatter(call: Call, x: Term, dim: int, index: Term, source: Term | Number) -> Any:
    is_chosen = _one_in_each_row(call, x, dim, index, source)
    if is_chosen is None or not (isinstance(source, Term) or fits(source, x.dtype)):
        return NotImplemented
    return call.builder.where(is_chosen, source, x)


@decomposes("scatter_add", "scatter_add_")
def scatter_add(call: Call, x: Term, dim: int, index: Term, source: Term) -> Any:
    if not _is_indexable(x.shape, dim, index) or x.dtype == BOOL:
        return NotImplemented
    if (is_chosen := _one_in_each_row(call, x, dim, index, source)) is not None:
        return call.builder.where(is_chosen, x + source, x)
    dim %= len(x.shape)
    if not _lies_within(index, x, dim) or not _lies_within(index, source):
        return NotImplemented
    addends = source.view(index.shape, source.type.strides)
    return _results(call, _scatter(x, _without_repeats(index), addends, dim, "bad_position"))


def _add_at(x: Term, dim: int, index: Term, addends: Term, error: str = "bad_index") -> Term:
    x, index = _in_place_of(dim, x, index)
    shape = broadcast_shapes([(*x.shape[:dim], 1, *x.shape[dim + 1 :]), index.shape])
    return _scatter(x, index, addends.expand(shape), dim, error)


@decomposes("index_add", "index_add_")
def index_add(call: Call, x: Term, dim: int, index: Term, source: Term, alpha: Number) -> Any:
    if not _is_indexable(x.shape, dim, index) or x.dtype == BOOL:
        return NotImplemented
    dim %= len(x.shape)
    if source.shape != (*x.shape[:dim], index.type.numel, *x.shape[dim + 1 :]):
        return NotImplemented
    return _results(call, _add_at(x, dim, index, source * alpha, "bad_position"))


@decomposes("index_put", "index_put_", "_index_put_impl_")
def index_put(call: Call, x: Term, indices: Sequence[Term | None], values: Term, accumulate: bool, *rest: Any) -> Any:
    if not accumulate or x.dtype == BOOL:
        return NotImplemented
    x, dim, index = _with_one_index(x, indices)
    if not index.shape or len(values.shape) >= len(x.shape) + len(index.shape):
        return NotImplemented
    return _results(call, _add_at(x, dim, index, values))


@decomposes("embedding_dense_backward")
def embedding_backward(call: Call, grad: Term, index: Term, rows: int, padding: int, scale_by_frequency: bool) -> Any:
    if scale_by_frequency or not (index.shape and _is_indexable(call.result.shape, 0, index)):
        return NotImplemented
    if not call.builder.target.has_atomics and grad.dtype != grad.dtype.computed_in:
        return NotImplemented
    if padding >= 0:
        grad = call.builder.where(index.reshape((*index.shape, 1)) != padding, grad, 0)
    return _add_at(call.builder.full(call.result.shape, 0, grad.dtype.computed_in), 0, index, grad)


def _bags_of(index: Term, offsets: Term) -> Term:
    """For each index, one less than the number of bags that start at or before it."""
    builder = index.builder
    none, ones = builder.full((index.shape[0] + 1,), 0, INT64), builder.full(offsets.shape, 1, INT64)
    starts = builder.emit("aten.index_add.default", (none.value, 0, offsets.value, ones.value), none.type)
    return builder.emit("aten.cumsum.default", (starts.value, 0), none.type).narrow(0, 0, index.shape[0]) - 1


@decomposes("_embedding_bag_backward")
def embedding_bag_backward(call: Call, grad: Term, index: Term, offsets: Term, *rest: Any) -> Any:
    """ATen sorts the indices first, which takes most of its time."""
    known_bags, sizes, _, rows, scale_by_frequency, mode, is_sparse, weights, padding = rest
    if call.builder.target.has_atomics or is_sparse or mode == BAG_MAX or len(index.shape) != 1 or grad.shape[0] == 1:
        return NotImplemented
    if grad.dtype != grad.dtype.computed_in:  # ATen rounds after each addition
        return NotImplemented
    count, bags = grad.shape[0], _bags_of(index, offsets)
    # Indices beyond a closing offset join the last bag. On the path that keeps no bags, ATen reads out of bounds.
    if known_bags.shape != (0,):
        bags = bags.apply("minimum", count - 1)
    if mode == BAG_MEAN:
        grad = grad * (1 / sizes.narrow(0, 0, count).reshape((count, 1)).apply("maximum", 1).to(grad.dtype))
    in_rows = call.builder.emit(prims.COPY, (grad.value,), grad.type._replace(strides=dense_strides(grad.shape)))
    shares = index_select(call, in_rows, 0, bags)
    if weights is not None:
        shares = shares * weights.reshape((*index.shape, 1))
    return embedding_backward(call, shares, index, rows, padding, scale_by_frequency)
