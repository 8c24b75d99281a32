"""Renders a vectorised function of the loop IR as one C file."""

from typing import ClassVar, NamedTuple

from foregrad.backends.cpu.expressions import cast, held, literal, stored
from foregrad.ir import prims
from foregrad.ir.graph import Scalar, Value
from foregrad.ir.sizes import Formula
from foregrad.ir.types import DType
from foregrad.kernel import ir
from foregrad.kernel.ir import Array, Expression, Place, Var, When
from foregrad.kernel.syntax import INFIX, Renderer, block

OUT_OF_MEMORY = -1  # a kernel returns this, 0, or one more than a position in prims.ERRORS
PRIVATE_NAMES = "arguments", "rows", "finish"  # all that a file defines beside `kernel`
_HEADERS = {"transpose": "transpose.h"} | {op.removeprefix("prim."): "foregrad_math.h" for op in prims.MATH}


class Rendered(NamedTuple):
    source: str  # defines `kernel`, whose arguments are the pointers and then the numbers
    pointers: tuple[tuple[Value, int], ...]  # each one's buffer and offset in bytes
    numbers: tuple[Formula, ...]  # each an i64, or an f64 if it is a float
    lanes: int


class _C(Renderer):
    TEMPLATES: ClassVar = {
        **INFIX,
        "min": "FG_MIN({0}, {1})",
        "owner": "(u32){0} % (u32){1}",
        "first_lanes": "first_lanes({0})",
        "transpose": "fg_transpose({0}, {1}, {2}, {3}, {4}, {5})",
    }
    INDEX_TYPES: ClassVar = {ir.INDEX: "i64", ir.COUNT: "int"}

    def __init__(self) -> None:
        super().__init__()
        self.called: set[str] = set()

    def element_type(self, dtype: DType) -> str:
        return {"bool": "u8", "f16": "u16", "bf16": "u16"}.get(stored(dtype), stored(dtype))

    def value_type(self, dtype: DType) -> str:
        return f"v{held(dtype)}"

    def literal(self, scalar: Scalar) -> str:
        is_given = isinstance(scalar.value, Formula)
        return f"splat_{held(scalar.dtype)}({self.text(scalar.value)})" if is_given else literal(scalar)

    def arithmetic(self, op: ir.Op, args: list[str]) -> str:
        source = ir.dtype_of(op.args[-1])
        self.called.add(op.name)
        if op.name == "index":  # all lanes share it
            return f"(i64){args[0]}{'.low' * (source.itemsize == 8)}[0]"
        return cast(args[0], source, op.dtype) if op.name == "cast" else f"{op.name}_{held(source)}({', '.join(args)})"

    def address(self, place: Place) -> str:
        return f"{self.pointer(place.memory)} + {self.position(place)}" if place.terms else self.pointer(place.memory)

    def _lanes(self, place: Place) -> str:
        return f"{self.address(place)}, {self.text(place.step)}, {self.text(place.lanes)}"

    def _loaded(self, place: Place) -> str:
        memory = place.memory
        if isinstance(memory, Array) or memory.value:
            return f"load_{stored(memory.dtype)}({self._lanes(place)})"
        return (
            f"iota_{held(memory.dtype)}({self.text(memory.offset)} + {self.position(place)}, {self.text(place.step)})"
        )

    def render_load(self, var: Var, place: Place, when: When) -> str:
        return f"const v{held(var.dtype)} {var.name} = {self._loaded(place)};"

    def render_store(self, place: Place, value: Expression, when: When) -> str:
        return self.guarded(when, f"store_{stored(place.memory.dtype)}({self._lanes(place)}, {self.text(value)});")

    def render_declare(self, array: Array, home: Expression | None) -> str:
        type = self.element_type(array.dtype)
        if home is None:
            return f"{type} {array.name}[{array.length}] __attribute__((aligned(64)));"
        return f"{type} *restrict {array.name} = ({type} *)(a->scratch + {self.text(home)});"

    def render_accumulator(self, total: Var, function: str) -> str:
        identity = Scalar(prims.identity(function, total.dtype), total.dtype)
        return f"v{held(total.dtype)} {total.name} = {literal(identity)};"

    def render_accumulate(self, into: Var | Place, function: str, value: Expression, when: When) -> str:
        dtype, old = (into.memory.dtype, self._loaded(into)) if isinstance(into, Place) else (into.dtype, into.name)
        new = f"{function}_{held(dtype)}({old}, {cast(self.text(value), ir.dtype_of(value), dtype)})"
        text = f"store_{stored(dtype)}({self._lanes(into)}, {new});" if isinstance(into, Place) else f"{old} = {new};"
        return self.guarded(when, text)

    def render_finish(self, var: Var, total: Var, function: str) -> str:
        return self.render_let(var, total)

    def render_check(self, ok: Expression, error: str, when: When) -> str:
        return f"if (any_lane(bitwise_not_bool({self.text(ok)}))) a->error = {[*prims.ERRORS].index(error) + 1};"

    def render_effect(self, name: str, args: tuple[Expression, ...], when: When) -> str:
        self.called.add(name)
        return super().render_effect(name, args, when)


def render(function: ir.Function) -> Rendered:
    c = _C()
    body, epilogue = c.lines(function.body), c.lines(function.epilogue)
    most_threads, scratch = c.number(function.threads), c.number(function.scratch)
    pointers, numbers, has_scratch = c.pointers.values(), c.numbers.values(), function.scratch != 0
    declarations = [*(f"{type} *{name}" for name, type in pointers), *(f"{type} {name}" for name, type in numbers)]
    headers = ["foregrad.h", "sequence.h", *sorted({_HEADERS[name] for name in c.called.intersection(_HEADERS)})]
    lines = [f"#define FG_LANES {function.lanes}", *(f'#include "{header}"' for header in headers), ""]

    fields = [*declarations, *["char *scratch"] * has_scratch, "int threads, error"]
    lines += [*block("typedef struct", [f"{field};" for field in fields], "} arguments;"), ""]
    opening = ["arguments *a = shared;"]
    opening += [f"{type} *restrict {name} = a->{name};" for name, type in pointers]
    opening += [f"const {type} {name} = a->{name};" for name, type in numbers]
    body = [*["if (thread == 0) a->threads = count;"] * has_scratch, *body]
    shares = "const i64 thread = number, threads = count;"
    lines += [*block("static void rows(void *shared, int number, int count)", [*opening, shares, *body]), ""]
    if epilogue:
        shares = "const i64 finisher = number, finishers = count, threads = a->threads;"
        lines += [*block("static void finish(void *shared, int number, int count)", [*opening, shares, *epilogue]), ""]

    members = [*["pointer"] * len(pointers), *("real" if type == "f64" else "number" for _, type in numbers)]
    main = [f"{item} = given[{at}].{members[at]};" for at, item in enumerate(declarations)]
    main += [f"if (threads > {most_threads}) threads = {most_threads};"]
    main += [f"arguments all = {{{', '.join(name for name, _ in (*pointers, *numbers))}}}, *a = &all;"]
    main += [f"if (!(a->scratch = calloc(threads, {scratch}))) return {OUT_OF_MEMORY};"] * has_scratch
    finishers = "fg_finishers(a->threads)" if ir.FINISHER in ir.variables_in(function.epilogue) else "1"
    main += [
        "fg_parallel(runtime, threads, rows, a);",
        *[f"fg_parallel(runtime, {finishers}, finish, a);"] * bool(epilogue),
    ]
    main += [*["free(a->scratch);"] * has_scratch, "return a->error;"]
    lines += block("int kernel(const fg_runtime *runtime, int threads, const fg_word *given)", main)
    places = tuple((buffer, offset) for buffer, offset, _ in c.pointers)
    return Rendered("\n".join(lines) + "\n", places, (*c.numbers,), function.lanes)
