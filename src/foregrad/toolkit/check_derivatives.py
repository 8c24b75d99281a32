"""Compares an operator's derivatives with finite differences, along one random direction for each argument."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from foregrad import torch_compat
from foregrad.toolkit.check_examples import Example, copied, is_strided, outputs_by_name, run, tensors_by_name
from foregrad.torch_compat import Operator

REVERSE, FORWARD = "reverse derivative", "forward derivative"
_DELTAS = (1e-6, 1e-4, 3e-3)
_RATIO = 2.3  # of a second delta to the first. At 2 their rounding errors could agree
_TOLERANCE = 1e-4
# How torch, or a table operator, says that there is no derivative. That is loud, and so is no fault.
_REFUSAL = re.compile(
    r"no autograd formula|no derivative|not implemented|not differentiable|(n't|not) support", re.IGNORECASE
)


class Verdict(NamedTuple):
    part: str
    problem: str | None = None
    is_dropped: bool = False  # forward mode gave no tangent at all


class _Slope(NamedTuple):
    """Of every real number in the outputs."""

    value: Tensor
    error: Tensor


def verdicts(op: Operator, example: Example, wanted: set[str]) -> Iterator[Verdict]:
    """One for each derivative that exists and could be measured."""
    precise = torch_compat.map_tensors(_widened, example)
    try:
        run(op, copied(precise))
    except Exception:
        precise = example
    for position, (name, tensor) in enumerate(tensors_by_name(precise)):
        if name in wanted and _is_inexact(tensor) and tensor.numel() and torch.finfo(tensor.dtype).bits >= 32:
            yield from _Argument(op, precise, position, name, tensor).verdicts()


class _Argument:
    """The operator as a function of one tensor."""

    def __init__(self, op: Operator, example: Example, position: int, name: str, point: Tensor) -> None:
        self.op, self.example, self.position, self.name, self.point = op, example, position, name, point.contiguous()
        self.generator = torch.Generator().manual_seed(position + 1)
        self.direction = self._random(self.point) * self.point.abs().nan_to_num(0, 0, 0).clamp(min=1)

    def verdicts(self) -> Iterator[Verdict]:
        try:
            centre = self._outputs(self.point)
            if not any(output.numel() for output in centre):
                return
            slopes = [self._slope(centre, delta) for delta in _DELTAS]
        except Exception:  # a delta left the operator's domain, or changed a shape
            return
        slope = min(slopes, key=lambda found: float(found.error.nan_to_num(0, 0, 0).mean()))
        scale = slope.value.nan_to_num(0, 0, 0).abs()
        # Leaves out kinks, jumps and overflows, where no derivative is the right one.
        is_smooth = slope.error.isfinite() & (slope.error <= 0.02 * (scale + scale.median()) + 1e-3)
        if is_smooth.any():
            yield from self._attempt(REVERSE, lambda: self._reverse(slope, is_smooth))
            yield from self._attempt(FORWARD, lambda: self._forward(slope, is_smooth))

    def _attempt(self, part: str, compare: Callable[[], Verdict | None]) -> Iterator[Verdict]:
        try:
            yield from filter(None, [compare()])
        except Exception as error:
            if not (isinstance(error, NotImplementedError) or _REFUSAL.search(str(error))):
                yield Verdict(part, f"for {self.name!r} raises {type(error).__name__}: {error}")

    def _outputs(self, tensor: Tensor) -> list[Tensor]:
        leaves, structure = torch_compat.tree_flatten(copied(self.example))
        leaves[[at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)][self.position]] = tensor.clone()
        example = torch_compat.tree_unflatten(leaves, structure)
        return [output for _, output in outputs_by_name(self.op, example, run(self.op, example)) if _is_inexact(output)]

    def _slope(self, centre: list[Tensor], delta: float) -> _Slope:
        middle = _flat(centre)

        def differences(size: float) -> tuple[Tensor, Tensor]:
            above, below = (_flat(self._outputs(self.point + sign * size * self.direction)) for sign in (1, -1))
            return (above - below) / (2 * size), (above - 2 * middle + below) / size

        (near, near_bend), (far, far_bend) = differences(delta), differences(delta * _RATIO)
        # A smooth function's bend shrinks with the delta, and a kink's does not.
        error = (near - far).abs() + (near_bend * _RATIO - far_bend).abs()
        rounding = _flat([output * torch.finfo(output.dtype).eps for output in centre]).abs() / delta
        return _Slope(near, error + rounding + near.abs() * torch.finfo(self.point.dtype).eps / delta)

    def _reverse(self, slope: _Slope, is_smooth: Tensor) -> Verdict | None:
        leaf = self.point.clone().requires_grad_()
        with torch.enable_grad():
            outputs = self._outputs(leaf)
            # An output that asks for no gradient is left out, unless none asks.
            tracked = _flat([torch.full_like(_real(output), output.requires_grad) for output in outputs]).bool()
            weights = self._random(slope.value) * is_smooth * (tracked if tracked.any() else 1)
            grad = None
            if tracked.any():
                parts = weights.split([_real(output).numel() for output in outputs])
                pairs = [
                    (output, _like(output, part))
                    for output, part in zip(outputs, parts, strict=True)
                    if output.requires_grad
                ]
                (grad,) = torch.autograd.grad(
                    [output for output, _ in pairs], leaf, [g for _, g in pairs], allow_unused=True
                )
        terms = _flat([torch.zeros_like(leaf) if grad is None else grad.to_dense()]) * _flat([self.direction])
        if not (terms.isfinite().all() or is_smooth.all()):  # an output that was left out still spreads its NaN
            return None
        measured, errors = ((weights * part)[is_smooth] for part in slope)
        if abs(terms.sum() - measured.sum()) <= 4 * errors.norm() + _TOLERANCE * measured.norm() + 1e-9:
            return Verdict(REVERSE)
        return Verdict(REVERSE, self._disagreement(terms.sum(), measured.sum()))

    def _forward(self, slope: _Slope, is_smooth: Tensor) -> Verdict:
        with forward_ad.dual_level():
            outputs = self._outputs(forward_ad.make_dual(self.point.clone(), self.direction.clone()))
            pairs = [(output.detach(), forward_ad.unpack_dual(output).tangent) for output in outputs]
            tracked = _flat([torch.full_like(_real(output), tangent is not None) for output, tangent in pairs]).bool()
            claimed = _flat(
                [torch.zeros_like(output) if tangent is None else tangent.clone() for output, tangent in pairs]
            )
        if tracked.any():
            is_smooth = is_smooth & tracked
        claimed, measured, errors = claimed[is_smooth], slope.value[is_smooth], slope.error[is_smooth]
        allowed = 4 * (errors + errors.mean()) + _TOLERANCE * (measured.abs() + measured.abs().mean()) + 1e-9
        is_wrong = ~((claimed - measured).abs() <= allowed)
        if not is_wrong.any():
            return Verdict(FORWARD)
        return Verdict(FORWARD, self._disagreement(claimed[is_wrong][0], measured[is_wrong][0]), not tracked.any())

    def _disagreement(self, claimed: Tensor, measured: Tensor) -> str:
        numbers = f"it gives {claimed:.6g}, and finite differences {measured:.6g}"
        return f"for {self.name!r} is wrong: in one direction {numbers}"

    def _random(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, dtype=like.dtype, generator=self.generator, device="cpu").to(like.device)


def _is_inexact(tensor: Tensor) -> bool:
    return is_strided(tensor) and (tensor.is_floating_point() or tensor.is_complex())


def _widened(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    if not tensor.is_floating_point():
        return tensor
    if tensor.itemsize > 2 or not is_strided(tensor):
        return tensor.double()
    # Few digits make ties, and the middle one of three equal numbers has a kink that looks smooth along a line.
    noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(tensor.device)
    return tensor.double() * (1 - noise.double() * torch.finfo(tensor.dtype).eps / 4)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([_real(tensor).cpu().double().flatten() for tensor in tensors])


def _like(output: Tensor, numbers: Tensor) -> Tensor:
    """A gradient for the output. It has gaps, since a backward must take any layout."""
    if output.is_complex():
        numbers = torch.view_as_complex(numbers.view(-1, 2).clone())
    return numbers.to(output.device, output.dtype).repeat_interleave(2)[::2].view(output.shape)
