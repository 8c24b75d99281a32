"""Gives a scan's RNG ops a loop of their own, which comes first. Python must call them, and the rest can be native."""

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value, free_values, live_nodes, producers
from foregrad.ir.scan import Scan, stacked_type
from foregrad.ir.schedule import bytes_of

MAX_BYTES = 1 << 28  # of the numbers for all time steps


def with_rng_ops_first(node: Node) -> list[Node] | None:
    """None if they depend on what changes from trip to trip, or are all that the loop does."""
    scan = Scan(*node.args)
    body, (carries, elements, shared) = scan.body, scan.split_inputs(scan.body.inputs)
    drawing = live_nodes(body.nodes, ())
    if not (drawing and (carries or elements) and {*shared}.issuperset(free_values(drawing))):
        return None
    rest = live_nodes([part for part in body.nodes if not part.ordered], body.outputs)
    drawn = [value for value in free_values(rest, body.outputs) if value in producers(drawing)]
    stacks = [Value(stacked_type(value.type, scan.length)) for value in drawn]
    is_plain = all(value.type.is_dense for value in drawn) and all(part.op != prims.SCAN for part in drawing)
    if not (drawn and is_plain) or bytes_of(stacks) > MAX_BYTES:
        return None
    first = scan._replace(body=Graph((*shared,), (*drawing,), (*drawn,)), carries=(), sequences=())
    inputs = *carries, *elements, *drawn, *shared
    second = scan._replace(body=Graph(inputs, (*rest,), body.outputs), sequences=(*scan.sequences, *stacks))
    return [first.node(stacks, node.origin), second.node(node.outputs, node.origin)]
