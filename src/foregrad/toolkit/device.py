"""Gives torch's spare device, PrivateUse1, a name, memory and kernels."""

import functools
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from foregrad import torch_compat
from foregrad.errors import ForegradError, suggestion
from foregrad.tensor_types import tensors_in
from foregrad.toolkit import device_cells, device_fallback, device_tensors
from foregrad.toolkit.device_module import DeviceModule
from foregrad.toolkit.device_runtime import Driver, Runtime
from foregrad.torch_compat import Operator, dispatcher, registry

Kernel = Callable[..., Any]

_KEY = "PrivateUse1"
_UNNAMED = "privateuseone"
# These choose their implementation by device themselves, and have none for a new one.
_CONVOLUTIONS = ("aten::convolution", "aten::_convolution", "aten::convolution_backward")
_ABOVE_AUTOGRAD: dict[str, Kernel] = {
    "aten::_has_compatible_shallow_copy_type": device_tensors.can_take_data,
    "aten::_thnn_fused_lstm_cell": device_cells.lstm,
    "aten::_thnn_fused_gru_cell": device_cells.gru,
}

_lock = threading.Lock()


def register(driver: Driver, kernels: Mapping[str, Kernel]) -> torch.device:
    with _lock:
        if (taken := dispatcher.custom_device_name()) != _UNNAMED or hasattr(torch, _UNNAMED):
            raise ForegradError(
                f"torch has room for one new device in a process, and {taken!r} has taken it. "
                f"Restart Python to register {driver.name!r}."
            )
        _check(driver)
        resolved = _resolve(kernels)
        runtime = Runtime(driver)
        # Nothing from here on can be undone.
        torch.utils.rename_privateuse1_backend(driver.name)
        dispatcher.register_device_module(driver.name, DeviceModule(f"torch.{driver.name}"))
        torch.utils.generate_methods_for_privateuse1_backend()
        runtime.open()
        _install(runtime, resolved)
        # Autograd starts its device threads at the first backward, so it has none for a device that came later.
        torch.autograd.set_multithreading_enabled(False)
    return torch.device(driver.name, 0)


def _check(driver: Driver) -> None:
    name = driver.name
    if not isinstance(name, str):
        raise TypeError(f"A device's name is a str, not {name!r}.")
    if not re.fullmatch("[a-z][a-z_]*", name):
        raise ValueError(f"A device's name has only lower-case letters and underscores, unlike {name!r}.")
    owners = torch, torch.Tensor, torch.nn.Module, torch.nn.utils.rnn.PackedSequence
    if _is_device_type(name) or any(
        hasattr(owner, attribute) for owner in owners for attribute in (name, f"is_{name}")
    ):
        raise ValueError(f"torch already uses the name {name!r}. Give the device another.")
    for role, function in vars(driver).items():
        if role != "name" and not callable(function):
            raise TypeError(f"`{role}` must be a function, not {function!r}.")


def _is_device_type(name: str) -> bool:
    try:
        torch.device(name)
    except RuntimeError:
        return False
    return True


def _resolve(kernels: Mapping[str, Kernel]) -> dict[Operator, Kernel]:
    if not isinstance(kernels, Mapping):
        raise TypeError(f"`kernels` maps names such as 'aten::mm.out' to functions, but is {kernels!r}.")
    names = set(registry.dispatcher_names())
    reserved = {op.name() for op in device_tensors.kernels()} | {"aten::copy_", "aten::_copy_from", *_ABOVE_AUTOGRAD}
    for name, kernel in kernels.items():
        if name not in names:
            hint = suggestion(name if "::" in str(name) else f"aten::{name}", names)
            raise ValueError(f"No operator is named {name!r}.{hint}")
        if not callable(kernel):
            raise TypeError(f"The kernel for {name} must be a function, not {kernel!r}.")
        if name in reserved:
            raise ValueError(f"{name} takes no kernel, as foregrad provides it.")
        if dispatcher.has_kernel(name, _KEY):
            raise ValueError(f"{name} already has a kernel for a new device.")
        if torch_compat.is_composite(torch_compat.operator_qualified(name)):
            raise ValueError(
                f"{name} has no derivative of its own, so a kernel for it would break autograd. "
                "Write kernels for the operators that it calls."
            )
    return {torch_compat.operator_qualified(name): kernel for name, kernel in kernels.items()}


def _install(runtime: Runtime, user_kernels: dict[Operator, Kernel]) -> None:
    def run(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
        if kernel := user_kernels.get(op):
            # Such a tensor's memory does not hold its values.
            tensors = tensors_in([args, list(kwargs.values())])
            plain = all(not (tensor.is_conj() or tensor.is_neg()) for tensor in tensors)
            if plain and (result := kernel(*args, **kwargs)) is not NotImplemented:
                return result
        return device_fallback.run_on_cpu(runtime, op, args, kwargs)

    # A generic kernel outranks a fallback. Where the CPU has a better one, ask for that.
    generic = "CompositeExplicitAutograd", "CompositeImplicitAutograd"
    outranked = [
        name
        for name in registry.dispatcher_names()
        if name.startswith("aten::")
        and dispatcher.has_kernel(name, "CPU")
        and any(dispatcher.has_kernel(name, key) for key in generic)
    ]
    kernels: dict[Operator, Kernel] = {
        **{
            op: functools.partial(run, op)
            for op in (*user_kernels, *map(torch_compat.operator_qualified, (*outranked, *_CONVOLUTIONS)))
        },
        **device_tensors.kernels(),
        torch_compat.operator_qualified("aten::_copy_from"): functools.partial(device_fallback.copy, runtime.driver),
    }
    _library("_").fallback(_entry(run), _KEY)
    for op, kernel in kernels.items():
        _library(op.namespace).impl(op, _entry(kernel), _KEY)
    for key in ("Conjugate", "Negative"):  # these resolve their bit by copying, which must not come back to them
        _library("aten").impl("_copy_from", torch.library.fallthrough_kernel, key)
    for name, kernel in _ABOVE_AUTOGRAD.items():
        for key in (_KEY, f"Autograd{_KEY}"):
            _library("aten").impl(torch_compat.operator_qualified(name), torch_compat.hidden_from_dynamo(kernel), key)


@functools.cache  # a library's kernels last only as long as it does
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")


def _entry(kernel: Kernel) -> Kernel:
    """A kernel written in C++ is seen by neither Dynamo, function modes nor autograd, and this one must not be."""

    @torch_compat.hidden_from_dynamo
    def enter(*args: Any, **kwargs: Any) -> Any:
        with torch_compat.no_function_modes(), torch_compat.below_autograd():
            return kernel(*args, **kwargs)

    return enter
