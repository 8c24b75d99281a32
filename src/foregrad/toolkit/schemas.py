"""Reads the dispatcher's schemas: whether one is sound, and what it claims of its arguments."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from foregrad.errors import ForegradError, suggestion
from foregrad.torch_compat import registry

_TYPES = ("Tensor", "Scalar", "int", "SymInt", "float", "complex", "bool", "str", "ScalarType", "Device", "Layout")
_C_TYPES = {"double": "float", "int64_t": "int", "long": "int", "string": "str", "dtype": "ScalarType"}
_FORM = "Write it like 'scale(Tensor x, float factor=2.0) -> Tensor'."


def parse(text: str) -> Any:
    if not isinstance(text, str):
        raise ForegradError(f"A schema is text, not {type(text).__name__}. {_FORM}")
    try:
        schema = registry.parse_native_schema(text)
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        raise ForegradError(f"The schema {text!r} is malformed: {_cause(text, str(error))}") from None
    for item in (*schema.arguments, *schema.returns):
        if unknown := _type_variable(item.type):
            raise ForegradError(f"The schema {text!r} is malformed: {_unknown_type(unknown)}")
    names = [argument.name for argument in schema.arguments]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ForegradError(f"The schema {text!r} has two arguments named {repeated[0]!r}. Rename one.")
    if "..." in text and re.search(r"\.\.\.(\) ->|$)", str(schema)):
        raise ForegradError(f"The schema {text!r} has '...'. Use a list, such as Tensor[].")
    if any(result.alias_info and not sources(schema, result) for result in schema.returns):
        raise ForegradError(
            f"The schema {text!r} has a result that aliases no argument. "
            "Give both the same letter, as in 'f_(Tensor(a!) x) -> Tensor(a!)'."
        )
    return schema


def _cause(text: str, message: str) -> str:
    if "follows default argument" in message:
        return "an argument without a default follows one that has one. Reorder them, or put '*' before it."
    marker = re.search(r"^( *)(~+) <--- HERE", message, re.MULTILINE)
    if marker and "unknown type" in message and "\n" not in text:
        return _unknown_type(text[len(marker[1]) :][: len(marker[2])])
    return f"{message.strip().splitlines()[0].removesuffix(' here:').rstrip(' :.')}. {_FORM}"


def _type_variable(type: Any) -> str | None:
    """torch takes any unknown word in lower case for one, so `tensor x` would quietly be no tensor."""
    if type.kind() == "VarType":
        return str(type)
    return next(filter(None, map(_type_variable, type.containedTypes())), None)


def _unknown_type(word: str) -> str:
    return f"{word!r} is not a type.{suggestion(_C_TYPES.get(word, word), _TYPES)} Types include {', '.join(_TYPES)}."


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
