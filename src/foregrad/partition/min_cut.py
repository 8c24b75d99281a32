"""A minimum cut by Dinic's algorithm. Importing SciPy's would take longer than a large model's cut does."""

import math
from collections.abc import Iterable, Sequence


def min_vertex_cut(
    costs: Sequence[float], edges: Iterable[tuple[int, int]], sources: Iterable[int], sinks: Iterable[int]
) -> list[int]:
    """The cheapest vertices that separate `sources` from `sinks`. Among equal cuts, the one nearest the sinks."""
    count, unbounded = len(costs), 1 + sum(cost + 1 for cost in costs if cost < math.inf)
    network, start, end = _Network(2 * count + 2), 2 * count, 2 * count + 1
    # The flow runs backwards. Vertex i becomes an arc from count + i to i, which carries its cost.
    for vertex, cost in enumerate(costs):
        network.add(count + vertex, vertex, min(cost + 1, unbounded))
    links = [*((b, count + a) for a, b in edges), *((start, count + i) for i in sinks), *((i, end) for i in sources)]
    for tail, head in links:
        network.add(tail, head, math.inf)
    while (levels := network.levels_from(start))[end]:
        network.saturate(start, end, levels)
    return [vertex for vertex in range(count) if levels[count + vertex] and not levels[vertex]]


class _Network:
    """Arc `a ^ 1` is the reverse of arc `a`."""

    def __init__(self, size: int) -> None:
        self.arcs: list[list[int]] = [[] for _ in range(size)]  # that leave each vertex
        self.heads, self.room = list[int](), list[float]()

    def add(self, tail: int, head: int, capacity: float) -> None:
        self.arcs[tail].append(len(self.heads))
        self.arcs[head].append(len(self.heads) + 1)
        self.heads += head, tail
        self.room += capacity, 0

    def levels_from(self, start: int) -> list[int]:
        """One more than each vertex's distance over arcs with room, or 0."""
        levels, queue = [0] * len(self.arcs), [start]
        levels[start] = 1
        for tail in queue:  # grows as the loop goes
            for arc in self.arcs[tail]:
                if self.room[arc] and not levels[head := self.heads[arc]]:
                    levels[head] = levels[tail] + 1
                    queue.append(head)
        return levels

    def saturate(self, start: int, end: int, levels: Sequence[int]) -> None:
        """Fills each path that is the shortest to its last vertex, so the terms of a long sum take one turn."""
        heads, room, untried = self.heads, self.room, [[*arcs] for arcs in self.arcs]
        path, at = list[int](), start
        while untried[start]:
            arcs = untried[at]
            if at == end:
                flow = min(room[arc] for arc in path)
                for arc in path:
                    room[arc] -= flow
                    room[arc ^ 1] += flow
                path, at = [], start
            elif not arcs:
                at = heads[path.pop() ^ 1]
                untried[at].pop()
            elif room[arcs[-1]] and (heads[arcs[-1]] == end or levels[heads[arcs[-1]]] == levels[at] + 1):
                path.append(arcs[-1])
                at = heads[arcs[-1]]
            else:
                arcs.pop()
