"""One small image classifier from each of these families."""

import functools
from collections.abc import Iterator

import timm
import torch
import torch.nn.functional as F

from zoo import Builder, Specimen

MODELS = """
beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny convit_tiny convmixer_768_32 convnext_atto convnextv2_atto
cs3darknet_focus_s deit_tiny_patch16_224 densenet121 dla34 dpn68 edgenext_xx_small efficientformer_l1 efficientnet_b0
efficientvit_b0 ese_vovnet19b_dw fasternet_t0 focalnet_tiny_srf gernet_s ghostnet_050 gmlp_ti16_224 hgnetv2_b0
inception_next_atto lcnet_050 levit_128s mambaout_femto mixer_s32_224 mnasnet_small mobilenetv2_050
mobilenetv3_small_050 mobilenetv4_conv_small mobileone_s0 mobilevit_xxs nf_regnet_b0 pit_ti_224 poolformer_s12
pvt_v2_b0 regnety_002 repghostnet_050 repvgg_a0 repvit_m0_9 res2net50_48w_2s resmlp_12_224 resnest14d resnet10t
rexnet_100 selecsls42 skresnet18 starnet_s050 swiftformer_xs swin_tiny_patch4_window7_224 tiny_vit_5m_224 vgg11_bn
visformer_tiny vit_tiny_patch16_224 xcit_nano_12_p16_224
"""
_DEPTHS = "beit cait convit deit vit xcit"  # the families that take a depth


def _build(name: str, is_realistic: bool) -> Specimen:
    shrunk = {"depth": 2} if name.split("_")[0] in _DEPTHS.split() and not is_realistic else {}
    model = timm.create_model(name, num_classes=10, **shrunk)
    is_fixed = model.default_cfg.get("fixed_input_size") or is_realistic
    side = model.default_cfg["input_size"][-1] if is_fixed else 64

    def batch(variant: int) -> tuple[torch.Tensor, ...]:
        rows = (8 if is_realistic else 3) + variant
        return torch.randn(rows, 3, side, side), torch.randint(10, (rows,))

    return Specimen(model, lambda model, x, y: F.cross_entropy(model(x), y), batch)


def builders() -> Iterator[tuple[str, Builder]]:
    return ((name, functools.partial(_build, name)) for name in MODELS.split())
