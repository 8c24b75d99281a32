"""Reads operator tables from YAML."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from foregrad.errors import TableError
from foregrad.ir import prims
from foregrad.ir.types import FLOATS, INTEGERS
from foregrad.table.body import Body
from foregrad.table.schema import Schema, parse_schema

DTYPE_CLASSES = {"floating": FLOATS, "integer": INTEGERS, "bool": frozenset({"bool"})}
# Functions that a body may call besides the primitives and the entries above it.
INTRINSICS = frozenset({"count", "double", "index", "is_float16", "is_floating_point", "rounded"})
TAGS = frozenset({"pointwise", "unrounded_scalar"})
_KEYS = ("func", "body", "dtypes", "tags")


@dataclass(frozen=True)
class Entry:
    schema: Schema
    body: Body
    dtypes: frozenset[str]  # what the body is valid for; other dtypes are left to the operator's own kernel
    tags: frozenset[str]


@dataclass(frozen=True)
class Table:
    operators: dict[str, Entry]  # by name in the IR, such as "aten.add.Tensor"
    functions: dict[str, Entry]  # by the name that bodies call them by: the first overload of each


@functools.cache
def builtin_table() -> Table:
    folder = Path(__file__).parent
    return load_table([folder / f"{name}.yaml" for name in ("pointwise", "activations", "reductions")], "aten")


def load_table(paths: Iterable[Path], namespace: str) -> Table:
    table = Table({}, {})
    for path in paths:
        for line, fields in _read(path):
            try:
                entry = _entry(fields, table)
                name = f"{namespace}.{entry.schema.name}.{entry.schema.overload or 'default'}"
                if name in table.operators:
                    raise TableError(f"{name} is defined twice")
            except TableError as error:
                raise TableError(f"{path}:{line}: {error}") from None
            table.operators[name] = entry
            table.functions.setdefault(entry.schema.name, entry)
    return table


def _read(path: Path) -> list[tuple[int, Any]]:
    """Each entry's line and fields. Every scalar stays text, so a body such as `0` or `no` is read as written."""
    loader = yaml.CBaseLoader(path.read_bytes())
    try:
        document = loader.get_single_node()
        if not isinstance(document, yaml.SequenceNode):
            raise TableError(f"{path}:1: a table is a list of entries, each starting with '- func:'")
        return [(item.start_mark.line + 1, loader.construct_object(item, deep=True)) for item in document.value]
    except yaml.YAMLError as error:
        raise TableError(f"{path}: not valid YAML: {error}") from None


def _entry(fields: Any, table: Table) -> Entry:
    if not isinstance(fields, dict) or not all(isinstance(text, str) for text in fields.values()):
        raise TableError("an entry maps keys to text")
    _known(fields, _KEYS, "key")
    if "func" not in fields or "body" not in fields:
        raise TableError("an entry needs both 'func' and 'body'")
    schema = parse_schema(fields["func"])
    body = Body(fields["body"], {parameter.name for parameter in schema.parameters})
    for function in body.functions:
        if f"prim.{function}" not in prims.FUSABLE and function not in INTRINSICS and function not in table.functions:
            raise TableError(f"the body calls {function!r}, which is neither built in nor an earlier entry")
    classes = _known(_words(fields.get("dtypes", "")), DTYPE_CLASSES, "dtype class") or DTYPE_CLASSES
    dtypes = frozenset(dtype for name in classes for dtype in DTYPE_CLASSES[name])
    return Entry(schema, body, dtypes, _known(_words(fields.get("tags", "")), TAGS, "tag"))


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _known(given: Iterable[str], allowed: Iterable[str], kind: str) -> frozenset[str]:
    if unknown := set(given) - set(allowed):
        raise TableError(f"unknown {kind} {min(unknown)!r}; expected one of {', '.join(sorted(allowed))}")
    return frozenset(given)
