"""Applies the user's `decompositions` while tracing. They are below autograd, so derivatives stay as they were."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.operators import facts_of
from foregrad.capture.shapes import predict
from foregrad.ir import prims
from foregrad.ir.types import TensorType
from foregrad.symbolic import to_torch
from foregrad.tensor_types import type_of

if TYPE_CHECKING:
    from foregrad.capture.tracer import Tracer


def decomposed(tracer: Tracer, op: torch_compat.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Results keep the operator's own layout, and are tensors of their own. Views and writes are no work, and stay."""
    facts = facts_of(op)
    if facts.is_view or facts.written:
        return NotImplemented
    with tracer:
        results = tracer.decompositions[op](*_as_torch(args), **{name: _as_torch(kwargs[name]) for name in kwargs})
    if results is NotImplemented:
        return results
    try:
        types = predict(op, tracer.values(args), {name: tracer.values(kwargs[name]) for name in kwargs}, tracer.symbols)
    except RuntimeError:  # the rule may be all that the operator has
        types = None
    if types and isinstance(results, list | tuple) and any(map(is_misshapen, results[1:], types[1:])):
        return NotImplemented

    def separate(result: Any, type: Any) -> Any:
        if isinstance(result, list | tuple):
            return (list if isinstance(result, list) else tuple)(map(separate, result, type or [None] * len(result)))
        if not isinstance(result, Tensor):
            return result
        dense = type_of(result).densified()
        fits = type and (type.shape, type.dtype) == (dense.shape, dense.dtype) and type.is_dense
        value = tracer.values(tracer.placeholders(result))
        return tracer.memory.new_tensor(tracer.memory.emit(prims.COPY, (value,), type if fits else dense))

    return separate(results, types)


def is_misshapen(result: Any, type: Any) -> bool:
    """A rule that was written for inference may return something else for a result that only the backward reads.

    Core ATen's rule for attention does. Reading that would give wrong gradients.
    """
    if not (isinstance(result, Tensor) and isinstance(type, TensorType)):
        return False
    return bool(result.dim() != len(type.shape) and result.numel() != 0 and type.numel != 0)


def _as_torch(item: Any) -> Any:
    return [*map(_as_torch, item)] if type(item) is tuple else to_torch(item)
