"""The symbolic numbers that the user's own code is given: an argument that varies, or the result of `.item()`."""

import gc
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch

from foregrad.ir.sizes import Scope

_alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def disguised(number: Any) -> Any:
    """It passes `isinstance` tests for the plain kind too, and so do the results of arithmetic on it."""
    if type(number) not in _DISGUISES:
        return number
    result = _DISGUISES[type(number)](number.node)
    _alive[id(result)] = result
    return result


def take_back_numbers(scope: Scope) -> bool:
    """Whether a function that has returned kept such a number, as in `losses.append(loss.item())`.

    The number is removed from the lists that hold it, since the function is about to run again.
    """

    def strays() -> set[int]:
        return {key for key, number in _alive.items() if getattr(number.node.number, "scope", None) is scope}

    if strays():
        gc.collect()
    found = strays()
    for holder in gc.get_referrers(*map(_alive.get, found)) if found else ():
        if type(holder) is list:
            holder[:] = [item for item in holder if id(item) not in found]
    return bool(found)


def undisguised(number: Any) -> Any:
    return type(number).__base__(number.node) if id(number) in _alive else number  # type: ignore[misc]


def _disguise(wrapper: type) -> type:
    def delegate(method: Callable[..., Any]) -> Callable[..., Any]:
        """torch's own arithmetic would take the disguise for a constant."""
        return lambda *numbers: disguised(method(*map(undisguised, numbers)))

    methods = {name: delegate(item) for name, item in vars(wrapper).items() if inspect.isfunction(item)}
    del methods["__init__"]
    return type(wrapper.__name__, (wrapper,), methods | {"__class__": property(lambda self: self.node.pytype)})


_DISGUISES = {wrapper: _disguise(wrapper) for wrapper in (torch.SymInt, torch.SymFloat)}
