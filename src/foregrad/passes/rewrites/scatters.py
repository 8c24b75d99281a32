"""Spares the copy of the zeros that a gradient is scattered into."""

from dataclasses import replace

from foregrad.ir import prims
from foregrad.ir.graph import Node, Phase, Value
from foregrad.passes.rewriter import Context, rewrites


@rewrites("prim.add")
def scatter_onto_addend(node: Node, context: Context) -> list[Node] | None:
    """Turns `x + scatter(zeros, ...)` into `scatter(x, ...)`, as for an embedding that has another use.

    Only among gradients, which autograd adds up in no promised order.
    """
    if node.origin.phase == Phase.BACKWARD and len(node.inputs) == 2:
        for addend, other in (node.inputs, node.inputs[::-1]):
            if addend.type == other.type == node.output.type and (scatter := _scatter_into_zeros(other, context)):
                return [replace(scatter, args=(addend, *scatter.args[1:]), outputs=node.outputs)]
    return None


@rewrites("aten.scatter.src", "aten.scatter_add.default", "aten.index_put.default", "aten.index_add.default")
def scatter_in_place(node: Node, context: Context) -> list[Node] | None:
    """Eager's derivatives do so too, but not while they are traced."""
    target = node.args[0]
    fill, (_, name, overload) = context.made_by.get(target), node.op.split(".")
    if not (fill and prims.fills_with_zero(fill) and context.uses[target] == 1 and target.type == node.output.type):
        return None
    return [replace(node, op=f"aten.{name}_.{overload}", outputs=(None, node.output), writes=(0,))]


def _scatter_into_zeros(value: Value, context: Context) -> Node | None:
    if not (node := context.made_by.get(value)) or context.uses[value] != 1:
        return None
    if node.op == prims.VIEW and node.args[1] == 0 and node.args[0].type.holds_alike(value.type):
        return _scatter_into_zeros(node.args[0], context)
    start = context.made_by.get(node.args[0]) if node.op == prims.SCATTER else None
    while start and start.op == prims.VIEW and start.args[0].type.dtype == value.type.dtype:
        start = context.made_by.get(start.args[0])
    return node if start and prims.fills_with_zero(start) else None
