"""Models of other kinds than the workloads, which show whether the gains carry over. They are in no mean.

The builders are like those of workloads.py. None of these models has dropout.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from workloads import Built, Loss, classify, pick


def convolve_and_normalize(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, wide: int, outputs: int, size: int, stride: int) -> None:
        super().__init__()
        self.expand = convolve_and_normalize(inputs, wide, 1)
        self.depthwise = convolve_and_normalize(wide, wide, size, stride, groups=wide)
        self.squeeze, self.excite = nn.Conv2d(wide, wide // 4, 1), nn.Conv2d(wide // 4, wide, 1)
        self.project = convolve_and_normalize(wide, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        h = F.hardswish(self.depthwise(F.hardswish(self.expand(x))))
        h = self.project(h * F.hardsigmoid(self.excite(F.relu(self.squeeze(F.adaptive_avg_pool2d(h, 1))))))
        return x + h if h.shape == x.shape else h


def mobilenet(dropout: bool = True, size: str = "cpu") -> Built:
    """The first blocks of a MobileNetV3: depthwise convolutions, squeeze-and-excite, hardswish."""
    blocks = [(16, 64, 24, 3, 2), (24, 72, 24, 3, 1), (24, 96, 40, 5, 2), (40, 240, 40, 5, 1)]
    stem = convolve_and_normalize(3, 16, 3, 2), nn.Hardswish()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(40, 100)
    net = nn.Sequential(*stem, *(InvertedResidual(*block) for block in blocks), *head)
    batch, side = pick(size, cpu=(16, 128), gpu=(128, 224), tiny=(3, 32))
    return Loss(net, classify), (torch.randn(batch, 3, side, side), torch.randint(100, (batch,)))


class TimedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, time_width: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(time_width, outputs))
        self.second = nn.Sequential(nn.GroupNorm(8, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1))
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.shortcut(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.time = nn.Sequential(nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, 4 * width))
        self.stem, self.encode = nn.Conv2d(3, width, 3, padding=1), TimedResidual(width, width, 4 * width)
        self.down, self.middle = nn.Conv2d(width, width, 3, 2, 1), TimedResidual(width, 2 * width, 4 * width)
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(2 * width, width, 3, padding=1))
        self.decode = TimedResidual(2 * width, width, 4 * width)
        self.head = nn.Sequential(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, 3, 3, padding=1))

    def forward(self, noisy: Tensor, steps: Tensor, noise: Tensor) -> Tensor:
        half = self.width // 2
        angles = steps[:, None] * torch.exp(torch.arange(half).to(noisy) * (-math.log(10000) / half))
        time = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        skip = self.encode(self.stem(noisy), time)
        h = self.up(self.middle(self.down(skip), time))
        return F.mse_loss(self.head(self.decode(torch.cat([h, skip], 1), time)), noise)


def unet(dropout: bool = True, size: str = "cpu") -> Built:
    """A diffusion U-Net of two levels: group norm, SiLU, upsampling, a concatenated skip, a time embedding."""
    batch, side, width = pick(size, cpu=(8, 32, 64), gpu=(64, 64, 128), tiny=(2, 8, 16))
    noisy, noise = (torch.randn(batch, 3, side, side) for _ in range(2))
    return UNet(width), (noisy, torch.randint(1000, (batch,)), noise)


def normalized_mlp(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.LayerNorm(width))


class GraphNet(nn.Module):
    def __init__(self, features: int, width: int, rounds: int) -> None:
        super().__init__()
        self.node_encoder, self.edge_encoder = normalized_mlp(features, width), normalized_mlp(features, width)
        self.messages = nn.ModuleList(normalized_mlp(3 * width, width) for _ in range(rounds))
        self.updates = nn.ModuleList(normalized_mlp(2 * width, width) for _ in range(rounds))
        self.decoder = nn.Linear(width, 3)

    def forward(self, nodes: Tensor, edges: Tensor, senders: Tensor, receivers: Tensor, targets: Tensor) -> Tensor:
        nodes, edges = self.node_encoder(nodes), self.edge_encoder(edges)
        for message, update in zip(self.messages, self.updates, strict=True):
            edges = edges + message(torch.cat([edges, nodes[senders], nodes[receivers]], 1))
            received = torch.zeros_like(nodes).index_add(0, receivers, edges)
            nodes = nodes + update(torch.cat([nodes, received], 1))
        return F.mse_loss(self.decoder(nodes), targets)


def graph_net(dropout: bool = True, size: str = "cpu") -> Built:
    """Message passing as in MeshGraphNets: gathers, index_add, layer norm, small MLPs."""
    nodes, edges, width = pick(size, cpu=(4000, 24000, 64), gpu=(50000, 300000, 128), tiny=(10, 37, 8))
    senders, receivers = (torch.randint(nodes, (edges,)) for _ in range(2))
    inputs = torch.randn(nodes, 8), torch.randn(edges, 8), senders, receivers, torch.randn(nodes, 3)
    return GraphNet(8, width, rounds=3), inputs


OTHER_MODELS = {build.__name__: build for build in (mobilenet, unet, graph_net)}
