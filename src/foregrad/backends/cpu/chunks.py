"""Cuts the work of one kernel or matmul into equal chunks, which differ only in their addresses."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from foregrad.backends.cpu.devices import is_ours
from foregrad.backends.cpu.library.matmul import matmul, matmul_and_sum
from foregrad.ir import prims
from foregrad.ir.graph import Node, Scalar, Value
from foregrad.ir.loop_nest import Access, Nest
from foregrad.ir.schedule import Call, Kernel, Schedule
from foregrad.ir.sizes import is_symbolic
from foregrad.ir.stages import Stages
from foregrad.ir.types import BFLOAT16, FLOAT32, broadcast_strides
from foregrad.passes.repeat import kernel_of


class Shift(NamedTuple):
    """Chunk k lies `k // period * outer + k % period * inner` bytes after the first."""

    period: int = 1
    outer: int = 0
    inner: int = 0


@dataclass
class Chunk:
    call: Call  # for the first chunk
    views: dict[Value, tuple[Value, int]] = field(default_factory=dict)  # of a matmul's operands
    shifts: dict[Value, Shift] = field(default_factory=dict)  # of each buffer that it touches
    ends: dict[Value, float] = field(default_factory=dict)  # how many bytes into each the first chunk reaches
    written: frozenset[Value] = frozenset()
    totals: frozenset[Value] = frozenset()  # those written that are sums over the chunks
    finish: Kernel | None = None  # computes what depends on the totals

    def touches(self, buffer: Value, shift: Shift, end: float) -> bool:
        """False if it walks the buffer in another way too."""
        self.ends[buffer] = max(end, self.ends.get(buffer, 0))
        return self.shifts.setdefault(buffer, shift) == shift

    @property
    def gives_terms(self) -> bool:
        """Of its totals. A float32 matmul adds to its own."""
        return isinstance(self.call, Kernel) or self.call.output.type.dtype != FLOAT32

    def stays_in_its_part(self, buffer: Value, count: int) -> bool:
        shift = self.shifts[buffer]
        return shift.period == 1 and self.ends[buffer] <= shift.outer == buffer.type.nbytes / count


def is_plain_matmul(call: Call) -> bool:
    if isinstance(call, Kernel) or call.op not in ("aten.mm.default", "aten.addmm.default") or call.kwargs:
        return False
    types = tuple(value.type for value in (*call.inputs, call.output))
    is_static = not any(is_symbolic((*type.shape, *type.strides)) for type in types)
    return is_static and all(
        type.dtype in (FLOAT32, BFLOAT16) and is_ours(type.device) and type.numel for type in types
    )


def chunk_of(call: Call, count: int, schedule: Schedule) -> Chunk | None:
    if isinstance(call, Kernel):
        return _of_kernel(call, count) if is_ours(call.nest.device) and _is_static(call.nest) else None
    return _of_matmul(call, count, schedule) if is_plain_matmul(call) else None


def _of_matmul(node: Node, count: int, schedule: Schedule) -> Chunk | None:
    """Cuts the left operand as it lies in memory: into rows, or along K as in a weight's gradient."""
    (*addends, left, right), result = node.args, node.output
    rows, k = left.type.shape
    is_summed = rows == 1 or (k > 1 and left.type.strides[1] > left.type.strides[0])
    if (k if is_summed else rows) % count or (is_summed and addends):
        return None
    cuts = [(left, 1), (right, 0), (result, None)] if is_summed else [(left, 0), (right, None), (result, 0)]
    chunk = Chunk(node, written=frozenset([result]), totals=frozenset([result] * is_summed))
    parts, itemsize = list[Value](), result.type.dtype.itemsize
    for value, dim in [*cuts, *((addend, 0) for addend in addends)]:
        full = result.type.shape if len(parts) == len(cuts) else value.type.shape
        shape = tuple(size // count if axis == dim else size for axis, size in enumerate(full))
        parts.append(part := Value(value.type._replace(shape=shape, strides=broadcast_strides(value.type, full))))
        root, offset = chunk.views[part] = schedule.views.get(value, (value, 0))
        shift = Shift() if dim is None else Shift(1, shape[dim] * part.type.strides[dim] * itemsize)
        if is_symbolic(offset) or not chunk.touches(root, shift, (offset + part.type.extent) * itemsize):
            return None
    left, right, result, *addends = parts
    node, addend = replace(node, outputs=(result,)), next(iter(addends), None)
    addend = result if is_summed and result.type.dtype == FLOAT32 else addend
    calls = matmul_and_sum(node, addend, left, right, 1, 1) if addend else matmul(node, left, right)
    return replace(chunk, call=calls[0]) if calls and len(calls) == 1 else None


def _is_static(nest: Nest) -> bool:
    operands = [operand for member in nest.members for operand in (member.result, *member.operands)]
    numbers = ((arg.value,) if isinstance(arg, Scalar) else (arg.offset, *arg.strides) for arg in operands)
    return not is_symbolic(nest.sizes) and not any(map(is_symbolic, numbers))


def _of_kernel(kernel: Kernel, count: int) -> Chunk | None:
    """Cuts the outermost axis, and the next one too if that is too short."""
    first, second, *rest = (*kernel.nest.sizes, 1, 1)
    period = max(1, count // first)
    if first * period % count or second % period or (period > 1 and first * period != count):
        return None
    sizes = (first * period // count, second // period, *rest)[: len(kernel.nest.sizes)]
    cut = 0b11 if period > 1 else 0b01
    late = Stages(kernel).late
    finishing = [m for m, is_late in zip(kernel.nest.members, late, strict=True) if is_late and not m.reduced]
    members = tuple(member for member in kernel.nest.members if member not in finishing)
    nest, rest_of_nest = Nest(sizes, members), Nest(kernel.nest.sizes, tuple(finishing))
    computed = {member.node.output for member in members}
    stored = computed & (kernel.stored | rest_of_nest.reads)
    totals = {member.node.output for member in members if member.reduced & cut}
    if not totals.isdisjoint(access.buffer for member in members for access in member.accesses):
        return None
    if not (part := kernel_of(nest, stored)):
        return None
    chunk = Chunk(part, written=frozenset(stored), totals=frozenset(totals & stored))
    if finishing:
        chunk.finish = kernel_of(rest_of_nest, set(kernel.stored) - computed)
        if not chunk.finish:
            return None

    def touches(access: Access, is_indexed: bool = False) -> bool:
        outer, inner, *_ = (*(size * stride for size, stride in zip(sizes, access.strides, strict=True)), 0)
        itemsize = access.dtype.itemsize
        shift = Shift(period, outer * itemsize, inner * itemsize) if period > 1 else Shift(1, outer * itemsize)
        if shift.outer == period * shift.inner:
            shift = Shift(1, shift.inner)
        end = access.offset + 1 + sum((size - 1) * stride for size, stride in zip(sizes, access.strides, strict=True))
        if not access.buffer:
            return shift == Shift()
        return chunk.touches(access.buffer, shift, math.inf if is_indexed else end * itemsize)

    for member in members:
        op, result = member.node.op, member.result
        if result.buffer in totals:
            fits = (op, result.dtype) == ("prim.sum", FLOAT32) and member.reduced & cut == cut
        else:  # what every chunk would write alike has no place in any one
            fits = op != prims.SCATTER and (result.buffer not in stored or member.span & cut == cut)
        reads = (access for access in member.accesses if access.buffer not in computed)
        if not fits or not all(touches(read, op == prims.GATHER and read is member.operands[0]) for read in reads):
            return None
        if result.buffer in stored and not touches(result):
            return None
    return chunk
