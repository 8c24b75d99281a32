"""Records the backward of one region by running the autograd engine over the traced graph.

The traced graph is retained, so this can happen again whenever a call needs another variant: other tangents, other
layouts, fewer gradients, or `create_graph`. Each variant is then what eager would have run.
"""

import contextlib
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from foregrad import torch_private
from foregrad.capture.inputs import Edge, Input
from foregrad.capture.regions import Region
from foregrad.capture.subclasses import WrapperType, parts_of, shell_of
from foregrad.capture.tracer import Tracer
from foregrad.ir.graph import Graph, Phase, Value, free_values, live_nodes
from foregrad.ir.sizes import Formula, evaluate
from foregrad.ir.types import TensorType
from foregrad.ir.verify import checked

Types = Mapping[Edge, TensorType | WrapperType]


@dataclass(frozen=True, eq=False)
class Backward:
    graph: Graph  # returns the gradients' parts, then a pair for each input that it writes: it and its new value
    tangents: Types
    seeds: dict[Edge, list[Value]]  # the graph's inputs for each tangent
    gradients: Types  # by the exit that each goes to
    conditions: tuple[Formula, ...]
    wanted: frozenset[Edge]  # the exits that it was recorded for

    @property
    def all_seeds(self) -> list[Value]:
        return [value for seeds in self.seeds.values() for value in seeds]

    def serves(self, tangents: Types, wanted: set[Edge]) -> bool:
        is_alike = self.tangents == tangents and self.wanted >= wanted >= set(self.gradients)
        return is_alike and all(map(evaluate, self.conditions))


def densified(types: Types) -> Types:
    return {
        edge: own.densified()
        if isinstance(own, TensorType)
        else own._replace(parts=tuple(map(TensorType.densified, own.parts)))
        for edge, own in types.items()
    }


class _Finished(Exception):
    """Stops the engine before it goes on to nodes outside the region."""


def record_backward(
    tracer: Tracer,
    region: Region,
    tangents: Types,
    wanted: Collection[Edge],
    outputs: Collection[Any],
) -> Backward:
    """`outputs` are the storages that the caller holds."""
    memory = tracer.memory
    with torch.inference_mode(False), tracer.recording(Phase.BACKWARD) as nodes, memory.undoing_writes():
        seeds = {edge: tracer.add_tangent(edge, type) for edge, type in tangents.items()}
        gradients = run_engine(tracer, region, seeds, wanted, create_graph=False)
        results: dict[int, Value] = {}  # one tensor here is one tensor at run time
        parts = (part for tensor in gradients.values() for part in parts_of(tensor))
        values = [results.setdefault(id(part), memory.read(part)) for part in parts]
        types = {edge: _type(tensor, results) for edge, tensor in gradients.items()}
        for storage, before in memory.overwritten.items():
            owner = tracer.input_at.get(storage)
            if owner and owner in tracer.inputs and before is owner.live:
                owner.written_in_backward = True
                values += [before, memory.read(owner.tensor)]
            elif owner or storage in outputs:
                raise tracer.refuse("overwrites an output, or an input that the forward changed, in the backward.")
    live = live_nodes(nodes, values)
    graph = checked(Graph(tuple(free_values(live, values)), tuple(live), tuple(values)))
    taken = {edge: [added.value for added in (*seed.parts, seed)] for edge, seed in seeds.items()}
    return Backward(graph, tangents, taken, types, tuple(tracer.conditions), frozenset(wanted))


def _type(gradient: Tensor, values: Mapping[int, Value]) -> TensorType | WrapperType:
    shell, types = shell_of(gradient), tuple(values[id(part)].type for part in parts_of(gradient))
    return WrapperType(shell, types) if shell else types[0]


def run_engine(
    tracer: Tracer, region: Region, seeds: Mapping[Edge, Input], wanted: Collection[Edge], create_graph: bool
) -> dict[Edge, Tensor]:
    """The gradient at each wanted exit that gets one. Hooks take them off the edges as they leave the region."""
    gradients: dict[Edge, Tensor] = {}

    def collect(edge: Edge, gradient: Tensor) -> None:
        if edge in wanted:
            gradients[edge] = gradients[edge] + gradient if edge in gradients else gradient

    def after(node: Any, computed: tuple[Tensor | None, ...], received: Any) -> tuple[Tensor | None, ...]:
        passed = list(computed)
        for position, edge in enumerate(region.nodes[node]):
            if edge and edge in region.exits and (gradient := computed[position]) is not None:
                collect(edge, gradient)
                passed[position] = None
        pending.discard(node)
        if not pending:
            raise _Finished
        return tuple(passed)

    pending = _nodes_to_run(region, [edge for edge in seeds if edge not in region.exits], wanted)
    roots = [edge for edge in seeds if edge not in region.exits and edge.node in pending]
    with contextlib.ExitStack() as stack, torch_private.no_autocast(), torch.set_grad_enabled(create_graph):
        for edge in seeds.keys() & region.exits.keys():
            collect(edge, seeds[edge].tensor)
        for node in pending:
            stack.callback(node.register_hook(functools.partial(after, node)).remove)
        stack.callback(setattr, tracer, "is_wanted", tracer.is_wanted)
        # The engine may pass through other regions on its way to an exit. Their effects are not this one's.
        others = [other.nodes for other in tracer.regions if other is not region]
        tracer.is_wanted = lambda: not any(torch_private.current_node() in nodes for nodes in others)
        stack.enter_context(torch.autograd.set_detect_anomaly(False))  # it would look for NaN in placeholders
        stack.enter_context(contextlib.suppress(_Finished))
        if roots:
            torch.autograd.grad(
                [GradientEdge(*edge) for edge in roots],
                [GradientEdge(*edge) for edge in wanted],
                [seeds[edge].tensor for edge in roots],
                retain_graph=True,
                create_graph=create_graph,
                allow_unused=True,
            )
    return {edge: gradients[edge] for edge in region.exits if edge in gradients}


def _nodes_to_run(region: Region, roots: list[Edge], wanted: Collection[Edge]) -> set[Any]:
    """Those on a path from a root to a wanted exit."""
    useful: set[Any] = set()
    for node, edges in region.nodes.items():
        if any(edge and (edge in wanted if edge in region.exits else edge.node in useful) for edge in edges):
            useful.add(node)
    reached = {edge.node for edge in roots}
    for node, edges in reversed(region.nodes.items()):
        if node in reached:
            reached.update(edge.node for edge in edges if edge and edge not in region.exits)
    return useful & reached
