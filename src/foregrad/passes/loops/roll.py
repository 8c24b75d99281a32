"""Rolls the Python loops of a trace back up into scans, before anything else has to walk them.

Every value keeps its identity: one that is read after its loop becomes a view of what the scan stacks. So a backward
finds its saved values at even steps in one buffer, and rolls up too. Trips that differ from the rest stay as they are.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value, free_values, live_nodes, producers
from foregrad.ir.kinds import Kinds
from foregrad.ir.scan import Scan, element_type, stacked_type
from foregrad.ir.sizes import evaluate
from foregrad.ir.verify import checked
from foregrad.operators import RULES
from foregrad.passes.loops.periods import MIN_TRIPS, Inside, Repeat, repeats
from foregrad.passes.loops.slices import as_view, with_joined_runs, without_chains_of_slices
from foregrad.passes.provenance import Provenance
from foregrad.table.loader import builtin_table
from foregrad.targets import has_kernels

MAX_BYTES = 1 << 21  # of a value in a loop. Larger work gains nothing from one, and loses the partitioner's choices
_OTHERS = frozenset({prims.COPY, prims.EMPTY})


class RolledLoops:
    def __init__(self, forward: Graph, backwards: Iterable[Graph], is_enabled: bool, kinds: Kinds) -> None:
        self.is_enabled, self.made_by = is_enabled, dict[Value, Node]()
        self.kinds, self.may_roll = kinds, dict[Hashable, bool]()
        read = [value for graph in backwards for value in graph.inputs]
        self.forward = replace(forward, nodes=self._rolled(forward, read))
        self.made_by = producers(self.forward.nodes) if self.forward.nodes is not forward.nodes else {}

    def backward(self, graph: Graph) -> Graph:
        if (nodes := self._rolled(graph, ())) is graph.nodes:
            return graph
        return checked(Graph(tuple(dict.fromkeys([*graph.inputs, *free_values(nodes)])), nodes, graph.outputs))

    def _rolled(self, graph: Graph, also_read: Sequence[Value]) -> tuple[Node, ...]:
        if not self.is_enabled or len(graph.nodes) < 2 * MIN_TRIPS:
            return graph.nodes
        needed = (*graph.outputs, *also_read)
        nodes, has_changed = without_chains_of_slices(graph.nodes, needed), False
        while rolled := self._with_one_more_loop(nodes, graph.outputs, needed):
            nodes, has_changed = rolled, True
        return tuple(nodes) if has_changed or nodes is not graph.nodes else graph.nodes

    def _with_one_more_loop(self, nodes: Sequence[Node], owned: Collection[Value], needed: Sequence[Value]) -> Any:
        views = {node.output: node for node in nodes if _is_plain_view(node)}
        work = [node for node in nodes if not _is_plain_view(node)]
        places = Provenance({**self.made_by, **views})
        for repeat in repeats(work, [*map(self._kind, work)], places):
            if loop := _Roller(work, repeat, places, owned, needed).nodes():
                rolled = [*work[: repeat.start], *loop[0], *work[loop[1] :]]
                return live_nodes(with_joined_runs(_with_views(rolled, views, needed)), needed)
        return None

    def _kind(self, node: Node) -> int | None:
        """None if it is unlikely to run in a native loop."""
        key = self.kinds[node], node.origin
        if (may_roll := self.may_roll.get(key)) is None:
            may_roll = self.may_roll[key] = _is_known(node) and _is_small(node)
        return key[0] if may_roll else None


def _is_plain_view(node: Node) -> bool:
    return node.op == prims.VIEW and node.args[0].type[2:] == node.output.type[2:]


def _is_known(node: Node) -> bool:
    is_rng_op = node.ordered and node.op.startswith("aten.") and len(node.results) == 1
    is_known = node.op in RULES or node.op in _OTHERS or node.op in builtin_table().operators
    is_pure = is_known and not (node.ordered or node.writes)
    return (is_rng_op or is_pure) and not ("convolution" in node.op or node.origin.recompute)


def _is_small(node: Node) -> bool:
    types = [value.type for value in node.results]
    is_small = all(type.is_dense and evaluate(type.nbytes) <= MAX_BYTES for type in types) or "mm" in node.op
    is_small |= node.op == "aten.add.Tensor" and node.origin.phase.value == "backward"  # a weight's gradient
    return is_small and not node.origin.is_sensitive and all(map(has_kernels, types))


def _with_views(nodes: Sequence[Node], views: Mapping[Value, Node], needed: Sequence[Value]) -> list[Node]:
    """Each just before it is first read."""
    pending, ordered = {**views}, list[Node]()

    def provide(values: Iterable[Value]) -> None:
        for value in values:
            if view := pending.pop(value, None):
                provide(view.inputs)
                ordered.append(view)

    for node in nodes:
        provide(node.inputs)
        ordered.append(node)
    provide(needed)
    return ordered


class _Roller:
    def __init__(
        self,
        work: Sequence[Node],
        repeat: Repeat,
        places: Provenance,
        owned: Collection[Value],
        needed: Sequence[Value],
    ) -> None:
        self.work, self.repeat, self.places, self.needed = work, repeat, places, needed
        self.owned = {places.place_of(value).root for value in owned}
        self.operands = [operand for operands in repeat.operands for operand in operands]
        self.carried = [
            *dict.fromkeys(item[1:3] for item in self.operands if isinstance(item, Inside) and item.is_carried)
        ]
        self.origin = work[repeat.start].origin

    def value(self, trip: int, slot: Any) -> Value:
        """A slot is the position of a node in a trip, and of one of its outputs."""
        value = self.work[self.repeat.start + trip * self.repeat.period + slot[0]].outputs[slot[1]]
        assert value
        return value

    def _read_later(self, trips: int) -> dict[Any, list[int]]:
        """The trips whose value in each slot is read after the loop."""
        start, period, *_ = self.repeat
        later = (*self.needed, *(value for node in self.work[start + trips * period :] for value in node.inputs))
        roots = {self.places.place_of(value).root for value in later}
        slots = ((at, index) for at in range(period) for index, out in enumerate(self.work[start + at].outputs) if out)
        found = {slot: [trip for trip in range(trips) if self.value(trip, slot) in roots] for slot in slots}
        return {slot: read for slot, read in found.items() if read}

    def nodes(self) -> tuple[list[Node], int] | None:
        """Those that take the place of the loop's, and the position after its last."""
        trips, signs = (
            self.repeat.trips,
            {evaluate(item[0]) > 0 for item in self.operands if len(item) == 1 and item[0]},
        )
        read = self._read_later(trips)
        if any(slot not in self.carried and found == [trips - 1] for slot, found in read.items()):
            read = self._read_later(trips := trips - 1)  # rather than stack all of them for the last
        if not all(self.value(0, slot).type.is_dense for slot in (*read, *self.carried)):
            return None
        stacked, is_reversed = [slot for slot in read if slot not in self.carried], signs == {False}
        nodes, scan = self._scan(trips, stacked, is_reversed)
        lasts = [self.value(trips - 1, slot) if read.get(slot) == [trips - 1] else None for slot in self.carried]
        buffers = {
            slot: Value(stacked_type(self.value(0, slot).type, trips + (slot in self.carried)))
            for slot, found in read.items()
            if slot in stacked or found != [trips - 1]
        }
        nodes.append(scan.node([*lasts, *map(buffers.get, (*self.carried, *stacked))], self.origin))
        for slot, buffer in buffers.items():
            for trip in read[slot]:
                time, value = trips - 1 - trip if is_reversed else trip + (slot in self.carried), self.value(trip, slot)
                view = Value(value.type) if value in self.owned else value
                nodes.append(Node(prims.VIEW, (buffer, time * buffer.type.strides[0]), (view,), self.origin))
                nodes += [Node(prims.COPY, (view,), (value,), self.origin)] * (view is not value)
        return nodes, self.repeat.start + trips * self.repeat.period

    def _scan(self, trips: int, stacked: Sequence[Any], is_reversed: bool) -> tuple[list[Node], Scan]:
        """With the views that it takes."""
        first = self.work[self.repeat.start :][: self.repeat.period]
        carries = {slot: Value(self.value(0, slot).type) for slot in self.carried}
        made = {out: Value(out.type) for node in first for out in node.results}
        elements, shared, sequences = dict[Any, Value](), dict[Value, Value](), list[list[Node]]()
        body: list[Node] = []

        def operand(value: Value, kind: Any) -> Value:
            root, offset, *_ = place = self.places.place_of(value)
            if isinstance(kind, Inside):
                source = carries[kind[1:3]] if kind.is_carried else made[root]
            elif not kind.step:
                source = shared.setdefault(root, Value(root.type))
            else:
                if (place, kind) not in elements:
                    strides = (-kind.step if is_reversed else kind.step, *value.type.strides)
                    type = value.type._replace(shape=(trips, *value.type.shape), strides=strides)
                    sequences.append(
                        as_view(root, offset + is_reversed * (trips - 1) * kind.step, type, 0, self.origin)
                    )
                    elements[place, kind] = Value(element_type(sequences[-1][-1].output.type))
                return elements[place, kind]
            body.append(Node(prims.VIEW, (source, offset), (Value(value.type),), self.origin))
            return body[-1].output

        for node, kinds in zip(first, self.repeat.operands, strict=True):
            operands = iter([*map(operand, node.inputs, kinds)])
            outputs = tuple(out and made[out] for out in node.outputs)
            body.append(replace(node.with_inputs(lambda _, operands=operands: next(operands)), outputs=outputs))  # type: ignore[misc]
        results = tuple(made[self.value(0, slot)] for slot in (*self.carried, *stacked))
        graph = Graph((*carries.values(), *elements.values(), *shared.values()), tuple(body), results)
        starts = tuple(self.value(-1, slot) for slot in self.carried)
        scan = Scan(graph, trips, is_reversed, starts, tuple(parts[-1].output for parts in sequences), (*shared,))
        return [node for parts in sequences for node in parts], scan
