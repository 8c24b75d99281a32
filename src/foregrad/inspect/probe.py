"""Finds the first kernel whose result is not that of the traced operators, as ATen computes them."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from foregrad.backends.program import execute
from foregrad.backends.support import duplicate
from foregrad.backends.watching import AfterCall, Start, WatchedProgram, Watcher
from foregrad.capture.rng import save_generators
from foregrad.capture.trace import Trace
from foregrad.inspect import script
from foregrad.inspect.dry_run import Visitor
from foregrad.inspect.float64_run import Float64Run, Verdict, judge
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Origin, Value, free_values, live_nodes, producers
from foregrad.ir.schedule import Call, Kernel, is_native, name_of, origin_of
from foregrad.ir.sizes import Values
from foregrad.jit.function import Compiled
from foregrad.jit.variant import Variant
from foregrad.options import Options
from foregrad.passes.decompose import decompose
from foregrad.pipeline import interpret, program_of

MAX_FLIPPED = 0.01  # of a mask's or an index's elements, which rounding may tip


class Culprit(NamedTuple):
    kernel: str
    origin: Origin
    verdict: Verdict
    piece: Graph  # the traced operators from results that were right to the one that is wrong
    inputs: Sequence[Tensor]
    sizes: Values


class Search(Visitor):
    def __init__(self) -> None:
        super().__init__()
        self.culprit: Culprit | None = None
        self.has_fused_rng = False

    def watcher(self, trace: Trace, options: Options) -> Watcher:
        self.has_fused_rng |= options.random == "fused" and any(node.ordered for node in trace.forward.nodes)
        return _Probe(self, trace)

    def compiled(self, function: Compiled, variant: Variant) -> Variant:
        self.functions[function] = None
        return variant


class _Probe(Watcher):
    wants_tensors = True

    def __init__(self, search: Search, trace: Trace) -> None:
        self.search, self.forward, self.in_float64 = search, trace.forward, Float64Run()
        self.known: dict[Value, Tensor] = {}  # as ATen computes them
        self.made_by: dict[Value, Node] = {}
        self.passed: set[Value] = set()
        self.forwards = 0

    def watch(self, program: WatchedProgram) -> Start:
        calls = program.schedule.calls
        last_writers = {value: position for position, call in enumerate(calls) for value in _results(call)}

        def start(inputs: list[Tensor], sizes: Values) -> AfterCall:
            sizes = dict(sizes or {})
            is_known = not self.search.culprit and self._evaluate(program, inputs, sizes)

            def after_call(position: int, written: Mapping[Value, Tensor]) -> None:
                for value in _results(calls[position]) if is_known else ():
                    if last_writers[value] == position and not self.search.culprit:
                        self._compare(calls[position], value.layout_copy_of or value, written[value], sizes)

            return after_call

        return start

    def _evaluate(self, program: WatchedProgram, inputs: list[Tensor], sizes: Values) -> bool:
        if program.traced is self.forward:
            self.known, self.forwards = {}, self.forwards + 1
        elif self.forwards > 1:  # it is not known which call this backward belongs to
            return False
        for value, tensor in zip(program.schedule.graph.inputs, inputs, strict=True):
            if value not in self.known and tensor is not None:
                self.known[value] = duplicate(tensor.detach())
        made_by, needed = producers(program.traced.nodes), free_values(program.traced.nodes)
        if not all(value in self.known for value in needed):
            return False
        graph, restore_generators = Graph(tuple(needed), program.traced.nodes, tuple(made_by)), save_generators()
        with self.in_float64:
            self.known |= zip(made_by, interpret(graph, [self.known[value] for value in needed], sizes), strict=True)
        restore_generators()
        self.made_by |= made_by
        return True

    def _fault(self, value: Value, tensor: Tensor | None) -> Verdict | None:
        node = self.made_by.get(value)
        if not node or "empty" in node.op or tensor is None or self.known.get(value) is None:
            return None
        verdict = judge(tensor, self.in_float64.expected(self.known[value]))
        if verdict.differs and (tensor.is_floating_point() or verdict.error > MAX_FLIPPED):
            return verdict
        self.passed.add(value)
        return None

    def _compare(self, call: Call, value: Value, tensor: Tensor, sizes: Values) -> None:
        if not (verdict := self._fault(value, tensor)):
            return
        piece, origin = self._piece(value, self.passed), origin_of(call)
        # With each of its values stored, the piece may show which of the fused operators is at fault.
        stored = tuple(result for node in piece.nodes if node.op != prims.VIEW for result in node.results[:1])
        compiled = program_of(decompose(Graph(piece.inputs, piece.nodes, stored), False), {}).link()
        results = execute(compiled, [self.known[operand] for operand in piece.inputs], sizes)
        passed = {*self.passed}
        if first := next((out for out, got in zip(stored, results, strict=True) if self._fault(out, got)), None):
            piece, origin = self._piece(first, passed), self.made_by[first].origin
        inputs = [self.known[operand] for operand in piece.inputs]
        self.search.culprit = Culprit(name_of(call), origin, verdict, piece, inputs, sizes)

    def _piece(self, value: Value, passed: Container[Value]) -> Graph:
        nodes = [node for node in dict.fromkeys(self.made_by.values()) if script.can_spell(node)]
        nodes = [node for node in nodes if value in node.outputs or not any(out in passed for out in node.results)]
        nodes = live_nodes(nodes, [value])
        return Graph(tuple(free_values(nodes, [value])), tuple(nodes), (value,))


def _results(call: Call) -> list[Value]:
    """In order. Beyond its first, those of an operator in ATen may be workspaces."""
    if isinstance(call, Kernel):
        return [member.node.output for member in call.nest.members if member.node.output in call.stored]
    return call.results if is_native(call) else call.results[:1]
