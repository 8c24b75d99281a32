"""A view of a root, and a write through one, in ATen's functional operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.placeholder import ViewCall
from foregrad.ir.types import TensorType

aten = torch.ops.aten
_RESHAPES = frozenset(["view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"])
_LAZY = frozenset(["_conj", "_neg_view", "detach"])  # they do not move an element, and a root holds no lazy bits


class Views:
    def __init__(self, number: Callable[[Any], Any]) -> None:
        self.number = number
        self.taken: dict[tuple[int, int], Any] = {}

    def chain(self, root: Tensor, calls: Sequence[ViewCall]) -> list[Tensor]:
        """The root, and the result of each call in turn."""
        links = [root]
        for call in calls:
            key = id(links[-1]), id(call.kwargs)  # the pieces of one split share their call
            if key not in self.taken:
                op: Any = call.op
                self.taken[key] = (
                    links[-1] if _name(call) in _LAZY else op(links[-1], *self.number(call.args), **call.kwargs)
                )
            links.append(self.taken[key] if call.position is None else self.taken[key][call.position])
        return links

    def written(self, root: Tensor, calls: Sequence[ViewCall], contents: Tensor) -> Tensor | None:
        """The root with new contents in the view that the calls take. None if one has no inverse."""
        for parent, call in reversed([*zip(self.chain(root, calls[:-1]), calls, strict=False)]):
            given = torch_compat.bind(str(call.op), (parent, *self.number(call.args)), call.kwargs)
            if (contents := _undo(call, parent, contents, given)) is None:  # type: ignore[assignment]
                return None
        return contents


def _name(call: Any) -> str:
    return call.op.overloadpacket.__name__


def _undo(call: Any, parent: Tensor, part: Tensor, given: dict[str, Any]) -> Tensor | None:
    name, rest = _name(call).removeprefix("unsafe_"), [*given.values()][1:]
    if name in _LAZY or name == "alias":
        return part
    if name in _RESHAPES:
        return part.reshape(parent.shape) if part.dtype == parent.dtype else None
    if name in ("t", "transpose"):
        return call.op(part, *rest)
    if name == "permute":
        return part.permute(sorted(range(part.dim()), key=lambda dim: given["dims"][dim] % part.dim()))
    if name in ("slice", "select", "diagonal"):
        return getattr(aten, f"{name}_scatter").default(parent, part, *rest)
    if name == "unbind":
        return aten.select_scatter.default(parent, part, given["dim"], call.position)
    if name in ("split", "split_with_sizes"):
        start = rest[0] * call.position if name == "split" else sum(rest[0][: call.position])
        return aten.slice_scatter.default(parent, part, given["dim"], start, start + part.shape[given["dim"]])
    return None


def laid_out(tensor: Tensor, type: TensorType, dtype: torch.dtype) -> Tensor:
    """A copy with the type's strides, which starts its own storage. The type's sizes are torch's."""
    blank = aten.empty_strided.default(type.shape, type.strides, dtype=dtype, device=torch.device(type.device))
    return aten.copy.default(blank, tensor)
