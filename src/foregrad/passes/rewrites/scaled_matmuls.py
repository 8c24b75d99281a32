"""Scales a matmul's result in place of a much larger operand."""

import math

from foregrad.ir import prims
from foregrad.ir.dot import is_bare_matmul
from foregrad.ir.graph import Node, Scalar, Value
from foregrad.ir.sizes import evaluate
from foregrad.operators.terms import Builder
from foregrad.passes.rewriter import Context, rewrites

MIN_ELEMENTS = 1 << 16


@rewrites(prims.DOT)
def scale_the_smaller_side(node: Node, context: Context) -> list[Node] | None:
    """An adapter's backward scales the whole gradient, only to multiply it by a thin matrix."""
    for position, operand in enumerate(node.inputs if is_bare_matmul(node) else ()):
        view = context.made_by.get(operand)
        root, offset = view.args if view and view.op == prims.VIEW else (operand, 0)
        if (scaling := context.analysis(_thinly_read_multiples).get(root)) and root.type.dtype == operand.type.dtype:
            builder, operands = Builder(node.origin, node.output.type.device), [*node.args]
            operands[position] = builder.emit(prims.VIEW, (scaling[0], offset), operand.type).value
            builder.define(node.output, builder.emit(node.op, (*operands,), node.output.type) * scaling[1], False)
            return builder.nodes
    return None


def _thinly_read_multiples(context: Context) -> dict[Value, tuple[Value, float]]:
    """With what each is a multiple of, and the factor. One far from 1 would change what overflows."""
    roots, kept = prims.view_roots(context.graph.nodes), {*context.graph.outputs}
    thin = dict[Value, None]()
    for node in (node for node in context.graph.nodes if node.op != prims.VIEW):
        least = max(MIN_ELEMENTS, 8 * evaluate(node.output.type.numel)) if is_bare_matmul(node) else math.inf
        for value in node.inputs:
            if least < math.inf and evaluate(value.type.numel) >= least:
                thin[roots.get(value, value)] = None
            else:
                kept.add(value)
    found = {root: _scaling(root, context) for root in thin.keys() - {roots.get(value, value) for value in kept}}
    return {root: scaling for root, scaling in found.items() if scaling and not _scaling(scaling[0], context)}


def _scaling(value: Value, context: Context) -> tuple[Value, float] | None:
    product, dtype = context.made_by.get(_before_cast(value, context)), value.type.dtype
    if not (product and product.op == "prim.mul" and len(product.inputs) == 1) or dtype.name == "float16":
        return None
    source = _before_cast(product.inputs[0], context)
    (factor,) = (item.value for item in product.args if isinstance(item, Scalar))
    is_alike = source.type == value.type and product.output.type.dtype == dtype.computed_in
    return (source, factor) if is_alike and isinstance(factor, int | float) and 2**-8 <= abs(factor) <= 2**8 else None


def _before_cast(value: Value, context: Context) -> Value:
    node = context.made_by.get(value)
    is_cast = node and node.op == prims.COPY and node.inputs and value.type[:2] == node.inputs[0].type[:2]
    return node.inputs[0] if node and is_cast and node.inputs[0].type.dtype.is_float else value
