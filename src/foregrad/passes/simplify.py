"""Removes repeated work and needless copies, folds fills into literals, and points every view straight at its root."""

from collections.abc import Hashable

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Scalar, Value, live_nodes, signature
from foregrad.ir.verify import checked

# Pure, but not worth merging: equal calls are rare, or their results are about to be overwritten.
_NEVER_MERGED = frozenset({prims.EMPTY, prims.CONSTANT})


def simplify(graph: Graph, hidden: int = 0, is_read_only: bool = False) -> Graph:
    """The last `hidden` outputs are never written to, so they may share memory with each other. If `is_read_only`, any
    output may share memory with anything."""
    simplifier = _Simplifier()
    for node in graph.nodes:
        simplifier.add(node)
    if is_read_only:
        outputs = tuple(map(simplifier.current, graph.outputs))
    else:
        outputs = simplifier.separate_outputs(graph, len(graph.outputs) - hidden)
    return checked(Graph(graph.inputs, tuple(live_nodes(simplifier.nodes, outputs)), outputs))


class _Simplifier:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.replaced: dict[Value, Value] = {}
        self.views: dict[Value, tuple[Value, int]] = {}
        self.literals: dict[Value, Scalar] = {}
        self.seen: dict[Hashable, Node] = {}
        self.numbers: set[Value] = set()  # computed from no tensor

    def current(self, value: Value) -> Value:
        return self.replaced.get(value, value)

    def add(self, node: Node) -> None:
        if not self.replaced.keys().isdisjoint(node.inputs):
            node = node.with_inputs(self.current)
        if node.op in prims.POINTWISE and not self.literals.keys().isdisjoint(node.inputs):
            node = node.with_inputs(lambda value: self.literals.get(value, value))
        if node.op == prims.COPY:
            source, type = node.args[0], node.output.type
            if isinstance(source, Scalar) and source.dtype == type.dtype:
                self.literals[node.output] = source
            elif isinstance(source, Value) and source.type.holds_alike(type):
                node = Node(prims.VIEW, (source, 0), node.outputs, node.origin)
        if node.op == prims.CONSTANT and (type := node.output.type).numel == 1 and type.dtype.is_float:
            self.literals |= {node.output: Scalar(node.args[0].item(), type.dtype)} if type.dtype.itemsize > 2 else {}
        if node.op == prims.BARRIER:
            self.seen.clear()
        if node.op == prims.DUPLICATE:
            node = Node(prims.VIEW, (node.args[0], 0), node.outputs, node.origin)
        if node.op == prims.VIEW:
            node = self._view_of_root(node)
            root, offset = node.args
            if (root.type, offset) == (node.output.type, 0):
                self.replaced[node.output] = root
                return
            self.views[node.output] = root, offset
            if root in self.literals and root.type.dtype == node.output.type.dtype:
                self.literals[node.output] = self.literals[root]
        if node.op in prims.POINTWISE and not node.output.type.shape and self.numbers.issuperset(node.inputs):
            self.numbers.add(node.output)  # each reader computes it anew, so that it ties no kernels together
        elif not (node.ordered or node.op in _NEVER_MERGED or any(value.type.sparse for value in node.results)):
            earlier = self.seen.setdefault(_key(node), node)
            if earlier is not node:
                self.replaced.update(zip(node.results, earlier.results, strict=True))
                return
        self.nodes.append(node)

    def _view_of_root(self, node: Node) -> Node:
        source, offset = node.args
        if source not in self.views:
            return node
        root, start = self.views[source]
        start = start * source.type.dtype.itemsize // node.output.type.dtype.itemsize
        return Node(prims.VIEW, (root, start + offset), node.outputs, node.origin)

    def separate_outputs(self, graph: Graph, visible: int) -> tuple[Value, ...]:
        """The outputs, with a copy wherever simplifying has made two that were separate share memory."""
        old_roots = prims.view_roots(graph.nodes)
        definitions = {node.output: node for node in graph.nodes if node.op == prims.VIEW}
        taken = {*graph.inputs, *(node.output for node in self.nodes if node.op == prims.CONSTANT)}
        owned = {value: value for value in graph.inputs}

        def exclusive(value: Value) -> Value:
            if value not in owned:
                if value in old_roots:
                    source, offset = definitions[value].args
                    self.add(Node(prims.VIEW, (exclusive(source), offset), (result := Value(value.type),)))
                    owned[value] = self.current(result)
                else:
                    owned[value] = exclusive_root(self.current(value))
            return owned[value]

        def exclusive_root(value: Value) -> Value:
            root, _ = self.views.get(value, (value, 0))
            if root not in taken and root.type.nbytes == value.type.nbytes:
                taken.add(root)
                return value
            self.nodes.append(
                Node(prims.COPY if value.type.is_dense else prims.DUPLICATE, (value,), (Value(value.type),))
            )
            return self.nodes[-1].output

        outputs, holders = [*map(exclusive, graph.outputs[:visible])], dict[Value, Value]()
        for value in graph.outputs[visible:]:
            if holder := holders.get(self.current(value)):
                self.nodes.append(self._view_of_root(Node(prims.VIEW, (holder, 0), (Value(value.type),))))
            outputs.append(
                self.nodes[-1].output if holder else holders.setdefault(self.current(value), exclusive(value))
            )
        return tuple(outputs)


def _key(node: Node) -> Hashable:
    types = tuple([value and value.type for value in node.outputs])
    if node.op in prims.ALL:
        return node.op, node.args, types
    return node.op, signature((node.args, *node.kwargs.items()), lambda value: value), types
