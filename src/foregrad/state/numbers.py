"""A Python number that varies from call to call travels as a tensor."""

from typing import Any

import torch
from torch import Tensor

from foregrad.ir.sizes import kind_of
from foregrad.symbolic import from_torch

_CPU = torch.device("cpu")


def as_tensor(number: Any) -> Tensor:
    is_int = not isinstance(number, float) and kind_of(from_torch(number)) is int
    return torch.scalar_tensor(number, dtype=torch.int64 if is_int else torch.float64, device=_CPU)
