"""Decomposes a trace's graphs, and joins them for the partitioner."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from foregrad.capture.inputs import Edge
from foregrad.capture.regions import Region
from foregrad.capture.trace import Trace
from foregrad.codegen.decompose import decompose, with_image_layouts
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Value, free_values
from foregrad.ir.verify import checked
from foregrad.partition import Joint, Partition, backward_graph


@dataclass(frozen=True)
class Parent:
    """A differentiable backward gets the saved values, a saved output for each of `edges`, and the anchor."""

    region: Region
    partition: Partition
    edges: tuple[Edge, ...]


def join(
    trace: Trace, forward: Graph, backwards: Mapping[Region, Graph], parent: Parent | None, repeatable: bool
) -> Joint:
    """`forward` is the trace's, or one that defines the same values."""
    inputs = [info.input for info in trace.metadata.inputs]
    given = [added.value for added in inputs]
    written = [added.live for added in inputs if added.live is not added.value]
    tangents = [value for backward in trace.backwards.values() for seed in backward.seeds.values() for value in seed]
    nodes = [node for graph in backwards.values() for node in graph.nodes]
    gradients = [value for graph in backwards.values() for value in graph.outputs]

    # The forward also computes whatever the backwards read, until the partitioner has chosen among that.
    arriving_later = {*written, *tangents}
    needed = (*forward.outputs, *(v for v in free_values(nodes, gradients) if v not in arriving_later))
    sources = tuple(dict.fromkeys([*given, *free_values(forward.nodes, needed)]))
    forward = decompose(Graph(sources, forward.nodes, needed), repeatable)
    forward = with_image_layouts(forward)
    if parent:
        forward = backward_graph(parent.partition, forward, given)
    forward = replace(forward, outputs=trace.forward.outputs)

    graph = Graph((*forward.inputs, *written, *tangents), (*forward.nodes, *nodes), (*forward.outputs, *gradients))
    callers = {*given, *written, *(info.place[0] for info in trace.metadata.tensors if info.place)}
    held = (callers & _saved_by_eager(trace, forward)).union(parent.partition.saved if parent else ())
    return Joint(checked(graph), forward, frozenset(tangents), frozenset(held), frozenset(callers - held))


def _saved_by_eager(trace: Trace, forward: Graph) -> set[Value]:
    saved = {value for backward in trace.backwards.values() for value in backward.graph.inputs}
    roots = prims.view_roots(forward.nodes)
    saved.update(roots.get(value, value) for node in forward.nodes if node.origin.recompute for value in node.inputs)
    return saved.difference(info.input.value for info in trace.metadata.inputs if info.changes_contents_or_layout)


def share(partition: Partition, backward: Graph | None, joint: Joint) -> Partition:
    """The partition with only the saved values that one region's backward needs."""
    needed: tuple[Value, ...] = ()
    if backward:
        needed = backward_graph(partition, backward, joint.tangents.intersection(backward.inputs)).inputs
    return replace(partition, saved={value: partition.saved[value] for value in needed if value in partition.saved})
