"""The function that users call in place of their own."""

import functools
import inspect
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from foregrad import torch_compat
from foregrad.api.stand_in import StandIn
from foregrad.capture.lines import is_library
from foregrad.ir.graph import Source
from foregrad.jit.function import Compiled

# The values are weak too: a model that holds a compiled method of its own would otherwise never be freed.
COMPILED = weakref.WeakKeyDictionary[Callable[..., Any], Callable[[], Any]]()


class _Bound(functools.partial[Any]):
    """A compiled method or callable object. A deep copy of it runs the copy of that object."""

    compile: Callable[[Any], Any]
    __wrapped__: Any

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self

    def __reduce__(self) -> Any:
        return self.compile, (self.__wrapped__,)


def entry_for(fn: Callable[..., Any], compiled: Compiled, compile: Callable[[Any], Any]) -> Callable[..., Any]:
    """What users call. `compile` compiles a copy of `fn` in the same way."""

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled.call(args, kwargs)

    entry: Any = torch_compat.hidden_from_dynamo(call)
    if inspect.ismethod(fn) or isinstance(fn, nn.Module | _Bound) or not hasattr(type(fn), "__get__"):
        entry = functools.update_wrapper(_Bound(entry), fn, updated=())
        entry.compile = compile
    COMPILED[entry] = weakref.ref(compiled)
    return entry


def original_of(compiled: Any) -> Callable[..., Any] | None:
    """What was given to `aot_function` or `aot_module`, if this is their result."""
    if isinstance(compiled, StandIn):
        return compiled.orig_module
    is_ours = (inspect.isfunction(compiled) or type(compiled) is _Bound) and compiled in COMPILED
    return vars(compiled)["__wrapped__"] if is_ours else None


def definition(function: Any) -> Source | None:
    """For one of torch's own modules, the user's line that asks to compile it."""
    if getattr(function, "__name__", None) == "_call_impl":  # as `module.compile()` gives it
        function = function.__self__
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    if not (code and is_library(code.co_filename)):
        return code and Source(code.co_filename, code.co_firstlineno)
    callers = (Source(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next((source for source in callers if not is_library(source.file)), None)
