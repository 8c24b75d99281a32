"""Finds `dropout(softmax(q @ k.mT * scale + mask)) @ v` and its gradients, so that the scores are never stored.

That is how ATen spells attention with dropout on the CPU, and how users write it by hand. Only the matmuls that end it
are replaced. The nodes before them stay, unread, for a backward that does not match to compute again.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Origin, Value, free_values, live_nodes, producers
from foregrad.ir.types import dense_strides
from foregrad.ir.verify import checked
from foregrad.operators.attention import BACKWARD, CHANGES, FORWARD, SINK_GRADIENT, Numbers
from foregrad.operators.matmuls import BADDBMM, BMM
from foregrad.passes.attention_sites import (
    KEY,
    QUERY,
    SAFE_SOFTMAX,
    SOFTMAX,
    SOFTMAX_BACKWARD,
    Matcher,
    Site,
    is_plain,
    with_rows,
)
from foregrad.passes.decompose import decompose
from foregrad.passes.provenance import COPIES, Place, factor_of
from foregrad.passes.score_changes import Change
from foregrad.passes.sinks import Sinks, gradient_of_sinks, with_sinks

_MUL = "aten.mul.Scalar"


class FusedAttention:
    """`forward` has more outputs than was given, which keep the unread nodes alive."""

    def __init__(self, forward: Graph, backwards: Iterable[Graph]) -> None:
        self.forward, self.sites = forward, list[Site]()
        if not any(map(_is_softmax, forward.nodes)):
            return
        self.sinks = Sinks([part for node in forward.nodes for part in _parts_of(node)])
        nodes = self.sinks.forward
        graph, self.made_by = replace(forward, nodes=tuple(nodes)), producers(nodes)
        self.sites = Matcher(self.made_by).sites(nodes)
        # Scores that something else reads would be computed twice.
        read = [*forward.outputs, *(value for graph in backwards for value in self.backward(graph).inputs)]
        needed = producers(live_nodes(_Rewriter(self.made_by).rewritten(graph, self.sites, ()), read))
        self.sites = [site for site in self.sites if site.first.output not in needed]
        if self.sites:
            unread = (value for site in self.sites for value in site.matmul.inputs)
            rewriter = _Rewriter(self.made_by)
            nodes, self.made_by = rewriter.rewritten(graph, self.sites, ()), rewriter.made_by
            self.forward = Graph(forward.inputs, tuple(nodes), (*forward.outputs, *unread))

    def backward(self, graph: Graph) -> Graph:
        has_replay = any(map(_is_softmax, graph.nodes))  # of a checkpoint
        if not (self.sites or has_replay):
            return graph
        if self.sites:
            graph = replace(graph, nodes=tuple(self.sinks.backward(graph.nodes, self.sites)))
        made_by = (self.made_by if self.sites else {}) | producers(graph.nodes)

        def rewritten(replayed: list[Site]) -> list[Node]:
            return live_nodes(_Rewriter(made_by).rewritten(graph, replayed, [*self.sites, *replayed]), graph.outputs)

        replayed = Matcher(made_by).sites(graph.nodes) if has_replay else []
        if not (self.sites or replayed):
            return graph
        needed = producers(nodes := rewritten(replayed))
        if len(unread := [site for site in replayed if site.first.output not in needed]) < len(replayed):
            nodes = rewritten(unread)
        return checked(Graph(tuple(free_values(nodes, graph.outputs)), tuple(nodes), graph.outputs))


def _is_softmax(node: Node) -> bool:
    return node.op in (SOFTMAX, SAFE_SOFTMAX) and is_plain(node.output)


def _parts_of(node: Node) -> Sequence[Node]:
    """A dropout mask is made of bools, and a bias is added after the matmul."""
    if node.op == BADDBMM and is_plain(node.output) and 0 not in node.kwargs.values():
        (bias, *operands), factors = node.args, [node.kwargs.get(name, 1) for name in ("alpha", "beta")]
        product, scaled, term = Value(node.output.type), Value(node.output.type), Value(bias.type.densified())
        calls = [(BMM, operands, product), (_MUL, (product, factors[0]), scaled), (_MUL, (bias, factors[1]), term)]
        calls.append(("aten.add.Tensor", (scaled, term), node.output))
        return [Node(op, tuple(args), (result,), node.origin) for op, args, result in calls]
    is_mask = node.op == "aten.bernoulli_.float"
    return decompose(Graph(node.inputs, (node,), (*node.results,))).nodes if is_mask else [node]


class _Rewriter(Matcher):
    def __init__(self, made_by: Mapping[Value, Node]) -> None:
        super().__init__(made_by)
        self.nodes, self.results, self.calls = list[Node](), set[Value](), dict[tuple[Value, Place], Node]()
        self.exact_copies: dict[Value, Value] = {}
        self.slopes: dict[Node, Value] = {}  # what the derivative in a backward's call gives
        for value, node in made_by.items():
            if node.op in COPIES and node.inputs and node.args[0].type.holds_alike(value.type):
                place = self.place_of(node.args[0])
                if place.offset == 0 and place.root.type.numel == value.type.numel:
                    self.exact_copies.setdefault(place.root, value)

    def rewritten(self, graph: Graph, forwards: Iterable[Site], backwards: Iterable[Site]) -> list[Node]:
        """With operators for the outputs of the sites in `forwards`, and for the gradients of those in `backwards`."""
        self.graph, ends = graph, {site.matmul: site for site in forwards}
        readers: dict[Value, list[Site]] = {}
        for site in backwards:
            for value in (*site.first.args, site.matmul.args[0], site.weights.base):
                readers.setdefault(self.place_of(value).root, []).append(site)
        self.matmuls = defaultdict[Node, list[Node]](list)  # that may belong to each site, by its first
        for node in (node for node in graph.nodes if node.op == BMM):
            for site in (site for value in node.inputs for site in readers.get(self.place_of(value).root, ())):
                self.matmuls[site.first].append(node)
        for node in graph.nodes:
            if node in ends:
                self._call_forward(ends[node], node.origin)
                self._define(node, ends[node].out)
            elif node.op == SINK_GRADIENT:
                self._add_sink_gradient(node, readers[node.args[1]][0])
            elif node.op in (BMM, SOFTMAX_BACKWARD) and (gradient := self._differentiated(node, readers)):
                self._define(node, gradient)
            else:
                self._add(self._without_detours(node))
        if not self.calls:
            return self.nodes
        # A gradient that nothing reads is not computed.
        read = {value for node in live_nodes(self.nodes, graph.outputs) for value in node.inputs}
        return [
            replace(node, outputs=tuple(output if output in read else None for output in node.outputs))
            if node.op == BACKWARD
            else node
            for node in self.nodes
        ]

    def _call_forward(self, site: Site, origin: Origin) -> None:
        out, statistics = (Value(value.type) if site.sinks else value for value in (site.out, site.statistics))
        self._call(FORWARD, site, (), (out, statistics), origin)
        for node in with_sinks(site, out, statistics, origin) if site.sinks else ():
            self._add(node)

    def _add_sink_gradient(self, node: Node, site: Site) -> None:
        parts = [node]
        if found := self.gradient(node, site):
            grad_out = self._given(site, found[1], node.origin)
            parts = gradient_of_sinks(site, self._saved(site, node.origin), grad_out, node)
        for part in parts:
            self._add(part)

    def _given(self, site: Site, grad_out: Place, origin: Origin) -> Value:
        return self._view(self.source(grad_out.split(*site.out.type.shape[:2]), False)[0], origin)

    def _differentiated(self, node: Node, readers: Mapping[Value, list[Site]]) -> Value | None:
        for site in (site for operand in node.inputs for site in readers.get(self.place_of(operand).root, ())):
            if is_plain(node.output) and (found := self.gradient(node, site)):
                position, grad_out = found
                if (site.out, grad_out) not in self.calls:
                    self.calls[site.out, grad_out] = self._call_backward(site, grad_out, node.origin)
                call = self.calls[site.out, grad_out]
                if (
                    site.change
                    and position in (QUERY, KEY)
                    and self._slopes(node, position) is not self.slopes.get(call)
                ):
                    return None
                gradient = call.results[position]
                return self._view(self.place_of(gradient).transposed, node.origin) if position == KEY else gradient
        return None

    def _call_backward(self, site: Site, grad_out: Place, origin: Origin) -> Node:
        heads, device, given = site.out.type.shape[:2], site.out.type.device, self._given(site, grad_out, origin)
        gradients = [with_rows(place.shape, device, place) for place, _ in self.sources(site)]
        gradients.append(with_rows((*heads, *site.first.output.type.shape[1:]), device))
        slopes = site.change and self._first_slopes(site, grad_out)
        derivative = self.derivative(slopes, site, producers(self.graph.nodes)) if slopes else None
        rest = self._saved(site, origin), site.statistics, given
        call = self._call(BACKWARD, site, rest, gradients, origin, derivative)
        if slopes and derivative:
            self.slopes[call] = self.place_of(slopes).root
        return call

    def _first_slopes(self, site: Site, grad_out: Place) -> Value | None:
        """The gradient of the unchanged scores, which a matmul further on reads."""
        matmuls = (node for node in self.matmuls[site.first] if is_plain(node.output))
        found = ((node, self.gradient(node, site)) for node in matmuls)
        return next((n.args[g[0] == KEY] for n, g in found if g in ((QUERY, grad_out), (KEY, grad_out))), None)

    def _slopes(self, matmul: Node, position: int) -> Value:
        return self.place_of(matmul.args[position == KEY]).root

    def _call(
        self,
        op: str,
        site: Site,
        rest: Sequence[Value],
        outputs: Sequence[Value],
        origin: Origin,
        derivative: Change | None = None,
    ) -> Node:
        batch, heads, queries, _ = site.out.type.shape
        sources = self.sources(site)
        query, key, value = (self._view(place, origin) for place, _ in sources)
        mask, keep, shape = site.mask, site.weights.keep, (batch, heads, queries, key.type.shape[2])
        if mask and len(mask.type.shape) == len(site.weights.base.type.shape) == 3:
            mask = self._view(self.place_of(mask).split(mask.type.shape[0], 1), origin)
        if mask and mask.type.shape[-1:] not in ((), (1,)) and mask.type.strides[-1] not in (0, 1):
            in_rows = Value(mask.type._replace(strides=dense_strides(mask.type.shape)))
            mask = self._add(Node(prims.COPY, (mask,), (in_rows,), origin)).output
        keep = keep and self._view(Place(keep, 0, shape, dense_strides(shape)), origin)
        numbers = Numbers(sources[QUERY][1], sources[KEY][1], site.scale, site.weights.factor, site.fill)
        args = query, key, value, mask, keep, *rest, tuple(numbers), site.is_safe
        changes = tuple(
            (change.body, tuple(self._view(place.unexpanded, origin) for place in change.operands), change.bound)
            for change in (site.change, derivative)
            if change
        )
        return self._add(Node(op, args, tuple(outputs), origin, {CHANGES: changes} if changes else {}))

    def _define(self, node: Node, result: Value) -> None:
        """Its output must still own its memory, since the caller may get it and overwrite it."""
        self.results.add(copy := with_rows(result.type.shape, result.type.device))
        self._add(Node(prims.COPY, (result,), (copy,), node.origin))
        view = self._add(Node(prims.VIEW, (copy, 0), (Value(node.output.type),), node.origin))
        self.nodes.append(Node(prims.COPY, (view.output,), node.outputs, node.origin))
        if node.op == BMM:  # later matmuls are recognised by the softmax's backward behind them
            self.made_by[node.output] = view

    def _without_detours(self, node: Node) -> Node:
        """A copy of a result reads it as the operator left it, and not in the layout that the matmul would have."""
        if node.op in (*COPIES, "aten.cat.default"):
            return node.with_inputs(lambda value: self._shortcut(value, node.origin))
        if factor_of(node) and self.place_of(node.args[0]).root in self.results:
            self.results.add(node.output)
        return node

    def _shortcut(self, value: Value, origin: Origin) -> Value:
        if (place := self.place_of(value)).root not in self.results:
            return value
        place, factor = self.source(place, True)
        view = self._view(place, origin)
        if factor == 1:
            return view
        return self._add(Node(_MUL, (view, factor), (Value(view.type.densified()),), origin)).output

    def _saved(self, site: Site, origin: Origin) -> Value:
        """The output, from an exact copy if there is one, since the next layer's backward is likely to keep that."""
        root = self.exact_copies.get(site.out, site.out)
        if root is self.place_of(site.matmul.output).root:
            root = site.matmul.output
        return self._view(self.place_of(site.out)._replace(root=root), origin)

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        self.made_by.update(dict.fromkeys(node.results, node))
        return node

    def _view(self, place: Place, origin: Origin) -> Value:
        type = place.root.type._replace(shape=place.shape, strides=place.strides)
        return self._add(Node(prims.VIEW, (place.root, place.offset), (Value(type),), origin)).output
