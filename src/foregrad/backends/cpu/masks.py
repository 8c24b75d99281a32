"""Draws dropout masks in C. The masks and the generator's state are ATen's, so any call may be left to ATen."""

import concurrent.futures.thread
import ctypes
import functools
import gc
import math
import operator
import selectors
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from itertools import chain, tee
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.errors import CompilerMissing
from foregrad.native.compiler import build, host_target
from foregrad.native.library import Library
from foregrad.tensor_types import type_of

OPERATOR = "aten.bernoulli_.float"
MIN_ELEMENTS = 8192
STATE_BYTES = 5056

Kernel = Callable[..., int]
_holding_the_gil = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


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
        return mask if kernel and _draw_alone(kernel, mask, p) else in_aten(mask, p, generator=generator)

    return bernoulli


def _is_eligible(mask: Tensor, p: float) -> bool:
    # A mode must see the RNG op, and its Python code could let another thread run.
    if torch.overrides.has_torch_function((mask,)) or torch_compat.dispatch_mode_count():
        return False
    if not (mask.is_cpu and mask.dtype is torch.bool and mask.numel() >= MIN_ELEMENTS and 0 <= p <= 1):
        return False
    return mask.is_contiguous() or type_of(mask).is_dense


@functools.cache
def _checked_kernel(library: Future[Library]) -> Kernel | None:
    """Some builds of torch draw with MKL instead, and the layout of a generator's state is not promised."""
    ours, theirs = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    if library.exception() or ours.get_state().numel() != STATE_BYTES:
        return None
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return None
    kernel = _holding_the_gil(("draw_mask", library.result()))
    for p in (0.9, 0.3):
        got, want = (torch.zeros(3, MIN_ELEMENTS // 3 + 2, dtype=torch.bool, device="cpu").t() for _ in range(2))
        want.bernoulli_(p, generator=theirs)
        if not (all(_draw(kernel, got, p, ours)) and got.equal(want) and ours.get_state().equal(theirs.get_state())):
            return None
        for generator in (ours, theirs):  # one word, so that the next pairs straddle the blocks
            torch.rand(1, dtype=torch.float32, device="cpu", generator=generator)
    return kernel


def _draw(kernel: Kernel, mask: Tensor, p: float, generator: torch.Generator) -> Iterator[Any]:
    """Draws while it is consumed, and runs no Python code then. It has succeeded if all its items are true."""
    fill = functools.partial(kernel, mask.data_ptr(), mask.numel(), math.ceil(p * 2**53))
    state, advanced = tee(map(operator.call, [generator.get_state]))
    return chain(map(fill, map(Tensor.data_ptr, state)), map(generator.set_state, advanced))


def _draw_alone(kernel: Kernel, mask: Tensor, p: float) -> bool:
    """Draws from the default generator, unless another thread may be drawing.

    The generator's lock is out of reach. So this finds every other thread waiting, and then keeps the GIL until the
    new state is set. That is why it is one chain of built-in iterators: Python switches threads only between bytecodes.
    """
    frames = chain.from_iterable(map(dict.values, map(operator.call, [sys._current_frames])))
    are_waiting = map(OUTSIDE_ATEN.__contains__, map(operator.attrgetter("f_code"), frames))
    outcomes, collects = chain(are_waiting, _draw(kernel, mask, p, torch.default_generator)), gc.isenabled()
    try:
        gc.disable()  # finalizers are Python code
        return all(outcomes)
    finally:
        # They may hold this very frame, and that cycle would keep the program's tensors.
        del frames, are_waiting, outcomes
        if collects:
            gc.enable()


# A thread whose innermost frame runs one of these is not inside ATen. Queues, events and joins end up in them.
OUTSIDE_ATEN = {
    function.__code__
    for function in (
        _draw_alone,
        threading.Condition.wait,
        getattr(threading.Thread, "_wait_for_tstate_lock", threading.Thread.join),
        concurrent.futures.thread._worker,
        selectors.DefaultSelector.select,
        getattr(selectors, "PollSelector", selectors.SelectSelector).select,
    )
}
