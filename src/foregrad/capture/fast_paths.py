"""The inference fast paths of `nn.MultiheadAttention`, `nn.TransformerEncoderLayer` and `nn.TransformerEncoder`.

They compute something else than the usual paths: a float mask counts as a boolean one, a query with no key gives NaN,
and results are contiguous. torch avoids them under any function mode, so ours are hidden while it looks for one.
"""

import math
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foregrad import torch_compat
from foregrad.device_types import device_type

CHOOSERS = frozenset(id(kind.forward.__code__) for kind in (nn.MultiheadAttention, nn.TransformerEncoderLayer))
ENCODER = nn.TransformerEncoder.forward.__code__
_PADDING = 1  # the type of a mask with a row for each sequence


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """ATen's kernel by its equations, so that it fuses. On a GPU it rounds in its own way, and stays."""
    if not (query is key is value and _is_spelt_out(query, mask, mask_type)):
        return NotImplemented
    query, key, value = F.linear(query, in_weight, in_bias).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    hidden = None if mask is None else (mask[:, None, None] if mask_type == _PADDING else mask) != 0
    if needs_weights:
        scores = query @ key.mT / math.sqrt(width // heads)
        weights = (scores if hidden is None else scores.masked_fill(hidden, -math.inf)).softmax(-1)
        result, shown = weights @ value, weights.mean(1) if averages_weights else weights
    else:
        result, shown = F.scaled_dot_product_attention(query, key, value, None if hidden is None else ~hidden), None
        result = result if hidden is None else result.masked_fill(hidden.all(-1, keepdim=True), math.nan)
    return F.linear(result.transpose(1, 2).flatten(2), out_weight, out_bias), shown


def encoder_layer(source: Tensor, width: int, heads: int, *rest: Any) -> Any:
    projections, (uses_gelu, norms_first, eps), mask = rest[:4], rest[4:7], rest[15:]
    first_norm, second_norm, widening, narrowing = (rest[start : start + 2] for start in range(7, 15, 2))
    if len(mask) != 2 or not _is_spelt_out(source, *mask):
        return NotImplemented

    def attend(x: Tensor) -> Tensor:
        arguments: Any = x, x, x, width, heads, *projections, mask[0], False, False, mask[1]
        return attention(*arguments)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *widening)), *narrowing)

    x = source
    for block, (weight, bias) in (attend, first_norm), (feed_forward, second_norm):
        change = block(F.layer_norm(x, [width], weight, bias, eps) if norms_first else x)
        x = (change + x).to(change.dtype)  # ATen adds in place, which shows under autocast
        x = x if norms_first else F.layer_norm(x, [width], weight, bias, eps)
    return x


def _is_spelt_out(x: Tensor, mask: Tensor | None, mask_type: int | None) -> bool:
    """ATen has the errors for other arguments."""
    if not device_type(x).follows_equations or x.dim() != 3 or x.numel() == 0:
        return False
    return mask is None or (mask.shape == x.shape[:2] if mask_type == _PADDING else mask.dim() == 4)


EQUATIONS: dict[Any, Any] = {torch_compat.fast_attention: attention, torch_compat.fast_encoder_layer: encoder_layer}


def on_encoder_call(frame: FrameType) -> None:
    """The encoder drops its padding, which no trace can. So that is zeroed before the layers, and after them."""
    variables = frame.f_locals
    if (dropped := _dropped(variables)) is not None:
        variables["src"] = variables["src"].masked_fill(dropped, 0)
        if not _checks_mask(variables["self"]):
            variables["src_key_padding_mask"] = dropped.squeeze(-1)


def on_module_result(frame: FrameType, result: Tensor) -> None:
    if (caller := frame.f_back) and caller.f_code is ENCODER:
        is_last_layer = frame.f_locals["self"] is caller.f_locals["self"].layers[-1]
        if is_last_layer and (dropped := _dropped(caller.f_locals)) is not None:
            result.masked_fill_(dropped, 0)


def _dropped(variables: Mapping[str, Any]) -> Tensor | None:
    encoder, source, padding = variables["self"], variables["src"], variables["src_key_padding_mask"]
    if padding is None or variables["mask"] is not None or source.dim() != 3 or source.is_nested:
        return None
    first = encoder.layers[0]
    is_enabled = torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)
    needs_gradient = torch.is_grad_enabled() and any(item.requires_grad for item in (source, *first.parameters()))
    has_other_mode = not all(map(torch_compat.is_our_mode, torch_compat.function_modes()))
    if not is_enabled or first.training or needs_gradient or has_other_mode or torch.is_autocast_enabled():
        return None
    is_padding = padding != 0
    if not _checks_mask(encoder):  # each sequence keeps its first positions, wherever its padding lies
        lengths = (~is_padding).sum(-1, keepdim=True)
        return (torch.arange(padding.shape[-1], device=padding.device) >= lengths).unsqueeze(-1)
    only_follows = ~(is_padding[:, :-1] & ~is_padding[:, 1:]).any()
    return (is_padding & only_follows).unsqueeze(-1)


def _checks_mask(encoder: nn.Module) -> bool:
    return getattr(encoder, "mask_check", True)
