"""Runs a loop's body, which is a program of its own. ir/prims.py says what each loop computes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.backends.support import duplicate
from foregrad.device_types import is_capturing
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
    height: int | None,
) -> list[Tensor]:
    first_total = len(types) - total_count
    takes_all = live is None or is_capturing()  # which forbids waiting for the count
    rows = torch.arange(len(matrices[0]), device=types[0].device) if takes_all else live.nonzero()[:, 0]  # type: ignore[union-attr]
    results = [*map(allocate, types if height or not len(rows) else types[:first_total])]
    for result in results[first_total if takes_all else 0 :]:
        result.zero_()
    for tile in rows.tensor_split(-(-len(rows) // (height or len(rows)))) if len(rows) else ():
        inputs = [*(matrix.index_select(0, tile) for matrix in matrices), *shared, *results[first_total:]]
        del results[first_total:]  # so that the body may add to them in place
        results += body(inputs, {**(sizes or {}), symbol: len(tile)})
        for position in range(first_total):
            results[position].index_copy_(0, tile, results.pop(first_total))
    return results


def while_loop(
    body: Body, sizes: Values, types: Any, goes_on: Tensor, carries: list[Tensor], shared: Sequence[Tensor]
) -> list[Tensor]:
    trips = 0
    while goes_on:
        (*carries, goes_on), trips = body([*carries, *shared], sizes), trips + 1
    return [*(carries if trips else map(duplicate, carries)), torch.tensor(trips, device=goes_on.device)]


def scan(
    body: Body,
    sizes: Values,
    types: Sequence[TensorType | None],
    length: int,
    is_reversed: bool,
    carries: list[Tensor],
    sequences: Sequence[Tensor],
    shared: Sequence[Tensor],
) -> list[Any]:
    """The body is also given the places of its results in their stacks, and stores there those that it can."""
    count = len(carries)
    outputs: list[Any] = [type and allocate(type) for type in types]
    lasts, histories = outputs[:count], outputs[count : 2 * count]
    _copy([history if history is None else history[-is_reversed] for history in histories], carries)
    stacked = [position for position, stack in enumerate(outputs[count:]) if stack is not None]
    elements = [sequence.unbind() for sequence in sequences]
    stacks = [outputs[count + at].unbind()[at < count and not is_reversed :] for at in stacked]
    for time in range(length)[:: -1 if is_reversed else 1]:
        places = [stack[time] for stack in stacks]
        results = body([*carries, *[each[time] for each in elements], *shared, *places], sizes)
        _copy(places, [results[position] for position in stacked])
        carries = results[:count]
    _copy(lasts, carries)
    return outputs


def _copy(places: Sequence[Tensor | None], tensors: Sequence[Tensor]) -> None:
    if pairs := [(to, new) for to, new in zip(places, tensors, strict=True) if to is not None and to is not new]:
        torch_compat.copy_all([to for to, _ in pairs], [new for _, new in pairs])
