"""Compiling a function or a module by tracing it directly, with no Dynamo."""

import functools
import inspect
import traceback
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from torch import nn

from foregrad import torch_compat
from foregrad.api.stand_in import StandIn, stand_in
from foregrad.api.toolchains import Partitioner, toolchain_for
from foregrad.capture.lines import is_library
from foregrad.interop.plan import Compiler
from foregrad.interop.recorder import Decompositions
from foregrad.interop.signature import announcing
from foregrad.ir.graph import Source
from foregrad.options import parse_options
from foregrad.runtime.function import Compiled
from foregrad.saving import program
from foregrad.saving.archive import File

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


# The values are weak too: a model that holds a compiled method of its own would otherwise never be freed.
_compiled = weakref.WeakKeyDictionary[Callable[..., Any], Callable[[], Any]]()


class _Bound(functools.partial[Any]):
    """A compiled method or module. A deep copy of it runs the copy of its object, as one of the method would."""

    compile: Callable[[Any], Any]
    __wrapped__: Any

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self

    def __reduce__(self) -> Any:
        return self.compile, (self.__wrapped__,)


def aot_function(
    fn: Callable[Parameters, Result],
    fw_compiler: Compiler | None = None,
    bw_compiler: Compiler | None = None,
    partition_fn: Partitioner | None = None,
    decompositions: Decompositions | None = None,
    num_params_buffers: int = 0,
    keep_inference_input_mutations: bool = False,
    inference_compiler: Compiler | None = None,
    *,
    dynamic: bool = False,
    options: Mapping[str, Any] | None = None,
) -> Callable[Parameters, Result]:
    """Compiles `fn` and its backward when it is first called, and again for each call that is unlike the earlier ones.

    Arguments and results may be nested. Tensors that `fn` reaches through closures or modules get gradients too.
    Each call checks the Python state that `fn` read, and repeats what it wrote.
    With `dynamic`, one compilation serves arguments of other sizes, and other integers and floats. The first
    `num_params_buffers` tensors keep their sizes even then. docs/api.md describes the other arguments.
    """
    if not callable(fn):
        raise TypeError(f"aot_function needs a callable, not {type(fn).__name__}")
    settings, keeps = parse_options(options), keep_inference_input_mutations
    toolchain = toolchain_for(
        fw_compiler, bw_compiler, partition_fn, decompositions, keeps, inference_compiler, settings
    )
    function = functools.partial(announcing, fn, ()) if toolchain.for_fx else fn
    compiled = Compiled(function, settings, definition(fn), True, bool(dynamic), toolchain, num_params_buffers)
    others = fw_compiler, bw_compiler, partition_fn, decompositions, num_params_buffers, keeps, inference_compiler
    return entry_for(fn, compiled, functools.partial(_compile, others, dynamic, options))


def entry_for(fn: Callable[..., Any], compiled: Compiled, compile: Callable[[Any], Any]) -> Callable[..., Any]:
    """What users call. `compile` compiles a copy of `fn` in the same way."""

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled.call(args, kwargs)

    entry: Any = torch_compat.hidden_from_dynamo(call)
    if inspect.ismethod(fn) or isinstance(fn, nn.Module):
        entry = functools.update_wrapper(_Bound(entry), fn, updated=())
        entry.compile = compile
    _compiled[entry] = weakref.ref(compiled)
    return entry


def aot_module(
    mod: nn.Module,
    fw_compiler: Compiler | None = None,
    bw_compiler: Compiler | None = None,
    partition_fn: Partitioner | None = None,
    decompositions: Decompositions | None = None,
    num_params_buffers: int = 0,
    keep_inference_input_mutations: bool = False,
    inference_compiler: Compiler | None = None,
    *,
    dynamic: bool = False,
    options: Mapping[str, Any] | None = None,
) -> nn.Module:
    """A stand-in for `mod` that runs it compiled, as `aot_function` would.

    It has the class, attributes, methods and `state_dict` of `mod`, which it holds as `orig_module`.
    """
    if not isinstance(mod, nn.Module):
        raise TypeError(f"aot_module needs a torch.nn.Module, not {type(mod).__name__}; use aot_function for functions")
    keeps = keep_inference_input_mutations
    arguments = fw_compiler, bw_compiler, partition_fn, decompositions, num_params_buffers, keeps, inference_compiler
    return stand_in(mod, functools.partial(_compile, arguments, dynamic, options))


def _compile(arguments: tuple[Any, ...], dynamic: bool, options: Any, fn: Callable[..., Any]) -> Callable[..., Any]:
    return aot_function(fn, *arguments, dynamic=dynamic, options=options)


def original_of(compiled: Any) -> Callable[..., Any] | None:
    """What was given to `aot_function` or `aot_module`, if this is their result."""
    if isinstance(compiled, StandIn):
        return compiled.orig_module
    is_ours = (inspect.isfunction(compiled) or type(compiled) is _Bound) and compiled in _compiled
    return vars(compiled)["__wrapped__"] if is_ours else None


def save(compiled: Callable[..., Any], path: File) -> None:
    """Writes what `compile`, `aot_function`, `aot_module` or `load` gave to one file, with all its direct traces.

    `path` may be a binary file too.
    """
    if isinstance(compiled, program.SavedProgram):
        program.write(compiled.program, compiled, path)
    elif isinstance(compiled, StandIn):
        if compiled._foregrad_call not in _compiled:
            raise TypeError("save cannot store a sharded module. Use torch.distributed.checkpoint for its state.")
        program.write(_compiled[compiled._foregrad_call](), compiled.orig_module, path)
    elif compiled in _compiled:
        program.write(_compiled[compiled](), None, path)
    else:
        raise TypeError(
            f"save needs the result of foregrad.compile, aot_function or aot_module, not a {type(compiled).__name__}."
        )


def load(path: File, *, trust: bool = False) -> nn.Module:
    """A module that is called as the saved function was, and holds its parameters.

    A file carries code that runs in this process, so it must be signed with your own key, as `save` signs it.
    `trust=True` opens any other. Pass it only for a file that you would run as a program.
    """
    return program.read(path, trust=trust)


def definition(function: Any) -> Source | None:
    """For one of torch's own modules, the user's line that asks to compile it."""
    if getattr(function, "__name__", None) == "_call_impl":  # as `module.compile()` gives it
        function = function.__self__
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    if not (code and is_library(code.co_filename)):
        return code and Source(code.co_filename, code.co_firstlineno)
    callers = (Source(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next((source for source in callers if not is_library(source.file)), None)
