"""Joins the backward of a loss to that of the logits which the function also returns.

The two are regions of their own, so the gradient of the logits would pass between them whole. As a rule nobody looks at
it. So the loss's region only hands its tangent over (runtime/deferred.py), and the other runs both backwards as one.
"""

from collections.abc import Collection
from dataclasses import replace

from foregrad.capture.backward import Backward
from foregrad.capture.trace import Handover, Trace
from foregrad.ir.graph import Graph, renamed
from foregrad.ir.sizes import Size
from foregrad.ir.types import TensorType
from foregrad.ir.verify import checked


def with_handover(trace: Trace, sizes: Collection[Size]) -> Trace | None:
    """For a gradient with one of these numbers of elements. Only the trace's likeliest backwards change."""
    for sender, first in trace.backwards.items():
        if len(first.tangents) != 1 or len(first.gradients) != 1 or not _is_pure(first):
            continue
        (loss,), ((edge, type),) = first.tangents.values(), first.gradients.items()
        if not (isinstance(loss, TensorType) and isinstance(type, TensorType)) or loss.shape or type.numel not in sizes:
            continue
        for receiver, second in trace.backwards.items():
            if second.tangents == first.gradients and not second.written:
                backwards = {**trace.backwards, sender: _emptied(first), receiver: _joined(first, second)}
                return replace(trace, backwards=backwards, handover=Handover(sender, receiver, edge, type))
    return None


def _is_pure(backward: Backward) -> bool:
    """It may run later, or twice."""
    return not (backward.written or backward.unchecked or any(node.ordered for node in backward.graph.nodes))


def _emptied(backward: Backward) -> Backward:
    """It keeps what the real one would read."""
    kept = tuple(value for value in backward.graph.inputs if value not in backward.all_seeds)
    return replace(backward, graph=Graph(kept, (), ()), tangents={}, seeds={}, gradients={})


def _joined(first: Backward, second: Backward) -> Backward:
    names = dict(zip(second.all_seeds, first.graph.outputs, strict=True))
    inputs = dict.fromkeys(value for value in (*first.graph.inputs, *second.graph.inputs) if value not in names)
    nodes = *first.graph.nodes, *(renamed(node, names) for node in second.graph.nodes)
    read = {value for part in (first, second) for value in {*part.graph.inputs}.difference(part.shapes_only)}
    return replace(
        second,
        graph=checked(Graph((*inputs,), nodes, tuple(names.get(value, value) for value in second.graph.outputs))),
        tangents=first.tangents,
        seeds=first.seeds,
        conditions=(*first.conditions, *second.conditions),
        shapes_only=tuple(value for value in (*first.shapes_only, *second.shapes_only) if value not in read),
        as_objects=(*first.as_objects, *second.as_objects),
        as_both=(*first.as_both, *second.as_both),
    )
