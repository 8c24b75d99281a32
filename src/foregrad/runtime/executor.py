"""Writes the step that runs a graph."""

import itertools
import logging
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from foregrad import torch_private
from foregrad.codegen.cpu.render import render
from foregrad.codegen.fuse import Kernel, Schedule, fuse, unfused
from foregrad.codegen.lifetimes import Lifetimes
from foregrad.codegen.simplify import simplify
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Scalar, Value
from foregrad.ir.printer import Names
from foregrad.ir.sizes import Values
from foregrad.ir.types import TensorType
from foregrad.native.compiler import build, host_target
from foregrad.runtime.source import SourceWriter
from foregrad.runtime.step import DIRECT, Step, execute
from foregrad.tensor_types import to_torch_dtype

log = logging.getLogger(__name__)


def fused_step(graph: Graph, updates: Mapping[int, Value]) -> Step:
    """`graph` must be decomposed. An output whose position is in `updates` may be stored straight into that input."""
    return _Writer(fuse(simplify(graph)), updates).step()


def aten_step(graph: Graph) -> Step:
    """One with no kernels."""
    return _Writer(unfused(simplify(graph)), {}).step()


def interpret(graph: Graph, inputs: list[Tensor], sizes: Values) -> list[Tensor]:
    return execute(aten_step(graph).link(), inputs, sizes)


class _Writer(SourceWriter):
    def __init__(self, schedule: Schedule, updates: Mapping[int, Value]) -> None:
        super().__init__()
        self.schedule, self.lifetimes, self.names = schedule, Lifetimes(schedule, updates), Names()
        # The name of each, by what `Step` says of it.
        self.kernels: dict[tuple[str, str], str] = {}
        self.operators: dict[tuple[str, bool], str] = {}
        self.unchecked: list[Value] = []  # ATen results whose types may name symbols that are yet to be measured
        self.allocated: set[Value] = set()
        graph = schedule.graph
        self.read = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
        # Values whose memory we address ourselves, trusting their type.
        self.addressed = {value for node in graph.nodes if node.op in prims.ALL for value in node.inputs}

    def step(self) -> Step:
        graph, names = self.schedule.graph, self.names
        taken = (names[value] if value in self.lifetimes.last_use else "_" for value in graph.inputs)
        self.lines += [f"[{', '.join(taken)}] = inputs", "inputs.clear()", "_, threads = None, get_num_threads()"]
        for value in graph.inputs:
            if value in self.addressed and not value.type.dtype.is_float:
                self.check_layout(value)  # it may be an ATen result that was saved unchecked
        for position, (step, following) in enumerate(itertools.pairwise([*self.schedule.steps, None])):
            if isinstance(step, Kernel):
                self.kernel(step)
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
        operators = {name: operator for operator, name in self.operators.items()}
        return Step(self.lines, self.constants, operators, {name: kernel for kernel, name in self.kernels.items()})

    def allocation(self, type: TensorType) -> str:
        if type.device != "cpu":
            return f"allocate({self.bind(type)})"
        return f"empty_cpu({type.shape}, {type.strides}, {self.bind(to_torch_dtype(type.dtype))})"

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
        source, pointers, numbers = render(kernel, host_target().vector_bytes, self.lifetimes.in_place)
        key = source, "p" * len(pointers) + "".join("f" if number.kind is float else "i" for number in numbers)
        if key not in self.kernels:
            self.kernels[key] = f"kernel{len(self.kernels)}"
            build(source)  # in the background, while the others are written
        for buffer, _ in pointers:
            if buffer in kernel.stored and buffer not in self.allocated:
                self.allocated.add(buffer)
                target = self.lifetimes.in_place.get(buffer)
                self.lines.append(
                    f"{self.names[buffer]} = {self.names[target] if target else self.allocation(buffer.type)}"
                )
        addresses = (f"{self.names[buffer]}.data_ptr()" + f" + {offset}" * bool(offset) for buffer, offset in pointers)
        call = f"{self.kernels[key]}(runtime, threads, {', '.join([*addresses, *map(str, numbers)])})"
        self.lines.append(f"if error := {call}: fail(error)")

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
