"""Lowers a graph whose function calls `backward` itself.

Each such backward and the forward before it are partitioned as if they were two programs. A barrier then keeps later
passes from merging what is computed again with what the forward computed.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Phase, Value, free_values, live_nodes, producers, renamed
from foregrad.ir.kinds import Kinds
from foregrad.ir.verify import checked
from foregrad.partition import Joint, backward_graph, min_cut_partition
from foregrad.partition.joint import split
from foregrad.passes.decompose import with_image_layouts
from foregrad.passes.logits.gradients import without_saved_logits
from foregrad.pipeline import Lowering
from foregrad.targets import target_of


def calls_backward(graph: Graph) -> bool:
    return any(node.origin.phase is Phase.BACKWARD for node in graph.nodes)


def lowered_with_backwards(graph: Graph, repeatable: bool, rolls_loops: bool) -> Graph:
    if not calls_backward(graph):  # nothing reads its gradients
        return Lowering(graph, [], repeatable, False, Kinds()).lowered(graph)
    parts, needed = list[Sequence[Node]](), dict.fromkeys(graph.outputs)
    for forward, backward in reversed([*_pairs(graph.nodes)]):
        parts.append(_partitioned(_closed(forward, needed), _closed(backward, needed), repeatable, rolls_loops))
        needed |= dict.fromkeys(free_values(parts[-1]))
    return checked(replace(graph, nodes=tuple(node for part in reversed(parts) for node in part)))


def _pairs(nodes: Sequence[Node]) -> Iterator[tuple[list[Node], list[Node]]]:
    """What follows the last backward goes with it, so that an optimizer fuses with the gradients."""
    runs = [[*run] for _, run in itertools.groupby(nodes, lambda node: node.origin.phase)]
    runs = [[]] * (nodes[0].origin.phase is Phase.BACKWARD) + runs
    if len(runs) % 2:
        runs[-2:] = [runs[-2] + runs[-1]]
    return zip(runs[::2], runs[1::2], strict=True)


def _closed(nodes: Sequence[Node], needed: Sequence[Value] | dict[Value, None]) -> Graph:
    defined = producers(nodes)
    return Graph(tuple(free_values(nodes)), tuple(nodes), tuple(value for value in needed if value in defined))


def _partitioned(forward: Graph, backward: Graph, repeatable: bool, rolls_loops: bool) -> list[Node]:
    lowering = Lowering(forward, [backward], repeatable, rolls_loops, Kinds())
    (backward,) = lowering.backwards
    reads = free_values(backward.nodes, backward.outputs)
    whole = lowering.lowered(_closed(lowering.forward.nodes, dict.fromkeys([*forward.outputs, *reads])), True)
    inputs = tuple(free_values([*whole.nodes, *backward.nodes]))
    forward, (backward,), _ = without_saved_logits(Graph(inputs, whole.nodes, forward.outputs), [backward], ())
    graph = Graph(inputs, (*forward.nodes, *backward.nodes), (*forward.outputs, *backward.outputs))
    joint = Joint(graph, forward, frozenset(), frozenset((*inputs, *forward.outputs)), frozenset())
    partition = split(joint, min_cut_partition(joint))
    backward = with_image_layouts(backward_graph(partition, backward, ()))
    repeated = {
        value: Value(value.type) for value in producers(backward.nodes).keys() & producers(forward.nodes).keys()
    }
    barrier = Node(prims.BARRIER, (), (), ordered=True)
    nodes = [renamed(node, repeated) for node in backward.nodes]
    checks = _index_checks(nodes)
    return [*partition.forward.nodes, *checks, barrier, *(node for node in nodes if node not in checks)]


def _index_checks(backward: Sequence[Node]) -> dict[Node, None]:
    """Those that need no gradient, with what they read. No parameter could be updated before the last of them."""
    early, late = list[Node](), set[Value]()
    for node in backward:
        is_simple = node.op == prims.VIEW or node.op in prims.POINTWISE
        if is_simple and not node.output.type.dtype.is_float and late.isdisjoint(node.inputs):
            early.append(node)
        else:
            late.update(node.results)
    checks = [node for node in early if node.op == prims.CHECK and target_of(node.output.type.device).reports_errors]
    return dict.fromkeys(live_nodes(early, [node.output for node in checks]))
