"""Adds a matmul with a small K, such as a LoRA branch, straight onto a larger one. The backend then joins the two."""

import math
from typing import NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Node, Scalar, Value
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import dense_strides
from foregrad.operators.terms import Builder, Term
from foregrad.passes.rewriter import Context, rewrites
from foregrad.targets import target_of

MAX_RANK, MIN_ELEMENTS = 64, 1 << 16  # smaller results stay in cache anyway


class _Product(NamedTuple):
    matmul: Node
    factors: tuple[Scalar, ...]

    @property
    def k(self) -> int:
        return evaluate(self.matmul.args[-1].type.shape[0])


@rewrites("prim.add")
def add_onto_matmul(node: Node, context: Context) -> list[Node] | None:
    """In a backward, the branch may have been added to other gradients first."""
    if len(node.inputs) != 2 or evaluate(node.output.type.numel) < MIN_ELEMENTS:
        return None
    for first, second in node.args, node.args[::-1]:
        base, earlier = _product(first, node, context), _maker(second, node, context)
        is_sum = earlier and earlier.op == "prim.add" and len(earlier.inputs) == 2
        pairs = [earlier.args, earlier.args[::-1]] if earlier and is_sum else [(second, None)]
        for term, rest in pairs if base else ():
            if base and (branch := _product(term, node, context)) and _rides(branch, base):
                return _added(node, base.matmul, branch, rest)
    return None


@rewrites("aten.mm.default")
def scale_the_smaller_side(node: Node, context: Context) -> list[Node] | None:
    """An adapter's backward scales the whole gradient, only to multiply it by a thin matrix."""
    for position, operand in enumerate(node.args):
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
        least = max(MIN_ELEMENTS, 8 * evaluate(node.output.type.numel)) if node.op == "aten.mm.default" else math.inf
        for value in node.inputs:
            if least < math.inf and evaluate(value.type.numel) >= least:
                thin[roots.get(value, value)] = None
            else:
                kept.add(value)
    found = {}
    for root in thin.keys() - {roots.get(value, value) for value in kept}:
        product = context.made_by.get(_before_cast(root, context))
        if product and product.op == "prim.mul" and len(product.inputs) == 1 and root.type.dtype.name != "float16":
            source = _before_cast(product.inputs[0], context)
            (factor,) = (item.value for item in product.args if isinstance(item, Scalar))
            if source.type == root.type and isinstance(factor, int | float) and 2**-8 <= abs(factor) <= 2**8:
                found[root] = source, factor
    return found


def _before_cast(value: Value, context: Context) -> Value:
    node = context.made_by.get(value)
    is_cast = node and node.op == prims.COPY and node.inputs and value.type[:2] == node.inputs[0].type[:2]
    return node.inputs[0] if node and is_cast and node.inputs[0].type.dtype.is_float else value


def _maker(value: Value, total: Node, context: Context) -> Node | None:
    """Before any reshapes and casts, if the sum alone reads it, and element by element."""
    while (node := context.made_by.get(value)) and context.uses[value] == 1 and _is_like(value, total.output):
        if node.op not in (prims.VIEW, prims.COPY) or not node.inputs:
            return node
        value = node.args[0]
        if node.op == prims.VIEW and value.type.dtype != node.output.type.dtype:
            break
    return None


def _is_like(value: Value, total: Value) -> bool:
    types = value.type, total.type
    are_dense = all(type.same_layout(type._replace(strides=dense_strides(type.shape))) for type in types)
    return are_dense and value.type.dtype.is_float and value.type.numel == total.type.numel


def _product(value: Value, total: Node, context: Context) -> _Product | None:
    node = _maker(value, total, context)
    if node and node.op == "prim.mul" and len(node.inputs) == 1 and (inner := _product(*node.inputs, total, context)):
        return inner._replace(factors=(*inner.factors, *(item for item in node.args if isinstance(item, Scalar))))
    has_bias = node and node.op == "aten.addmm.default" and len(node.args[0].type.shape) == 1 and not node.kwargs
    return _Product(node, ()) if node and (has_bias or node.op == "aten.mm.default") else None


def _rides(branch: _Product, base: _Product) -> bool:
    result = base.matmul.output.type
    is_thin = branch.matmul.op == "aten.mm.default" and branch.k <= MAX_RANK and 4 * branch.k <= base.k
    has_range = result.dtype.name != "float16" or not branch.factors  # scaling its operand could overflow
    is_alike = branch.matmul.output.type == result and not (base.factors or base.matmul.origin.is_sensitive)
    return is_thin and has_range and is_alike and target_of(result.device).has_matmul_kernel(result.dtype)


def _added(node: Node, base: Node, branch: _Product, rest: Value | None) -> list[Node]:
    builder = Builder(node.origin, node.output.type.device)
    left, right = (Term(builder, value) for value in branch.matmul.args)
    scaled = left
    for factor in branch.factors:
        scaled *= factor.value
    total = builder.emit(
        "aten.addmm.default", (base.output, scaled.to(left.dtype).value, right.value), base.output.type
    )
    total = total.reshape(node.output.type.shape)
    builder.define(node.output, total + Term(builder, rest).reshape(total.shape) if rest else total, False)
    return builder.nodes
