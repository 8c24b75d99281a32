"""Turns a graph into a Python function that calls its kernels and ATen operators in order.

The function takes a list of inputs and empties it, and drops each tensor after its last use, so memory is released as
the step goes. Call it through `execute`.
"""

import ctypes
import itertools
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_private
from foregrad.codegen.cpu.render import render
from foregrad.codegen.fuse import Kernel, Schedule, fuse, unfused
from foregrad.codegen.lifetimes import Lifetimes
from foregrad.codegen.simplify import simplify
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Value
from foregrad.ir.printer import Names
from foregrad.ir.sizes import Values
from foregrad.ir.types import TensorType
from foregrad.native.compiler import build, host_target
from foregrad.native.threads import runtime_address
from foregrad.runtime import support
from foregrad.runtime.source import SourceWriter
from foregrad.tensor_types import allocate, reinterpret, to_torch_dtype

Executable = Callable[[list[Tensor], Values], list[Tensor]]
log = logging.getLogger(__name__)

# These bindings cost a third of a call through torch.ops, and always give a contiguous result.
_DIRECT = {"aten.mm.default": torch.mm, "aten.addmm.default": torch.addmm, "aten.bmm.default": torch.bmm}


def compile_graph(graph: Graph, updates: Mapping[int, Value] | None = None) -> Executable:
    """`graph` must be decomposed. An output whose position is in `updates` may be stored straight into that input."""
    return _Writer(fuse(simplify(graph)), updates or {}).function()


def interpret(graph: Graph, inputs: list[Tensor], sizes: Values) -> list[Tensor]:
    """Runs a graph as it was traced, with no kernels."""
    return execute(_Writer(unfused(graph), {}).function(), inputs, sizes)


def execute(step: Executable, inputs: list[Tensor], sizes: Values) -> list[Tensor]:
    """Runs a step with autograd and autocast off: what they do is in the graph already."""
    grad_enabled = torch.is_grad_enabled()
    torch_private.set_grad_enabled(False)
    try:
        with torch_private.below_autograd():
            if not torch_private.any_autocast():
                return step(inputs, sizes)
            with torch_private.no_autocast():
                return step(inputs, sizes)
    finally:
        torch_private.set_grad_enabled(grad_enabled)


class _Writer(SourceWriter):
    def __init__(self, schedule: Schedule, updates: Mapping[int, Value]) -> None:
        super().__init__()
        self.schedule, self.lifetimes, self.names = schedule, Lifetimes(schedule, updates), Names()
        self.scope |= {"get_num_threads": torch.get_num_threads, "fail": support.raise_kernel_error}
        self.builds: dict[str, tuple[str, list[Any], Future[ctypes.CDLL]]] = {}  # a name and C types, by source
        self.unchecked: list[Value] = []  # ATen results whose types may name symbols that are yet to be measured
        self.allocated: set[Value] = set()
        graph = schedule.graph
        self.read = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
        # Values whose memory we address ourselves, trusting their type.
        self.addressed = {value for node in graph.nodes if node.op in prims.ALL for value in node.inputs}

    def function(self) -> Executable:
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
        function = self.define("step")
        for name, types, library in self.builds.values():
            self.scope[name] = kernel = library.result()["kernel"]
            kernel.argtypes = [ctypes.c_void_p, ctypes.c_int, *types]
        return function

    def allocation(self, type: TensorType) -> str:
        if type.device != "cpu":
            return f"{self.bind(allocate)}({self.bind(type)})"
        dtype = self.bind(to_torch_dtype(type.dtype))
        return f"{self.bind(torch_private.empty_cpu)}({type.shape}, {type.strides}, {dtype})"

    def view(self, root: Value, type: TensorType, offset: int) -> str:
        if type.dtype != root.type.dtype:
            return f"{self.bind(reinterpret)}({self.names[root]}, {self.bind(type)}, {offset})"
        return f"{self.bind(torch_private.reinterpret)}({self.names[root]}, {type.shape}, {type.strides}, {offset})"

    def expression(self, item: Any) -> str:
        if isinstance(item, Value):
            if item not in self.schedule.views:
                return self.names[item]
            root, offset = self.schedule.views[item]
            return self.view(root, item.type, offset)
        if type(item) is tuple:
            return f"[{', '.join(map(self.expression, item))}]"
        return repr(item) if item is None or type(item) in (int, bool) else self.bind(item)

    def kernel(self, kernel: Kernel) -> None:
        source, pointers, numbers = render(kernel, host_target().vector_bytes, self.lifetimes.in_place)
        if source not in self.builds:
            types = [ctypes.c_double if number.kind is float else ctypes.c_int64 for number in numbers]
            self.builds[source] = (
                f"kernel{len(self.builds)}",
                [*[ctypes.c_void_p] * len(pointers), *types],
                build(source),
            )
        for buffer, _ in pointers:
            if buffer in kernel.stored and buffer not in self.allocated:
                self.allocated.add(buffer)
                target = self.lifetimes.in_place.get(buffer)
                self.lines.append(
                    f"{self.names[buffer]} = {self.names[target] if target else self.allocation(buffer.type)}"
                )
        addresses = (f"{self.names[buffer]}.data_ptr()" + f" + {offset}" * bool(offset) for buffer, offset in pointers)
        call = f"{self.builds[source][0]}({runtime_address()}, threads, {', '.join([*addresses, *map(str, numbers)])})"
        self.lines.append(f"if error := {call}: fail(error)")

    def writable(self, value: Value, node: Node, position: int) -> str:
        """The value itself if nothing else will see it change, or else a copy."""
        if self.lifetimes.may_overwrite(value, node, position):
            return self.expression(value)
        return f"{self.bind(support.duplicate)}({self.expression(value)})"

    def operator(self, node: Node, position: int) -> None:
        if node.op == prims.CALL or node.op not in prims.ALL:
            self.call(node, position)
            return
        if node.op == prims.MEASURE:
            value, dim, symbol = node.args
            self.lines.append(f"{symbol} = {self.expression(value)}.{'item()' if dim is None else f'size({dim})'}")
            return
        if node.op == prims.ASSUME:
            self.lines.append(f"if not {node.args[0]}: raise {self.bind(support.Miss)}")
            return
        target, type = self.names[node.output], node.output.type
        if node.op == prims.WRITE:
            root, source, region, offset = node.args
            self.lines.append(f"{target} = {self.writable(root, node, position)}")
            self.lines.append(f"{self.view(node.output, region, offset)}.copy_({self.expression(source)})")
        elif node.op == prims.CONSTANT:
            self.lines.append(f"{target} = {self.bind(node.args[0])}")
        elif node.op == prims.DUPLICATE:
            self.lines.append(f"{target} = {self.bind(support.duplicate)}({self.expression(node.args[0])})")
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
        function = texts.pop(0) if node.op == prims.CALL else self.bind(self.callee(node))
        listed = [text if isinstance(key, int) else f"**{{{self.bind(key)}: {text}}}" for key, text in texts.items()]
        call = f"{function}({', '.join(listed)})"
        if node.op.startswith(("_c10d_functional", "_dtensor")):
            call = f"{self.bind(support.finished)}({call})"
        targets = ["_" if value is None else self.names[value] for value in outputs]
        if not targets:
            self.lines.append(call)
        elif torch_private.returns_one_tensor(node.op):
            self.lines.append(f"{targets[0]} = {call}")
        else:
            self.lines.append(f"[{', '.join(targets)}] = {self.bind(support.flatten)}({call})")
        for value in outputs:
            if value in self.read and value and node.op not in _DIRECT and not value.type.sparse:
                self.unchecked.append(value)

    def callee(self, node: Node) -> Callable[..., Any]:
        function: Any = _DIRECT.get(node.op) or torch_private.callable_for(node.op, node.args)
        if node.op == "aten.mkldnn_rnn_layer.default" and node.outputs[-1] in self.read:
            return torch.enable_grad()(function)  # only then does it make the workspace for its backward
        return function

    def check_layout(self, value: Value) -> None:
        name, type = self.names[value], value.type
        dtype = self.bind(to_torch_dtype(type.dtype))
        differs = f"{name} is None or {name}.dtype is not {dtype}"
        differs += f" or {name}.stride() != {type.strides} or {name}.shape != {type.shape}"
        repair = f"{self.bind(support.conform)}({name}, {self.bind(type)}, {value in self.addressed})"
        self.lines.append(f"if {differs}: {name} = {repair}")
