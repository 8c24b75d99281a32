"""Handles at once the slices that a Python loop takes in turn.

`out[:, t] = h`, its gradient and that of `x[:, t]` each make a chain of whole tensors that differ in one slice.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Node, Origin, Value, live_nodes, producers
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import TensorType, dense_strides, never_overlaps
from foregrad.passes.loops.periods import MIN_TRIPS
from foregrad.passes.provenance import COPIES, Provenance

_SELECTED, _ADD, _STACK, _CAT = (
    f"aten.{name}" for name in ("select_backward.default", "add.Tensor", "stack.default", "cat.default")
)
MAX_LAYERS = 4


class _Writes(NamedTuple):
    """To `base`, of slices that do not overlap, each `step` after the one before."""

    base: Value
    region: TensorType
    offset: Any  # of the latest
    step: Any  # None after the first
    source: Value
    earlier: _Writes | None
    length: int

    def goes_on_at(self, region: TensorType, offset: Any) -> bool:
        step = offset - self.offset
        if region != self.region or not step or self.step not in (None, step):
            return False
        slices = self.length + 1, step if evaluate(step) > 0 else -step
        return never_overlaps([slices, *zip(region.shape, region.strides, strict=True)])


def without_chains_of_slices(nodes: Sequence[Node], needed: Sequence[Value]) -> Sequence[Node]:
    counts = Counter(node.op for node in nodes)
    if counts[prims.WRITE] >= MIN_TRIPS:
        nodes = live_nodes(_with_joined_writes(nodes), needed)
    if counts[_SELECTED] >= MIN_TRIPS:
        nodes = live_nodes(_with_stacked_gradients(nodes, needed), needed)
    return nodes


def _with_joined_writes(nodes: Sequence[Node]) -> list[Node]:
    """A read of the slice that is written next goes past the chain."""
    chains, continued, changed = dict[Value, _Writes](), set[int](), list[Node]()
    for node in nodes:
        chain = chains.get(node.args[0]) if node.inputs and node.args[0] is node.inputs[0] else None
        if node.op == prims.WRITE:
            root, source, region, offset = node.args
            if chain and chain.goes_on_at(region, offset):
                continued.add(id(chain))
                chain = _Writes(chain.base, region, offset, offset - chain.offset, source, chain, chain.length + 1)
            else:
                chain = _Writes(root, region, offset, None, source, None, 1)
            chains |= {node.output: chain} if region.dtype == root.type.dtype else {}
        elif chain and node.op in COPIES and node.output.type == node.args[0].type:
            chains[node.output] = chain
        elif chain and node.op == prims.VIEW and chain.goes_on_at(node.output.type, node.args[1]):
            node = replace(node, args=(chain.base, node.args[1]))
        changed.append(node)
    ends = {value: chain for value, chain in chains.items() if chain.length >= MIN_TRIPS and id(chain) not in continued}
    return [
        part
        for node in changed
        for part in (_one_write(node, ends[node.output]) if node.op == prims.WRITE and node.output in ends else [node])
    ]


def _one_write(node: Node, last: _Writes) -> list[Node]:
    chain = [last]
    while chain[-1].earlier:
        chain.append(chain[-1].earlier)
    chain.sort(key=lambda link: evaluate(link.offset))
    shape, strides = (len(chain), *last.region.shape), (chain[1].offset - chain[0].offset, *last.region.strides)
    region, stack = (last.region._replace(shape=shape, strides=steps) for steps in (strides, dense_strides(shape)))
    stacking = Node(_STACK, (tuple(link.source for link in chain), 0), (Value(stack),), node.origin)
    return [stacking, replace(node, args=(last.base, stacking.output, region, chain[0].offset))]


class _Slices(NamedTuple):
    """A sum of slices along `dim`, each padded with zeros, and of `rest`."""

    dim: int
    layers: list[dict[int, Value]]  # the slice at each index. Each loop over the tensor adds a layer
    rest: Value | None

    @property
    def size(self) -> int:
        return sum(map(len, self.layers))


def _with_stacked_gradients(nodes: Sequence[Node], needed: Sequence[Value]) -> list[Node]:
    uses, sums = Counter([*needed, *(value for node in nodes for value in node.inputs)]), dict[Value, _Slices]()
    for node in nodes:
        if node.op == _SELECTED:
            piece, shape, dim, index = node.args
            dim %= len(shape)
            if type(index) is type(shape[dim]) is int and piece.type.shape == (*shape[:dim], *shape[dim + 1 :]):
                sums[node.output] = _Slices(dim, [{index % shape[dim]: piece}], None)
        elif node.op == _ADD and not node.kwargs and len(node.inputs) == 2:
            parts = [sums[item] for item in node.args if item in sums and uses[item] == 1]
            others = [item for item in node.args if item not in sums or uses[item] > 1]
            rests = [*others, *(part.rest for part in parts if part.rest)]
            is_alike = len({value.type._replace(strides=()) for value in (*node.args, node.output)}) == 1
            if is_alike and len({part.dim for part in parts}) == 1 and len(rests) <= 1 and _are_few(parts):
                sums[node.output] = _summed(parts, next(iter(rests), None))
                for item in {*node.args}.difference(others):
                    del sums[item]
    whole = {value: terms for value, terms in sums.items() if terms.size >= max(MIN_TRIPS, 2 * len(terms.layers))}
    return [
        part
        for node in nodes
        for part in (_stacked(node, whole[node.output]) if node.op == _ADD and node.output in whole else [node])
    ]


def _are_few(parts: Sequence[_Slices]) -> bool:
    """Each layer becomes a stack with a piece for every index."""
    return sum(len(part.layers) for part in parts) <= MAX_LAYERS


def _summed(parts: Sequence[_Slices], rest: Value | None) -> _Slices:
    """It takes over the layers of the largest."""
    *smaller, (dim, layers, _) = sorted(parts, key=lambda part: part.size)
    for index, piece in (item for part in smaller for layer in part.layers for item in layer.items()):
        if all(index in layer for layer in layers):
            layers.append({})
        next(layer for layer in layers if index not in layer)[index] = piece
    return _Slices(dim, layers, rest)


def _stacked(node: Node, terms: _Slices) -> list[Node]:
    type, shape = node.output.type, next(iter(terms.layers[0].values())).type.shape
    blank = Value(type._replace(shape=shape, strides=dense_strides(shape)))
    nodes, total = [Node("aten.zeros.default", (shape,), (blank,), node.origin)], terms.rest or 0  # -0.0 becomes 0.0
    for layer in terms.layers:
        listed = tuple(layer.get(index, blank) for index in range(type.shape[terms.dim]))
        stack = Node(_STACK, (listed, terms.dim), (Value(type),), node.origin)
        result = node.output if layer is terms.layers[-1] else Value(type)
        nodes, total = [*nodes, stack, replace(node, args=(stack.output, total), outputs=(result,))], result
    return nodes


def as_view(root: Value, offset: Any, type: TensorType, dim: int, origin: Origin) -> list[Node]:
    """The last node gives it. A stride along `dim` may be negative, which takes a flip."""
    if evaluate(step := type.strides[dim]) >= 0:
        return [Node(prims.VIEW, (root, offset), (Value(type),), origin)]
    forwards = Value(type._replace(strides=(*type.strides[:dim], -step, *type.strides[dim + 1 :])))
    flipped = Value(forwards.type.densified())
    view = Node(prims.VIEW, (root, offset + (type.shape[dim] - 1) * step), (forwards,), origin)
    return [view, Node("aten.flip.default", (forwards, (dim,)), (flipped,), origin)]


def with_joined_runs(nodes: Sequence[Node]) -> list[Node]:
    """Among the pieces of a `stack` or `cat`, views at even steps in one buffer become one view."""
    places, changed = Provenance(producers(nodes)), list[Node]()
    for node in nodes:
        if node.op in (_STACK, _CAT) and len(node.args[0]) >= MIN_TRIPS and not node.kwargs:
            dim = (*node.args, 0)[1] % len(node.output.type.shape)
            if all(
                len(piece.type.shape) + (node.op == _STACK) == len(node.output.type.shape) for piece in node.args[0]
            ):
                runs = [as_view(*run, dim, node.origin) for run in _runs(node, dim, places)]
                changed += (part for run in runs for part in run)
                node = replace(node, op=_CAT, args=(tuple(run[-1].output for run in runs), dim))
        changed.append(node)
    return changed


def _runs(node: Node, dim: int, places: Provenance) -> list[tuple[Value, Any, TensorType]]:
    def along(type: TensorType, size: Any, stride: Any, replaces: bool = True) -> TensorType:
        shape, strides = (
            (*old[:dim], new, *old[dim + replaces :]) for old, new in zip(type[:2], (size, stride), strict=True)
        )
        return type._replace(shape=shape, strides=strides)

    runs: list[tuple[Value, Any, TensorType]] = []
    for piece in node.args[0]:
        root, offset, *_ = places.place_of(piece)
        type = along(piece.type, 1, 0, replaces=False) if node.op == _STACK else piece.type
        if runs and runs[-1][0] is root and type.shape[dim] == 1 and along(runs[-1][2], 1, 0) == along(type, 1, 0):
            _, start, run = runs[-1]
            step = offset - start if run.shape[dim] == 1 else run.strides[dim]
            if evaluate(step) and start + run.shape[dim] * step == offset:
                runs[-1] = root, start, along(run, run.shape[dim] + 1, step)
                continue
        runs.append((root, offset, type))
    return runs
