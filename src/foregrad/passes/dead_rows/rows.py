"""Rows, which are runs along the last dimension, and the ways in which a graph selects some of them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import BOOL, INT64, Shape, dense_strides, never_overlaps
from foregrad.operators.matmuls import ADDMM, MM
from foregrad.operators.terms import Builder, Term
from foregrad.passes.provenance import Place, Provenance


class Sliced(NamedTuple):
    """A view, counted in rows."""

    shape: Shape
    strides: Shape
    offset: Any


class Indexed(NamedTuple):
    shape: Shape  # of all rows
    indices: tuple[Place, ...]


class Labelled(NamedTuple):
    labels: Place
    ignored: int


Selection = Sliced | Indexed | Labelled


def has_all_rows(place: Place) -> bool:
    """Of its root, and in their order. It may repeat a single column."""
    whole, (_, offset, shape, strides) = place.root.type, place
    if not (shape and whole.shape and whole.numel) or offset != 0:
        return False
    if math.prod(shape[:-1]) != math.prod(whole.shape[:-1]):
        return False
    width = whole.shape[-1]
    steps = zip(shape[:-1], strides, dense_strides((*shape[:-1], width)), strict=False)
    has_columns = strides[-1] == 0 if width == 1 else (shape[-1], strides[-1]) == (width, 1)
    is_dense = whole.same_layout(whole._replace(strides=dense_strides(whole.shape)))
    return is_dense and has_columns and all(size == 1 or a == b for size, a, b in steps)


def row_operands(node: Node) -> Sequence[Value]:
    """Of a row-wise operator, those of which each row of the result takes one row."""
    if node.op in (MM, ADDMM):
        return node.args[-2:-1] if node.inputs.count(node.args[-2]) == 1 else ()
    return [value for value in node.inputs if value.type.shape[:-1] == node.results[0].type.shape[:-1]]


def sliced(place: Place) -> Sliced | None:
    """If it takes whole rows of its root, and at most half of them."""
    whole, (_, offset, shape, strides) = place.root.type, place
    if not (shape and whole.shape and whole.numel) or (shape[-1], strides[-1]) != (width := whole.shape[-1], 1):
        return None
    dims = [(size, stride) for size, stride in zip(shape[:-1], strides[:-1], strict=True) if size != 1]
    if any(step % width != 0 for step in (offset, *strides[:-1])) or not never_overlaps(dims):
        return None
    rows = Sliced(tuple(size for size, _ in dims), tuple(stride // width for _, stride in dims), offset // width)
    return rows if 0 < 2 * evaluate(math.prod(shape)) <= evaluate(whole.numel) else None


def indexed(node: Node, places: Provenance) -> Indexed | None:
    """By `index` or `index_put`."""
    shape, indices = node.args[0].type.shape, node.args[1]
    if len(indices) < len(shape) and all(index and index.type.dtype.itemsize >= 4 for index in indices):
        return Indexed(shape[:-1], tuple(map(places.place_of, indices)))
    return None


def labelled(scores: Value, labels: Value, ignored: Any, places: Provenance) -> Labelled | None:
    """By `nll_loss` or its backward."""
    is_plain = len(scores.type.shape) == 2 and type(ignored) is int and labels.type.dtype == INT64
    return Labelled(places.place_of(labels), ignored) if is_plain else None


def as_column(selection: Selection, rows: Any, builder: Builder) -> Term:
    """True in the selected rows."""

    def term(place: Place) -> Term:
        return Term(builder, place.root).view(place.shape, place.strides, place.offset)

    if isinstance(selection, Labelled):
        return (term(selection.labels) != selection.ignored).reshape((rows, 1))
    if isinstance(selection, Indexed):
        none = builder.full(selection.shape, False, BOOL)
        args = none.value, tuple(term(index).value for index in selection.indices), builder.full((), True, BOOL).value
        return builder.emit("aten.index_put.default", args, none.type).reshape((rows, 1))
    none, chosen = builder.full((rows, 1), False, BOOL), builder.full(selection.shape, True, BOOL)
    region = chosen.type._replace(strides=selection.strides)
    return builder.emit(prims.WRITE, (none.value, chosen.value, region, selection.offset), none.type)
