"""A weight that is cast or dequantised only for matmuls is saved as it was, and the backward computes it again.

backends/cpu/prologues.py then drops the copy altogether.
"""

from collections import defaultdict
from dataclasses import replace

from foregrad.ir import prims
from foregrad.ir.dot import matmul_of
from foregrad.ir.graph import Graph, Node, Value, free_values
from foregrad.ir.schedule import bytes_of
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import BFLOAT16, FLOAT32
from foregrad.targets import target_of

MIN_ELEMENTS = 1 << 16  # fewer take little memory, and small matmuls have quicker kernels with no prologue
MAX_NODES = 48  # enough to unpack four bits and look them up
_CHEAP = (prims.POINTWISE - prims.MATH - {prims.PHILOX}) | {prims.VIEW, prims.ASSEMBLE, prims.GATHER, prims.CONSTANT}
_CHEAP |= {"aten.index.Tensor", "aten.index_select.default", "aten.gather.default"}


def with_transient_weights(forward: Graph, keeps_inputs: bool) -> Graph:
    """Unless it `keeps_inputs` for the backward, that needs a copy of each, so only a smaller one will do."""
    roots, rights, others = prims.view_roots(forward.nodes), dict[Value, None](), set[Value]()
    recipes: dict[Value, dict[Node, None]] = {value: {} for value in forward.inputs}
    for node in forward.nodes:
        if node.op in _CHEAP and all(value in recipes for value in node.inputs):
            recipe = {part: None for value in node.inputs for part in recipes[value]} | {node: None}
            recipes |= {node.output: recipe} if len(recipe) <= MAX_NODES else {}
        operands = [roots.get(value, value) for value in node.inputs if node.op != prims.VIEW]
        if matmul_of(node):
            rights[operands.pop(1)] = None
        others.update(operands)
    by_sources = defaultdict[frozenset[Value], list[list[Node]]](list)  # as the experts in one tensor are
    for recipe_nodes in ([*recipes[value]] for value in rights if recipes.get(value) and value not in others):
        by_sources[frozenset(free_values(recipe_nodes))].append(recipe_nodes)
    chosen = set[Node]()
    for sources, found in by_sources.items():
        widened = [each[-1].output for each in found]
        is_large = sum(evaluate(value.type.numel) for value in widened) >= MIN_ELEMENTS
        is_cheap = target_of(widened[0].type.device).has_matmul_kernel(widened[0].type.dtype)  # or it takes a launch
        widens = (is_large or is_cheap) and 3 * bytes_of(sources) <= 2 * bytes_of(widened)
        chosen.update(*(each for each in found if widens or (keeps_inputs and _narrows(each))))
    nodes = (
        replace(node, origin=node.origin._replace(is_transient=True)) if node in chosen else node
        for node in forward.nodes
    )
    return replace(forward, nodes=tuple(nodes)) if chosen else forward


def _narrows(recipe: list[Node]) -> bool:
    """As autocast does, where a matmul can make that cast as it reads."""
    (*views, cast), result = recipe, recipe[-1].output.type
    if cast.op != prims.COPY or not cast.inputs or any(node.op != prims.VIEW for node in views):
        return False
    is_cast = result.dtype == BFLOAT16 and cast.args[0].type == result._replace(dtype=FLOAT32)
    return is_cast and evaluate(result.numel) >= MIN_ELEMENTS and target_of(result.device).has_matmul_kernel(BFLOAT16)
