"""Python's functions that would demand a plain number of a tensor, or of a number that varies."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foregrad.capture.numbers import disguised, undisguised
from foregrad.ir import sizes
from foregrad.state.kinds import Kind, kind_of
from foregrad.state.natives import is_among
from foregrad.state.substitutes import Substitute
from foregrad.symbolic import from_torch, to_torch

_CONVERSIONS: dict[Any, Any] = {float: torch.sym_float, int: torch.sym_int}
_KINDS = {getattr(math, name): float for name in ["exp", "log", "log2", "log10", "log1p", "sqrt", "sin", "cos", "tanh"]}
_KINDS |= {getattr(module, name): bool for module in (math, np) for name in ("isfinite", "isinf", "isnan")}
_OF_TENSORS = {len: "__len__", int: "__int__", float: "__float__"}
_OF_TENSORS |= {function: "__float__" for function in _KINDS if type(function) is not np.ufunc}


def keeping_symbols(callee: Any, args: list[Any], takes_tensors: bool) -> Substitute:
    if (callee is max or callee is min) and len(args) == 2 and _are_varying_floats(args):
        return functools.partial(_formula, callee.__name__, float)  # comparing would make a variant for each order
    if len(args) != 1:
        return None
    kind = kind_of(only := args[0])
    if kind is Kind.TENSOR and takes_tensors and is_among(callee, _OF_TENSORS):
        is_usual = getattr(type(only), name := _OF_TENSORS[callee]) is getattr(Tensor, name)
        return functools.partial(_of_tensor, callee) if is_usual else None
    if kind is Kind.SYMBOLIC and is_among(callee, _CONVERSIONS):
        return functools.partial(_converted, callee)
    if kind is Kind.SYMBOLIC and is_among(callee, _KINDS) and _depends_on_data(only):
        return functools.partial(_applied, callee)
    return None


def _of_tensor(callee: Any, tensor: Tensor) -> Any:
    if callee is len:
        return disguised(undisguised(tensor.shape[0])) if tensor.dim() else len(tensor)
    if tensor.is_complex():
        return callee(tensor)
    return (_converted if callee in _CONVERSIONS else _applied)(callee, tensor.item())


def _applied(function: Any, number: Any) -> Any:
    if kind_of(number) is not Kind.SYMBOLIC:
        return function(number)
    return disguised(_formula(f"math.{function.__name__}", _KINDS[function], number), type(function) is np.ufunc)


def _converted(kind: Any, number: Any) -> Any:
    return disguised(_CONVERSIONS[kind](undisguised(number))) if kind_of(number) is Kind.SYMBOLIC else kind(number)


def _depends_on_data(number: Any) -> bool:
    formula = from_torch(number)
    return isinstance(formula, sizes.Formula) and formula.scope.depends_on_data(formula)  # type: ignore[attr-defined]


def _are_varying_floats(numbers: list[Any]) -> bool:
    kinds = [item.__class__ if kind_of(item) is Kind.SYMBOLIC else type(item) for item in numbers]
    return {*kinds} == {float} and Kind.SYMBOLIC in map(kind_of, numbers)


def _formula(name: str, kind: type, *numbers: Any) -> Any:
    return disguised(to_torch(sizes.apply(f"{name}({', '.join(['{}'] * len(numbers))})", kind, *from_torch(numbers))))
