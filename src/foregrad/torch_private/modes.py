"""Dispatch modes, and the switches of the dispatcher."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _python_dispatch

_C: Any = torch._C


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is already off, and the wrapper would import it

    # torch's own two also set flags for the whole process, which keep Dynamo from compiling on other threads.
    def __enter__(self) -> Any:
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: Any) -> None:
        _C._pop_torch_dispatch_stack(vars(self).get("_mode_key"))


below_autograd = _C._AutoDispatchBelowADInplaceOrView
no_autocast = _C._DisableAutocast
no_dispatch_modes = _C._DisableTorchDispatch
no_function_modes = _C.DisableTorchFunction
any_autocast = _C._is_any_autocast_enabled
dispatch_mode_count = _C._len_torch_dispatch_stack
function_mode_count = _C._len_torch_function_stack
set_grad_enabled = _C._set_grad_enabled
is_deterministic = _C._get_deterministic_algorithms
is_profiling = functools.partial(getattr, torch.autograd.profiler, "_is_profiler_enabled")
no_python_dispatcher = _C._DisablePythonDispatcher


def call_kernel(op: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Goes straight to the device's kernel, so a mode sees only the operators that the kernel calls."""
    key = _C._parse_dispatch_key(_C._dispatch_key_for_device(device.type))
    return op.redispatch(_C.DispatchKeySet(key), *args, **kwargs)


@contextlib.contextmanager
def only_mode(mode: Any) -> Iterator[None]:
    with _python_dispatch._disable_current_modes(), mode:
        yield
