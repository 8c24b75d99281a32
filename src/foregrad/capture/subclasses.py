"""Tensor subclasses that follow `__tensor_flatten__`, called wrappers here.

Graphs see only the plain tensors inside, the parts. Autograd sees only the wrapper, as in eager. So a wrapper that is
an input stands in the list of inputs right after its parts, where it carries history and no data.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.ir.sizes import Undecided
from foregrad.ir.types import TensorType
from foregrad.symbolic import SYMBOLIC


@dataclass(frozen=True)
class Shell:
    """A wrapper without its parts."""

    kind: type
    inner: tuple[tuple[str, Shell | None], ...]  # by attribute; None for a plain tensor
    layout: Any  # a shape and strides, or None if they follow from the first tensor inside
    others: dict[str, Any] = field(hash=False)  # attributes that are no tensors, such as a device mesh
    context: Any = field(hash=False)

    @property
    def is_resizable(self) -> bool:
        """Whether it could hold parts of other sizes."""
        is_own = self.layout is None and not any(type(item) is torch.Size for item in _contents(self.context))
        return is_own and all(shell.is_resizable for _, shell in self.inner if shell)


class WrapperType(NamedTuple):
    shell: Shell
    parts: tuple[TensorType, ...]


def is_wrapper(tensor_or_class: Any) -> bool:
    return hasattr(tensor_or_class, "__tensor_flatten__")


def parts_of(tensor: Any) -> list[Tensor]:
    """A plain tensor is its own one part."""
    if not is_wrapper(tensor):
        return [tensor]
    torch_compat.finish_collective(tensor)
    attributes = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for item in attributes if isinstance(item, Tensor) for part in parts_of(item)]


def with_parts(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [item for tensor in tensors for item in ([*parts_of(tensor), tensor] if is_wrapper(tensor) else [tensor])]


def shell_of(tensor: Any) -> Shell | None:
    if not is_wrapper(tensor):
        return None
    names, context = tensor.__tensor_flatten__()
    attributes = {name: getattr(tensor, name) for name in names}
    inner = {name: attributes.pop(name) for name in names if isinstance(attributes[name], Tensor)}
    follows = tensor.is_nested or any(_layout(first) == _layout(tensor) for first in [*inner.values()][:1])
    layout = None if follows else _layout(tensor)
    if any(isinstance(item, SYMBOLIC) for item in _contents((layout, context))):
        raise Undecided(f"the sizes that a {type(tensor).__name__} stores")
    return Shell(
        type(tensor), tuple((name, shell_of(item)) for name, item in inner.items()), layout, attributes, context
    )


def put_together(shell: Shell | None, parts: Iterator[Tensor]) -> Tensor:
    if shell is None:
        return next(parts)
    inner = {name: put_together(inner_shell, parts) for name, inner_shell in shell.inner}
    shape, strides = shell.layout or _layout(next(iter(inner.values())))
    return shell.kind.__tensor_unflatten__(inner | shell.others, shell.context, shape, strides)  # type: ignore[attr-defined]


def _layout(tensor: Tensor) -> Any:
    return tensor.shape, tensor.stride()


def _contents(item: Any) -> Iterator[Any]:
    yield item
    if isinstance(item, tuple | list | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _contents(part)
