"""Puts a mask's formula in its place, as `(body, vectors, lowest, highest)`.

The body is pointwise, and gives one tile of the mask from the matching parts of the vectors. Each of those has four
dimensions, and runs along the queries or the keys but not both. The last two bound each block of the mask.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from foregrad import torch_compat
from foregrad.ir.graph import Graph, Node, Value, free_values, producers
from foregrad.ir.sizes import Undecided, evaluate, is_symbolic
from foregrad.ir.types import Shape, broadcast_strides, broadcasts_to
from foregrad.operators.attention import BACKWARD, FORWARD
from foregrad.operators.terms import Builder, Term
from foregrad.passes.decompose import decompose
from foregrad.passes.masks.bounds import bounds_by_block
from foregrad.passes.provenance import Place, Provenance
from foregrad.passes.simplify import simplify
from foregrad.passes.tile_functions import MAX_NODES, TileFunction
from foregrad.targets import target_of

_FLASH = "aten._scaled_dot_product_flash_attention_for_cpu"
ATTENTIONS = frozenset({FORWARD, BACKWARD, f"{_FLASH}.default", f"{_FLASH}_backward.default"})
MIN_SCORES = 1 << 20  # in one head. A smaller mask stays in cache, and is quicker to read than to compute again
MIN_VARYING_SCORES = 1 << 16  # for sizes that may grow


class _Formula(TileFunction):
    def __init__(self, mask: Value, shape: Shape, made_by: Mapping[Value, Node], like: Node) -> None:
        super().__init__(Provenance(made_by), shape, like.origin, mask.type.device)
        self.graph = self.body(self.part_of(mask, broadcast_strides(mask.type, shape)))
        if not 0 < len(self.sources) <= MAX_NODES or not all(map(_is_vector, self.inputs.values())):
            raise Undecided("a mask that is no formula")
        self.outer = Builder(like.origin, mask.type.device)
        self.vectors = {part: self._vector(place) for part, place in self.inputs.items()}

    def maker(self, place: Place) -> Node | None:
        return None if _is_vector(place) else self.places.made_by.get(place.root)

    def _vector(self, place: Place) -> Value:
        root, offset, shape, strides = place.unexpanded
        return Term(self.outer, root).view(shape, strides, offset).contiguous().value


def _is_vector(place: Place) -> bool:
    return not all(place.strides[2:])


def _is_large(shape: Shape) -> bool:
    scores = shape[2] * shape[3]
    return evaluate(scores) >= (MIN_VARYING_SCORES if is_symbolic(scores) else MIN_SCORES)


def is_formula(mask: Value, latest_first: Iterable[Node], shape: Shape) -> bool:
    """Whether attention with scores of that shape could take it as one."""
    if not _is_large(shape):
        return False
    needed, nodes, scores = {mask}, list[Node](), evaluate(shape[2] * shape[3])
    for node in latest_first:
        if not (node.ordered or needed.isdisjoint(node.outputs)):
            needed.update(value for value in node.inputs if evaluate(value.type.numel) >= scores)
            nodes.insert(0, node)
    with contextlib.suppress(Undecided):
        if nodes and broadcasts_to(mask.type.shape, shape):
            graph = simplify(decompose(Graph((*free_values(nodes),), (*nodes,), (mask,))), is_read_only=True)
            return bool(_Formula(graph.outputs[0], shape, producers(graph.nodes), nodes[-1]))
    return False


def _formulas(nodes: Sequence[Node]) -> Iterator[tuple[Node, Value, _Formula]]:
    """With each attention that can take one, and its mask."""
    calls = [node for node in nodes if node.op in ATTENTIONS]
    made_by, found = producers(nodes) if calls else {}, dict[Any, _Formula]()
    for node in calls:
        given = torch_compat.bind(node.op, node.args, node.kwargs)
        mask, shape = (
            given.get("attn_mask") or given.get("mask"),
            (*given["query"].type.shape[:3], given["key"].type.shape[2]),
        )
        is_once = type(mask) is Value and node.inputs.count(mask) == 1
        if mask and is_once and _is_large(shape) and broadcasts_to(mask.type.shape, shape):
            with contextlib.suppress(Undecided):
                if target_of(mask.type.device).computes_masks(node):
                    found[mask, shape] = found.get((mask, shape)) or _Formula(mask, shape, made_by, node)
                    yield node, mask, found[mask, shape]


def with_transient_masks(forward: Graph) -> Graph:
    """So that the partitioner saves their vectors and not them."""
    sources = {node for _, _, formula in _formulas(forward.nodes) for node in formula.sources}
    marked = (replace(n, origin=n.origin._replace(is_transient=True)) if n in sources else n for n in forward.nodes)
    return replace(forward, nodes=tuple(marked)) if sources else forward


def with_mask_subgraphs(graph: Graph, hidden: int) -> Graph:
    """`graph` must be simplified, and so is the result."""
    changes, operands = dict[Node, list[Node]](), dict[_Formula, Any]()
    for node, mask, formula in _formulas(graph.nodes):
        is_first = formula not in operands
        if is_first:
            bounds = bounds_by_block(formula.graph, formula.vectors, formula.shape, formula.outer)
            operands[formula] = formula.graph, (*formula.vectors.values(),), *bounds
        call = node.with_inputs(lambda value, mask=mask, new=operands[formula]: new if value is mask else value)  # type: ignore[misc]
        changes[node] = [*formula.outer.nodes * is_first, call]
    nodes = (part for node in graph.nodes for part in changes.get(node, [node]))
    return simplify(replace(graph, nodes=tuple(nodes)), hidden) if changes else graph
