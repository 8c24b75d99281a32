"""Makes a region's backward run on the streams that its forward ran on.

The engine does that for one GPU: that of the node's first output that is on any.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class GpuStreams(NamedTuple):
    token_device: str  # a GPU, if the engine would otherwise see none
    others: list[str]  # the GPUs whose streams it will not set

    def after_forward(self) -> tuple[Tensor, Any]:
        token = torch.empty(0, dtype=torch.float32, device=self.token_device)
        streams = [*map(torch.cuda.current_stream, self.others)]
        return token, functools.partial(_also_on, streams) if streams else contextlib.nullcontext


def streams_for(shown: Sequence[str], used: Sequence[str]) -> GpuStreams | None:
    gpus = [device for device in dict.fromkeys([*shown, *used]) if device.startswith("cuda")]
    if gpus and gpus[0] not in shown:
        return GpuStreams(gpus[0], gpus[1:])
    return GpuStreams("cpu", gpus[1:]) if gpus[1:] else None


@contextlib.contextmanager
def _also_on(streams: Sequence[torch.cuda.Stream]) -> Iterator[None]:
    """The engine orders gradients only against the stream that it set, so the others branch from that and join it."""
    main = torch.cuda.current_stream()
    with contextlib.ExitStack() as stack:
        for stream in streams:
            stream.wait_stream(main)
            stack.callback(main.wait_stream, stream)
            stack.enter_context(torch.cuda.stream(stream))
        yield
