"""The part of a program's writer that calls C kernels."""

import functools
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from foregrad.backends.buffers import BufferWriter
from foregrad.backends.cpu.arena import lay_out
from foregrad.backends.cpu.chunks import Chunk, Shift, at_height
from foregrad.backends.cpu.kernels import Generator
from foregrad.backends.cpu.library.aten_equivalent import Rerunnable
from foregrad.backends.cpu.library.matmul import TileFunction, is_matmul
from foregrad.backends.cpu.library.registry import KERNELS
from foregrad.backends.cpu.library.tile_functions import TileKernel, tile_kernels
from foregrad.backends.cpu.memory import LARGE_BYTES
from foregrad.backends.cpu.reuse import headroom, place_buffers
from foregrad.backends.cpu.scan import Moving, NativeScan
from foregrad.backends.cpu.sequence import Argument, Calls, Draft
from foregrad.backends.cpu.tiled_fusion import TiledFusion, scratch_of
from foregrad.backends.interface import MAX_HELD_BYTES, CallWriter
from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.schedule import Call, Kernel, LibraryCall, bytes_of, name_of
from foregrad.ir.sizes import Formula, evaluate, is_symbolic
from foregrad.ir.types import TensorType
from foregrad.native.compiler import build, host_target

MAX_SEQUENCE_BYTES = 1 << 27  # allocated and freed, since Ctrl-C waits for a sequence to end


class _Call(NamedTuple):
    label: str
    source: str
    pointers: Sequence[tuple[Value, Any] | None]  # each one's buffer and offset in bytes
    numbers: Sequence[Any]
    lanes: int | None = None  # if it is generated


class CpuCalls(CallWriter):
    def __init__(self, writer: BufferWriter, private: Collection[Value]) -> None:
        super().__init__(writer, private)
        self.arena, self.reused = place_buffers(writer.lifetimes, private)
        self.has_budget = writer.schedule.reused is not None
        self.headroom = headroom(writer.lifetimes, self.arena, self.reused, private)
        self.offsets: list[int] = []  # in the arena, unless they depend on the call
        self.kernels: dict[str, str] = {}  # the name for each source
        self.families: dict[int, list[str]] = {}  # the names of the generated ones, by their lanes
        self.generate = Generator(host_target().vector_bytes)
        self.sequences: dict[str, Calls] = {}
        self.draft, self.freed, self.held, self.made = Draft(), list[Value](), 0, 0

    def allocator(self, type: TensorType) -> str:
        return "empty_large" if evaluate(type.nbytes) >= LARGE_BYTES else "empty_cpu"

    def part(self) -> Any:
        kernels = {name: source for source, name in self.kernels.items()}
        return {"kernels": kernels, "families": [*self.families.values()], "sequences": self.sequences}

    def start(self) -> None:
        _, lengths, events = self.arena
        if is_symbolic(lengths):
            self.writer.lines.append(f"offsets, size = lay_out({lengths}, {self.writer.bind(events)})")
            self.writer.lines.append("block = blocks.take(size)")
        elif events:
            self.offsets, size = lay_out(lengths, events)
            self.writer.lines.append(f"block = blocks.take({size})")

    def end(self) -> None:
        self.flush()
        self.writer.lines += ["blocks.give_back(block)"] * bool(self.arena.events)

    def add(self, call: Kernel | LibraryCall) -> None:
        if isinstance(call, Kernel):
            self._kernel(call)
        elif isinstance(call.details, TiledFusion):
            self._tiled_fusion(call, call.details)
        elif isinstance(call.details, NativeScan):
            self._scan(call, call.details)
        else:
            self._library_call(call)

    def _call_of(self, call: Call, views: Mapping[Value, tuple[Value, int]], in_place: Mapping[Value, Value]) -> _Call:
        if isinstance(call, Kernel):
            return _Call(name_of(call), *self.generate(call, in_place))

        def pointer(value: Value) -> tuple[Value, Any]:
            root, offset = views.get(value, (value, 0))
            return root, offset * value.type.dtype.itemsize

        kernel = KERNELS[call.op]
        pointers = [pointer(value) if value else None for value in kernel.pointers(call)]
        return _Call(name_of(call), kernel.source, pointers, [*kernel.numbers(call)])

    def _kernel(self, kernel: Kernel) -> None:
        (first, *others), reads = kernel.nest.members, kernel.nest.reads
        overwritten = {new: old for new, old in self._take_over(kernel.stored).items() if old in reads}
        if overwritten and not others and first.node.op == prims.COPY:
            return
        call = self._call_of(kernel, {}, self.writer.lifetimes.in_place | overwritten)
        self._add(call, self.draft, lambda buffer, offset: self._address(buffer, offset, kernel.stored))

    def _library_call(self, call: LibraryCall) -> None:
        moved = {old: (new, 0) for new, old in self._take_over(call.results).items() if old in call.inputs}
        written = self._call_of(call, ChainMap(moved, self.writer.schedule.views), {})
        if isinstance(call.details, Rerunnable):
            self.draft.reruns.append((len(self.draft.calls), call.details.rerun))
            written = written._replace(numbers=[*written.numbers, *call.details.numbers])
        self._add(written, self.draft, lambda buffer, offset: self._address(buffer, offset, call.outputs))
        for part in call.details if is_matmul(call) and call.details else ():
            self.draft.calls[-1][1].extend(self._matmul_kernel(call, part))
        for function in tile_kernels(call):
            self.draft.calls[-1][1].extend(self._attention_kernel(function))

    def _tile_kernel(self, kernel: Kernel, in_place: Mapping[Value, Value]) -> tuple[list[Argument], Any, Any]:
        """One that a library kernel calls: its table and the count of its arguments, and then those."""
        source, pointers, numbers, lanes = self.generate(kernel, in_place, is_tile=True)
        self.writer.source, calls = source, [(self._name(name_of(kernel), source, lanes), list[Argument]())]
        self.sequences[name := f"tile{len(self.sequences)}"] = Calls("", calls)
        return (
            [self.draft.argument(f"{name}.table"), self.draft.number(len(pointers) + len(numbers))],
            pointers,
            numbers,
        )

    def _attention_kernel(self, function: TileKernel) -> list[Argument]:
        """As native/c/attention_formula.h reads it."""
        (words, pointers, numbers), number = self._tile_kernel(function.kernel, function.in_place), self.draft.number
        for buffer, _ in pointers:
            tensor, terms = function.sources[buffer]
            words += [self._address_of(tensor, ()) if tensor else number(0), *map(number, terms)]
        for formula in numbers:
            is_size = [int(formula == size) for size in function.sizes]
            words += map(number, (0 if any(is_size) else formula, 0, 0, 0, 0, *is_size, 0, 0))
        return words

    def _matmul_kernel(self, call: LibraryCall, function: TileFunction) -> list[Argument]:
        """As native/c/matmul_operands.h reads it."""
        (words, pointers, numbers), number = self._tile_kernel(function.kernel, function.in_place), self.draft.number
        for buffer, offset in pointers:
            if not (terms := function.pointers.get((buffer, offset))):
                words += map(number, (0, 0, 0, 0, 0, 1))
                continue
            words += [self._address(buffer, offset + terms[0], call.outputs), *map(number, (*terms[1:], 0, 0, 0))]
        for formula in numbers:
            constant, *factors = function.numbers.get(formula, (formula, 0, 0))
            words += map(number, (constant, 0, 0, *factors, 0))
        return words

    def _take_over(self, results: Iterable[Value]) -> dict[Value, Value]:
        reused = {new: self.reused[new] for new in results if new in self.reused and new not in self.writer.allocated}
        for result, operand in reused.items():
            self.writer.take_over(result, operand, operand in self.private)
        return reused

    def _tiled_fusion(self, node: Node, fusion: TiledFusion) -> None:
        """The body's table has a slot for each buffer and formula, which is filled in for each chunk."""
        body, scratch, draft = Draft(), scratch_of(fusion), self.draft
        scratch_slot, _ = body.argument("scratch")
        names, meanings = dict[tuple[Value, Shift], str](), dict[str, Any]()

        def address(chunk: Chunk, buffer: Value, offset: int) -> Argument:
            key = buffer, chunk.shifts[buffer]
            slot = 0 if buffer in fusion.locals else body.argument(names.setdefault(key, f"buffer{len(names)}"))[0]
            return (scratch_slot, scratch.parts[buffer] + offset) if buffer in scratch.parts else (slot, offset)

        for chunk in fusion.chunks:
            call = self._call_of(chunk.call, chunk.views, {})
            meanings |= {str(number): number for number in call.numbers}
            self._add(call, body, functools.partial(address, chunk))
        meanings |= {name: key for key, name in names.items()}
        slots = [meanings[name] for name, slot in body.slots.items() if slot > scratch_slot]
        self.sequences[name := f"tiled_fusion{len(self.sequences)}"] = Calls("", body.calls)
        count, height, last_height = fusion.cut.shared_by(torch.get_num_threads())
        size = f"min(threads, {count}) * {scratch.size}"
        self.writer.lines.append(f"scratch = empty_large(({size},), (1,), {self.writer.bind(torch.uint8)})")
        arguments = [draft.argument(f"{name}.table"), draft.number(count)]
        arguments += [draft.argument("scratch.data_ptr()"), (0, scratch.size), (0, len(slots))]
        given = dict(zip(fusion.buffers, (*node.inputs, *node.results), strict=True))
        for slot in slots:
            if isinstance(slot, Formula):
                usual, last = at_height(slot, height), at_height(slot, last_height)
                arguments += map(draft.number, (usual, 0 if last is usual else last - usual, *Shift(), 0, 0, -1, 0))
                continue
            buffer, shift = slot
            shift = shift if fusion.cut.is_even else Shift(1, shift.outer // fusion.cut.height * height)
            floats = buffer.type.extent if buffer in scratch.sums else 0
            sums = floats, scratch.sums.get(buffer, 0), scratch.parts.get(buffer, -1), buffer.type.dtype.itemsize
            arguments += [self._address_of(given[buffer], node.outputs), *map(draft.number, (0, *shift, *sums))]
        draft.calls.append((self._name(name_of(node), KERNELS[node.op].source), arguments))
        self.flush()
        self.writer.lines.append("del scratch")

    def _scan(self, node: Node, scan: NativeScan) -> None:
        """The body's table has a slot for each buffer and formula, which the loop fills in for each time step."""
        body, given, buffers = (
            Draft(),
            (*node.inputs, *node.results),
            {f"buffer{n}": b for n, b in enumerate(scan.places)},
        )
        slots = {buffer: body.argument(name)[0] for name, buffer in buffers.items()}

        def outer(position: int, offset: Any = 0) -> Argument:
            return self._address_of(given[position], node.outputs, offset)

        def address(buffer: Value, offset: Any) -> Argument:
            if isinstance(offset, int):
                return slots[buffer], offset
            buffers[name := f"buffer{len(buffers)}"], offsets[name] = buffer, offset
            return body.argument(name)

        offsets: dict[str, Any] = {}
        for chunk in scan.chunks:
            self._add(self._call_of(chunk.call, chunk.views, {}), body, address)
        self.sequences[name := f"scan{len(self.sequences)}"] = Calls("", body.calls)
        draft, numbers = (
            self.draft,
            (scan.length, scan.is_reversed, scan.chunk_count, len(body.slots), len(scan.carries)),
        )
        arguments = [draft.argument(f"{name}.table"), *map(draft.number, numbers)]
        for slot, code in zip(body.slots, body.codes, strict=True):
            place = scan.places[buffers[slot]] if slot in buffers else Moving(0)
            arguments.append(
                outer(place.position, offsets.get(slot, 0)) if slot in buffers else draft.argument(slot, 0, code == "d")
            )
            arguments += map(draft.number, (*place[1:], *scan.shifts.get(buffers.get(slot), Shift())))
        for start, carry, new, last in scan.carries:
            arguments += [outer(start), (0, 0) if last is None else outer(last)]
            arguments += map(draft.number, (carry.type.nbytes, slots[carry], slots[new]))
        draft.calls.append((self._name(name_of(node), KERNELS[node.op].source), arguments))

    def free(self, buffers: list[Value]) -> list[Value]:
        """They may have to outlive a sequence that is yet to be written."""
        tensors = [buffer for buffer in buffers if buffer not in self.arena.buffers]
        self.freed += tensors
        self.held += bytes_of(tensors)
        most_held = 0 if self.has_budget else MAX_HELD_BYTES + self.headroom[self.writer.position + 1]
        if self.held > most_held or self.held + self.made > MAX_SEQUENCE_BYTES or not self.draft.calls:
            self.flush()
        return []

    def flush(self) -> None:
        """Writes the call for the kernels so far."""
        draft, lines = self.draft, self.writer.lines
        if draft.calls:
            self.sequences[name := f"sequence{len(self.sequences)}"] = Calls(draft.codes, draft.calls, draft.reruns)
            lines.append(f"if error := {name}({', '.join(draft.slots)}): fail(error)")
        if self.freed:
            lines.append(f"del {', '.join(self.writer.names[buffer] for buffer in self.freed)}")
        self.draft, self.freed, self.held, self.made = Draft(), [], 0, 0

    def _name(self, label: str, source: str, lanes: int | None = None) -> str:
        if source not in self.kernels:
            self.kernels[source] = f"{label}_{len(self.kernels)}"
            if lanes:
                self.families.setdefault(lanes, []).append(self.kernels[source])
            else:
                build(source)  # in the background, while the others are written
        return self.kernels[source]

    def _add(self, call: _Call, draft: Draft, address: Callable[[Value, Any], Argument]) -> None:
        self.writer.source = call.source
        addresses = [address(*pointer) if pointer else (0, 0) for pointer in call.pointers]
        name = self._name(call.label, call.source, call.lanes)
        draft.calls.append((name, [*addresses, *map(draft.number, call.numbers)]))

    def _address_of(self, value: Value, written: Collection[Value | None], offset: Any = 0) -> Argument:
        root, start = self.writer.schedule.views.get(value, (value, 0))
        return self._address(root, start * value.type.dtype.itemsize + offset, written)

    def _address(self, buffer: Value, offset: Any, written: Collection[Value | None]) -> Argument:
        if (number := self.arena.buffers.get(buffer)) is not None:
            if self.offsets:
                return self.draft.argument("block[0]", self.offsets[number] + offset)
            return self.draft.argument(f"block[0] + offsets[{number}]", offset)
        if buffer in written and buffer not in self.writer.allocated:
            self.made += evaluate(buffer.type.nbytes)
            self.writer.allocate(buffer)
        return self.draft.argument(f"{self.writer.names[buffer]}.data_ptr()", offset)
