"""Lets a kernel store a large result over an operand that nothing reads later, which spares memory and its traffic."""

import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from foregrad.backends.cpu.arena import Arena, plan_arena
from foregrad.backends.cpu.devices import is_ours
from foregrad.backends.cpu.library.matmul import is_matmul
from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.schedule import Kernel, Schedule
from foregrad.ir.sizes import evaluate, is_symbolic
from foregrad.passes.lifetimes import Lifetimes, reads_only_where_it_writes

MIN_BYTES = 1 << 20


def place_buffers(lifetimes: Lifetimes, private: Container[Value]) -> tuple[Arena, dict[Value, Value]]:
    """The arena, and the operand for each result that takes one over. Of the inputs only `private` ones are taken."""
    if lifetimes.schedule.reused is not None:
        return Arena({}, (), ()), lifetimes.schedule.reused
    arena, reused, written = plan_arena(lifetimes), dict[Value, Value](), {*lifetimes.in_place}
    for position, kernel in enumerate(lifetimes.schedule.calls):
        dying = [old for old in lifetimes.freed_after[position] if old in private or old not in lifetimes.borrowed]
        if not isinstance(kernel, Kernel):
            if (addend := _accumulated(kernel, lifetimes.schedule)) in dying and addend not in arena.buffers:
                reused[kernel.output] = addend
            continue
        dying = [value for value in dying if value not in kernel.stored and evaluate(value.type.nbytes) >= MIN_BYTES]
        for result, operand in overwritable(kernel, [*dying]):
            gains = operand not in arena.buffers or result not in arena.buffers
            if gains and operand in dying and result not in written and result not in reused:
                reused[result] = operand
                dying.remove(operand)
        written.update(kernel.stored)
    return plan_arena(lifetimes, [*reused, *reused.values()]) if reused else arena, reused


def headroom(lifetimes: Lifetimes, arena: Arena, reused: Mapping[Value, Value], private: Container[Value]) -> list[int]:
    """By how many bytes a program is below its peak so far, in each call and after the last. 0 if sizes vary."""
    if any(is_symbolic(buffer.type.nbytes) for buffer in lifetimes.last_use):
        return [0] * (len(lifetimes.schedule.calls) + 1)
    kept = {*arena.buffers, *reused.values(), *(buffer for buffer in lifetimes.borrowed if buffer not in private)}
    levels = lifetimes.live_bytes({*arena.buffers, *reused, *lifetimes.in_place}, kept)
    return [*(max(peak, 0) - level for peak, level in zip(itertools.accumulate(levels, max), levels, strict=True)), 0]


def _accumulated(call: Node, schedule: Schedule) -> Any:
    """The addend of a matmul, if it lies as the result does and is no other operand."""
    addend: Any = call.kwargs["addend"] if is_matmul(call) and not call.kwargs["has_epilogue"] else None
    is_alike = addend and addend.type.holds_alike(call.output.type) and evaluate(addend.type.nbytes) >= MIN_BYTES
    return addend if is_alike and schedule.buffers(call).count(addend) == 1 else None


def overwritable(kernel: Kernel, operands: Sequence[Value]) -> Iterator[tuple[Value, Value]]:
    """Each result with each of the operands that it could be stored over."""
    for index, member in enumerate(kernel.nest.members if is_ours(kernel.nest.device) else ()):
        for operand in operands if member.node.output in kernel.stored else ():
            if _is_alike(operand, member.node.output) and _may_overwrite(kernel, index, operand):
                yield member.node.output, operand


def _is_alike(operand: Value, result: Value) -> bool:
    first, second = operand.type, result.type
    return (first.dtype, first.numel) == (second.dtype, second.numel) and first.is_dense and second.is_dense


def _may_overwrite(kernel: Kernel, index: int, operand: Value) -> bool:
    writer = kernel.nest.members[index]
    is_plain = not writer.reduced and writer.node.op != prims.SCATTER
    return is_plain and reads_only_where_it_writes(kernel.nest, operand, writer.node.output)
