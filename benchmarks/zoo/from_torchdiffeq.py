"""A neural ODE, with a fixed and an adaptive step."""

import functools
from collections.abc import Iterator

import torch
import torchdiffeq
from torch import Tensor, nn

from zoo import Builder, Specimen


class NeuralOde(nn.Module):
    def __init__(self, width: int, method: str) -> None:
        super().__init__()
        self.field, self.method = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 8)), method

    def forward(self, start: Tensor) -> Tensor:
        times = torch.linspace(0, 1, 12)
        return torchdiffeq.odeint(lambda t, y: self.field(y), start, times, rtol=1e-3, atol=1e-4, method=self.method)


def _build(method: str, is_realistic: bool) -> Specimen:
    width, rows = (256, 512) if is_realistic else (32, 8)
    model = NeuralOde(width, method)
    return Specimen(model, lambda model, x: model(x).square().mean(), lambda variant: (torch.randn(rows + variant, 8),))


def builders() -> Iterator[tuple[str, Builder]]:
    return ((method, functools.partial(_build, method)) for method in ("rk4", "dopri5"))
