"""The joint graph, and the two graphs that a choice of saved values makes of it."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from foregrad.errors import Unsupported
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Scalar, Value, free_values, live_nodes, producers
from foregrad.ir.verify import checked


@dataclass(frozen=True)
class Joint:
    """Forward and backward together. The forward's inputs, nodes and outputs each come first in `graph`."""

    graph: Graph
    forward: Graph
    tangents: frozenset[Value]
    # The caller can overwrite inputs and outputs before backward runs. Those that eager saves too are `held`: they
    # cost nothing to save, and overwriting one is an error in both. The others are `exposed`, and saved as copies.
    held: frozenset[Value]
    exposed: frozenset[Value]
    volatile: frozenset[Value] = frozenset()  # held, but another call or a backward may overwrite them unnoticed

    @property
    def backward_reads(self) -> list[Value]:
        nodes, outputs = self.graph.nodes[len(self.forward.nodes) :], self.graph.outputs[len(self.forward.outputs) :]
        return [value for value in free_values(nodes, outputs) if value not in self.tangents]


@dataclass(frozen=True)
class Partition:
    forward: Graph  # returns the joint forward's outputs, then the saved values that it computes
    saved: dict[Value, Value]  # what a backward may take as input, and the value that holds it: itself or a copy
    replayable: Mapping[Value, Node]  # how to compute the other forward values again
    shapes_only: Collection[Value] = ()  # zeros stand in for these, if they can be neither taken nor computed


class NotKept(Unsupported):
    pass


def split(joint: Joint, saved: Sequence[Value]) -> Partition:
    forward = joint.forward
    copies = {value: Node(prims.DUPLICATE, (value,), (Value(value.type),)) for value in saved if value in joint.exposed}
    holders = {value: copies[value].output if value in copies else value for value in saved}
    known = {*joint.graph.inputs, *forward.outputs}
    outputs = (*forward.outputs, *(holder for holder in holders.values() if holder not in known))
    nodes = live_nodes([*forward.nodes, *copies.values()], outputs)
    replayable = producers(node for node in forward.nodes if not node.ordered)
    return Partition(checked(Graph(forward.inputs, tuple(nodes), outputs)), holders, replayable)


def path_to(values: Sequence[Value], stops: Container[Value], recipes: Mapping[Value, Node]) -> list[Value] | None:
    """The values, and all that computing them from the stops passes through. None if the stops are not enough."""
    stack, seen = [*reversed(values)], dict[Value, None]()
    while stack:
        if (value := stack.pop()) in seen:
            continue
        seen[value] = None
        if value not in stops:
            if value not in recipes:
                return None
            stack += reversed(recipes[value].inputs)
    return [*seen]


def backward_graph(partition: Partition, backward: Graph, tangents: Collection[Value]) -> Graph:
    """`backward` with only saved values and tangents as inputs. The rest is computed just before its first use."""
    nodes, recipes = list[Node](), partition.replayable
    available = {*partition.saved, *tangents}
    read = dict.fromkeys(free_values(backward.nodes, backward.outputs) if partition.shapes_only else ())
    lost = (v for v in partition.shapes_only if v in read and path_to([v], available, recipes) is None)
    blanks = {value: Value(value.type) for value in lost}
    fills = {blank: Node(prims.COPY, (Scalar(0, blank.type.dtype),), (blank,)) for blank in blanks.values()}

    def provide(values: Iterable[Value]) -> None:
        stack = list(values)
        while stack:
            if stack[-1] in available:
                stack.pop()
                continue
            node = fills.get(stack[-1]) or recipes.get(stack[-1])
            if node is None:
                raise NotKept("This backward needs a value that the compiled forward did not keep.")
            if missing := [value for value in node.inputs if value not in available]:
                stack += missing
                continue
            # Another output of this node may have been saved, and a value is defined only once.
            outputs = tuple(Value(value.type) if value and value in available else value for value in node.outputs)
            nodes.append(node if outputs == node.outputs else replace(node, outputs=outputs))
            available.update(node.results)

    for node in backward.nodes:
        node = node if blanks.keys().isdisjoint(node.inputs) else node.with_inputs(lambda v: blanks.get(v, v))
        provide(node.inputs)
        nodes.append(node)
        available.update(node.results)
    provide(backward.outputs)
    saved = [value for value in free_values(nodes, backward.outputs) if value in partition.saved]
    return checked(Graph((*saved, *tangents), tuple(nodes), backward.outputs))
