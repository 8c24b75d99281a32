"""Lets a kernel store a large result over an operand that nothing reads later, which spares memory and its traffic."""

from collections.abc import Container

from foregrad.codegen.fuse import Kernel
from foregrad.codegen.lifetimes import Lifetimes, reads_only_where_it_writes
from foregrad.codegen.stages import Stages
from foregrad.codegen.targets import CPU
from foregrad.ir import prims
from foregrad.ir.graph import Value
from foregrad.ir.sizes import evaluate

MIN_BYTES = 1 << 20


def reused_operands(lifetimes: Lifetimes, private: Container[Value], in_arena: Container[Value]) -> dict[Value, Value]:
    """The operand for each result that takes one over. Of the graph's inputs only the `private` ones are taken."""
    reused, written = dict[Value, Value](), set[Value]()
    for position, kernel in enumerate(lifetimes.schedule.steps):
        if not isinstance(kernel, Kernel):
            written.update(kernel.results)
            continue
        dying = [own for own in lifetimes.freed_after[position] if own in private or own not in lifetimes.borrowed]
        dying = [own for own in dying if own not in kernel.stored and evaluate(own.type.nbytes) >= MIN_BYTES]
        for index, member in enumerate(kernel.nest.members if dying and kernel.nest.device == CPU else ()):
            result = member.node.output
            if result not in kernel.stored or result in written or result in lifetimes.in_place:
                continue
            for operand in dying:
                gains = operand not in in_arena or result not in in_arena
                if gains and _is_alike(operand, result) and _may_overwrite(kernel, index, operand):
                    reused[result] = operand
                    dying.remove(operand)
                    break
        written.update(kernel.stored)
    return reused


def _is_alike(operand: Value, result: Value) -> bool:
    first, second = operand.type, result.type
    return (first.dtype, first.numel) == (second.dtype, second.numel) and first.is_dense and second.is_dense


def _may_overwrite(kernel: Kernel, index: int, operand: Value) -> bool:
    """The store must come in the last walk along the row."""
    nest, stages = kernel.nest, Stages(kernel)
    writer, members = nest.members[index], enumerate(nest.members)
    last_walk = max(
        stages.stage[i] - kernel.loops.along_row(own) for i, own in members if own.span & kernel.loops.inner
    )
    is_plain = not writer.reduced and writer.node.op != prims.SCATTER and stages.stage[index] == last_walk
    return is_plain and reads_only_where_it_writes(nest, operand, writer.node.output)
