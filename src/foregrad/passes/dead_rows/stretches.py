"""Carries a selection of rows back through the row-wise operators of a traced forward."""

from collections import defaultdict
from typing import NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value
from foregrad.passes.dead_rows.magnitudes import is_row_wise
from foregrad.passes.dead_rows.rows import Selection, has_all_rows, indexed, labelled, row_operands, sliced
from foregrad.passes.provenance import Provenance


class Reading(NamedTuple):
    selection: Selection
    end: Value  # that it is taken from


def stretches_in(graph: Graph, places: Provenance) -> dict[Reading, list[Node]]:
    """For each, the nodes whose other rows nothing reads, in the graph's order."""
    read: dict[Value, Reading | None] = {places.place_of(value).root: None for value in graph.outputs}  # None for all
    found = defaultdict[Reading, list[Node]](list)
    for node in reversed(graph.nodes):
        if node.op == prims.VIEW and places.place_of(node.output).root is not node.output:
            continue  # its readers count instead, unless it has another dtype
        needed = {read[value] for value in node.results if value in read}
        reading = needed.pop() if len(needed) == 1 else None
        if reading and is_row_wise(node) and all(has_all_rows(places.place_of(value)) for value in node.results):
            found[reading].append(node)
            passing = row_operands(node)
        else:
            reading = _reading_by(node, places)
            passing = node.inputs[:1]
        for value in node.inputs:
            place = places.place_of(value)
            if reading and value in passing and has_all_rows(place):
                taken: Reading | None = reading
            else:
                taken = Reading(rows, place.root) if (rows := sliced(place)) else None
            read[place.root] = taken if read.get(place.root, taken) == taken else None
    return {reading: nodes[::-1] for reading, nodes in found.items()}


def _reading_by(node: Node, places: Provenance) -> Reading | None:
    selection: Selection | None = None
    if node.op == "aten.nll_loss_forward.default":
        selection = labelled(node.args[0], node.args[1], node.args[4], places)
    elif node.op == "aten.index.Tensor":
        selection = indexed(node, places)
    return selection and Reading(selection, places.place_of(node.args[0]).root)
