"""Detection and segmentation."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torchvision import models

from zoo import Builder, Specimen

SEGMENTERS = "lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large", "fcn_resnet50"
DETECTORS = "fasterrcnn_mobilenet_v3_large_320_fpn", "ssdlite320_mobilenet_v3_large", "retinanet_resnet50_fpn"


def _segmenter(name: str, is_realistic: bool) -> Specimen:
    model = models.get_model(name, weights_backbone=None, num_classes=5)

    def batch(variant: int) -> tuple[Any, ...]:
        shape = 3 + variant, *[256 if is_realistic else 64] * 2
        return torch.randn(shape[0], 3, *shape[1:]), torch.randint(5, shape)

    return Specimen(model, lambda model, x, y: F.cross_entropy(model(x)["out"], y), batch)


def _detector(name: str, is_realistic: bool) -> Specimen:
    side = 320 if is_realistic else 96
    sizes = {} if name.startswith("ssd") else {"min_size": side, "max_size": side}
    model = models.get_model(name, weights_backbone=None, num_classes=5, **sizes)

    def target(count: int) -> dict[str, torch.Tensor]:
        corners = torch.rand(count, 2) * side / 2
        return {"boxes": torch.cat([corners, corners + side / 3], 1), "labels": torch.randint(1, 5, (count,))}

    def batch(variant: int) -> tuple[Any, ...]:
        return [*torch.rand(2 + variant, 3, side, side)], [target(2 + at) for at in range(2 + variant)]

    return Specimen(model, lambda model, images, targets: sum(model(images, targets).values()), batch)


def builders() -> Iterator[tuple[str, Builder]]:
    yield from ((name, functools.partial(_segmenter, name)) for name in SEGMENTERS)
    yield from ((name, functools.partial(_detector, name)) for name in DETECTORS)
