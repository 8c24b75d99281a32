"""Compiling a function or a module by tracing it directly, with no Dynamo."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from torch import nn

from foregrad import torch_private
from foregrad.ir.graph import Source
from foregrad.runtime.function import Compiled
from foregrad.runtime.options import parse_options

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def aot_function(
    fn: Callable[Parameters, Result], *, dynamic: bool = False, options: Mapping[str, Any] | None = None
) -> Callable[Parameters, Result]:
    """Compiles `fn` and its backward when it is first called, and again for each call that is unlike the earlier ones.

    Arguments and results may be nested. Tensors that `fn` reaches through closures or modules get gradients too.
    Python state other than arguments, training flags, module hooks, grad mode and autocast is frozen at the trace.
    With `dynamic`, one compilation serves arguments of other sizes, and other integers and floats.
    """
    if not callable(fn):
        raise TypeError(f"aot_function needs a callable, not {type(fn).__name__}")
    compiled = Compiled(fn, parse_options(options), _definition(fn), watches_state=True, dynamic=bool(dynamic))

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled.call(args, kwargs)

    return torch_private.hidden_from_dynamo(call)


def aot_module(mod: nn.Module, *, dynamic: bool = False, options: Mapping[str, Any] | None = None) -> nn.Module:
    """A module that runs `mod` compiled, as `aot_function` would. It holds `mod` itself as `orig_module`."""
    if not isinstance(mod, nn.Module):
        raise TypeError(f"aot_module needs a torch.nn.Module, not {type(mod).__name__}; use aot_function for functions")
    return _CompiledModule(mod, {"dynamic": dynamic, "options": options})


class _CompiledModule(nn.Module):
    def __init__(self, module: nn.Module, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.orig_module, self.training = module, module.training
        self._settings, self._call = settings, aot_function(module, **settings)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles again, for its own parameters."""
        return _CompiledModule, (self.orig_module, self._settings)


def _definition(function: Any) -> Source | None:
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    return code and Source(code.co_filename, code.co_firstlineno)
