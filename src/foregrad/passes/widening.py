"""A bfloat16 weight that is widened only for matmuls is saved narrow. backends/cpu/widening.py then drops the copy."""

from dataclasses import replace

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value

_MATMULS = {"aten.mm.default": 1, "aten.addmm.default": 2}  # with the position of the right operand


def is_widening(node: Node) -> bool:
    if node.op != prims.COPY or not node.inputs:
        return False
    narrow, wide = node.args[0].type, node.output.type
    return (narrow.dtype.name, wide.dtype.name) == ("bfloat16", "float32") and narrow == wide._replace(
        dtype=narrow.dtype
    )


def with_transient_widenings(forward: Graph) -> Graph:
    roots = prims.view_roots(forward.nodes)
    given = {*forward.inputs}
    casts = {n.output for n in forward.nodes if is_widening(n) and roots.get(n.args[0], n.args[0]) in given}
    if not casts:
        return forward
    rights, others = set[Value](), set[Value]()
    for node in (node for node in forward.nodes if node.op != prims.VIEW):
        for position, value in enumerate(node.inputs):
            (rights if _MATMULS.get(node.op) == position else others).add(roots.get(value, value))
    chosen = (casts & rights) - others
    nodes = (
        replace(node, origin=node.origin._replace(is_transient=True)) if chosen.intersection(node.outputs) else node
        for node in forward.nodes
    )
    return replace(forward, nodes=tuple(nodes))
