"""Operators and their schemas."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from foregrad.ir.sizes import Formula

_C: Any = torch._C
Operator = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
pack_padded_sequence, pad_packed_sequence = torch._pack_padded_sequence, torch._pad_packed_sequence
safe_softmax = torch._safe_softmax  # zeros for a row that is masked out
assert_later = torch._assert_async  # an operator, so a trace keeps it
copy_all = torch._foreach_copy_  # one launch on a GPU
attention_choice = torch._fused_sdp_choice
fast_attention, fast_encoder_layer = torch._native_multi_head_attention, torch._transformer_encoder_layer_fwd
FUSED_OPTIMIZERS = {name: getattr(torch, f"_fused_{name}_") for name in ("sgd", "adagrad", "adam", "adamw")}


def operator_named(name: str) -> Operator:
    """Never keep the result: when `torch.library` defines a name again, the old handle points at freed memory."""
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def operator_qualified(name: str) -> Operator:
    """By a name such as "aten::add.Tensor"."""
    return operator_named(name.replace("::", ".") + ("" if "." in name else ".default"))


def schema_of(op: Operator) -> Any:
    return op._schema


def bind(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An operator's arguments by name and in schema order, with defaults filled in."""
    return {
        parameter.name: args[position] if position < len(args) else kwargs.get(parameter.name, parameter.default_value)
        for position, parameter in enumerate(operator_named(name)._schema.arguments)
    }


def wraps_numbers(name: str, args: Sequence[Any]) -> bool:
    """A dispatch mode is shown numbers where C++ had wrapped them as tensors. Those calls need another overload."""
    pairs = zip(operator_named(name)._schema.arguments, args, strict=False)
    numbers = int | float | complex | Formula
    return any(isinstance(item, numbers) and str(parameter.type) == "Tensor" for parameter, item in pairs)


def entry_point(name: str, wraps_numbers: bool) -> Callable[..., Any]:
    return operator_named(name).overloadpacket if wraps_numbers else operator_named(name)._op


def lasting_entry_point(name: str, wraps_numbers: bool) -> Callable[..., Any]:
    if name.startswith(("aten.", "prims.")):
        return entry_point(name, wraps_numbers)
    return lambda *args, **kwargs: entry_point(name, wraps_numbers)(*args, **kwargs)


def callable_for(name: str, args: Sequence[Any]) -> Callable[..., Any]:
    return entry_point(name, wraps_numbers(name, args))


def returns_one_tensor(name: str) -> bool:
    return [str(result.type) for result in operator_named(name)._schema.returns] == ["Tensor"]


def is_composite(op: Operator) -> bool:
    """Whether the operator has no kernel but one that calls other operators."""
    if not _C._dispatch_has_kernel(op.name()):
        return False
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has("CompositeImplicitAutograd") and not any(map(has, ("CPU", "CUDA", "CompositeExplicitAutograd")))


def call_composite(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def has_avx512_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def multiplies_bfloat16() -> bool:
    """Whether this x86 processor has instructions for products of bfloat16."""
    return has_avx512_bf16() or has_amx()


def multiplies_float32_as_bfloat16() -> bool:
    """Whether ATen does, as `torch.set_float32_matmul_precision("medium")` lets it."""
    is_allowed = _C._get_mkldnn_enabled() and _C._get_fp32_precision_getter("mkldnn", "matmul") == "bf16"
    return is_allowed and multiplies_bfloat16()
