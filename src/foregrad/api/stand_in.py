"""What `aot_module` gives: a second face of a module, whose forward is compiled.

Trainers ask a model for its class, its forward's signature and its attributes, and call its methods. So the stand-in is
of a subclass of the module's class, and shares its `__dict__`. Only the hooks on it and a `forward` that is assigned to
it are its own: they run around the compiled call, as they would around a wrapper.
"""

import collections
import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from foregrad import torch_compat
from foregrad.torch_compat.fsdp import is_sharded

Compile = Callable[[Any], Callable[..., Any]]
_WRAPPED = "orig_module", "_orig_mod"  # what PyTorch's `aot_module` and `torch.compile` call the module in a wrapper
_AROUND_CALL = ("_foregrad_forward", *torch_compat.CALL_STATE)
_SLOTS = ("orig_module", "_foregrad_compile", "_foregrad_call", *_AROUND_CALL)
_UNSHARED = frozenset({"forward", *_SLOTS})
_classes = weakref.WeakKeyDictionary[type, weakref.ref[type]]()


class StandIn:
    __slots__ = ()
    orig_module: nn.Module
    forward: Callable[..., Any]
    _foregrad_compile: Compile
    _foregrad_call: Callable[..., Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)` in one of the module's methods makes a plain module."""
        return cls.__bases__[-1](*args, **kwargs)

    def __init_subclass__(cls, **options: Any) -> None:
        """A library's would register the stand-in's class as one more model."""

    @torch_compat.hidden_from_dynamo  # which misreads slots in torch 2.11
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        """The class's `__call__` runs inside the compiled call, and with it the hooks that all modules have."""
        if torch_compat.has_call_hooks(self):
            return torch_compat.call_with_hooks(self, *args, **kwargs)
        return (self._foregrad_forward or self._foregrad_call)(*args, **kwargs)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """It is compiled already. `Module.compile` would make the module itself call the stand-in."""

    # Libraries keep state in dicts by module, as FSDP2 does, and may have been given either of the two.

    def __hash__(self) -> int:
        return hash(self.orig_module)

    def __eq__(self, other: object) -> bool:
        return self.orig_module == (other.orig_module if isinstance(other, StandIn) else other)

    # The module's class may be changed, as a parametrization or a lazy module's first call does.

    __class__: Any = property(lambda self: self.orig_module.__class__)

    def __getattr__(self, name: str) -> Any:
        module = object.__getattribute__(self, "orig_module")
        return getattr(module, name, module) if name in _WRAPPED else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _UNSHARED:
            object.__setattr__(self, name, value)
        else:
            setattr(self.orig_module, name, value)

    def __delattr__(self, name: str) -> None:
        if name in _UNSHARED:
            object.__delattr__(self, name)
        else:
            delattr(self.orig_module, name)

    # A copy compiles again, for its own parameters.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return stand_in, (self.orig_module, self._foregrad_compile), _around_call(self), None, None, _set_slots

    def __copy__(self) -> nn.Module:
        return _set_slots(stand_in(copy.copy(self.orig_module), self._foregrad_compile), _around_call(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        made = memo.setdefault(id(self), stand_in(copy.deepcopy(self.orig_module, memo), self._foregrad_compile))
        return _set_slots(made, copy.deepcopy(_around_call(self), memo))

    def _replicate_for_data_parallel(self) -> nn.Module:
        replica = self.orig_module._replicate_for_data_parallel()
        return _set_slots(stand_in(replica, lambda module: module), _around_call(self))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for wrapped in (f"{prefix}{name}." for name in _WRAPPED if not hasattr(self.orig_module, name)):
            for key in [key for key in state if key.startswith(wrapped)]:
                state[prefix + key.removeprefix(wrapped)] = state.pop(key)
        self.orig_module._load_from_state_dict(state, prefix, *args)


class _Forward:
    """On the class it is a function with the signature of the module's. An assignment stays with the stand-in."""

    def __init__(self, original: Callable[..., Any]) -> None:
        @torch_compat.hidden_from_dynamo
        @functools.wraps(original)
        def forward(self: StandIn, *args: Any, **kwargs: Any) -> Any:
            return self._foregrad_call(*args, **kwargs)

        self.function = forward

    @torch_compat.hidden_from_dynamo  # whose version of it would call itself
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self.function if instance is None else instance._foregrad_forward or self.function.__get__(instance)

    def __set__(self, instance: Any, value: Any) -> None:
        object.__setattr__(instance, "_foregrad_forward", value)

    def __delete__(self, instance: Any) -> None:
        self.__set__(instance, None)


def stand_in(module: nn.Module, compile: Compile) -> nn.Module:
    """One for a stand-in takes its place, and keeps its hooks."""
    if isinstance(module, StandIn):
        return _set_slots(stand_in(module.orig_module, compile), _around_call(module))
    hooks: dict[str, Any] = {
        name: collections.OrderedDict() if name.endswith(("hooks", "kwargs", "called")) else None for name in _SLOTS
    }
    keeps_hooks = is_sharded(module) and type(module).__call__ is nn.Module.__call__  # FSDP2's cannot be traced
    call = _inside_hooks(module, compile) if keeps_hooks else compile(module)
    return _face_of(module, hooks | {"_foregrad_compile": compile, "_foregrad_call": call})


def _face_of(module: nn.Module, slots: dict[str, Any]) -> nn.Module:
    return _set_slots(
        object.__new__(_class_for(type(module))), {"__dict__": vars(module), **slots, "orig_module": module}
    )


def _inside_hooks(module: nn.Module, compile: Compile) -> Callable[..., Any]:
    """Calls the module's hooks eagerly, around its compiled forward."""

    @functools.wraps(module.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return module.forward(*args, **kwargs)

    # With no tables of hooks of its own, it finds the module's.
    return functools.partial(
        torch_compat.call_with_all_hooks, _face_of(module, {"_foregrad_forward": compile(forward)})
    )


def _around_call(made: StandIn) -> dict[str, Any]:
    return {name: getattr(made, name) for name in _AROUND_CALL}


def _set_slots(made: Any, values: dict[str, Any]) -> nn.Module:
    for name, value in values.items():
        object.__setattr__(made, name, value)
    return made


def _class_for(base: type) -> Any:
    if base not in _classes or (made := _classes[base]()) is None:
        names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
        body = {**names, "__slots__": _SLOTS, "forward": _Forward(inspect.getattr_static(base, "forward"))}
        _classes[base] = weakref.ref(made := type.__new__(type(base), base.__name__, (StandIn, base), body))
    return made
