"""Models from the libraries that people train with. ``python benchmarks/run_zoo.py --help`` says what is measured."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn


class Specimen(NamedTuple):
    model: nn.Module
    loss: Callable[..., Tensor]  # of the model, or what stands in for it, and a batch
    batch: Callable[[int], tuple[Any, ...]]  # 0 and 1 give different shapes


Builder = Callable[[bool], Specimen]  # it is told whether to use realistic sizes
LIBRARIES = {
    "transformers": "zoo.from_transformers",
    "timm": "zoo.from_timm",
    "torchvision": "zoo.from_torchvision",
    "diffusers": "zoo.from_diffusers",
    "torch_geometric": "zoo.from_geometric",
    "torchdiffeq": "zoo.from_torchdiffeq",
}


def builders() -> Iterator[tuple[str, Builder]]:
    """Of the libraries that are installed."""
    for library, module in LIBRARIES.items():
        if importlib.util.find_spec(library):
            yield from ((f"{library}/{name}", build) for name, build in importlib.import_module(module).builders())
