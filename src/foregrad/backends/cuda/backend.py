"""The backend for NVIDIA's GPUs: generated CUDA, which NVRTC builds."""

from foregrad.backends.cuda import batches, kernels, launcher
from foregrad.backends.gpu.backend import Gpu
from foregrad.backends.gpu.calls import GpuCalls
from foregrad.native.cuda import nvrtc


class CudaCalls(GpuCalls):
    name, generate = "cuda", staticmethod(kernels.generate)
    divided, batched = staticmethod(batches.divided), staticmethod(batches.batched)

    def start_building(self, source: str, name: str, threads: int) -> None:
        nvrtc.build(source, launcher.architecture_of(self.device))


class Cuda(Gpu):
    name, call_writer, launcher = "cuda", CudaCalls, launcher
