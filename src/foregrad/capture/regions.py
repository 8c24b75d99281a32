"""Divides the traced autograd graph into regions, each of which becomes one autograd node at run time.

Two traced nodes share a region when the same outputs depend on them. So backward from some of the outputs runs, frees
and calls hooks on just what eager would, and an output that feeds another has a gradient of its own.
"""

import bisect
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from foregrad import torch_compat
from foregrad.capture.inputs import Edge


@dataclass(eq=False)
class Region:
    nodes: dict[Any, list[Edge | None]] = field(default_factory=dict)  # with the edges that leave each; producers first
    exits: dict[Edge, int] = field(default_factory=dict)  # edges that leave the region, numbered

    def contains(self, edge: Edge) -> bool:
        return edge.node in self.nodes and edge not in self.exits


class StoredNode:
    """Stands for an autograd node in a trace that was read from a file."""


class StoredLeaf(StoredNode):
    pass


def edges_from(node: Any) -> list[Edge | None]:
    return [None if target is None else Edge(target, index) for target, index in node.next_functions]


def walk(roots: Iterable[Edge], stops: Callable[[Edge], bool]) -> tuple[dict[Any, list[Edge | None]], set[Edge]]:
    """The nodes behind `roots`, producers first, and the edges at which the walk stopped. Leaves always stop it."""
    finished: dict[Any, list[Edge | None]] = {}
    started: dict[Any, list[Edge | None]] = {}
    stopped: set[Edge] = set()
    stack: list[tuple[Edge, bool]] = [(root, False) for root in roots]
    while stack:
        edge, is_done = stack.pop()
        if is_done:
            finished[edge.node] = started[edge.node]
        elif stops(edge) or is_leaf(edge):
            stopped.add(edge)
        elif edge.node not in started:
            started[edge.node] = edges_from(edge.node)
            stack += [(edge, True), *((following, False) for following in started[edge.node] if following)]
    return finished, stopped


def is_leaf(edge: Edge) -> bool:
    return type(edge.node).__name__ in ("AccumulateGrad", "StoredLeaf")


def find_regions(outputs: Sequence[Edge], stops: Callable[[Edge], bool], as_one: bool = False) -> list[Region]:
    """Producers first, and otherwise the older first, since the engine takes the latest node first."""
    nodes, stopped = walk(outputs, stops)
    reached_by = dict.fromkeys(nodes, 0)
    for position, node in enumerate(dict.fromkeys(edge.node for edge in outputs)):
        reached_by[node] |= 1 if as_one else 1 << position
    for node, edges in reversed(nodes.items()):
        for edge in edges:
            if edge and edge not in stopped:
                reached_by[edge.node] |= reached_by[node]
    regions: dict[int, Region] = {}
    for node, edges in nodes.items():
        region = regions.setdefault(reached_by[node], Region())
        region.nodes[node] = edges
        for edge in edges:
            if edge and (edge in stopped or reached_by[edge.node] != reached_by[node]):
                region.exits.setdefault(edge, len(region.exits))
    latest = {key: max(map(torch_compat.sequence_number, region.nodes)) for key, region in regions.items()}
    return [regions[key] for key in sorted(regions, key=lambda key: (-key.bit_count(), latest[key]))]


def in_eager_order(regions: list[Region], marked: Collection[Any]) -> list[Region]:
    """The engine takes the latest node first, and so the last region first. If that would change the order of the
    marked nodes, all regions are cut at each point in time where those pass from one region to another."""
    owners = {node: number for number, region in enumerate(regions) for node in region.nodes}
    turns = sorted((torch_compat.sequence_number(node), owners[node]) for node in marked if node in owners)
    if all(earlier[1] <= later[1] for earlier, later in itertools.pairwise(turns)):
        return regions
    cuts = [later[0] for earlier, later in itertools.pairwise(turns) if earlier[1] != later[1]]
    places, pieces = dict[Any, tuple[int, int]](), dict[tuple[int, int], Region]()
    for number, region in enumerate(regions):
        for node, edges in region.nodes.items():
            # A view's node may be made after its reader's.
            before = (places[edge.node][0] for edge in edges if edge and edge.node in places)
            places[node] = max([bisect.bisect(cuts, torch_compat.sequence_number(node)), *before]), number
            piece = pieces.setdefault(places[node], Region())
            piece.nodes[node] = edges
            for edge in edges:
                if edge and (edge in region.exits or places[edge.node] != places[node]):
                    piece.exits.setdefault(edge, len(piece.exits))
    return [pieces[place] for place in sorted(pieces)]
