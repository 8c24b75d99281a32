"""Draws dropout masks in C. The masks and the generator's state are ATen's, so any call may be left to ATen.

The kernel advances torch's own generator under that generator's lock. ATen draws until it is built, and for good if it
fails a first check against ATen.
"""

import ctypes
import functools
import math
import struct
from collections.abc import Callable
from concurrent.futures import Future

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.errors import CompilerMissing
from foregrad.native.compiler import build, host_target
from foregrad.native.library import Library
from foregrad.native.threads import runtime_address
from foregrad.tensor_types import type_of
from foregrad.torch_compat import generators

OPERATOR = "aten.bernoulli_.float"
MIN_ELEMENTS = 8192

Kernel = Callable[[Tensor, float, torch.Generator], bool]


def start_build() -> Future[Library]:
    return build(f'#define FG_LANES {host_target().vector_bytes // 4}\n#include "foregrad.h"\n#include "twister.h"\n')


def accelerated(in_aten: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Stands in for the operator. Nothing waits for the build."""
    try:
        library = start_build()
    except CompilerMissing:
        return in_aten

    def bernoulli(mask: Tensor, p: float = 0.5, generator: torch.Generator | None = None) -> Tensor:
        kernel = generator is None and _is_eligible(mask, p) and library.done() and _checked_kernel(library)
        return mask if kernel and kernel(mask, p, torch.default_generator) else in_aten(mask, p, generator=generator)

    return bernoulli


def _is_eligible(mask: Tensor, p: float) -> bool:
    # A mode must see the operator.
    if torch.overrides.has_torch_function((mask,)) or torch_compat.dispatch_mode_count():
        return False
    if not (mask.is_cpu and mask.dtype is torch.bool and mask.numel() >= MIN_ELEMENTS and 0 <= p <= 1):
        return False
    return mask.is_contiguous() or type_of(mask).is_dense


@functools.cache
def _checked_kernel(library: Future[Library]) -> Kernel | None:
    """Some builds of torch draw with MKL instead, and the layout of a generator is not promised."""
    if library.exception() or (offset := generators.engine_offset()) is None:
        return None
    function = library.result().draw_mask

    def kernel(mask: Tensor, p: float, generator: torch.Generator) -> bool:
        address, bound = generators.address_of(generator), math.ceil(p * 2**53)
        numbers = mask.data_ptr(), mask.numel(), bound, address + generators.LOCK_OFFSET, address + offset
        runtime, threads = ctypes.c_int64(runtime_address()), ctypes.c_int64(torch.get_num_threads())
        return bool(function(runtime, threads, struct.pack("5q", *numbers)))

    ours, theirs = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    for p in (0.9, 0.3):
        got, want = (torch.zeros(3, MIN_ELEMENTS // 3 + 2, dtype=torch.bool, device="cpu").t() for _ in range(2))
        want.bernoulli_(p, generator=theirs)
        if not (kernel(got, p, ours) and got.equal(want) and ours.get_state().equal(theirs.get_state())):
            return None
        for generator in (ours, theirs):  # one word, so that the next pairs straddle the blocks
            torch.rand(1, dtype=torch.float32, device="cpu", generator=generator)
    return kernel
