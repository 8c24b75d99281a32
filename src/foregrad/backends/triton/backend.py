from foregrad.backends.gpu.backend import Gpu
from foregrad.backends.gpu.calls import GpuCalls
from foregrad.backends.triton import kernels, launcher


class TritonCalls(GpuCalls):
    name, generate = "triton", staticmethod(kernels.generate)

    def start_building(self, source: str, name: str, threads: int) -> None:
        launcher.build(source, name, threads, self.device)


class Triton(Gpu):
    name, call_writer, launcher = "triton", TritonCalls, launcher
