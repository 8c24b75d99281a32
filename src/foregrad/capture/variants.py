"""The variants of a region's backward. Each is recorded when a call needs it.

A trace that was read from a file cannot record, and derives them from those that it holds.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from foregrad import torch_compat
from foregrad.capture.backward import Backward, Types, densified, feeds_absence_to_python, record_backward
from foregrad.capture.inputs import Edge
from foregrad.capture.regions import Region
from foregrad.capture.trace import Trace, trace_backward
from foregrad.errors import Unsupported
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Origin, Phase, Scalar, Value, free_values, live_nodes
from foregrad.ir.sizes import Undecided, evaluate
from foregrad.ir.types import Shape, TensorType
from foregrad.ir.verify import checked
from foregrad.symbolic import from_torch

MAX_ANTICIPATED = 30  # all the proper subsets of five tangents
_NOT_HELD = "This saved program holds no such backward{}. Run it once in the same way before saving."


@dataclass(frozen=True)
class Differentiable:
    """A backward under `create_graph`."""

    tangents: Types
    need_grad: frozenset[Edge]
    wanted: frozenset[Edge]
    trace: Trace
    exits: tuple[Edge, ...]  # for each of the trace's outputs
    variants: "Mapping[Region, Variants]"  # of its own regions
    writes: tuple[
        tuple[Value, bool], ...
    ] = ()  # the inputs that its last outputs replace, and if their versions advance


class Variants:
    def __init__(self, trace: Trace, region: Region) -> None:
        self.trace, self.region = trace, region
        self.finals: list[Backward] = [trace.backwards[region]] if region in trace.backwards else []
        self.differentiables: list[Differentiable] = []
        self._has_anticipated = False

    def tangent_shape(self, edge: Edge) -> Shape:
        return from_torch(tuple(torch_compat.gradient_shape(*edge)))

    def final(self, tangents: Types, wanted: set[Edge]) -> Backward:
        if found := next((backward for backward in self.finals if backward.serves(tangents, wanted)), None):
            return found
        assert self.trace.tracer
        try:
            backward = record_backward(self.trace.tracer, self.region, tangents, wanted, self.trace.metadata.storages)
        except Unsupported as error:  # a custom backward may, for one, delete what it has used
            return self.derived(tangents, wanted, error)
        self.finals.append(backward)
        return backward

    def derived(self, tangents: Types, wanted: set[Edge], error: Unsupported) -> Backward:
        """From the first backward, which the forward was made for. Raises if that would be a guess."""
        first = self.finals[0]
        types = (*first.tangents.values(), *first.gradients.values(), *tangents.values())
        is_linear = not feeds_absence_to_python(self.region, first.tangents, tangents)
        if not (
            is_linear and all(isinstance(kind, TensorType) for kind in types) and _is_wider(first, tangents, wanted)
        ):
            raise error
        return narrowed(first, tangents, wanted)

    def differentiable(self, tangents: Types, need_grad: frozenset[Edge], wanted: set[Edge]) -> Differentiable:
        trace, exits, writes = trace_backward(self.trace, self.region, tangents, need_grad, wanted)
        self.differentiables.append(
            Differentiable(tangents, need_grad, frozenset(wanted), trace, exits, variants_of(trace), writes)
        )
        return self.differentiables[-1]

    def complete(self) -> "Variants":
        """Makes the lists hold all that there is."""
        return self

    def anticipate(self) -> None:
        """Records what tangents of any layout and a second derivative would need, while that is still possible."""
        likeliest, region = self.trace.backwards.get(self.region), self.region
        if not (likeliest and likeliest.tangents and self.trace.tracer) or self._has_anticipated:
            return
        self._has_anticipated = True
        tangents, exits = densified(likeliest.tangents), {*region.exits}
        with contextlib.suppress(Unsupported, Undecided):  # it is an error only once it is needed
            self.final(tangents, exits)
            for present in self._unprunable(tangents):
                self.final({edge: tangents[edge] for edge in present}, exits)
            second = self.differentiable(tangents, frozenset(tangents), exits)
            side_channel = {
                edge: type
                for backward in second.trace.backwards.values()
                for edge, type in backward.gradients.items()
                if edge.node in region.nodes or edge in exits
            }
            self.final({**densified(side_channel), **tangents}, exits)
            for nested in second.variants.values():
                if held := second.trace.backwards.get(nested.region):
                    nested.final(densified(held.tangents), {*nested.region.exits})

    def _unprunable(self, tangents: Types) -> list[tuple[Edge, ...]]:
        """The sets of tangents whose backward is not that of them all with the rest cut away, smallest first."""
        if not any(map(torch_compat.is_python_node, self.region.nodes)):
            return []
        subsets = (subset for size in range(1, len(tangents)) for subset in itertools.combinations(tangents, size))
        likeliest = itertools.islice(subsets, MAX_ANTICIPATED)
        return [subset for subset in likeliest if feeds_absence_to_python(self.region, tangents, subset)]


def variants_of(trace: Trace) -> dict[Region, Variants]:
    return {region: Variants(trace, region) for region in trace.regions}


class StoredVariants(Variants):
    def __init__(self, trace: Trace, region: Region, read_more: Callable[[Variants], None] | None) -> None:
        """`read_more` adds the other variants, which most processes never need."""
        super().__init__(trace, region)
        self._read_more = read_more

    def complete(self) -> Variants:
        if self._read_more:
            self._read_more(self)
            self._read_more = None
        return self

    def tangent_shape(self, edge: Edge) -> Shape:
        if not (self.finals and edge in self.finals[0].tangents):
            self.complete()
        types: Any = (backward.tangents[edge] for backward in self.finals if edge in backward.tangents)
        return next((type.shape for type in types), ())

    def final(self, tangents: Types, wanted: set[Edge]) -> Backward:
        if not (self.finals and self.finals[0].serves(tangents, wanted)):
            self.complete()
        if found := next((backward for backward in self.finals if backward.serves(tangents, wanted)), None):
            return found
        for backward in sorted(self.finals, key=lambda backward: len(backward.tangents)):
            if _is_wider(backward, tangents, wanted) and all(map(evaluate, backward.conditions)):
                return narrowed(backward, tangents, wanted)
        raise Unsupported(_NOT_HELD.format(""))

    def differentiable(self, tangents: Types, need_grad: frozenset[Edge], wanted: set[Edge]) -> Differentiable:
        """It may take its tangents in another layout, and give more gradients."""
        self.complete()
        for held in sorted(self.differentiables, key=lambda held: (len(held.wanted), len(held.need_grad))):
            is_alike = held.tangents.keys() == tangents.keys() and held.need_grad >= need_grad
            if is_alike and _is_wider(held, tangents, wanted) and all(map(evaluate, held.trace.conditions)):
                return held
        raise Unsupported(_NOT_HELD.format(" under create_graph=True"))


def _is_wider(held: Backward | Differentiable, tangents: Types, wanted: set[Edge]) -> bool:
    def takes(traced: Any, given: Any) -> bool:
        return traced == given or (isinstance(given, TensorType) and traced and traced.is_dense)

    return held.wanted >= wanted and all(takes(held.tangents.get(edge), type) for edge, type in tangents.items())


def narrowed(backward: Backward, tangents: Types, wanted: Collection[Edge]) -> Backward:
    """The backward for tangents of other layouts, with some absent, or for fewer gradients."""
    origin, nodes, seeds = Origin(None, Phase.BACKWARD), [], {}
    for edge, type in tangents.items():
        (seed,) = seeds[edge] = backward.seeds[edge]
        if type != seed.type:
            seeds[edge] = [Value(type)]  # type: ignore[arg-type]
            nodes.append(Node(prims.COPY, (*seeds[edge],), (seed,), origin))
    absent = {seed for edge, (seed,) in backward.seeds.items() if edge not in tangents}
    nodes += _without(backward.graph.nodes, absent, {seed for (seed,) in backward.seeds.values()}, origin)
    pairs = zip(backward.gradients, backward.graph.outputs, strict=False)
    results = {edge: value for edge, value in pairs if edge in wanted and value not in absent}
    rest = backward.graph.outputs[len(backward.gradients) :]
    writes = (value for pair in zip(rest[::2], rest[1::2], strict=True) if pair[1] not in absent for value in pair)
    outputs = (*results.values(), *writes)
    live = live_nodes(nodes, outputs)
    graph = checked(Graph(tuple(free_values(live, outputs)), tuple(live), outputs))
    gradients = {edge: backward.gradients[edge] for edge in results}
    return replace(backward, graph=graph, tangents=tangents, seeds=seeds, gradients=gradients, wanted=frozenset(wanted))


def _without(nodes: Sequence[Node], absent: set[Value], carrying: set[Value], origin: Origin) -> list[Node]:
    """Adds to `absent` what only absent tangents feed. Where such a value meets a present one, it counts as zeros."""
    kept = _zeros([value for value in free_values(nodes) if value in absent], origin)
    for node in nodes:
        sources = [value for value in node.inputs if value in carrying]
        carrying.update(node.results if sources else ())
        is_absent = sources and absent.issuperset(sources)
        absent.update(node.results if is_absent else ())
        kept += _zeros(node.results, origin) if is_absent else [node]
    return kept


def _zeros(values: Sequence[Value], origin: Origin) -> list[Node]:
    nodes = []
    for value in values:
        memory = Value(value.type._replace(shape=(value.type.extent,), strides=(1,), sparse=False))
        nodes.append(Node(prims.COPY, (Scalar(0, value.type.dtype),), (memory,), origin))
        nodes.append(Node(prims.VIEW, (memory, 0), (value,), origin))
    return nodes
