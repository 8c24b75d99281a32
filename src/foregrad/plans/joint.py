"""Decomposes a trace's graphs, and joins them for the partitioner."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from foregrad.capture.backward import Backward
from foregrad.capture.inputs import Edge
from foregrad.capture.regions import Region
from foregrad.capture.trace import Trace
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value, free_values
from foregrad.ir.verify import checked
from foregrad.partition import Joint, Needs, Partition, backward_graph
from foregrad.passes.logits.gradients import without_saved_logits


@dataclass(frozen=True)
class Parent:
    """A differentiable backward gets the saved values, a saved output for each of `edges`, and the token."""

    region: Region
    partition: Partition
    edges: tuple[Edge, ...]
    volatile: Collection[Value]  # the saved values that may be overwritten unnoticed


def join(
    trace: Trace,
    forward: Graph,
    backwards: Mapping[Region, Graph],
    parent: Parent | None,
    lower: Callable[[Graph], Graph],
) -> Joint:
    """`forward` is the trace's, or one that defines the same values."""
    inputs = [info.input for info in trace.metadata.inputs]
    given = [added.value for added in inputs]
    written = [added.live for added in inputs if added.live is not added.value]
    tangents = [value for backward in trace.backwards.values() for value in backward.all_seeds]
    nodes = [node for graph in backwards.values() for node in graph.nodes]
    gradients = [value for graph in backwards.values() for value in graph.outputs]

    # The forward also computes whatever any backward can read, until the partitioner has chosen among that.
    arriving_later, reserves = (
        {*written, *tangents},
        (value for backward in trace.backwards.values() for value in _kept(backward)),
    )
    needed = (*forward.outputs, *(v for v in free_values(nodes, [*gradients, *reserves]) if v not in arriving_later))
    sources = tuple(dict.fromkeys([*given, *free_values(forward.nodes, needed)]))
    forward = lower(Graph(sources, forward.nodes, needed))
    if parent:
        forward = backward_graph(parent.partition, forward, given)
    forward = replace(forward, outputs=trace.forward.outputs)

    graph = Graph((*forward.inputs, *written, *tangents), (*forward.nodes, *nodes), (*forward.outputs, *gradients))
    callers = {*given, *written, *(info.place[0] for info in trace.metadata.tensors if info.place)}
    held = callers & _saved_by_eager(trace, forward)
    if parent:
        callers.update(parent.volatile)
        held = held.union(parent.partition.saved).difference(parent.volatile)
    return Joint(
        checked(graph), forward, frozenset(tangents), frozenset(held), frozenset(callers - held), volatile_inputs(trace)
    )


def with_gradients_of_logits(
    joint: Joint, backwards: dict[Region, Graph]
) -> tuple[Joint, dict[Region, Graph], list[Region]]:
    """Also gives the regions whose backward now scales gradients that the forward computes."""
    graphs = [*backwards.values()]
    forward, changed, scaled = without_saved_logits(joint.forward, graphs, joint.tangents)
    if forward is joint.forward:
        return joint, backwards, []
    nodes = (node for graph in (forward, *changed) for node in graph.nodes)
    joint = replace(joint, graph=checked(replace(joint.graph, nodes=tuple(nodes))), forward=forward)
    return joint, dict(zip(backwards, changed, strict=True)), [[*backwards][position] for position in scaled]


def volatile_inputs(trace: Trace) -> frozenset[Value]:
    """Those that a backward overwrites, or that another call would with no error in eager."""
    updated = {info.input.live for info in trace.metadata.inputs if info.data}
    backwards = trace.backwards.values()
    return frozenset(value for b in backwards for value in (*b.written, *updated.intersection(b.unchecked)))


def _kept(backward: Backward) -> list[Value]:
    needless = {*backward.all_seeds, *backward.shapes_only}
    return [value for value in backward.graph.inputs if value not in needless]


def _saved_by_eager(trace: Trace, forward: Graph) -> set[Value]:
    saved = {value for backward in trace.backwards.values() for value in backward.graph.inputs}
    changed = (info.input.value for info in trace.metadata.inputs if info.changes_contents_or_layout)
    return (saved | read_by_checkpoints(forward.nodes)).difference(changed)


def read_by_checkpoints(nodes: Sequence[Node]) -> set[Value]:
    roots = prims.view_roots([*nodes])
    return {roots.get(value, value) for node in nodes if node.origin.recompute for value in node.inputs}


def needs_of(
    trace: Trace, joint: Joint, backwards: Mapping[Region, Graph], parent: Parent | None
) -> dict[Region, Needs]:
    inherited = joint.held.intersection(parent.partition.saved if parent else ())
    callers, shared = joint.held - inherited, joint.held & read_by_checkpoints(joint.forward.nodes) | inherited
    needs = dict.fromkeys(trace.regions, Needs((), (), (), (), ()))
    for region, backward in trace.backwards.items():
        graph = backwards[region]
        reads = [value for value in free_values(graph.nodes, graph.outputs) if value not in joint.tangents]
        unchecked = callers.intersection([*backward.unchecked, *joint.volatile])
        checked = (shared | callers.intersection(backward.graph.inputs)) - unchecked
        needs[region] = Needs(reads, _kept(backward), backward.shapes_only, checked, callers)
    return needs
