"""What custom operators and new devices need to take part in dispatch. Only the toolkit imports this."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from foregrad.torch_compat.modes import function_mode_count, no_function_modes
from foregrad.torch_compat.operators import Operator

_C: Any = torch._C

custom_device_name = _C._get_privateuse1_backend_name
register_device_module = torch._register_device_module
set_conjugate_bit, set_negative_bit = _C._set_conj, _C._set_neg
has_kernel = _C._dispatch_has_kernel_for_dispatch_key


def _key_set(*names: str) -> Any:
    return functools.reduce(operator.or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names))


_CPU_KEYS = _key_set("CPU")


def call_cpu_kernel(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """Wherever the arguments are."""
    return op.redispatch(_CPU_KEYS, *args, **kwargs)


def empty_on_custom_device(dtype: torch.dtype) -> Tensor:
    """Made without the dispatcher. Its storage is not from the device's allocator."""
    return _C._acc.create_empty_tensor((0,), dtype)


def address_of_impl(tensor: Tensor) -> int:
    return tensor._cdata


class DeviceModule:
    """What torch asks of `torch.<device>` by a private name."""

    def _is_in_bad_fork(self) -> bool:
        return False


def call_after_autograd(op: Operator, keys: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with without_autograd():
        return op.redispatch(keys & _C._after_autograd_keyset, *args, **kwargs)


def call_after_versioning(op: Operator, keys: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return op.redispatch(keys & _C._after_ADInplaceOrView_keyset, *args, **kwargs)


any_requires_grad = _C._any_requires_grad
is_forward_grad_enabled = _C._is_fwd_grad_enabled
forward_grad_mode = forward_ad._set_fwd_grad_enabled


SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction


def apply_at_this_level(function: type[SingleLevelFunction], *args: Any) -> Any:
    """For an Autograd kernel, which torch.func calls once for each of its levels."""
    allowed = _C._functorch.get_single_level_autograd_function_allowed()
    _C._functorch.set_single_level_autograd_function_allowed(True)
    try:
        return function.apply(*args)
    finally:
        _C._functorch.set_single_level_autograd_function_allowed(allowed)


def forward_mode_depth() -> int:
    levels = _C._functorch.get_interpreter_stack() or ()
    return sum(level.key() == _C._functorch.TransformType.Jvp for level in levels)


without_autograd = _C._AutoDispatchBelowAutograd
_CPU_TENSOR, _CUDA_TENSOR = (
    _key_set(key, "ADInplaceOrView", f"Autograd{key}", f"Autocast{key}").raw_repr() for key in ("CPU", "CUDA")
)
_CPU_CALL, _CUDA_CALL = (_key_set(key, f"Autograd{key}").raw_repr() for key in ("CPU", "CUDA"))


def is_plain_cpu(tensor: Tensor) -> bool:
    return _C._dispatch_keys(tensor).raw_repr() == _CPU_TENSOR


def is_plain_cuda(tensor: Tensor) -> bool:
    return _C._dispatch_keys(tensor).raw_repr() == _CUDA_TENSOR


def are_calls_watched() -> bool:
    """By something that `tensor_guard` does not see."""
    return forward_ad._current_level >= 0 or function_mode_count() > 0 or torch.autograd.profiler._is_profiler_enabled


def intercept_calls(packet: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """It lasts until an overload is added or removed."""
    packet._op = functools.wraps(packet._op)(wrap(packet._op))


def are_plain_cpu_keys(keys: Any) -> bool:
    """In an Autograd kernel: whether only the CPU's is left to run."""
    return keys.raw_repr() == _CPU_CALL


def are_plain_cuda_keys(keys: Any) -> bool:
    return keys.raw_repr() == _CUDA_CALL


@contextlib.contextmanager
def as_at_top_level() -> Iterator[None]:
    """Undoes, for a while, whatever modes and kernels further up the stack have switched."""
    included, excluded = _key_set("BackendSelect", "ADInplaceOrView"), _key_set("AutocastCPU", "AutocastCUDA")
    with (
        _python_dispatch._disable_current_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        no_function_modes(),
        _C._ForceDispatchKeyGuard(included, excluded),
    ):
        yield
