"""Notices when `torch.library` changes an operator that was traced. It tells nobody, so its methods are wrapped."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch.library import Library

from foregrad import torch_compat
from foregrad.torch_compat.detours import current_detours

_watched: set[str] = set()  # like "mine::scale", with no overload
_kernels: set[str] = set()  # those of the watched operators, like "mine/scale.out/CPU"
# The identities of the code through which Python calls an operator.
OPERATOR_CALLS = frozenset(id(kind.__call__.__code__) for kind in (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def watch_operator(op: Any) -> bool:
    """False for ATen's, which cannot be defined again."""
    name = getattr(op, "overloadpacket", op)._qualified_op_name
    if name not in _watched and not name.startswith(("aten::", "prims::")):
        _wrap_methods()
        _watched.add(name)
        _list_kernels()
    return name in _watched


def _list_kernels() -> None:
    _kernels.clear()
    _kernels.update(key for key in [*torch.library._impls] if _operator_of(key) in _watched)


def _operator_of(text: str) -> str:
    """Of a schema, an overload's name or a kernel's key."""
    return text.replace("/", "::", 1).partition("/")[0].partition("(")[0].partition(".")[0].strip()


def _named(library: Any, op: Any = None, *args: Any, **kwargs: Any) -> list[str]:
    op = op or kwargs.get("op_name") or kwargs["schema"]
    name = op if isinstance(op, str) else op.name()
    return [name if "::" in name.partition("(")[0] else f"{library.ns}::{name}"]


def _removed(*args: Any) -> list[str]:
    """An operator that is gone altogether does not count until it is defined again."""
    gone = _kernels - torch.library._impls
    return [key for key in gone if torch._C._jit_get_schemas_for_operator(_operator_of(key))]


@functools.cache
def _wrap_methods() -> None:
    for method in ("define", "impl", "_register_torch_dispatch_rule"):  # a shape rule goes through `impl` too
        _wrap(Library, method, _named)
    for method in ("register_fake", "register_autograd", "register_vmap"):
        _wrap(CustomOpDef, method, lambda definition, *args, **kwargs: [definition._qualname])
    _wrap(Library, "_destroy", _removed)
    collect = torch.library._del_library
    _wrap(torch.library, "_del_library", _removed)
    for finalizer in [*weakref.finalize._registry.values()]:  # type: ignore[attr-defined]
        if finalizer.func is collect:  # of a library that exists already
            finalizer.func = torch.library._del_library


def _wrap(owner: Any, name: str, changed: Callable[..., Iterable[str]]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def noting(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if not _watched.isdisjoint(map(_operator_of, changed(*args, **kwargs))):
            _list_kernels()
            if current_detours() is None:  # a trace sees what it defines itself
                torch_compat.note_redefinition()
        return result

    setattr(owner, name, noting)
