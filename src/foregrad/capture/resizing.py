"""`F.interpolate` at sizes that vary. torch would put a Python version in its kernel's place, which picks other pixels
at some scales, as when 2.1 happens to double a size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.tracer import Tracer
from foregrad.device_types import device_type

_NEAREST = {"nearest": "upsample_nearest", "nearest-exact": "_upsample_nearest_exact"}
_SMOOTH = {("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)}


def interpolate(
    tracer: Tracer, x: Tensor, size: Any, scale_factor: Any, mode: str, align_corners: bool | None, **others: Any
) -> Any:
    """NotImplemented leaves the call to torch, which also has the errors for it."""
    rank = x.dim() - 2
    has_kernel = device_type(x).resizes_deterministically or not torch.are_deterministic_algorithms_enabled()
    if mode in _NEAREST and align_corners is None and 1 <= rank <= 3:
        name, options = _NEAREST[mode], []
    elif (mode, rank) in _SMOOTH and has_kernel:
        name, options = f"upsample_{mode}", [bool(align_corners)]
    else:
        return NotImplemented
    given = size if scale_factor is None else scale_factor
    given = given if isinstance(given, Sequence) else [given] * rank
    kinds = (int, torch.SymInt) if scale_factor is None else (int, float, torch.SymFloat)
    is_clear = (size is None) != (scale_factor is None) and len(given) == rank and not any(others.values())
    if not is_clear or not all(isinstance(number, kinds) for number in given):
        return NotImplemented
    scales = [] if scale_factor is None else [*map(float, given)]
    if tracer.for_fx:  # those graphs need torch's shape rules, and few of these kernels have one that takes symbols
        if all(scale.is_integer() for scale in scales):
            return NotImplemented
        raise tracer.refuse("interpolates by a scale that is not whole, at sizes that vary.")
    sizes = [*map(_scaled, x.shape[2:], scales)] or given
    with torch_compat.no_python_dispatcher():
        return getattr(torch.ops.aten, f"{name}{rank}d").default(x, sizes, *options, *scales)


def _scaled(size: int, scale: float) -> Any:
    return size * int(scale) if scale.is_integer() else torch.sym_int(size * scale)
