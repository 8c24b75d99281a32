"""Records the backward of one region by running the autograd engine over the traced graph.

The traced graph is retained, so this can happen again whenever a call needs another variant: other tangents, other
layouts, fewer gradients, or `create_graph`. Each variant is then what eager would have run.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from foregrad import torch_compat
from foregrad.capture.contexts import keeping_contexts
from foregrad.capture.inputs import Edge, Input
from foregrad.capture.regions import Region
from foregrad.capture.saves import saves_of
from foregrad.capture.subclasses import WrapperType, parts_of, shell_of
from foregrad.capture.tracer import Tracer
from foregrad.errors import EagerOnly
from foregrad.ir.graph import Graph, Node, Phase, Value, free_values, live_nodes
from foregrad.ir.sizes import Formula, evaluate
from foregrad.ir.types import TensorType
from foregrad.ir.verify import checked

Types = Mapping[Edge, TensorType | WrapperType]


@dataclass(frozen=True, eq=False)
class Backward:
    # It takes all that eager keeps for the nodes that it runs, read or not, and the tangents. It returns the gradients'
    # parts, then a pair for each input that it writes: it and its new value.
    graph: Graph
    tangents: Types
    seeds: dict[Edge, list[Value]]  # the graph's inputs for each tangent
    gradients: Types  # by the exit that each goes to
    conditions: tuple[Formula, ...]
    wanted: frozenset[Edge]  # the exits that it was recorded for
    shapes_only: tuple[Value, ...] = ()  # as in `Saves`
    unchecked: tuple[Value, ...] = ()
    as_objects: tuple[Value, ...] = ()
    as_both: tuple[Value, ...] = ()
    quiet: tuple[Value, ...] = ()  # the inputs that it writes without advancing their versions

    @property
    def written(self) -> tuple[Value, ...]:
        return self.graph.outputs[sum(len(getattr(type, "parts", [type])) for type in self.gradients.values()) :: 2]

    @property
    def all_seeds(self) -> list[Value]:
        return [value for seeds in self.seeds.values() for value in seeds]

    def serves(self, tangents: Types, wanted: set[Edge]) -> bool:
        is_alike = self.tangents == tangents and self.wanted >= wanted >= set(self.gradients)
        return is_alike and all(map(evaluate, self.conditions))


def densified(types: Types) -> Types:
    return {
        edge: kind.densified()
        if isinstance(kind, TensorType)
        else kind._replace(parts=tuple(map(TensorType.densified, kind.parts)))
        for edge, kind in types.items()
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
    with torch.inference_mode(False), recording_backward(tracer, outputs) as (nodes, writes):
        seeds = {edge: tracer.add_tangent(edge, type) for edge, type in tangents.items()}
        gradients = run_engine(tracer, region, seeds, wanted, create_graph=False)
        results: dict[int, Value] = {}  # one tensor here is one tensor at run time
        parts = (part for tensor in gradients.values() for part in parts_of(tensor))
        values = [results.setdefault(id(part), memory.read(part)) for part in parts]
        types = {edge: _type(tensor, results) for edge, tensor in gradients.items()}
        written = writes()
        overwritten = {*memory.overwritten.values()}.difference(owner.live for owner in written)
        values += [value for owner in written for value in (owner.live, memory.read(owner.tensor))]
    live = live_nodes(nodes, values)
    saves = saves_of(tracer, nodes_to_run(region, seeds, wanted), nodes, [owner.live for owner in written])
    if tracer.reals is not None and not overwritten.isdisjoint(saves.unchecked):  # a retained backward would see that
        raise tracer.refuse("overwrites a tensor on its ctx, in its backward.", "Use save_for_backward.", EagerOnly)
    taken = {edge: [added.value for added in (*seed.parts, seed)] for edge, seed in seeds.items()}
    graph = checked(Graph((*dict.fromkeys([*free_values(live, values), *saves.values]),), (*live,), (*values,)))
    quiet = tuple(owner.live for owner, bumps in written.items() if not bumps)
    conditions = tuple(tracer.conditions)
    return Backward(graph, tangents, taken, types, conditions, frozenset(wanted), *saves[1:], quiet)


def unrecorded_backward(tracer: Tracer, region: Region) -> Backward:
    """It serves no call, and keeps what a backward that avoids the nodes without a derivative would read."""
    saves = saves_of(tracer, region.nodes)
    return Backward(Graph(saves.values, (), ()), {}, {}, {}, (), frozenset(), *saves[1:])


@contextlib.contextmanager
def recording_backward(
    tracer: Tracer, outputs: Collection[Any]
) -> Iterator[tuple[list[Node], Callable[[], dict[Input, bool]]]]:
    """Gives the nodes, and a function that lists the inputs written so far, with whether each one's version advanced.

    A checkpoint's replay or a hook may use real tensors. Neither their versions nor autocast's cache show it later.
    """
    memory = tracer.memory
    reals = {id(tracer.lifted.get(id(real))): real for real in tracer.reals or tracer.reached.values()}
    watched = (*reals.values(), *(added.tensor for added in tracer.inputs))
    versions = {id(tensor): torch_compat.version_of(tensor) for tensor in watched}
    bumped: list[Tensor] = []

    def writes() -> dict[Input, bool]:
        written = {}
        for storage, before in memory.overwritten.items():
            owner = tracer.input_at.get(storage)
            if owner and owner in tracer.inputs and before is owner.live:
                owner.written_in_backward, real = True, reals.get(id(owner.tensor))
                changed = [holder for holder in (owner.tensor, real) if holder is not None and has_changed(holder)]
                written[owner] = bool(changed)
                bumped.extend(holder for holder in changed if holder is not owner.tensor)
            elif owner or storage in outputs:
                raise tracer.refuse("overwrites an output, or an input that the forward changed, in the backward.")
        return written

    def has_changed(tensor: Tensor) -> bool:
        return torch_compat.version_of(tensor) != versions.get(id(tensor))

    torch.clear_autocast_cache()
    try:
        with tracer.recording(Phase.BACKWARD) as nodes, memory.undoing_writes():
            yield nodes, writes
    finally:
        torch.clear_autocast_cache()
        for real in bumped:
            torch_compat.set_version(real, versions[id(real)])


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

    def engine() -> None:
        with contextlib.suppress(_Finished):
            torch.autograd.grad(
                [GradientEdge(*edge) for edge in roots],
                [GradientEdge(*edge) for edge in wanted],
                [seeds[edge].tensor for edge in roots],
                retain_graph=True,
                create_graph=create_graph,
                allow_unused=True,
            )

    pending = set(nodes_to_run(region, seeds, wanted))
    roots = [edge for edge in seeds if edge not in region.exits and edge.node in pending]
    with contextlib.ExitStack() as stack, torch_compat.no_autocast(), torch.set_grad_enabled(create_graph):
        stack.enter_context(keeping_contexts(tracer, [*pending]))
        for edge in seeds.keys() & region.exits.keys():
            collect(edge, seeds[edge].tensor)
        for node in pending:
            stack.callback(node.register_hook(functools.partial(after, node)).remove)
        stack.callback(setattr, tracer, "is_wanted", tracer.is_wanted)
        # The engine may pass through other regions on its way to an exit. Their effects are not this one's.
        others = {node for other in tracer.regions if other is not region for node in other.nodes} - region.nodes.keys()
        tracer.is_wanted = lambda: torch_compat.current_node() not in others
        stack.enter_context(torch_compat.without_backward(others))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))  # it would look for NaN in placeholders
        if roots and tracer.python:
            tracer.python.record(engine)
        elif roots:
            engine()
    return {edge: gradients[edge] for edge in region.exits if edge in gradients}


def feeds_absence_to_python(region: Region, expected: Iterable[Edge], present: Iterable[Edge]) -> bool:
    """Whether a custom Function gets only some of the tangents that it would with all of `expected`. Its backward need
    not be linear in them, so pruning what only the others feed would be a guess."""

    def arriving(seeds: Iterable[Edge]) -> set[Edge | None]:
        seeds = [*seeds]
        return {*seeds, *(edge for node in nodes_to_run(region, seeds, region.exits) for edge in region.nodes[node])}

    given = arriving(present)
    running = {edge.node for edge in given if edge and region.contains(edge) and torch_compat.is_python_node(edge.node)}
    return any(edge and edge.node in running for edge in arriving(expected) - given)


def nodes_to_run(
    region: Region, seeds: Iterable[Edge], wanted: Collection[Edge], avoided: Collection[Any] = ()
) -> list[Any]:
    """Those on a path from a seed to a wanted exit, producers first."""
    useful: set[Any] = set()
    for node, edges in region.nodes.items():
        if any(edge and (edge in wanted if edge in region.exits else edge.node in useful) for edge in edges):
            useful.update([node] * (node not in avoided))
    reached = {edge.node for edge in seeds if edge not in region.exits}
    for node, edges in reversed(region.nodes.items()):
        if node in reached and node in useful:
            reached.update(edge.node for edge in edges if edge and edge not in region.exits)
    return [node for node in region.nodes if node in useful and node in reached]
