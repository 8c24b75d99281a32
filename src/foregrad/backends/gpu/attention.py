"""Attention as a call of Triton's kernels, and the same on ATen for the first-call check.

The statistics of ATen's kernels differ by kernel and maker, so ours never stands in for half of a forward and backward
pair. capture/attention_masks.py spells the call out instead.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad.backends import reference
from foregrad.backends.gpu.devices import is_ours
from foregrad.ir.graph import Node, formulas_in
from foregrad.ir.schedule import Call, LibraryCall
from foregrad.operators.attention import BACKWARD, CHANGES, FORWARD
from foregrad.passes.tile_functions import numbers_in

MIN_SCORES = 1 << 20  # in one head. Fewer are cheap to store, and to mask in torch's kernels
MAX_HEAD_SIZE = 128  # wider tiles outgrow the shared memory of most GPUs


def with_attention(call: Call) -> Call:
    if not (type(call) is Node and call.op in (FORWARD, BACKWARD) and is_ours(call.args[0].type.device)):
        return call
    changes, mask = call.kwargs.get(CHANGES, ()), call.args[3]
    bodies = [part[0] for part in (mask, *changes) if type(part) is tuple]
    # Those in subgraphs are listed, since a replay must know that they vary.
    kwargs = {"args": call.args, CHANGES: changes, "numbers": (*formulas_in((*map(numbers_in, bodies),)),)}
    name = "attention_forward" if call.op == FORWARD else "attention_backward"
    return LibraryCall(name, (), call.outputs, call.origin, kwargs)


class AttentionReference:
    """Like nest_reference.py's. It takes one head at a time, to store few scores."""

    def __init__(self, wanted: Sequence[int], args: Sequence[Any], changes: Sequence[Any]) -> None:
        self.wanted, self.args, self.changes, self.device = wanted, args, changes, args[0].device

    def places(self, tensors: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
        return enumerate(tensors)

    def stores(self, disturb: Callable[[Tensor], Tensor] = Tensor.detach, is_precise: bool = False) -> Iterator[Tensor]:
        heads, parts = self.args[0].shape[:2], list[list[Tensor]]()
        for position in itertools.product(*map(range, heads)):
            args, changes = _of_head([self.args, self.changes], position)
            args[:3] = (x.double() if is_precise else disturb(x) if x.dtype == torch.float32 else x for x in args[:3])
            results = reference.attention(args, changes)
            parts.append([disturb(results[at]) for at in self.wanted])
        return (torch.cat(part).flatten(0, 1).unflatten(0, heads) for part in zip(*parts, strict=True))


def _of_head(item: Any, position: tuple[int, ...]) -> Any:
    if isinstance(item, list):
        return [_of_head(part, position) for part in item]
    if isinstance(item, Tensor):
        for dim, at in zip((-4, -3), position, strict=True):
            item = item.narrow(dim, at, 1) if item.dim() >= -dim and item.shape[dim] > 1 else item
    return item
