"""A Python number that varies from call to call travels as a tensor."""

from typing import Any

import torch
from torch import Tensor

from foregrad.ir.sizes import kind_of
from foregrad.symbolic import from_torch


def as_tensor(number: Any) -> Tensor:
    dtype = torch.int64 if kind_of(from_torch(number)) is int else torch.float64
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")
