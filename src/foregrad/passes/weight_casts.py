"""A weight that is cast only for matmuls is saved as it was. backends/cpu/prologues.py then drops the copy."""

from dataclasses import replace

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import BFLOAT16, FLOAT32
from foregrad.targets import target_of

_MATMULS = {"aten.mm.default": 1, "aten.addmm.default": 2}  # with the position of the right operand
MIN_NARROWED = 1 << 16  # elements. Small matmuls have quicker kernels, which cast nothing


def fits_prologue(node: Node) -> bool:
    """Whether it is a cast that a matmul can make as it reads."""
    if node.op != prims.COPY or not node.inputs:
        return False
    source, result = node.args[0].type, node.output.type
    if {source.dtype, result.dtype} != {BFLOAT16, FLOAT32} or source != result._replace(dtype=source.dtype):
        return False
    is_large = evaluate(result.numel) >= MIN_NARROWED
    return result.dtype == FLOAT32 or (is_large and target_of(result.device).has_matmul_kernel(BFLOAT16))


def with_transient_casts(forward: Graph, keeps_inputs: bool) -> Graph:
    """Unless it `keeps_inputs` for the backward, that needs a copy of the weight, and the narrow one is cheaper."""
    roots, given = prims.view_roots(forward.nodes), {*forward.inputs}
    found = (n for n in forward.nodes if fits_prologue(n) and roots.get(n.args[0], n.args[0]) in given)
    if not (casts := {node.output for node in found if keeps_inputs or node.output.type.dtype == FLOAT32}):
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
