"""Compiles a trace into a callable from a list of tensors to a list of tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from foregrad.capture.regions import Region
from foregrad.capture.trace import Trace
from foregrad.codegen.decompose import decompose
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Value, free_values
from foregrad.ir.verify import checked
from foregrad.partition import Joint, Partition, backward_graph, min_cut_partition
from foregrad.runtime.autograd_node import Parent, RegionRunner
from foregrad.runtime.epilogue import write_call
from foregrad.runtime.executor import compile_graph

Flat = Callable[[list[Tensor]], list[Tensor]]


def compile_trace(trace: Trace, parent: Parent | None = None) -> Flat:
    """`parent` is the region whose backward this trace is. What that region saved then follows the inputs."""
    backwards = {region: decompose(backward.graph) for region, (_, backward) in trace.backwards.items()}
    joint = build_joint(trace, backwards, parent)
    partition = min_cut_partition(joint)
    runners = {region: _runner(trace, region, partition, joint, backwards.get(region)) for region in trace.regions}
    return write_call(trace, compile_graph(partition.forward), partition, runners, parent)


def build_joint(trace: Trace, backwards: Mapping[Region, Graph], parent: Parent | None) -> Joint:
    given = [info.input.value for info in trace.inputs]
    written = [info.input.live for info in trace.inputs if info.input.live is not info.input.value]
    tangents = [tangent for _, backward in trace.backwards.values() for tangent in backward.tangents]
    nodes = [node for graph in backwards.values() for node in graph.nodes]
    gradients = [value for graph in backwards.values() for value in graph.outputs]
    external = {*written, *tangents}
    read = [value for value in free_values(nodes, gradients) if value not in external]
    needed = (*trace.forward.outputs, *read)
    forward = decompose(
        Graph(tuple(dict.fromkeys([*given, *free_values(trace.forward.nodes, needed)])), trace.forward.nodes, needed)
    )
    if parent:
        forward = backward_graph(parent.partition, forward, given)
    forward = replace(forward, outputs=trace.forward.outputs)
    graph = Graph((*forward.inputs, *written, *tangents), (*forward.nodes, *nodes), (*forward.outputs, *gradients))

    reachable = {*given, *written, *(info.place[0] for info in trace.tensors if info.place)}
    kept_by_eager = {value for _, backward in trace.backwards.values() for value in backward.graph.inputs}
    roots = prims.view_roots(forward.nodes)
    kept_by_eager.update(
        roots.get(value, value) for node in forward.nodes if node.origin.recompute for value in node.inputs
    )
    kept_by_eager.difference_update(info.input.value for info in trace.inputs if info.changes_contents_or_layout)
    held = (reachable & kept_by_eager).union(parent.saved if parent else ())
    return Joint(checked(graph), forward, frozenset(tangents), frozenset(held), frozenset(reachable - held))


def _runner(trace: Trace, region: Region, partition: Partition, joint: Joint, backward: Graph | None) -> RegionRunner:
    saved: Sequence[Value] = ()
    if backward:
        inputs = backward_graph(partition, backward, trace.backwards[region][1].tangents).inputs
        saved = [value for value in inputs if value in partition.saved]
    own = replace(partition, saved={value: partition.saved[value] for value in saved})
    return RegionRunner(trace, region, own, joint.held, backward, compile_trace)
