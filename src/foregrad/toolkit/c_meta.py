"""Runs a C operator's meta function for meta and fake tensors, so that calls to it can be traced."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.ir.types import dense_strides
from foregrad.toolkit.boxed import Kernel
from foregrad.torch_compat import dispatcher


def meta_kernel(op: torch_compat.Operator, kernel: Kernel) -> Callable[..., Any]:
    """The C runtime stops before the kernel when its tensors are meta tensors. It takes only constant sizes."""
    names = [argument.name for argument in kernel.schema.arguments]
    positional = [argument.name for argument in kernel.schema.arguments if not argument.kwarg_only]

    def infer(given: dict[str, Any]) -> Any:
        args = [given.pop(name) for name in positional if name in given]
        return dispatcher.call_cpu_kernel(op, *args, **given)

    def meta(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        tensors = {name: given[name] for name in names if isinstance(given.get(name), Tensor)}
        if kernel.is_pointwise and not kernel.written and any(map(torch_compat.has_symbolic_sizes, tensors.values())):
            ones = {name: _empty([1] * item.ndim, [1] * item.ndim, item.dtype) for name, item in tensors.items()}
            return _broadcast(tensors.values(), infer(given | ones).dtype)
        # Taking a symbolic size as an int specialises the trace on it.
        made = {
            id(item): _empty(map(int, item.shape), map(int, item.stride()), item.dtype) for item in tensors.values()
        }
        static = {name: made[id(item)] for name, item in tensors.items()}
        results = infer(given | static)
        for name in (names[index] for index in kernel.written):
            if tensors[name].shape != static[name].shape:
                tensors[name].resize_(static[name].shape).as_strided_(static[name].shape, static[name].stride())
            torch.autograd.graph.increment_version(tensors[name])
        if isinstance(results, tuple):
            return tuple(r if home < 0 else tensors[names[home]] for r, home in zip(results, kernel.homes, strict=True))
        return results if results is None or kernel.homes[0] < 0 else tensors[names[kernel.homes[0]]]

    return meta


def _empty(shape: Iterable[Any], strides: Iterable[Any], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(list(shape), list(strides), dtype=dtype, device="meta")


def _broadcast(tensors: Iterable[Tensor], dtype: torch.dtype) -> Tensor:
    """`broadcast` in runtime.c, for symbolic sizes."""
    shape, order = torch.broadcast_shapes(*(tensor.shape for tensor in tensors)), None
    for tensor in tensors:
        strides = tensor.stride()
        if tensor.shape == shape and all(n <= 1 or stride != 0 for n, stride in zip(shape, strides, strict=True)):
            placed = [dim for dim, size in enumerate(shape) if size != 1 and strides[dim] != 0]
            by_stride = iter(sorted(placed, key=lambda dim: -strides[dim]))
            order = [next(by_stride) if dim in placed else dim for dim in range(len(shape))]
            break
    return _empty(shape, dense_strides(shape, order), dtype)
