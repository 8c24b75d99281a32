"""The base of the backends for GPUs. Matmuls and convolutions stay with ATen, and attention is Triton's."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from foregrad.backends.gpu import attention, loops, replay
from foregrad.backends.gpu.backward_streams import streams_for
from foregrad.backends.gpu.devices import allocator, is_ours
from foregrad.backends.gpu.first_call_check import FirstCallCheck
from foregrad.backends.gpu.gathering import gather_kernels
from foregrad.backends.gpu.static_part import with_static_part
from foregrad.backends.interface import Backend, BackwardStreams
from foregrad.backends.program import Program, executing
from foregrad.backends.triton import launcher as triton_launcher
from foregrad.ir.graph import Node, Value
from foregrad.ir.loop_nest import Nest
from foregrad.ir.row_loops import Loops
from foregrad.ir.schedule import Call, Schedule
from foregrad.ir.sizes import Scope, is_symbolic
from foregrad.ir.types import Shape
from foregrad.operators.attention import BACKWARD, FORWARD
from foregrad.passes.channels_last import is_grouped, is_single_or_half
from foregrad.passes.last_stores import store_last


class Gpu(Backend):
    has_independent_lanes = has_atomics = has_deviations = has_graphs = pads_matmuls = narrows_attention = True
    takes_masks_in_flash_attention = False
    tile_scale = 16
    launcher: Any  # a module with `Launcher` and `queue`

    def choose_loops(self, nest: Nest) -> Loops | None:
        return loops.choose_loops(nest)

    def takes_channels_last(self, convolution: Node) -> bool:
        return is_single_or_half(convolution) and not is_grouped(convolution)

    def computes_masks(self, attention: Node) -> bool:
        return attention.op in (FORWARD, BACKWARD)

    def has_attention_kernel(self, queries: int, keys: int, head_sizes: Shape) -> bool:
        is_narrow = not is_symbolic(head_sizes) and max(head_sizes) <= attention.MAX_HEAD_SIZE
        return is_narrow and queries * keys >= attention.MIN_SCORES and triton_launcher.is_available()

    def library_calls(self, call: Call) -> Sequence[Call]:
        return [attention.with_attention(call)]

    def backward_streams(self, shown: Sequence[str], used: Sequence[str]) -> BackwardStreams | None:
        return streams_for(shown, used)

    def hardware(self) -> list[str]:
        return ["triton"] if importlib.util.find_spec("triton") else []

    def finish(self, schedule: Schedule, updates: Mapping[int, Value]) -> Schedule:
        schedule = replace(schedule, calls=tuple(map(attention.with_attention, schedule.calls)))
        return gather_kernels(store_last(schedule, updates, lambda type: is_ours(type.device)), updates)

    def prepare_for_replay(self, schedule: Schedule, updates: Mapping[int, Value]) -> Schedule:
        return with_static_part(schedule, updates)

    def link(self, part: Any, scope: dict[str, Any]) -> Callable[[], None]:
        modules = {self.name: self.launcher, "triton": triton_launcher}
        launchers = {name: modules[module].Launcher(*rest) for name, (module, *rest) in part["kernels"].items()}
        scope |= modules | {"allocator": allocator, "first_call": FirstCallCheck()}
        scope["AttentionReference"] = attention.AttentionReference
        if static := part["static"]:
            scope["static_part"] = executing(replay.link_replaying(Program.decoded(static, Scope())))

        def wait() -> None:
            for name, kernel in launchers.items():
                kernel.usual.result()
                scope[name] = kernel.launch

        return wait
