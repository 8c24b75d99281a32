"""Finds `dropout(softmax(q @ k.mT * scale + mask)) @ v` and its gradients, so that the scores are never stored.

That is how ATen spells attention with dropout on the CPU, and how users write it by hand. Only the products that end it
are replaced. The nodes before them stay, unread, for a backward that does not match to compute again.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from foregrad.codegen.attention_operators import BACKWARD, FORWARD, Factors
from foregrad.codegen.cpu.routines import attention as routine
from foregrad.codegen.decompose import decompose
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Origin, Value, free_values, live_nodes, producers
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import BOOL, FLOAT32, Shape, TensorType, dense_strides
from foregrad.ir.verify import checked

_PRODUCT, _SAFE_SOFTMAX, _SOFTMAX = "aten.bmm.default", "aten._safe_softmax.default", "aten._softmax.default"
_COPIES = (prims.COPY, "aten.clone.default")
_POWERS = {"aten.mul.Scalar": 1, "aten.mul.Tensor": 1, "aten.div.Scalar": -1, "aten.div.Tensor": -1}
_QUERY, _KEY, _VALUE = range(3)


class _Place(NamedTuple):
    """Where a view lies in the value that owns its memory. A dimension of size 1 has stride 0."""

    root: Value
    offset: Any
    shape: Shape
    strides: Shape

    @property
    def transposed(self) -> "_Place":
        return self._replace(shape=_last_swapped(self.shape), strides=_last_swapped(self.strides))

    def split(self, batch: Any, heads: Any) -> "_Place":
        """A batch of matrices, with four dimensions."""
        step, *inner = self.strides
        return _place(self.root, self.offset, (batch, heads, *self.shape[1:]), (step * heads, step, *inner))


class _Multiple(NamedTuple):
    """`base * factor * keep`, element by element in the order of memory."""

    base: Value
    factor: float = 1.0
    keep: Value | None = None


@dataclass(frozen=True)
class _Site:
    product: Node  # of the weights and the values
    first: Node  # the product of the queries and the keys
    weights: _Multiple  # of the softmax
    mask: Value | None
    scale: float
    is_safe: bool
    out: Value
    statistics: Value


class FusedAttention:
    """`forward` has more outputs than was given, which keep the unread nodes alive."""

    def __init__(self, forward: Graph, backwards: Iterable[Graph]) -> None:
        self.forward, self.sites = forward, list[_Site]()
        if not any(node.op in (_SOFTMAX, _SAFE_SOFTMAX) and _is_plain(node.output) for node in forward.nodes):
            return
        nodes = [part for node in forward.nodes for part in _with_mask_as_bool(node)]
        self.made_by = producers(nodes)
        self.sites = _Matcher(self.made_by).sites(nodes)
        # Scores that something else reads would be computed twice.
        read = [*forward.outputs, *(value for own in backwards for value in self.backward(own).inputs)]
        needed = producers(live_nodes(_Matcher(self.made_by).rewritten(nodes, self.sites, ()), read))
        self.sites = [site for site in self.sites if site.first.output not in needed]
        if self.sites:
            unread = (value for site in self.sites for value in site.product.inputs)
            nodes = _Matcher(self.made_by).rewritten(nodes, self.sites, ())
            self.made_by = producers(nodes)
            self.forward = Graph(forward.inputs, tuple(nodes), (*forward.outputs, *unread))

    def backward(self, graph: Graph) -> Graph:
        if not self.sites:
            return graph
        matcher = _Matcher(self.made_by | producers(graph.nodes))
        nodes = live_nodes(matcher.rewritten(graph.nodes, (), self.sites), graph.outputs)
        return checked(Graph(tuple(free_values(nodes, graph.outputs)), tuple(nodes), graph.outputs))


def _with_mask_as_bool(node: Node) -> Sequence[Node]:
    is_mask = node.op == "aten.bernoulli_.float" and node.results[0].type.device == "cpu"
    return decompose(Graph(node.inputs, (node,), (*node.results,))).nodes if is_mask else [node]


class _Matcher:
    def __init__(self, made_by: Mapping[Value, Node]) -> None:
        self.made_by = dict(made_by)
        self.exact_copies: dict[Value, Value] = {}
        for value, node in made_by.items():
            if node.op in _COPIES and node.inputs and node.args[0].type.holds_alike(value.type):
                place = self._place_of(node.args[0])
                if place.offset == 0 and place.root.type.numel == value.type.numel:
                    self.exact_copies.setdefault(place.root, value)

    def sites(self, nodes: Iterable[Node]) -> list[_Site]:
        return [site for node in nodes if node.op == _PRODUCT and (site := self._site(node))]

    def _site(self, product: Node) -> _Site | None:
        weights = self._multiple(product.args[0])
        softmax = self._maker(weights.base, _SOFTMAX, _SAFE_SOFTMAX)
        if not (softmax and _is_plain(product.output) and _is_plain(softmax.args[0])):
            return None
        shape = softmax.output.type.shape
        if len(shape) not in (3, 4) or softmax.args[1] not in (-1, len(shape) - 1):
            return None
        scores, mask = self._unmasked(softmax.args[0])
        first = self._maker(scores.base, _PRODUCT)
        if not first or scores.keep or (weights.factor != 1 and not weights.keep):
            return None
        if not first.output.type.shape[1:] == product.args[0].type.shape[1:] == shape[-2:]:
            return None
        if len({node.origin.recompute for node in (first, softmax, product)}) > 1:
            return None
        query, key, value = self._operands(first, product)
        _, queries, size = query.shape
        if key.shape != value.shape or not routine.is_faster(*evaluate((queries, key.shape[1], size))):
            return None
        heads = (*shape[:-2], 1)[:2]
        out = _dense((*heads, queries, size), self._source(query.split(*heads), True)[0])
        statistics, is_safe = _dense((*heads, queries, 2)), softmax.op == _SAFE_SOFTMAX
        return _Site(product, first, weights, mask, scores.factor, is_safe, out, statistics)

    def _operands(self, first: Node, product: Node) -> list[_Place]:
        query, key, value = map(self._place_of, (*first.args, product.args[1]))
        return [query, key.transposed, value]

    def _sources(self, site: _Site) -> list[tuple[_Place, float]]:
        operands = enumerate(self._operands(site.first, site.product))
        return [self._source(own.split(*site.out.type.shape[:2]), position != _VALUE) for position, own in operands]

    def _unmasked(self, masked: Value) -> tuple[_Multiple, Value | None]:
        scores = self._multiple(masked)
        added = self._maker(scores.base, "aten.add.Tensor")
        if not added or added.kwargs or scores != _Multiple(scores.base) or scores.base.type != masked.type:
            return scores, None
        unmasked, mask = added.args
        if len(added.inputs) != 2 or mask.type.dtype != FLOAT32 or unmasked.type.shape != masked.type.shape:
            return scores, None
        return self._multiple(unmasked), mask

    def _gradient(self, product: Node, site: _Site) -> tuple[int, _Place] | None:
        """Whose gradient the product is, and the gradient of the output that it comes from."""
        left, right = map(self._place_of, product.args)
        query, key, _ = self._operands(site.first, site.product)
        if left == self._place_of(site.product.args[0]).transposed and right.shape == query.shape:
            return _VALUE, right
        if right == key and (grad_out := self._behind_slopes(product.args[0], site)):
            return _QUERY, grad_out
        if left == query.transposed and (grad_out := self._behind_slopes(product.args[1], site)):
            return _KEY, grad_out
        return None

    def _behind_slopes(self, slopes: Value, site: _Site) -> _Place | None:
        """The output's gradient, if `slopes` is the gradient of the scores that comes from it."""
        scaled, shape = self._multiple(slopes), site.first.output.type.shape
        softmax = self._maker(scaled.base, "aten._softmax_backward_data.default")
        if not softmax or scaled[1:] != (site.scale, None) or slopes.type.shape != shape:
            return None
        grad_weights, weights, dim, _ = softmax.args
        if self._place_of(weights) != self._place_of(site.weights.base) or dim not in (-1, len(weights.type.shape) - 1):
            return None
        dropped = self._multiple(grad_weights)
        product = self._maker(dropped.base, _PRODUCT)
        if not product or dropped[1:] != site.weights[1:] or product.output.type.shape != shape:
            return None
        grad_out, value = map(self._place_of, product.args)
        return grad_out if value == self._place_of(site.product.args[1]).transposed else None

    def rewritten(self, nodes: Iterable[Node], forwards: Iterable[_Site], backwards: Iterable[_Site]) -> list[Node]:
        """With operators for the outputs of the sites in `forwards`, and for the gradients of those in `backwards`."""
        ends = {site.product: site for site in forwards}
        readers: dict[Value, list[_Site]] = {}
        for site in backwards:
            for place in map(self._place_of, (*site.first.args, site.product.args[0])):
                readers.setdefault(place.root, []).append(site)
        self.nodes, self.results = list[Node](), set[Value]()
        calls: dict[tuple[Value, _Place], Node] = {}
        for node in nodes:
            if node in ends:
                site = ends[node]
                self._call(FORWARD, site, (), (site.out, site.statistics), node.origin)
                self._define(node, site.out)
            elif not (node.op == _PRODUCT and self._differentiate(node, readers, calls)):
                self._add(self._without_detours(node))
        # A gradient that nothing reads is not computed.
        read, made = {value for node in self.nodes for value in node.inputs}, set(calls.values())
        return [
            replace(node, outputs=tuple(own if own in read else None for own in node.outputs)) if node in made else node
            for node in self.nodes
        ]

    def _differentiate(
        self, product: Node, readers: Mapping[Value, list[_Site]], calls: dict[tuple[Value, _Place], Node]
    ) -> bool:
        for site in (site for own in product.args for site in readers.get(self._place_of(own).root, ())):
            if _is_plain(product.output) and (found := self._gradient(product, site)):
                position, grad_out = found
                if (site.out, grad_out) not in calls:
                    heads = site.out.type.shape[:2]
                    given = self._view(self._source(grad_out.split(*heads), False)[0], product.origin)
                    gradients = [_dense(own.shape, own) for own, _ in self._sources(site)]
                    rest = self._saved(site.out, product.origin), site.statistics, given
                    calls[site.out, grad_out] = self._call(BACKWARD, site, rest, gradients, product.origin)
                gradient = calls[site.out, grad_out].results[position]
                if position == _KEY:
                    gradient = self._view(self._place_of(gradient).transposed, product.origin)
                self._define(product, gradient)
                return True
        return False

    def _call(self, op: str, site: _Site, rest: Sequence[Value], outputs: Sequence[Value], origin: Origin) -> Node:
        batch, heads, queries, _ = site.out.type.shape
        sources = self._sources(site)
        query, key, value = (self._view(place, origin) for place, _ in sources)
        mask, keep, shape = site.mask, site.weights.keep, (batch, heads, queries, key.type.shape[2])
        if mask and len(mask.type.shape) == len(site.weights.base.type.shape) == 3:
            mask = self._view(self._place_of(mask).split(mask.type.shape[0], 1), origin)
        keep = keep and self._view(_Place(keep, 0, shape, dense_strides(shape)), origin)
        factors = Factors(sources[_QUERY][1], sources[_KEY][1], site.scale, site.weights.factor)
        args = query, key, value, mask, keep, *rest, tuple(factors), site.is_safe
        return self._add(Node(op, args, tuple(outputs), origin))

    def _define(self, product: Node, result: Value) -> None:
        self.results.add(copy := _dense(result.type.shape))
        self._add(Node(prims.COPY, (result,), (copy,), product.origin))
        self._add(Node(prims.VIEW, (copy, 0), product.outputs, product.origin))

    def _without_detours(self, node: Node) -> Node:
        """A copy of a result reads it as the operator left it, and not in the layout that the product would have."""
        if node.op in (*_COPIES, "aten.cat.default"):
            return node.with_inputs(lambda value: self._shortcut(value, node.origin))
        if _factor(node) and self._place_of(node.args[0]).root in self.results:
            self.results.add(node.output)
        return node

    def _shortcut(self, value: Value, origin: Origin) -> Value:
        if (place := self._place_of(value)).root not in self.results:
            return value
        place, factor = self._source(place, True)
        view = self._view(place, origin)
        if factor == 1:
            return view
        return self._add(Node("aten.mul.Scalar", (view, factor), (Value(view.type.densified()),), origin)).output

    def _saved(self, out: Value, origin: Origin) -> Value:
        """The output, from an exact copy if there is one, since the next layer's backward is likely to keep that."""
        return self._view(self._place_of(out)._replace(root=self.exact_copies.get(out, out)), origin)

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        self.made_by.update(dict.fromkeys(node.results, node))
        return node

    def _view(self, place: _Place, origin: Origin) -> Value:
        type = place.root.type._replace(shape=place.shape, strides=place.strides)
        return self._add(Node(prims.VIEW, (place.root, place.offset), (Value(type),), origin)).output

    def _maker(self, value: Value, *ops: str) -> Node | None:
        node = self.made_by.get(value)
        return node if node and node.op in ops and _is_plain(value) else None

    def _place_of(self, value: Value) -> _Place:
        root, offset = value, 0
        while (node := self.made_by.get(root)) and node.op == prims.VIEW and _is_alike(node.args[0], value):
            root, offset = node.args[0], offset + node.args[1]
        return _place(root, offset, value.type.shape, value.type.strides)

    def _source(self, place: _Place, may_scale: bool) -> tuple[_Place, float]:
        """The same elements before they were copied, and what they have been multiplied by since."""
        node, type = self.made_by.get(place.root), place.root.type
        factor = None if not node else 1.0 if node.op in _COPIES else _factor(node) if may_scale else None
        if not (node and factor and node.inputs and place.offset == 0 and _is_alike(node.args[0], place.root)):
            return place, 1.0
        source, wanted = self._place_of(node.args[0]), [*zip(place.shape, place.strides, strict=True)]
        strides = _runs(type, source.strides) if source.shape == type.shape else {}
        if not all(run in strides for run in wanted):
            return place, 1.0
        source = source._replace(shape=place.shape, strides=tuple(strides[run] for run in wanted))
        source, earlier = self._source(source, may_scale and factor == 1)
        return source, factor * earlier

    def _multiple(self, value: Value) -> _Multiple:
        node = self.made_by.get(value)
        if not (node and node.inputs and _is_flat(value) and _is_flat(first := node.inputs[0])):
            return _Multiple(value)
        is_kept_whole = first.type.numel == value.type.numel and first.type.dtype in (BOOL, value.type.dtype)
        if not is_kept_whole or value.type.dtype not in (BOOL, FLOAT32) or first.type.device != value.type.device:
            return _Multiple(value)
        if node.op in _COPIES or (node.op == prims.VIEW and node.args[1] == 0 and _is_alike(first, value)):
            return self._multiple(first)
        if factor := _factor(node):
            own = self._multiple(first)
            return own._replace(factor=own.factor * factor)
        if node.op == "aten.mul.Tensor" and len(node.inputs) == 2 and node.inputs[1].type.shape == value.type.shape:
            own, noise = map(self._multiple, node.inputs)
            if noise.base.type.dtype == BOOL and _is_flat(noise.base) and not (own.keep or noise.keep):
                return _Multiple(own.base, own.factor * noise.factor, noise.base)
        return _Multiple(value)


def _factor(node: Node) -> float | None:
    """What the node multiplies its first argument by, unless that is extreme or not known yet."""
    if node.op not in _POWERS or node.kwargs or type(node.args[1]) not in (int, float):
        return None
    return float(node.args[1]) ** _POWERS[node.op] if 1e-4 < node.args[1] < 1e4 else None


def _runs(copy: TensorType, strides: Shape) -> dict[tuple[Any, Any], Any]:
    """The stride in a copy's source, by the size and stride of each run of its dimensions that is one in both."""
    runs, dims = {(1, 0): 0}, [dim for dim in reversed(copy.dim_order) if copy.shape[dim] != 1]
    for position, first in enumerate(dims):
        size = 1
        for dim in dims[position:]:
            if (copy.strides[dim], strides[dim]) != (copy.strides[first] * size, strides[first] * size):
                break
            size *= copy.shape[dim]
            runs[size, copy.strides[first]] = strides[first]
    return runs


def _place(root: Value, offset: Any, shape: Shape, strides: Shape) -> _Place:
    return _Place(root, offset, shape, tuple(0 if n == 1 else step for n, step in zip(shape, strides, strict=True)))


def _last_swapped(items: Shape) -> Shape:
    return (*items[:-2], items[-1], items[-2])


def _dense(shape: Shape, like: _Place | None = None) -> Value:
    """Its rows are contiguous, and lie in the order of those of `like`."""
    order = TensorType(like.shape[:3], like.strides[:3], FLOAT32).dim_order if like else range(3)
    return Value(TensorType(shape, dense_strides(shape, [*order, 3]), FLOAT32))


def _is_alike(first: Any, second: Value) -> bool:
    return isinstance(first, Value) and first.type[2:] == second.type[2:]


def _is_flat(value: Value) -> bool:
    return value.type.same_layout(value.type._replace(strides=dense_strides(value.type.shape)))


def _is_plain(value: Value) -> bool:
    return value.type[2:] == (FLOAT32, "cpu", False) and value.type.numel != 0 and _is_flat(value)
