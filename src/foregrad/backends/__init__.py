"""The backends, which turn schedules into programs. Nothing outside this package asks which device a kernel is for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from foregrad.backends.cpu.backend import Cpu
from foregrad.backends.cuda.backend import Cuda
from foregrad.backends.interface import Placement
from foregrad.backends.registry import BACKENDS, register, register_alternative, with_alternative
from foregrad.backends.triton.backend import Triton
from foregrad.ir import prims
from foregrad.ir.graph import Value
from foregrad.ir.schedule import Call, Loop, Schedule
from foregrad.operators.matmuls import ATEN_MATMULS, dot_on_aten
from foregrad.passes.lifetimes import Lifetimes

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


def hardware() -> list[str]:
    return [item for backend in BACKENDS.values() for item in backend.hardware()]
