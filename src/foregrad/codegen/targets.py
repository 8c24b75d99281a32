"""Which target, if any, makes the kernels for a tensor or a node."""

import torch

from foregrad.ir.graph import Node
from foregrad.ir.types import BOOL, TensorType

CPU, CUDA = "cpu", "cuda"
TARGETS = {"cpu": CPU} | ({} if torch.version.hip else {"cuda": CUDA})  # by device type; ROCm calls its devices cuda


def target_of(device: str) -> str | None:
    return TARGETS.get(device.partition(":")[0])


def has_kernels(type: TensorType) -> bool:
    """Whether generated kernels can read and write tensors of this type."""
    known_dtype = type.dtype.is_float or type.dtype.is_integer or type.dtype == BOOL
    return known_dtype and target_of(type.device) is not None and not type.sparse and 0 not in type.shape


def is_on_one_device(node: Node) -> bool:
    """A single number on the CPU can go to a GPU as an argument."""
    device = node.results[0].type.device
    types = (value.type for value in (*node.inputs, *node.results))
    return all(type.device == device or (type.device == "cpu" and type.extent == 1) for type in types)
