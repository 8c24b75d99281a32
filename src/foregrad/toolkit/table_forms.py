"""Sorts a table's entries into families: an operator that writes nothing, with its in-place and out= forms."""

import string
from dataclasses import dataclass, replace

from foregrad.errors import TableError
from foregrad.table.loader import Entry, Table
from foregrad.table.schema import Alias, Parameter, Schema, Type

TENSOR = Type("Tensor")


@dataclass
class Family:
    entry: Entry  # the one that has the body or the kernels
    functional: Schema
    declared: list[Entry]
    in_place: Schema | None = None
    out: Schema | None = None

    @property
    def schemas(self) -> list[Schema]:
        return [schema for schema in (self.functional, self.in_place, self.out) if schema]


def families(table: Table) -> tuple[list[Family], list[Entry]]:
    """Also gives the entries that belong to none, since they alias or write in ways of their own."""
    entries = [*table.operators.values()]
    found = {entry.schema.full_name: _family(entry) for entry in entries if not entry.delegate and _leads_family(entry)}
    others = [entry for entry in entries if not entry.delegate and entry.schema.full_name not in found]
    for entry in (entry for entry in entries if entry.delegate):
        family = found[entry.delegate or ""]
        if _unaliased(entry.schema.inputs) != _unaliased(family.entry.schema.inputs):
            raise TableError(
                f"{entry.place}: its arguments are not those of {entry.delegate}. Make them the same, apart from out"
            )
        family.declared.append(entry)
        if _is_in_place(entry.schema):
            family.in_place = entry.schema
        else:
            family.functional = entry.schema
    taken = {entry.schema.full_name: entry for entry in entries}
    for family in found.values():
        owner = taken.setdefault(family.functional.full_name, family.entry)
        if owner not in family.declared:
            problem = f"it needs the name {family.functional.full_name}, which {owner.place} has."
            raise TableError(f"{family.entry.place}: {problem} Give that entry a structured_delegate to this one")
    for family in found.values():
        _complete(family, taken)
    return [*found.values()], others


def _leads_family(entry: Entry) -> bool:
    schema = entry.schema
    if entry.body and any(result.type != TENSOR for result in _unaliased(schema.returns)):
        raise TableError(f"{entry.place}: a body gives tensors. Write '-> Tensor', or '-> (Tensor, Tensor)'")
    if entry.structured or (entry.body and (_is_in_place(schema) or schema.outs)):
        return True
    aliases = any(item.type.alias for item in (*schema.parameters, *schema.returns))
    if aliases and (entry.body or entry.derivatives):
        raise TableError(f"{entry.place}: a body neither aliases nor writes. Remove the annotation, or use dispatch")
    return (
        not aliases
        and bool(entry.body or entry.derivatives or "CompositeImplicitAutograd" not in entry.dispatch)
        and bool(entry.body or entry.dispatch)
    )


def _family(entry: Entry) -> Family:
    schema = entry.schema
    plain, results = _unaliased(schema.inputs), _unaliased(schema.returns)
    family = Family(entry, replace(schema, parameters=plain, returns=results), [entry])
    if schema.outs:
        if len(schema.outs) != len(results):
            raise TableError(f"{entry.place}: an out= form returns each of its outputs. Write '-> Tensor(a!)'")
        family.out = schema
        family.functional = replace(family.functional, overload=schema.overload.removesuffix("out").removesuffix("_"))
    elif _is_in_place(schema):
        family.in_place, family.functional = schema, replace(family.functional, name=schema.name.removesuffix("_"))
    return family


def _complete(family: Family, taken: dict[str, Entry]) -> None:
    """Adds the forms that the table leaves out, where their names are free."""
    schema = family.functional
    written = [Type("Tensor", Alias(letter, True)) for letter in string.ascii_lowercase[: len(schema.returns)]]
    if not written or any(result.type != TENSOR for result in schema.returns) or len(written) < len(schema.returns):
        return
    returns = tuple(Parameter(type, "") for type in written)
    outs = [Parameter(type, "out" if len(written) == 1 else f"out{n}", None, True) for n, type in enumerate(written)]
    out = Schema(schema.name, f"{schema.overload}_out".lstrip("_"), (*schema.parameters, *outs), returns)
    names = {item.name for item in schema.parameters}
    is_needed = not family.out and names.isdisjoint(item.name for item in outs)
    if is_needed and taken.setdefault(out.full_name, family.entry) is family.entry:
        family.out = out
    first, *rest = schema.parameters or [None]
    if not family.in_place and len(written) == 1 and first and first.type == TENSOR and not first.keyword_only:
        in_place = Schema(f"{schema.name}_", schema.overload, (replace(first, type=written[0]), *rest), returns)
        family.in_place = in_place if taken.setdefault(in_place.full_name, family.entry) is family.entry else None


def _is_in_place(schema: Schema) -> bool:
    return schema.name.endswith("_") and bool(schema.parameters) and schema.parameters[0].type.is_written


def _unaliased(parameters: tuple[Parameter, ...]) -> tuple[Parameter, ...]:
    return tuple(replace(item, type=replace(item.type, alias=None)) for item in parameters)
