"""Eager's formulas for the derivatives that look at their data.

Under a dispatch mode torch takes a general formula in their place, which differs at zeros, infinities and NaN. A hook
on each such autograd node puts that right, choosing with `where` as eager does with `if`.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.subclasses import is_wrapper
from foregrad.device_types import device_type

aten = torch.ops.aten
_CHECK = torch_compat.operator_named("aten._linalg_check_errors.default")
PHASE_TOLERANCE = 1e-2  # eager's
_ILL_DEFINED = "The loss depends on the phase of complex eigenvectors or singular vectors, which is arbitrary."
Formula = Callable[..., Tensor]  # of torch's gradient, the tangent, the result, and the operator's arguments


def _prod(
    general: Tensor, tangent: Tensor, result: Tensor, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    """With no zero anywhere, eager divides the result by each element."""
    if x.dim() == 0:
        return general
    if dim is not None and not keepdim:
        tangent, result = tangent.unsqueeze(dim), result.unsqueeze(dim)
    zeros = (x == 0).sum()
    if dim is None and not torch.is_grad_enabled():
        general = torch.where(zeros > 1, 0, general)
    divided = tangent * (result / torch.where(zeros == 0, x, 1)).conj()
    return torch.where(zeros == 0, _as_gradient(divided, x), general)


def _cumprod(general: Tensor, tangent: Tensor, result: Tensor, x: Tensor, dim: int) -> Tensor:
    """The same for a gradient that will be differentiated. Otherwise the general formula may divide too."""
    if x.dim() == 0 or x.shape[dim] <= 1:
        return general
    if not torch.is_grad_enabled():
        return general if torch_compat.CUMPROD_DIVIDES else _as_gradient(_up_to_a_zero(tangent, result, x, dim), x)
    has_zero = (x == 0).any()
    divided = (result.conj() * tangent).flip(dim).cumsum(dim).flip(dim) / torch.where(has_zero, 1, x).conj()
    return torch.where(has_zero, general, _as_gradient(divided, x))


def _up_to_a_zero(tangent: Tensor, result: Tensor, x: Tensor, dim: int) -> Tensor:
    """Eager divides before the first zero, multiplies the other factors at it, and gives 0 after it."""
    factors = x.to(result.dtype).conj()
    zeros = (factors == 0).cumsum(dim)
    is_before, is_first = zeros == 0, (zeros == 1) & (factors == 0)
    divided = torch.where(is_before, result.conj() * tangent, 0).flip(dim).cumsum(dim).flip(dim) / factors
    later = torch.where((zeros == 1) & ~is_first, factors, 1).cumprod(dim) * torch.where(zeros == 1, tangent, 0)
    at_zero = later.sum(dim, keepdim=True) * torch.where(is_before, factors, 1).prod(dim, keepdim=True)
    return torch.where(is_before, divided, torch.where(is_first, at_zero, 0))


def _as_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """The operator may have been asked for a result of another dtype."""
    return (gradient if x.is_complex() else gradient.real).to(x.dtype)


def _extreme(general: Tensor, tangent: Tensor, result: Tensor, x: Tensor) -> Tensor:
    """The other elements get zero, even from an infinite tangent. On a GPU eager multiplies, as under a mode."""
    if device_type(x).multiplies_ties:
        return general
    shares = torch.where((x == result) | (x.isnan() & result.isnan()), general, 0)
    return shares.clone(memory_format=torch.contiguous_format)  # eager fills a new tensor


def _det(general: Tensor, tangent: Tensor, result: Tensor, x: Tensor) -> Tensor:
    """A gradient that will be differentiated comes from an SVD only for a singular matrix. The derivative of an SVD is
    NaN where singular values repeat, as the identity's do."""
    if not torch.is_grad_enabled() or x.shape[-1] <= 1:
        return general
    is_singular = (result.abs() < 100 * torch.finfo(result.dtype).eps)[..., None, None]
    harmless = torch.arange(1, x.shape[-1] + 1, device=x.device).to(x.dtype).diag()  # for the formula that is not taken
    inverse = torch.linalg.inv_ex(torch.where(is_singular, harmless, x)).inverse
    u, s, vh = torch.linalg.svd(torch.where(is_singular, x, harmless))
    ones = torch.ones_like(s[..., :1])
    before, after = (torch.cat([ones, side[..., :-1]], -1).cumprod(-1) for side in (s, s.flip(-1)))
    phase = (torch.linalg.det(u) * torch.linalg.det(vh)).conj()[..., None, None]
    cofactors = phase * (u * (before * after.flip(-1)).unsqueeze(-2)) @ vh
    return tangent[..., None, None] * torch.where(is_singular, cofactors, result.conj()[..., None, None] * inverse.mH)


_FORMULAS: dict[Any, Formula] = {
    aten.prod.default: _prod,
    aten.prod.dim_int: _prod,
    aten.cumprod.default: _cumprod,
    **dict.fromkeys((aten.max.default, aten.min.default, aten.median.default, aten.nanmedian.default), _extreme),
    torch_compat.operator_named("aten._linalg_det.default"): _det,
}
_EIGENVECTORS = aten.linalg_eig.default, torch_compat.operator_named("aten._linalg_eigh.default")


class Derivatives:
    def __init__(self) -> None:
        # A node unpacks what it saved only once in a checkpoint, so the operands are kept here.
        self.calls: list[tuple[torch_compat.Operator, tuple[Tensor, ...], tuple[Any, ...]]] = []
        self.is_waiting = False  # autograd has yet to give the last result its node

    def note(self, op: torch_compat.Operator, args: tuple[Any, ...], results: Any) -> None:
        """For each operator that is traced, below autograd. The one after these detaches their result, to save it."""
        if self.is_waiting:
            self.is_waiting = False
            if node := self.calls[-1][1][0].grad_fn:
                node.register_hook(functools.partial(_corrected, weakref.ref(self), len(self.calls) - 1))
        if (op in _FORMULAS or op in _EIGENVECTORS) and args[0].requires_grad and torch.is_grad_enabled():
            self.calls.append((op, results if isinstance(results, tuple) else (results,), args))
            self.is_waiting = True


def replaced_check(tracer: torch_compat.DispatchMode, op: torch_compat.Operator, args: Any, kwargs: Any) -> Any:
    """The result of a check in a derivative that cannot be traced as it is, or else NotImplemented."""
    node = op in (_CHECK, aten.allclose.default) and torch_compat.current_node()
    if node and op is _CHECK and node.name() == "LinalgDetBackward0":
        return None  # the SVD that `_det` discards would raise for a matrix that is not finite
    if node and op is not _CHECK and node.name() == "LinalgSvdBackward0":
        with tracer:
            torch_compat.assert_later(torch.isclose(*args, **kwargs).all(), _ILL_DEFINED)
        return True
    return NotImplemented


def _corrected(owner: weakref.ref[Derivatives], position: int, gradients: Any, tangents: Any) -> Any:
    """The owner is held weakly, as the collector cannot see a cycle through an autograd node."""
    derivatives, given = owner(), [tangent for tangent in tangents if tangent is not None]
    if not derivatives or gradients[0] is None or any(map(is_wrapper, given)):
        return None  # for a subclass eager takes the general formula too
    if any(map(torch_compat.is_transformed, given)):
        return None
    op, results, args = derivatives.calls[position]
    if op in _FORMULAS:
        return (_FORMULAS[op](gradients[0], tangents[0], results[0], *args),)
    if tangents[1] is not None and results[1].is_complex():
        slopes = (results[1].detach().conj() * tangents[1].detach()).sum(-2).imag  # along each vector's phase
        torch_compat.assert_later((slopes.abs() <= PHASE_TOLERANCE).all(), _ILL_DEFINED)
    return None
