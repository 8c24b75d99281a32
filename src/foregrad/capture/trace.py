"""A trace: the pure forward graph of one call, its metadata, and the backward of each of its regions."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_private
from foregrad.capture.backward import Backward, record_backward, run_engine
from foregrad.capture.inputs import Edge, Input, edge_of
from foregrad.capture.memory import Storage
from foregrad.capture.metadata import Describer, InputInfo, OutputInfo
from foregrad.capture.placeholder import Placeholder
from foregrad.capture.regions import Region, find_regions, is_leaf
from foregrad.capture.tracer import Tracer, run_traced
from foregrad.errors import Unsupported
from foregrad.ir.graph import Graph, Node, Phase, Source, Value, free_values, live_nodes
from foregrad.ir.types import TensorType
from foregrad.ir.verify import checked


@dataclass(frozen=True)
class Trace:
    tracer: Tracer
    grad_enabled: bool  # when it is called
    forward: Graph  # returns the memory of the outputs, and the new contents of inputs
    inputs: tuple[InputInfo, ...]
    outputs: tuple[OutputInfo, ...]
    tensors: tuple[OutputInfo, ...]  # the outputs, and all that they or changed inputs are rebuilt from
    regions: tuple[Region, ...]
    backwards: Mapping[Region, tuple[Mapping[Edge, TensorType], Backward]]  # with every tangent present
    real_edges: Mapping[Edge, Input]  # a custom Function that is given a real tensor links to its real history
    storages: Collection[Storage]  # of the outputs
    keepalive: Any  # the placeholders that own the traced autograd graph

    def backward(self, region: Region, tangents: Mapping[Edge, TensorType], wanted: Collection[Edge]) -> Backward:
        with torch.inference_mode(False):
            return record_backward(self.tracer, region, tangents, wanted, self.storages)

    def differentiable_backward(
        self, region: Region, tangents: Mapping[Edge, tuple[TensorType, bool]], wanted: Collection[Edge]
    ) -> tuple["Trace", tuple[Edge, ...]]:
        """A region's backward under `create_graph`, as a trace of its own whose inputs are the tangents. Its graphs
        also read values of this one. Also gives the exit that each of its outputs goes to."""
        tracer, memory = self.tracer, self.tracer.memory
        with torch.enable_grad(), tracer.recording(Phase.BACKWARD) as nodes, memory.undoing_writes():
            seeds = {
                edge: tracer.add_input(type, 0, needs_grad, False) for edge, (type, needs_grad) in tangents.items()
            }
            older = {node for earlier in tracer.regions for node in earlier.nodes}
            gradients = run_engine(tracer, region, seeds, wanted, create_graph=True)
            if memory.overwritten:
                raise tracer.refuse("overwrites a tensor of the forward in a backward that is itself differentiated.")
            results = [
                tensor.clone() if memory.storage(tensor).recording < memory.recording else tensor
                for tensor in gradients.values()
            ]
            described = _Described(tracer, list(seeds.values()), results, True)
        boundary = {edge for earlier in tracer.regions for edge in earlier.exits} | {
            added.edge for added in tracer.inputs
        }
        return _finish(tracer, nodes, described, lambda edge: edge.node in older or edge in boundary), tuple(gradients)


def trace(tracer: Tracer, function: Callable[[], Sequence[Tensor]], caller: Source | None) -> Trace:
    """The function gets its inputs from `tracer.lift`, or uses real tensors under `Lifting`."""
    grad_enabled, first_node = torch.is_grad_enabled(), torch_private.next_sequence_number()
    # In inference mode tensors have no version counter, and operators arrive whole. No gradient is recorded either way.
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled), tracer.recording(Phase.FORWARD) as nodes:
        with torch_private.marked_as_compiling():
            results = run_traced(function, caller)
        tracer.source, tracer.leaves_grad_enabled = caller, torch.is_grad_enabled()
        results = [tensor if type(tensor) is Placeholder else tracer.lift(tensor) for tensor in results]
        described = _Described(tracer, tracer.inputs, results, grad_enabled)
    for info in described.inputs:
        if info.data and not (info.history or info.restrides or info.rebound):
            # From here on the caller's tensor holds the new contents, so a backward reads them there, as eager's does.
            info.input.live = info.input.storage.root = Value(info.input.value.type)
    with torch.inference_mode(False):
        return _finish(tracer, nodes, described, lambda edge: torch_private.sequence_number(edge.node) < first_node)


class _Described:
    def __init__(self, tracer: Tracer, inputs: list[Input], results: Sequence[Tensor], grad_enabled: bool) -> None:
        self.grad_enabled = grad_enabled
        describer = Describer(tracer, inputs, results)
        self.added = inputs
        self.inputs = [describer.input(added) for added in inputs]
        self.outputs = [describer.output(tensor) for tensor in results]
        self.tensors = [info for _, info in describer.known.values()]
        self.tensors += [part for info in self.inputs for part in (info.rebound, info.history) if part]
        self.storages, self.keepalive = describer.storages, describer.known


def _finish(tracer: Tracer, nodes: list[Node], described: _Described, is_older: Callable[[Edge], bool]) -> Trace:
    direct = [info.edge for info in described.tensors if info.place and info.edge and not is_leaf(info.edge)]
    carried = {info.edge for info in described.tensors if info.view}
    carried |= {edge for info in described.inputs for edge in (info.input.edge, None if info.history else info.edge)}
    if any(edge in carried or is_older(edge) for edge in direct):
        raise tracer.refuse("returns a tensor that shares its history with another.")
    regions = find_regions(direct, lambda edge: edge in carried or is_older(edge))
    tracer.regions += regions
    is_first = described.added is tracer.inputs
    real_edges = _real_edges(tracer, regions, carried, is_older) if is_first else {}
    backwards = _record_backwards(tracer, regions, described, may_fail=not is_first)
    inputs = [
        *described.inputs,
        *(InputInfo(late, edge=late.edge) for late in described.added[len(described.inputs) :]),
    ]
    given = [info.input.value for info in inputs]
    roots = [info.place[0] for info in described.tensors if info.place] + [info.data for info in inputs if info.data]
    outputs = tuple(dict.fromkeys(root for root in roots if root not in set(given)))
    read_later = [value for _, backward in backwards.values() for value in backward.graph.inputs]
    live = live_nodes(nodes, (*outputs, *read_later))
    forward = checked(Graph(tuple(dict.fromkeys([*given, *free_values(live, outputs)])), tuple(live), outputs))
    return Trace(
        tracer,
        described.grad_enabled,
        forward,
        tuple(inputs),
        tuple(described.outputs),
        tuple(described.tensors),
        tuple(regions),
        backwards,
        real_edges,
        described.storages,
        described.keepalive,
    )


def _real_edges(
    tracer: Tracer, regions: list[Region], carried: Collection[Edge | None], is_older: Callable[[Edge], bool]
) -> dict[Edge, Input]:
    found = {}
    for edge in {edge for region in regions for edge in region.exits if edge not in carried}:
        if is_leaf(edge) and type(edge.node.variable) is not Placeholder:
            real = edge.node.variable
        elif not is_leaf(edge) and is_older(edge):
            real = next((real for real in tracer.reals or () if real.grad_fn and edge_of(real) == edge), None)
        else:
            continue
        if real is None or torch_private.has_hooks(real) or not (owner := tracer.input_of(tracer.lift(real))):
            raise tracer.refuse("gives a custom Function a tensor with hooks or history that is not an argument.")
        found[edge] = owner
    return found


def _record_backwards(
    tracer: Tracer, regions: list[Region], described: _Described, may_fail: bool
) -> dict[Region, tuple[Mapping[Edge, TensorType], Backward]]:
    """Consumers go first, since the gradients that they pass on are the likeliest tangents of their producers."""
    likely = {info.edge: info.type.densified() for info in described.tensors if info.place and info.edge}
    backwards: dict[Region, tuple[Mapping[Edge, TensorType], Backward]] = {}
    for region in reversed(regions):
        tangents = {
            edge: type for edge, type in likely.items() if edge.node in region.nodes and edge not in region.exits
        }
        try:
            backward = record_backward(tracer, region, tangents, region.exits, described.storages)
        except Unsupported:
            if may_fail:  # as in eager, a missing second derivative is an error only once it is needed
                continue
            raise
        backwards[region] = tangents, backward
        likely |= {edge: value.type for edge, value in zip(backward.exits, backward.graph.outputs, strict=False)}
    return backwards
