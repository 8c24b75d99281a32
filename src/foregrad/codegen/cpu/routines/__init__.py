"""Hand-written C kernels that stand in for ATen operators. Each is built once for a machine, and takes any sizes.

A rule takes the node and the operator's arguments in schema order. It returns the nodes to run in its place, or None
to leave this call to ATen.
"""

from collections.abc import Sequence
from dataclasses import replace

from foregrad import torch_private
from foregrad.codegen.cpu.routines import attention, convolutions, products  # noqa: F401  (they register their rules)
from foregrad.codegen.cpu.routines.registry import RULES
from foregrad.codegen.fuse import Kernel, Schedule
from foregrad.codegen.targets import CPU, has_kernels, target_of
from foregrad.ir.graph import Node


def with_routines(schedule: Schedule) -> Schedule:
    steps = [own for step in schedule.steps for own in replacement(step)]
    return replace(schedule, steps=tuple(products.pack_shared_operands(steps)))


def replacement(step: Kernel | Node) -> Sequence[Kernel | Node]:
    if isinstance(step, Kernel) or step.op not in RULES:
        return [step]
    if not all(has_kernels(own.type) and target_of(own.type.device) == CPU for own in (*step.inputs, *step.results)):
        return [step]
    return RULES[step.op](step, *torch_private.bind(step.op, step.args, step.kwargs).values()) or [step]
