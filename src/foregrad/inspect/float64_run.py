"""Repeats eager's operators in float64 beside them, and judges other results by that.

Each storage of floats has a float64 copy. Random numbers, indices and all that Python reads stay eager's own, so both
runs take the same path.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from foregrad import torch_compat
from foregrad.inspect.dry_run import has_storage, whole_storage
from foregrad.tensor_types import tensors_in

MARGIN = 16  # times eager's own error
FLOORS = {torch.float64: 1e-9, torch.float32: 1e-5}  # an error that always passes. Narrower types get two roundings


class Expected(NamedTuple):
    eager: Tensor
    precise: Tensor


class Verdict(NamedTuple):
    """Errors are relative to the float64 result's norm. For integers they are the share of elements that differ."""

    error: float
    eager_error: float
    allowed: float

    @property
    def differs(self) -> bool:
        return not self.error <= self.allowed

    def __str__(self) -> str:
        if self.error == math.inf:
            return "has another shape or dtype than eager's, or is not finite in other places"
        return f"is off by {self.error:.1e}, where eager is off by {self.eager_error:.1e}"


def judge(got: Tensor, expected: Expected) -> Verdict:
    got, eager, precise = (t.detach().to_dense() if t.is_sparse else t.detach() for t in (got, *expected))
    if (got.shape, got.dtype) != (eager.shape, eager.dtype):
        return Verdict(math.inf, 0, 0)
    if not _is_inexact(got.dtype) or not got.numel():
        return Verdict(int((got != eager).sum()) / max(got.numel(), 1), 0, 0)
    floor = FLOORS.get(got.dtype.to_real(), 2 * torch.finfo(got.dtype).eps)
    got, eager = got.to(precise.dtype), eager.to(precise.dtype)
    is_finite = eager.isfinite()
    if not (is_finite | (got == eager) | (got.isnan() & eager.isnan())).all() or (is_finite > got.isfinite()).any():
        return Verdict(math.inf, 0, 0)
    got, eager, precise = (t.where(is_finite, 0) for t in (got, eager, precise.where(precise.isfinite(), eager)))
    size = float(precise.norm()) or 1.0
    error, eager_error = (float((result - precise).norm()) / size for result in (got, eager))
    return Verdict(error, eager_error, max(floor, MARGIN * eager_error))


class Float64Run(torch_compat.DispatchMode):
    def __init__(self, meet: Callable[[Tensor], None] = lambda tensor: None) -> None:
        """`meet` gets each operand whose memory no operator has made."""
        super().__init__()
        self.meet, self.copies, self.made = meet, WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def expected(self, tensor: Tensor) -> Expected:
        return Expected(tensor, self._widened(tensor))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = [operand for operand in tensors_in((*args, *kwargs.values())) if has_storage(operand)]
        for operand in operands:
            if operand.untyped_storage() not in self.made:
                self.meet(operand)
        wide_args, wide_kwargs = torch_compat.map_leaves(self._widened, (args, kwargs))
        result = op(*args, **kwargs)
        given, outputs = {*map(torch_compat.storage_id, operands)}, [*tensors_in(result)]
        fresh = {out for out in outputs if has_storage(out) and torch_compat.storage_id(out) not in given}
        self.made.update((tensor.untyped_storage(), None) for tensor in fresh)
        written = _written(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags or not any(map(_has_wide_copy, (*fresh, *written))):
            return result
        if _may_repeat(op, args, kwargs) and all(map(_has_wide_copy, written)):
            with contextlib.suppress(RuntimeError):  # it has no kernel for float64
                for output, precise in zip(outputs, tensors_in(op(*wide_args, **wide_kwargs)), strict=False):
                    if output in fresh and _has_wide_copy(output):
                        self._widened(output).copy_(precise)
                return result
        for tensor in filter(_has_wide_copy, written):
            self._widened(tensor).copy_(tensor)
        return result

    def _widened(self, item: Any) -> Any:
        if isinstance(item, torch.dtype) and _is_inexact(item):
            return torch.complex128 if item.is_complex else torch.float64
        if not (isinstance(item, Tensor) and _is_inexact(item.dtype)):
            return item
        if not _has_wide_copy(item):
            return item.detach().to(self._widened(item.dtype), copy=True)
        storage = item.untyped_storage()
        kind, wide = self.copies.get(storage, (None, None))
        if kind != (item.dtype, storage.nbytes()):
            wide = whole_storage(item, item.dtype).to(self._widened(item.dtype), copy=True)
            self.copies[storage] = (item.dtype, storage.nbytes()), wide
        return wide.as_strided(item.shape, item.stride(), item.storage_offset())


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _has_wide_copy(tensor: Tensor) -> bool:
    return _is_inexact(tensor.dtype) and has_storage(tensor) and not (tensor.is_conj() or tensor.is_neg())


def _written(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    pairs = zip(torch_compat.schema_of(op).arguments, torch_compat.bind(str(op), args, kwargs).values(), strict=True)
    return [*tensors_in([item for formal, item in pairs if formal.alias_info and formal.alias_info.is_write])]


def _may_repeat(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded in op.tags:
        return torch_compat.bind(str(op), args, kwargs).get("dropout_p") == 0
    return op.namespace == "aten"
