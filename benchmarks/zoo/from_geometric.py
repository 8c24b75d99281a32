"""Node classification on random graphs."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
import torch_geometric.nn

from zoo import Builder, Specimen


def _build(name: str, is_realistic: bool) -> Specimen:
    width, nodes = (128, 10_000) if is_realistic else (16, 50)
    model = getattr(torch_geometric.nn, name)(width, width, num_layers=2, out_channels=7, dropout=0.1)

    def batch(variant: int) -> tuple[torch.Tensor, ...]:
        count = nodes + 13 * variant
        return torch.randn(count, width), torch.randint(count, (2, 8 * count)), torch.randint(7, (count,))

    return Specimen(model, lambda model, x, edges, y: F.cross_entropy(model(x, edges), y), batch)


def builders() -> Iterator[tuple[str, Builder]]:
    return ((name, functools.partial(_build, name)) for name in ("GCN", "GAT", "GraphSAGE"))
