"""The backend for NVIDIA's GPUs: generated CUDA, which NVRTC builds. Matmuls and convolutions stay with ATen."""

from collections.abc import Callable
from typing import Any

from foregrad.backends.cuda import launcher, loops
from foregrad.backends.cuda.calls import CudaCalls
from foregrad.backends.cuda.first_call_check import FirstCallCheck
from foregrad.backends.interface import Backend
from foregrad.ir.graph import Node
from foregrad.ir.loop_nest import Nest
from foregrad.ir.row_loops import Loops
from foregrad.passes.channels_last import is_grouped, is_single_or_half


class Cuda(Backend):
    name, call_writer = "cuda", CudaCalls
    has_independent_lanes = has_atomics = has_deviations = pads_matmuls = True

    def choose_loops(self, nest: Nest) -> Loops | None:
        return loops.choose_loops(nest)

    def takes_channels_last(self, convolution: Node) -> bool:
        return is_single_or_half(convolution) and not is_grouped(convolution)

    def link(self, part: Any, scope: dict[str, Any]) -> Callable[[], None]:
        launchers = {name: launcher.Launcher(*arguments) for name, arguments in part["kernels"].items()}
        scope |= {"launcher": launcher, "first_call": FirstCallCheck()}

        def wait() -> None:
            for name, kernel in launchers.items():
                kernel.usual.result()
                scope[name] = kernel.launch

        return wait
