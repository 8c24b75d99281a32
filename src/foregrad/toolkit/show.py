"""What `foregrad ops show` prints: where an operator is declared, where its kernels are, and whether it is fused."""

import functools
import re
import textwrap
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from foregrad import backends, torch_compat
from foregrad.capture import special
from foregrad.capture.operators import facts_of
from foregrad.operators import RULES, RULES_IN_LAYOUT, random
from foregrad.table.loader import Entry, builtin_table
from foregrad.toolkit import tables
from foregrad.toolkit.lookup import overloads_of
from foregrad.torch_compat import Operator, registry

_REGISTRATION = re.compile(r"(?P<key>\w+)(?:\[alias\])?(?P<hidden> \(inactive\))?: (?P<place>.*?) ::.*")
_BUILD_FOLDER = re.compile(r".*/pytorch/(?=(aten|build|c10|torch)/)")  # on the machine that built torch
_FUSED_HANDLERS = re.compile(r"aten\.(copy_|fill_|zero_|(zeros|ones|full)_like|new_(zeros|ones|full))")


class _Native(NamedTuple):
    """An entry of torch's native_functions.yaml."""

    place: str
    text: str

    @property
    def fields(self) -> dict[str, Any]:
        return yaml.load(self.text, yaml.BaseLoader)[0]


def describe(name: str) -> str:
    """`name` is like "aten::relu" or "aten.relu" for every overload, or like "aten::add.Tensor" for one."""
    return "\n\n".join("\n".join(_lines(op)) for op in overloads_of(name))


def _lines(op: Operator) -> Iterator[str]:
    yield str(torch_compat.schema_of(op))
    yield f"  Fused: {_fusion(op)}"
    entry, native = _entry(op), _native_entries().get(op.name()) if op.namespace == "aten" else None
    for title, source in (("foregrad's table", entry), ("torch's table", native)):
        if source:
            yield f"  In {title}, {source.place}"
            yield textwrap.indent(textwrap.dedent(source.text).rstrip(), "    ")
    lines = registry.registrations_of(op.name()).splitlines()
    if not (entry or native):
        yield from (f"  In no table. Defined at {_place(line[7:])}" for line in lines if line.startswith("debug: "))
    functions = _native_functions(native) if native else dict(entry.dispatch) if entry else {}
    rows = []
    for found in filter(None, map(_REGISTRATION.fullmatch, lines)):
        key, place = found["key"], _place(found["place"])
        if not key.startswith("TESTING_ONLY"):
            # A Python kernel that overrides a native one is not the function that the table names.
            function = "" if native and ".py:" in place else functions.get(key, "")
            rows.append((key + " (overridden)" * bool(found["hidden"]), function, place))
    rows.sort(key=lambda row: (row[0] != "CPU", row[0].split()[0] not in functions, row[0]))
    yield "  Kernels" if rows else "  No kernels"
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    for key, function, place in rows:
        yield "    " + "  ".join(filter(None, (key.ljust(widths[0]), function.ljust(widths[1]), place)))


def _place(text: str) -> str:
    place = text.removeprefix("registered at ")
    return place if ".py:" in place else _BUILD_FOLDER.sub("", place, count=1)


def _entry(op: Operator) -> Entry | None:
    return builtin_table().operators.get(str(op)) or tables.entry_of(str(op))


def _fusion(op: Operator) -> str:
    """The cases in the order that the tracer and `decompose` try them."""
    facts, entry = facts_of(op), _entry(op)
    if facts.is_composite and not (entry and entry.body):
        return "through its parts. It is a composite, so the operators that it calls are traced in its place"
    if _FUSED_HANDLERS.fullmatch(facts.packet) and "out" not in facts.written:
        return "yes, as a copy"
    if facts.packet.startswith("aten._foreach_") and "out" not in facts.written:
        return f"through its parts, where {_source(special.handler_for(facts.packet))} makes one call for each tensor"
    if facts.is_view or facts.changes_metadata:
        return "yes. It is a view, which kernels fold into their addressing"
    if rules := backends.library_rules(str(facts.pure or op)):
        choices = " and ".join(f"on {name} by the rule {_source(rule)}" for name, rule in rules.items())
        return f"it becomes a library kernel, {choices}. Calls that no rule takes go to ATen"
    if facts.pure and (_entry(facts.pure) or str(facts.pure) in RULES):
        form = "out=" if any(argument.is_out for argument in torch_compat.schema_of(op).arguments) else "in-place"
        return f"yes, as the {form} form of {facts.pure.name()}"
    if entry and entry.body:
        return "yes, from the body of its table entry"
    if str(op) in RULES:
        return f"yes, by the rule {_source(RULES[str(op)])}"
    if str(op) in RULES_IN_LAYOUT:
        return f"it depends on the sizes. See the rule {_source(RULES_IN_LAYOUT[str(op)])}"
    if handler := special.handler_for(facts.packet):
        return f"it depends on the call. The tracer rewrites it in {_source(handler)}"
    if op.namespace != "aten":
        return "no. Its own kernel is called"
    if str(op) in random._RULES:
        return 'only with options={"random": "fused"}. Else it is called in ATen'
    return "no. It is called in ATen"


def _source(function: Any) -> str:
    code = function.__code__
    return f"{function.__name__} ({code.co_filename}:{code.co_firstlineno})"


@functools.cache
def _native_entries() -> dict[str, _Native]:
    """Cut by lines, since parsing the whole file takes seconds."""
    package = find_spec("torchgen")
    path = Path(package.origin or "" if package else "").parent / "packaged/ATen/native/native_functions.yaml"
    text = path.read_text(encoding="utf-8") if package and path.is_file() else ""
    entries, line, position = {}, 1, 0
    for found in re.finditer(r"^- func: *([\w.]+)\(.*(?:(?:\n(?:#.*)?)*\n +\S.*)*", text, re.MULTILINE):
        line, position = line + text.count("\n", position, found.start()), found.start()
        entries[f"aten::{found[1]}"] = _Native(f"{path}:{line}", found[0])
    return entries


def _native_functions(native: _Native) -> dict[str, str]:
    """The C++ function behind each dispatch key."""
    fields = native.fields
    delegate = _native_entries().get(f"aten::{fields.get('structured_delegate')}")
    structured = delegate.fields if delegate else fields if fields.get("structured") == "True" else {}
    functions: dict[str, str] = {}
    if structured:
        if loops := structured.get("ufunc_inner_loop"):
            functions = dict.fromkeys(("CPU", "CUDA"), f"at::native::ufunc::{next(iter(loops.values())).split()[0]}")
        # Only kernels for dense tensors are structured. The others belong to the out= form alone.
        dense = {key: name for key, name in _dispatch(structured).items() if key in ("CPU", "CUDA", "MPS", "XPU")}
        functions |= {key: f"at::native::structured_{name}::impl" for key, name in dense.items()}
    elif "dispatch" not in fields:
        name = re.split(r"[.(]", fields["func"])[0]
        is_out = re.search(r"\*,.*!\).*\) ->", fields["func"])
        functions["CompositeImplicitAutograd"] = f"at::native::{name}{'_out' * bool(is_out)}"
    declared = {key: name if "::" in name else f"at::native::{name}" for key, name in _dispatch(fields).items()}
    return functions | declared if delegate else declared | functions


def _dispatch(fields: dict[str, Any]) -> dict[str, str]:
    return {key.strip(): name for keys, name in (fields.get("dispatch") or {}).items() for key in keys.split(",")}
