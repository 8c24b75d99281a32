"""Takes from ATen a library kernel's results that are not finite. library/aten_equivalent.py says why."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.backends.cpu.library.aten_equivalent import Rerun
from foregrad.backends.cpu.library.tile_functions import whole_mask
from foregrad.ir.types import TensorType
from foregrad.tensor_types import allocate, from_torch_dtype


def rerun_on_aten(rerun: Rerun, words: Sequence[int]) -> None:
    """`words` are the arguments that the kernel was given. A result that both find finite keeps its bits."""

    def operand(item: Any) -> Any:
        if isinstance(item, list):
            return [*map(operand, item)]
        if not isinstance(item, dict):
            return item
        if "number" in item:
            return words[item["number"]]
        if "mask" in item:
            return whole_mask(words[rerun.end :], [words[at] for at in item["mask"]], getattr(torch, item["dtype"]))
        tensor = _tensor(item, words)
        tensor = tensor.to(getattr(torch, rerun.dtype)) if rerun.dtype else tensor
        return tensor.clone(memory_format=torch.contiguous_format) if rerun.is_contiguous else tensor

    with torch_compat.no_autocast():
        options = {name: operand(item) for name, item in rerun.kwargs.items()}
        results = torch_compat.operator_named(rerun.op)(*operand(rerun.args), **options)
        for item, theirs in zip(rerun.outputs, [results] if isinstance(results, Tensor) else results, strict=True):
            if item:
                ours = _tensor(item, words)
                ours.copy_(torch.where(ours.isfinite() & theirs.isfinite(), ours, theirs))


def _tensor(item: dict[str, Any], words: Sequence[int]) -> Tensor:
    dtype = getattr(torch, item["dtype"])
    shape, strides = (tuple(words[position] for position in item[name]) for name in ("shape", "strides"))
    type = TensorType(shape, strides, from_torch_dtype(dtype))
    if item["pointer"] is None:
        return allocate(type).zero_()
    memory = (ctypes.c_char * (type.extent * dtype.itemsize)).from_address(words[item["pointer"]])
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)
