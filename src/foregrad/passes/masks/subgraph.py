"""Puts a mask's formula in its place, as `(body, vectors, lowest, highest)`.

The body is pointwise, and gives one tile of the mask from the matching parts of the vectors. Each of those has four
dimensions, and runs along the queries or the keys but not both. The last two bound each block of the mask.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from foregrad import torch_compat
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value, producers
from foregrad.ir.sizes import Scope, Undecided, evaluate, is_symbolic
from foregrad.ir.types import Shape, broadcast_strides, broadcasts_to
from foregrad.operators.attention import BACKWARD, FORWARD
from foregrad.operators.terms import Builder, Term
from foregrad.passes.masks.bounds import BLOCK, bounds_by_block
from foregrad.passes.provenance import Provenance
from foregrad.passes.simplify import simplify
from foregrad.targets import target_of

_FLASH = "aten._scaled_dot_product_flash_attention_for_cpu"
ATTENTIONS = frozenset({FORWARD, BACKWARD, f"{_FLASH}.default", f"{_FLASH}_backward.default"})
MIN_SCORES = 1 << 20  # in one head. A smaller mask stays in cache, and is quicker to read than to compute again
MIN_VARYING_SCORES = 1 << 16  # for sizes that may grow
MAX_NODES = 48


class _Formula:
    def __init__(self, mask: Value, shape: Shape, made_by: Mapping[Value, Node], like: Node) -> None:
        self.shape, self.places = shape, Provenance(made_by)
        self.inner, self.outer = (Builder(like.origin, mask.type.device) for _ in range(2))
        scope = Scope()
        self.tile = scope.symbol("tile_rows", BLOCK), scope.symbol("tile_columns", BLOCK)
        self.vectors: dict[Value, Value] = {}  # by the body's input
        self.sources: list[Node] = []  # the graph's nodes that the body stands for
        self.known: dict[Any, Value] = {}
        result = self._value(mask, broadcast_strides(mask.type, shape))
        if not self.sources or len(self.sources) > MAX_NODES:
            raise Undecided("a mask that is no formula")
        self.body = Graph((*self.vectors,), (*self.inner.nodes,), (result,))

    def _value(self, value: Value, strides: Shape) -> Value:
        """`strides` are those of its memory along the batch, the heads, the queries and the keys."""
        root, offset, *_ = self.places.place_of(value)
        if (key := (root, offset, strides)) not in self.known:
            is_vector = not (strides[2] and strides[3])
            self.known[key] = (
                self._vector(root, offset, strides) if is_vector else self._computed(root, offset, strides)
            )
        return self.known[key]

    def _vector(self, root: Value, offset: Any, strides: Shape) -> Value:
        shape = tuple(size if stride else 1 for size, stride in zip(self.shape, strides, strict=True))
        rows, columns = (size if stride else 1 for size, stride in zip(self.tile, strides[2:], strict=True))
        part = Value(root.type._replace(shape=(rows, columns), strides=(1, 1)))
        self.vectors[part] = Term(self.outer, root).view(shape, strides, offset).contiguous().value
        return part

    def _computed(self, root: Value, offset: Any, strides: Shape) -> Value:
        node, dims = self.places.made_by.get(root), [*zip(*root.type[:2], strict=True)]
        walked = [dim if dim[1] else None for dim in zip(self.shape, strides, strict=True)]
        is_whole = offset == 0 and all(dim in dims for dim in walked if dim)
        if not (node and node.op in prims.POINTWISE and node.op != prims.CHECK and is_whole):
            raise Undecided("a mask that is a tensor")

        def operand(value: Value) -> Value:
            steps = broadcast_strides(value.type, root.type.shape)
            return self._value(value, tuple(steps[dims.index(dim)] if dim else 0 for dim in walked))

        self.sources.append(node)
        type = root.type._replace(shape=self.tile, strides=(self.tile[1], 1))
        return self.inner.emit(node.op, node.with_inputs(operand).args, type).value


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
        scores = shape[2] * shape[3]
        is_large = evaluate(scores) >= (MIN_VARYING_SCORES if is_symbolic(scores) else MIN_SCORES)
        if type(mask) is Value and is_large and broadcasts_to(mask.type.shape, shape) and node.inputs.count(mask) == 1:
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
            bounds = bounds_by_block(formula.body, formula.vectors, formula.shape, formula.outer)
            operands[formula] = formula.body, (*formula.vectors.values(),), *bounds
        call = node.with_inputs(lambda value, mask=mask, new=operands[formula]: new if value is mask else value)  # type: ignore[misc]
        changes[node] = [*formula.outer.nodes * is_first, call]
    nodes = (part for node in graph.nodes for part in changes.get(node, [node]))
    return simplify(replace(graph, nodes=tuple(nodes)), hidden) if changes else graph
