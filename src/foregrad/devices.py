"""Adds a device to PyTorch. See docs/devices.md."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

__all__ = ["register"]


def register(
    name: str,
    *,
    allocate: Callable[[int], int],
    free: Callable[[int], object],
    copy_to_device: Callable[[int, memoryview], object],
    copy_to_host: Callable[[int, memoryview], object],
    kernels: Mapping[str, Callable[..., Any]] | None = None,
) -> torch.device:
    """Makes `name` a device for the rest of the process, and returns it. A process can register one.

    `allocate(size)` returns the address of that many bytes, as a positive int, or raises `MemoryError`.
    `free(address)` takes them back. `copy_to_device(address, data)` writes `data` at an address, which may be inside
    a block, and `copy_to_host(address, data)` fills `data` from one. Nothing else reads or writes the device's memory.

    `kernels` maps names such as "aten::mm.out" to functions that take the operator's arguments. An operator with no
    kernel, or whose kernel returns `NotImplemented`, runs on the CPU.
    """
    from foregrad.toolkit import device, device_runtime

    driver = device_runtime.Driver(name, allocate, free, copy_to_device, copy_to_host)
    return device.register(driver, {} if kernels is None else kernels)
