"""The derivatives of a table operator: those that its entry states, and otherwise those of its body."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from foregrad import torch_compat
from foregrad.errors import ForegradError
from foregrad.toolkit.table_formula import Formula, common_dtype
from foregrad.torch_compat import dispatcher

Compute = Callable[[Sequence[Any]], Any]


class Derivatives:
    def __init__(self, formula: Formula, operator: Compute) -> None:
        """`operator` computes the results below autograd."""
        self.formula, self.entry, self.operator = formula, formula.entry, operator
        self.stated = {formula.names.index(name): body for name, body in self.entry.derivatives.items()}

    def recorded(self, values: Sequence[Any]) -> Any:
        """One kernel and one autograd node, which saves only the inputs."""
        return _record(self, *values)

    def transparent(self, values: Sequence[Any]) -> Any:
        """In a form that forward mode, torch.func and our own tracer can see into."""
        return self.formula(values) if self.entry.body and not self.stated else _Transparent.apply(self, *values)

    def gradients(
        self, values: Sequence[Any], result: Any, grads: Sequence[Tensor], wanted: Sequence[int]
    ) -> list[Any]:
        """One for each wanted position, differentiable in turn."""
        found = {at: self._stated(at, values, result, grads[0]) for at in wanted if at in self.stated}
        if derived := [position for position in wanted if position not in found]:
            if not self.entry.body:
                problem = f"{self.entry.schema.name} has no derivative for {self.formula.names[derived[0]]!r}."
                raise ForegradError(
                    f"{self.entry.place}: {problem} Give the entry a body, or state one in derivatives."
                )

            def function(*varied: Tensor) -> Any:
                changed = dict(zip(derived, varied, strict=True))
                return self.formula([changed.get(position, value) for position, value in enumerate(values)])

            found |= zip(derived, _pull_back(function, [values[position] for position in derived], grads), strict=True)
        return [found[position] for position in wanted]

    def _stated(self, position: int, values: Sequence[Any], result: Tensor, grad: Tensor) -> Tensor:
        arguments = {**dict(zip(self.formula.names, values, strict=True)), "grad": grad, "result": result}
        gradient, target = (
            self.formula.evaluate(self.stated[position], arguments, common_dtype([grad])),
            values[position],
        )
        if not isinstance(gradient, Tensor):
            return torch.full_like(target, gradient)
        gradient = gradient.expand(torch.broadcast_shapes(gradient.shape, target.shape)).sum_to_size(target.shape)
        return (gradient.real if gradient.is_complex() and not target.is_complex() else gradient).to(target.dtype)

    def save(self, ctx: Any, values: Sequence[Any], result: Any) -> list[Tensor]:
        ctx.derivatives, ctx.others = self, [None if isinstance(value, Tensor) else value for value in values]
        tensors = [value if isinstance(value, Tensor) else None for value in values]
        saved: Any = [*tensors, result if any("result" in body.names for body in self.stated.values()) else None]
        ctx.save_for_backward(*saved)
        return saved


def _pull_back(function: Callable[..., Any], inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Sequence[Any]:
    if torch_compat.in_func_transform():
        results, pull, *_ = torch.func.vjp(function, *inputs)
        return pull(tuple(grads) if isinstance(results, tuple) else grads[0])
    keeps_history = torch.is_grad_enabled()
    with torch.enable_grad():
        # An alias of each, since one tensor may be given twice.
        inputs = [
            tensor.view_as(tensor) if tensor.requires_grad else tensor.view_as(tensor).requires_grad_()
            for tensor in inputs
        ]
        results = function(*inputs)
    pairs = zip(results if isinstance(results, tuple) else [results], grads, strict=True)
    live = [(result, grad) for result, grad in pairs if result is not None and result.requires_grad]
    if not live:
        return [None] * len(inputs)
    outputs, seeds = zip(*live, strict=True)
    return torch.autograd.grad(outputs, inputs, seeds, create_graph=keeps_history, allow_unused=True)


def _restored(ctx: Any) -> tuple[list[Any], Any]:
    *tensors, result = ctx.saved_tensors
    return [other if tensor is None else tensor for tensor, other in zip(tensors, ctx.others, strict=True)], result


def _backward(ctx: Any, *grads: Tensor) -> Any:
    wanted = [position for position, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
    found = dict(zip(wanted, ctx.derivatives.gradients(*_restored(ctx), grads, wanted), strict=True))
    return None, *map(found.get, range(len(ctx.others)))


class TableFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, derivatives: Derivatives, *values: Any) -> Any:
        derivatives.save(ctx, values, result := derivatives.operator(values))
        return result

    backward = staticmethod(_backward)


class _Transparent(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(derivatives: Derivatives, *values: Any) -> Any:
        return derivatives.formula(values) if derivatives.entry.body else derivatives.operator(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_forward(*inputs[0].save(ctx, inputs[1:], output))
        ctx.like = output.shape, output.dtype, output.device

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _: Any, *tangents: Any) -> Any:
        """A backward is linear in its gradient, so its own backward by that is the forward derivative."""
        (values, result), (shape, dtype, device) = _restored(ctx), ctx.like
        wanted = [position for position, tangent in enumerate(tangents) if tangent is not None]

        def backward(grad: Tensor) -> Any:
            return tuple(ctx.derivatives.gradients(values, result, [grad], wanted))

        # torch turns forward mode off here, which would drop the tangents of outer levels. Only this level's must go.
        with dispatcher.forward_grad_mode(True):
            values, result = torch_compat.map_tensors(lambda tensor: unpack_dual(tensor).primal, (values, result))
            blank = torch.zeros(shape, dtype=dtype, device=device)
            (derivative,) = _pull_back(backward, [blank], [tangents[position] for position in wanted])
        return blank if derivative is None else derivative


_record = torch_compat.native_apply(TableFunction)
