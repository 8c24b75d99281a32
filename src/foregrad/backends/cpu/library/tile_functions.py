"""The kernels that attention calls on a tile: for a computed mask, and for changes of the scores and their gradient.

See native/c/attention_formula.h.
"""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foregrad.ir.graph import Graph, Node, Value
from foregrad.ir.loop_nest import Access, Nest
from foregrad.ir.row_loops import Loops
from foregrad.ir.schedule import Kernel
from foregrad.ir.types import DType, broadcast_strides
from foregrad.operators.attention import CHANGES
from foregrad.passes.fuse import member_of
from foregrad.passes.tile_functions import BLOCK

TERMS = 9  # of an argument: a constant, and factors for the four indices, the tile's two sizes and two addresses
_TARGET, _SCORES = (0, 0, 0, 0, 0, 0, 1, 0), (0, 0, 0, 0, 0, 0, 0, 1)


class ComputedMask(NamedTuple):
    """As passes/masks/subgraph.py gives it."""

    body: Graph
    vectors: tuple[Value, ...]
    lowest: Value
    highest: Value

    @property
    def dtype(self) -> DType:
        return self.body.outputs[0].type.dtype


class TileKernel(NamedTuple):
    kernel: Kernel
    in_place: Mapping[Value, Value]
    sizes: Sequence[Any]  # the symbols for the numbers of queries and keys
    sources: Mapping[Value, tuple[Value | None, Sequence[Any]]]  # each buffer's tensor, and its terms but the constant


def tile_kernels(call: Node) -> Iterator[TileKernel]:
    if "formula" in call.kwargs:
        body, vectors, *_ = call.kwargs["formula"]
        yield _tile_kernel(body, [], vectors)
    for given, (body, operands, _) in zip(([_TARGET], [_SCORES, _TARGET]), call.kwargs.get(CHANGES, ()), strict=False):
        yield _tile_kernel(body, given, operands)


def _tile_kernel(body: Graph, tiles: Sequence[Sequence[int]], operands: Sequence[Value]) -> TileKernel:
    """A mask has a row for each query. Scores have one for each key, and are changed where they lie."""
    (result,), tensors = body.outputs, dict(zip(body.inputs[len(tiles) :], operands, strict=True))
    steps = {part: broadcast_strides(tensor.type, tensor.type.shape) for part, tensor in tensors.items()}
    sources: dict[Value, Any] = {part: (None, terms) for part, terms in zip(body.inputs, tiles, strict=False)}
    sources[result] = None, _TARGET
    strides: dict[Any, Any] = {part: (1, BLOCK) for part in sources if tiles} | {
        part: steps[part][2:] for part in tensors
    }
    for part, tensor in tensors.items():
        sources[part] = tensor, (*(step * tensor.type.dtype.itemsize for step in steps[part]), 0, 0, 0, 0)

    def placed(item: Any) -> Any:
        return item._replace(strides=strides.get(item.buffer, item.strides)[order]) if type(item) is Access else item

    sizes, order = result.type.shape, slice(None, None, -1 if tiles else 1)
    members = [member_of(node, sizes) for node in body.nodes]
    members = [m._replace(operands=tuple(map(placed, m.operands)), result=placed(m.result)) for m in members]
    kernel = Kernel(Nest(sizes[order], tuple(members)), Loops(0b10, 1, False), frozenset(body.outputs))
    return TileKernel(kernel, {result: body.inputs[len(tiles) - 1]} if tiles else {}, sizes, sources)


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
