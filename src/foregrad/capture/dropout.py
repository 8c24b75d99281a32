"""Dropout whose rate varies. ATen takes a constant, so each rate of a schedule would need a variant."""

import contextlib
from typing import Any, cast

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.placeholder import Placeholder
from foregrad.capture.tracer import Tracer
from foregrad.device_types import device_type


def dropout(tracer: Tracer, input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """The steps that ATen takes on the CPU. NotImplemented wherever ATen will do."""
    is_varying = type(p) is torch.SymFloat and type(input) is Placeholder and not tracer.for_fx
    if not (is_varying and device_type(input).follows_equations):
        return NotImplemented
    if not training and 0 <= p <= 1:
        return input
    if not (0 < p < 1 and input.numel()) or tracer.fuses_rng:
        return NotImplemented
    noise, keep = torch.empty_like(input), 1.0 - cast(float, p)
    with torch_compat.only_mode(contextlib.nullcontext()):  # past the dispatcher, which would ask for the number
        tracer.__torch_dispatch__(torch.ops.aten.bernoulli_.float, (), (noise, keep))
    noise.div_(keep)
    return input.mul_(noise) if inplace else input * noise
