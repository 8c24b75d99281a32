"""Adds a matmul with a small K, such as a LoRA branch, straight onto a larger one. The backend then joins the two."""

from typing import NamedTuple

from foregrad.ir import prims
from foregrad.ir.dot import Dot, is_bare_matmul, matmul_of
from foregrad.ir.graph import Node, Scalar, Value
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import DType, dense_strides
from foregrad.operators.terms import Builder, Term
from foregrad.passes.rewriter import Context, rewrites
from foregrad.targets import target_of

MAX_RANK = 64  # MAX_RIDER_K in native/c/matmul_operands.h
MIN_ELEMENTS = 1 << 16  # smaller results stay in cache anyway


class _Matmul(NamedTuple):
    matmul: Node
    factors: tuple[Scalar, ...]

    @property
    def k(self) -> int:
        return evaluate(Dot(*self.matmul.args).k)


@rewrites("prim.add")
def add_onto_matmul(node: Node, context: Context) -> list[Node] | None:
    total = node.output
    if len(node.inputs) != 2 or evaluate(total.type.numel) < MIN_ELEMENTS:
        return None
    dtypes = dict.fromkeys([total.type.dtype, context.analysis(_rounded_to).get(total, total.type.dtype)])
    searches = (_Search(total, dtype, context) for dtype in dtypes if dtype.computed_in == total.type.dtype)
    matches = (search.match(node, *pair) for search in searches for pair in (node.args, node.args[::-1]))
    return next(filter(None, matches), None)


def _rounded_to(context: Context) -> dict[Value, DType]:
    """For the values that only a cast reads."""
    casts = (node for node in context.graph.nodes if node.op == prims.COPY and node.inputs)
    return {cast.args[0]: cast.output.type.dtype for cast in casts if context.uses[cast.args[0]] == 1}


class _Search(NamedTuple):
    """Among the terms of a sum that ends up in `dtype`, for matmuls of that dtype."""

    total: Value
    dtype: DType
    context: Context

    def match(self, node: Node, first: Value, second: Value) -> list[Node] | None:
        """In a backward, the branch may have been added to other gradients first."""
        if not (base := self.matmul(first)):
            return None
        earlier = self.maker(second)
        is_sum = earlier and earlier.op == "prim.add" and len(earlier.inputs) == 2
        for term, rest in (earlier.args, earlier.args[::-1]) if earlier and is_sum else [(second, None)]:
            if (branch := self.matmul(term)) and _rides(branch, base):
                builder = Builder(node.origin, self.total.type.device)
                both = _added(builder, base.matmul, branch)
                both = both.reshape(earlier.output.type.shape) + Term(builder, rest) if earlier and rest else both
                builder.define(self.total, both, is_only_result=False)
                return builder.nodes
        return None

    def maker(self, value: Value) -> Node | None:
        """Before any reshapes and casts, if the sum alone reads it, and element by element."""
        while (node := self.context.made_by.get(value)) and self.context.uses[value] == 1 and self.is_like(value):
            if node.op not in (prims.VIEW, prims.COPY) or not node.inputs:
                return node
            value = node.args[0]
            if node.op == prims.VIEW and value.type.dtype != node.output.type.dtype:
                break
        return None

    def is_like(self, value: Value) -> bool:
        types = value.type, self.total.type
        are_dense = all(type.same_layout(type._replace(strides=dense_strides(type.shape))) for type in types)
        return are_dense and value.type.dtype in (self.dtype, types[1].dtype) and value.type.numel == types[1].numel

    def matmul(self, value: Value) -> _Matmul | None:
        if not (node := self.maker(value)):
            return None
        if node.op == "prim.mul" and len(node.inputs) == 1 and (inner := self.matmul(*node.inputs)):
            return inner._replace(factors=(*inner.factors, *(item for item in node.args if isinstance(item, Scalar))))
        dot = matmul_of(node)
        return _Matmul(node, ()) if dot and dot.is_linear and node.output.type.dtype == self.dtype else None


def _rides(branch: _Matmul, base: _Matmul) -> bool:
    result = base.matmul.output.type
    is_thin = is_bare_matmul(branch.matmul) and branch.k <= MAX_RANK and 4 * branch.k <= base.k
    has_range = result.dtype.name != "float16" or not branch.factors  # scaling its operand could overflow
    is_alike = branch.matmul.output.type == result and not (base.factors or base.matmul.origin.is_sensitive)
    return is_thin and has_range and is_alike and target_of(result.device).has_matmul_kernel(result.dtype)


def _added(builder: Builder, base: Node, branch: _Matmul) -> Term:
    left, right = branch.matmul.inputs
    scaled = Term(builder, left)
    for factor in branch.factors:
        scaled *= factor.value
    return scaled.to(left.type.dtype).dot(Term(builder, right), Term(builder, base.output), base.output.type)
