"""Fuses the pointwise kernel that follows a matmul into it, as with an activation.

The kernel is generated for a tile of any size, and the matmul calls it on each tile that it finishes, while that is
still in cache. So the matmul is built once for a machine, and every dtype and every size that it takes can be fused.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from foregrad.backends.cpu.library.matmul import TileFunction, is_matmul, tile_sizes
from foregrad.ir.graph import Value
from foregrad.ir.loop_nest import Access, Nest, as_matrix
from foregrad.ir.row_loops import Loops
from foregrad.ir.schedule import Kernel, LibraryCall, Schedule
from foregrad.ir.sizes import Size, evaluate
from foregrad.passes.epilogues import with_epilogues

MIN_COLUMNS = 16  # shorter rows leave too many lanes idle
MIN_K, FEW_ELEMENTS = 16, 8192  # a matmul with a smaller K takes fewer threads than its epilogue would


def fuse_epilogues(schedule: Schedule, updates: Mapping[int, Value]) -> Schedule:
    return with_epilogues(schedule, updates, is_matmul, _fused)


def _fused(matmul: Any, kernel: Kernel, users: Counter[Value]) -> LibraryCall | None:
    if len(kernel.stored) != 1:
        return None
    unfused, (result,), given = matmul.output, kernel.stored, matmul.kwargs
    rows, columns = given["rows"], given["columns"]
    strides_of_rows = 0 if rows == 1 else columns, 1
    if given["a"] is None or given["count"] != 1 or given["c_strides"][1:] not in (strides_of_rows, (columns, 1)):
        return None
    if evaluate(columns) < MIN_COLUMNS or (evaluate(given["k"]) < MIN_K and evaluate(rows * columns) > FEW_ELEMENTS):
        return None
    if not (nest := as_matrix(kernel.nest, rows, columns)) or unfused not in nest.reads:
        return None
    identity, stored = Access(unfused, unfused.type.dtype, 0, strides_of_rows), _stored(nest, result)
    accesses = [stored, *(item for member in nest.members for item in member.accesses if item.buffer in nest.reads)]
    strides: dict[Any, tuple[Size, ...]] = {}
    for access in accesses:
        size = access.dtype.itemsize
        byte_strides = (0, *(stride * size for stride in access.strides))
        is_consistent = strides.setdefault((access.buffer, access.offset * size), byte_strides) == byte_strides
        if not is_consistent or access.strides[1] not in (0, 1):
            return None
        if access.buffer is unfused and access != identity:
            return None
    if stored._replace(buffer=unfused, dtype=identity.dtype) != identity or result.type.numel != unfused.type.numel:
        return None
    overwrites = users[unfused] == 2 and stored.dtype == identity.dtype
    tile = Kernel(nest._replace(sizes=(sizes := tile_sizes(rows, columns))), Loops(0b10, 1, False), kernel.stored)
    numbers = {sizes[0]: (0, 1, 0), sizes[1]: (0, 0, 1)}
    # It may store over the matmul's result, which then needs no memory of its own.
    function = TileFunction(tile, strides, numbers, {result: unfused} if overwrites else {})
    return replace(
        matmul,
        kwargs={**given, "has_epilogue": 1, "epilogue_reads": tuple(nest.reads - {unfused})},
        outputs=(result,) if overwrites else (unfused, result),
        parts=(tile,),
        details=(*(matmul.details or ()), function),
    )


def _stored(nest: Nest, result: Value) -> Access:
    return next(member.result for member in nest.members if member.result.buffer is result)
