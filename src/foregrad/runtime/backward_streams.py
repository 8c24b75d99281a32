"""Makes a region's backward run on the streams that its forward ran on.

The engine does that for one GPU: that of the node's first output that is on any.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from foregrad.capture.backward import Backward
from foregrad.capture.metadata import OutputInfo


def gpus_of(backward: Backward | None, outputs: Sequence[OutputInfo]) -> tuple[str | None, list[str]]:
    """Where the token must be for the engine to see a GPU at all, and the GPUs whose streams it will not set."""
    graph = backward.graph if backward else None
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.results)] if graph else []
    shown = [info.type.device for info in outputs]
    gpus = [device for device in dict.fromkeys([*shown, *(v.type.device for v in values)]) if device.startswith("cuda")]
    return gpus[0] if gpus and gpus[0] not in shown else None, gpus[1:]


@contextlib.contextmanager
def also_on(streams: Sequence[torch.cuda.Stream]) -> Iterator[None]:
    """The engine orders gradients only against the stream that it set, so the others branch from that and join it."""
    main = torch.cuda.current_stream()
    with contextlib.ExitStack() as stack:
        for stream in streams:
            stream.wait_stream(main)
            stack.callback(main.wait_stream, stream)
            stack.enter_context(torch.cuda.stream(stream))
        yield
