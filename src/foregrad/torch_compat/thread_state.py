"""What torch keeps for each thread, and context managers change."""

from collections.abc import Callable
from typing import Any

import torch

from foregrad.torch_compat.fake import forget_fake_mode

_C: Any = torch._C


def save_thread_state() -> Callable[[], None]:
    """Gives the function that puts it back."""
    dispatch_modes = [*map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack()))]
    function_modes = [*map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))]
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    transforms = _C._functorch.get_dynamic_layer_stack_depth()
    flags = [(put, get()) for get, put in _FLAGS]

    def restore() -> None:
        _C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(transforms)
        while _C._len_torch_dispatch_stack():
            _C._pop_torch_dispatch_stack(None)
        for mode in dispatch_modes:
            _C._push_on_torch_dispatch_stack(mode)
        while _C._len_torch_function_stack():
            _C._pop_torch_function_stack()
        for mode in function_modes:
            _C._push_on_torch_function_stack(mode)
        while (top := _C._autograd._top_saved_tensors_default_hooks(True)) and top != hooks:
            _C._autograd._pop_saved_tensors_default_hooks()
        if hooks and not top:
            _C._autograd._push_saved_tensors_default_hooks(*hooks)
        for key in _KEYS:
            _C._dispatch_tls_set_dispatch_key_included(key, included.has(key))
            _C._dispatch_tls_set_dispatch_key_excluded(key, excluded.has(key))
        for put, flag in flags:
            put(flag)
        forget_fake_mode()

    return restore


_KEYS = [getattr(_C.DispatchKey, name) for name in ("Meta", "AutocastCPU", "AutocastCUDA")]  # guards restore the others
_FLAGS = (
    (torch.is_grad_enabled, _C._set_grad_enabled),
    (_C._is_fwd_grad_enabled, _C._set_fwd_grad_enabled),
    (_C._is_multithreading_enabled, _C._set_multithreading_enabled),
    (_C._only_lift_cpu_tensors, _C._set_only_lift_cpu_tensors),
)
