"""Tensors, and the modules and containers that hold them."""

import dataclasses
import functools
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor

_C: Any = torch._C

empty_cpu = _C._dynamo.guards._empty_strided_cpu
reinterpret = _C._dynamo.guards._reinterpret_tensor
make_wrapper: Any = Tensor._make_wrapper_subclass
as_subclass: Any = Tensor._make_subclass
no_torch_function_override = _C._disabled_torch_function_impl
tree_flatten, tree_unflatten = pytree.tree_flatten, pytree.tree_unflatten
tree_flatten_with_path, key_text = pytree.tree_flatten_with_path, pytree.keystr
map_leaves, map_tensors = pytree.tree_map, functools.partial(pytree.tree_map_only, Tensor)
register_container = pytree.register_pytree_node
is_container = pytree.SUPPORTED_NODES.__contains__
increment_versions = _C._increment_version
share_storage = torch._functionalize_unsafe_set
# These tell how the caller came by a tensor. Each is None, false or 0 for a new one.
ORIGIN_ATTRIBUTES = frozenset(
    {"_base", "_is_view", "is_shared", "output_nr", "retains_grad", "_backward_hooks", "_post_accumulate_grad_hooks"}
)
is_alias_of = _C._is_alias_of


def has_symbolic_sizes(tensor: Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


_hook_table, _retains_grad = operator.attrgetter("_backward_hooks"), operator.attrgetter("retains_grad")


def hooks_of(tensor: Tensor) -> tuple[Callable[..., Any] | None, ...]:
    """What autograd calls with the tensor's gradient, in order. None stands for `retain_grad`."""
    hooks = tensor._backward_hooks
    return (*(hooks.values() if hooks else ()), *[None] * tensor.retains_grad)


def have_hooks(tensors: Sequence[Tensor]) -> bool:
    """Whether `hooks_of` gives anything for any of them."""
    return any(map(_hook_table, tensors)) or any(map(_retains_grad, tensors))


def mark_as_parameter(tensor: Tensor) -> None:
    tensor._is_param = True


def is_zero_tensor(tensor: Tensor) -> bool:
    """Autograd's all-zero tensor, which has no memory."""
    return tensor._is_zerotensor()


def overrides_operators(kind: type) -> bool:
    if kind is Tensor:
        return False
    dispatches = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__  # type: ignore[attr-defined]
    return dispatches or kind.__torch_function__ is not no_torch_function_override  # type: ignore[attr-defined]


def finish_collective(tensor: Any) -> None:
    if type(tensor).__name__ == "AsyncCollectiveTensor" and not overrides_operators(type(tensor.elem)):
        tensor.trigger_wait()


def without_unused_sizes(wrapper: Any, context: Any) -> Any:
    """DTensor flattens to a context that has its sizes, and ignores those when it is put together again."""
    kind: Any = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    if not isinstance(wrapper, kind):
        return context
    spec = wrapper._spec
    blank = spec.tensor_meta._replace(shape=(), stride=())
    if context[0] is spec:  # in torch 2.11
        return dataclasses.replace(spec, tensor_meta=blank), *context[1:]
    return tuple(blank if item is spec.tensor_meta else item for item in context)


def share_ragged_size(jagged: Any, shape: Sequence[Any]) -> None:
    """Gives the ragged size in `shape` to jagged tensors that are later built on the same offsets as this one."""
    from torch.nested._internal.nested_tensor import _tensor_symint_registry

    _tensor_symint_registry[jagged._offsets if jagged._lengths is None else jagged._lengths] = shape[jagged._ragged_idx]


def tensor_guard(tensors: Sequence[Tensor], layouts: Sequence[Any] = ()) -> Callable[..., bool]:
    """A check, in C++, that tensors match these in class, dispatch keys, dtype, device, layout and requires_grad.

    `layouts` gives each one's shape and strides. Those that are formulas are not checked. It fails if one tensor
    is given twice.
    """
    layouts = layouts or [(tensor.shape, tensor.stride()) for tensor in tensors]
    sizes, strides = ([[n if type(n) is int else None for n in layout[part]] for layout in layouts] for part in (0, 1))
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# All that `call_with_hooks` reads of a module, besides `forward`.
CALL_STATE = (
    *(*_HOOK_TABLES, "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs", "_forward_hooks_always_called"),
    "_is_full_backward_hook",
)
GLOBAL_HOOK_TABLES = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOK_TABLES]


def hook_tables(module: torch.nn.Module) -> list[dict[Any, Any]]:
    return [getattr(module, name) for name in _HOOK_TABLES]


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Apart from those that all modules have."""
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


MODULE_CALL = torch.nn.Module.__call__.__code__
# `__call__`, but without what `Module.compile` has set. The second also leaves out the hooks that all modules have.
call_with_all_hooks = _call = torch.nn.Module._call_impl
_no_hooks: dict[str, Any] = {name: {} for name in _call.__globals__ if name.startswith("_global_") and "_hooks" in name}
call_with_hooks = types.FunctionType(_call.__code__, _call.__globals__ | _no_hooks, closure=_call.__closure__)


def child_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def tensor_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    return [module._parameters, module._buffers, vars(module)]


def transient_buffers(module: torch.nn.Module) -> set[str]:
    """Those that its `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def is_script_module(owner: Any) -> bool:
    """Of the owner of a TorchScript method, which may also be an object of a C++ class."""
    return not owner._type().qualified_name().startswith("__torch__.torch.classes.")
