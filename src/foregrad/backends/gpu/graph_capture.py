"""Captures a program as a CUDA graph, and leaves the GPU usable if that fails. Callers take turns."""

import ctypes
import functools
import gc
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad.backends.program import Executable
from foregrad.native.cuda import driver
from foregrad.native.frames import current_frames
from foregrad.torch_compat import gpu, streams

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_JOINS = "join", "_wait_for_tstate_lock"
_QUIET = "torch.", "foregrad.native."  # as are the threads that pin memory and that build kernels


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self.device, self.index = device, device.index
        self.rng_stream: torch.cuda.Stream | None = None
        self.idle = deque[torch.cuda.Stream]()  # those of graphs that are gone

    def context(self) -> tuple[Any, ...] | None:
        """What a recording holds fixed, besides addresses. None inside the user's own capture."""
        if torch.cuda.is_current_stream_capturing():
            return None
        return gpu.raw_stream(self.index), torch.is_inference_mode_enabled(), streams.kernel_settings()

    def wait_for_rng_ops(self) -> None:
        """All graphs read the generator's position from one tensor, which each capture and each replay overwrites."""
        if self.rng_stream is None or self.rng_stream.cuda_stream != gpu.raw_stream(self.index):
            before, self.rng_stream = self.rng_stream, torch.cuda.current_stream(self.index)
            if before is not None:
                self.rng_stream.wait_stream(before)

    def wait_for(self, readers: Iterable[torch.Stream]) -> None:
        for reader in readers:
            stream = torch.cuda.Stream(
                stream_id=reader.stream_id, device_index=reader.device_index, device_type=reader.device_type
            )
            torch.cuda.current_stream(self.index).wait_stream(stream)

    def may_capture(self) -> bool:
        """If not, the program runs as usual, and a later call asks again."""
        return not (streams.CAPTURE_HOLDS_GENERATOR and _another_thread_may_use_rng())

    def _new_stream(self) -> torch.cuda.Stream:
        """torch's own come from a pool, and another thread's work on one would be captured too."""
        with driver.device(self.index).made_current():
            status = driver.library().cuStreamCreate(ctypes.byref(handle := ctypes.c_void_p()), _NON_BLOCKING)
        driver.check(status, "make a stream")
        return torch.cuda.ExternalStream(handle.value, self.device)

    def capture(self, program: Executable, inputs: Sequence[Tensor]) -> tuple[Callable[[], None], list[Tensor]]:
        """Runs nothing. Gives the function that launches the graph, and the tensors that it will fill."""
        caller, was_collecting = torch.cuda.current_stream(self.index), gc.isenabled()
        self.wait_for_rng_ops()
        # torch keeps a cuBLAS workspace for each stream, and graphs that may run at once must not share one.
        private = self.idle.popleft() if self.idle else self._new_stream()
        private.wait_stream(caller)
        try:
            gc.disable()  # destroying another graph would break the capture
            with torch.cuda.stream(private), streams.synchronizing_afterwards():
                graph, outputs = self._captured(lambda: program([*inputs], {}), may_repair=True)
            weakref.finalize(graph, self.idle.append, private)
            return graph.replay, outputs
        finally:
            if was_collecting:
                gc.enable()
            caller.wait_stream(private)

    def _captured(self, action: Callable[[], Any], may_repair: bool) -> tuple[torch.cuda.CUDAGraph, Any]:
        # In a shared pool, one graph's temporaries could lie where another's outputs are.
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        with torch.inference_mode(False):  # the generator's tensors outlive this call
            graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return graph, action()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                # The allocator of pinned memory still points to the graph, and cannot be told to stop.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(graph))
                streams.close_pool(self.index, pool)
                if may_repair:  # the generator refuses to draw until some capture has ended well
                    self._captured(lambda: torch.ones(1, device=self.device), may_repair=False)
                raise


def _another_thread_may_use_rng() -> bool:
    """Whether one is running a program that uses torch, and is not just waiting for a thread or a backward."""
    for thread, innermost in current_frames().items():
        is_waiting = innermost.f_code is streams.BACKWARD_CODE or innermost.f_code.co_name in _JOINS
        scopes = (frame.f_globals for frame, _ in traceback.walk_stack(innermost))
        uses_torch = any("torch" in scope and not scope.get("__name__", "").startswith(_QUIET) for scope in scopes)
        if thread != threading.get_ident() and uses_torch and not is_waiting:
            return True
    return False


_recorder = functools.cache(Recorder)


def recorder_for(tensors: Sequence[Tensor | None]) -> Recorder | None:
    return next((_recorder(tensor.device) for tensor in tensors if tensor is not None and tensor.is_cuda), None)
