"""Reads the dispatcher's schemas: whether one is sound, and what it claims of its arguments."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from foregrad.errors import ForegradError, TableError
from foregrad.table.schema import FORM, parse_schema
from foregrad.torch_compat import registry


def parse(text: str) -> Any:
    """The dispatcher decides what is a schema, since it takes more types than a table. The table's parser says what is
    wrong with one."""
    if not isinstance(text, str):
        raise ForegradError(f"A schema is text, not {type(text).__name__}. {FORM}")
    try:
        schema = registry.parse_native_schema(text)
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        raise _malformed(text, str(error).strip().partition("\n")[0].removesuffix(" here:").rstrip(" :.")) from None
    names = [argument.name for argument in schema.arguments]
    if any(_has_type_variable(item.type) for item in (*schema.arguments, *schema.returns)):
        raise _malformed(text, "it has an unknown type")
    if len({*names}) < len(names):
        raise _malformed(text, "two arguments have one name")
    if any(result.alias_info and not sources(schema, result) for result in schema.returns):
        raise _malformed(text, "a result aliases no argument")
    if "..." in text and re.search(r"\.\.\.(\) ->|$)", str(schema)):
        raise ForegradError(f"The schema {text!r} has '...'. Use a list, such as Tensor[].")
    return schema


def _malformed(text: str, fault: str) -> ForegradError:
    remedy = FORM
    try:
        parse_schema(re.sub(r"^\s*\w+::", "", text))
    except TableError as error:
        remedy = f"{str(error)[0].upper()}{str(error)[1:]}"
    return ForegradError(f"The schema {text!r} cannot be read: {fault}. {remedy}")


def _has_type_variable(type: Any) -> bool:
    """torch takes any unknown word in lower case for one, so `tensor x` would quietly be no tensor."""
    return type.kind() == "VarType" or any(map(_has_type_variable, type.containedTypes()))


def is_written(item: Any) -> bool:
    return bool(item.alias_info and item.alias_info.is_write)


def written(schema: Any) -> list[str]:
    return [argument.name for argument in schema.arguments if is_written(argument)]


def sources(schema: Any, result: Any) -> list[str]:
    """The arguments that a result is declared to alias."""
    if not result.alias_info:
        return []
    annotated = [argument for argument in schema.arguments if argument.alias_info]
    letters = result.alias_info.before_set
    named = [argument.name for argument in annotated if letters & argument.alias_info.before_set]
    # torch does not show the letter of a list's elements.
    return named or [
        argument.name
        for argument in annotated
        if is_written(argument) == is_written(result) and not (letters and argument.alias_info.before_set)
    ]


def given(schema: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call, by name."""
    return {argument.name: item for argument, item in zip(schema.arguments, args, strict=False)} | dict(kwargs)


def results_of(schema: Any, returned: Any) -> list[Any]:
    """One item for each result in the schema."""
    return list(returned) if len(schema.returns) > 1 else [returned][: len(schema.returns)]
