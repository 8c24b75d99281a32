"""Leaves in a scan only its recurrence, and the pointwise work that fuses with that.

What never changes is computed once. A matmul that needs no carry becomes one large matmul before the loop, and one that
no carry needs becomes one after it. A carry that only adds up such work goes too (`totals.py`).
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value, free_values, live_nodes, producers, renamed
from foregrad.ir.scan import Scan, element_type, stacked_type
from foregrad.ir.sizes import evaluate
from foregrad.operators.terms import Term
from foregrad.passes.loops.totals import Addend, Addends
from foregrad.passes.loops.vectorize import Vectorizer, can_vectorize
from foregrad.passes.simplify import simplify

MANY_ROWS = 256


class _Carry(NamedTuple):
    start: Value  # the scan's operand
    old: Value  # in the body
    new: Value
    last: Value | None  # the scan's results, if they are read
    history: Value | None


class _Loop(NamedTuple):
    """A scan, without what nothing reads."""

    node: Node
    carries: Sequence[_Carry]
    sequences: Mapping[Value, Value]  # the scan's operands, by the body's inputs
    shared: Mapping[Value, Value]
    results: Mapping[Value, Value]  # the body's, by the scan's result that stacks each
    work: Sequence[Node]
    has_shrunk: bool

    @property
    def body_outputs(self) -> list[Value]:
        return [*(carry.new for carry in self.carries), *self.results.values()]


class _Moves(NamedTuple):
    once: Sequence[Node]
    before: Sequence[Node]  # these two are computed for all time steps together
    after: Sequence[Node]
    totals: Mapping[_Carry, Addend]

    @property
    def early(self) -> set[Node]:
        """Those whose results the loop is given. A fill or a counter costs a kernel nothing, so it keeps its own."""
        return {*self.before, *(node for node in self.once if node.inputs or node.op not in (prims.COPY, prims.IOTA))}


def moved_out(node: Node, uses: Counter[Value]) -> list[Node] | None:
    """None if nothing can move, and nothing is unused."""
    loop = _without_unused(node, uses)
    moves = _moves(loop)
    return _rebuilt(loop, moves) if loop.has_shrunk or moves.early or moves.after or moves.totals else None


def _without_unused(node: Node, uses: Counter[Value]) -> _Loop:
    scan = Scan(*node.args)
    body, count = simplify(scan.body, is_read_only=True), len(scan.carries)
    outputs = [value if value and uses[value] else None for value in node.outputs]
    (olds, elements, shared), (lasts, histories, stacks) = scan.split_inputs(body.inputs), scan.split_outputs(outputs)
    results = {stack: value for stack, value in zip(stacks, body.outputs[count:], strict=True) if stack}
    carries = [*map(_Carry, scan.carries, olds, body.outputs, lasts, histories)]
    carries = _live_carries(carries, body.nodes, [*results.values()])
    needed = [*(carry.new for carry in carries), *results.values()]
    work = live_nodes(body.nodes, needed)
    reads_all = {*free_values(work, needed)}.issuperset((*elements, *shared))
    has_shrunk = outputs != [*node.outputs] or len(carries) < count or not reads_all
    given = dict(zip(elements, scan.sequences, strict=True)), dict(zip(shared, scan.shared, strict=True))
    return _Loop(node, carries, *given, results, work, has_shrunk)


def _live_carries(carries: Sequence[_Carry], nodes: Sequence[Node], results: Sequence[Value]) -> list[_Carry]:
    live = [carry for carry in carries if carry.last or carry.history]
    while True:
        needed = [*results, *(carry.new for carry in live)]
        read = {*free_values(live_nodes(nodes, needed), needed)}
        if (more := [carry for carry in carries if carry in live or carry.old in read]) == live:
            return live
        live = more


def _moves(loop: _Loop) -> _Moves:
    addends = Addends(loop.work, loop.body_outputs)
    totals = {
        carry: addend
        for carry in loop.carries
        if not carry.history and (addend := addends.between(carry.old, carry.new))
    }
    once, before = _independent_of_carries(loop)
    same = {*loop.shared, *producers(once)}
    stuck = [value for node in loop.work if not can_vectorize(node, same) for value in node.results]
    recurrence = live_nodes(loop.work, [*stuck, *(carry.new for carry in loop.carries if carry not in totals)])
    return _Moves(once, before, _from_matmuls_on(loop, {*once, *before, *recurrence}), totals)


def _independent_of_carries(loop: _Loop) -> tuple[list[Node], list[Node]]:
    """The nodes that never change, and of the others those that lead to a matmul."""
    same, known, once, before = {*loop.shared}, {*loop.shared, *loop.sequences}, list[Node](), list[Node]()
    for node in (node for node in loop.work if not node.ordered and node.op != prims.EMPTY):
        if same.issuperset(node.inputs):
            once.append(node)
            same.update(node.results)
            known.update(node.results)
        elif known.issuperset(node.inputs) and can_vectorize(node, same):
            before.append(node)
            known.add(node.output)
    return once, live_nodes(before, [node.output for node in before if _gains_from_more_rows(node)])


def _gains_from_more_rows(node: Node) -> bool:
    """Otherwise holding its results for all time steps would only take memory."""
    return node.op == prims.DOT and evaluate(node.output.type.shape[-2]) < MANY_ROWS


def _from_matmuls_on(loop: _Loop, placed: set[Node]) -> list[Node]:
    """The matmuls that only lead to stacked results, and what follows them."""
    late, after = set[Value](), list[Node]()
    for node in live_nodes(loop.work, loop.results.values()):
        if node not in placed and (node.op == prims.DOT or not late.isdisjoint(node.inputs)):
            after.append(node)
            late.add(node.output)
    return after


def _rebuilt(loop: _Loop, moves: _Moves) -> list[Node]:
    same = {**loop.shared, **{value: Value(value.type) for value in producers(moves.once)}}
    outer = Vectorizer(loop.node, Scan(*loop.node.args).length, same, loop.sequences)
    outer.nodes += [renamed(node, same) for node in moves.once]
    for node in moves.before:
        outer.add(node)
    late, wanted = _after_the_loop(loop, moves, {*outer.same, *outer.stacked})
    _add_smaller_loop(loop, moves, outer, wanted)
    for node in late:
        outer.add(node)
    for stack, value in loop.results.items():
        outer.nodes.append(Node(prims.COPY, (outer.over_time(value).value,), (stack,), loop.node.origin))
    for carry, addend in moves.totals.items():
        assert carry.last
        outer.define(carry.last, Term(outer, carry.start) + addend.total(outer), is_only_result=False)
    return outer.nodes


def _after_the_loop(loop: _Loop, moves: _Moves, known: set[Value]) -> tuple[list[Node], list[Value]]:
    """The nodes to compute there, and the values that the loop must stack. Of a view, it stacks the root."""
    contractions = [node for addend in moves.totals.values() for node in addend.contractions]
    read = dict.fromkeys([*loop.results.values(), *_read_by([*moves.after, *contractions])])
    views = (node for node in loop.work if node.op == prims.VIEW and can_vectorize(node))
    moving = {*moves.after, *(view for view in views if view.output in read and view.output not in known)}
    late = [node for node in loop.work if node in moving]
    available = {*known, *producers(late)}
    return late, [value for value in dict.fromkeys([*read, *_read_by(late)]) if value not in available]


def _add_smaller_loop(loop: _Loop, moves: _Moves, outer: Vectorizer, wanted: Sequence[Value]) -> None:
    """Notes in `outer` where each wanted value is stacked. A carry's old and new values both lie in its history."""
    scan, carries = Scan(*loop.node.args), [carry for carry in loop.carries if carry not in moves.totals]
    olds, news = [carry.old for carry in carries], [carry.new for carry in carries]
    sides = (news, olds) if scan.is_reversed else (olds, news)
    in_history = {value: (at, start) for start, side in enumerate(sides) for at, value in enumerate(side)}
    histories = [carry.history for carry in carries]
    for at, _ in filter(None, map(in_history.get, wanted)):
        histories[at] = histories[at] or Value(stacked_type(olds[at].type, scan.length + 1))
    stacks = {value: Value(stacked_type(value.type, scan.length)) for value in wanted if value not in in_history}

    early, results = moves.early, (*news, *stacks)
    nodes = live_nodes([node for node in loop.work if node not in early], results)
    read = free_values(nodes, results)
    sequences = {value: outer.stacked[value] for value in read if value in outer.stacked}
    shared = {value: outer.same[value] for value in read if value in outer.same}
    assert all(element_type(sequence.type) == element.type for element, sequence in sequences.items())
    smaller = scan._replace(
        body=Graph((*olds, *sequences, *shared), tuple(nodes), results),
        carries=tuple(carry.start for carry in carries),
        sequences=tuple(sequences.values()),
        shared=tuple(shared.values()),
    )
    outputs = [*(carry.last for carry in carries), *histories, *stacks.values()]
    if any(outputs) or loop.node.ordered:
        outer.nodes.append(smaller.node(outputs, loop.node.origin))

    outer.stacked |= stacks
    for value in (value for value in wanted if value in in_history):
        at, start = in_history[value]
        outer.stacked[value] = Term(outer, histories[at]).narrow(0, start, scan.length).value  # type: ignore[arg-type]


def _read_by(nodes: Iterable[Node]) -> list[Value]:
    return [value for node in nodes for value in node.inputs]
