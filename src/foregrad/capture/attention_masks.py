"""Spares a GPU attention's mask, which ATen reads for every head, and with which it skips no block.

One that hides nothing, or only the future, is left out. Libraries that are told of a compiler build such masks where in
eager they would pass none. A function that never asked about a compiler passes its mask in eager too, and keeps it:
without it, dropout may draw other numbers, and a NaN may reach fewer results.

With any other mask that is a formula, attention is spelt out, for the passes to give it to our own kernel.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from foregrad import torch_compat
from foregrad.capture.placeholder import Placeholder
from foregrad.capture.spelt_attention import attended, scores_of, with_gradient_like
from foregrad.capture.tracer import Tracer
from foregrad.device_types import device_type
from foregrad.ir.sizes import evaluate, is_symbolic
from foregrad.passes.masks.subgraph import is_formula
from foregrad.targets import target_of
from foregrad.tensor_types import allocate, type_of

ATTENTION = torch.nn.functional.scaled_dot_product_attention
_NAMES = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"


def attention(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(_NAMES, args, strict=False)) | kwargs
    tensors: list[Any] = [given.get(name) for name in _NAMES[:4]]
    query, key, value, mask = tensors
    is_plain = all(type(tensor) is Placeholder for tensor in tensors) and not tracer.for_fx
    if not is_plain or given.get("is_causal") or target_of(query.device.type).takes_masks_in_flash_attention:
        return ATTENTION(*args, **kwargs)
    may_drop_mask = device_type(query).chooses_attention_by_mask
    if may_drop_mask and tracer.questions.compiler and mask.dtype == torch.bool and _fits(mask, query, key):
        is_causal = _is_causal(tracer, mask, query.shape[-2], key.shape[-2])
        simpler: dict[str, Any] = given | {"attn_mask": None, "is_causal": is_causal}
        if is_causal is not None and _draws_alike(given, simpler):
            return ATTENTION(**simpler)
    result = ATTENTION(*args, **kwargs)  # it checks the arguments, and has eager's dtype and strides
    if given.get("dropout_p") or not _suits_our_kernel(tracer, result, query, key, value, mask, given.get("scale")):
        return result
    if mask.is_floating_point() and torch.is_autocast_enabled(mask.device.type):
        mask = mask.to(result.dtype)
    with torch_compat.no_autocast():
        scale = query.shape[3] ** -0.5 if given.get("scale") is None else given["scale"]
        query, key, value = (with_gradient_like(operand, result) for operand in (query, key, value))
        bias = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
        return attended(scores_of(query, key, scale, result.dtype) + bias.float(), value, result.dtype, result)


def _suits_our_kernel(
    tracer: Tracer, result: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: Any
) -> bool:
    shapes = [type_of(tensor).shape for tensor in (query, key, value, result)]
    if (
        any(len(shape) != 4 or shape[0] != shapes[0][0] or 0 in shape for shape in shapes)
        or shapes[0][1] != shapes[3][1]
    ):
        return False
    is_usual = scale is None or (type(scale) is float and 1e-4 < scale < 1e4)
    if not is_usual or mask.requires_grad or result.itemsize > 4 or result.stride(3) != 1:
        return False
    scores, target = (*shapes[0][:3], shapes[1][2]), target_of(query.device.type)
    if not target.has_attention_kernel(evaluate(scores[2]), evaluate(scores[3]), (shapes[0][3], shapes[2][3])):
        return False
    return is_formula(tracer.memory.read(mask), tracer.latest_first(), scores)


def _fits(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    if is_symbolic(tuple(map(type_of, (mask, query, key)))) or not 2 <= mask.dim() <= query.dim() == key.dim():
        return False
    scores = *query.shape[:-1], key.shape[-2]
    return all(size in (1, whole) for size, whole in zip(mask.shape[::-1], scores[::-1], strict=False))


def _is_causal(tracer: Tracer, mask: Tensor, queries: int, keys: int) -> bool | None:
    """False if it hides nothing, and None if it is needed."""
    with torch_compat.no_dispatch_modes(), torch_compat.no_autocast():
        if (known := tracer.preview.constant(mask)) is None:
            return None
        if known.all():
            return False
        return True if known.shape[-2:] == (queries, keys) == (keys, keys) and known.equal(_past(known)) else None


def _past(like: Tensor) -> Tensor:
    return torch.ones_like(like).tril()


def _draws_alike(given: dict[str, Any], simpler: dict[str, Any]) -> bool:
    """Each fused kernel has its own way to draw dropout. An idle mask that rules them all out is a library's."""
    if not given.get("dropout_p"):
        return True
    before = _choice(given)
    return before == _choice(simpler) or (before == SDPBackend.MATH.value and not simpler["is_causal"])


def _choice(given: dict[str, Any]) -> int:
    def real(tensor: Tensor) -> Tensor:
        memory = allocate(type_of(tensor))
        device = tensor.device.type
        is_cast = torch.is_autocast_enabled(device) and memory.is_floating_point() and memory.dtype != torch.float64
        return (memory.to(torch.get_autocast_dtype(device)) if is_cast else memory).requires_grad_(tensor.requires_grad)

    with torch_compat.no_dispatch_modes():
        return torch_compat.attention_choice(**torch_compat.map_tensors(real, given))
