from collections.abc import Callable

import torch
from torch import Tensor

from foregrad.ir.types import Shape
from foregrad.targets import target_of
from foregrad.torch_compat import gpu


def is_ours(device: str) -> bool:
    """Whether a backend for GPUs makes its kernels."""
    return getattr(target_of(device), "name", None) in ("cuda", "triton")


def index_of(device: str) -> int:
    return torch.device(device).index or 0


def allocator(index: int) -> Callable[[Shape, Shape, torch.dtype], Tensor]:
    if gpu.current_gpu() == index:
        return gpu.empty_on_current_gpu
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=f"cuda:{index}")
