"""Random operators as primitives, for `options={"random": "fused"}`.

Each operator takes a key and a stream, 64 bits in all, from torch's generator. An element's number is Philox of those
and of its position. So it does not depend on threads or on fusion, and a backward can compute it again.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from foregrad import torch_compat
from foregrad.ir.graph import Node, Value
from foregrad.ir.types import FLOAT32, INT32, TensorType
from foregrad.operators.terms import Builder, Term

MAX_ELEMENTS = 2**31  # positions are 32 bits, and a normal RNG op needs two counters for each
_PRECISION = 24  # bits of a float32


class _Source:
    def __init__(self, builder: Builder, type: TensorType) -> None:
        seed = Value(TensorType((2,), (1,), INT32, type.device))
        options = {"dtype": torch.int32, "device": torch.device(type.device)}
        builder.nodes.append(
            Node("aten.randint.low", (-(2**31), 2**31, (2,)), (seed,), builder.origin, options, (), True)
        )
        self.key, self.stream = (Term(builder, seed).view((), (), offset) for offset in (0, 1))
        self.positions = builder.iota(type.numel, INT32).view(type.shape, type.densified().strides)

    def uniform(self, counter: Term | None = None) -> Term:
        bits = (self.positions if counter is None else counter).apply("philox", self.stream, self.key)
        return (bits & (2**_PRECISION - 1)).to(FLOAT32) * 2.0**-_PRECISION

    def normal(self) -> Term:
        """Box and Muller's method."""
        radius = (-2 * (1 - self.uniform()).apply("log")).apply("sqrt")
        return radius * (2 * math.pi * self.uniform(~self.positions)).apply("cos")


def fused_rng_op(node: Node) -> list[Node] | None:
    """None for operators, dtypes and arguments that are left to ATen."""
    if node.op not in _RULES:
        return None
    (result,) = node.results
    builder = Builder(node.origin, result.type.device)
    term = _RULES[node.op](
        _Source(builder, result.type), result.type, torch_compat.bind(node.op, node.args, node.kwargs)
    )
    if term is None:
        return None
    builder.define(result, term, is_only_result=True)
    return builder.nodes


def _bernoulli(source: _Source, type: TensorType, given: dict[str, Any]) -> Term | None:
    return source.uniform() < given["p"] if 0 <= given["p"] <= 1 else None


def _uniform(source: _Source, type: TensorType, given: dict[str, Any]) -> Term | None:
    """Scaling can round up to the bound, which the range excludes."""
    low, high = given.get("from", 0.0), given.get("to", 1.0)
    if type.dtype != FLOAT32 or not 0 < high - low < torch.finfo(torch.float32).max:
        return None
    drawn = source.uniform() * (high - low) + low
    return drawn.builder.where(drawn < high, drawn, low)


def _normal(source: _Source, type: TensorType, given: dict[str, Any]) -> Term | None:
    mean, deviation = given.get("mean", 0.0), given.get("std", 1.0)
    return source.normal() * deviation + mean if type.dtype == FLOAT32 and deviation >= 0 else None


_RULES: dict[str, Callable[[_Source, TensorType, dict[str, Any]], Term | None]] = {
    **dict.fromkeys(("aten.bernoulli_.float", "aten.bernoulli.p"), _bernoulli),
    **dict.fromkeys(("aten.rand.default", "aten.rand_like.default", "aten.uniform_.default"), _uniform),
    **dict.fromkeys(("aten.randn.default", "aten.randn_like.default", "aten.normal_.default"), _normal),
}
