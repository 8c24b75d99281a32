"""The kernel that attention calls for a tile of a computed mask. See native/c/attention_formula.h."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foregrad.ir.graph import Graph, Value
from foregrad.ir.loop_nest import Nest
from foregrad.ir.row_loops import Loops
from foregrad.ir.schedule import Kernel
from foregrad.ir.types import DType, broadcast_strides
from foregrad.passes.fuse import member_of

TERMS = 8  # of an argument: a constant, and factors for the four indices, the tile's two sizes and its address


class ComputedMask(NamedTuple):
    """As passes/masks/subgraph.py gives it."""

    body: Graph
    vectors: tuple[Value, ...]
    lowest: Value
    highest: Value

    @property
    def dtype(self) -> DType:
        return self.body.outputs[0].type.dtype

    @property
    def kernel(self) -> Kernel:
        sizes = self.body.outputs[0].type.shape
        members = tuple(member_of(node, sizes) for node in self.body.nodes)
        return Kernel(Nest(sizes, members), Loops(0b10, 1, False), frozenset(self.body.outputs))

    def source_of(self, buffer: Value) -> tuple[Value | None, Sequence[Any]]:
        """For one of the kernel's pointers: the vector that it lies in, and all its terms but the constant."""
        if buffer not in self.body.inputs:
            return None, (0, 0, 0, 0, 0, 0, 1)
        vector = self.vectors[self.body.inputs.index(buffer)]
        steps = (stride * vector.type.dtype.itemsize for stride in broadcast_strides(vector.type, vector.type.shape))
        return vector, (*steps, 0, 0, 0)


def whole_mask(program: Sequence[int], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """For ATen. `program` is the part of a call's arguments that describes the kernel."""
    table, count, *terms = program
    kernel = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
        (ctypes.c_int64 * 2).from_address(table)[1]
    )
    mask = torch.empty(tuple(shape), dtype=dtype, device="cpu")
    for index, matrix in enumerate(mask.flatten(0, 1)):
        given = 1, *divmod(index, shape[1]), 0, 0, *shape[2:], matrix.data_ptr()
        words = (sum(a * b for a, b in zip(given, terms[TERMS * at :], strict=False)) for at in range(count))
        kernel(None, 1, (ctypes.c_int64 * count)(*words))
    return mask
