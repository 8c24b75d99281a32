"""The data-less tensors that a function is traced on."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.numbers import shown_to
from foregrad.errors import ForegradError
from foregrad.ir.sizes import Size
from foregrad.ir.types import FLOAT32, TensorType
from foregrad.symbolic import to_torch
from foregrad.tensor_types import to_torch_dtype

ESCAPED = (
    "This tensor is a placeholder without data. A compiled function gave it to native code or to another thread while "
    "it was being traced. Return the tensor instead, and hand it over outside."
)


class ViewCall(NamedTuple):
    """A view operator, or its in-place form, with the arguments that follow the tensor."""

    op: Callable[..., Any] | None  # None for a shape, strides and an offset from the tensor's first element
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad_enabled: bool
    position: int | None = None  # among the results, if there are several


class ViewKey:
    """For `Memory.viewed`. Autograd saves a view of a result inside that result's history, so a view that held its
    source would make a cycle through C++, which is never collected."""


def _giving_sizes(method: Callable[..., Any]) -> Any:
    """No function mode is on in the Python code of an operator or a subclass, or under `torch.autograd.grad`."""

    def give(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return shown_to(sys._getframe(1), method(tensor, *args, **kwargs))

    return give


class Placeholder(Tensor):
    """It has a real shape, strides and storage, so that views and autograd work on it, but no memory behind them."""

    view_key: ViewKey | None = None
    restrided = False  # its metadata was changed in place
    # The version at which it was taken as a view, and that at which it was last restrided.
    taken_at, restrided_at = 0, -1

    shape = property(_giving_sizes(vars(Tensor.__base__)["shape"].__get__))
    size, stride = _giving_sizes(Tensor.size), _giving_sizes(Tensor.stride)
    numel, nelement = _giving_sizes(Tensor.numel), _giving_sizes(Tensor.nelement)

    __torch_function__ = torch_compat.no_torch_function_override

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(kind is not cls for kind in types):
            return NotImplemented
        raise ForegradError(ESCAPED)

    def data_ptr(self) -> NoReturn:
        raise ForegradError(ESCAPED)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"<placeholder {self.dtype} {list(self.shape)}>"


def make_placeholder(type: TensorType, offset: Size = 0, requires_grad: bool = False) -> Placeholder:
    return torch_compat.make_wrapper(
        Placeholder,
        to_torch(type.shape),
        strides=to_torch(type.strides),
        storage_offset=to_torch(offset),
        dtype=to_torch_dtype(type.dtype),
        device=type.device,
        requires_grad=requires_grad,
    )


class _NotLeaf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, seed: Tensor, results: list[Tensor]) -> Tensor:
        return results.pop()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, None]:
        return None, None


def is_input_node(value: Any) -> bool:
    """Whether it is an autograd node that only stands in for the caller's."""
    return type(value).__name__ in ("_NotLeafBackward", "AccumulateGrad")


def with_history(tensor: Any) -> Any:
    """Makes the tensor a non-leaf that requires grad, so that autograd permits on it what it would on the real one."""
    with torch.enable_grad():
        return _NotLeaf.apply(make_placeholder(TensorType((), (), FLOAT32), requires_grad=True), [tensor])
