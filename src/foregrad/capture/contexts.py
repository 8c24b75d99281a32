"""What a custom Function's `ctx` and a hook's closure hold, across the recordings of a backward.

Each recording must start from what the forward left there. A backward may drop what it has used, which is put back. One
that changes it would do something else when it runs again, as no program does.
"""

import contextlib
import itertools
import operator
import types
from collections.abc import Collection, Iterator
from typing import Any

from torch.utils.hooks import RemovableHandle

from foregrad import torch_compat
from foregrad.capture.saves import hooks_on
from foregrad.capture.tracer import Tracer
from foregrad.errors import EagerOnly

_DEPTH = 3
_CHANGES = "changes what a ctx or a hook's closure holds, in its backward.", "Use a local variable there."


@contextlib.contextmanager
def keeping_contexts(tracer: Tracer, nodes: Collection[Any]) -> Iterator[None]:
    tables = [(vars(node), {**vars(node)}) for node in nodes if torch_compat.is_python_node(node)]
    held = [*itertools.chain(*(before.values() for _, before in tables), *map(hooks_on, nodes))]
    contents = [*_contents(held, _DEPTH)]
    try:
        yield
        pairs = ((table.get(name), old) for table, before in tables for name, old in before.items())
        is_replaced = any(new is not old and new is not None for new, old in pairs)
        now = [*_contents(held, _DEPTH)]
        if is_replaced or len(now) != len(contents) or not all(map(operator.is_, now, contents)):
            raise tracer.refuse(*_CHANGES, EagerOnly)
    finally:
        for table, before in tables:
            table.clear()
            table.update(before)


def _contents(values: Any, depth: int) -> Iterator[Any]:
    for value in values:
        yield value
        if depth:
            yield from _contents(_parts(value), depth - 1)


def _parts(value: Any) -> list[Any]:
    if type(value) in (list, tuple, set, dict):
        return [*value.values()] if type(value) is dict else [*value]
    if type(value) is RemovableHandle:
        return [value.id in (value.hooks_dict_ref() or ())]
    parts = []
    for cell in value.__closure__ or () if type(value) is types.FunctionType else ():
        with contextlib.suppress(ValueError):  # it is empty
            parts.append(cell.cell_contents)
    return parts
