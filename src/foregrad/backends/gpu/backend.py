"""The base of the backends for GPUs. Matmuls and convolutions stay with ATen."""

from collections.abc import Callable, Mapping
from typing import Any

from foregrad.backends.gpu import loops, replay
from foregrad.backends.gpu.devices import allocator, is_ours
from foregrad.backends.gpu.first_call_check import FirstCallCheck
from foregrad.backends.gpu.gathering import gather_kernels
from foregrad.backends.gpu.static_part import with_static_part
from foregrad.backends.interface import Backend
from foregrad.backends.program import Program, executing
from foregrad.ir.graph import Node, Value
from foregrad.ir.loop_nest import Nest
from foregrad.ir.row_loops import Loops
from foregrad.ir.schedule import Schedule
from foregrad.ir.sizes import Scope
from foregrad.passes.channels_last import is_grouped, is_single_or_half
from foregrad.passes.last_stores import store_last


class Gpu(Backend):
    has_independent_lanes = has_atomics = has_deviations = has_graphs = pads_matmuls = True
    tile_scale = 16
    launcher: Any  # a module with `Launcher` and `queue`

    def choose_loops(self, nest: Nest) -> Loops | None:
        return loops.choose_loops(nest)

    def takes_channels_last(self, convolution: Node) -> bool:
        return is_single_or_half(convolution) and not is_grouped(convolution)

    def finish(self, schedule: Schedule, updates: Mapping[int, Value]) -> Schedule:
        return gather_kernels(store_last(schedule, updates, lambda type: is_ours(type.device)), updates)

    def prepare_for_replay(self, schedule: Schedule, updates: Mapping[int, Value]) -> Schedule:
        return with_static_part(schedule, updates)

    def link(self, part: Any, scope: dict[str, Any]) -> Callable[[], None]:
        launchers = {name: self.launcher.Launcher(*arguments) for name, arguments in part["kernels"].items()}
        scope |= {"launcher": self.launcher, "allocator": allocator, "first_call": FirstCallCheck()}
        if static := part["static"]:
            scope["static_part"] = executing(replay.link_replaying(Program.decoded(static, Scope())))

        def wait() -> None:
            for name, kernel in launchers.items():
                kernel.usual.result()
                scope[name] = kernel.launch

        return wait
