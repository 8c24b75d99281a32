"""The part of a step's writer that calls C kernels."""

from collections.abc import Collection, Iterable
from typing import Any

from foregrad.codegen.arena import lay_out, plan_arena
from foregrad.codegen.cpu.render import render
from foregrad.codegen.fuse import Kernel
from foregrad.codegen.labels import name_of
from foregrad.ir.graph import Node, Value
from foregrad.ir.sizes import evaluate, is_symbolic
from foregrad.native.compiler import build, host_target
from foregrad.runtime.buffers import BufferWriter
from foregrad.runtime.sequence import Argument, Calls, Draft

# A sequence's results are allocated before it, and what it has read is freed after it. So it ends past this many bytes.
MAX_HELD_BYTES = 1 << 23


class CpuCalls:
    def __init__(self, writer: BufferWriter) -> None:
        self.writer, self.arena = writer, plan_arena(writer.lifetimes)
        self.offsets: list[int] = []  # in the arena, unless they depend on the call
        self.kernels: dict[str, str] = {}  # the name for each source
        self.sequences: dict[str, Calls] = {}
        self.draft, self.freed, self.held = Draft(), list[Value](), 0

    def start(self) -> None:
        _, lengths, events = self.arena
        if is_symbolic(lengths):
            self.writer.lines.append(f"offsets, size = lay_out({lengths}, {self.writer.bind(events)})")
            self.writer.lines.append("block = blocks.take(size)")
        elif events:
            self.offsets, size = lay_out(lengths, events)
            self.writer.lines.append(f"block = blocks.take({size})")

    def end(self) -> None:
        self.finish()
        self.writer.lines += ["blocks.give_back(block)"] * bool(self.arena.events)

    def kernel(self, kernel: Kernel) -> None:
        source, pointers, numbers = render(kernel, host_target().vector_bytes, self.writer.lifetimes.in_place)
        self._call(kernel, source, [self._address(*pointer, kernel.stored) for pointer in pointers], numbers)

    def routine(self, node: Node) -> None:
        source, operands, numbers = node.args
        addresses = [(0, 0)] * (len(operands) + len(node.outputs))
        for position, value in enumerate((*operands, *node.outputs)):
            if value:
                root, offset = self.writer.schedule.views.get(value, (value, 0))
                addresses[position] = self._address(root, offset * value.type.dtype.itemsize, node.outputs)
        self._call(node, source, addresses, numbers)

    def free(self, buffers: Iterable[Value]) -> None:
        tensors = [buffer for buffer in buffers if buffer not in self.arena.buffers]
        self.freed += tensors
        self.held += sum(evaluate(buffer.type.nbytes) for buffer in tensors)
        if self.held > MAX_HELD_BYTES or not self.draft.calls:
            self.finish()

    def finish(self) -> None:
        """Writes the call for the kernels so far."""
        draft, lines = self.draft, self.writer.lines
        if draft.calls:
            self.sequences[name := f"sequence{len(self.sequences)}"] = Calls(draft.codes, draft.calls)
            lines.append(f"if error := {name}({', '.join(draft.slots)}): fail(error)")
        if self.freed:
            lines.append(f"del {', '.join(self.writer.names[buffer] for buffer in self.freed)}")
        self.draft, self.freed, self.held = Draft(), [], 0

    def _call(self, step: Kernel | Node, source: str, addresses: list[Argument], numbers: Iterable[Any]) -> None:
        if source not in self.kernels:
            self.kernels[source] = f"{name_of(step)}_{len(self.kernels)}"
            build(source)  # in the background, while the others are written
        self.draft.calls.append((self.kernels[source], [*addresses, *map(self.draft.number, numbers)]))

    def _address(self, buffer: Value, offset: Any, written: Collection[Value | None]) -> Argument:
        if (number := self.arena.buffers.get(buffer)) is not None:
            if self.offsets:
                return self.draft.argument("block[0]", self.offsets[number] + offset)
            return self.draft.argument(f"block[0] + offsets[{number}]", offset)
        if buffer in written:
            self.writer.allocate(buffer)
            self.held += evaluate(buffer.type.nbytes)
        return self.draft.argument(f"{self.writer.names[buffer]}.data_ptr()", offset)
