"""Notices that the traced function uses streams. A trace holds only operators, so it would lose that."""

import torch

from foregrad.torch_compat import gpu

PROBLEM = "uses a stream or an event, or synchronises, which a compiled function would not repeat."
REMEDY = 'Do that outside, or use torch.compile(backend="foregrad"), which splits the function there.'


def gpu_count() -> int:
    """None count until CUDA has been initialised, which is not for us to do."""
    return len(torch.cuda.default_generators) if torch.cuda.is_initialized() else 0


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def current_streams() -> list[int]:
    return [*map(gpu.raw_stream, range(gpu_count()))]
