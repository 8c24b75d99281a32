"""Sizes that are assumed to stay as they are, though they might vary, since library kernels are chosen by them.

With `dynamic`, each size of each argument starts as a symbol of its own. But a filter's size seldom changes, and the
operands of attention seldom stop matching. If they do, the function is compiled again.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from foregrad.ir import sizes
from foregrad.tensor_types import type_of

if TYPE_CHECKING:
    from foregrad.capture.tracer import Tracer

MAX_BETWEEN = 24  # nodes from the scores of attention to their use


def of_convolution(tracer: Tracer, op: Any, args: Any, kwargs: Any) -> Any:
    if tracer.symbols.has_integers and not tracer.for_fx:
        shape, groups = type_of(args[1]).shape, args[8]
        for size in shape[2:] if groups == 1 else shape:
            _assume_equal(tracer, size, sizes.evaluate(size))
    return NotImplemented


def of_attention(tracer: Tracer, op: Any, args: Any, kwargs: Any) -> Any:
    if tracer.symbols.has_integers and not tracer.for_fx:
        query, key, value = (type_of(operand).shape for operand in args[:3])
        for pair in (*zip(key, value, strict=False), (query[0], key[0]), (query[-1], key[-1])):
            _assume_equal(tracer, *pair)
    return NotImplemented


def of_batched_matmul(tracer: Tracer, op: Any, args: Any, kwargs: Any) -> Any:
    """If it ends attention that is spelt out, its values are as long as the keys."""
    if tracer.symbols.has_integers and not tracer.for_fx:
        recent = [node for node in tracer.memory.nodes[-MAX_BETWEEN:] if "softmax" in node.op or ".bmm." in node.op]
        if len(recent) > 1 and ".bmm." in recent[-2].op and "softmax" in recent[-1].op:
            _assume_equal(tracer, recent[-2].args[0].type.shape[-1], type_of(args[1]).shape[-1])
    return NotImplemented


def of_gather(tracer: Tracer, op: Any, args: Any, kwargs: Any) -> Any:
    """Its index could have fewer rows than its source, but labels seldom have fewer than their logits."""
    if tracer.symbols.has_integers and not tracer.for_fx:
        source, index = type_of(args[0]).shape, type_of(args[2]).shape
        for dim, pair in enumerate(zip(source, index, strict=False)):
            if dim != args[1] % len(source):
                _assume_equal(tracer, *pair)
    return NotImplemented


def _assume_equal(tracer: Tracer, first: Any, second: Any) -> None:
    """If they are in this call."""
    difference = first - second
    is_open = isinstance(difference, sizes.Formula) and not tracer.symbols.depends_on_data(difference)
    if is_open and sizes.evaluate(difference) == 0:
        sizes.equal(first, second)
