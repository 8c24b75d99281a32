"""Runs the Triton backend with no GPU.

Under `interpreted()`, graphs on CPU tensors are lowered as if they were on a GPU. Each kernel is compiled for an NVIDIA
and an AMD GPU, and then run in Triton's interpreter. That lacks the math library, which torch stands in for.
"""

import contextlib
import functools
import os
import warnings
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from emulation import poisoned
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from foregrad import targets
from foregrad.backends.triton import compiler, launcher, render
from foregrad.plans import program_cache
from foregrad.torch_compat import gpu

TARGETS = {"cubin": GPUTarget("cuda", 90, 32), "hsaco": GPUTarget("hip", "gfx942", 64)}
IS_FULL = bool(os.environ.get("FOREGRAD_TEST_FULL"))
_DTYPES = {"fp16": torch.half, "bf16": torch.bfloat16, "fp32": torch.float, "fp64": torch.double, "u8": torch.uint8}
_DTYPES |= {f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}
_IN_TORCH = {"nearbyint": torch.round, "fma": lambda a, b, c: (a.double() * b + c).to(a.dtype)}
_OPTIONS = {"debug": True, "sanitize_overflow": False}  # the first turns assertions on
_compiled, _convert, _create_dot = (
    compiler.compiled,
    interpreter._convert_float,
    interpreter.InterpreterBuilder.create_dot,
)
_create_store, _patch_tensor = interpreter.InterpreterBuilder.create_masked_store, interpreter._patch_lang_tensor


def _wrapped(array, dtype):
    return tl.tensor(interpreter.TensorHandle(array, dtype), tl.block_type(dtype, [*array.shape]))


def _math(name, *operands):
    result = (_IN_TORCH.get(name) or getattr(torch, name))(*(torch.tensor(x.handle.data) for x in operands))
    return _wrapped(result.numpy(), operands[0].dtype)


def _rounding(array, source, target, mode):
    """The interpreter cuts bfloat16 off, where a GPU rounds."""
    if target == tl.bfloat16:
        return torch.tensor(array).bfloat16().view(torch.int16).numpy()
    return array.astype(np.uint32) << 16 if source == tl.bfloat16 else _convert(array, source, target, mode)


def _reduce_by_halves(reduction, parts):
    """The interpreter's own goes element by element."""
    while parts[0].handle.data.shape[reduction.axis] > 1:
        halves = [[_wrapped(h, part.dtype) for h in np.split(part.handle.data, 2, reduction.axis)] for part in parts]
        parts = reduction.combine_fn(*(pair[side] for side in (0, 1) for pair in halves))
        parts = [parts] if isinstance(parts, tl.tensor) else parts
    return [*parts]


def _dot(builder, a, b, *rest):
    """The interpreter would multiply the bits of bfloat16."""
    if a.dtype == tl.bfloat16:
        a, b = (interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) for x in (a, b))
    return _create_dot(builder, a, b, *rest)


def _store(builder, *arguments):
    """Before Triton 3.9 it refuses a value that is broadcast."""
    copies = (interpreter.TensorHandle(x.data.copy(), x.dtype) for x in arguments[:3])
    return _create_store(builder, *copies, *arguments[3:])


def _with_index(tensor, scope):
    """Triton 3.6 calls `int` on an array of one element, which current NumPy refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _require(builder, condition, message):
    assert condition.data.all(), message


@functools.cache
def _interpretation_of(function):
    return interpreter.InterpretedFunction(function)


def _call(function, *args, **kwargs):
    return _interpretation_of(function.fn).rewrite()(*args, **kwargs)


@contextlib.contextmanager
def interpreting():
    math = {name: functools.partial(_math, name) for name in (*render._LIBRARY.values(), "sqrt")}
    with (
        mock.patch.object(JITFunction, "__call__", _call),
        mock.patch.multiple(libdevice, **math),
        mock.patch.multiple(interpreter, _convert_float=_rounding, _patch_lang_tensor=_with_index),
        mock.patch.object(interpreter.ReduceOps, "generic_reduce", _reduce_by_halves),
        mock.patch.multiple(
            interpreter.InterpreterBuilder, create_assert=_require, create_dot=_dot, create_masked_store=_store
        ),
        mock.patch.object(interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(**_OPTIONS)),
        warnings.catch_warnings(action="ignore"),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(interpreter._patch_lang(tl.zeros.fn).restore)  # for Triton's own functions, as `_call` does not
        yield


def _at(address, type):
    """The interpreter takes only the address of a tensor."""
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), _DTYPES[type].itemsize)
    return torch.empty(0, dtype=_DTYPES[type]).set_(storage)


@contextlib.contextmanager
def interpreted(compiles=IS_FULL):
    """Gives the list of the sources of the kernels that have been launched."""
    launched = []

    def compiled(source, name, warps, target, is_misaligned):
        for kind, real in TARGETS.items() if compiles else ():
            assert _compiled(source, name, warps, real, is_misaligned).asm[kind].startswith(b"\x7fELF")
        return source, name, is_misaligned

    def launch(queue, kernel, grid, arguments):
        source, name, is_misaligned = kernel
        scope = compiler.defined(source)
        given = dict(zip(scope["TYPES"], arguments, strict=True))
        assert is_misaligned or not any(given[pointer] % 16 for pointer in scope["ALIGNED"])
        typed = (_at(given[at], type[1:]) if type[0] == "*" else given[at] for at, type in scope["TYPES"].items())
        with interpreting():
            _interpretation_of(scope[name].fn)[grid](*typed)
        launched.append(source)

    with (
        mock.patch.dict(targets.TARGETS, cpu=targets.TARGETS["cuda"]),
        mock.patch.object(program_cache, "environment", return_value=[*program_cache.environment(), "interpreted"]),
        mock.patch.multiple(
            compiler, compiled=compiled, target_of=lambda index: GPUTarget("interpreter", compiles, 32)
        ),
        mock.patch.multiple(gpu, raw_stream=lambda _: 0, current_gpu=lambda: 0, empty_on_current_gpu=poisoned),
        mock.patch.object(launcher.Queue, "launch", launch),
    ):
        yield launched
