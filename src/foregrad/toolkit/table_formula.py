"""A user's body as calls of torch's own functions. That one meaning gives shapes, derivatives, batching and fusion."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foregrad.errors import TableError, suggestion
from foregrad.table.body import Body
from foregrad.table.document import Located
from foregrad.table.loader import Entry

_REDUCTIONS = frozenset({"sum", "mean", "amax", "amin"})
# Pointwise, though torch does not tag them so, or has them only in torch.nn.functional.
_UNTAGGED = "where clip gelu relu6 elu selu celu leaky_relu softplus softsign silu mish hardtanh hardsigmoid hardswish"
_UNTAGGED += " logsigmoid isinf isfinite floor_divide absolute negative subtract multiply divide fix square"
_TAKE_ONLY_TENSORS = frozenset({"maximum", "minimum", "atan2", "hypot", "logaddexp", "fmax", "fmin"})
_PLAIN_ERRORS = RuntimeError, NotImplementedError, TypeError, AttributeError, IndexError, ValueError, ZeroDivisionError
_RECIPES = {
    "var": "Write mean((x - mean(x, -1)) ** 2, -1), times n / (n - 1) for torch's correction. ",
    "std": "Write sqrt(mean((x - mean(x, -1)) ** 2, -1)), which is without torch's correction. ",
    "norm": "Write sqrt(sum(x * x, -1)). ",
    "softmax": "Write e = exp(x - amax(x, -1)), then e / sum(e, -1). ",
}


def objection(name: str, earlier: Collection[str]) -> str | None:
    if _is_function(name):
        return None
    allowed = "torch's pointwise functions, where, sum, mean, amax, amin, and the entries above it"
    if name in _RECIPES or any(callable(getattr(space, name, None)) for space in (torch, F)):
        return f"which torch has and a body cannot use. {_RECIPES.get(name, '')}A body can call {allowed}."
    hint = suggestion(name, [*earlier, *_UNTAGGED.split(), *filter(_is_function, vars(torch))])
    return f"which is unknown.{hint} A body can call {allowed}."


def _is_function(name: str) -> bool:
    if name in _REDUCTIONS or name in _UNTAGGED.split():
        return True
    if name.startswith("_") or name.endswith("_") or not (hasattr(torch, name) and hasattr(torch.ops.aten, name)):
        return False
    packet = getattr(torch.ops.aten, name)
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())


class Formula:
    """What an entry with a body computes, from its arguments in order."""

    def __init__(
        self, entry: Entry, names: Sequence[str], earlier: Mapping[str, Callable[..., Any]], reduces: bool
    ) -> None:
        """`earlier` has the entries above it, and `reduces` says whether any that it calls does."""
        self.entry, self.names, self.earlier = entry, names, earlier
        self.reduces = reduces or bool(entry.body and _REDUCTIONS & entry.body.functions.keys())

    def __call__(self, values: Sequence[Any], common: torch.dtype | None = None) -> Any:
        """Sixteen-bit floats are computed in 32 bits, and rounded once."""
        assert self.entry.body
        tensors = [value for value in values if isinstance(value, Tensor)]
        common = common or common_dtype(tensors)
        if str(common).removeprefix("torch.") not in self.entry.dtypes and tensors:
            raise NotImplementedError(f"{self.entry.schema.name} is not implemented for {common}")
        results = self.evaluate(self.entry.body, dict(zip(self.names, values, strict=True)), common)
        line = self.entry.body.line_of(None)

        def finish(result: Any) -> Tensor:
            if not isinstance(result, Tensor):
                raise self._blamed(TypeError(f"its body gives {result!r}, which is no tensor"), line)
            result = result.to(common) if _is_narrow(common) and result.dtype == torch.float32 else result
            return result.clone() if any(result is tensor for tensor in taken) else result

        taken, finished = list(tensors), []
        for result in results if isinstance(results, tuple) else [results]:
            taken.append(output := finish(result))
            finished.append(output)
        if len(finished) != len(self.entry.schema.returns):
            raise self._blamed(TypeError(f"its body gives {len(finished)} results, unlike its schema"), line)
        return tuple(finished) if len(finished) > 1 else finished[0]

    def evaluate(self, body: Body, arguments: Mapping[str, Any], common: torch.dtype) -> Any:
        device = next((value.device for value in arguments.values() if isinstance(value, Tensor)), None)

        def as_tensor(item: Any) -> Tensor:
            if isinstance(item, Tensor):
                return item
            is_float = isinstance(item, float | torch.SymFloat)
            dtype = torch.float64 if is_float and common == torch.float64 else None
            return torch.full((), item, dtype=dtype, device=device)

        def call(name: str, *args: Any, **kwargs: Any) -> Any:
            if name in self.earlier:
                return self.earlier[name](*args, **kwargs)
            if name in _REDUCTIONS:
                return _reduce(name, *args, **kwargs)
            if name in _TAKE_ONLY_TENSORS:
                args = tuple(map(as_tensor, args))
            elif args and name != "pow":
                args = as_tensor(args[0]).bool() if name == "where" else as_tensor(args[0]), *args[1:]
            return (getattr(torch, name, None) or getattr(F, name))(*args, **kwargs)

        is_narrow = {name: isinstance(value, Tensor) and _is_narrow(value.dtype) for name, value in arguments.items()}
        widened = {name: value.float() if is_narrow[name] else value for name, value in arguments.items()}
        return body.evaluate(widened, call, _is_float, self._blamed)

    def _blamed(self, error: Exception, line: int) -> Exception:
        """It keeps its class, for those who catch it. Other classes carry meaning to a tracer, and pass unchanged."""
        if isinstance(error, Located):
            return TableError(f"{self.entry.file}:{error.line}: {error}")
        if type(error) not in _PLAIN_ERRORS or str(error).startswith(f"{self.entry.file}:"):
            return error
        kind = TableError if type(error) is RuntimeError else type(error)
        return kind(f"{self.entry.file}:{line}: {self.entry.schema.name} cannot be computed: {error}")


def _is_float(value: Any) -> bool:
    return value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, float | torch.SymFloat)


def _reduce(name: str, x: Tensor, dim: Any = None, keepdim: bool = True) -> Tensor:
    if not keepdim:
        raise TypeError("a reduction in a body keeps its dimension")
    return getattr(torch, name)(x, tuple(range(x.dim())) if dim is None else dim, keepdim=True)


def _is_narrow(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


def common_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    """As in torch, a tensor with no dimensions counts only if it is of a higher kind."""

    def kind(dtype: torch.dtype) -> int:
        return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)

    full, single = (
        functools.reduce(
            torch.promote_types, [tensor.dtype for tensor in tensors if bool(tensor.dim()) == side], torch.bool
        )
        for side in (True, False)
    )
    return torch.promote_types(full, single) if kind(single) > kind(full) else full


def blank_like(shape: Sequence[int], dtype: torch.dtype, tensors: Sequence[Tensor]) -> Tensor | None:
    """Memory in the layout of the first input that has the whole shape, as the strided iterator chooses it."""
    for tensor in tensors:
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        if tensor.shape == shape and all(stride != 0 or size <= 1 for size, stride in pairs):
            return torch.empty_like(tensor, dtype=dtype)
    return None


def laid_out(results: Any, values: Sequence[Any]) -> Any:
    """Every kernel of an operator, and its shape rule, must agree on strides."""
    if isinstance(results, tuple):
        return tuple(laid_out(result, values) for result in results)
    tensors = [value for value in values if isinstance(value, Tensor)]
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in (results, *tensors)):
        return results
    blank = blank_like(results.shape, results.dtype, tensors)
    if blank is None:
        return results.contiguous()
    return results if blank.stride() == results.stride() else blank.copy_(results)
