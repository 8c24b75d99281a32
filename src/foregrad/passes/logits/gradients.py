"""Keeps logits from being saved for a backward, before the partitioner runs.

A backward is linear in its tangent. So where that is one number, the forward computes the gradients that pass through
the logits for a tangent of 1, while each tile is at hand, and the backward only scales them. Where the loss of one row
depends on other rows, as in DPO, the backward computes its tiles again.
"""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from foregrad.ir import prims
from foregrad.ir.dot import is_bare_matmul
from foregrad.ir.graph import Graph, Node, Scalar, Value, live_nodes, producers, renamed
from foregrad.ir.sizes import Undecided
from foregrad.operators.terms import Builder, Term
from foregrad.passes.logits.body import Body
from foregrad.passes.logits.region import Region, by_rows, regions_of

_SCALING = frozenset({"prim.mul", "prim.div"})
_ADDING = frozenset({prims.VIEW, prims.COPY, prims.DUPLICATE, prims.ASSEMBLE, prims.WHERE})
_ADDING |= {"prim.add", "prim.sub", "prim.neg", "prim.sum"}


def without_saved_logits(
    forward: Graph, backwards: Sequence[Graph], tangents: Collection[Value]
) -> tuple[Graph, list[Graph], list[int]]:
    """Also gives the positions of the backwards that scale gradients by their tangent, which must then be finite."""
    backwards, scaled = [*backwards], list[int]()
    candidate = replace(forward, nodes=tuple(by_rows(forward.nodes)))
    for region in regions_of(candidate.nodes) if backwards else ():
        with contextlib.suppress(Undecided):
            members = Body(candidate, region, 2, candidate.outputs).members
            position = _only_reader(candidate, members, backwards)
            backward = backwards[position]
            _tile([*members, *backward.nodes], candidate, backward.outputs, region)
            moved: list[Node] = []
            with contextlib.suppress(Undecided):
                moved, backwards[position] = _moved(candidate, backward, tangents, region)
                scaled += [position] * bool(tangents)
            transient = {node: replace(node, origin=node.origin._replace(is_transient=True)) for node in members}
            forward = candidate = replace(
                candidate, nodes=(*(transient.get(node, node) for node in candidate.nodes), *moved)
            )
    return forward, backwards, scaled


def _only_reader(forward: Graph, members: Sequence[Node], backwards: Sequence[Graph]) -> int:
    roots, made = (
        prims.view_roots([node for graph in (forward, *backwards) for node in graph.nodes]),
        producers(members),
    )
    readers = [
        position
        for position, graph in enumerate(backwards)
        if any(roots.get(value, value) in made for node in graph.nodes for value in node.inputs)
    ]
    if len(readers) != 1:
        raise Undecided("which backward the logits belong to")
    return readers[0]


def _tile(nodes: Sequence[Node], forward: Graph, outputs: Iterable[Value], region: Region) -> Body:
    """Raises unless the region can be tiled among these nodes, which may read the forward's views and fills."""
    defined = producers(nodes)
    simple = (node for node in forward.nodes if node.op == prims.VIEW or not node.inputs)
    graph = Graph((), (*(node for node in simple if defined.keys().isdisjoint(node.outputs)), *nodes), (*outputs,))
    whole = next(found for found in regions_of(graph.nodes) if region.matmul.output in found.wide)
    return Body(graph, whole, 2)


def _moved(forward: Graph, backward: Graph, tangents: Collection[Value], region: Region) -> tuple[list[Node], Graph]:
    """The nodes that the forward gains, and the backward that is left."""
    body = _tile([*forward.nodes, *backward.nodes], forward, backward.outputs, region)
    made = producers(backward.nodes)
    results = [value for value in body.results if value in made and body.tiles[value].term.shape[1] != 1]
    needed = live_nodes([node for node in backward.nodes if not node.ordered], results)
    given = {value for node in backward.nodes for value in node.inputs if value in tangents}
    read = {value for node in needed for value in node.inputs} - producers([*forward.nodes, *needed]).keys()
    is_narrow = any(value.type.dtype.name == "float16" for value in results)  # a tangent of 1 would underflow
    if not results or not read <= {*forward.inputs, *given} or (tangents and (len(given) != 1 or is_narrow)):
        raise Undecided("whether the forward has all that the gradients need")
    fresh = {value: Value(value.type) for value in (*given, *producers(needed))}
    builder = Builder(needed[-1].origin, region.matmul.output.type.device)
    for tangent in given:
        if tangent.type.shape or not _is_linear(needed, tangent, results):
            raise Undecided("whether the gradients are multiples of the tangent")
        builder.nodes.append(Node(prims.COPY, (Scalar(1, tangent.type.dtype.computed_in),), (fresh[tangent],)))
    moved, builder.nodes = [*builder.nodes, *(renamed(node, fresh) for node in needed)], []
    for node in backward.nodes:
        if node.results and node.results[0] in results:
            unit = Term(builder, fresh[node.output])
            builder.define(node.output, unit * Term(builder, *given) if given else unit, is_only_result=False)
        else:
            builder.nodes.append(node)
    nodes = live_nodes(builder.nodes, backward.outputs)
    if any(node in body.region.nodes for node in nodes):
        raise Undecided("the backward would compute its tiles again all the same")
    return moved, replace(backward, inputs=(*backward.inputs, *map(fresh.__getitem__, results)), nodes=tuple(nodes))


def _is_linear(nodes: Sequence[Node], tangent: Value, results: Iterable[Value]) -> bool:
    """A hook or a custom Function need not be."""
    multiples, zeros = {tangent}, set[Value]()
    for node in nodes:
        operands = node.args[0] if node.op == prims.ASSEMBLE else node.args[node.op == prims.WHERE :]
        operands = [item for item in operands if isinstance(item, Value | Scalar)]
        others = [item for item in operands if item not in multiples]
        are_zeros = all(item in zeros or (isinstance(item, Scalar) and item.value == 0) for item in others)
        if multiples.isdisjoint(node.inputs):
            zeros.update(node.results if node.op in _ADDING and are_zeros else ())
            continue
        is_product = node.op in _SCALING or is_bare_matmul(node)
        is_scaled = is_product and len(others) == 1 and (node.op != "prim.div" or others[0] is node.args[1])
        if not ((is_scaled or (node.op in _ADDING and are_zeros)) and node.output.type.dtype.is_float):
            return False
        multiples.add(node.output)
    return multiples.issuperset(results)
