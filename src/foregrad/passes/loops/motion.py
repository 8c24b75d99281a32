"""Leaves in a scan only its recurrence, and the pointwise work that fuses with that.

What never changes is computed once. A matmul that needs no carry becomes one large matmul before the loop, and one that
no carry needs becomes one after it. A carry that only adds up such work, as a weight's gradient does, goes too.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value, free_values, live_nodes, producers, renamed
from foregrad.ir.scan import Scan, element_type, stacked_type
from foregrad.operators.terms import Term
from foregrad.passes.loops.vectorize import MATMULS, MM, Vectorizer, can_vectorize
from foregrad.passes.simplify import simplify


def moved_out(node: Node, uses: Counter[Value]) -> list[Node] | None:
    """None if nothing can move, and nothing is unused."""
    motion = _Motion(node, uses)
    return motion.nodes() if motion.gains else None


class _Motion:
    def __init__(self, node: Node, uses: Counter[Value]) -> None:
        self.node, self.scan = node, Scan(*node.args)
        self.body = body = simplify(self.scan.body, is_read_only=True)
        self.carries, self.elements, self.shared = self.scan.split_inputs(body.inputs)
        outputs = [value if uses[value] else None for value in node.outputs]  # type: ignore[index]
        self.finals, self.histories, stacks = self.scan.split_outputs(outputs)
        self.results = {
            stack: value for stack, value in zip(stacks, body.outputs[len(self.carries) :], strict=True) if stack
        }
        self.live = self._live_carries()
        self.work = live_nodes(body.nodes, [*self.results.values(), *(body.outputs[at] for at in self.live)])
        self.made_by, self.uses = producers(self.work), Counter([*body.outputs, *_read_by(self.work)])
        self.totals = {at: term for at in self.live if (term := self._addend(at))}
        self.kept = [at for at in self.live if at not in self.totals]
        self.once, self.before, self.after = self._placed()
        unread = {*body.inputs[len(self.carries) :]}.difference(_read_by(self.work), body.outputs)
        is_unused = outputs != [*node.outputs] or len(self.live) < len(self.carries) or unread
        self.gains = bool(self._hoisted or self.before or self.after or self.totals or is_unused)

    @property
    def _hoisted(self) -> list[Node]:
        """A fill or a counter costs a kernel nothing, so the loop keeps its own."""
        return [node for node in self.once if node.inputs or node.op not in (prims.COPY, prims.IOTA)]

    def _live_carries(self) -> list[int]:
        live = {at for at in range(len(self.carries)) if self.finals[at] or self.histories[at]}
        while True:
            needed = [*self.results.values(), *(self.body.outputs[at] for at in live)]
            read = {*free_values(live_nodes(self.body.nodes, needed), needed)}
            if not (more := {at for at, carry in enumerate(self.carries) if carry in read} - live):
                return sorted(live)
            live |= more

    def _maker(self, value: Value) -> Node | None:
        """Past casts, and views of all its elements."""
        node = self.made_by.get(value)
        is_same = node and node.op in (prims.VIEW, prims.COPY) and node.inputs and self.uses[value] == 1
        if node and is_same and node.args[0].type._replace(dtype=value.type.dtype) == value.type:
            return self._maker(node.args[0])
        return node

    def _addend(self, at: int) -> Value | None:
        """What is added to the carry in each step, if that is its only use and is smaller than what it is made from."""
        carry, new = self.carries[at], self.body.outputs[at]
        node = self._maker(new)
        if self.histories[at] or not (node and node.op == "prim.add" and self.uses[carry] == self.uses[new] == 1):
            return None
        sources = [
            (maker.args[0] if (maker := self.made_by.get(v)) and maker.op == prims.COPY else v) for v in node.inputs
        ]
        if (
            len(sources) != 2
            or carry not in sources
            or any(self.uses[value] != 1 for value in (node.output, node.inputs[sources.index(carry)]))
        ):
            return None
        term = node.inputs[1 - sources.index(carry)]
        return term if term.type.shape == carry.type.shape and self._contracts(term) else None

    def _contracts(self, value: Value) -> bool:
        node = self.made_by.get(value)
        if not (node and can_vectorize(node) and value.type.dtype.is_float):
            return False
        return node.op in (MM, "prim.sum") or (self._is_linear(node) and all(map(self._contracts, node.inputs)))

    @staticmethod
    def _is_linear(node: Node) -> bool:
        """Its sum over time is the same node on the sums of its operands."""
        if node.op == "prim.add":
            return len(node.inputs) == 2
        return node.op in (prims.VIEW, prims.COPY, "prim.neg") and bool(node.inputs)

    def _terms(self, value: Value) -> list[Node]:
        node = self.made_by[value]
        return [node] if node.op in (MM, "prim.sum") else [term for part in node.inputs for term in self._terms(part)]

    def _placed(self) -> tuple[list[Node], list[Node], list[Node]]:
        """The nodes to compute once, and for all time steps before and after the loop."""
        same, early, once, before = {*self.shared}, {*self.shared, *self.elements}, list[Node](), list[Node]()
        for node in (node for node in self.work if not node.ordered and node.op != prims.EMPTY):
            if same.issuperset(node.inputs):
                once.append(node)
                same.update(node.results)
                early.update(node.results)
            elif early.issuperset(node.inputs) and can_vectorize(node):
                before.append(node)
                early.add(node.output)
        before = live_nodes(before, [node.output for node in before if node.op in MATMULS])
        stuck = [value for node in self.work if not can_vectorize(node) for value in node.results]
        needed = {*once, *before, *live_nodes(self.work, [*stuck, *(self.body.outputs[at] for at in self.kept)])}
        late, after = set[Value](), list[Node]()
        for node in live_nodes(self.work, self.results.values()):
            if node not in needed and (node.op in MATMULS or not late.isdisjoint(node.inputs)):
                after.append(node)
                late.add(node.output)
        return once, before, after

    def nodes(self) -> list[Node]:
        scan = self.scan
        same = dict(zip(self.shared, scan.shared, strict=True))
        same |= {value: Value(value.type) for value in producers(self.once)}
        outer = Vectorizer(self.node, scan.length, same, dict(zip(self.elements, scan.sequences, strict=True)))
        outer.nodes += [renamed(node, same) for node in self.once]
        for node in self.before:
            outer.add(node)
        terms = [term for value in self.totals.values() for term in self._terms(value)]
        late = producers(self.after)
        wanted = dict.fromkeys([*self.results.values(), *_read_by([*self.after, *terms])])
        views = self._views_behind([value for value in wanted if value not in late], outer)
        wanted |= dict.fromkeys(_read_by(views))
        known = {*late, *producers(views), *outer.same, *outer.stacked}
        self._loop(outer, [value for value in wanted if value not in known])
        for node in (node for node in self.work if node in views or node in self.after):
            outer.add(node)
        for stack, value in self.results.items():
            outer.nodes.append(Node(prims.COPY, (outer.over_time(value).value,), (stack,), self.node.origin))
        for at, value in self.totals.items():
            outer.define(self.finals[at], Term(outer, scan.carries[at]) + self._total(outer, value), False)
        return outer.nodes

    def _views_behind(self, values: Iterable[Value], outer: Vectorizer) -> list[Node]:
        """It is their roots that the loop stacks."""
        makers = (self.made_by.get(value) for value in values if value not in outer.same and value not in outer.stacked)
        return [node for node in makers if node and node.op == prims.VIEW and can_vectorize(node)]

    def _loop(self, outer: Vectorizer, wanted: Sequence[Value]) -> None:
        """Adds the loop that is left, and notes where it stacks each wanted value."""
        scan, carries, new = (
            self.scan,
            *([values[at] for at in self.kept] for values in (self.carries, self.body.outputs)),
        )
        histories, sides = [self.histories[at] for at in self.kept], (new, carries)[:: 1 if scan.is_reversed else -1]
        places = {value: (position, side) for side in (0, 1) for position, value in enumerate(sides[side])}
        for position, _ in (places[value] for value in wanted if value in places):
            histories[position] = histories[position] or Value(stacked_type(carries[position].type, scan.length + 1))
        results = [value for value in wanted if value not in places]
        outside = {*self._hoisted, *self.before}
        nodes = live_nodes([node for node in self.work if node not in outside], [*new, *results])
        read = free_values(nodes, [*new, *results])
        elements, shared = [v for v in read if v in outer.stacked], [v for v in read if v in outer.same]
        assert all(element_type(outer.stacked[value].type) == value.type for value in elements)
        body = Graph((*carries, *elements, *shared), tuple(nodes), (*new, *results))
        given = (
            tuple(scan.carries[at] for at in self.kept),
            tuple(outer.stacked[v] for v in elements),
            tuple(outer.same[v] for v in shared),
        )
        stacks = [Value(stacked_type(value.type, scan.length)) for value in results]
        outputs = [*(self.finals[at] for at in self.kept), *histories, *stacks]
        if any(outputs) or self.node.ordered:
            outer.nodes.append(Scan(body, scan.length, scan.is_reversed, *given).node(outputs, self.node.origin))
        outer.stacked |= zip(results, stacks, strict=True)
        for value in (value for value in wanted if value in places):
            position, side = places[value]
            outer.stacked[value] = Term(outer, histories[position]).narrow(0, side, scan.length).value

    def _total(self, outer: Vectorizer, value: Value) -> Term:
        node = self.made_by[value]
        if node.op == MM:
            return outer.summed_matmul(node)
        if node.op == "prim.sum":
            total = outer.over_time(node.args[0]).sum((0, *(dim + 1 for dim in node.args[1])))
            return outer.emit(prims.COPY, (total.reshape(value.type.shape).value,), value.type)
        return outer.emit(node.op, node.with_inputs(lambda part: self._total(outer, part).value).args, value.type)


def _read_by(nodes: Collection[Node]) -> list[Value]:
    return [value for node in nodes for value in node.inputs]
