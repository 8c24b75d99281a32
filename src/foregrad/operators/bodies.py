"""Evaluates a table entry's body on terms, with ATen's rules for which type the arithmetic happens in."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from foregrad.device_types import device_type
from foregrad.ir import prims
from foregrad.ir.sizes import Formula, evaluate
from foregrad.ir.types import BOOL, FLOAT32, FLOAT64, INT64, DType, TensorType
from foregrad.operators.terms import Builder, Number, Term
from foregrad.table.loader import Entry, Table
from foregrad.tensor_types import from_torch_dtype, to_torch_dtype

# ATen treats a number in one of these places like a tensor operand: it is rounded to the common dtype first.
_OPERAND_NAMES = frozenset({"self", "other", "min", "max"})
_CONDITION_NAMES = frozenset({"condition", "mask"})
_default_dtype = ContextVar[torch.dtype | None]("default_dtype", default=None)


@contextlib.contextmanager
def promoting_to(dtype: torch.dtype) -> Iterator[None]:
    """The default dtype that a graph was traced under. torch's own is shared by all threads."""
    token = _default_dtype.set(dtype)
    try:
        yield
    finally:
        _default_dtype.reset(token)


def evaluate_entry(entry: Entry, table: Table, builder: Builder, arguments: dict[str, Any], result: TensorType) -> Any:
    """The entry's results, or NotImplemented where its body does not apply."""
    common = _common_dtype(entry, arguments, result)
    numbers = [
        item
        for name, item in arguments.items()
        if isinstance(item, Formula) or (name in _OPERAND_NAMES and isinstance(item, int | float))
    ]
    if common.name not in entry.dtypes or not all(fits(number, common) for number in numbers):
        return NotImplemented
    builder.default_dtype = common.computed_in

    def operand(name: str, item: Any) -> Any:
        if isinstance(item, Formula):  # as a tensor, so that no branch in the body can take it for a constant
            return builder.full((), item, common.computed_in)
        is_term = isinstance(item, Term)
        if name in _CONDITION_NAMES or not (is_term or name in _OPERAND_NAMES) or item is None:
            return item
        unrounded = name == "other" and common.is_float and _is_unrounded(entry, item, builder.target.rounds_as_gpu)
        if is_term:
            return (item if unrounded else item.to(common)).to(common.computed_in)
        return item if unrounded else _rounded(item, common)

    def call(function: str, *operands: Any) -> Any:
        match function, operands:
            case "where", _:
                return builder.where(*operands)
            case "check", _:
                return builder.check(*operands)
            case "count", (x, dims):
                return x.count(dims)
            case "index", (x, dims):
                return x.index(dims)
            case "double", (x,):
                return x.to(FLOAT64)
            case "rounded", (number,):
                return _rounded(number, common)
            case "rounded_on_cpu" | "rounded_on_gpu", (number,):
                return (
                    _rounded(number, common)
                    if builder.target.rounds_as_gpu == (function == "rounded_on_gpu")
                    else number
                )
            case "is_floating_point", _:
                return common.is_float
            case "is_number_for_gpu", (number,):
                return builder.target.rounds_as_gpu and isinstance(number, int | float) and number != 0
            case "is_float16", _:
                return common.name == "float16"
            case _, (x, dims) if f"prim.{function}" in prims.REDUCTIONS:
                return x.reduce(function, dims)
            case _ if f"prim.{function}" in prims.POINTWISE:
                return builder.apply(function, *operands)
        callee: Any = table.functions[function]
        return callee.body.evaluate(callee.schema.bind(operands, {}), call)

    assert entry.body
    return entry.body.evaluate({name: operand(name, item) for name, item in arguments.items()}, call)


def fits(number: Number, dtype: DType) -> bool:
    """Whether a number converts to the dtype without wrapping, truncating or overflowing."""
    if isinstance(number, Formula):
        return dtype in (FLOAT32, FLOAT64) or (dtype, number.kind) == (INT64, int)
    if dtype == BOOL:
        return number in (0, 1)
    if dtype.is_float:
        return not torch.finfo(to_torch_dtype(dtype)).max < abs(number) < float("inf")
    limits = torch.iinfo(to_torch_dtype(dtype))
    return limits.min <= number <= limits.max and number == int(number)


def _is_unrounded(entry: Entry, other: Any, as_gpu: bool) -> bool:
    is_scalar = not isinstance(other, Term) or (other.type.numel == 1 and device_type(other.type).is_host)
    return is_scalar and ("unrounded_scalar" in entry.tags or (as_gpu and "unrounded_on_gpu" in entry.tags))


def _rounded(number: bool | int | float, dtype: DType) -> bool | int | float:
    if dtype.is_float and dtype.itemsize == 2:
        return torch.tensor(number, dtype=to_torch_dtype(dtype), device="cpu").item()
    return bool(number) if dtype == BOOL else number


def _common_dtype(entry: Entry, arguments: dict[str, Any], result: TensorType) -> DType:
    if "dtype" in arguments or ("pointwise" in entry.tags and result.dtype != BOOL):
        return result.dtype
    operands = [
        torch.empty([0] * bool(item.shape), dtype=to_torch_dtype(item.dtype)) if isinstance(item, Term) else item
        for name, item in arguments.items()
        if name not in _CONDITION_NAMES and (isinstance(item, Term) or name in _OPERAND_NAMES)
    ]
    pair = evaluate(operands[0]), evaluate(operands[-1])
    common = torch.result_type(*pair)
    if common.is_floating_point and not any(torch.is_tensor(item) and item.is_floating_point() for item in pair):
        common = _default_dtype.get() or common
    return from_torch_dtype(common)
