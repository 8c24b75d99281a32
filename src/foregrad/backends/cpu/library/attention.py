"""Attention and its backward, for ATen's flash attention and for our own. See native/c/attention.h."""

import itertools
from dataclasses import replace
from typing import Any

from foregrad import torch_compat
from foregrad.backends.cpu.library.aten_equivalent import with_rerun
from foregrad.backends.cpu.library.instructions import matrix_instruction
from foregrad.backends.cpu.library.registry import KERNELS, RULES, LibraryKernel, replaces
from foregrad.backends.cpu.library.tile_functions import ComputedMask
from foregrad.ir.graph import Node, Value
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import BOOL, FLOAT32, DType, broadcast_strides, broadcasts_to
from foregrad.native.compiler import AVX2, host_target
from foregrad.operators.attention import BACKWARD, CHANGES, FORWARD, Numbers
from foregrad.passes.score_changes import bound_of_changes

MAX_HEAD_SIZE = 512
FLASH, SOFTMAX, SAFE_SOFTMAX = range(3)

# `group` heads of queries share one of keys. A layout has a tensor's four strides and then its item size.
_INTEGERS = "batch key_heads group queries keys size value_size is_causal form layouts[12][5]"
_INTEGERS += " bounds_strides[3] formula_itemsize formula_position change_count"  # of the kernels that follow in `more`
_REALS = "query_factor key_factor scale keep_factor fill"  # as in `Numbers`. A scale of 0 is the default one
_REALS += " bound_slope bound_offset"  # on the changed scores. A slope below 0 allows no tile to be skipped
_READS = "lowest highest query key value mask keep"
LibraryKernel("attention_forward", _READS, "out statistics", _INTEGERS, _REALS)
LibraryKernel(
    "attention_backward",
    f"{_READS} out statistics grad_out",
    "grad_query grad_key grad_value grad_scores",
    _INTEGERS,
    _REALS,
)


@replaces("_scaled_dot_product_flash_attention_for_cpu")
def forward(
    node: Node, query: Value, key: Value, value: Value, dropout: Any, is_causal: Any, mask: Value | None, scale: Any
) -> list[Node] | None:
    return _flash("attention_forward", node, [query, key, value, mask, None], dropout, is_causal, scale)


@replaces("_scaled_dot_product_flash_attention_for_cpu_backward")
def backward(
    node: Node,
    grad_out: Value,
    query: Value,
    key: Value,
    value: Value,
    out: Value,
    logsumexp: Value,
    dropout: Any,
    is_causal: Any,
    mask: Value | None,
    scale: Any,
) -> list[Node] | None:
    shape = query.type.shape
    if (grad_out.type.shape, out.type.shape, logsumexp.type.shape) != (shape, shape, shape[:3]):
        return None
    if (grad_out.type.dtype, out.type.dtype, logsumexp.type.dtype) != (query.type.dtype, query.type.dtype, FLOAT32):
        return None
    operands = [query, key, value, mask, None, out, logsumexp, grad_out]
    return _flash("attention_backward", node, operands, dropout, is_causal, scale)


def _found(node: Node, *arguments: Any) -> list[Node]:
    *operands, numbers, is_safe = arguments
    header = "attention_forward" if node.op == FORWARD else "attention_backward"
    return [_call(header, node, operands, SAFE_SOFTMAX if is_safe else SOFTMAX, Numbers(*numbers))]


RULES.update({FORWARD: _found, BACKWARD: _found})


def _flash(header: str, node: Node, operands: list[Any], dropout: Any, is_causal: Any, scale: Any) -> list[Node] | None:
    query, key, value, mask = operands[:4]
    # ATen scales the -inf of its causal mask too, so what it gives for other scales is not attention.
    if dropout != 0 or not (scale is None or (isinstance(scale, int | float) and 1e-30 < scale < 1e5)):
        return None
    if not (_fit(node, query, key, value) and isinstance(is_causal, bool)):
        return None
    batch, heads, queries, size = query.type.shape
    keys = key.type.shape[2]
    scores = batch, heads, queries, keys
    if mask and is_causal:
        return None
    if type(mask) is Value and not (len(mask.type.shape) in (2, 4) and broadcasts_to(mask.type.shape, scores)):
        return None
    if not is_faster(evaluate(queries), evaluate(keys), evaluate(size), is_causal):
        return None
    call = _call(header, node, operands, FLASH, Numbers(1.0, 1.0, float(scale or 0), 1.0, 0.0), is_causal)
    return [with_rerun(call, node)]


def _call(header: str, node: Node, operands: list[Any], form: int, numbers: Numbers, is_causal: bool = False) -> Node:
    formula = ComputedMask(*operands[3]) if type(operands[3]) is tuple else None
    operands = [*operands[:3], None, *operands[4:]] if formula else operands
    query, key, value, mask = operands[:4]
    batch, heads, queries, size = query.type.shape
    _, key_heads, keys, _ = key.type.shape
    outputs = (*node.outputs, None) if len(node.outputs) == 3 else node.outputs  # ATen has no gradient of the scores
    tensors = (*operands, *outputs)
    layouts = [(*(*value.type.strides, 0)[:4], value.type.dtype.itemsize) if value else (0,) * 5 for value in tensors]
    if mask:
        layouts[3] = *broadcast_strides(mask.type, (batch, heads, queries, keys)), mask.type.dtype.itemsize
    kernel, flat = KERNELS[header], (*itertools.chain(*layouts), *[0] * 5 * (12 - len(layouts)))
    bounds: Any = None, None
    computed: Any = 0, 0, 0, 0
    if formula:
        bounds, type_of_bounds = formula[2:], formula.lowest.type
        computed = *broadcast_strides(type_of_bounds, type_of_bounds.shape)[:3], formula.dtype.itemsize
    sizes = batch, key_heads, heads // key_heads, queries, keys, size, value.type.shape[3]
    changes = node.kwargs.get(CHANGES, ())
    is_filled = (formula.dtype if formula else mask and mask.type.dtype) == BOOL
    bound = bound_of_changes(changes, is_filled) or (-1.0, 0.0)
    integers = *sizes, is_causal, form, flat, computed[:3], computed[3], 0, len(changes)
    values = *bounds, *tensors, *integers, *numbers, *bound
    call = kernel(node, **dict(zip((*kernel.reads, *kernel.writes, *kernel.lengths), values, strict=True)))
    subgraphs = {"formula": formula and tuple(formula), CHANGES: changes}
    return replace(call, kwargs={**call.kwargs, **{name: item for name, item in subgraphs.items() if item}})


def _fit(node: Node, query: Value, key: Value, value: Value) -> bool:
    dtype = query.type.dtype
    if not (dtype == key.type.dtype == value.type.dtype and (dtype == FLOAT32 or _is_widened(dtype))):
        return False
    tensors = [item for item in (*node.args, *node.kwargs.values(), *node.results) if type(item) is Value]
    if any(tensor.type.dtype not in (dtype, FLOAT32) or tensor.type.numel == 0 for tensor in tensors):
        return False
    if any(len(operand.type.shape) != 4 for operand in (query, key)) or key.type.shape != value.type.shape:
        return False
    in_rows = [tensor.type for tensor in (query, key, value, *node.results) if len(tensor.type.shape) == 4]
    if any(type.strides[3] != 1 and type.shape[3] != 1 for type in in_rows):
        return False
    batch, heads, _, size = query.type.shape
    key_batch, key_heads, _, key_size = key.type.shape
    return (batch, size) == (key_batch, key_size) and evaluate(heads % key_heads) == 0


def _is_widened(dtype: DType) -> bool:
    """The kernel computes in float32, which outruns ATen's on AVX512-BF16 but cannot keep up with AMX."""
    return dtype.name == "bfloat16" and not torch_compat.has_amx()


def is_faster(queries: int, keys: int, size: int, is_causal: bool = False) -> bool:
    if not matrix_instruction().beats_aten:
        return False
    if size > MAX_HEAD_SIZE or (queries < 64 and keys > 4 * queries):  # too few queries to repay copying the keys
        return False
    if host_target() == AVX2:  # both are near its peak, and ATen's larger blocks suit heads that outgrow the cache
        return is_causal or size < 128 or keys * size <= 1 << 17
    return True
