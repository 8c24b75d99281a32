"""Reads operator tables, in the format of PyTorch's native_functions.yaml with `body` and `derivatives` added."""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foregrad.errors import TableError, suggestion
from foregrad.ir import prims
from foregrad.ir.types import FLOATS, INTEGERS
from foregrad.table import document, lookalikes
from foregrad.table.body import Body
from foregrad.table.document import Fields, Items, Located, Text
from foregrad.table.schema import Schema, parse_schema

_COMPLEX = frozenset({"complex64", "complex128"})
DTYPE_CLASSES = {
    "floating": FLOATS,
    "integer": INTEGERS,
    "bool": frozenset({"bool"}),
    "complex": _COMPLEX | {"complex32"},
}
_SINGLE = "Byte:uint8 Char:int8 Short:int16 Int:int32 Long:int64 Half:float16 Float:float32 Double:float64 Bool:bool"
_SINGLE += " BFloat16:bfloat16 ComplexHalf:complex32 ComplexFloat:complex64 ComplexDouble:complex128"
_WIDE = frozenset({"float32", "float64"})
_UFUNC_DTYPES = {name: frozenset({dtype}) for name, dtype in (pair.split(":") for pair in _SINGLE.split())} | {
    "Integral": INTEGERS,
    "Floating": _WIDE,
    "Complex": _COMPLEX,
    "FloatingAndComplex": _WIDE | _COMPLEX,
    "All": INTEGERS | _WIDE,
    "AllAndComplex": INTEGERS | _WIDE | _COMPLEX,
}
_UFUNC_LOOPS = (
    "Generic",
    "ScalarOnly",
    "CPUScalar",
    "CPUVector",
    "CUDAFunctor",
    "CUDAFunctorOnOther",
    "CUDAFunctorOnSelf",
)
# Functions that a built-in body may call besides the primitives and the entries above it.
INTRINSICS = frozenset({"count", "double", "index", "is_float16", "is_floating_point", "is_number_for_gpu"})
INTRINSICS |= {"rounded", "rounded_on_cpu", "rounded_on_gpu"}  # a number, to the 16 bits of the operands
_KEYS = "func body derivatives dtypes tags variants dispatch structured structured_delegate structured_inherits"
_KEYS += " ufunc_inner_loop device_check"
# These steer only PyTorch's C++ generator, and have no effect here.
_KEYS += " autogen category_override cpp_no_default_args device_guard manual_cpp_binding manual_kernel_registration"
_KEYS += " precomputed python_module use_const_ref_for_mutable_tensors"

BUILTIN_FILES = [Path(__file__).parent / f"{name}.yaml" for name in ("pointwise", "activations", "reductions")]

# Takes a function's name and those of the earlier entries. Gives a clause that says why it cannot be called, or None.
Objection = Callable[[str, Collection[str]], str | None]


@dataclass(frozen=True)
class Entry:
    schema: Schema
    file: str
    line: int
    text: str  # as it was written
    body: Body | None
    dtypes: frozenset[str]  # what the body is valid for
    tags: frozenset[str]
    derivatives: Mapping[str, Body]  # by argument
    variants: frozenset[str]
    dispatch: Mapping[str, str]  # a kernel's name for each key
    structured: bool
    delegate: str | None
    inherits: str | None
    checks_device: bool

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Table:
    operators: dict[str, Entry] = field(default_factory=dict)  # by name in the IR, such as "aten.add.Tensor"
    functions: dict[str, Entry] = field(default_factory=dict)  # by the name that bodies call: the first with a body
    tags: dict[str, list[str]] = field(default_factory=dict)  # of the built-in operators, which tracing asks for alone


class _Unread(Mapping[str, Entry]):
    """Each entry is read when it is first asked for."""

    def __init__(self) -> None:
        self.readers: dict[str, Callable[[], Entry]] = {}

    def __getitem__(self, name: str) -> Entry:
        return self.readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.readers

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


@functools.cache
def builtin_table() -> Table:
    """As `load_table` gives it. A compilation needs few of its entries, and reading them all takes 20 ms."""
    operators, functions = _Unread(), _Unread()
    table = Table(operators, functions)  # type: ignore[arg-type]
    for path in BUILTIN_FILES:
        lines = (text := document.read_text(path)).splitlines()
        for fields in document.parse(text):
            name, _, overload = fields["func"].partition("(")[0].partition(".")
            read = functools.cache(functools.partial(_builtin_entry, fields, table, path, lines))
            operators.readers[op := f"aten.{name}.{overload or 'default'}"] = read
            table.tags[op] = _split(fields.get("tags", ""))
            if "body" in fields:
                functions.readers.setdefault(name, read)
    return table


def _builtin_entry(fields: Fields, table: Table, path: Path, lines: list[str]) -> Entry:
    return _EntryReader(fields, table, _unless_builtin).entry(path, lines)


def _unless_builtin(function: str, earlier: Collection[str]) -> str | None:
    if f"prim.{function}" in prims.FUSABLE or function in INTRINSICS:
        return None
    return f"which is neither built in nor an earlier entry.{suggestion(function, earlier)}"


def load_table(paths: Iterable[Path], namespace: str, objection: Objection = _unless_builtin) -> Table:
    """`objection` decides which names a body may call, besides the entries above it."""
    table = Table()
    for path in paths:
        try:
            _read(path, document.read_text(path), namespace, objection, table)
        except Located as error:
            raise TableError(f"{path}:{error.line}: {error}") from None
    for entry in table.operators.values():
        _check_delegate(entry, table, namespace)
    return table


def _read(path: Path, text: str, namespace: str, objection: Objection, table: Table) -> None:
    def add_to(table: Table, text: str) -> None:
        entries, lines = document.parse(text), text.splitlines()
        if not (isinstance(entries, Items) and entries):
            raise Located(getattr(entries, "line", 1), "a table is a list of entries. Start each with '- func:'")
        for fields in entries:
            entry = _EntryReader(fields, table, objection).entry(path, lines)
            name = f"{namespace}.{entry.schema.name}.{entry.schema.overload or 'default'}"
            if name in table.operators:
                problem = f"{name} is defined twice, first at {table.operators[name].place}."
                raise Located(fields.line, f"{problem} Give one an overload name, as in 'f.scalar(...)'")
            table.operators[name] = entry
            if entry.body:
                table.functions.setdefault(entry.schema.name, entry)

    operators, functions = dict(table.operators), dict(table.functions)
    try:
        add_to(table, text)
    except Located as error:
        raise lookalikes.blamed(error, text, lambda plain: add_to(Table(operators, functions), plain)) from None


def _check_delegate(entry: Entry, table: Table, namespace: str) -> None:
    if entry.delegate and not getattr(table.operators.get(f"{namespace}.{entry.delegate}"), "structured", False):
        others = [other.schema.full_name for other in table.operators.values() if other.structured]
        hint = suggestion(entry.delegate, others) or " Add that entry, with 'structured: True'."
        raise TableError(
            f"{entry.place}: structured_delegate names {entry.delegate!r}, which is no structured entry.{hint}"
        )


@contextlib.contextmanager
def _at(item: Any) -> Iterator[None]:
    try:
        yield
    except TableError as error:
        raise Located(getattr(error, "line", item.line), str(error)) from None


class _EntryReader:
    def __init__(self, fields: Any, table: Table, objection: Objection) -> None:
        if not isinstance(fields, Fields):
            raise Located(fields.line, "an entry has keys and values. Start it with '- func:'")
        self.fields: Any = fields
        self.table, self.objection = table, objection
        for key in fields:
            _known(key, [key], _KEYS.split(), "key")
        if "func" not in fields:
            raise Located(fields.line, "the entry has no 'func'. Give its schema, as in 'func: f(Tensor x) -> Tensor'")

    def entry(self, path: Path, lines: list[str]) -> Entry:
        fields = self.fields
        with _at(text := self._text("func")):
            schema = parse_schema(text or "")
        names = [parameter.name for parameter in schema.inputs]
        flag = self._choice("structured", ["True", "False", "true", "false", "TRUE", "FALSE"])
        structured = str(flag).lower() == "true"
        if structured and not schema.outs:
            raise Located(fields.line, "a structured entry is an out= form. End its arguments with '*, Tensor(a!) out'")
        if "body" in fields and "structured_delegate" in fields:
            raise Located(fields.line, "the entry has both a body and a structured_delegate. Keep one")
        return Entry(
            schema,
            str(path),
            fields.line,
            "\n".join(line for line in lines[fields.line - 1 : fields.end - 1] if line.strip() and line[0] != "#"),
            self._body(self._text("body"), names, schema) if "body" in fields else None,
            self._dtypes(),
            frozenset(self._words("tags")),
            self._derivatives(schema, names),
            _known(fields.get("variants"), self._words("variants") or ["function"], ["function", "method"], "variant"),
            self._mapping("dispatch"),
            structured,
            self._text("structured_delegate"),
            self._choice("structured_inherits", ["TensorIteratorBase"]),
            self._choice("device_check", ["NoCheck", "ExactSame"]) != "NoCheck",
        )

    def _text(self, key: str) -> Text | None:
        if not isinstance(value := self.fields.get(key), Text | None):
            raise Located(value.line, f"{key} takes text. Put it in quotes, on the same line")
        return value

    def _choice(self, key: str, allowed: Collection[str]) -> str | None:
        text = self._text(key)
        return None if text is None else min(_known(text, [text], allowed, f"{key} value"))

    def _words(self, key: str) -> list[str]:
        value = self.fields.get(key)
        is_list = isinstance(value, Items) and all(isinstance(item, Text) for item in value)
        return list(value) if is_list else _split(self._text(key) or "")

    def _mapping(self, key: str) -> dict[Any, Text]:
        """Several names may share a value, as in 'CPU, CUDA: kernel'."""
        value, mapping = self.fields.get(key, Fields()), dict[Text, Text]()
        if not (isinstance(value, Fields) and all(isinstance(item, Text) for item in value.values())):
            raise Located(value.line, f"{key} takes lines of 'name: text'. Put them below it, indented")
        for names, text in value.items():
            for name in map(Text, _split(names)):
                if name in mapping:
                    raise Located(names.line, f"{key} has {name!r} twice. Remove one")
                name.line, mapping[name] = names.line, text
        return mapping

    def _body(self, text: Any, names: list[str], schema: Schema) -> Body:
        others = {item.name for item in schema.parameters if item.type.base != "Tensor" or item.type.length is not None}
        # A built-in body branches on intrinsics, which ask a tensor for its type.
        body = Body(text, set(names), () if self.objection is _unless_builtin else set(names) - others)
        for function, call in body.functions.items():
            if function not in self.table.functions and (problem := self.objection(function, self.table.functions)):
                raise body.error(call, f"the body calls {function!r}, {problem}")
        return body

    def _derivatives(self, schema: Schema, names: list[str]) -> dict[str, Body]:
        stated = self._mapping("derivatives")
        tensors = [item.name for item in schema.inputs if item.type.base == "Tensor" and item.type.length is None]
        for name in stated:
            _known(name, [name], tensors, "tensor argument")
        if stated and (len(schema.returns) != 1 or "grad" in names or "result" in names):
            problem = "derivatives need one result, and use the names 'grad' and 'result' for it."
            raise Located(self.fields["derivatives"].line, f"{problem} Rename the argument, or split the operator")
        return {name: self._body(text, [*names, "grad", "result"], schema) for name, text in stated.items()}

    def _dtypes(self) -> frozenset[str]:
        classes = _known(self.fields.get("dtypes"), self._words("dtypes"), DTYPE_CLASSES, "dtype class")
        sets = [DTYPE_CLASSES[name] for name in classes]
        for loop, text in self._mapping("ufunc_inner_loop").items():
            _known(loop, [loop], _UFUNC_LOOPS, "kind of loop")
            if not (match := re.fullmatch(r"\w+ *\(([^()]+)\)", text)):
                raise Located(text.line, f"{text!r} is no loop. Write it like 'my_add (AllAndComplex, Half)'")
            sets += [_UFUNC_DTYPES[name] for name in _known(text, _split(match[1]), _UFUNC_DTYPES, "dtype")]
        return frozenset().union(*(sets or DTYPE_CLASSES.values()))


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _known(place: Any, given: Collection[str], allowed: Collection[str], kind: str) -> frozenset[str]:
    for name in given:
        if name not in allowed:
            hint = suggestion(name, allowed) or f" Use one of: {', '.join(allowed)}."
            raise Located(place.line, f"unknown {kind} {name!r}.{hint}")
    return frozenset(given)
