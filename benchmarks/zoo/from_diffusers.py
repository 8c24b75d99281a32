"""A UNet, a diffusion transformer and a VAE."""

from collections.abc import Iterator
from typing import Any

import diffusers
import torch
import torch.nn.functional as F

from zoo import Builder, Specimen


def _denoising(model: Any, channels: int, side: int, **conditions: Any) -> Specimen:
    def batch(variant: int) -> tuple[Any, ...]:
        x = torch.randn(rows := 2 + variant, channels, side, side)
        return x, torch.randint(1000, (rows,)), {name: make(rows) for name, make in conditions.items()}

    return Specimen(model, lambda model, x, t, given: F.mse_loss(model(x, timestep=t, **given).sample, x), batch)


def unet(is_realistic: bool) -> Specimen:
    width, side = (128, 32) if is_realistic else (32, 16)
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(width, 2 * width),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=width,
    )
    return _denoising(model, 4, side, encoder_hidden_states=lambda rows: torch.randn(rows, 12, width))


def dit(is_realistic: bool) -> Specimen:
    heads, size, layers, side = (6, 64, 6, 32) if is_realistic else (2, 16, 2, 16)
    model = diffusers.DiTTransformer2DModel(heads, size, num_layers=layers, sample_size=side)
    return _denoising(model, 4, side, class_labels=lambda rows: torch.randint(1000, (rows,)))


def vae(is_realistic: bool) -> Specimen:
    width, side = (64, 64) if is_realistic else (32, 16)
    model = diffusers.AutoencoderKL(
        block_out_channels=(width, 2 * width),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    return Specimen(
        model,
        lambda model, x: F.mse_loss(model(x, sample_posterior=True).sample, x),
        lambda variant: (torch.randn(2 + variant, 3, side, side),),
    )


def builders() -> Iterator[tuple[str, Builder]]:
    return ((build.__name__, build) for build in (unet, dit, vae))
