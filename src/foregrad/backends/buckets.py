"""Sends the small ones among a run of all-reduces as one message, if every rank is about to do the same.

Another rank may run eagerly, and then says nothing, or in a variant with another run. So each rank signs up in the
group's store, and makes the first all-reduce as eager would. Once that is done all ranks have come this far, so each
finds the same count of signatures.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from foregrad import torch_compat
from foregrad.passes.overlap import MAX_SMALL_BYTES, MIN_BUCKETED

_READER = 1 << 32  # a key counts its signatures below this, and above it those who have read them


class AllReduce:
    def __init__(self, tensor: Tensor, op: Any, group: Any) -> None:
        self.tensor, self.op = tensor, op
        self.group: Any = group or dist.group.WORLD
        self.work: Any = None
        self.piece: Tensor | None = None  # of the message that it travels in

    @property
    def kind(self) -> tuple[str, torch.dtype]:
        return getattr(self.op, "op", self.op).name, self.tensor.dtype

    @property
    def is_small(self) -> bool:
        return self.tensor.nbytes <= MAX_SMALL_BYTES and self.tensor.is_contiguous() and self.tensor.is_cpu

    def start(self) -> None:
        self.work = dist.all_reduce(self.tensor, self.op, self.group, async_op=True)

    def wait(self) -> None:
        if self.work is not None:  # which a rank outside the group gets
            self.work.wait()
        if self.piece is not None:
            self.tensor.view(-1).copy_(self.piece)


class Bucket:
    def __init__(self) -> None:
        self.members: list[AllReduce] = []

    def in_place(self, tensor: Tensor, op: Any, group: Any, async_op: bool) -> AllReduce:
        """Stands in for `torch.distributed.all_reduce`."""
        self.members.append(AllReduce(tensor, op, group))
        return self.members[-1]

    def on_copy(self, tensor: Tensor, op: str, group: Any) -> AllReduce:
        """Stands in for the functional collective."""
        copy = tensor.clone(memory_format=torch.contiguous_format)
        return self.in_place(copy, getattr(dist.ReduceOp, op.upper()), torch_compat.process_group(group), True)

    def start(self) -> None:
        (first, *others), self.members = self.members, []
        messages = defaultdict[Any, list[AllReduce]](list)
        for member in others:
            messages[member.kind if member.is_small else member].append(member)
        if max(map(len, messages.values())) < MIN_BUCKETED or not _can_ask(first, others):
            first.start()
        elif _all_agree(first, others):
            for members in messages.values():
                _start_as_one(members)
            return
        for member in others:
            member.start()


def _can_ask(first: AllReduce, others: Sequence[AllReduce]) -> bool:
    """On a GPU the host would have to wait for the device, and an empty all-reduce waits for nobody. With several
    groups, another rank may first need what this one would start only after waiting."""
    is_gloo = isinstance(first.group, dist.ProcessGroup) and "cpu:gloo" in dist.get_backend_config(first.group)
    is_one_group = all(member.group is first.group for member in others)
    return is_gloo and is_one_group and first.tensor.is_cpu and first.tensor.numel() > 0


def _all_agree(first: AllReduce, others: Sequence[AllReduce]) -> bool:
    """It makes the first all-reduce."""
    run = [(member.kind, member.tensor.numel(), member.is_small) for member in others]
    digest = hashlib.blake2b(repr(run).encode(), digest_size=12).hexdigest()
    key, store = f"foregrad/{torch_compat.collectives_so_far(first.group)}/{digest}", first.group.get_group_store()
    store.add(key, 1)
    first.start()
    first.work.wait()
    readers, signatures = divmod(store.add(key, _READER), _READER)
    if readers == signatures:
        store.delete_key(key)
    return bool(signatures == first.group.size())


def _start_as_one(members: Sequence[AllReduce]) -> None:
    if len(members) == 1:
        members[0].start()
        return
    whole = AllReduce(torch.cat([member.tensor.view(-1) for member in members]), members[0].op, members[0].group)
    whole.start()
    for member, piece in zip(members, whole.tensor.split([each.tensor.numel() for each in members]), strict=True):
        member.work, member.piece = whole.work, piece
