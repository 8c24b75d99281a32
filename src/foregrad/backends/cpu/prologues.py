"""Fuses the pointwise kernel that makes a matmul's right operand into it, as with a cast or a dequantised weight.

The matmul calls the kernel for each panel as it packs that, so the operand is never in memory. The left operand has no
prologue: it is read again for each block of columns, and a weight's gradient needs it in memory anyway.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from foregrad.backends.cpu.library.matmul import TileFunction, is_matmul, tile_sizes
from foregrad.ir import prims
from foregrad.ir.graph import Value
from foregrad.ir.loop_nest import Access, Member, Nest, as_matrix
from foregrad.ir.row_loops import Loops, traffic_of
from foregrad.ir.schedule import Call, Kernel, LibraryCall, Schedule, bytes_of
from foregrad.ir.sizes import Scope, evaluate, is_symbolic
from foregrad.passes.repeat import kernel_of
from foregrad.passes.widened_weights import MIN_ELEMENTS

MIN_SIZE, MIN_ROWS = 16, 4
MAX_READERS = 2  # unless it widens. For more, as in a loop, it is better computed and packed once
_COSTLY = prims.MATH | {prims.PHILOX}


def fuse_prologues(schedule: Schedule) -> Schedule:
    readers = defaultdict[Value, list[Any]](list)
    for call in filter(is_matmul, schedule.calls):
        readers[schedule.root(call.kwargs["b"])].append(call)  # type: ignore[union-attr]
    large = {operand for operand in readers if operand.type.is_dense and evaluate(operand.type.numel) >= MIN_ELEMENTS}
    kernels = [call for call in schedule.calls if isinstance(call, Kernel) and not large.isdisjoint(call.stored)]
    users, changed = schedule.users() if kernels else Counter(), dict[int, Call | None]()
    for kernel in kernels:
        operand = next(
            member.node.output for member in kernel.nest.members if member.node.output in large & kernel.stored
        )
        matmuls, rest = readers[operand], kernel.stored - {operand}
        prologue, others = _part(kernel, {operand}), rest and _part(kernel, {*rest})
        if not prologue or (rest and not others) or users[operand] != 1 + len(matmuls):
            continue
        read, written = _bytes_read(prologue.nest), bytes_of([operand])
        gains = 0 < read < written or (0 < read <= 2 * written and len(matmuls) <= MAX_READERS and not rest)
        is_cheap = not any(member.node.op in _COSTLY for member in prologue.nest.members)
        if gains and is_cheap and all(fused := [_fused(matmul, prologue, schedule) for matmul in matmuls]):
            changed |= {id(kernel): others or None, **dict(zip(map(id, matmuls), fused, strict=True))}
    return replace(schedule, calls=tuple(filter(None, (changed.get(id(call), call) for call in schedule.calls))))


def _bytes_read(nest: Nest) -> int:
    reads = nest.reads
    return sum(nest.likely_size(each.axes) * each.dtype.itemsize for each in traffic_of(nest) if each.buffer in reads)


def _part(kernel: Kernel, stored: set[Value]) -> Kernel | None:
    """That which leads to these of its results. The rest may be the copy that a backward keeps of the weight."""
    if stored == kernel.stored:
        return kernel
    needed, members = set[Value | None](stored), list[Member]()
    for member in reversed(kernel.nest.members):
        if member.node.output in needed:
            needed.update(access.buffer for access in member.accesses)
            members.insert(0, member)
    return kernel_of(Nest(kernel.nest.sizes, tuple(members)), stored)


def _fused(matmul: LibraryCall, kernel: Kernel, schedule: Schedule) -> LibraryCall | None:
    """The kernel walks lines of the operand's memory, which are the rows of B or else its columns."""
    given, (operand,) = matmul.kwargs, kernel.stored
    order = slice(None, None, 1 if given["b_strides"][2] == 1 else -1)
    (count, length), (step, stride) = (given["k"], given["columns"])[order], given["b_strides"][1:][order]
    start, size = schedule.views.get(given["b"], (operand, 0))[1], operand.type.numel
    if is_symbolic((count, length, step, start, size)) or given["b"].type.dtype != operand.type.dtype:
        return None
    if given["count"] != 1 or stride != 1 or schedule.buffers(matmul).count(operand) > 1:
        return None
    # A weight's gradient has quicker ways, and so have very few rows.
    if given["a_strides"][2] != 1 or min(count, length) < MIN_SIZE or evaluate(given["rows"]) < MIN_ROWS:
        return None
    is_in_lines = step and size % step == 0 and start % step + length <= step
    if not (is_in_lines and (nest := as_matrix(kernel.nest, size // step, step))):
        return None
    stored = next(member.result for member in nest.members if member.result.buffer is operand)
    if stored != Access(operand, operand.type.dtype, 0, (step, 1)):
        return None
    # With a symbol for the length of a line, weights of all shapes share one kernel.
    sizes = tile_sizes(count, length)
    line: Any = Scope().symbol("line_length", step)
    strides: dict[Any, Any] = {}
    reads = nest.reads
    for access in (access for member in nest.members for access in member.accesses if access.buffer in reads):
        itemsize = access.dtype.itemsize
        steps = [each * itemsize for each in access.strides]
        terms = (start // step * steps[0] + start % step * steps[1], *steps[order])
        is_consistent = strides.setdefault((access.buffer, access.offset * itemsize), terms) == terms
        if not is_consistent or access.strides[1] not in (0, 1) or is_symbolic(access.strides):
            return None

    def placed(item: Any) -> Any:
        if type(item) is not Access or item.strides[0] != step:
            return item
        return item._replace(strides=(line if item.buffer in reads else sizes[1], item.strides[1]))

    members = (m._replace(operands=tuple(map(placed, m.operands)), result=placed(m.result)) for m in nest.members)
    tile = Kernel(Nest(sizes, tuple(members)), Loops(0b10, 1, False), kernel.stored)
    height, width = sizes[order]
    numbers = {line: (step, 0, 0), height: (0, 1, 0), width: (0, 0, 1)}
    return replace(
        matmul,
        kwargs={**given, "b": None, "has_prologue": 1, "prologue_reads": tuple(reads)},
        details=(TileFunction(tile, strides, numbers),),
    )
