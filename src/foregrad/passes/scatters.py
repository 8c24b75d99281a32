"""Turns `x + scatter(zeros, ...)` into `scatter(x, ...)`, as in the gradient of an embedding that has another use."""

from collections import Counter
from dataclasses import replace

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Phase, Value, live_nodes, producers


def scatter_onto_addends(graph: Graph) -> Graph:
    """`graph` must be simplified."""
    if all(node.op != prims.SCATTER for node in graph.nodes):
        return graph
    made_by = producers(graph.nodes)
    uses = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.inputs)])

    def scatter_into_zeros(value: Value) -> Node | None:
        if not (node := made_by.get(value)) or uses[value] != 1:
            return None
        if node.op == prims.VIEW and node.args[1] == 0 and node.args[0].type.holds_alike(value.type):
            return scatter_into_zeros(node.args[0])
        start = made_by.get(node.args[0]) if node.op == prims.SCATTER else None
        while start and start.op == prims.VIEW and start.args[0].type.dtype == value.type.dtype:
            start = made_by.get(start.args[0])
        return node if start and prims.fills_with_zero(start) else None

    def rewritten(node: Node) -> Node:
        # Only among gradients, which autograd adds up in no promised order.
        if node.op == "prim.add" and node.origin.phase == Phase.BACKWARD and len(node.inputs) == 2:
            for other, own in (node.inputs, node.inputs[::-1]):
                if other.type == own.type == node.output.type and (scatter := scatter_into_zeros(own)):
                    return replace(scatter, args=(other, *scatter.args[1:]), outputs=node.outputs)
        return node

    nodes = tuple(map(rewritten, graph.nodes))
    return graph if nodes == graph.nodes else replace(graph, nodes=tuple(live_nodes(nodes, graph.outputs)))
