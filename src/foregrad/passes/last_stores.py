"""Stores an input's new contents with a last kernel, where the kernel that computes them cannot.

Other kernels often still read the old ones, or may fail. Copying from Python would cost more than a small kernel.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value
from foregrad.ir.schedule import Schedule
from foregrad.ir.types import TensorType
from foregrad.passes.fuse import fuse
from foregrad.passes.lifetimes import Lifetimes
from foregrad.targets import has_kernels


def store_last(schedule: Schedule, updates: Mapping[int, Value], takes: Callable[[TensorType], bool]) -> Schedule:
    """Ends with a copy of each that it takes, which `Lifetimes` then finds can go straight into the input."""
    graph = schedule.graph
    types = {index: target.type for index, target in updates.items() if graph.outputs[index].type == target.type}
    chosen = [index for index, type in types.items() if type.is_dense and has_kernels(type) and takes(type)]
    if not chosen:
        return schedule
    in_place = Lifetimes(schedule, updates).in_place
    origins = {value: node.origin for node in graph.nodes for value in node.results}
    copies = {
        index: Node(prims.COPY, (graph.outputs[index],), (Value(types[index]),), origins[root])
        for index in chosen
        if (root := schedule.root(graph.outputs[index])) in origins and root not in in_place
    }
    nodes, sources = tuple(copies.values()), [node.args[0] for node in copies.values()]
    views = [Node(prims.VIEW, schedule.views[value], (value,)) for value in sources if value in schedule.views]
    last = fuse(Graph(tuple(map(schedule.root, sources)), (*views, *nodes), tuple(node.output for node in nodes)))
    outputs = tuple(copies[index].output if index in copies else output for index, output in enumerate(graph.outputs))
    graph = replace(graph, nodes=graph.nodes + nodes, outputs=outputs)
    return replace(schedule, graph=graph, calls=schedule.calls + last.calls)
