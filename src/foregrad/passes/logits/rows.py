"""Which rows of the logits a value has. A loss often takes only some, as in `logits[:, :-1]`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from foregrad.ir import prims
from foregrad.ir.sizes import Size, Undecided
from foregrad.ir.types import Shape, never_overlaps
from foregrad.operators.terms import Term


class Rows(NamedTuple):
    """All the rows, or a strided view of the parent's."""

    length: Any
    parent: Rows | None = None
    shape: Shape = ()
    strides: Shape = ()
    offset: Any = 0

    def select(self, dims: Iterable[tuple[Size, Size]], offset: Size) -> Rows:
        """`dims` has a size and a stride for each dimension, outermost first. No row may be taken twice."""
        joined: list[tuple[Size, Size]] = []
        for size, stride in (dim for dim in dims if dim[0] != 1):
            follows = joined and joined[-1][1] == size * stride
            joined.append((joined.pop()[0] * size if follows else size, stride))
        if (joined, offset) == ([(self.length, 1)], 0):
            return self
        if not never_overlaps(joined):
            raise Undecided("whether rows repeat")
        shape, strides = tuple(size for size, _ in joined), tuple(stride for _, stride in joined)
        return Rows(math.prod(shape), self, shape, strides, offset)

    def spread(self, column: Term) -> Term:
        """From a column with these rows to one with all of them, and zeros in the others."""
        if not self.parent:
            return column
        zeros = column.builder.full((self.parent.length, 1), 0, column.dtype)
        region = column.type._replace(shape=self.shape, strides=self.strides)
        args = zeros.value, column.reshape(self.shape).value, region, self.offset
        return self.parent.spread(column.builder.emit(prims.WRITE, args, zeros.type))

    def taken(self, column: Term) -> Term:
        """The reverse of `spread`."""
        if not self.parent:
            return column
        view = self.parent.taken(column).view(self.shape, self.strides, self.offset)
        return view.contiguous().reshape((self.length, 1))
