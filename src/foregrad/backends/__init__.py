"""The backends, which turn schedules into programs. Nothing outside this package asks which device a kernel is for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from foregrad.backends.cpu.backend import Cpu
from foregrad.backends.cpu.device_type import CpuDevice
from foregrad.backends.cuda.backend import Cuda
from foregrad.backends.gpu.device_type import GpuDevice
from foregrad.backends.gpu.replay import link_beside_replays as link_beside_replays
from foregrad.backends.gpu.replay import link_replaying as link_replaying
from foregrad.backends.interface import BackwardStreams, Placement
from foregrad.backends.registry import BACKENDS, backend_named, register, register_alternative, with_alternative
from foregrad.backends.triton.backend import Triton
from foregrad.device_types import DEVICE_TYPES
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Value
from foregrad.ir.schedule import Call, Loop, Schedule
from foregrad.ir.types import TensorType
from foregrad.operators.matmuls import ATEN_MATMULS, dot_on_aten
from foregrad.passes.lifetimes import Lifetimes

DEVICE_TYPES.update(cpu=CpuDevice(), cuda=GpuDevice())
register(Cpu(), "cpu")
if torch.version.hip:  # ROCm calls its devices cuda too
    register(Triton(), "cuda")
else:
    register(Cuda(), "cuda")
    register_alternative(Triton(), "cuda")


def finished(
    schedule: Schedule, updates: Mapping[int, Value], replays: bool = False, chosen: str | None = None
) -> Schedule:
    for backend in with_alternative(chosen).values():
        schedule = backend.finish(schedule, updates)
    schedule = replace(schedule, calls=tuple(_with_finished_body(dot_on_aten(call), chosen) for call in schedule.calls))
    for backend in BACKENDS.values() if replays else ():
        schedule = backend.prepare_for_replay(schedule, updates)
    return schedule


def _with_finished_body(call: Call, chosen: str | None = None) -> Call:
    return replace(call, schedule=finished(call.schedule, {}, chosen=chosen)) if isinstance(call, Loop) else call


def library_calls(call: Call) -> Sequence[Call]:
    calls = [call]
    for backend in BACKENDS.values():
        calls = [new for old in calls for new in backend.library_calls(old)]
    return [_with_finished_body(dot_on_aten(call)) for call in calls]


def library_rules(op: str) -> dict[str, Callable[..., Any]]:
    """By the name of each backend that has library kernels for the operator."""
    op = prims.DOT if op in ATEN_MATMULS else op
    return {name: rule for name, backend in BACKENDS.items() if (rule := backend.library_rule(op))}


def placement(lifetimes: Lifetimes, private: Collection[Value]) -> Placement:
    parts = [backend.place(lifetimes, private) for backend in BACKENDS.values()]
    reused = {result: operand for part in parts for result, operand in part.reused.items()}
    return Placement({value for part in parts for value in part.pooled}, sum(part.pool_bytes for part in parts), reused)


def backward_streams(backward: Graph | None, outputs: Sequence[TensorType]) -> BackwardStreams | None:
    values = [*backward.inputs, *(value for node in backward.nodes for value in node.results)] if backward else []
    shown, used = [type.device for type in outputs], [value.type.device for value in values]
    return next(filter(None, (backend.backward_streams(shown, used) for backend in BACKENDS.values())), None)


def stored_sources(parts: Mapping[str, Any]) -> list[str]:
    return [source for name, part in parts.items() for source in backend_named(name).stored_sources(part)]


def hardware() -> list[str]:
    return [item for backend in BACKENDS.values() for item in backend.hardware()]
