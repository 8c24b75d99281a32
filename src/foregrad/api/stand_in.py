"""What `aot_module` gives: a second face of a module, whose forward is compiled.

Trainers ask a model for its class, its forward's signature and its attributes, and call its methods. So the stand-in is
of a subclass of the module's class, and shares its `__dict__`. Only the hooks on it and a `forward` that is assigned to
it are its own: they run around the compiled call, as they would around a wrapper.
"""

import collections
import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from foregrad import torch_private

Compile = Callable[[nn.Module], Callable[..., Any]]
_PREFIX = "orig_module."  # of the keys in a wrapper's `state_dict`, as PyTorch's `aot_module` makes it
_OWN = ("orig_module", "_foregrad_compile", "_foregrad_call", "_foregrad_forward", *torch_private.CALL_STATE)
_classes = weakref.WeakValueDictionary[type, type]()


class StandIn:
    __slots__ = ()
    orig_module: nn.Module
    _foregrad_compile: Compile
    _foregrad_call: Callable[..., Any]

    __call__ = nn.Module.__call__  # the class's own runs inside the compiled call

    def __init_subclass__(cls, **options: Any) -> None:
        """A library's own would register the stand-in's class as one more model."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy compiles again, for its own parameters."""
        return stand_in, (self.orig_module, self._foregrad_compile)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return stand_in(copy.deepcopy(self.orig_module, memo), self._foregrad_compile)

    def _replicate_for_data_parallel(self) -> nn.Module:
        return self.orig_module._replicate_for_data_parallel()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in [
            key for key in state if key.startswith(prefix + _PREFIX) and not hasattr(self.orig_module, "orig_module")
        ]:
            state[prefix + key.removeprefix(prefix + _PREFIX)] = state.pop(key)
        self.orig_module._load_from_state_dict(state, prefix, *args)


class _Forward:
    """On the class it is a function with the signature of the module's. An assignment stays with the stand-in."""

    def __init__(self, original: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def forward(self: StandIn, *args: Any, **kwargs: Any) -> Any:
            return self._foregrad_call(*args, **kwargs)

        self.function = forward

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self.function if instance is None else instance._foregrad_forward or self.function.__get__(instance)

    def __set__(self, instance: Any, value: Any) -> None:
        object.__setattr__(instance, "_foregrad_forward", value)

    def __delete__(self, instance: Any) -> None:
        self.__set__(instance, None)


def stand_in(module: nn.Module, compile: Compile) -> nn.Module:
    module = module.orig_module if isinstance(module, StandIn) else module
    made = object.__new__(_class_for(module))
    hooks: dict[str, Any] = {
        name: collections.OrderedDict() if name.endswith(("hooks", "kwargs", "called")) else None for name in _OWN
    }
    parts = {"orig_module": module, "_foregrad_compile": compile, "_foregrad_call": compile(module)}
    for name, value in {"__dict__": vars(module), **hooks, **parts}.items():
        object.__setattr__(made, name, value)
    return made


def _class_for(module: nn.Module) -> Any:
    base: Any = type(module)
    if (made := _classes.get(base)) is None:
        names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
        body = {**names, "__slots__": _OWN, "forward": _Forward(vars(base).get("forward") or base.forward)}
        made = _classes[base] = type.__new__(type(base), base.__name__, (StandIn, base), body)
    return made
