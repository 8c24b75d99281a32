"""Numbers that depend on data: the sizes of a result such as `nonzero`'s, and the value of `.item()`.

What has been recorded so far is run on the real inputs, which gives the number now. That becomes a symbol, which the
compiled forward measures at the same point. If a later call breaks an assumption about it, that call is given up before
it has changed anything, and another variant takes over.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture import views
from foregrad.capture.counters import Counters
from foregrad.capture.operators import facts_of
from foregrad.capture.probes import as_probed
from foregrad.capture.rng import DrawingAhead, generator_states
from foregrad.capture.shapes import map_results, strided
from foregrad.capture.symbols import SMALLEST, Reading
from foregrad.ir import prims, sizes
from foregrad.ir.graph import Graph, Node, Phase, Value, free_values, map_values
from foregrad.ir.sizes import Formula, Values
from foregrad.ir.types import dense_strides
from foregrad.passes.failures import may_fail
from foregrad.tensor_types import offset_of, to_torch_dtype, type_of, with_layout

if TYPE_CHECKING:
    from foregrad.capture.tracer import Tracer

Interpreter = Callable[[Graph, list[Tensor], Values], list[Tensor]]


class Preview:
    def __init__(self, tracer: Tracer, interpret: Interpreter) -> None:
        self.tracer, self.interpret = tracer, interpret
        self.known: dict[Value, Tensor] = {}
        self.done = 0  # how many nodes have run
        self.states: dict[str, Tensor] = {}  # of the generators, after the nodes that have run
        self.found: dict[Hashable, list[Tensor]] = {}
        self.constants: dict[Hashable, Tensor | None] = {}
        self.counters = Counters(tracer)
        self.is_in_body = False  # of a loop, whose inputs have no data

    @property
    def is_possible(self) -> bool:
        return self.tracer.phase == Phase.FORWARD and not (self.tracer.has_acted or self.is_in_body)

    def given_item(self, tensor: Tensor) -> Any:
        """The element of a constant or of a one-element input, which needs nothing to run. Otherwise None."""
        tracer, storage = self.tracer, self.tracer.memory.storage(tensor)
        owner = tracer.input_at.get(storage)
        if tensor.dtype != to_torch_dtype(storage.root.type.dtype) or tensor.is_conj() or tensor.is_neg():
            return None
        if storage.root in tracer.constants:
            offset = sizes.pin(tracer.memory.offset(tensor, storage))
            return tracer.constants[storage.root].as_strided((), (), offset).item()
        if owner in tracer.inputs and tracer.reals and storage.root is owner.value and owner.value.type.numel == 1:
            position = tracer.inputs.index(owner)
            return tracer.symbols.read(Reading(position, "item"), tracer.reals[position].item())
        return None

    def item(self, tensor: Tensor) -> Any:
        if (number := self.given_item(tensor)) is not None or (number := self.counters.value(tensor)) is not None:
            return number
        if not (self.is_possible and self.tracer.may_measure):
            raise self.tracer.refuse_reading()
        value, name = self.tracer.memory.read(tensor), self.tracer.symbols.measure()
        self._catch_up()
        self.tracer.memory.fence(prims.MEASURE, value, None, name)
        return self.tracer.symbols.define(name, self.known[value].item())

    def constant(self, tensor: Tensor) -> Tensor | None:
        """Its contents, if they are the same in every call."""
        memory = self.tracer.memory
        if (key := (memory.storage(tensor).root, offset_of(tensor), type_of(tensor))) not in self.constants:
            self.constants[key] = self._evaluated(memory.read(tensor))
        return self.constants[key]

    def _evaluated(self, value: Value) -> Tensor | None:
        needed, nodes = {value}, list[Node]()
        for node in self.tracer.latest_first():
            if not needed.isdisjoint(node.outputs):
                is_pure = not node.ordered and node.op.startswith(("aten.", "prim.")) and node.op != prims.EMPTY
                numbers = node.args, tuple(node.kwargs.values()), tuple(result.type for result in node.results)
                if not is_pure or sizes.is_symbolic(numbers) or may_fail(node):
                    return None
                needed = needed.difference(node.outputs).union(node.inputs)
                nodes.insert(0, node)
                if not needed:
                    return self.interpret(Graph((), tuple(nodes), (value,)), [], None)[0]
        return None

    def positions(self, mask: Tensor) -> list[Tensor]:
        """The indices that a mask stands for. They are found once, so all that it selects has one size."""
        memory = self.tracer.memory
        key = memory.storage(mask).root, offset_of(mask), type_of(mask)
        if key not in self.found:
            table = self.tracer.call(torch.ops.aten.nonzero.default, (mask,), {})
            self.found[key] = views.view(self.tracer, torch.ops.aten.unbind.int, (table, 1), {})
        return self.found[key]

    def call(self, op: torch_compat.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Records an operator that writes nothing, and whose results could not be predicted."""
        tracer, symbols, name = self.tracer, self.tracer.symbols, facts_of(op).name
        self._catch_up()
        reals, options = sizes.evaluate(map_values(self.known.get, (args, tuple(kwargs.values()))))
        uses_rng = facts_of(op).uses_rng(args, kwargs)
        with self._drawing_ahead(uses_rng):
            results = torch_compat.callable_for(name, args)(*reals, **dict(zip(kwargs, options, strict=True)))
        outputs: list[Value | None] = []
        measures: list[tuple[Value, int, str]] = []
        conditions: list[Formula] = []

        def stand_in(real: Any) -> Any:
            if real is None:
                return outputs.append(None)
            if not isinstance(real, Tensor) or strided(real).is_sparse or real.is_conj() or real.is_neg():
                raise NotImplementedError("its result is not a plain tensor")
            type, names = type_of(real), [symbols.measure() for _ in real.shape]
            shape = tuple(symbols.define(*pair, SMALLEST) for pair in zip(names, type.shape, strict=True))
            value = Value(as_probed(type._replace(shape=shape, strides=dense_strides(shape, type.dim_order)), real))
            outputs.append(value)
            measures.extend((value, dim, symbol) for dim, symbol in enumerate(names))
            self.known[value] = with_layout(real, sizes.evaluate(value.type))
            return tracer.memory.new_tensor(value)

        with symbols.sending(conditions.append):
            placeholders = map_results(stand_in, results)
        is_ordered = uses_rng or not outputs
        tracer.record(Node(name, args, tuple(outputs), tracer.memory.origin, kwargs, (), is_ordered), uses_rng)
        self.done = len(tracer.memory.nodes)
        for measure in measures:
            tracer.memory.fence(prims.MEASURE, *measure)
        for condition in conditions:
            symbols.assume(condition)
        return placeholders

    def _drawing_ahead(self, may_use_rng: bool) -> contextlib.AbstractContextManager[Any]:
        """Draws the numbers that the compiled function is about to draw."""
        if not may_use_rng:
            return contextlib.nullcontext()
        self.states = generator_states() | self.states
        return DrawingAhead(self.states)

    def _catch_up(self) -> None:
        tracer = self.tracer
        self.known |= {added.value: real for added, real in zip(tracer.inputs, tracer.reals or (), strict=True)}
        nodes = [node for node in tracer.memory.nodes[self.done :] if node.op not in prims.FENCES]
        graph = Graph(tuple(free_values(nodes)), tuple(nodes), tuple(value for node in nodes for value in node.results))
        with self._drawing_ahead(any(node.ordered for node in nodes)):
            results = self.interpret(graph, [self.known[value] for value in graph.inputs], tracer.symbols.values)
        self.known |= zip(graph.outputs, results, strict=True)
        self.done = len(tracer.memory.nodes)
