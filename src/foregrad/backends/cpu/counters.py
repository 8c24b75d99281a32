"""Stores the new contents of a small input, such as an optimizer's count of steps, with a last kernel.

Other kernels often still read the old ones, or may fail. Copying from Python would cost more than a small kernel.
"""

from collections.abc import Mapping
from dataclasses import replace

from foregrad.backends.cpu.devices import is_ours
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value
from foregrad.ir.schedule import Schedule
from foregrad.passes.failures import may_fail
from foregrad.passes.fuse import fuse
from foregrad.passes.lifetimes import Lifetimes
from foregrad.targets import has_kernels

MAX_ELEMENTS = 4096  # where a call may fail, as for batch norm's statistics before a loss. Otherwise 1


def store_counters_last(schedule: Schedule, updates: Mapping[int, Value]) -> Schedule:
    """Ends with a copy of each, which `Lifetimes` then finds can go straight into the input."""
    graph = schedule.graph
    roots = {index: schedule.root(graph.outputs[index]) for index in updates}
    most = MAX_ELEMENTS if updates and any(map(may_fail, schedule.calls)) else 1
    roots = {index: root for index, root in roots.items() if _is_counter(root, updates[index], most)}
    if not roots:
        return schedule
    in_place = Lifetimes(schedule, updates).in_place
    origins = {value: node.origin for node in graph.nodes for value in node.results}
    copies = {
        index: Node(prims.COPY, (root,), (Value(root.type),), origins[root])
        for index, root in roots.items()
        if root in origins and root not in in_place
    }
    nodes = tuple(copies.values())
    last = fuse(Graph(tuple(roots.values()), nodes, tuple(node.output for node in nodes)))
    outputs = tuple(copies[index].output if index in copies else output for index, output in enumerate(graph.outputs))
    graph = replace(graph, nodes=graph.nodes + nodes, outputs=outputs)
    return replace(schedule, graph=graph, calls=schedule.calls + last.calls)


def _is_counter(value: Value, target: Value, most: int) -> bool:
    type = value.type
    is_small = isinstance(type.numel, int) and 0 < type.numel <= most and type.is_dense
    return type == target.type and is_small and is_ours(type.device) and has_kernels(type)
