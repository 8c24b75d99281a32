from collections.abc import Mapping

from foregrad.backends.gpu.backend import Gpu
from foregrad.backends.gpu.calls import GpuCalls
from foregrad.backends.gpu.devices import index_of
from foregrad.backends.gpu.nest_reference import describe
from foregrad.backends.triton import kernels, launcher, matmul
from foregrad.ir.graph import Value
from foregrad.ir.schedule import Kernel, LibraryCall, Schedule, device_of


class TritonCalls(GpuCalls):
    name, generate = "triton", staticmethod(kernels.generate)

    def start_building(self, source: str, name: str, threads: int) -> None:
        launcher.build(source, name, threads, self.device)

    def add(self, call: Kernel | LibraryCall) -> None:
        if isinstance(call, LibraryCall) and call.op == matmul.MATMUL:
            self._multiply(call)
        else:
            super().add(call)

    def _multiply(self, call: LibraryCall) -> None:
        self.flush()
        writer, launch = self.writer, matmul.launch(call, self.writer.schedule)
        self.device, self.count, writer.source = device_of(call), self.count + 1, launch.source
        for buffer in call.results:
            writer.allocate(buffer)
        description, buffers = describe(call.parts[0])  # type: ignore[arg-type]
        special = {call.details: " @ ".join(f"{writer.expression(call.kwargs[name])}.float()" for name in "ab")}
        tensors = ", ".join(special.get(buffer) or writer.expression(buffer) for buffer in buffers)
        written = tuple(map(buffers.index, call.results))
        part = f"{self.count}, {launch.name!r}, {written}, {writer.bind(description)}, [{tensors}]"
        writer.lines.append(f"if check: check.before(({part}))")
        self._launch([launch], self.name, f"queue{index_of(self.device)}")
        writer.lines.append("if check: check.after()")


class Triton(Gpu):
    name, call_writer, launcher = "triton", TritonCalls, launcher

    def finish(self, schedule: Schedule, updates: Mapping[int, Value]) -> Schedule:
        return super().finish(matmul.with_epilogues(schedule, updates), updates)
