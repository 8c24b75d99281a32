"""The partitioners. Each gives the values to save: only ones that own their memory, since views are taken again."""

import math
from collections import defaultdict

from foregrad.ir import prims
from foregrad.ir.graph import Node, Value, producers
from foregrad.ir.sizes import evaluate
from foregrad.partition.joint import Joint
from foregrad.partition.min_cut import min_vertex_cut

TENSOR_COST = 4096  # bytes that move in the time that it takes to allocate a tensor, save it and free it


def default_partition(joint: Joint) -> list[Value]:
    """Saves what the backward reads, as eager does. Only the user's checkpoint regions are computed again."""
    made_by, stack = producers(joint.forward.nodes), joint.backward_reads[::-1]
    saved: dict[Value, None] = {}
    seen = set(stack)
    while stack:
        value = stack.pop()
        if value in made_by and must_recompute(made_by[value]):
            stack += [source for source in made_by[value].inputs if source not in seen]
            seen.update(made_by[value].inputs)
        else:
            saved[value] = None
    return list(saved)


def min_cut_partition(joint: Joint) -> list[Value]:
    """Saves the values that cost the least memory traffic, of those from which fused kernels can rebuild the rest."""
    made_by, (in_memory, only_written) = producers(joint.forward.nodes), _in_memory(joint)
    reads = joint.backward_reads
    positions = {value: index for index, value in enumerate(reads)}
    values, dependencies, roots = list(reads), [], []
    for index, value in enumerate(values):  # grows as the loop goes
        node = made_by.get(value)
        if node is None or not _may_recompute(node, value in in_memory or value in joint.held):
            roots.append(index)
            continue
        for source in node.inputs:
            if positions.setdefault(source, len(values)) == len(values):
                values.append(source)
            dependencies.append((positions[source], index))

    def cost(value: Value) -> float:
        if value in made_by and must_recompute(made_by[value]):
            return math.inf
        if value in joint.held:
            return 0
        # Reading it back costs its size, and so does writing it, if the forward would not write it anyway.
        is_written = value not in joint.exposed and (
            value in in_memory or value in only_written or value not in made_by
        )
        return evaluate(value.type).extent * value.type.dtype.itemsize * (1 if is_written else 2) + TENSOR_COST

    cut = min_vertex_cut([cost(value) for value in values], dependencies, roots, range(len(reads)))
    return [values[index] for index in cut]


def must_recompute(node: Node) -> bool:
    is_dropped = node.origin.recompute or node.origin.is_transient
    return node.op in (prims.VIEW, prims.CONSTANT) or (is_dropped and not node.ordered)


def _may_recompute(node: Node, in_memory: bool) -> bool:
    return must_recompute(node) or (node.op in prims.POINTWISE and not in_memory)


def _in_memory(joint: Joint) -> tuple[set[Value], set[Value]]:
    """Values that no fusion can keep in registers: ATen makes them or reads them in the backward, or they outlive a
    call to ATen. And those that ATen reads in the forward, which the backward's kernels may still do without."""
    roots = prims.view_roots(joint.graph.nodes)
    forward = set(joint.forward.nodes)
    found, written = set[Value](), set[Value]()
    depth: defaultdict[Value, int] = defaultdict(int)  # the most ATen calls on a path from the inputs
    for node in joint.graph.nodes:
        if node.op == prims.VIEW:
            continue
        sources = [roots.get(value, value) for value in node.inputs]
        fusable = node.op in prims.FUSABLE
        if not fusable:
            found.update(node.results)
            (written if node in forward else found).update(sources)
        if node in forward:
            deepest = max((depth[source] for source in sources), default=0)
            depth.update(dict.fromkeys(node.results, deepest + (not fusable and bool(sources))))
            found.update(source for source in sources if 0 < depth[source] < deepest)
    for node in joint.forward.nodes:  # a reader of such a copy gets the image's layout copy instead
        if node.op == prims.COPY and node.origin.recompute and node.output in found:
            found.update(written.intersection(node.inputs))
    return found, written
