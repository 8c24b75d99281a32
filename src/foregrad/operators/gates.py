"""Activations that take a tensor apart, or whose derivative has two results."""

from typing import Any

from foregrad.operators.layout import cat
from foregrad.operators.registry import Call, decomposes
from foregrad.operators.terms import Term


def _value_and_gate(x: Term, dim: int) -> tuple[Term, Term]:
    dim, half = dim % len(x.shape), x.shape[dim] // 2
    return x.narrow(dim, 0, half), x.narrow(dim, half, half).apply("sigmoid")


@decomposes("glu")
def glu(call: Call, x: Term, dim: int) -> Any:
    if not x.dtype.is_float:
        return NotImplemented
    value, gate = _value_and_gate(x, dim)
    return value * gate


@decomposes("glu_backward")
def glu_backward(call: Call, grad: Term, x: Term, dim: int) -> Any:
    value, gate = _value_and_gate(x, dim)
    if not x.dtype.is_float or (grad.shape, grad.dtype) != (value.shape, x.dtype):
        return NotImplemented
    gate = gate.to(x.dtype)  # ATen stores it
    return cat(call, [(gate * grad).to(x.dtype), ((1 - gate) * gate * value * grad).to(x.dtype)], dim)


@decomposes("_prelu_kernel")
def prelu(call: Call, x: Term, weight: Term) -> Any:
    if not x.dtype.is_float or weight.dtype != x.dtype:
        return NotImplemented
    return call.builder.where(x > 0, x, weight * x)


@decomposes("_prelu_kernel_backward")
def prelu_backward(call: Call, grad: Term, x: Term, weight: Term) -> Any:
    if not x.dtype.is_float or {grad.dtype, weight.dtype} != {x.dtype}:
        return NotImplemented
    return call.builder.where(x > 0, grad, weight * grad), call.builder.where(x > 0, 0, x * grad)
