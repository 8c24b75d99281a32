"""Tells from dispatch keys that nothing stands between a call and its CUDA kernel."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def _raw(*names: str) -> int:
    return functools.reduce(
        operator.or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names)
    ).raw_repr()


_OF_A_TENSOR = _raw("CUDA", "ADInplaceOrView", "AutogradCUDA", "AutocastCUDA")
_AT_AUTOGRAD = _raw("CUDA", "AutogradCUDA")


def is_plain_cuda(tensor: Tensor) -> bool:
    return _C._dispatch_keys(tensor).raw_repr() == _OF_A_TENSOR


def are_plain_cuda_keys(keys: Any) -> bool:
    """In an Autograd kernel: whether only the CUDA kernel is left to run."""
    return keys.raw_repr() == _AT_AUTOGRAD
