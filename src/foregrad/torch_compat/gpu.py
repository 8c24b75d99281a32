"""The private names that kernels on a GPU need. A CPU build of torch lacks some, so they are looked up when called."""

from typing import Any

import torch

_C: Any = torch._C

empty_on_current_gpu = _C._dynamo.guards._empty_strided_cuda


def current_gpu() -> int:
    return _C._cuda_getDevice()


def raw_stream(index: int) -> int:
    """The driver's handle of the current stream of that GPU."""
    return _C._cuda_getCurrentRawStream(index)
