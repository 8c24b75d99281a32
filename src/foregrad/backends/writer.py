"""Writes the program that runs a graph."""

import itertools
import logging
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from foregrad import torch_compat
from foregrad.backends.buffers import BufferWriter
from foregrad.backends.interface import Backend, CallWriter
from foregrad.backends.program import DIRECT, Program
from foregrad.backends.registry import backend_of, with_alternative
from foregrad.backends.support import EFFECTS_DONE
from foregrad.backends.watching import Watch, WatchedProgram
from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.scan import Scan
from foregrad.ir.schedule import Call, Kernel, LibraryCall, Loop, Schedule, Wait, device_of, is_native
from foregrad.ir.types import TensorType
from foregrad.passes.failures import is_collective, is_effect, is_read
from foregrad.targets import target_of
from foregrad.tensor_types import to_torch_dtype

log = logging.getLogger(__name__)


def write_program(
    schedule: Schedule,
    updates: Mapping[int, Value],
    private: Collection[Value] = (),
    watch: Watch | None = None,
    backend: str | None = None,
) -> Program:
    """`backend` names one to use in place of the usual one for its devices."""
    if watch and watch[0].wants_tensors and schedule.reused is None:
        schedule = replace(schedule, reused={})  # so that each result is a tensor
    return _Writer(schedule, updates, private, with_alternative(backend)).program(watch)


def _places_of(loop: Loop) -> dict[int, Value]:
    """For each result of a scan's body that is stacked, one more input: its place in the stack."""
    stacks, results = loop.outputs[len(Scan(*loop.args).carries) :], loop.schedule.graph.outputs
    return {position: Value(results[position].type) for position, stack in enumerate(stacks) if stack}


class _Writer(BufferWriter):
    def __init__(
        self,
        schedule: Schedule,
        updates: Mapping[int, Value],
        private: Collection[Value],
        chosen: Mapping[str, Backend],
    ) -> None:
        super().__init__(schedule, updates)
        self.chosen = chosen
        self.backends = {name: backend.call_writer(self, private) for name, backend in chosen.items()}
        self.operators: dict[tuple[str, bool], str] = {}  # the name of each, by what `Program` says of it
        self.unchecked: list[Value] = []  # ATen results whose types may name symbols that are yet to be measured
        # For each collective that is waited for later, the name of what it returns, and its unchecked results.
        waits = [call for call in schedule.calls if isinstance(call, Wait)]
        self.buckets = {wait.start: wait.bucket for wait in waits if wait.bucket}
        self.running = {wait.start: (f"work{number}", list[Value]()) for number, wait in enumerate(waits)}
        self.sources: dict[int, str] = {}
        self.bodies: dict[str, Program] = {}
        self.effects: int | None = 0  # so far, as EFFECTS_DONE will have it
        self.has_overwritten = False  # an input
        graph = schedule.graph
        # Values whose memory we address ourselves, trusting their type.
        self.addressed = {value for node in graph.nodes if node.op in prims.ALL for value in node.inputs}
        self.addressed.update(*(call.nest.reads for call in schedule.calls if isinstance(call, Kernel)))
        uses = Counter(map(schedule.root, (value for node in graph.nodes for value in node.inputs)))
        self.blank = {node.output for node in graph.nodes if node.op == prims.EMPTY and uses[node.output] == 1}
        self.read = {*graph.outputs, *self.addressed, *(value for node in graph.nodes for value in node.inputs)}

    def program(self, watch: Watch | None) -> Program:
        graph, names = self.schedule.graph, self.names
        taken = (names[value] if value in self.lifetimes.last_use else "_" for value in graph.inputs)
        self.lines += ["after = start(inputs, sizes)"] * bool(watch)
        self.lines += [f"[{', '.join(taken)}] = inputs", "inputs.clear()", "_, threads = None, get_num_threads()"]
        for backend in self.backends.values():
            backend.start()
        for value in graph.inputs:
            if value in self.addressed and not value.type.dtype.is_float:
                self.check_layout(value)  # it may be an ATen result that was saved unchecked
        for position, (call, following) in enumerate(itertools.pairwise([*self.schedule.calls, None])):
            assert call
            self.position = position
            self.add(call, position)
            if not (isinstance(following, Node) and following.op in prims.FENCES):
                while self.unchecked:
                    if self.lifetimes.last_use[value := self.unchecked.pop()] > position:
                        self.check_layout(value)
            if watch:
                self.report(call, position, watch[0].wants_tensors)
            self.free(self.lifetimes.freed_after[position])
        for backend in self.backends.values():
            backend.end()
        for value in dict.fromkeys(graph.outputs):
            if value in self.schedule.views:
                self.lines.append(f"{names[value]} = {self.expression(value)}")
        self.lines.append(f"return [{', '.join(names[value] for value in graph.outputs)}]")
        log.debug("%s", graph)
        if watch:
            watched = WatchedProgram(watch[1], self.schedule, self.sources, self.lines, self.devices)
            self.constants["start"] = watch[0].watch(watched)
        operators = {name: operator for operator, name in self.operators.items()}
        parts = {self.chosen[name].name: part for name, backend in self.backends.items() if (part := backend.part())}
        taken_over = set(self.lifetimes.in_place.values())
        overwritten = [position for position, value in enumerate(graph.inputs) if value in taken_over]
        is_replayable = not watch and any(backend.is_replayable() for backend in self.backends.values())
        is_all_native = all(is_native(call) or is_read(call) for call in self.schedule.calls) and not self.reinterprets
        facts = overwritten, is_replayable, is_all_native
        return Program(self.lines, self.constants, operators, parts, *facts, self.bodies, self.fresh_outputs())

    def fresh_outputs(self) -> list[int]:
        roots = [*map(self.schedule.root, self.schedule.graph.outputs)]
        counts, made = Counter(roots), self.allocated - self.lifetimes.in_place.keys()
        return [position for position, root in enumerate(roots) if root in made and counts[root] == 1]

    def flush(self, but: CallWriter | None = None) -> None:
        for backend in self.backends.values():
            if backend is not but:
                backend.flush()

    def free(self, buffers: list[Value]) -> None:
        for backend in reversed(self.backends.values()):  # the CPU's keeps all that it is given
            buffers = backend.free(buffers)
        self.lines += [f"del {self.names[buffer]}" for buffer in buffers]

    def allocation(self, type: TensorType) -> str:
        if not target_of(type.device).has_kernels:
            return f"allocate({self.bind(type)})"
        function = self.backends[backend_of(type.device).name].allocator(type)
        return f"{function}({type.shape}, {type.strides}, {self.bind(to_torch_dtype(type.dtype))})"

    def report(self, call: Call, position: int, shows_tensors: bool) -> None:
        self.flush()
        self.sources[position], self.source = self.source, ""
        written = (call.stored if isinstance(call, Kernel) else call.results) if shows_tensors else ()
        tensors = {v: self.view(v, v.type, 0) if v in self.reshaped else self.names[v] for v in written}
        self.lines.append(f"after({position}, {{{', '.join(f'{self.bind(v)}: {tensors[v]}' for v in written)}}})")

    def add(self, call: Call, position: int) -> None:
        self.has_overwritten |= isinstance(call, Kernel) and not self.lifetimes.in_place.keys().isdisjoint(call.stored)
        if isinstance(call, Kernel | LibraryCall):
            self.flush(but=(backend := self.backends[backend_of(device_of(call)).name]))
            backend.add(call)
        elif not is_read(call):
            self.flush()
            if self.effects is not None and (self.has_overwritten or is_collective(call)):
                self.note_effects(None)
            self.operator(call, position)
            if self.effects is not None and is_effect(call):
                self.note_effects(self.effects + 1)

    def note_effects(self, count: int | None) -> None:
        self.effects = count
        self.lines.append(f"{EFFECTS_DONE} = {count}")

    def writable(self, value: Value, node: Node, position: int) -> str:
        """The value itself if nothing else will see it change, or else a copy."""
        is_blank = value in self.blank and self.lifetimes.last_use[value] == position
        if is_blank or self.lifetimes.may_overwrite(value, node, position):
            return self.expression(value)
        return f"duplicate({self.expression(value)})"

    def operator(self, node: Node, position: int) -> None:
        if node.op == prims.CALL or node.op not in prims.ALL:
            self.call(node, position)
            return
        if isinstance(node, Wait):
            work, results = self.running.pop(node.start)
            self.lines += [f"finished({work})", f"del {work}"]
            self.unchecked += results
            return
        if isinstance(node, Loop):
            self.loop(node)
            return
        if node.op == prims.MEASURE:
            value, dim, symbol = node.args
            self.lines.append(f"{symbol} = {self.expression(value)}.{'item()' if dim is None else f'size({dim})'}")
            return
        if node.op == prims.ASSUME:
            self.lines.append(f"if not {node.args[0]}: raise Miss")
            return
        target, type = self.names[node.output], node.output.type
        if node.op == prims.WRITE:
            root, source, region, offset = node.args
            self.lines.append(f"{target} = {self.writable(root, node, position)}")
            self.lines.append(f"{self.view(node.output, region, offset)}.copy_({self.expression(source)})")
        elif node.op == prims.CONSTANT:
            self.lines.append(f"{target} = {self.bind(node.args[0])}")
        elif node.op == prims.DUPLICATE:
            self.lines.append(f"{target} = duplicate({self.expression(node.args[0])})")
        elif node.op not in (prims.EMPTY, prims.COPY):
            operands = ", ".join(map(self.expression, node.args))
            self.lines.append(f"{target} = primitive({self.bind(node.op)}, {self.bind(type)}, *[{operands}])")
        else:  # EMPTY, or a COPY that no kernel can do
            self.lines.append(f"{target} = {self.allocation(type)}")
            if node.inputs:
                self.lines.append(f"{target}.copy_({self.expression(node.args[0])})")
            elif node.args:
                self.lines.append(f"{target}.fill_({self.bind(node.args[0].value)})")

    def loop(self, node: Loop) -> None:
        """See backends/loops.py."""
        body, inputs = node.schedule, node.schedule.graph.inputs
        private = inputs[len(node.args[2] + node.args[3]) :] if node.op == prims.MAP_ROWS else ()  # the totals
        places = _places_of(node) if node.op == prims.SCAN else {}
        body = replace(body, graph=replace(body.graph, inputs=(*inputs, *places.values())))
        self.bodies[name := f"body{len(self.bodies)}"] = _Writer(body, places, private, self.chosen).program(None)
        operands = ", ".join(map(self.expression, node.args[1:]))
        types = self.bind(tuple(value and value.type for value in node.outputs))
        results = ", ".join(self.names[value] if value else "_" for value in node.outputs)
        self.lines.append(f"[{results}] = {node.op.removeprefix('prim.')}({name}, sizes, {types}, {operands})")

    def call(self, node: Node, position: int) -> None:
        outputs, arguments = list(node.outputs), dict([*enumerate(node.args), *node.kwargs.items()])
        texts = {key: self.expression(item) for key, item in arguments.items()}
        for key in reversed(node.writes):
            is_list = isinstance(arguments[key], tuple)
            copies: list[str] = []
            for value in reversed(arguments[key] if is_list else [arguments[key]]):
                written = outputs.pop()
                assert written
                copies.insert(0, self.names[written])
                self.lines.append(f"{copies[0]} = {self.writable(value, node, position)}")
            texts[key] = f"[{', '.join(copies)}]" if is_list else copies[0]
        work, unchecked = self.running.get(node, ("", self.unchecked))
        texts |= {"async_op": "True"} if work and node.op == prims.CALL else {}
        function = texts.pop(0) if node.op == prims.CALL else self.callee(node)
        if bucket := self.buckets.get(node, ()):
            self.lines += ["bucket = Bucket()"] * (node is bucket[0])
            function = "bucket.in_place" if node.op == prims.CALL else "bucket.on_copy"
        listed = [text if isinstance(key, int) else f"**{{{self.bind(key)}: {text}}}" for key, text in texts.items()]
        call = f"{function}({', '.join(listed)})"
        if work:
            call = f"({work} := {call}){'.tensor' * bool(bucket)}"
        elif node.op.startswith(("_c10d_functional", "_dtensor")):
            call = f"finished({call})"
        targets = ["_" if value is None else self.names[value] for value in outputs]
        if not any(outputs):
            self.lines.append(call)
        elif node.op != prims.CALL and torch_compat.returns_one_tensor(node.op):
            self.lines.append(f"{targets[0]} = {call}")
        else:
            self.lines.append(f"[{', '.join(targets)}] = flatten({call})")
            self.lines += ["del _"] * ("_" in targets)
        self.lines += ["bucket.start()"] * (node in bucket[-1:])
        for value in outputs:
            if value in self.read and value and node.op not in DIRECT and not value.type.sparse:
                unchecked.append(value)
        for value in node.outputs[len(outputs) :] if node.op != prims.CALL else ():
            assert value
            self.lines.append(f"if {self.names[value]}.shape != {value.type.shape}: resized({self.bind(node.op)})")

    def callee(self, node: Node) -> str:
        key = node.op, torch_compat.wraps_numbers(node.op, node.args)
        name = self.operators.setdefault(key, f"op{len(self.operators)}")
        if node.op == "aten.mkldnn_rnn_layer.default" and node.outputs[-1] in self.read:
            return f"enable_grad()({name})"  # only then does it make the workspace for its backward
        return f"with_generator({name})" if "generator" in node.writes else name

    def check_layout(self, value: Value) -> None:
        name, type = self.names[value], value.type
        dtype = self.bind(to_torch_dtype(type.dtype))
        differs = f"{name} is None or {name}.dtype is not {dtype}"
        differs += f" or {name}.stride() != {type.strides} or {name}.shape != {type.shape}"
        repair = f"conform({name}, {self.bind(type)}, {value in self.addressed})"
        self.lines.append(f"if {differs}: {name} = {repair}")
