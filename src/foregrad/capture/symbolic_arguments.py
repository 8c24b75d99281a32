"""Functions whose argument parsers in torch would make a constant of a symbolic number, as operators that keep it.

Each gives NotImplemented for a call that has no such number, or that is not of the plain form.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_NUMBERS = (torch.SymInt, torch.SymFloat)


def _tensor(data: Any = None, /, dtype: Any = None, device: Any = None, **others: Any) -> Any:
    is_flat = isinstance(data, list | tuple)
    kinds = {*map(type, data if is_flat else [data])}
    if others or kinds.isdisjoint(_NUMBERS) or not kinds <= {int, float, *_NUMBERS}:
        return NotImplemented
    dtype = dtype or (torch.int64 if kinds <= {int, torch.SymInt} else torch.get_default_dtype())
    parts = [torch.scalar_tensor(number, dtype=dtype, device=device) for number in (data if is_flat else [data])]
    return torch.stack(parts) if is_flat else parts[0]


def _new_tensor(like: Tensor, data: Any = None, /, dtype: Any = None, device: Any = None, **others: Any) -> Any:
    return _tensor(data, dtype or like.dtype, like.device if device is None else device, **others)


def _select(tensor: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...]] | None:
    """Applies the symbolic integers of a basic index, and gives the rest of it too."""
    entries = [*index] if type(index) is tuple else [index]
    kinds = [*map(type, entries)]
    if torch.SymInt not in kinds or not {*kinds} <= {torch.SymInt, int, slice, type(None), type(...)}:
        return None
    widths = [int(entry is not None and entry is not ...) for entry in entries]
    if sum(widths) > tensor.dim() or kinds.count(type(...)) > 1 or tensor.is_nested:
        return None
    if type(...) in kinds:
        widths[kinds.index(type(...))] = tensor.dim() - sum(widths)
    for position in reversed(range(len(entries))):
        if kinds[position] is torch.SymInt:
            dim, at = sum(widths[:position]), entries.pop(position)
            if not -tensor.size(dim) <= at < tensor.size(dim):
                return None
            tensor = tensor.select(dim, at)
    return tensor, tuple(entries)


def _get_item(tensor: Tensor, index: Any) -> Any:
    if not (selected := _select(tensor, index)):
        return NotImplemented
    return selected[0][selected[1]] if selected[1] else selected[0]


def _set_item(tensor: Tensor, index: Any, value: Any) -> Any:
    if not (selected := _select(tensor, index)):
        return NotImplemented
    return selected[0].__setitem__(selected[1] or ..., value)


KEEP_SYMBOLS: dict[Any, Callable[..., Any]] = {
    torch.tensor: _tensor,
    torch.as_tensor: _tensor,
    Tensor.new_tensor: _new_tensor,
    Tensor.__getitem__: _get_item,
    Tensor.__setitem__: _set_item,
}
