"""`DistributedDataParallel` inside a traced function.

The program calls DDP's own reducer, before the module's forward and during a backward that the function calls itself.
So each rank makes the collectives that it would in eager, even if another rank has fallen back, and hooks on them run.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.tracer import Tracer

FORWARD = torch.nn.parallel.DistributedDataParallel.forward
MIN_ANNOUNCED_BYTES = 1 << 18  # of the gradients that the reducer is told of at once


def record_forward(tracer: Tracer, syncs: bool, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`syncs` is false under `no_sync`."""
    if setting := torch_compat.unusual_ddp_setting(ddp):
        raise tracer.refuse(f"calls DistributedDataParallel with {setting}.", "Use torch.compile on the model.")
    buffers, is_training = [*ddp.module.buffers()], torch.is_grad_enabled()
    prepare = functools.partial(_prepare, ddp, buffers, syncs, is_training)
    with torch.no_grad():
        tracer.call_later(prepare, [buffers] if buffers else [], {}, writes=bool(buffers))
    if syncs and is_training:
        tracer.reducers[ddp] = [parameter for parameter in ddp.module.parameters() if parameter.requires_grad]
    if ddp.device_ids:
        device = torch.device(ddp.device_type, ddp.device_ids[0])
        args, kwargs = torch_compat.map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
    return ddp.module(*args, **kwargs)


def _prepare(ddp: Any, buffers: Sequence[Tensor], syncs: bool, is_training: bool, contents: Any = ()) -> None:
    """It may broadcast the buffers, whose contents at this point the program holds elsewhere."""
    flag = _holding([ddp], "require_backward_grad_sync", [syncs])
    with _holding(buffers, "data", contents), flag, torch.set_grad_enabled(is_training):
        torch_compat.prepare_reducer(ddp)


def record_reduction(tracer: Tracer, ddp: Any, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """Replaces each gradient by the one that DDP makes of it. They must be in the order in which they are ready."""
    first, size = 0, 0
    for end, gradient in enumerate(gradients[:-1], 1):
        size += gradient.numel() * gradient.itemsize
        if size >= MIN_ANNOUNCED_BYTES or end == len(gradients) - 1:
            tracer.call_later(functools.partial(_announce, parameters[first:end]), [gradients[first:end]], {})
            first, size = end, 0
    reduced = [*map(torch.empty_like, gradients)]
    tracer.call_later(functools.partial(_collect, ddp, parameters), [reduced, gradients[-1]], {}, writes=True)
    for gradient, new in zip(gradients, reduced, strict=True):
        gradient.copy_(new)


class _Nothing(torch.autograd.Function):
    """Its backward adds nothing to `.grad`, but calls the reducer's hooks."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        return (None,) * len(ctx.needs_input_grad)


def _call_hooks(parameters: Sequence[Tensor]) -> None:
    with torch.enable_grad():
        _Nothing.apply(*parameters).backward()


def _announce(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """The reducer copies them into their buckets, and starts the all-reduce of each bucket that is full."""
    with _holding(parameters, "grad", gradients):
        _call_hooks(parameters)


def _collect(ddp: Any, parameters: Sequence[Tensor], reduced: Sequence[Tensor], last: Tensor) -> None:
    """After the last gradient the reducer waits, and gives each parameter its own."""
    earlier = [None if ddp.gradient_as_bucket_view else tensor for tensor in reduced[:-1]]
    with _holding(parameters, "grad", [*earlier, reduced[-1].copy_(last)]):
        _call_hooks(parameters[-1:])
        for parameter, tensor in zip(parameters, reduced, strict=True):
            tensor.copy_(parameter.grad)  # type: ignore[arg-type]


@contextlib.contextmanager
def _holding(owners: Sequence[Any], name: str, values: Sequence[Any]) -> Iterator[None]:
    before = [getattr(owner, name) for owner in owners]
    try:
        for owner, value in zip(owners, values, strict=True):
            setattr(owner, name, value)
        yield
    finally:
        for owner, value in zip(owners, before, strict=True):
            setattr(owner, name, value)
