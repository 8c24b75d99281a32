"""Turns a few statements on vectors into native operators, which run on the strided iterator."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from foregrad import torch_compat
from foregrad.backends.cpu.expressions import held, stored
from foregrad.ir import prims
from foregrad.ir.types import BOOL, DType
from foregrad.native import units
from foregrad.toolkit import boxed

_NAMESPACE = "_foregrad_loops"
_MATH_CALLS = tuple(f"{name.removeprefix('prim.')}_f" for name in prims.MATH)

Callables = tuple[Callable[..., torch.Tensor], Callable[..., None]]


@dataclass(frozen=True)
class Loop:
    """The statements read operand i as the vector `x<i>` and number i as `a<i>`. The last one defines `result`."""

    operands: tuple[DType, ...]
    numbers: tuple[DType, ...]
    result: DType
    statements: tuple[str, ...]
    setup: tuple[str, ...] = ()  # before the loop. A C compiler does not move a cast of 64-bit integers there


_operators: dict[Loop, Callables] = {}
_registered: list[object] = []
_lock = threading.Lock()


def operator(loop: Loop) -> Callables:
    """`f(*tensors, *numbers)` and `f(*tensors, *numbers, out)`, for CPU tensors. Autograd passes them by.

    Raises `CompilerMissing` if the loop is neither prebuilt nor buildable.
    """
    with _lock:
        if loop not in _operators:
            _operators[loop] = _register(boxed.kernels_in(boxed.build([unit(loop)])[0]))
        return _operators[loop]


def unit(loop: Loop) -> units.Unit:
    return units.Unit((("/loop.c", "\n".join(_lines(loop)).encode()),))


def _lines(loop: Loop) -> Iterable[str]:
    body = "".join((*loop.setup, *loop.statements))
    if "_f32" not in body and "_i32" not in body and ("_f64" in body or "_i64" in body):
        yield "#define FG_LANES FG_LANES64"
    yield '#include "foregrad_op.h"'
    if any(call in body for call in _MATH_CALLS):
        yield '#include "foregrad_math.h"'

    yield "static void meta(fg_call *call) {"
    for k, dtype in enumerate(loop.operands):
        yield f'    FG_CHECK(call->args[{k}].tensor.dtype == FG_{stored(dtype)}, "operand {k} must be {dtype}");'
    yield f"    fg_broadcast(call, FG_any, FG_{stored(loop.result)});"
    yield "}"

    yield "FG_LOOP(loops, any) {"
    for k, dtype in enumerate(loop.operands):
        yield f"    const fg_{stored(dtype)} *in{k} = in[{k}];"
    for k, dtype in enumerate(loop.numbers):
        number = f"call->args[{len(loop.operands) + k}].{'number' if dtype.is_float else 'integer'}"
        yield f"    v{held(dtype)} a{k} = splat_{held(dtype)}({number});"
    yield from (f"    {statement}" for statement in loop.setup)
    yield f"    fg_{stored(loop.result)} *results = out;"
    yield "    FG_VECTORS_OF(i, n, results, in0) {"
    for k, dtype in enumerate(loop.operands):
        yield f"        v{held(dtype)} x{k} = load_{stored(dtype)}(in{k} + i, 1, n);"
    yield from (f"        {statement}" for statement in loop.statements)
    yield f"        store_{stored(loop.result)}(results + i, 1, n, result);"
    yield "    }"
    yield "}"

    types = ["float" if dtype.is_float else "bool" if dtype == BOOL else "int" for dtype in loop.numbers]
    arguments = [*(f"Tensor x{k}" for k in range(len(loop.operands))), *(f"{t} a{k}" for k, t in enumerate(types))]
    yield f'FG_OPERATOR("loop({", ".join(arguments)}) -> Tensor", .meta = meta, .loops = loops);'
    yield f'FG_OPERATOR("loop.out({", ".join(arguments)}, Tensor(a!) out) -> ()", .meta = meta, .loops = loops);\n'


def _register(kernels: list[boxed.Kernel]) -> Any:
    namespace = f"{_NAMESPACE}{len(_registered)}"
    library = torch.library.Library(namespace, "FRAGMENT")
    _registered.append((library, kernels))
    for kernel in kernels:
        library.define(kernel.text)
        library.impl(kernel.name, torch.library.fallthrough_kernel, "Autograd")
        kernel.register(namespace)
    return tuple(torch_compat.entry_point(f"{namespace}.loop.{overload}", False) for overload in ("default", "out"))
