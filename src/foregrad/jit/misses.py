"""Puts into words why no variant serves a call."""

import reprlib
from collections.abc import Mapping, Sequence

from torch import Tensor

from foregrad.jit.variant import Variant
from foregrad.runtime import trees
from foregrad.runtime.guards import GlobalState
from foregrad.state.guard import Call

Key = tuple[trees.Tree | None, GlobalState]  # the first is of the arguments


def reason_to_compile(variants: Mapping[Key, Sequence[Variant]], key: Key, tensors: list[Tensor], call: Call) -> str:
    """It compares with the latest of the variants that come closest. There must be one."""
    for variant in [variant for variant in variants.get(key, ()) if not variant.shapes][:1]:
        if (everything := variant.inputs(tensors, call)) is not None:
            return variant.guard.objection(everything)
        if variant.state and variant.state.fetch(tensors, call) is None:
            return variant.state.objection(tensors, call)
        return "a tensor subclass has another structure"
    arguments, state = max(reversed([*variants]), key=lambda other: other[0] == key[0])
    if arguments == key[0]:
        return f"{' and '.join(state.changes_in(key[1])) or 'a branch on data'} changed"
    if arguments and key[0] and arguments.spec == key[0].spec:
        for before, now in zip(arguments.flat_leaves(), key[0].flat_leaves(), strict=False):
            if before and now and before != now:
                return f"an argument is {reprlib.repr(now.value)}, where it was {reprlib.repr(before.value)}"
    return "the arguments have another structure"
