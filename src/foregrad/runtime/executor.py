"""Writes the step that runs a graph."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from foregrad import torch_private
from foregrad.codegen.cpu import render as cpu
from foregrad.codegen.cuda import render as cuda
from foregrad.codegen.fuse import Kernel, Schedule, fuse, unfused
from foregrad.codegen.lifetimes import Lifetimes
from foregrad.codegen.repeat import repeat_cheap_work
from foregrad.codegen.simplify import simplify
from foregrad.codegen.targets import CUDA, target_of
from foregrad.ir import prims, sizes
from foregrad.ir.graph import Graph, Node, Scalar, Value
from foregrad.ir.printer import Names
from foregrad.ir.sizes import Values
from foregrad.ir.types import TensorType
from foregrad.native.compiler import build, host_target
from foregrad.native.cuda import nvrtc
from foregrad.runtime import gpu
from foregrad.runtime.source import SourceWriter
from foregrad.runtime.step import DIRECT, Step, execute
from foregrad.tensor_types import to_torch_dtype

log = logging.getLogger(__name__)


def fused_step(graph: Graph, updates: Mapping[int, Value], hidden: int = 0) -> Step:
    """`graph` must be decomposed. An output whose position is in `updates` may be stored straight into that input.
    The last `hidden` outputs are only for the backward."""
    return _Writer(repeat_cheap_work(fuse(simplify(graph, hidden))), updates).step()


def aten_step(graph: Graph) -> Step:
    """One with no kernels."""
    return _Writer(unfused(simplify(graph)), {}).step()


def interpret(graph: Graph, inputs: list[Tensor], values: Values) -> list[Tensor]:
    return execute(aten_step(graph).link(), inputs, values)


def _by_name(names: Mapping[Any, str]) -> dict[str, Any]:
    return {name: described for described, name in names.items()}


class _Writer(SourceWriter):
    def __init__(self, schedule: Schedule, updates: Mapping[int, Value]) -> None:
        super().__init__()
        self.schedule, self.lifetimes, self.names = schedule, Lifetimes(schedule, updates), Names()
        # The name of each, by what `Step` says of it.
        self.kernels: dict[tuple[str, str], str] = {}
        self.launchers: dict[tuple[str, str, int, str, str], str] = {}
        self.operators: dict[tuple[str, bool], str] = {}
        self.unchecked: list[Value] = []  # ATen results whose types may name symbols that are yet to be measured
        self.allocated: set[Value] = set()
        graph = schedule.graph
        self.types = {value.type for node in graph.nodes for value in (*node.inputs, *node.results)}
        self.read = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
        # Values whose memory we address ourselves, trusting their type.
        self.addressed = {value for node in graph.nodes if node.op in prims.ALL for value in node.inputs}

    def step(self) -> Step:
        graph, names = self.schedule.graph, self.names
        taken = (names[value] if value in self.lifetimes.last_use else "_" for value in graph.inputs)
        self.lines += [f"[{', '.join(taken)}] = inputs", "inputs.clear()", "_, threads = None, get_num_threads()"]
        for index in sorted({gpu.index_of(type.device) for type in self.types if target_of(type.device) == CUDA}):
            self.lines.append(f"queue{index}, empty{index} = gpu.queue({index}), gpu.allocator({index})")
        for value in graph.inputs:
            if value in self.addressed and not value.type.dtype.is_float:
                self.check_layout(value)  # it may be an ATen result that was saved unchecked
        for position, (step, following) in enumerate(itertools.pairwise([*self.schedule.steps, None])):
            if isinstance(step, Kernel):
                (self.launches if target_of(step.nest.device) == CUDA else self.kernel)(step)
            elif step:
                self.operator(step, position)
            if not (isinstance(following, Node) and following.op in prims.FENCES):
                while self.unchecked:
                    if self.lifetimes.last_use[value := self.unchecked.pop()] > position:
                        self.check_layout(value)
            self.lines += [f"del {names[value]}" for value in self.lifetimes.freed_after[position]]
        for value in dict.fromkeys(graph.outputs):
            if value in self.schedule.views:
                self.lines.append(f"{names[value]} = {self.expression(value)}")
        self.lines.append(f"return [{', '.join(names[value] for value in graph.outputs)}]")
        log.debug("%s", graph)
        tables = _by_name(self.operators), _by_name(self.kernels), _by_name(self.launchers)
        taken_over = set(self.lifetimes.in_place.values())
        overwritten = [position for position, value in enumerate(graph.inputs) if value in taken_over]
        return Step(self.lines, self.constants, *tables, overwritten, self.is_replayable())

    def is_replayable(self) -> bool:
        nodes, devices = self.schedule.graph.nodes, {type.device for type in self.types}
        if len(devices) != 1 or target_of(*devices) != CUDA:
            return False
        is_plain = all(
            node.op.startswith(("aten.", "prim.")) and node.op not in (prims.CALL, *prims.FENCES) for node in nodes
        )
        is_symbolic = sizes.SYMBOL.search(" ".join(self.lines)) or sizes.is_symbolic(tuple(self.constants.values()))
        return is_plain and not is_symbolic

    def allocation(self, type: TensorType) -> str:
        if not (target := target_of(type.device)):
            return f"allocate({self.bind(type)})"
        function = f"empty{gpu.index_of(type.device)}" if target == CUDA else "empty_cpu"
        return f"{function}({type.shape}, {type.strides}, {self.bind(to_torch_dtype(type.dtype))})"

    def view(self, root: Value, type: TensorType, offset: int) -> str:
        if type.dtype != root.type.dtype:
            return f"reinterpret({self.names[root]}, {self.bind(type)}, {offset})"
        return f"view({self.names[root]}, {type.shape}, {type.strides}, {offset})"

    def expression(self, item: Any) -> str:
        if isinstance(item, Value):
            if item not in self.schedule.views:
                return self.names[item]
            root, offset = self.schedule.views[item]
            return self.view(root, item.type, offset)
        if isinstance(item, Scalar):
            return f"scalar({self.bind(item.value)}, {self.bind(to_torch_dtype(item.dtype))})"
        if type(item) is tuple:
            return f"[{', '.join(map(self.expression, item))}]"
        return repr(item) if item is None or type(item) in (int, bool) else self.bind(item)

    def kernel(self, kernel: Kernel) -> None:
        source, pointers, numbers = cpu.render(kernel, host_target().vector_bytes, self.lifetimes.in_place)
        key = source, "p" * len(pointers) + "".join("f" if number.kind is float else "i" for number in numbers)
        if key not in self.kernels:
            self.kernels[key] = f"kernel{len(self.kernels)}"
            build(source)  # in the background, while the others are written
        arguments = [*self.addresses(kernel, pointers), *map(str, numbers)]
        self.lines.append(f"if error := {self.kernels[key]}(runtime, threads, {', '.join(arguments)}): fail(error)")

    def launches(self, kernel: Kernel) -> None:
        device, in_place, partials = kernel.nest.device, self.lifetimes.in_place, set[Value]()
        for launch in cuda.render(kernel, in_place):
            floats = [*(own.kind is float for own in launch.numbers), *(own.dtype.is_float for own in launch.elements)]
            codes = "Q" * len(launch.pointers) + "".join("qd"[is_float] for is_float in floats)
            key = launch.source, launch.name, launch.threads, codes, device
            if key not in self.launchers:
                self.launchers[key] = f"launch{len(self.launchers)}"
                nvrtc.build(launch.source, gpu.architecture_of(device))
            partials |= {buffer for buffer, _ in launch.pointers if buffer not in self.lifetimes.last_use}
            arguments = [*self.addresses(kernel, launch.pointers), *map(str, launch.numbers)]
            for own in launch.elements:
                assert own.buffer
                arguments.append(f"{self.view(own.buffer, TensorType((), (), own.dtype), own.offset)}.item()")
            # What torch's allocator gives is aligned.
            foreign = [own for own in launch.aligned if own not in self.allocated or own in in_place]
            misfits = [*(f"{self.names[own]}.data_ptr() & 15" for own in foreign), *map(str, launch.misfits)]
            settings = f"queue{gpu.index_of(device)}, {(*launch.grid, 1)}, {' or '.join(misfits) or 0}"
            self.lines.append(f"{self.launchers[key]}({settings}, {launch.needs_widening}, {', '.join(arguments)})")
        self.lines += sorted(f"del {self.names[buffer]}" for buffer in partials)

    def addresses(self, kernel: Kernel, pointers: Sequence[tuple[Value, int]]) -> list[str]:
        """First allocates what the kernel writes."""
        reads = kernel.nest.reads
        for buffer, _ in pointers:
            if buffer not in reads and buffer not in self.allocated:
                self.allocated.add(buffer)
                target = self.lifetimes.in_place.get(buffer)
                self.lines.append(
                    f"{self.names[buffer]} = {self.names[target] if target else self.allocation(buffer.type)}"
                )
        return [f"{self.names[buffer]}.data_ptr()" + f" + {offset}" * bool(offset) for buffer, offset in pointers]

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
        if not targets:
            self.lines.append(call)
        elif torch_private.returns_one_tensor(node.op):
            self.lines.append(f"{targets[0]} = {call}")
        else:
            self.lines.append(f"[{', '.join(targets)}] = flatten({call})")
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
