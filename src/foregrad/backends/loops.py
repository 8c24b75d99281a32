"""Runs a loop's body, which is a program of its own. ir/prims.py says what each loop computes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from foregrad.ir.sizes import Values
from foregrad.ir.types import TensorType
from foregrad.tensor_types import allocate

Body = Callable[[list[Tensor], Values], list[Tensor]]


def map_rows(
    body: Body,
    sizes: Values,
    types: Sequence[TensorType],
    live: Tensor | None,
    matrices: Sequence[Tensor],
    shared: Sequence[Tensor],
    total_count: int,
    symbol: str,
    height: int,
) -> list[Tensor]:
    results = [allocate(type).zero_() for type in types]
    first_total = len(results) - total_count
    rows = torch.arange(len(matrices[0]), device=types[0].device) if live is None else live.nonzero()[:, 0]
    for tile in rows.tensor_split(-(-len(rows) // height)) if len(rows) else ():
        inputs = [*(matrix.index_select(0, tile) for matrix in matrices), *shared, *results[first_total:]]
        del results[first_total:]  # so that the body may add to them in place
        results += body(inputs, {**(sizes or {}), symbol: len(tile)})
        for position in range(first_total):
            results[position].index_copy_(0, tile, results.pop(first_total))
    return results
