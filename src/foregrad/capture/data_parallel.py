"""`DistributedDataParallel` inside a traced function.

The program calls DDP's own reducer, before the module's forward and after a backward that the function calls itself.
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


def record_forward(tracer: Tracer, syncs: bool, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`syncs` is false under `no_sync`."""
    if setting := torch_compat.unusual_ddp_setting(ddp):
        raise tracer.refuse(f"calls DistributedDataParallel with {setting}.", "Use torch.compile on the model.")
    buffers, is_training = [*ddp.module.buffers()], torch.is_grad_enabled()
    prepare = functools.partial(_prepare, ddp, buffers, syncs, is_training)
    with torch.no_grad():
        tracer.call_later(prepare, [buffers] if buffers else [], {}, writes=bool(buffers))
    if syncs and is_training:
        tracer.reducers[id(ddp)] = [parameter for parameter in ddp.module.parameters() if parameter.requires_grad]
    if ddp.device_ids:
        device = torch.device(ddp.device_type, ddp.device_ids[0])
        args, kwargs = torch_compat.map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
    return ddp.module(*args, **kwargs)


def _prepare(ddp: Any, buffers: Sequence[Tensor], syncs: bool, is_training: bool, contents: Any = ()) -> None:
    """It may broadcast the buffers, whose contents at this point the program holds elsewhere."""
    flag = _holding([ddp], "require_backward_grad_sync", [syncs])
    with _holding(buffers, "data", contents), flag, torch.set_grad_enabled(is_training):
        torch_compat.prepare_reducer(ddp)


def reduce(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """Replaces each gradient by the one that DDP makes of it."""
    with _holding(parameters, "grad", [None] * len(parameters)):
        torch.autograd.backward(parameters, gradients)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            gradient.copy_(parameter.grad)  # type: ignore[arg-type]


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
