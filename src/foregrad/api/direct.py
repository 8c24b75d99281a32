"""Compiling a function or a module by tracing it directly, with no Dynamo."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar, cast

from torch import nn

from foregrad import torch_compat
from foregrad.api.entry import COMPILED, definition, entry_for
from foregrad.api.stand_in import StandIn, stand_in
from foregrad.api.toolchains import Partitioner, toolchain_for
from foregrad.errors import ForegradError
from foregrad.interop.plan import Compiler
from foregrad.interop.recorder import Decompositions
from foregrad.jit.function import Compiled
from foregrad.options import parse_options
from foregrad.saving import program
from foregrad.saving.archive import File

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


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
    function = toolchain.prepared(fn)
    compiled = Compiled(function, settings, definition(fn), True, bool(dynamic), toolchain, num_params_buffers)
    others = fw_compiler, bw_compiler, partition_fn, decompositions, num_params_buffers, keeps, inference_compiler
    return entry_for(fn, compiled, functools.partial(_compile, others, dynamic, options))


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


def _CompiledModule(module: nn.Module, arguments: tuple[Any, ...], settings: Mapping[str, Any]) -> nn.Module:
    """Opens the checkpoints in which 0.1.0 pickled an `aot_module`. They call it by this name."""
    return aot_module(module, *arguments, **settings)


def save(compiled: Callable[..., Any], path: File) -> None:
    """Writes what `compile`, `aot_function`, `aot_module` or `load` gave to one file, with all its direct traces.

    `path` may be a binary file too.
    """
    if isinstance(compiled, program.SavedProgram | StandIn) and torch_compat.has_call_hooks(cast(nn.Module, compiled)):
        raise ForegradError(
            "save cannot store hooks that run around the compiled call. Remove them, or register them on the model "
            "before you compile it."
        )
    if isinstance(compiled, program.SavedProgram):
        program.write(compiled.program, compiled, path)
    elif isinstance(compiled, StandIn):
        if compiled._foregrad_call not in COMPILED:
            raise TypeError("save cannot store a sharded module. Use torch.distributed.checkpoint for its state.")
        program.write(COMPILED[compiled._foregrad_call](), compiled.orig_module, path)
    elif compiled in COMPILED:
        program.write(COMPILED[compiled](), None, path)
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
