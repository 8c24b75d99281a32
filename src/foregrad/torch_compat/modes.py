"""Dispatch modes, and the switches of the dispatcher."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.backends import mha
from torch.utils import _python_dispatch, checkpoint
from torch.utils._device import DeviceContext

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
dispatch_mode_count = _C._len_torch_dispatch_stack
function_mode_count = _C._len_torch_function_stack
push_function_mode = _C._push_on_torch_function_stack
set_grad_enabled = _C._set_grad_enabled
is_deterministic = _C._get_deterministic_algorithms
is_profiling = functools.partial(getattr, torch.autograd.profiler, "_is_profiler_enabled")
no_python_dispatcher = _C._DisablePythonDispatcher


_precision = _C._get_fp32_precision_getter
_HAS_GPU = torch.backends.cuda.is_built()


def backend_flags() -> tuple[Any, ...]:
    """Those that choose the operators of a trace, their layouts or our kernels. ATen reads the others as it runs."""
    return (
        _C._get_flash_sdp_enabled(),
        _C._get_math_sdp_enabled(),
        _C._get_overrideable_sdp_enabled(),
        _C._get_math_sdp_allow_fp16_bf16_reduction(),
        _C._get_mkldnn_enabled(),
        _C._get_nnpack_enabled(),
        _precision("mkldnn", "matmul") == "bf16",
        _HAS_GPU and _gpu_flags(),
        mha._is_fastpath_enabled,
        checkpoint._enable_checkpoint_early_stop,
    )


def _gpu_flags() -> tuple[Any, ...]:
    return (
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
        *_C._get_sdp_priority_order(),
        _C._get_cudnn_enabled(),
        _precision("cuda", "matmul") == "tf32",  # another compiler may build it in
    )


def reduced_precisions() -> set[tuple[str, str]]:
    """The devices and the kinds of operator for which ATen may round float32 operands to fewer bits."""
    backends = ("cpu", "mkldnn", "bf16"), ("cuda", "cuda", "tf32")
    kinds = "matmul", "conv"
    return {(device, kind) for device, name, low in backends for kind in kinds if _precision(name, kind) == low}


def generator_id(generator: torch.Generator) -> int:
    """The dispatcher may wrap one generator in several Python objects."""
    return generator._cdata  # type: ignore[attr-defined]


def function_modes() -> tuple[Any, ...]:
    return tuple(map(_C._get_function_stack_at, range(function_mode_count())))


def is_our_mode(mode: Any) -> bool:
    return type(mode).__module__.startswith("foregrad.")


def pop_our_function_modes() -> Iterator[Any]:
    """From the top down to the first of another's."""
    while function_mode_count() and is_our_mode(function_modes()[-1]):
        yield _C._pop_torch_function_stack()


@contextlib.contextmanager
def without_callers_modes() -> Iterator[tuple[Any, ...]]:
    """Gives the function modes that it has taken off the stack. A default device's stays, at the bottom."""
    modes: tuple[Any, ...] = ()
    try:
        while has_callers_modes():
            modes = _C._pop_torch_function_stack(), *modes
        yield modes
    finally:
        for mode in modes:
            push_function_mode(mode)


def has_callers_modes() -> bool:
    return any(type(mode) is not DeviceContext for mode in function_modes()[-1:])


@contextlib.contextmanager
def under_modes(modes: Sequence[Any] | None) -> Iterator[None]:
    """Unlike a `with` for each, it calls nothing of theirs."""
    with contextlib.ExitStack() as stack:
        for mode in modes or ():
            push_function_mode(mode)
            stack.callback(_C._pop_torch_function_stack)
        yield


def call_kernel(op: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Goes straight to the device's kernel, so a mode sees only the operators that the kernel calls."""
    key = _C._parse_dispatch_key(_C._dispatch_key_for_device(device.type))
    return op.redispatch(_C.DispatchKeySet(key), *args, **kwargs)


@contextlib.contextmanager
def only_mode(mode: Any) -> Iterator[None]:
    with _python_dispatch._disable_current_modes(), mode:
        yield


def _any_autocast() -> bool:
    return _C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")  # which torch's own test leaves out


any_autocast = _any_autocast if torch.backends.mps.is_built() else _C._is_any_autocast_enabled


def autocast_settings() -> tuple[Any, ...]:
    """The dtype or None for the CPU, for CUDA and for any other accelerator, and whether casts are cached."""
    devices = "cpu", "cuda", getattr(torch.accelerator.current_accelerator(), "type", "cpu")
    dtypes = [torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None for device in devices]
    return *dtypes, torch.is_autocast_cache_enabled()
