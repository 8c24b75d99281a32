"""Runs a case eagerly and compiled, and compares all that a caller can see."""

import functools
import warnings

import torch
from opinfo_cases import laid_out, spaced
from torch.testing._comparison import default_tolerances
from torch.utils._pytree import tree_leaves

import foregrad
from foregrad.errors import Unsupported

SLACK = 2  # how many times further from float64 than eager we may be, where we are not close to eager itself


def check(case, by_type_alone=False, dynamic=False):
    """Raises `Unsupported` if the case falls back. Gives False if eager rejects it, as we then must."""
    compiled = foregrad.aot_function(case.function, dynamic=dynamic, options={"fallback": False})
    try:
        expected = observe(case.function, case.tensors)
    except Exception as error:
        try:
            observe(compiled, case.tensors)
        except Exception:
            return False
        raise AssertionError(f"{case.label}: only eager raises: {error}") from None
    try:
        actual = observe(compiled, case.tensors)
    except Unsupported:
        raise
    except Exception as error:
        raise AssertionError(f"{case.label}: only the compiled function raises: {error!r}") from error
    assert actual.keys() == expected.keys(), case.label
    judge = _Judge(case)
    for name, ours in actual.items():
        assert _type(ours) == _type(expected[name]), f"{case.label}: {name}: {_type(ours)} for {_type(expected[name])}"
        if isinstance(ours, torch.Tensor) and not (by_type_alone and name != "generator"):
            judge.compare(name, ours.detach().to_dense(), expected[name].detach().to_dense())
    return True


def observe(function, tensors, in_float64=False):
    """The outputs, the inputs afterwards, their gradients and the generators' states, by name."""
    inputs = [_copy(tensor, in_float64) for tensor in tensors]
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        outputs = tree_leaves(function(*inputs))
        seen = {f"output {position}": output for position, output in enumerate(outputs)}
        roots = [output for output in outputs if isinstance(output, torch.Tensor) and output.requires_grad]
        leaves = {f"gradient {position}": tensor for position, tensor in enumerate(inputs) if tensor.requires_grad}
        if roots and leaves:
            gradients = torch.autograd.grad(roots, [*leaves.values()], [*map(_tangent, roots)], allow_unused=True)
            seen |= zip(leaves, gradients, strict=True)
    seen |= {f"input {position}": tensor for position, tensor in enumerate(inputs)}
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return seen | {"generator": torch.cat(states)}


def _copy(tensor, in_float64):
    data = tensor.detach()
    if in_float64 and data.is_floating_point():
        data = data.double()
    elif data.layout == torch.strided and not (data.is_conj() or data.is_neg()):  # with the memory around it
        data = data.new_empty(0).set_(data.untyped_storage().clone(), data.storage_offset(), data.shape, data.stride())
    return data.requires_grad_(tensor.requires_grad)


def _tangent(output):
    """Real numbers that every dtype holds exactly."""
    if output.layout != torch.strided:
        return output.detach()
    generator = torch.Generator().manual_seed(output.numel())
    return (torch.randint(-64, 64, output.shape, generator=generator) / 32 + 1 / 64).to(output.device, output.dtype)


def _type(item):
    if isinstance(item, torch.Tensor):
        return item.shape, item.dtype, item.device, item.layout, item.requires_grad
    return repr(item)


class _Judge:
    def __init__(self, case):
        self.case = case

    @functools.cached_property
    def precise(self):
        try:
            return observe(self.case.function, self.case.tensors, in_float64=True)
        except RuntimeError:  # the sample fixes a dtype
            return {}

    @functools.cached_property
    def unvectorized(self):
        return observe(self.case.function, laid_out(self.case, spaced).tensors)

    def compare(self, name, ours, eager):
        wrong = ~self._same(name, ours, eager)
        if wrong.any() and self.case.is_elementwise:
            # At NaN, infinity and zero, ATen's vector loop and its scalar loop can disagree. Either answer is eager's.
            wrong &= ~self._same(name, ours, self.unvectorized[name].detach())
        if wrong.any() and ours.is_floating_point() and self.precise.get(name) is not None:
            wrong &= ~self._as_accurate(ours, eager, self.precise[name].detach().to_dense())
        if wrong.any():
            operands = [tensor.detach()[wrong][:6].tolist() for tensor in self.case.tensors if self.case.is_elementwise]
            raise AssertionError(
                f"{self.case.label}: {name} differs in {wrong.sum()} of {wrong.numel()} elements: "
                f"{ours[wrong][:6].tolist()} for {eager[wrong][:6].tolist()}" + f" at {operands}" * bool(operands)
            )

    def _same(self, name, ours, eager):
        if not (ours.is_floating_point() or ours.is_complex()):
            return ours == eager
        rtol, atol = default_tolerances(ours)
        wide = torch.complex128 if ours.is_complex() else torch.float64
        ours, eager = ours.to(wide), eager.to(wide)
        close = torch.isclose(ours, eager, rtol, atol, equal_nan=True)
        if self.case.is_elementwise and name.startswith("output") and ours.is_floating_point():
            close &= (ours != 0) | (eager != 0) | (ours.signbit() == eager.signbit())
        return close

    def _as_accurate(self, ours, eager, precise):
        """Only rounding is excused: NaN, infinity and the sign of a zero must be eager's."""
        rtol, atol = default_tolerances(ours)
        is_rounding = ours.isfinite() & eager.isfinite() & precise.isfinite() & (ours != eager)
        our_error, eager_error = ((result.double() - precise).abs() for result in (ours, eager))
        if not self.case.is_elementwise:  # which elements a sum's error lands on is chance
            eager_error = eager_error.nan_to_num(0, 0).max()
        return is_rounding & (our_error <= (SLACK * eager_error).maximum(atol + rtol * precise.abs()))
