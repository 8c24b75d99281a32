"""Renders a kernel as one C file.

Threads share the rows. Each row is walked once per stage while it stays in cache. Values are emitted on demand, at the
outermost level where they can be computed. Nothing that a user wrote reaches the text but numbers.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from foregrad.codegen.cpu import expressions
from foregrad.codegen.cpu.analysis import Analysis
from foregrad.codegen.cpu.expressions import Reduction, element_type, held, stored
from foregrad.codegen.cpu.walk import Walk
from foregrad.codegen.fuse import Kernel
from foregrad.codegen.nest import Access, Axes, Member
from foregrad.codegen.stages import Level
from foregrad.codegen.text import Parameters, block
from foregrad.ir import prims
from foregrad.ir.graph import Scalar, Value
from foregrad.ir.sizes import Formula, Size

OUT_OF_MEMORY = -1  # a kernel returns this, 0, or one more than a position in prims.ERRORS
WORTH_KEEPING = 8  # a value that costs this much is kept for later stages instead of being computed again
MAX_KEPT_VECTORS = 2048  # per thread, on its stack


class Rendered(NamedTuple):
    source: str  # defines `kernel`, whose arguments are the pointers and then the numbers
    pointers: tuple[tuple[Value, int], ...]  # each one's buffer and offset in bytes
    numbers: tuple[Formula, ...]  # each an i64, or an f64 if it is a float


def render(kernel: Kernel, vector_bytes: int, in_place: Mapping[Value, Value]) -> Rendered:
    """`in_place` gives the input whose memory a stored buffer takes over."""
    facts = Analysis(kernel, vector_bytes)
    parameters = Parameters(kernel, in_place, element_type)
    stores = [index for index, member in enumerate(facts.members) if member.result.buffer in kernel.stored]
    across = [index for index, member in enumerate(facts.members) if facts.loops.across_rows(member)]
    rows = _Function(facts, parameters, across).rows([index for index in stores if not facts.late[index]])
    epilogue = _Function(facts, parameters, across).epilogue([index for index in stores if facts.late[index]])
    most_threads = parameters.number(facts.max_threads)
    partial_bytes = parameters.number(sum(_partial_bytes(facts, index) for index in across))
    pointers, numbers = parameters.pointers, parameters.numbers
    declarations = [f"{type} *{name}" for name, type in pointers.values()]
    declarations += [f"{type} {name}" for name, type in numbers.values()]
    names = [name for name, _ in (*pointers.values(), *numbers.values())]
    uses_math = any(member.node.op in prims.MATH for member in facts.members)
    lines = [
        f"#define FG_LANES {facts.lanes}",
        '#include "foregrad.h"',
        '#include "sequence.h"',
        *['#include "foregrad_math.h"'] * uses_math,
        *['#include "transpose.h"'] * bool(facts.blocks),
        "",
    ]
    fields = [*declarations, *["char *partials"] * bool(across), "int threads, error"]
    lines += [*block("typedef struct", [f"{item};" for item in fields], "} arguments;"), ""]
    unpack = [f"{type} *restrict {name} = a->{name};" for name, type in pointers.values()]
    unpack += [f"const {type} {name} = a->{name};" for name, type in numbers.values()]
    header = "static void rows(void *shared, int thread, int threads)"
    lines += [*block(header, ["arguments *a = shared;", *unpack, *rows]), ""]
    members = [*["pointer"] * len(pointers), *("real" if number.kind is float else "number" for number in numbers)]
    given = zip(declarations, members, strict=True)
    body = [f"{declaration} = given[{position}].{member};" for position, (declaration, member) in enumerate(given)]
    body += [
        f"if (threads > {most_threads}) threads = {most_threads};",
        f"arguments all = {{{', '.join(names)}}}, *a = &all;",
    ]
    if across:
        body += [f"if (!(a->partials = calloc(threads, {partial_bytes}))) return {OUT_OF_MEMORY};"]
    body += ["fg_parallel(runtime, threads, rows, a);", *epilogue, *["free(a->partials);"] * bool(across)]
    lines += block(
        "int kernel(const fg_runtime *runtime, int threads, const fg_word *given)", [*body, "return a->error;"]
    )
    return Rendered("\n".join(lines) + "\n", tuple((buffer, offset) for buffer, offset, _ in pointers), tuple(numbers))


def _has_columns(member: Member) -> bool:
    return member.span != member.reduced


def _partial_bytes(facts: Analysis, index: int) -> Size:
    """Of one thread's accumulators for a reduction across rows. Whole words, so that the next ones are aligned."""
    member = facts.members[index]
    vectors = facts.row_vectors if _has_columns(member) else 1
    return vectors * max(8, facts.lanes * Reduction(member).accumulator.itemsize)


@dataclass(eq=False)
class _Pass:
    """One walk along the row."""

    lines: list[str] = field(default_factory=list)
    names: dict[Access, str] = field(default_factory=dict)
    has_math: bool = False


class _Function(Walk):
    def __init__(self, facts: Analysis, parameters: Parameters, across: list[int]) -> None:
        super().__init__(facts, parameters)
        self.across, self.loads_first = across, bool(parameters.overwritten)
        self.row: list[str | _Pass] = []
        self.closing: list[str] = []
        self.current = _Pass()
        self.names: dict[Access, str] = {}  # of values above the element level
        self.kept: dict[Access, str] = {}
        self.count = 0

    def rows(self, stores: list[int]) -> list[str]:
        facts, across = self.facts, self.across
        along = [index for index, member in enumerate(facts.members) if facts.loops.along_row(member)]
        first, last = (f"(i64){self.number(facts.tasks)} * {thread} / threads" for thread in ("thread", "(thread + 1)"))
        for member in facts.members:
            if member.node.op == prims.SCATTER:  # rows with one index go to one thread, which adds them in order
                first, last = "0", self.number(facts.tasks)
                self.row.append(f"if ((u32){self._index(member)} % threads != thread) continue;")
        for stage in range(max(facts.stage) + 1):
            self.current = _Pass()
            # A store may go over an operand, so stores come last.
            own = [index for index in stores if facts.stage[index] == stage]
            for index in own:
                if self.loads_first and facts.members[index].node.op != prims.SCATTER:
                    self._value(facts.members[index].result)
            for index in across:
                if facts.stage[index] == stage:
                    self._accumulate_across(index)
            totals = [(index, self._accumulate_along(index)) for index in along if facts.stage[index] == stage + 1]
            for index in sorted(own, key=lambda index: facts.members[index].node.op != prims.SCATTER):
                self._store(index, facts.nest.axes)
            self.row.append(self.current)
            for index, total in totals:
                member = facts.members[index]
                result = Reduction(member).finish(total, across_lanes=bool(member.reduced & facts.vector))
                self.names[member.result] = self._declare(Level.ROW, member.result, result)
        header = f"for (i64 task = {first}, last = {last}; task < last; task++)"
        filling, emptying = self._move_blocks(facts.blocks) if facts.blocks else ([], [])
        loop = block(header, [*self._task_indices(), *filling, *self._row_lines(tiled=facts.tiles != 1), *emptying])
        return [*["if (thread == 0) a->threads = threads;"] * bool(across), *self.opening, *loop, *self.closing]

    def epilogue(self, stores: list[int]) -> list[str]:
        for index in stores:
            self._store(index, self.facts.loops.inner)
        self.row.append(self.current)
        return [*self.opening, *self._row_lines(tiled=False)]

    def _row_lines(self, tiled: bool) -> list[str]:
        facts, lines = self.facts, []
        for item in self.row:
            if isinstance(item, str):
                lines.append(item)
                continue
            body = item.lines
            for axis in reversed(facts.axes_of(facts.loops.inner)) if body else ():
                begin, end = ("begin", "end") if tiled else ("0", self.number(facts.nest.sizes[axis]))
                if axis == facts.loops.vector:
                    body = self._vector_loops(
                        axis, begin, end, body, may_interleave=item.has_math and body is item.lines
                    )
                else:
                    body = block(f"for (i64 i{axis} = {begin}; i{axis} < {end}; i{axis}++)", body)
            lines += body
        return lines

    def _emit(self, level: Level, line: str) -> None:
        (self.opening, self.row, self.current.lines)[level].append(line)

    def _fresh(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def _declare(self, level: Level, access: Access, expression: str) -> str:
        name = self._fresh("t")
        self._emit(level, f"v{held(access.dtype)} {name} = {expression};")
        return name

    def _value(self, operand: Access | Scalar) -> str:
        if isinstance(operand, Scalar):
            if isinstance(operand.value, Formula):
                return f"splat_{held(operand.dtype)}({self.number(operand.value)})"
            return expressions.literal(operand)
        facts = self.facts
        index = facts.position.get(operand)
        level = facts.level_of(operand.axes) if index is None else facts.level[index]
        names = self.current.names if level == Level.ELEMENT else self.names
        if operand not in names:
            if index is None:
                expression = self._load(operand)
            elif facts.members[index].reduced:
                expression = self._combine_partials(index)
            else:
                expression = self._from_earlier_pass(index) or self._compute(index)
            names[operand] = self._declare(level, operand, expression)
        return names[operand]

    def _index(self, member: Member) -> str:
        assert member.indices
        return f"(i64){self._value(member.indices)}{'.low' * (member.indices.dtype.itemsize == 8)}[0]"

    def _displacement(self, member: Member) -> str:
        """How far its index moves a gather or a scatter."""
        step = member.operands[-1]
        assert isinstance(step, Scalar)
        return f" + {self._index(member)} * {self.number(step.value)}"  # type: ignore[arg-type]

    def _load(self, access: Access, displacement: str = "") -> str:
        stride = self._lane_stride(access)
        if access.buffer is None:
            start = " + ".join([self.number(access.offset), *self._position(enumerate(access.strides))])
            return f"iota_{held(access.dtype)}({start}, {stride})"
        lanes = self.lanes if stride != "0" else "FG_LANES"
        return f"load_{stored(access.dtype)}({self._place(access, 'const ', displacement)}, {lanes})"

    def _compute(self, index: int) -> str:
        member = self.facts.members[index]
        if member.node.op == prims.GATHER:
            return self._load(member.accesses[0], self._displacement(member))
        operands = [self._value(operand) for operand in member.operands]
        self.current.has_math |= member.node.op in prims.MATH and self.facts.level[index] == Level.ELEMENT
        if member.node.op == prims.CHECK:
            failed = f"bitwise_not_bool({operands[1]})"
            if self.facts.varies[index] & self.facts.vector:
                failed = f"bitwise_and_bool({failed}, first_lanes({self.lanes}))"
            code = list(prims.ERRORS).index(member.node.args[2]) + 1
            self._emit(self.facts.level[index], f"if (any_lane({failed})) a->error = {code};")
        return expressions.pointwise(member, operands)

    def _row_position(self) -> str:
        return " + ".join(self._position(self.facts.row_strides.items()))

    def _from_earlier_pass(self, index: int) -> str | None:
        facts, result = self.facts, self.facts.members[index].result
        if result not in self.kept:
            earlier = next((item for item in self.row if isinstance(item, _Pass) and result in item.names), None)
            needed = (len(self.kept) + 1) * facts.row_vectors
            has_room = isinstance(needed, int) and needed <= MAX_KEPT_VECTORS
            if not (earlier and has_room and facts.cost[index] >= WORTH_KEEPING):
                return None
            name, position = self._fresh("kept"), self._row_position()
            self.opening.append(f"v{held(result.dtype)} {name}[{facts.row_vectors}];")
            self.kept[result] = (
                f"{name}[{f'(u64)({position}) / FG_LANES' if facts.loops.inner & facts.vector else position}]"
            )
            earlier.lines.append(f"{self.kept[result]} = {earlier.names[result]};")
        return self.kept[result]

    def _store(self, index: int, looped: Axes) -> None:
        facts, member = self.facts, self.facts.members[index]
        result, span = member.result, member.span & ~member.reduced
        if member.node.op == prims.SCATTER:
            place = f"{self._place(result, '', self._displacement(member))}, {self.lanes}"
            suffix, addend = stored(result.dtype), self._value(member.operands[1])
            self._emit(
                facts.level_of(span), f"store_{suffix}({place}, add_{suffix}(load_{suffix}({place}), {addend}));"
            )
            return
        value, level = self._value(result), max(facts.level_of(span), Level.ROW)
        place = (
            f"{self._place(result, '')}, {self.lanes}" if span & facts.vector else f"{self._address(result, '')}, 1, 1"
        )
        statement = f"store_{stored(result.dtype)}({place}, {value});"
        repeated = looped & ~span & (facts.outer if level == Level.ROW else facts.nest.axes)
        if repeated:
            statement = f"if ({' && '.join(f'i{axis} == 0' for axis in facts.axes_of(repeated))}) {statement}"
        self._emit(level, statement)

    def _absorb(self, member: Member, total: str) -> str:
        lanes = None
        if not member.span & self.facts.vector:
            lanes = "1"
        elif member.reduced & self.facts.vector and self.facts.has_tail:
            lanes = "n"
        return Reduction(member).absorb(total, self._value(member.operands[0]), lanes)

    def _accumulate(self, member: Member, start: Level) -> str:
        reduction, total = Reduction(member), self._fresh("total")
        self._emit(start, f"v{reduction.suffix} {total} = {reduction.identity()};")
        self._emit(self.facts.level_of(member.span), f"{total} = {self._absorb(member, total)};")
        return total

    def _accumulate_along(self, index: int) -> str:
        return self._accumulate(self.facts.members[index], Level.ROW)

    def _partial(self, index: int) -> str:
        """Where `thread` accumulates a reduction across rows."""
        sizes = [_partial_bytes(self.facts, other) for other in self.across]
        stride, offset = self.number(sum(sizes)), self.number(sum(sizes[: self.across.index(index)]))
        type = element_type(Reduction(self.facts.members[index]).accumulator)
        return f"({type} *)(a->partials + (i64)thread * {stride} + {offset})"

    def _accumulate_across(self, index: int) -> None:
        member, reduction = self.facts.members[index], Reduction(self.facts.members[index])
        place, suffix = self._partial(index), reduction.suffix
        if not _has_columns(member):
            self.closing.append(f"store_{suffix}({place}, 1, FG_LANES, {self._accumulate(member, Level.KERNEL)});")
            return
        columns = self._fresh("columns")
        self.opening.append(f"{element_type(reduction.accumulator)} *restrict {columns} = {place};")
        if reduction.function != "add":  # calloc has set up a sum
            fill = f"store_{suffix}({columns} + i * FG_LANES, 1, FG_LANES, {reduction.identity()});"
            self.opening.append(f"for (i64 i = 0; i < {self.number(self.facts.row_vectors)}; i++) {fill}")
        address = f"{columns} + {self._row_position()}, 1, FG_LANES"
        self._emit(Level.ELEMENT, f"store_{suffix}({address}, {self._absorb(member, f'load_{suffix}({address})')});")

    def _combine_partials(self, index: int) -> str:
        member, level, total = self.facts.members[index], self.facts.level[index], self._fresh("total")
        reduction = Reduction(member)
        column = f" + {self._row_position()}" if _has_columns(member) else ""
        partial = f"load_{reduction.suffix}({self._partial(index)}{column}, 1, FG_LANES)"
        self._emit(level, f"v{reduction.suffix} {total} = {reduction.identity()};")
        self._emit(
            level, f"for (int thread = 0; thread < a->threads; thread++) {total} = {reduction.combine(total, partial)};"
        )
        return reduction.finish(total, across_lanes=not _has_columns(member))
