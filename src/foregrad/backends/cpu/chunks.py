"""Cuts the work of one kernel or matmul into chunks, which differ only in their addresses and heights."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from foregrad.backends.cpu.devices import is_ours
from foregrad.backends.cpu.library.matmul import MATMULS, dot
from foregrad.ir import prims
from foregrad.ir.dot import matmul_of
from foregrad.ir.graph import Node, Value
from foregrad.ir.loop_nest import Access, Nest
from foregrad.ir.schedule import Call, Kernel, Schedule
from foregrad.ir.sizes import Formula, Scope, Size, apply, evaluate, is_symbolic
from foregrad.ir.stages import Stages
from foregrad.ir.types import BFLOAT16, FLOAT32, Shape, broadcast_strides
from foregrad.kernel.ir import ceil_divide
from foregrad.passes.repeat import kernel_of

HEIGHT = "chunk_rows"  # the symbol for that of an uneven cut's chunk


class Cut(NamedTuple):
    """Of so many rows into chunks. Unless it is even, each call chooses heights up to this one."""

    rows: Size
    height: int

    @property
    def is_even(self) -> bool:
        return isinstance(self.rows, int) and self.rows % self.height == 0

    def part(self, size: Size) -> int | None:
        """What a chunk of the full height takes of it. None if that is not the same for every chunk in every call."""
        divisor, scale = (self.rows // self.height, 1) if self.is_even else (self.rows, self.height)
        quotient = size // divisor
        return quotient * scale if isinstance(quotient, int) and size % divisor == 0 else None

    def for_any_height(self, part: int) -> Any:
        return part if self.is_even else part // self.height * Scope().symbol(HEIGHT, self.height)

    def shared_by(self, threads: int) -> tuple[Size, Size, Size]:
        """How many chunks there are, the height of all but the last, and the last one's."""
        turns = ceil_divide(self.rows, self.height * threads)
        height = self.height if self.is_even else ceil_divide(self.rows, turns * threads)
        count = ceil_divide(self.rows, height)
        return count, height, self.rows - (count - 1) * height


def at_height(number: Formula, height: Size) -> Any:
    return apply(f"({number})".replace(HEIGHT, "({0})"), int, height) if HEIGHT in number.text else number


class Shift(NamedTuple):
    """Chunk k lies `k // period * outer + k % period * inner` bytes after the first, at the cut's full height."""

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

    def stays_in_its_part(self, buffer: Value, cut: Cut) -> bool:
        shift = self.shifts[buffer]
        return shift.period == 1 and self.ends[buffer] <= shift.outer == cut.part(buffer.type.nbytes)


def is_plain_matmul(call: Call) -> bool:
    type = operands.left.type if (operands := matmul_of(call)) else None
    return type is not None and type.dtype.name in MATMULS and is_ours(type.device)


def chunk_of(call: Call, cut: Cut, schedule: Schedule) -> Chunk | None:
    if isinstance(call, Kernel):
        return _of_kernel(call, cut) if is_ours(call.nest.device) and _is_static_but_for_rows(call.nest) else None
    return _of_matmul(call, cut, schedule) if is_plain_matmul(call) else None


def _of_matmul(node: Node, cut: Cut, schedule: Schedule) -> Chunk | None:
    """Cuts the left operand as it lies in memory: into rows, or along K as in a weight's gradient."""
    (left, right, *addends), result = node.inputs, node.output
    (rows, k), (row_stride, k_stride) = left.type.shape, evaluate(left.type.strides)
    is_summed = rows == 1 or (k != 1 and k_stride > row_stride)
    if not (length := cut.part(k if is_summed else rows)) or (is_summed and addends):
        return None
    if is_summed and result.type.dtype not in (FLOAT32, BFLOAT16):  # a chunk's term may overflow where the sum does not
        return None
    dims = [(left, 1), (right, 0), (result, None)] if is_summed else [(left, 0), (right, None), (result, 0)]
    chunk = Chunk(node, written=frozenset([result]), totals=frozenset([result] * is_summed))
    parts, itemsize = list[Value](), result.type.dtype.itemsize
    for value, dim in [*dims, *((addend, 0) for addend in addends)]:
        full = result.type.shape if len(parts) == len(dims) else value.type.shape
        shape = tuple(length if axis == dim else size for axis, size in enumerate(full))
        type = value.type._replace(shape=shape, strides=broadcast_strides(value.type, full))
        root, offset = place = schedule.views.get(value, (value, 0))
        if is_symbolic((shape, type.strides, offset)):
            return None
        shift = Shift() if dim is None else Shift(1, length * type.strides[dim] * itemsize)
        if not chunk.touches(root, shift, (offset + type.extent) * itemsize):
            return None
        shape = tuple(cut.for_any_height(size) if axis == dim else size for axis, size in enumerate(shape))
        parts.append(Value(type._replace(shape=shape)))
        chunk.views[parts[-1]] = place
    left, right, result, *addends = parts
    node, addend = replace(node, outputs=(result,)), next(iter(addends), None)
    addend = result if is_summed and result.type.dtype == FLOAT32 else addend
    calls = dot(node, left, right, addend)
    return replace(chunk, call=calls[0]) if calls and len(calls) == 1 else None


def _is_static_but_for_rows(nest: Nest) -> bool:
    accesses = (access for member in nest.members for access in (member.result, *member.accesses))
    return not is_symbolic((nest.sizes[1:], *((access.offset, access.strides) for access in accesses)))


def _first_chunk(sizes: Shape, cut: Cut) -> tuple[Shape, int] | None:
    """Its sizes, and its `Shift.period`. The outermost axis is cut, and the next one too if that is too short."""
    first, second, *rest = (*sizes, 1, 1)
    if length := cut.part(first):
        return (length, *sizes[1:]), 1
    if not cut.is_even or is_symbolic(first):
        return None
    period, left = divmod(cut.rows // cut.height, first)
    return None if left or second % period else ((1, second // period, *rest)[: len(sizes)], period)


def _of_kernel(kernel: Kernel, cut: Cut) -> Chunk | None:
    if not (found := _first_chunk(kernel.nest.sizes, cut)):
        return None
    sizes, period = found
    axes = 0b11 if period > 1 else 0b01
    late = Stages(kernel).late
    finishing = [m for m, is_late in zip(kernel.nest.members, late, strict=True) if is_late and not m.reduced]
    members = tuple(member for member in kernel.nest.members if member not in finishing)
    nest = Nest((cut.for_any_height(sizes[0]), *sizes[1:]), members)
    rest_of_nest = Nest(kernel.nest.sizes, tuple(finishing))
    computed = {member.node.output for member in members}
    stored = computed & (kernel.stored | rest_of_nest.reads)
    totals = {member.node.output for member in members if member.reduced & axes}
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
            fits = (op, result.dtype) == ("prim.sum", FLOAT32) and member.reduced & axes == axes
        else:  # what every chunk would write alike has no place in any one
            fits = op != prims.SCATTER and (result.buffer not in stored or member.span & axes == axes)
        reads = (access for access in member.accesses if access.buffer not in computed)
        if not fits or not all(touches(read, op == prims.GATHER and read is member.operands[0]) for read in reads):
            return None
        if result.buffer in stored and not touches(result):
            return None
    return chunk
