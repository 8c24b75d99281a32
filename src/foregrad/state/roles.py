"""Whose code is followed, and how closely."""

import enum
import sys
import types
import weakref
from typing import Any

from foregrad import torch_compat
from foregrad.capture.tracer import Tracer
from foregrad.state import frames


class Role(enum.Enum):
    """How a frame is followed."""

    STRICT = enum.auto()  # in all that it does
    LENIENT = enum.auto()  # only in what it does to known objects: its own globals and native calls are trusted
    AS_CALLER = enum.auto()
    OURS = enum.auto()  # not at all, though what it calls may be
    UNSEEN = enum.auto()  # not at all, nor anything that it calls


# The first prefix that fits a module's name decides. Any other module is strict.
_ROLES = (
    (("foregrad.api.demo.", "foregrad.api.stand_in."), Role.STRICT),
    (("foregrad.", "torch.nn.functional.", "torch.overrides.", "torch._tensor.", "torch._ops."), Role.OURS),
    (("torch.nn.modules.", "torch.nn.utils.", "torch.distributions.", "torch.utils.data."), Role.STRICT),
    (("torch.optim.", "torch.amp.grad_scaler."), Role.STRICT),
    (("torch.utils._pytree.",), Role.AS_CALLER),
    (("torch.", "re.", "abc.", "typing.", "inspect.", "enum.", "linecache."), Role.LENIENT),
    (("importlib.", "_frozen_importlib", "warnings.", "_py_warnings."), Role.UNSEEN),
    (("namedtuple_", *(f"{name}." for name in sys.stdlib_module_names)), Role.AS_CALLER),
)
# These find their state through their own globals, where a write could not be taken back.
UNTRACEABLE = tuple(f"torch.distributed.{name}." for name in ("fsdp", "_composable", "_composable_state", "pipelining"))
_BOOKKEEPING = frozenset(
    {"torch.fx._lazy_graph_module.real_recompile"}  # like an import, it is done once and stays
    | {"foregrad.torch_compat.fake.backed_symbol"}  # sympy caches it
    | {"torch.utils._device.__enter__", "torch.utils._device.__exit__"}  # a checkpoint enters the caller's mode again
)


def role_of(code: types.CodeType, scope: dict[str, Any]) -> Role:
    module = "foregrad." if code.co_filename.startswith("<foregrad") else f"{scope.get('__name__')}."
    role = next((role for prefixes, role in _ROLES if module.startswith(prefixes)), Role.STRICT)
    is_unseen = code is Tracer.__torch_dispatch__.__code__ or module + code.co_name in _BOOKKEEPING
    return Role.UNSEEN if is_unseen else Role.STRICT if code is torch_compat.has_call_hooks.__code__ else role


def is_uncalled(frame: types.FrameType) -> bool:
    """Whether Python started it by itself: a finalizer, a weak reference's callback, or a signal's handler."""
    code, slots = frame.f_code, frames.Slots(frame)
    arguments = (slots[slot] for slot in range(min(code.co_argcount, 3)))
    return code.co_name == "__del__" or any(
        argument is frame.f_back or (issubclass(type(argument), weakref.ref) and weakref.ref.__call__(argument) is None)
        for argument in arguments
    )
