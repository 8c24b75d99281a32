"""Recognises attention among the operators of a traced forward, and its gradients among those of a backward."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from foregrad.ir.graph import Node, Value
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import BOOL, FLOAT32, Shape, TensorType, dense_strides
from foregrad.operators.attention import SINK_GRADIENT, SOFTMAX_WITH_SINKS
from foregrad.operators.matmuls import BMM
from foregrad.passes.provenance import Multiple, Place, Provenance, is_flat
from foregrad.passes.score_changes import Change, Primitives, change_of
from foregrad.targets import has_kernels, target_of

SOFTMAX_BACKWARD = "aten._softmax_backward_data.default"
SOFTMAX, SAFE_SOFTMAX = "aten._softmax.default", "aten._safe_softmax.default"
_ADD, _FILL = "aten.add.Tensor", "aten.masked_fill.Scalar"
QUERY, KEY, VALUE, SCORES = range(4)


@dataclass(frozen=True)
class Site:
    matmul: Node  # of the weights and the values
    first: Node  # the matmul of the queries and the keys
    weights: Multiple  # of the softmax
    mask: Value | None
    fill: float
    scale: float
    is_safe: bool
    change: Change | None  # of the scores, before the mask. It includes their scale
    out: Value  # these two are new: the results of the operator
    statistics: Value
    sinks: tuple[Value, Value] | None  # and their weights, which are new too


class Matcher(Provenance):
    def sites(self, nodes: Iterable[Node]) -> list[Site]:
        return [site for node in nodes if node.op == BMM and (site := self._site(node))]

    def _site(self, matmul: Node) -> Site | None:
        weights = self.multiple(matmul.args[0])
        softmax = self._maker(weights.base, SOFTMAX, SAFE_SOFTMAX, SOFTMAX_WITH_SINKS)
        if not (softmax and is_plain(matmul.output) and is_plain(softmax.args[0])):
            return None
        shape = softmax.output.type.shape
        if len(shape) not in (3, 4) or softmax.args[1] not in (-1, len(shape) - 1):
            return None
        scores, mask, fill = self._unmasked(softmax.args[0])
        first, change, heads = self._maker(scores.base, BMM), None, (*shape[:-2], 1)[:2]
        if not first and not scores.keep:
            changed = softmax.args[0] if mask is None else self.made_by[self.multiple(softmax.args[0]).base].args[0]
            first, change = self._changed(changed, (*heads, *shape[-2:]))
            scores = Multiple(changed)
        if not first or scores.keep or (weights.factor != 1 and not weights.keep):
            return None
        if not first.output.type.shape[1:] == matmul.args[0].type.shape[1:] == shape[-2:]:
            return None
        if len({node.origin.recompute for node in (first, softmax, matmul)}) > 1:
            return None
        query, key, value = self._operands(first, matmul)
        queries, (_, keys, value_size) = query.shape[1], value.shape
        target = target_of(device := matmul.output.type.device)
        sizes = evaluate(queries), evaluate(keys), (query.shape[2], value_size)
        if key.shape[:2] != value.shape[:2] or not target.has_attention_kernel(*sizes):
            return None
        out = with_rows((*heads, queries, value_size), device, self.source(query.split(*heads), True)[0])
        statistics, is_safe = with_rows((*heads, queries, 2), device), softmax.op != SOFTMAX
        has_sinks = softmax.op == SOFTMAX_WITH_SINKS
        sinks = (softmax.args[2], with_rows((*heads, queries, 1), device)) if has_sinks else None
        return Site(matmul, first, weights, mask, fill, scores.factor, is_safe, change, out, statistics, sinks)

    @functools.cached_property
    def primitives(self) -> Primitives:
        return Primitives(self.made_by)

    def _changed(self, scores: Value, shape: Shape) -> tuple[Node | None, Change | None]:
        """The matmul that the scores are a pointwise function of, and that function."""
        for first in (self._maker(value, BMM) for value in self.primitives.behind(scores) if is_plain(scores)):
            if first and (change := change_of(scores, [first.output], shape, self.primitives)):
                return first, change
        return None, None

    def derivative(self, slopes: Value, site: Site, late: Collection[Value]) -> Change | None:
        """How the gradient of a site's changed scores becomes `slopes`."""
        given = next(value for value in self.primitives.behind(slopes) if self._behind_mask(value, site))
        shape = (*site.out.type.shape[:2], *slopes.type.shape[1:])
        return change_of(slopes, [site.first.output, given], shape, self.primitives, late)

    def _operands(self, first: Node, matmul: Node) -> list[Place]:
        query, key, value = map(self.place_of, (*first.args, matmul.args[1]))
        return [query, key.transposed, value]

    def sources(self, site: Site) -> list[tuple[Place, float]]:
        """The safe softmax is that of `scaled_dot_product_attention`, which may multiply in its operands' dtype."""
        places = [place.split(*site.out.type.shape[:2]) for place in self._operands(site.first, site.matmul)]
        if site.is_safe and not site.sinks and target_of(site.out.type.device).narrows_attention:
            narrow = [self.source(place, position != VALUE, True) for position, place in enumerate(places)]
            if len({place.root.type.dtype for place, _ in narrow}) == 1:
                return narrow
        return [self.source(place, position != VALUE) for position, place in enumerate(places)]

    def _unmasked(self, masked: Value) -> tuple[Multiple, Value | None, float]:
        """The scores, and the mask that is added to them or that says where they are filled with the number."""
        scores = self.multiple(masked)
        node = self._maker(scores.base, _ADD, _FILL)
        if node and len(node.inputs) == 2 and not node.kwargs and scores == Multiple(scores.base):
            (unmasked, mask), fill = node.inputs, node.args[2] if node.op == _FILL else 0
            is_whole = unmasked.type.shape == node.output.type.shape == masked.type.shape
            if is_whole and mask.type.dtype == (FLOAT32 if node.op == _ADD else BOOL) and type(fill) in (int, float):
                return self.multiple(unmasked), mask, float(fill)
        return scores, None, 0.0

    def gradient(self, node: Node, site: Site) -> tuple[int, Place] | None:
        """Whose gradient the node computes, and the gradient of the output that it comes from."""
        if node.op in (SOFTMAX_BACKWARD, SINK_GRADIENT):
            return (SCORES, grad_out) if (grad_out := self._behind_softmax(node, site)) else None
        left, right = map(self.place_of, node.args)
        query, key, _ = self._operands(site.first, site.matmul)
        if left == self.place_of(site.matmul.args[0]).transposed and right.shape == (
            *query.shape[:2],
            site.out.type.shape[3],
        ):
            return VALUE, right
        if right == key and (grad_out := self._behind_slopes(node.args[0], site)):
            return QUERY, grad_out
        if left == query.transposed and (grad_out := self._behind_slopes(node.args[1], site)):
            return KEY, grad_out
        return None

    def _behind_slopes(self, slopes: Value, site: Site) -> Place | None:
        """The output's gradient, if `slopes` is the gradient of the first matmul that comes from it."""
        if slopes.type.shape != site.first.output.type.shape:
            return None
        if site.change and is_plain(slopes):
            return next(
                filter(None, (self._behind_mask(value, site) for value in self.primitives.behind(slopes))), None
            )
        base, *scaling = self.multiple(slopes)
        return self._behind_mask(base, site) if scaling == [site.scale, None] and not site.change else None

    def _behind_mask(self, base: Value, site: Site) -> Place | None:
        if site.mask and site.mask.type.dtype == BOOL:
            filled = self._maker(base, _FILL)
            if not filled or filled.args[2] != 0 or base.type.shape != site.weights.base.type.shape:
                return None
            base, *scaling = self.multiple(filled.args[0])
            if scaling != [1, None] or self.place_of(filled.args[1]) != self.place_of(site.mask):
                return None
        softmax = self._maker(base, SOFTMAX_BACKWARD)
        return self._behind_softmax(softmax, site) if softmax else None

    def _behind_softmax(self, softmax: Node, site: Site) -> Place | None:
        (grad_weights, weights, dim, _), shape = softmax.args, site.first.output.type.shape
        if self.place_of(weights) != self.place_of(site.weights.base) or dim not in (-1, len(weights.type.shape) - 1):
            return None
        dropped = self.multiple(grad_weights)
        matmul = self._maker(dropped.base, BMM)
        if not matmul or dropped[1:] != site.weights[1:] or matmul.output.type.shape != shape:
            return None
        grad_out, value = map(self.place_of, matmul.args)
        return grad_out if value == self.place_of(site.matmul.args[1]).transposed else None

    def _maker(self, value: Value, *ops: str) -> Node | None:
        node = self.made_by.get(value)
        return node if node and node.op in ops and is_plain(value) else None


def with_rows(shape: Shape, device: str, like: Place | None = None) -> Value:
    """Its rows are contiguous, and lie in the order of those of `like`."""
    order = TensorType(like.shape[:3], like.strides[:3], FLOAT32).dim_order if like else range(3)
    return Value(TensorType(shape, dense_strides(shape, [*order, 3]), FLOAT32, device))


def is_plain(value: Value) -> bool:
    return value.type.dtype == FLOAT32 and has_kernels(value.type) and is_flat(value)
