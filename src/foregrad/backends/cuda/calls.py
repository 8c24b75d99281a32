"""The part of a program's writer that launches CUDA kernels."""

from collections.abc import Collection
from typing import Any

from foregrad.backends.buffers import BufferWriter
from foregrad.backends.cuda import launcher
from foregrad.backends.cuda.kernels import Launch, generate
from foregrad.backends.cuda.nest_reference import Description, describe
from foregrad.backends.interface import CallWriter
from foregrad.ir import prims, sizes
from foregrad.ir.graph import Value
from foregrad.ir.types import TensorType
from foregrad.native.cuda import nvrtc
from foregrad.targets import target_of


def _is_ours(device: str) -> bool:
    return getattr(target_of(device), "name", None) == "cuda"


class CudaCalls(CallWriter):
    def __init__(self, writer: BufferWriter, private: Collection[Value]) -> None:
        super().__init__(writer, private)
        self.nodes, self.devices = writer.schedule.graph.nodes, writer.devices
        self.indices = sorted({launcher.index_of(device) for device in self.devices if _is_ours(device)})
        self.descriptions: dict[str, Description] = {}  # by their text, which tells 0.0 from -0.0
        self.launchers: dict[tuple[str, str, int, str, str], str] = {}  # the name for each one's arguments

    def start(self) -> None:
        lines = self.writer.lines
        lines += ["check = first_call.is_open and first_call.start()"] * bool(self.indices)
        for index in self.indices:
            lines.append(f"queue{index}, empty{index} = launcher.queue({index}), launcher.allocator({index})")
            lines.append(f"if check: queue{index} = check.watching(queue{index})")

    def end(self) -> None:
        self.writer.lines += ["if check: check.end()"] * bool(self.indices)

    def allocator(self, type: TensorType) -> str:
        return f"empty{launcher.index_of(type.device)}"

    def part(self) -> Any:
        return {"kernels": {name: arguments for arguments, name in self.launchers.items()}} if self.indices else None

    def add(self, kernel: Any) -> None:
        writer, launches = self.writer, generate(kernel, self.writer.lifetimes.in_place)
        writer.source = "\n".join(dict.fromkeys(launch.source for launch in launches))
        partials = [buffer for buffer, _ in launches[0].pointers if buffer not in writer.lifetimes.last_use]
        description, buffers = describe(kernel)
        for buffer in (*(value for value in buffers if value in kernel.stored), *partials):
            writer.allocate(buffer)
        described = writer.bind(self.descriptions.setdefault(repr(description), description))
        writer.lines.append(f"if check: check.before({described}, [{', '.join(writer.names[b] for b in buffers)}])")
        for launch in launches:
            self._launch(launch, kernel.nest.device)
        writer.lines.append(f"if check: check.after({launches[0].name!r})")
        writer.lines += [f"del {writer.names[buffer]}" for buffer in partials]

    def _launch(self, launch: Launch, device: str) -> None:
        writer, names = self.writer, self.writer.names
        floats = [
            *(number.kind is float for number in launch.numbers),
            *(element.dtype.is_float for element in launch.elements),
        ]
        codes = "Q" * len(launch.pointers) + "".join("qd"[is_float] for is_float in floats)
        key = launch.source, launch.name, launch.threads, codes, device
        if key not in self.launchers:
            self.launchers[key] = f"launch{len(self.launchers)}"
            # In the background, while the others are written.
            nvrtc.build(launch.source, launcher.architecture_of(device))
        arguments = [
            f"{names[buffer]}.data_ptr()" + f" + {offset}" * bool(offset) for buffer, offset in launch.pointers
        ]
        arguments += map(str, launch.numbers)
        for element in launch.elements:
            assert element.value
            arguments.append(f"{writer.view(element.value, TensorType((), (), element.dtype), element.offset)}.item()")
        # What torch's allocator gives is aligned.
        foreign = [arg for arg in launch.aligned if arg not in writer.allocated or arg in writer.lifetimes.in_place]
        misfits = [*(f"{names[value]}.data_ptr() & 15" for value in foreign), *map(str, launch.misfits)]
        settings = f"queue{launcher.index_of(device)}, {(*launch.grid, 1)}, {' or '.join(misfits) or 0}"
        writer.lines.append(f"{self.launchers[key]}({settings}, {launch.needs_widening}, {', '.join(arguments)})")

    def is_replayable(self) -> bool:
        if len(self.devices) != 1 or not self.indices:
            return False
        ops, writer = {node.op for node in self.nodes}, self.writer
        is_plain = all(op.startswith(("aten.", "prim.")) for op in ops) and ops.isdisjoint({prims.CALL, *prims.FENCES})
        is_symbolic = sizes.SYMBOL.search(" ".join(writer.lines)) or sizes.is_symbolic(tuple(writer.constants.values()))
        return is_plain and not is_symbolic
