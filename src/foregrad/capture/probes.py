"""Asks a CPU kernel for the dtypes and strides of its results, by running it on zeros.

torch's shape rules are right about sizes, but many of them lay a result out as a decomposition would, and not as the
kernel does.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.operators import Facts, facts_of
from foregrad.device_types import device_type
from foregrad.ir import sizes
from foregrad.ir.graph import Node, Value, producers
from foregrad.ir.types import Shape, TensorType, dense_strides
from foregrad.tensor_types import to_torch_dtype, type_of

SMALL = 1 << 16  # elements. Up to here a kernel takes less time than its shape rule.
# Bytes. A model that is exported from meta tensors may need more memory than the machine has.
LARGEST = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def packets(names: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for name in names.split())


# Costly kernels whose rules are right for operands in any layout.
_EXACT = packets("mm bmm addmm baddbmm sum mean embedding embedding_dense_backward slice_backward select_backward")
_EXACT |= packets("_scaled_dot_product_flash_attention_for_cpu_backward")
_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu"  # its rule is right but for dimensions of size 1
# Their rules ask the kernel's own code for the layout, but not for the strides of dimensions of size 1.
_CONVOLUTIONS = packets("convolution convolution_backward")
# These take or make a workspace whose size no rule knows, and would read past the end of one that is too small.
_UNSAFE = packets("mkldnn_rnn_layer mkldnn_rnn_layer_backward _embedding_bag_backward _embedding_bag_dense_backward")
_UNSAFE |= packets("_embedding_bag_per_sample_weights_backward")
# LAPACK counts pivots from 1, and not every kernel checks that.
_UNSAFE |= packets("linalg_ldl_solve")


def is_worth_probing(facts: Facts, operands: Sequence[TensorType], results: Sequence[TensorType]) -> bool:
    """The rules go wrong over operands that are not contiguous, the dtypes of by-products, and the strides that
    place no element."""
    types = [*operands, *results]
    if facts.is_foreign or facts.packet in _EXACT or facts.packet in _UNSAFE or all(facts.returned):
        return False
    if not (operands and results) or any(not device_type(type).is_host or type.sparse for type in types):
        return False
    if facts.is_view:
        return any(1 in type.shape or not type.numel for type in results)
    if sum(sizes.evaluate(type.numel) for type in types) <= SMALL or not all(type.numel for type in results):
        return True
    if _is_too_large(types):
        return False
    if facts.packet in _CONVOLUTIONS and not any(1 in image.shape[1:] for image in (operands[0], results[0])):
        return False
    if facts.packet == _ATTENTION:
        return 1 in operands[0].shape[1:] or has_stray_stride(operands[0])
    has_narrow_floats = any(type.dtype.is_float and type.dtype.itemsize == 2 for type in operands)
    return (has_narrow_floats and len(results) > 1) or any(type.strides != dense_strides(type.shape) for type in types)


def rests_on_a_guess(value: Value, nodes: Sequence[Node]) -> bool:
    """Whether the value's layout may come from a rule that is often wrong, where no kernel could be probed."""
    made_by, pending, seen = producers(nodes), [value], {value}
    while pending:
        if not (node := made_by.get(pending.pop())):
            continue
        inputs = [*node.inputs]
        if not node.op.startswith("prim."):
            facts, operands = facts_of(torch_compat.operator_named(node.op)), [item.type for item in inputs]
            if facts.is_foreign or facts.packet in _EXACT or facts.packet in _CONVOLUTIONS:
                continue
            types = [*operands, *(result.type for result in node.results)]
            is_out_of_reach = any(not device_type(type).is_host for type in types) or _is_too_large(types)
            is_permuted = any(
                not type.same_layout(type._replace(strides=dense_strides(type.shape))) for type in operands
            )
            if is_out_of_reach and is_permuted and not facts.is_pointwise:
                return True
        pending += {*inputs} - seen
        seen.update(inputs)
    return False


def _is_too_large(types: Sequence[TensorType]) -> bool:
    return sum(sizes.evaluate(type.nbytes) for type in types) > LARGEST


def has_stray_stride(type: TensorType) -> bool:
    """Whether a dimension of size 1 has a stride that no other dimension explains."""
    if 1 not in type.shape:
        return False
    dims = [*zip(*sizes.evaluate(type)[:2], strict=True)]
    usual = {1, *(step for size, stride in dims if size > 1 for step in (stride, stride * size))}
    return any(stride not in usual for _, stride in dims)


def ones(type: TensorType) -> Tensor:
    tensor = zeros(type)
    tensor.as_strided((sizes.evaluate(type.extent),), (1,)).fill_(1)
    return tensor


def zeros(type: TensorType) -> Tensor:
    """NumPy's zeros take no memory until they are written."""
    type = sizes.evaluate(type)
    memory = torch.from_numpy(np.zeros(type.extent * type.dtype.itemsize, np.uint8)).untyped_storage()
    return torch.empty(0, dtype=to_torch_dtype(type.dtype), device="cpu").set_(memory, 0, type.shape, type.strides)


def as_probed(predicted: TensorType, real: Any) -> TensorType:
    """A prediction with the dtype and strides of the result that a kernel gave at the size hints."""
    if not (isinstance(real, Tensor) and real.layout == torch.strided):
        return predicted
    hinted, found = sizes.evaluate(predicted), type_of(real)
    if found.shape != hinted.shape:  # a workspace, or a result that was not asked for
        return predicted
    strides = predicted.strides if found.strides == hinted.strides else strides_for(predicted, found)
    return predicted._replace(strides=strides, dtype=found.dtype)


def strides_for(predicted: TensorType, found: TensorType) -> Shape:
    """The strides that were found, in terms of sizes that may be formulas."""
    shape, strides = predicted[:2]
    if not sizes.is_symbolic((shape, strides)):
        return found.strides
    if not sizes.evaluate(predicted).same_layout(found):
        if not found.is_dense:
            for size in shape:
                sizes.pin(size)
            return found.strides
        strides = dense_strides(shape, found.dim_order)
    # A dimension that is never stepped along takes its stride from another one.
    steps = [step for size, stride in zip(shape, strides, strict=True) for step in (stride, stride * size)]
    formulas = {sizes.evaluate(step): step for step in steps}
    return tuple(
        stride if sizes.evaluate(stride) == hinted else formulas.get(hinted, hinted)
        for stride, hinted in zip(strides, found.strides, strict=True)
    )
