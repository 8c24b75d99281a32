"""Importing this makes the simulated chip PyTorch's device "npu"."""

import torch
from chip import Chip

import foregrad.devices

chip = Chip()


def fits(*items):
    """Whether the chip can take these: real numbers, and float32 tensors of its own that are not empty."""
    return all(
        item.is_npu and item.dtype == torch.float32 and item.numel()
        if isinstance(item, torch.Tensor)
        else isinstance(item, int | float)
        for item in items
    )


def describe(item):
    if not isinstance(item, torch.Tensor):
        return item
    return item.data_ptr(), item.shape, [stride * item.itemsize for stride in item.stride()]


def execute(instruction, result, *operands):
    chip.execute(instruction, *map(describe, (result, *operands)))
    return result


def can_multiply(a, b):
    return fits(a, b) and a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0]


# A kernel takes the cases that the chip can do, and leaves the others, mistakes included, to the CPU.


def mm(a, b):
    if not can_multiply(a, b):
        return NotImplemented
    return execute("matmul", a.new_empty(a.shape[0], b.shape[1]), a, b)


def addmm(bias, a, b, *, beta=1, alpha=1):
    if not (can_multiply(a, b) and fits(bias) and bias.shape == b.shape[1:] and beta == alpha == 1):
        return NotImplemented
    product = mm(a, b)
    return execute("add", product, product, bias)


def mul(a, b):
    if not fits(a, b) or not isinstance(a, torch.Tensor) or (isinstance(b, torch.Tensor) and a.shape != b.shape):
        return NotImplemented
    return execute("multiply", torch.empty_like(a), a, b)


def relu(x):
    return execute("maximum", torch.empty_like(x), x, 0) if fits(x) else NotImplemented


device = foregrad.devices.register(
    "npu",
    allocate=chip.allocate,
    free=chip.free,
    copy_to_device=chip.write,
    copy_to_host=chip.read,
    kernels={"aten::mm": mm, "aten::addmm": addmm, "aten::mul.Tensor": mul, "aten::relu": relu},
)
