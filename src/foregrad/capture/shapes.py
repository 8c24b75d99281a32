"""Predicts the types of an operator's results, once for each distinct call."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_private
from foregrad.capture.operators import facts_of
from foregrad.ir.graph import Value, values_in
from foregrad.ir.types import TensorType, broadcast_shapes, dense_strides
from foregrad.tensor_types import allocate, to_torch_dtype, type_of

MAX_MINIATURE_RANK = 12


@dataclass(frozen=True)
class _Call:
    key: Any
    op: torch_private.Operator = field(compare=False)
    args: tuple[Any, ...] = field(compare=False)
    kwargs: Mapping[str, Any] = field(compare=False)

    def run(self, make: Callable[[TensorType], Tensor]) -> tuple[Any, list[Tensor]]:
        operands: list[Tensor] = []

        def convert(item: Any) -> Any:
            if isinstance(item, Value):
                operands.append(make(item.type))
                return operands[-1]
            return [convert(part) for part in item] if type(item) is tuple else item

        args, kwargs = convert(self.args), {name: convert(item) for name, item in self.kwargs.items()}
        function = torch_private.callable_for(str(self.op), args)
        return function(*args, **kwargs), operands


def predict(op: torch_private.Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The results, nested as the operator returns them, with a `TensorType` for each tensor."""
    key = op, _key(args), _key(tuple(kwargs.items())), torch.get_default_dtype(), torch.backends.mkldnn.enabled
    return _predict(_Call(key, op, args, kwargs))


def _key(item: Any) -> Any:
    if type(item) is tuple:
        return tuple([_key(part) for part in item])
    return item.type if type(item) is Value else (type(item), item)


@functools.lru_cache(maxsize=1 << 14)
def _predict(call: _Call) -> Any:
    facts = facts_of(call.op)
    types = [value.type for value in values_in((*call.args, *call.kwargs.values()))]
    if facts.is_pointwise and not facts.written and torch_private.returns_one_tensor(facts.name):
        ordinary = all(type.device == "cpu" and type.numel and len(type.shape) <= MAX_MINIATURE_RANK for type in types)
        if ordinary and types:
            return _from_miniature(call, types)
    with torch_private.fake_mode():
        results, operands = call.run(allocate)
        if facts.written and [tuple(operand.shape) for operand in operands] != [type.shape for type in types]:
            raise NotImplementedError("it resizes an argument")
    return _types(results)


def _types(results: Any) -> Any:
    if isinstance(results, list | tuple):
        return (list if isinstance(results, list) else tuple)(map(_types, results))
    if not isinstance(results, Tensor):
        return results
    if results.layout not in (torch.strided, torch.sparse_coo) or results.is_quantized or results.is_nested:
        raise NotImplementedError("its result is not a strided tensor")
    return type_of(results)


def _from_miniature(call: _Call, types: list[TensorType]) -> TensorType:
    """Runs the real kernel with every size cut to 2. That gives eager's own dtype, layout and errors, and quickly."""
    shape = broadcast_shapes([type.shape for type in types])
    if any(size not in (1, full) for type in types for size, full in zip(type.shape[::-1], shape[::-1], strict=False)):
        raise RuntimeError(f"the shapes {', '.join(str(list(type.shape)) for type in types)} do not broadcast")
    result, _ = call.run(_miniature)
    if result.shape != tuple(min(size, 2) for size in shape):
        raise NotImplementedError("it is tagged pointwise, but does not broadcast")
    order = sorted(range(len(shape)), key=lambda dim: (-result.stride(dim), shape[dim] == 1))
    return type_of(result)._replace(shape=shape, strides=dense_strides(shape, order))


def _miniature(type: TensorType) -> Tensor:
    """Ones, with strides in the same order and with gaps in the same places."""
    strides, small, real = {0: 0}, 1, 1
    for stride in sorted(set(type.strides) - {0}):
        strides[stride] = small = small * (1 if stride == real else 2)
        size = max(size for size, own in zip(type.shape, type.strides, strict=True) if own == stride)
        small, real = small * min(size, 2), stride * size
    memory = torch.ones(small, dtype=to_torch_dtype(type.dtype), device="cpu")
    return memory.as_strided([min(size, 2) for size in type.shape], [strides[stride] for stride in type.strides])
