"""The part of a program's writer that launches kernels on a GPU. It holds them back, so that some share a launch."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from foregrad.backends.buffers import BufferWriter
from foregrad.backends.gpu.devices import index_of, is_ours
from foregrad.backends.gpu.gathering import MAX_EXTRA_BYTES
from foregrad.backends.gpu.launch import Launch
from foregrad.backends.gpu.nest_reference import Description, describe
from foregrad.backends.gpu.static_part import StaticPart, launches_alike
from foregrad.backends.interface import CallWriter
from foregrad.backends.reference import plain_attention
from foregrad.backends.triton import attention
from foregrad.backends.writer import write_program
from foregrad.ir import prims, sizes
from foregrad.ir.graph import Value
from foregrad.ir.schedule import Kernel, LibraryCall, bytes_of, device_of, name_of
from foregrad.ir.types import TensorType
from foregrad.operators.attention import CHANGES


class _Held(NamedTuple):
    launch: Launch
    wave: int  # it runs after the launches of earlier waves
    check: str  # what `first_call_check` takes for it


class GpuCalls(CallWriter):
    name: str  # of the backend
    generate: Callable[[Kernel, Mapping[Value, Value]], list[Launch]]
    # For launches that have `code`, as in cuda/batches.py.
    divided: Callable[[Sequence[Launch]], Iterable[list[int]]]
    batched: Callable[[Sequence[Launch]], tuple[str, str, list[int]]]

    def __init__(self, writer: BufferWriter, private: Collection[Value]) -> None:
        super().__init__(writer, private)
        self.nodes, self.devices = writer.schedule.graph.nodes, writer.devices
        self.indices = sorted({index_of(device) for device in self.devices if is_ours(device)})
        self.descriptions: dict[str, Description] = {}  # by their text, which tells 0.0 from -0.0
        self.launchers: dict[tuple[str, str, str, int, str, str], str] = {}  # the name for each one's arguments
        self.numbers: dict[sizes.Formula, str] = {}  # the variable that has each
        self.static: Any = None
        self.most_held = MAX_EXTRA_BYTES if writer.schedule.reused is None else -1
        self.count = 0  # of kernels
        self._hold_none()

    def start_building(self, source: str, name: str, threads: int) -> None:
        """For `device`, in the background, while the others are written."""
        raise NotImplementedError

    def _hold_none(self) -> None:
        self.device, self.held, self.freed, self.allocated = "", list[_Held](), list[Value](), list[Value]()
        self.read_in: dict[Value, int] = {}  # the last wave that reads each buffer
        self.written_in: dict[Value, int] = {}

    def start(self) -> None:
        lines = self.writer.lines
        lines += ["check = first_call.is_open and first_call.start()"] * bool(self.indices)
        for index in self.indices:
            lines.append(f"queue{index}, empty{index} = {self.name}.queue({index}), allocator({index})")
            lines.append(f"if check: queue{index} = check.watching(queue{index})")

    def end(self) -> None:
        self.flush()
        self.writer.lines += ["if check: check.end()"] * bool(self.indices)

    def allocator(self, type: TensorType) -> str:
        return f"empty{index_of(type.device)}"

    def part(self) -> Any:
        kernels = {name: arguments for arguments, name in self.launchers.items()}
        return {"kernels": kernels, "static": self.static} if self.indices else None

    def add(self, call: Kernel | LibraryCall) -> None:
        if isinstance(call, Kernel):
            self._hold(call)
        elif isinstance(call.details, StaticPart):
            self._call_static(call, call.details)
        else:
            self._attend(call)

    def _attend(self, call: LibraryCall) -> None:
        writer, launches = self.writer, attention.launches(call, self.writer.schedule)

        def reference() -> str:
            wanted = tuple(at for at, output in enumerate(call.outputs) if output)
            arguments = writer.expression((wanted, *plain_attention(call.kwargs["args"], call.kwargs[CHANGES])))
            results = ", ".join(writer.view(result, result.type, 0) for result in call.results)
            return f"range({len(wanted)}), AttentionReference(*{arguments}), [{results}]"

        written = [buffer for buffer, _ in launches[0].pointers if buffer in launches[0].written]
        self.launch_in_triton(call, launches, written, reference)

    def launch_in_triton(
        self, call: LibraryCall, launches: Sequence[Launch], written: Sequence[Value], reference: Callable[[], str]
    ) -> None:
        """Once `written` are allocated, `reference` gives the rest of the first-call check's `Part`."""
        self.flush()
        writer = self.writer
        self.device, self.count, writer.source = device_of(call), self.count + 1, launches[-1].source
        for buffer in written:
            writer.allocate(buffer)
        part = f"{self.count}, {name_of(call)!r}, {reference()}"
        writer.lines.append(f"tiles = triton.queue({index_of(self.device)})")
        writer.lines.append(f"if check: tiles = check.watching(tiles); check.before(({part}))")
        for launch in launches:
            self._launch([launch], "triton", "tiles")
        writer.lines.append("if check: check.after()")
        writer.free([buffer for buffer in written if buffer not in call.results])

    def _call_static(self, call: LibraryCall, part: StaticPart) -> None:
        self.flush()
        writer, program = self.writer, write_program(*part, backend=self.name)
        self.static = program.encoded()
        if program.overwritten:
            writer.note_effects(None)
        results, given = (", ".join(writer.names[value] for value in values) for values in (call.results, call.inputs))
        writer.lines.append(f"[{results}] = static_part([{given}], None)")

    def _hold(self, kernel: Kernel) -> None:
        writer, in_place, nest = self.writer, self.writer.lifetimes.in_place, kernel.nest
        if nest.device != self.device:
            self.flush()
        launches, (description, buffers) = self.generate(kernel, in_place), describe(kernel)
        writer.source = "\n".join(dict.fromkeys(launch.source for launch in launches))
        partials = [buffer for buffer, _ in launches[0].pointers if buffer not in writer.lifetimes.last_use]
        stored = [buffer for buffer in buffers if buffer in kernel.stored]
        self.allocated += (buffer for buffer in stored if buffer not in writer.allocated and buffer not in in_place)
        for buffer in (*stored, *partials):
            writer.allocate(buffer)
        self.device, self.count, self.freed = nest.device, self.count + 1, self.freed + partials

        scattered = {member.node.output for member in nest.members if member.node.op == prims.SCATTER}
        overwritten = [in_place[buffer] for buffer in stored if buffer in in_place]
        earlier = [self.written_in.get(buffer, -1) for buffer in (*nest.reads, *scattered)]
        first = 1 + max([-1, *earlier, *(self.read_in.get(buffer, -1) for buffer in overwritten)])
        # A check reads the kernel's operands after it has run, so it copies those that the kernel changes.
        changing = tuple(at for at, buffer in enumerate(buffers) if buffer in scattered or buffer in overwritten)
        described = writer.bind(self.descriptions.setdefault(repr(description), description))
        given = f", {described}, [{', '.join(writer.names[buffer] for buffer in buffers)}], {changing}"
        for wave, launch in enumerate(launches, first):
            written = [buffer for buffer in stored if buffer in launch.written]
            check = f"({self.count}, {launch.name!r}, {tuple(map(buffers.index, written))}{given * (wave == first)})"
            self.held.append(_Held(launch, wave, check))
            self.written_in |= {buffer: max(wave, self.written_in.get(buffer, 0)) for buffer in written}
        self.read_in |= {buffer: max(wave, self.read_in.get(buffer, 0)) for buffer in nest.reads}

    def free(self, buffers: list[Value]) -> list[Value]:
        if not self.held:
            return buffers
        self.freed += buffers
        if min(bytes_of(self.freed), bytes_of(self.allocated)) > self.most_held:
            self.flush()
        return []

    def flush(self) -> None:
        def company(held: _Held) -> tuple[int, int]:
            return held.wave, held.launch.threads * bool(held.launch.code)

        for (_, joins), group in itertools.groupby(sorted(self.held, key=company), company):
            alike = [*group]
            parts = self.divided([held.launch for held in alike]) if joins else ([n] for n in range(len(alike)))
            for positions in parts:
                members = [alike[position] for position in positions]
                self.writer.lines.append(f"if check: check.before({', '.join(held.check for held in members)})")
                self._launch([held.launch for held in members], self.name, f"queue{index_of(self.device)}")
                self.writer.lines.append("if check: check.after()")
        freed = self.freed
        self._hold_none()
        if freed:
            self.writer.free(freed)

    def _launch(self, launches: Sequence[Launch], language: str, queue: str) -> None:
        writer, first = self.writer, launches[0]
        if len(launches) > 1:
            source, name, headers = self.batched(launches)
            grid: Any = sum(launch.blocks for launch in launches), 1, 1
        else:
            source, name, headers, grid = first.source, first.name, [], (*first.grid, 1)
        arguments = [*(("Q", str(header)) for header in headers), *itertools.chain(*map(self._arguments, launches))]
        key = language, source, name, first.threads, "".join(code for code, _ in arguments), self.device
        if key not in self.launchers:
            self.launchers[key] = f"launch{len(self.launchers)}"
            if language == self.name:
                self.start_building(source, name, first.threads)
        # What torch's allocator gives is aligned.
        aligned = dict.fromkeys(value for launch in launches for value in launch.aligned)
        foreign = [value for value in aligned if value not in writer.allocated or value in writer.lifetimes.in_place]
        misfits = [f"{writer.names[value]}.data_ptr() & 15" for value in foreign]
        misfits += (str(misfit) for launch in launches for misfit in launch.misfits)
        settings = f"{queue}, {grid}, {' or '.join(misfits) or 0}, {first.needs_widening}"
        writer.lines.append(f"{self.launchers[key]}({settings}, {', '.join(text for _, text in arguments)})")

    def _arguments(self, launch: Launch) -> list[tuple[str, str]]:
        """Each one's code in the `struct` module, and its expression."""
        writer = self.writer
        arguments = [
            ("Q", f"{writer.names[buffer]}.data_ptr()" + f" + {offset}" * bool(offset))
            for buffer, offset in launch.pointers
        ]
        for number in launch.numbers:
            if number not in self.numbers:
                self.numbers[number] = f"number{len(self.numbers)}"
                writer.lines.append(f"{self.numbers[number]} = {number}")
            arguments.append(("qd"[number.kind is float], self.numbers[number]))
        for element in launch.elements:
            assert element.value
            view = writer.view(element.value, TensorType((), (), element.dtype), element.offset)
            arguments.append(("qd"[element.dtype.is_float], f"{view}.item()"))
        return arguments

    def is_replayable(self) -> bool:
        if len(self.devices) != 1 or not self.indices or self.static:
            return False
        writer, (device,) = self.writer, self.devices
        is_plain = all(launches_alike(node, device) for node in self.nodes)
        is_symbolic = sizes.SYMBOL.search(" ".join(writer.lines)) or sizes.is_symbolic(tuple(writer.constants.values()))
        return is_plain and not is_symbolic
