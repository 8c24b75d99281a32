"""Zeroes the dead rows of a matmul's left operand, unless a bound is too large to rule out infinities."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value, free_values, live_nodes, producers
from foregrad.ir.sizes import Undecided, evaluate
from foregrad.ir.verify import checked
from foregrad.operators.matmuls import ADDMM, MM
from foregrad.operators.terms import Builder, Term
from foregrad.passes.dead_rows.gradients import ignores_dead_rows
from foregrad.passes.dead_rows.magnitudes import are_moderate
from foregrad.passes.dead_rows.rows import as_column, row_operands
from foregrad.passes.dead_rows.stretches import Reading, stretches_in
from foregrad.passes.logits.region import will_make_logits
from foregrad.passes.provenance import Provenance
from foregrad.targets import target_of

MIN_ROWS, MIN_WORK = 128, 1 << 25  # below these, finding the largest weight would cost much of the gain


def without_dead_rows(forward: Graph, backwards: Sequence[Graph]) -> Graph:
    """Every value is still defined, but only the live rows of some are right."""
    if not any(map(_may_skip, forward.nodes)):
        return forward
    for reading, nodes in stretches_in(forward, Provenance(producers(forward.nodes))).items():
        with contextlib.suppress(Undecided):
            forward = _masked(forward, backwards, nodes, reading)
    return forward


def _may_skip(node: Node) -> bool:
    if node.op not in (MM, ADDMM):
        return False
    (rows, k), result = evaluate(node.args[-2].type.shape), node.output.type
    is_large = rows >= MIN_ROWS and k * evaluate(result.numel) >= MIN_WORK
    return is_large and target_of(result.device).has_matmul_kernel(result.dtype)


def _masked(forward: Graph, backwards: Sequence[Graph], stretch: Sequence[Node], reading: Reading) -> Graph:
    places, selection = Provenance(producers(forward.nodes)), reading.selection
    matmuls = [node for node in stretch if _may_skip(node) and row_operands(node)]
    matmuls = matmuls[:-1] if matmuls and _is_head(matmuls[-1], stretch) else matmuls
    spoilt = {node.output for node in matmuls}
    for node in stretch:
        spoilt.update(node.results if any(places.place_of(value).root in spoilt for value in node.inputs) else ())
    if not (matmuls and all(ignores_dead_rows(graph, spoilt, selection, places) for graph in backwards)):
        return forward
    first = matmuls[0]
    builder = Builder(first.origin._replace(recompute=False), first.output.type.device)
    live = as_column(selection, first.output.type.shape[0], builder) | ~are_moderate(stretch, places, builder)
    start = forward.nodes.index(first)
    readers = (
        at for at, node in enumerate(forward.nodes) if reading.end in (places.place_of(v).root for v in node.inputs)
    )
    if any(node.op in prims.FENCES for node in forward.nodes[start : max(readers)]):
        raise Undecided("the numbers that the selection takes, this early")
    hoisted = _hoisted(forward.nodes[start:], free_values(builder.nodes), spoilt)
    nodes = [*forward.nodes[:start], *hoisted, *live_nodes(builder.nodes, [live.value])]
    for node in (node for node in forward.nodes[start:] if node not in hoisted):
        nodes += _with_zero_rows(node, live.value) if node in matmuls else [node]
    return checked(replace(forward, nodes=tuple(nodes)))


def _is_head(matmul: Node, stretch: Sequence[Node]) -> bool:
    """A loss in tiles skips rows by itself."""
    return will_make_logits(matmul) and stretch[-1].op == "aten._log_softmax.default"


def _hoisted(later: Sequence[Node], needed: Sequence[Value], spoilt: set[Value]) -> dict[Node, None]:
    """Those that make the labels, the indices and the weights."""
    nodes = live_nodes([node for node in later if not node.ordered], needed)
    stuck = spoilt.union(producers(node for node in later if node.ordered))
    if not stuck.isdisjoint([*needed, *(v for node in nodes for v in node.inputs)]):
        raise Undecided("which rows are live, this early")
    return dict.fromkeys(nodes)


def _with_zero_rows(matmul: Node, live: Value) -> list[Node]:
    *bias, left, right = matmul.args
    builder = Builder(matmul.origin, left.type.device)
    masked = builder.where(Term(builder, live), Term(builder, left), 0).to(left.type.dtype)
    origin = matmul.origin._replace(has_zero_rows=True)
    return [*builder.nodes, replace(matmul, args=(*bias, masked.value, right), origin=origin)]
