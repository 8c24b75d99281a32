"""Adds a matmul with a small K, such as a LoRA branch, straight onto a larger one. The backend then joins the two."""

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
