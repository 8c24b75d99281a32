"""Leaves out an attention mask on a GPU that hides nothing, or only the future, whatever the function is given.

Libraries that are told of a compiler build such masks where in eager they would pass none. With one, ATen reads it for
every head, skips no block, and may not use a fused kernel at all. A function that never asked about a compiler passes
its mask in eager too, and keeps it: without it, dropout may draw other numbers, and a NaN may reach fewer results.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from foregrad import torch_compat
from foregrad.capture.placeholder import Placeholder
from foregrad.capture.tracer import Tracer
from foregrad.ir.sizes import is_symbolic
from foregrad.tensor_types import allocate, type_of

ATTENTION = torch.nn.functional.scaled_dot_product_attention
_NAMES = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"


def attention(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(_NAMES, args, strict=False)) | kwargs
    tensors: list[Any] = [given.get(name) for name in _NAMES[:4]]
    query, key, _, mask = tensors
    is_plain = all(type(tensor) is Placeholder and tensor.is_cuda for tensor in tensors) and not tracer.for_fx
    may_go = is_plain and tracer.questions.compiler and mask.dtype == torch.bool and not given.get("is_causal")
    if may_go and _fits(mask, query, key):
        is_causal = _is_causal(tracer, mask, query.shape[-2], key.shape[-2])
        simpler: dict[str, Any] = given | {"attn_mask": None, "is_causal": is_causal}
        if is_causal is not None and _draws_alike(given, simpler):
            return ATTENTION(**simpler)
    return ATTENTION(*args, **kwargs)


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
        is_cast = torch.is_autocast_enabled("cuda") and memory.is_floating_point() and memory.dtype != torch.float64
        return (memory.to(torch.get_autocast_dtype("cuda")) if is_cast else memory).requires_grad_(tensor.requires_grad)

    with torch_compat.no_dispatch_modes():
        return torch_compat.attention_choice(**torch_compat.map_tensors(real, given))
