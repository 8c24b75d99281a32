"""`nn.Bilinear` and its gradients, for which ATen multiplies one slice of the weight at a time.

The operands are contracted in ATen's order, so that infinities spread alike.
"""

import math
from collections.abc import Sequence
from typing import Any

from foregrad.ir.sizes import Undecided, evaluate
from foregrad.operators.registry import Call, decomposes
from foregrad.operators.terms import Term

MAX_BYTES = 1 << 27  # of the first contraction, which ATen never holds whole
Labelled = tuple[Term, list[int]]  # with a label for each dimension


def _ordered(operand: Labelled, labels: Sequence[int]) -> Term:
    """A label that it lacks gets size 1."""
    x, own = operand
    shape, strides = ([items[own.index(at)] if at in own else 1 for at in labels] for items in x.type[:2])
    return x.view(tuple(shape), tuple(strides))


def _matrix(operand: Labelled, rows: list[int], columns: list[int]) -> Term:
    if rows and columns and operand[1] == columns + rows:  # it needs no copy
        return _matrix(operand, columns, rows).swapped()
    x = _ordered(operand, rows + columns)
    return x.reshape((math.prod(x.shape[: len(rows)]), math.prod(x.shape[len(rows) :])))


def _contracted(left: Labelled, right: Labelled, summed: list[int]) -> Labelled:
    sizes = {label: size for x, labels in (left, right) for label, size in zip(labels, x.shape, strict=True)}
    rows, columns = ([label for label in labels if label not in summed] for _, labels in (left, right))
    first, is_matmul = left[0], summed and {*summed} == {*left[1]} & {*right[1]}
    kept = rows + columns if is_matmul else sorted({*rows, *columns})
    if evaluate(math.prod(map(sizes.__getitem__, kept))) * first.dtype.itemsize > MAX_BYTES:
        raise Undecided("it would take too much memory")
    if is_matmul:
        result = _matrix(left, rows, summed).dot(_matrix(right, summed, columns))
    else:
        labels = sorted(sizes)
        result = _ordered(left, labels) * _ordered(right, labels)
        result = result.sum([*map(labels.index, summed)]) if summed else result
    return result.to(first.dtype).reshape([*map(sizes.__getitem__, kept)]), kept


@decomposes("_trilinear")
def trilinear(call: Call, *args: Any) -> Any:
    operands, missing, summed = args[:3], args[3:6], args[6]
    labels = [[label for label in range(4) if label not in absent] for absent in missing]
    pairs = list[Labelled](zip(operands, labels, strict=True))
    if sorted(map(len, (*missing, summed))) != [1, 2, 2, 2] or not {*summed} <= {0, 1, 2, 3}:
        return NotImplemented
    if any(len(x.shape) != len(own) or x.dtype != call.result.dtype or not x.dtype.is_float for x, own in pairs):
        return NotImplemented
    sizes = {pair for x, own in pairs for pair in zip(own, x.shape, strict=True)}
    if sorted(label for label, _ in sizes) != [0, 1, 2, 3]:  # ATen would broadcast
        return NotImplemented
    first = _contracted(pairs[0], pairs[1], [label for label in summed if label in missing[2]])
    last = _contracted(first, pairs[2], [label for label in summed if label not in missing[2]])
    return _ordered(last, sorted(last[1]))
