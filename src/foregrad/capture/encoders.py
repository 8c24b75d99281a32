"""In inference, eager's `nn.TransformerEncoder` drops the padding of its batch, and puts zeros back in its place.
It does not while it is traced, so its result is given them afterwards."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

FORWARD = nn.TransformerEncoder.forward.__code__


def blank_padding(variables: Mapping[str, Any], result: Tensor) -> None:
    """`variables` are those of a call of FORWARD that is returning."""
    encoder, source, padding = variables["self"], variables["src"], variables["src_key_padding_mask"]
    if padding is None or variables["mask"] is not None or source.dim() != 3 or source.is_nested:
        return
    first = encoder.layers[0]
    is_enabled = torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)
    needs_gradient = torch.is_grad_enabled() and any(item.requires_grad for item in (source, *first.parameters()))
    if not is_enabled or first.training or needs_gradient or torch.is_autocast_enabled():
        return
    is_padding = padding != 0
    only_follows = ~(is_padding[:, :-1] & ~is_padding[:, 1:]).any()
    blank = torch.zeros_like(result)
    blank = blank if encoder.norm is None else encoder.norm.forward(blank)
    result.copy_(torch.where((is_padding & only_follows).unsqueeze(-1), blank, result))
