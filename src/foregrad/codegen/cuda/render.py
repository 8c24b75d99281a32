"""Renders a kernel as CUDA C++, one function for each launch.

Values are emitted on demand, in the scope of the row or in that of a walk along it. Within a scope, loads come first,
then one loop over the lanes, then stores. Nothing that a user wrote reaches the text but numbers.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from foregrad.codegen.cuda import expressions
from foregrad.codegen.cuda.expressions import accumulator, combiner, element_type, held
from foregrad.codegen.cuda.finish import finishing, partial_totals
from foregrad.codegen.cuda.geometry import WARP, Digit, Geometry, count_of
from foregrad.codegen.fuse import Kernel
from foregrad.codegen.labels import name_of
from foregrad.codegen.nest import Access, Axes, Member
from foregrad.codegen.text import Parameters, block
from foregrad.ir import prims
from foregrad.ir.graph import Scalar, Value
from foregrad.ir.sizes import Formula, Size, apply, evaluate

NARROW_LIMIT = 2**31  # positions below it are unsigned 32-bit numbers, which leaves room to overshoot
MAX_KEPT_WORDS = 1 << 15  # of a block: half of a multiprocessor's registers
MAX_KEPT_PER_THREAD = 96


class Launch(NamedTuple):
    source: str  # defines `name`, which takes the pointers, then the numbers, then the elements
    name: str
    threads: int
    grid: tuple[Size, int]
    pointers: tuple[tuple[Value, int], ...]  # each one's buffer and offset in bytes
    numbers: tuple[Formula, ...]  # each an i64, or an f64 if it is a float
    elements: tuple[Access, ...]  # of tensors on the CPU, passed likewise
    # The source as it stands needs these buffers to start on 16 bytes, and these remainders to be 0.
    aligned: tuple[Value, ...]
    misfits: tuple[Formula, ...]
    needs_widening: bool | Formula


def render(kernel: Kernel, in_place: Mapping[Value, Value]) -> list[Launch]:
    facts = Geometry(kernel)
    stores = [index for index, member in enumerate(facts.members) if member.result.buffer in kernel.stored]
    late = [index for index in stores if facts.late[index]]
    totals = [index for index, member in enumerate(facts.members) if facts.loops.across_rows(member)]
    partials = {index: partial_totals(facts, facts.members[index]) for index in totals}
    function = _Function(facts, Parameters(kernel, in_place, element_type), partials)
    first = function.launch(name_of(kernel), [index for index in stores if not facts.late[index]])
    return [first, *render(finishing(facts, partials, late), {})] if late else [first]


def variant_of(source: str, is_misaligned: bool, is_wide: bool) -> str:
    return "#define FG_MISALIGNED\n" * is_misaligned + "#define FG_WIDE\n" * is_wide + source


@dataclass(eq=False)
class _Scope:
    head: list[str] = field(default_factory=list)
    lanes: list[str] = field(default_factory=list)
    tail: list[str] = field(default_factory=list)
    names: dict[Access, str] = field(default_factory=dict)

    @property
    def lines(self) -> list[str]:
        return [*self.head, *(block("FOR_LANES", self.lanes) if self.lanes else ()), *self.tail]


def _guarded(conditions: Iterable[str], statement: str) -> str:
    condition = " && ".join(conditions)
    return f"if ({condition}) {statement}" if condition else statement


class _Function:
    def __init__(self, facts: Geometry, parameters: Parameters, partials: dict[int, Access]) -> None:
        self.facts, self.parameters, self.partials = facts, parameters, partials
        self.elements: dict[Access, str] = {}
        self.aligned: dict[Value, None] = {}
        self.misfits: dict[Formula, None] = {}
        self.opening: list[str] = []  # before the first row
        self.row, self.walk = _Scope(), _Scope()
        self.walks: list[_Scope] = []
        self.names: dict[Access, str] = {}  # of the row's values
        self.kept: dict[Access, str] = {}  # from one walk to another
        self.count, self.shared_bytes = 0, 0
        self.valid = "n" if facts.has_tail else "FG_LANES"  # how many lanes are
        self.lane_is_valid = ["l < n"] * facts.has_tail
        # Threads that have no row must still meet the others at each barrier, so they repeat row 0 with no effect.
        has_spare = facts.overshoots(facts.across) or count_of(facts.across) % facts.rows_per_block != 0
        self.live = ["live"] * bool(has_spare and facts.loops.inner)

    def launch(self, name: str, stores: list[int]) -> Launch:
        facts, parameters = self.facts, self.parameters
        body = self._body(stores)
        pointers, numbers = parameters.pointers, parameters.numbers
        declarations = [f"{type} *__restrict__ {name}" for name, type in pointers.values()]
        declarations += [f"{type} {name}" for name, type in numbers.values()]
        declarations += [f"{'f64' if own.dtype.is_float else 'i64'} {name}" for own, name in self.elements.items()]
        header = f'extern "C" __global__ void __launch_bounds__({facts.threads}) {name}({", ".join(declarations)})'
        lines = [f"#define FG_LANES {facts.lanes}", '#include "foregrad.cuh"', "", *block(header, body)]
        extents = (buffer.type.extent for buffer, _, _ in pointers)
        reach = sorted({*extents, count_of([*facts.across, *facts.along]) * facts.lanes}, key=str)
        is_wide = apply(f"(max(0, {', '.join(['{}'] * len(reach))}) >= {NARROW_LIMIT})", bool, *reach)
        return Launch(
            variant_of("\n".join(lines) + "\n", False, is_wide is True),
            name,
            facts.threads,
            facts.grid,
            tuple((buffer, offset) for buffer, offset, _ in pointers),
            tuple(numbers),
            tuple(self.elements),
            tuple(self.aligned),
            tuple(self.misfits),
            is_wide is not True and is_wide,
        )

    # The frame: which row and which part of it a thread takes

    def _body(self, stores: list[int]) -> list[str]:
        facts, scopes = self.facts, []
        for stage in range(max(facts.stage) + 1):
            self.row, self.walk = _Scope(), _Scope()
            for index in stores:
                if facts.stage[index] == stage:
                    self._store_member(facts.members[index])
            after = _Scope()
            for index, member in enumerate(facts.members):
                if member.reduced and facts.stage[index] == stage + facts.loops.along_row(member):
                    self._reduce(index, after)
            scopes.append((self.row, self.walk, after))
            self.walks.append(self.walk)
        row = self._row_indices()
        for before, walk, after in scopes:
            row += [*before.lines, *self._walking(walk.lines), *after.lines]
        fast, slow = ("row_in_block", "sharer") if facts.lanes_are_rows else ("sharer", "row_in_block")
        width = facts.rows_per_block if facts.lanes_are_rows else facts.sharers
        lines = [
            f"const u32 {fast} = threadIdx.x % {width}, {slow} = threadIdx.x / {width} % {facts.threads // width};"
        ]
        lines += [f"__shared__ u64 shared[{-(-self.shared_bytes // 8)}];"] * bool(self.shared_bytes)
        if self.partials:
            part = f"blockIdx.x * {facts.rows_per_block} + row_in_block" if facts.sums_columns else "blockIdx.y"
            lines.append(f"const idx i{len(facts.nest.sizes)} = {part};")
        if not facts.sums_columns:
            return [*lines, *self.opening, "const idx group = blockIdx.x;", *row]
        loop = block(f"for (idx group = blockIdx.x; group < {self._index(facts.groups)}; group += gridDim.x)", row)
        columns = _Scope()
        for index, partial in self.partials.items():
            columns.tail.append(self._store_pack(partial, f"columns{index}[turn]"))
        return [*lines, *self.opening, *loop, *self._walking(columns.lines)]

    def _index(self, number: Size) -> str:
        text = self.parameters.number(number)
        return f"idx({text})" if isinstance(number, Formula) else text

    def _indices(self, position: str, digits: list[Digit]) -> tuple[list[str], list[str]]:
        """The declaration of each axis's index, and the conditions under which they lie inside the nest."""
        terms: dict[int, list[str]] = {}
        below: Size = 1
        for place, (axis, radix, step) in enumerate(digits, 1):
            text = position + f" / {self._index(below)}" * (below != 1)
            text += f" % {self._index(radix)}" if place < len(digits) else ""
            terms.setdefault(axis, []).append(text + f" * {step}" * (step != 1))
            below *= radix
        bounds = [f"i{axis} < {self._index(self.facts.nest.sizes[axis])}" for axis in self.facts.overshoots(digits)]
        return [f"idx i{axis} = {' + '.join(parts)};" for axis, parts in terms.items()], bounds

    def _count_lanes(self, axes: Axes) -> list[str]:
        facts = self.facts
        if not (facts.has_tail and axes & facts.vector):
            return []
        left = f"{self._index(facts.nest.size(facts.vector))} - i{facts.loops.vector}"
        return [f"const int n = lanes_left({left}, {facts.gap});"]

    def _row_indices(self) -> list[str]:
        facts = self.facts
        declarations, bounds = self._indices("row", facts.across)
        is_live = " && ".join([f"row < {self._index(count_of(facts.across))}", *bounds])
        lines = [f"const idx row = group * {facts.rows_per_block} + row_in_block;", *declarations]
        if self.live:
            lines.append(f"const bool live = {is_live};")
            lines += [f"if (!live) i{axis} = 0;" for axis in facts.axes_of(facts.outer)]
        elif not facts.loops.inner:
            lines.append(f"if (!({is_live})) return;")
        return lines + self._count_lanes(facts.outer)

    def _walking(self, body: list[str]) -> list[str]:
        facts = self.facts
        if not body:
            return []
        declarations, bounds = self._indices("j", facts.along)
        length, body = self._index(count_of(facts.along)), [*self._count_lanes(facts.loops.inner), *body]
        if facts.turns:
            bounds += [f"j < {length}"] * (facts.turns * facts.sharers != count_of(facts.along))
            header, unrolling = f"for (int turn = 0; turn < {facts.turns}; turn++)", "#pragma unroll"
            declarations.insert(0, f"const idx j = turn * {facts.sharers} + sharer;")
        else:
            first = f"blockIdx.y * {facts.sharers} + sharer" if facts.loops.accumulates else "sharer"
            header = f"for (idx j = {first}; j < {length}; j += {facts.sharers * facts.grid[1]})"
            unrolling = f"#pragma unroll {4 if len(body) < 32 else 1}"
        return [
            unrolling,
            *block(header, [*declarations, *(block(f"if ({' && '.join(bounds)})", body) if bounds else body)]),
        ]

    # Values

    def _fresh(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def _scope(self, axes: Axes) -> _Scope:
        return self.walk if axes & self.facts.loops.inner else self.row

    def _has_lanes(self, axes: Axes) -> bool:
        return self.facts.lanes > 1 and bool(axes & self.facts.vector)

    def _lines(self, axes: Axes) -> list[str]:
        """Where to compute something that varies along these axes."""
        return self._scope(axes).lanes if self._has_lanes(axes) else self._scope(axes).head

    def _declare(self, axes: Axes, type: str, expression: str) -> str:
        name = self._fresh("t")
        if self._has_lanes(axes) and self._scope(axes) is self.row:  # it outlives this loop over the lanes
            self.row.head.append(f"pack<{type}> {name};")
            self.row.lanes.append(f"{name}[l] = {expression};")
            return f"{name}[l]"
        self._lines(axes).append(f"const {type} {name} = {expression};")
        return name

    def _value(self, operand: Access | Scalar) -> str:
        if isinstance(operand, Scalar):
            if isinstance(operand.value, Formula):
                return f"{held(operand.dtype)}({self.parameters.number(operand.value)})"
            return expressions.literal(operand)
        axes, index = self.facts.varies_along(operand), self.facts.position.get(operand)
        names = self.names if self._scope(axes) is self.row else self.walk.names
        if operand not in names:
            earlier = self._from_earlier_walk(operand, axes)
            names[operand] = earlier or (self._load(operand) if index is None else self._compute(index))
        return names[operand]

    def _from_earlier_walk(self, operand: Access, axes: Axes) -> str | None:
        facts = self.facts
        earlier = next((walk for walk in self.walks if operand in walk.names), None)
        if earlier and facts.turns and operand not in self.kept:
            words = (len(self.kept) + 1 + len(self.partials)) * facts.turns * facts.lanes
            if words <= min(MAX_KEPT_PER_THREAD, MAX_KEPT_WORDS // facts.threads):
                name, has_lanes, type = self._fresh("kept"), self._has_lanes(axes), held(operand.dtype)
                self.opening.append(f"{f'pack<{type}>' if has_lanes else type} {name}[{facts.turns}];")
                self.kept[operand] = f"{name}[turn]" + "[l]" * has_lanes
                (earlier.lanes if has_lanes else earlier.head).append(
                    f"{self.kept[operand]} = {earlier.names[operand]};"
                )
        return self.kept.get(operand)

    def _compute(self, index: int) -> str:
        member, axes = self.facts.members[index], self.facts.varies[index]
        if member.node.op == prims.GATHER:
            source, *indexing = member.operands
            assert isinstance(source, Access)
            return self._load(source, axes, indexing)
        operands = [self._value(operand) for operand in member.operands]
        # As in eager, dividing an integer by zero on a GPU raises nothing.
        if member.node.op == prims.CHECK and member.node.args[2] != "zero_division":
            check = f'require({operands[1]}, "{prims.ERRORS[member.node.args[2]][1]}");'
            self._lines(axes).append(_guarded(self.lane_is_valid * self._has_lanes(axes), check))
        return self._declare(axes, held(member.result.dtype), expressions.pointwise(member, operands))

    # Memory

    def _position(self, access: Access) -> list[str]:
        strides = enumerate(access.strides)
        return [f"i{axis}" + f" * {self._index(stride)}" * (stride != 1) for axis, stride in strides if stride]

    def _lane_stride(self, access: Access) -> Size:
        return 0 if self.facts.loops.vector is None else access.strides[self.facts.loops.vector] * self.facts.gap

    def _place(self, access: Access, indexing: Iterable[Access | Scalar] = (), lane: bool = False) -> str:
        """`indexing` is an index and the step for each of its units."""
        terms, stride = self._position(access), self._lane_stride(access)
        terms += [" * ".join(f"idx({self._value(factor)})" for factor in indexing)] * bool(indexing)
        return " + ".join([*terms, *[f"l * {self._index(stride)}"] * bool(lane and stride)]) or "0"

    def _packing(self, access: Access, steps: Iterable[Any] = ()) -> tuple[str, str]:
        """The suffix of the function that moves all lanes, and its arguments after the address."""
        assert access.buffer
        misfits = self.facts.misfits(access._replace(strides=(*access.strides, *steps)), self.facts.lanes)
        if self._lane_stride(access) != 1 or any(evaluate(tuple(misfits))) or access.dtype.itemsize > 8:
            return "", f"{self._index(self._lane_stride(access))}, {self.valid}"
        self.aligned[access.buffer] = None
        self.misfits |= dict.fromkeys(misfit for misfit in misfits if isinstance(misfit, Formula))
        return "_packed", self.valid

    def _load(self, access: Access, axes: Axes | None = None, indexing: list[Access | Scalar] | None = None) -> str:
        axes, type, indexing = access.axes if axes is None else axes, held(access.dtype), indexing or []
        has_lanes = self._has_lanes(axes)
        if access.buffer is None:
            place = self._place(access, indexing, has_lanes)
            return self._declare(axes, type, f"{type}({self.parameters.number(access.offset)} + i64({place}))")
        if access.buffer.type.device != self.facts.nest.device:
            return f"{type}({self.elements.setdefault(access, f'element{len(self.elements)}')})"
        pointer = self.parameters.pointer(access, "const ")
        if not has_lanes or (indexing and self._has_lanes(self.facts.varies_along(indexing[0]))):
            element = f"widen({pointer}[{self._place(access, indexing, has_lanes)}])"
            return self._declare(
                axes, type, f"l < n ? {element} : {type}()" if has_lanes and self.lane_is_valid else element
            )
        suffix, rest = self._packing(access, [step.value for step in indexing if isinstance(step, Scalar)])
        load, name = f"load{suffix}({pointer} + ({self._place(access, indexing)}), {rest})", self._fresh("t")
        self._scope(axes).head.append(f"const pack<{type}> {name} = {load};")
        return f"{name}[l]"

    def _store_pack(self, access: Access, pack: str) -> str:
        pointer, place = self.parameters.pointer(access, ""), self._place(access)
        if not self._has_lanes(access.axes):
            return f"put({pointer} + ({place}), {pack}[0]);"
        suffix, rest = self._packing(access)
        return f"store{suffix}({pointer} + ({place}), {rest}, {pack});"

    def _once(self, span: Axes) -> list[str]:
        """The conditions under which this thread is the one to act for something that has only these axes."""
        facts = self.facts
        if span & facts.loops.inner:
            return [*self.live, *(f"i{axis} == 0" for axis in facts.axes_of(facts.nest.axes & ~span))]
        leads = ["sharer == 0"] * (facts.sharers > 1) + ["blockIdx.y == 0"] * facts.loops.accumulates
        return [*self.live, *leads, *(f"i{axis} == 0" for axis in facts.axes_of(facts.outer & ~span))]

    def _store_member(self, member: Member) -> None:
        result, span = member.result, member.span & ~member.reduced
        scope, has_lanes, once = self._scope(span), self._has_lanes(span), self._once(span)
        if member.node.op == prims.SCATTER:
            index, addend, step = member.operands
            place = f"{self.parameters.pointer(result, '')} + ({self._place(result, [index, step], has_lanes)})"
            statement = f"accumulate({place}, {self._value(addend)});"
            self._lines(span).append(_guarded([*once, *self.lane_is_valid * has_lanes], statement))
        elif has_lanes:
            value, name = self._value(result), self._fresh("t")
            scope.head.append(f"pack<{held(result.dtype)}> {name};")
            scope.lanes.append(f"{name}[l] = {value};")
            scope.tail.append(_guarded(once, self._store_pack(result, name)))
        else:
            place = f"{self.parameters.pointer(result, '')} + ({self._place(result)})"
            scope.tail.append(_guarded(once, f"put({place}, {self._value(result)});"))

    # Reductions

    def _reduce(self, index: int, after: _Scope) -> None:
        """`after` is for the lines that follow the walk."""
        facts, member = self.facts, self.facts.members[index]
        value, type, by = self._value(member.operands[0]), held(accumulator(member)), combiner(member)
        lines, has_lanes = self._lines(member.span), self._has_lanes(member.span & ~member.reduced)
        start = f"filled<{'FG_LANES' if has_lanes else 1}>({expressions.identity(member)})"
        lane = "[l]" if has_lanes else "[0]"
        if member.reduced != facts.loops.inner:
            total = f"columns{index}[turn]"
            self.opening.append(f"pack<{type}> columns{index}[{facts.turns}];")
            self.opening += ["#pragma unroll", f"for (int turn = 0; turn < {facts.turns}; turn++) {total} = {start};"]
            lines.append(_guarded(self.live, f"{total}{lane} = {by}()({total}{lane}, {value});"))
            return
        total = self._fresh("total")
        self.row.tail.append(f"auto {total} = {start};")
        lines.append(_guarded(self.lane_is_valid * (not has_lanes), f"{total}{lane} = {by}()({total}{lane}, {value});"))
        apart = facts.rows_per_block if facts.lanes_are_rows else 1
        if facts.sharers > 1:
            is_shared = facts.sharers * apart > WARP
            after.head.append(
                f"combine<{by}, {facts.sharers}, {apart}>({total}, {'shared' if is_shared else 'nullptr'});"
            )
            slots = is_shared * facts.threads // WARP * apart * (facts.lanes if has_lanes else 1)
            self.shared_bytes = max(self.shared_bytes, slots * accumulator(member).itemsize)
        if index in self.partials:
            after.tail.append(_guarded([*self.live, "sharer == 0"], self._store_pack(self.partials[index], total)))
        else:
            self.names[member.result] = f"{total}{lane}" + ".deviations" * (member.node.op == prims.DEVIATIONS)
