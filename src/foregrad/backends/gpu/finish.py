"""The second launch of a kernel in which several blocks contribute to one total. It is an ordinary loop nest."""

from collections.abc import Callable, Mapping
from typing import Any

from foregrad.backends.gpu.launch import Launch
from foregrad.ir import prims
from foregrad.ir.graph import Value
from foregrad.ir.loop_nest import Access, Member, Nest, coalesce, remap
from foregrad.ir.row_loops import Loops, vector_axis
from foregrad.ir.schedule import Kernel
from foregrad.ir.types import FLOAT32, FLOAT64, DType, TensorType

# A count, a mean and a sum of squared deviations: the running total of `prim.deviations`.
MOMENTS = {FLOAT32: DType("moments<f32>", 12), FLOAT64: DType("moments<f64>", 24)}


def accumulator(member: Member) -> DType:
    return MOMENTS[member.result.dtype] if member.node.op == prims.DEVIATIONS else member.result.dtype


def with_finish(
    kernel: Kernel, in_place: Mapping[Value, Value], shared_out: Callable[[Kernel], Any], launch: Callable[..., Launch]
) -> list[Launch]:
    """`shared_out` gives the kernel's `Stages`, with the number of `parts` that each total is left in."""
    facts = shared_out(kernel)
    members = [*enumerate(facts.members)]
    partials = {at: _partial_totals(facts, member) for at, member in members if kernel.loops.across_rows(member)}
    first = launch(kernel, facts, in_place, partials)
    late = [at for at, member in members if facts.late[at] and member.result.buffer in kernel.stored]
    return [first, *with_finish(_finishing(facts, partials, late), {}, shared_out, launch)] if late else [first]


def _partial_totals(facts: Any, member: Member) -> Access:
    """New memory for them. It has one more axis than the loop nest, which numbers the parts."""
    strides, stride = [0] * len(facts.nest.sizes), 1
    for axis in reversed(facts.axes_of(member.span & ~member.reduced)):
        strides[axis], stride = stride, stride * facts.nest.sizes[axis]
    dtype, stored = accumulator(member), member.result.dtype
    memory = TensorType((facts.parts * stride * (dtype.itemsize // stored.itemsize),), (1,), stored, facts.nest.device)
    return Access(Value(memory), dtype, 0, (*strides, stride))


def _finishing(facts: Any, partials: dict[int, Access], stores: list[int]) -> Kernel:
    """`partials` has those of each total, by its position in the loop nest."""
    rank, combined = len(facts.nest.sizes), facts.members[next(iter(partials))].reduced
    sizes = [1 if combined >> axis & 1 else size for axis, size in enumerate(facts.nest.sizes)]
    widened = remap(facts.nest, [*sizes, facts.parts], [*((axis, 1) for axis in range(rank)), (None, 0)])
    needed, members = set(stores), []
    for index, member in reversed([*enumerate(widened.members)]):
        if index in needed and index in partials:
            members.append(member._replace(operands=(partials[index],), span=widened.axes, reduced=1 << rank))
        elif index in needed:
            members.append(member)
            needed.update(facts.position[read] for read in facts.members[index].accesses if read in facts.position)
    nest = coalesce(Nest(widened.sizes, tuple(reversed(members))))
    loops = Loops(max(member.reduced for member in nest.members), vector_axis(nest), False)
    return Kernel(nest, loops, frozenset(facts.members[index].node.output for index in stores))
