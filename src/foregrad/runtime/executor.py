"""Writes the step that runs a graph."""

import itertools
import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from foregrad import torch_private
from foregrad.codegen.counters import store_counters_last
from foregrad.codegen.cpu.chains import with_chains
from foregrad.codegen.cpu.routines import with_routines
from foregrad.codegen.fuse import Kernel, Schedule, fuse, unfused
from foregrad.codegen.padded_sums import assemble_padded_sums
from foregrad.codegen.repeat import repeat_cheap_work
from foregrad.codegen.scatters import scatter_onto_addends
from foregrad.codegen.simplify import simplify
from foregrad.codegen.summed_products import join_summed_products
from foregrad.codegen.targets import CUDA, target_of
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value
from foregrad.ir.sizes import Values
from foregrad.runtime.buffers import BufferWriter
from foregrad.runtime.cpu_calls import CpuCalls
from foregrad.runtime.gpu_calls import GpuCalls
from foregrad.runtime.recovery import EFFECTS_DONE, is_collective, is_effect
from foregrad.runtime.step import DIRECT, Step, execute
from foregrad.runtime.watching import WatchedStep, Watcher
from foregrad.tensor_types import to_torch_dtype

log = logging.getLogger(__name__)


Watch = tuple[Watcher, Graph]  # and the traced graph that a step is for


def fused_step(
    graph: Graph,
    updates: Mapping[int, Value],
    hidden: int = 0,
    watch: Watch | None = None,
    private: Collection[Value] = (),
) -> Step:
    """`graph` must be decomposed. An output whose position is in `updates` may be stored straight into that input.
    The last `hidden` outputs are only for the backward. As a rule, nobody else holds the `private` inputs."""
    schedule = schedule_of(graph, hidden)
    if not watch:
        schedule = store_counters_last(with_chains(schedule), updates)
    return planned_step(with_routines(schedule), updates, watch, private)


def schedule_of(graph: Graph, hidden: int = 0) -> Schedule:
    graph = scatter_onto_addends(simplify(graph, hidden))
    for rewrite in (assemble_padded_sums, join_summed_products):
        if (rewritten := rewrite(graph)) is not graph:
            graph = simplify(rewritten, hidden)
    return repeat_cheap_work(fuse(graph))


def planned_step(
    schedule: Schedule, updates: Mapping[int, Value], watch: Watch | None, private: Collection[Value]
) -> Step:
    if watch and watch[0].wants_tensors and schedule.reused is None:
        schedule = replace(schedule, reused={})  # so that nothing lies in the arena
    return _Writer(schedule, updates, private).step(watch)


def aten_step(graph: Graph) -> Step:
    """One with no kernels."""
    return _Writer(unfused(simplify(graph)), {}).step()


def interpret(graph: Graph, inputs: list[Tensor], values: Values) -> list[Tensor]:
    return execute(aten_step(graph).link(), inputs, values)


def _by_name(names: Mapping[Any, str]) -> dict[str, Any]:
    return {name: described for described, name in names.items()}


class _Writer(BufferWriter):
    def __init__(self, schedule: Schedule, updates: Mapping[int, Value], private: Collection[Value] = ()) -> None:
        super().__init__(schedule, updates)
        self.cpu, self.gpu = CpuCalls(self, private), GpuCalls(self)
        self.operators: dict[tuple[str, bool], str] = {}  # the name of each, by what `Step` says of it
        self.unchecked: list[Value] = []  # ATen results whose types may name symbols that are yet to be measured
        self.sources: dict[int, str] = {}
        self.effects: int | None = 0  # so far, as EFFECTS_DONE will have it
        self.has_overwritten = False  # an input
        graph = schedule.graph
        # Values whose memory we address ourselves, trusting their type.
        self.addressed = {value for node in graph.nodes if node.op in prims.ALL for value in node.inputs}
        self.addressed.update(*(step.nest.reads for step in schedule.steps if isinstance(step, Kernel)))
        self.read = {*graph.outputs, *self.addressed, *(value for node in graph.nodes for value in node.inputs)}

    def step(self, watch: Watch | None = None) -> Step:
        graph, names = self.schedule.graph, self.names
        taken = (names[value] if value in self.lifetimes.last_use else "_" for value in graph.inputs)
        self.lines += ["lap = start(inputs, sizes)"] * bool(watch)
        self.lines += [f"[{', '.join(taken)}] = inputs", "inputs.clear()", "_, threads = None, get_num_threads()"]
        self.cpu.start()
        self.gpu.start()
        for value in graph.inputs:
            if value in self.addressed and not value.type.dtype.is_float:
                self.check_layout(value)  # it may be an ATen result that was saved unchecked
        for position, (step, following) in enumerate(itertools.pairwise([*self.schedule.steps, None])):
            assert step
            self.add(step, position)
            if not (isinstance(following, Node) and following.op in prims.FENCES):
                while self.unchecked:
                    if self.lifetimes.last_use[value := self.unchecked.pop()] > position:
                        self.check_layout(value)
            if watch:
                self.lap(step, position, watch[0].wants_tensors)
            self.cpu.free(self.lifetimes.freed_after[position])
        self.cpu.end()
        self.gpu.end()
        for value in dict.fromkeys(graph.outputs):
            if value in self.schedule.views:
                self.lines.append(f"{names[value]} = {self.expression(value)}")
        self.lines.append(f"return [{', '.join(names[value] for value in graph.outputs)}]")
        log.debug("%s", graph)
        if watch:
            watched = WatchedStep(watch[1], self.schedule, self.sources, self.lines, self.gpu.devices)
            self.constants["start"] = watch[0].watch(watched)
        tables = _by_name(self.operators), _by_name(self.cpu.kernels), self.cpu.sequences, _by_name(self.gpu.launchers)
        taken_over = set(self.lifetimes.in_place.values())
        overwritten = [position for position, value in enumerate(graph.inputs) if value in taken_over]
        is_replayable = self.gpu.is_replayable() and not watch
        is_all_native = all(isinstance(step, Kernel) or step.op == prims.ROUTINE for step in self.schedule.steps)
        is_all_native &= not self.reinterprets
        return Step(self.lines, self.constants, *tables, overwritten, is_replayable, is_all_native)

    def lap(self, step: Kernel | Node, position: int, shows_tensors: bool) -> None:
        self.cpu.finish()
        self.sources[position], self.source = self.source, ""
        written = (step.stored if isinstance(step, Kernel) else step.results) if shows_tensors else ()
        tensors = {own: self.view(own, own.type, 0) if own in self.reshaped else self.names[own] for own in written}
        self.lines.append(f"lap({position}, {{{', '.join(f'{self.bind(own)}: {tensors[own]}' for own in written)}}})")

    def add(self, step: Kernel | Node, position: int) -> None:
        self.has_overwritten |= isinstance(step, Kernel) and not self.lifetimes.in_place.keys().isdisjoint(step.stored)
        if isinstance(step, Kernel) and target_of(step.nest.device) != CUDA:
            self.cpu.kernel(step)
        elif isinstance(step, Kernel):
            self.cpu.finish()
            self.gpu.kernel(step)
        elif step.op == prims.ROUTINE:
            self.cpu.routine(step)
        else:
            self.cpu.finish()
            if self.effects is not None and (self.has_overwritten or is_collective(step)):
                self.note_effects(None)
            self.operator(step, position)
            if self.effects is not None and is_effect(step):
                self.note_effects(self.effects + 1)

    def note_effects(self, count: int | None) -> None:
        self.effects = count
        self.lines.append(f"{EFFECTS_DONE} = {count}")

    def writable(self, value: Value, node: Node, position: int) -> str:
        """The value itself if nothing else will see it change, or else a copy."""
        if self.lifetimes.may_overwrite(value, node, position):
            return self.expression(value)
        return f"duplicate({self.expression(value)})"

    def operator(self, node: Node, position: int) -> None:
        if node.op == prims.CALL or node.op not in prims.ALL:
            self.call(node, position)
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
        function = texts.pop(0) if node.op == prims.CALL else self.callee(node)
        listed = [text if isinstance(key, int) else f"**{{{self.bind(key)}: {text}}}" for key, text in texts.items()]
        call = f"{function}({', '.join(listed)})"
        if node.op.startswith(("_c10d_functional", "_dtensor")):
            call = f"finished({call})"
        targets = ["_" if value is None else self.names[value] for value in outputs]
        if not any(outputs):
            self.lines.append(call)
        elif torch_private.returns_one_tensor(node.op):
            self.lines.append(f"{targets[0]} = {call}")
        else:
            self.lines.append(f"[{', '.join(targets)}] = flatten({call})")
            self.lines += ["del _"] * ("_" in targets)
        for value in outputs:
            if value in self.read and value and node.op not in DIRECT and not value.type.sparse:
                self.unchecked.append(value)

    def callee(self, node: Node) -> str:
        key = node.op, torch_private.wraps_numbers(node.op, node.args)
        name = self.operators.setdefault(key, f"op{len(self.operators)}")
        if node.op == "aten.mkldnn_rnn_layer.default" and node.outputs[-1] in self.read:
            return f"enable_grad()({name})"  # only then does it make the workspace for its backward
        return name

    def check_layout(self, value: Value) -> None:
        name, type = self.names[value], value.type
        dtype = self.bind(to_torch_dtype(type.dtype))
        differs = f"{name} is None or {name}.dtype is not {dtype}"
        differs += f" or {name}.stride() != {type.strides} or {name}.shape != {type.shape}"
        repair = f"conform({name}, {self.bind(type)}, {value in self.addressed})"
        self.lines.append(f"if {differs}: {name} = {repair}")
