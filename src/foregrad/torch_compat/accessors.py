"""The native functions that read and write torch's flags. They come in pairs, which their names show."""

import functools
import re
from typing import Any

import torch

_SETTER = re.compile(r"_?set_(\w+)")
_TRACED = frozenset({"_set_grad_enabled"})  # a trace records it


@functools.cache
def _getters() -> dict[int, Any]:
    natives, found = vars(torch._C), {}
    for name, setter in natives.items():
        if (match := _SETTER.fullmatch(name)) and name not in _TRACED:
            flag = match[1].replace("_setter", "_getter")
            candidates = (natives.get(f"{prefix}{flag}") for prefix in ("_get_", "get_", "is_", "_is_"))
            if getter := next(filter(None, candidates), None):
                found[id(setter)] = getter
    return found


@functools.cache
def _guardable() -> frozenset[int]:
    """The others answer for modes that a trace sets itself, and that each call checks in any case."""
    names = ("_get_", "get_", "is_anomaly_enabled", "is_autocast_cache_enabled")
    getters = *_getters().values(), torch._C._get_deterministic_algorithms_warn_only  # which has no setter of its own
    return frozenset(id(getter) for getter in getters if getter.__name__.startswith(names))


def getter_for(setter: Any) -> Any:
    """It takes all but the last of the setter's arguments. None for any other function."""
    return _getters().get(id(setter))


def is_getter(function: Any) -> bool:
    return id(function) in _guardable()
