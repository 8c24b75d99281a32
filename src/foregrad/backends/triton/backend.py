from collections.abc import Mapping

from foregrad.backends.gpu.backend import Gpu
from foregrad.backends.gpu.calls import GpuCalls
from foregrad.backends.gpu.nest_reference import describe
from foregrad.backends.triton import kernels, launcher, matmul
from foregrad.ir.graph import Value
from foregrad.ir.schedule import Kernel, LibraryCall, Schedule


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
        writer, (description, buffers) = self.writer, describe(call.parts[0])  # type: ignore[arg-type]

        def reference() -> str:
            special = {call.details: " @ ".join(f"{writer.expression(call.kwargs[name])}.float()" for name in "ab")}
            tensors = ", ".join(special.get(buffer) or writer.expression(buffer) for buffer in buffers)
            return f"{tuple(map(buffers.index, call.results))}, {writer.bind(description)}, [{tensors}]"

        self.launch_in_triton(call, [matmul.launch(call, writer.schedule)], call.results, reference)


class Triton(Gpu):
    name, call_writer, launcher = "triton", TritonCalls, launcher

    def finish(self, schedule: Schedule, updates: Mapping[int, Value]) -> Schedule:
        return super().finish(matmul.fuse_epilogues(schedule, updates), updates)
