"""A trace: the pure forward graph of one call, its metadata, and the backward of each of its regions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture import collectives, rng
from foregrad.capture.accumulation import without_spent_history
from foregrad.capture.backward import (
    Backward,
    Types,
    densified,
    record_backward,
    recording_backward,
    run_engine,
    unrecorded_backward,
)
from foregrad.capture.control_flow import generic_associative_scan
from foregrad.capture.describe import describe
from foregrad.capture.inputs import Edge, Input, edge_of, has_other_attributes, is_traced
from foregrad.capture.interrupts import interruptible
from foregrad.capture.lifting import new_checkpoint
from foregrad.capture.lines import run_traced
from foregrad.capture.metadata import InputInfo, Metadata
from foregrad.capture.regions import Region, find_regions, in_eager_order, is_leaf, walk
from foregrad.capture.saves import checkpoints_of
from foregrad.capture.subclasses import parts_of
from foregrad.capture.symbols import Symbols
from foregrad.capture.tracer import Tracer
from foregrad.capture.views import check_history
from foregrad.errors import EagerOnly, Unsupported, at_line
from foregrad.ir.graph import Graph, Node, Phase, Source, Value, free_values
from foregrad.ir.sizes import Formula
from foregrad.ir.types import TensorType
from foregrad.ir.verify import checked
from foregrad.passes.failures import with_unused_checks
from foregrad.torch_compat.detours import ASSOCIATIVE_SCAN, NEW_CHECKPOINT

_OVERWRITES = "overwrites, in a backward that is itself differentiated, a tensor that the second derivative needs."


class Handover(NamedTuple):
    """The receiver's likeliest backward begins with the sender's. See handover.py."""

    sender: Region
    receiver: Region
    edge: Edge  # between them
    type: TensorType  # of its gradient


@dataclass(frozen=True)
class Trace:
    tracer: Tracer | None  # None if it was read from a file
    symbols: Symbols
    grad_enabled: tuple[bool, bool]  # when it is called, and when it returns
    forward: Graph  # returns the memory of the outputs, and the new contents of inputs
    metadata: Metadata
    regions: Sequence[Region]
    backwards: Mapping[Region, Backward]  # with every tangent present
    real_edges: Mapping[Edge, Input]  # a custom Function that is given a real tensor links to its real history
    input_edges: Collection[Edge | None]  # those of the function's own inputs, even if this is one of its backwards
    conditions: tuple[Formula, ...]  # to be checked before it is called
    lower_regions: Sequence[Region] = ()  # if it is a backward, those of the traces that it was derived from
    # The results whose history a backward inside the function has used up, and the inputs that each one led to.
    spent: Mapping[int, Sequence[int]] = field(default_factory=dict)
    handover: Handover | None = None

    @property
    def first_line(self) -> Source | None:
        return next(filter(None, (node.origin.source for node in self.forward.nodes)), None)


class Division(Enum):
    """How the backward is cut into regions."""

    FINE = auto()
    COARSE = auto()  # not at all, unless one output feeds another, or a hook or a node further back could tell
    NONE = auto()


@interruptible()
def trace(
    tracer: Tracer, function: Callable[[], Sequence[Tensor]], caller: Source | None, division: Division = Division.FINE
) -> Trace:
    """The function gets its inputs from `tracer.lift`, or uses real tensors under `Lifting`."""
    grad_enabled, first_node = torch.is_grad_enabled(), torch_compat.next_sequence_number()

    tracer.detours |= {ASSOCIATIVE_SCAN: generic_associative_scan, NEW_CHECKPOINT: new_checkpoint}
    tracer.detours |= collectives.recorded_by(tracer)

    def is_older(edge: Edge) -> bool:
        return torch_compat.sequence_number(edge.node) < first_node

    # In inference mode tensors have no version counter, and operators arrive whole. No gradient is recorded either way.
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        with tracer.recording(Phase.FORWARD) as nodes:
            results = run_traced(function, caller)
            tracer.source, modes = caller, (grad_enabled, torch.is_grad_enabled())
            results = [tensor if is_traced(tensor) else tracer.lift(tensor) for tensor in results]
            for tensor in results:  # first, since asking for a view's history works it out again
                check_history(tracer, tensor)
            _check_attributes(tracer, results)
            results, spent = without_spent_history(tracer, results)
            if tracer.for_fx:
                tracer.results = [[*map(tracer.values, tracer.placeholders(parts_of(tensor)))] for tensor in results]
            metadata = describe(tracer, tracer.inputs, results)
        assumed = tracer.conditions
        for info in metadata.inputs:
            if info.data and not (info.history or info.restrides):
                # The caller's tensor now holds the new contents, so a backward reads them there, as eager's does.
                info.input.live = info.input.storage.root = Value(info.input.value.type)
        regions = _regions(tracer, metadata, is_older, division)
        for checkpoint in checkpoints_of(node for region in regions for node in region.nodes):
            torch_compat.allow_replays(checkpoint)
        real_edges = _real_edges(tracer, regions, is_older)
        regions, backwards = _with_backwards(tracer, regions, metadata, may_fail=False)
    if tracer.rng.has_leaked(tracer.lifted):
        raise Unsupported(at_line(caller, rng.PROBLEM, rng.REMEDY))
    met_later = (InputInfo(added, edge=added.edge) for added in tracer.inputs[len(metadata.inputs) :])
    metadata = replace(metadata, inputs=(*metadata.inputs, *met_later))
    conditions = tuple(item for item in _conditions(assumed, backwards) if not tracer.symbols.depends_on_data(item))
    forward, edges = _forward(nodes, metadata, backwards), [added.edge for added in tracer.inputs]
    parts = forward, metadata, regions, backwards, real_edges, edges, conditions
    return Trace(tracer, tracer.symbols, modes, *parts, spent=spent)


def _check_attributes(tracer: Tracer, results: Sequence[Tensor]) -> None:
    """Those that no graph carries."""
    if any(map(has_other_attributes, tracer.inputs)):
        raise tracer.refuse("assigns to an attribute of a subclass among its inputs.", "Return a new one.", EagerOnly)
    made = (tensor for tensor in results if not tracer.input_of(tensor))
    if any((tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None for tensor in made):
        raise tracer.refuse(
            "returns or stores a new tensor that has a .grad.", "Return that gradient too, and detach it."
        )


def trace_backward(
    parent: Trace, region: Region, tangents: Types, need_grad: Collection[Edge], wanted: Collection[Edge]
) -> tuple[Trace, tuple[Edge, ...], tuple[tuple[Value, bool], ...]]:
    """A region's backward under `create_graph`, as a trace of its own, and where each of its outputs goes: to an exit,
    or into an input, whose version advances or not.

    Its inputs are the tangents. Its graphs also read values of the trace that the region belongs to.
    """
    tracer = parent.tracer
    assert tracer
    memory, edges = tracer.memory, [added.edge for added in tracer.inputs]
    # Not those of another variant. A node that only a saved tensor leads to belongs to each one that reaches it.
    lower = (*parent.lower_regions, *parent.regions)
    older_nodes = {node for known in lower for node in known.nodes}
    older_edges = {edge for known in lower for edge in known.exits}
    older_edges.update(filter(None, edges))
    with torch.enable_grad(), recording_backward(tracer, ()) as (nodes, writes):
        seeds = {edge: tracer.add_tangent(edge, type, edge in need_grad) for edge, type in tangents.items()}
        gradients = run_engine(tracer, region, seeds, wanted, create_graph=True)
        written = writes()
        if len(written) < len(memory.overwritten):
            raise tracer.refuse(_OVERWRITES)
        results = [
            tensor.clone() if memory.storage(parts_of(tensor)[0]).recording < memory.recording else tensor
            for tensor in gradients.values()
        ]
        results += [owner.tensor.detach().clone() for owner in written]
        metadata = describe(tracer, [added for seed in seeds.values() for added in (*seed.parts, seed)], results)
    assumed = tracer.conditions
    regions = _regions(tracer, metadata, lambda edge: edge.node in older_nodes or edge in older_edges, Division.FINE)
    # As in eager, a second derivative that does not exist is an error only once it is needed.
    regions, backwards = _with_backwards(tracer, regions, metadata, may_fail=True)
    for second in backwards.values() if written else ():
        needed = set(free_values(second.graph.nodes)).difference(second.shapes_only)
        if any(owner.live in needed for owner in written):
            raise tracer.refuse(_OVERWRITES)
    forward, conditions = _forward(nodes, metadata, backwards), _conditions(assumed, backwards)
    traced = Trace(
        tracer, tracer.symbols, (True, True), forward, metadata, regions, backwards, {}, edges, conditions, lower
    )
    return traced, tuple(gradients), tuple((owner.live, bumps) for owner, bumps in written.items())


def _conditions(assumed: Iterable[Formula], backwards: Mapping[Region, Backward]) -> tuple[Formula, ...]:
    """The backwards' count too, since what is saved was chosen for them."""
    return tuple(dict.fromkeys([*assumed, *(item for backward in backwards.values() for item in backward.conditions)]))


def _regions(tracer: Tracer, metadata: Metadata, is_older: Callable[[Edge], bool], division: Division) -> list[Region]:
    """They hold all history but what the run time gets from inputs, or by repeating views and restrides."""
    made_elsewhere = {info.edge for info in metadata.tensors if info.view and division is not Division.NONE}
    for change in metadata.inputs:
        made_elsewhere |= {change.input.edge, None if change.history else change.edge}

    def stops(edge: Edge) -> bool:
        return edge in made_elsewhere or is_older(edge)

    outputs = [info.edge for info in metadata.tensors if info.owns_history and info.edge and not is_leaf(info.edge)]
    if any(map(stops, outputs)):
        raise tracer.refuse("returns a tensor that shares its history with another.")
    regions = find_regions(outputs, stops)
    visible = {info.edge for info in metadata.tensors if not (info.input and info.edge == info.input.edge)}
    feeds = any(not visible.isdisjoint(region.exits) for region in regions)
    may_merge = division is Division.COARSE and len(regions) > 1 and not (feeds or _parts_history(outputs, stops))
    if (division is Division.NONE and len(regions) > 1) or (may_merge and _rely_on_no_hooks(tracer)):
        regions = find_regions(outputs, stops, as_one=True)
    return _adopted(tracer, regions)


def _adopted(tracer: Tracer, regions: list[Region]) -> list[Region]:
    if sum(not tracer.undivided.isdisjoint(region.nodes) for region in regions) > 1:
        raise tracer.refuse("returns what one module of FSDP2 gives to another.", "Compile each block on its own.")
    tracer.regions += regions
    return regions


def _parts_history(outputs: Sequence[Edge], stops: Callable[[Edge], bool]) -> bool:
    """Whether only some outputs depend on a tensor with a history, which one node for all of them would always run."""
    reached = [{edge for edge in walk([output], stops)[1] if not is_leaf(edge)} for output in outputs]
    return any(edges != reached[0] for edges in reached)


def _rely_on_no_hooks(tracer: Tracer) -> bool:
    """One node for all outputs would call a hook with None, where only an unused output depends on its tensor."""
    inputs = {added: real for added, real in zip(tracer.inputs, tracer.reals or (), strict=False) if added.edge}
    if any(map(torch_compat.hooks_of, inputs.values())):
        return False
    for added in inputs:
        added.hooks = ()
    return True


def _real_edges(tracer: Tracer, regions: list[Region], is_older: Callable[[Edge], bool]) -> dict[Edge, Input]:
    found = {}
    for edge in (edge for region in regions for edge in region.exits):
        if is_leaf(edge) and not is_traced(edge.node.variable):
            real = edge.node.variable
        elif not is_leaf(edge) and is_older(edge):
            real = next((real for real in tracer.reals or () if real.grad_fn and edge_of(real) == edge), None)
        else:
            continue
        if real is None or torch_compat.has_hooks(real) or not (owner := tracer.input_of(tracer.lift(real))):
            raise tracer.refuse(
                "gives a custom Function a tensor from its closure that has hooks, or that the Function does not use.",
                "Pass that tensor as an argument.",
            )
        found[edge] = owner
    return found


def _with_backwards(
    tracer: Tracer, regions: list[Region], metadata: Metadata, may_fail: bool
) -> tuple[list[Region], dict[Region, Backward]]:
    """Collectives keep eager's order, since another rank may run eagerly. Only recording shows which nodes have any."""
    backwards = _record_backwards(tracer, regions, metadata, may_fail)
    if (pieces := in_eager_order(regions, tracer.communicating)) is regions:
        return regions, backwards
    del tracer.regions[-len(regions) :]
    return _adopted(tracer, pieces), _record_backwards(tracer, pieces, metadata, may_fail)


def _record_backwards(
    tracer: Tracer, regions: list[Region], metadata: Metadata, may_fail: bool
) -> dict[Region, Backward]:
    """Consumers go first, since the gradients that they pass on are the likeliest tangents of their producers."""
    likely = {info.edge: info.likely_tangent for info in metadata.tensors if info.edge and info.owns_history}
    backwards = {}
    for region in reversed(regions):
        tangents = {edge: type for edge, type in likely.items() if region.contains(edge)}
        try:
            backward = backwards[region] = record_backward(tracer, region, tangents, region.exits, metadata.storages)
        except Unsupported:
            if not may_fail and tracer.freed.isdisjoint(region.nodes):  # through freed nodes eager raises too
                raise
            backward = backwards[region] = unrecorded_backward(tracer, region)
        # An FX graph is not recorded again, so it must take a layout that any tangent can be copied into.
        likely |= densified(backward.gradients) if tracer.for_fx else backward.gradients
    writers = {region: writer for region, writer in backwards.items() if writer.written}
    writes = [
        (value, hook)
        for region, writer in writers.items()
        for hook in checkpoints_of(region.nodes)
        for value in writer.written
    ]
    if len(set(writes)) < len(writes):  # each region would replay the checkpoint, and eager does that once
        raise tracer.refuse("updates a buffer in a checkpoint that leads to several of the function's outputs.")
    repeating = checkpoints_of([*tracer.repeats.triggers, *tracer.communicating])
    shared = [hook for region in regions for hook in checkpoints_of(region.nodes) & repeating] if repeating else []
    if len(set(shared)) < len(shared):
        raise tracer.refuse("calls a custom operator or a collective in a checkpoint that leads to several outputs.")
    return backwards


def _forward(nodes: list[Node], metadata: Metadata, backwards: Mapping[Region, Backward]) -> Graph:
    given = dict.fromkeys(info.input.value for info in metadata.inputs)
    roots = [info.place[0] for info in metadata.tensors if info.place]
    roots += [info.data for info in metadata.inputs if info.data]
    outputs = tuple(dict.fromkeys(root for root in roots if root not in given))
    saved = (value for backward in backwards.values() for value in backward.graph.inputs)
    live = with_unused_checks(nodes, (*outputs, *saved))
    return checked(Graph(tuple(given | dict.fromkeys(free_values(live, outputs))), tuple(live), outputs))
