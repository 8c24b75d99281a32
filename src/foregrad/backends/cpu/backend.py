"""The backend for CPUs: generated C, and a library of hand-written kernels."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from foregrad import torch_compat
from foregrad.backends.cpu import layouts, library, loops, masks, memory, reuse
from foregrad.backends.cpu.adapters import with_riders
from foregrad.backends.cpu.arena import lay_out
from foregrad.backends.cpu.calls import CpuCalls
from foregrad.backends.cpu.devices import is_ours
from foregrad.backends.cpu.epilogues import fuse_epilogues
from foregrad.backends.cpu.library import attention, depthwise, matmul
from foregrad.backends.cpu.prologues import fuse_prologues
from foregrad.backends.cpu.render import OUT_OF_MEMORY, PRIVATE_NAMES
from foregrad.backends.cpu.scan import native_scan
from foregrad.backends.cpu.sequence import linked
from foregrad.backends.cpu.tiled_fusion import TiledFusion, fuse_tiles, scratch_of
from foregrad.backends.interface import Backend, Placement
from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.loop_nest import Nest
from foregrad.ir.row_loops import Loops
from foregrad.ir.schedule import Call, Kernel, LibraryCall, Loop, Schedule
from foregrad.ir.sizes import evaluate
from foregrad.ir.types import DType, Shape
from foregrad.native import batches
from foregrad.native.compiler import build, host_target
from foregrad.passes.failures import may_fail
from foregrad.passes.last_stores import store_last
from foregrad.passes.lifetimes import Lifetimes

MAX_STORED_LAST = 4096  # elements, where a call may fail, as for batch norm's statistics before a loss. Otherwise 1


class Cpu(Backend):
    name, call_writer = "cpu", CpuCalls
    reports_errors, rounds_as_gpu, recycles_buffers = True, False, True

    def choose_loops(self, nest: Nest) -> Loops | None:
        return loops.choose_loops(nest)

    def takes_channels_last(self, convolution: Node) -> bool:
        return layouts.takes_channels_last(convolution)

    def refuses_channels_last(self, convolution: Node) -> bool:
        return layouts.refuses_channels_last(convolution)

    def takes_as_they_are(self, convolution: Node) -> Collection[Value]:
        return layouts.takes_as_they_are(convolution)

    def has_depthwise_kernel(self, convolution: Node) -> bool:
        return depthwise.suits_depthwise(convolution)

    def has_matmul_kernel(self, dtype: DType) -> bool:
        return matmul.beats_aten(dtype)

    def computes_masks(self, attention: Node) -> bool:
        return isinstance(library.replacement(attention)[0], LibraryCall)

    def has_attention_kernel(self, queries: int, keys: int, head_sizes: Shape) -> bool:
        return attention.is_faster(queries, keys, max(evaluate(head_sizes)))

    def finish(self, schedule: Schedule, updates: Mapping[int, Value]) -> Schedule:
        schedule = fuse_tiles(with_riders(schedule))
        most = MAX_STORED_LAST if updates and any(map(may_fail, schedule.calls)) else 1
        schedule = store_last(schedule, updates, lambda type: is_ours(type.device) and evaluate(type.numel) <= most)
        schedule = replace(schedule, calls=tuple(new for old in schedule.calls for new in self.library_calls(old)))
        schedule = fuse_prologues(schedule)
        return fuse_epilogues(replace(schedule, calls=tuple(matmul.pack_shared_operands(schedule.calls))), updates)

    def library_calls(self, call: Call) -> Sequence[Call]:
        return native_scan(call) if isinstance(call, Loop) else library.replacement(call)

    def library_rule(self, op: str) -> Callable[..., Any] | None:
        return library.RULES.get(op)

    def place(self, lifetimes: Lifetimes, private: Collection[Value]) -> Placement:
        arena, reused = reuse.place_buffers(lifetimes, private)
        return Placement(arena.buffers, arena.likely_bytes, reused)

    def overwritable(self, kernel: Kernel, operands: Sequence[Value]) -> Iterable[tuple[Value, Value]]:
        return reuse.overwritable(kernel, operands)

    def scratch_bytes(self, call: LibraryCall, threads: int) -> int:
        """A few blocks of the cache's size do not count."""
        if isinstance(fusion := call.details, TiledFusion):
            return scratch_of(fusion).size * min(threads, evaluate(fusion.cut.shared_by(threads)[0]))
        if key := call.kwargs.get("key"):  # in attention, each thread packs one head
            return 16 * threads * evaluate(math.prod(key.type.shape[2:]))
        return 0

    def link(self, part: Any, scope: dict[str, Any]) -> Callable[[], None]:
        sources, generated = part["kernels"], {name for family in part["families"] for name in family}
        builds = {name: build(source) for name, source in sources.items() if name not in generated}
        batched = batches.build([[sources[name] for name in family] for family in part["families"]], PRIVATE_NAMES)
        scope |= {**_SCOPE, "blocks": memory.shared_blocks()}

        def wait() -> None:
            built = batched() | {sources[name]: batches.Built(future.result()) for name, future in builds.items()}
            libraries = {name: built[source] for name, source in sources.items()}
            scope.update({name: linked(calls, libraries) for name, calls in part["sequences"].items()})

        return wait

    def stored_sources(self, part: Any) -> Iterable[str]:
        return part["kernels"].values()

    def stand_in(self, op: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return masks.accelerated(function) if op == masks.OPERATOR else function

    def hardware(self) -> list[str]:
        features = torch_compat.has_avx512_bf16(), torch_compat.has_amx(), torch_compat.multiplies_float32_as_bfloat16()
        return [host_target().name, *map(str, features)]


def _raise(code: int) -> None:
    if code == OUT_OF_MEMORY:
        raise MemoryError("a kernel could not allocate its accumulators")
    kind, message = list(prims.ERRORS.values())[code - 1]
    raise kind(message)


_SCOPE = {
    "empty_cpu": torch_compat.empty_cpu,
    "empty_large": memory.empty_large,
    "fail": _raise,
    "lay_out": lay_out,
    "unshared": memory.unshared,
}
