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
from foregrad.ir.types import TensorType, dense_strides
from foregrad.symbolic import SYMBOLIC


class Scaled(NamedTuple):
    """A contiguous layout whose sizes are multiples of those of the first tensor inside, as for equal shards."""

    factors: tuple[int, ...]

    def around(self, first: Tensor) -> Any:
        shape = torch.Size([size * factor for size, factor in zip(first.shape, self.factors, strict=True)])
        return shape, dense_strides(shape)


@dataclass(frozen=True)
class Shell:
    """A wrapper without its parts."""

    kind: type
    inner: tuple[tuple[str, Shell | None], ...]  # by attribute; None for a plain tensor
    layout: Any  # `Scaled`, a shape and strides, or None if they are those of the first tensor inside
    others: dict[str, Any] = field(hash=False)  # attributes that are no tensors, such as a device mesh
    context: Any = field(hash=False)

    @property
    def is_resizable(self) -> bool:
        """Whether it could hold parts of other sizes."""
        has_sizes = any(type(item) is torch.Size for item in _contents((self.layout, self.context)))
        return not has_sizes and all(shell.is_resizable for _, shell in self.inner if shell)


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
    context = torch_compat.without_unused_sizes(tensor, context)
    attributes = {name: getattr(tensor, name) for name in names}
    inner = {name: attributes.pop(name) for name in names if isinstance(attributes[name], Tensor)}
    layout = None if tensor.is_nested else _layout_beside(tensor, next(iter(inner.values()), None))
    if any(isinstance(item, SYMBOLIC) for item in _contents(context)):
        raise Undecided(f"the sizes that a {type(tensor).__name__} stores")
    return Shell(
        type(tensor), tuple((name, shell_of(item)) for name, item in inner.items()), layout, attributes, context
    )


def put_together(shell: Shell | None, parts: Iterator[Tensor]) -> Tensor:
    if shell is None:
        return next(parts)
    inner = {name: put_together(inner_shell, parts) for name, inner_shell in shell.inner}
    first: Any = next(iter(inner.values()), None)
    shape, strides = shell.layout.around(first) if type(shell.layout) is Scaled else shell.layout or _layout(first)
    return shell.kind.__tensor_unflatten__(inner | shell.others, shell.context, shape, strides)  # type: ignore[attr-defined]


def _layout(tensor: Tensor) -> Any:
    return tensor.shape, tensor.stride()


def _layout_beside(wrapper: Tensor, first: Tensor | None) -> Any:
    """Sizes that do not follow from those of the first tensor inside cannot vary."""
    shape, strides = layout = _layout(wrapper)
    if first is not None and _layout(first) == layout:
        return None
    if first is not None and first.dim() == len(shape) and 0 not in (*shape, *first.shape):
        scaled = Scaled(tuple(int(size // inner) for size, inner in zip(shape, first.shape, strict=True)))
        if scaled.around(first) == layout:
            return scaled
    return torch.Size(map(int, shape)), tuple(map(int, strides))


def _contents(item: Any) -> Iterator[Any]:
    yield item
    if isinstance(item, tuple | list | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _contents(part)
