"""Records `cond` and `while_loop` as `prim.while_loop`, so that one program serves every path and number of trips.

A branch is a loop of at most one trip, which otherwise gives zeros. Its derivative is another such loop, which computes
the branch again. A `while_loop` that needs gradients only counts its trips, and then runs as a scan of that length.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.loop_bodies import Body, conformed, gradients_of, leaf, recording_apart, traced_body
from foregrad.capture.scan import can_scan, scan, unrolled
from foregrad.capture.tracer import Tracer
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value, live_nodes
from foregrad.ir.types import INT64, TensorType
from foregrad.tensor_types import type_of

Tensors = Sequence[Tensor]


def while_loop(
    tracer: Tracer, goes_on: Callable[[Tensors], Any], advance: Callable[[Tensors], Tensors], carries: Tensors
) -> Tensors | None:
    """None if the caller must unroll it."""
    if not _are_traced(tracer, carries):
        return None
    if not (traced := traced_body(tracer, lambda old, _: (new := advance(old), [goes_on(new)]), carries, ())):
        return None
    body, shared = traced
    is_differentiable = _needs_grad((*carries, *shared))
    if is_differentiable and (_has_rng_ops(body) or not tracer.preview.is_possible):
        return None
    first = goes_on(carries)
    with torch_compat.no_function_modes(), torch.no_grad():
        *lasts, trips = _record(tracer, body, first, carries, shared)
    if not is_differentiable:
        return lasts
    if (count := trips.item()) == 0:
        return [carry.clone() for carry in carries]
    loop: Any = (lambda old, _: (advance(old), [])), carries, [torch.arange(count, device=first.device)]
    return (scan(tracer, *loop) or unrolled(*loop)).carries


def cond(tracer: Tracer, predicate: Any, branches: Sequence[Callable[[], Tensors]]) -> Tensors | None:
    """None if the caller must assume one of the branches."""
    if not _are_traced(tracer, [predicate]):
        return None
    traced = [traced_body(tracer, lambda *_, branch=branch: ([], branch()), (), ()) for branch in branches]
    (one, taken), (other, _) = found = [item or (None, ()) for item in traced]
    if not (one and other) or any(_has_rng_ops(body) and _needs_grad(shared) for body, shared in filter(None, traced)):
        return None
    with torch_compat.no_function_modes():
        if [*map(type_of, one.results)] != [*map(type_of, other.results)]:
            return None
        chosen = tracer.placeholders(predicate).reshape(()) != 0
        sides = _when(tracer, chosen, one, taken), _when(tracer, ~chosen, other, found[1][1])
        return [torch.where(chosen, *pair) for pair in zip(*sides, strict=True)]


def _are_traced(tracer: Tracer, items: Sequence[Any]) -> bool:
    with torch_compat.no_function_modes():
        return all(isinstance(item, Tensor) for item in items) and can_scan(tracer, tracer.placeholders(items))


def _needs_grad(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _has_rng_ops(body: Body) -> bool:
    """Which could not be computed again."""
    return any(node.ordered for node in body.nodes)


def _when(tracer: Tracer, is_taken: Tensor, body: Body, shared: Tensors) -> Tensors:
    """The body's results if it is taken, and otherwise zeros."""

    def record(*given: Tensor) -> list[Tensor]:
        carries = [leaf(tracer, type_of(result).densified(), False) for result in body.results]
        with recording_apart(tracer) as nodes:
            stop = torch.zeros((), dtype=torch.bool, device=is_taken.device)
        once = Body(carries, (), body.shared, body.results, [stop], [*body.nodes, *nodes])
        return _record(tracer, once, given[0], [*map(torch.zeros_like, carries)], given[1:])[:-1]

    class Branch(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *given: Tensor) -> Any:
            results = record(*given)
            pairs = zip(results, body.results, strict=True)
            ctx.mark_non_differentiable(*(result for result, made in pairs if not made.requires_grad))
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*given)
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *tangents: Tensor | None) -> Any:
            with torch_compat.no_function_modes():
                return None, *_derivative(tracer, body, ctx.saved_tensors, tangents, ctx.needs_input_grad[1:])

    return Branch.apply(is_taken, *shared) if _needs_grad(shared) else record(is_taken, *shared)


def _derivative(
    tracer: Tracer, body: Body, given: Tensors, tangents: Sequence[Tensor | None], wanted: Sequence[bool]
) -> list[Tensor | None]:
    pairs = [pair for pair in zip(body.results, tangents, strict=True) if pair[1] is not None]
    outer: Any = [tangent for _, tangent in pairs]
    inner = [leaf(tracer, type_of(tangent), torch.is_grad_enabled()) for tangent in outer]
    inputs = [tensor if is_wanted else None for tensor, is_wanted in zip(body.shared, wanted, strict=True)]
    with recording_apart(tracer) as nodes:
        gradients = gradients_of(tracer, [(pair[0], seed) for pair, seed in zip(pairs, inner, strict=True)], inputs)
    results = [gradient for gradient in gradients if gradient is not None]
    derivative = Body((), (), [*body.shared, *inner], (), results, [*body.nodes, *nodes])
    made = iter(_when(tracer, given[0], derivative, [*given[1:], *outer]) if results else ())
    return [None if gradient is None else next(made) for gradient in gradients]


def _record(tracer: Tracer, body: Body, first: Tensor, carries: Tensors, shared: Tensors) -> list[Tensor]:
    """The last carries, and then the number of trips. The body's one result says whether to go on."""
    memory, (goes_on,), types = tracer.memory, body.results, [*map(type_of, body.carries)]
    with recording_apart(tracer) as last:
        outputs = *conformed(tracer, body.new_carries, types), memory.read(goes_on)
    inputs = tuple(memory.storage(tensor).root for tensor in body.inputs)
    graph = Graph(inputs, tuple(live_nodes([*body.nodes, *last], outputs)), outputs)
    first, carries = tracer.placeholders((first, carries))
    operands = memory.read(first), conformed(tracer, carries, types), tuple(map(memory.read, shared))
    results = *map(Value, types), Value(TensorType((), (), INT64, type_of(first).device))
    memory.nodes.append(Node(prims.WHILE, (graph, *operands), results, memory.origin, ordered=_has_rng_ops(body)))
    return [*map(memory.new_tensor, results)]
