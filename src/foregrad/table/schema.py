"""Operator schemas, such as `add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor`."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from foregrad.errors import TableError, suggestion

MAX_LENGTH = 4096
FORM = "Write it like 'f(Tensor x, *, float p=0.5) -> Tensor'"
_C_TYPES = {"double": "float", "int64_t": "int", "long": "int", "string": "str", "dtype": "ScalarType"}
_NUMBER = r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_STRING = r""""(?:\\[\\'"abfnrtv]|[^"\\\n\0])*"|'(?:\\[\\'"abfnrtv]|[^'\\\n\0])*'"""
_WORD = r"[A-Za-z_]\w*"
_DEFAULT = rf"{_STRING}|{_NUMBER}|{_WORD}|\[[^\[\]]*\]"
_ALIAS = r"\(\s*(\w+(?:\|\w+)*)(!?)(?:\s*->\s*(\*|\w+(?:\|\w+)*))?\s*\)"
_NAMED_DEFAULTS = {"Mean": 1, "long": "int64", "float": "float32", "strided": "strided"}
_NAMED_DEFAULTS |= {name: name for name in ("contiguous_format", "preserve_format", "channels_last")}
# Each type, and what its default may be.
BASE_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["Tensor", "Device", "Generator", "Storage", "Stream", "QScheme", "Dimname"], ()),
    **dict.fromkeys(["int", "SymInt", "DeviceIndex"], (int,)),
    **dict.fromkeys(["bool", "SymBool"], (bool,)),
    **dict.fromkeys(["str", "ScalarType", "Layout", "MemoryFormat"], (str,)),
    "float": (int, float),
    "Scalar": (int, float, bool),
}
Item = TypeVar("Item")


@dataclass(frozen=True)
class Alias:
    sets: str  # "a", or "a|b"
    is_written: bool = False
    after: str | None = None

    def __str__(self) -> str:
        return f"({self.sets}{'!' * self.is_written}{f' -> {self.after}' if self.after else ''})"


@dataclass(frozen=True)
class Type:
    base: str
    alias: Alias | None = None
    has_optional_items: bool = False
    length: str | None = None  # of a list; empty if it may have any
    is_optional: bool = False

    def __str__(self) -> str:
        listed = "" if self.length is None else f"{'?' * self.has_optional_items}[{self.length}]"
        return f"{self.base}{self.alias or ''}{listed}{'?' * self.is_optional}"

    @property
    def is_written(self) -> bool:
        return bool(self.alias and self.alias.is_written)


@dataclass(frozen=True)
class Parameter:
    """Or a result, whose name may be empty."""

    type: Type
    name: str
    default: str | None = None
    keyword_only: bool = False

    def __str__(self) -> str:
        return f"{self.type} {self.name}".strip() + ("" if self.default is None else f"={self.default}")

    @property
    def default_value(self) -> Any:
        assert self.default is not None
        return _NAMED_DEFAULTS[self.default] if self.default in _NAMED_DEFAULTS else ast.literal_eval(self.default)

    @property
    def is_out(self) -> bool:
        return self.keyword_only and self.type.is_written


@dataclass(frozen=True)
class Schema:
    name: str
    overload: str
    parameters: tuple[Parameter, ...]
    returns: tuple[Parameter, ...]

    def __str__(self) -> str:
        returns = ", ".join(map(str, self.returns))
        return f"{self.full_name}({self.listed(str)}) -> {returns if len(self.returns) == 1 else f'({returns})'}"

    def listed(self, text_of: Callable[[Parameter], str]) -> str:
        """The parameters, with `*` before those that are keyword-only."""
        items = [*map(text_of, self.parameters)]
        if (positional := sum(not parameter.keyword_only for parameter in self.parameters)) < len(items):
            items.insert(positional, "*")
        return ", ".join(items)

    @property
    def inputs(self) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in self.parameters if not parameter.is_out)

    @property
    def outs(self) -> list[str]:
        return [parameter.name for parameter in self.parameters if parameter.is_out]

    @property
    def full_name(self) -> str:
        return f"{self.name}.{self.overload}" if self.overload else self.name

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments by name, with defaults filled in."""
        bound = {parameter.name: item for parameter, item in zip(self.parameters, args, strict=False)}
        for parameter in self.parameters[len(args) :]:
            is_given = parameter.name in kwargs
            if not is_given and parameter.default is None:
                raise TypeError(f"{self.name} is missing its argument {parameter.name!r}")
            bound[parameter.name] = kwargs[parameter.name] if is_given else parameter.default_value
        if len(args) > len(self.parameters) or not kwargs.keys() <= bound.keys():
            raise TypeError(f"{self.name} takes only {', '.join(bound)}")
        return bound


def parse_schema(text: str) -> Schema:
    if len(text) > MAX_LENGTH:
        raise TableError(f"the schema has {len(text)} characters, and the limit is {MAX_LENGTH}")
    parser = _Parser(text)
    name = parser.expect(_WORD, "the operator's name")
    overload = parser.expect(_WORD, "an overload name") if parser.take(r"\.") else ""
    parser.expect(r"\(", "'('")
    parameters = tuple(filter(None, parser.listed(parser.parameter)))
    parser.expect("->", "'-> Tensor' or another result")
    returns = parser.listed(parser.result) if parser.take(r"\(") else [parser.result()]
    parser.expect(r"\Z", "the end")
    _check(schema := Schema(name, overload, parameters, tuple(returns)), parser.keyword_only)
    return schema


class _Parser:
    def __init__(self, text: str) -> None:
        self.rest, self.keyword_only = text.strip(), False

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := re.match(pattern, self.rest, re.ASCII):
            self.rest = self.rest[match.end() :].lstrip()
        return match

    def expect(self, pattern: str, what: str) -> str:
        if not (match := self.take(pattern)):
            place = f"before {self.rest[:24]!r}" if self.rest else "at its end"
            raise TableError(f"the schema needs {what} {place}. {FORM}")
        return match[0]

    def listed(self, item: Callable[[], Item]) -> list[Item]:
        """Up to the closing parenthesis."""
        items: list[Item] = []
        while not self.take(r"\)"):
            if items:
                self.expect(",", "',' or ')'")
            items.append(item())
        return items

    def type(self) -> Type:
        if (base := self.expect(_WORD, "a type")) not in BASE_TYPES:
            hint = suggestion(_C_TYPES.get(base, base), BASE_TYPES)
            form = " An argument is written 'Type name' or 'Type name=default'."
            raise TableError(f"{base!r} is not a type.{hint or form}")
        found = self.take(_ALIAS) if base == "Tensor" else None
        alias = Alias(found[1], bool(found[2]), found[3]) if found else None
        listed = self.take(r"(\??)\[(\d{0,3})\]")
        return Type(base, alias, bool(listed and listed[1]), listed[2] if listed else None, bool(self.take(r"\?")))

    def parameter(self) -> Parameter | None:
        if not self.keyword_only and self.take(r"\*"):
            self.keyword_only = True
            return None
        type, name = self.type(), self.expect(_WORD, "an argument's name")
        return Parameter(type, name, self.expect(_DEFAULT, "a default") if self.take("=") else None, self.keyword_only)

    def result(self) -> Parameter:
        return Parameter(self.type(), name[0] if (name := self.take(_WORD)) else "")


def _check(schema: Schema, has_star: bool) -> None:
    parameters, seen = schema.parameters, set()
    if has_star and not any(parameter.keyword_only for parameter in parameters):
        raise TableError("no argument follows '*'. Remove it")
    for earlier, parameter in zip((None, *parameters), parameters, strict=False):
        if parameter.name in seen:
            raise TableError(f"two arguments are named {parameter.name!r}. Rename one")
        seen.add(parameter.name)
        if parameter.default is not None and not _has_fitting_default(parameter):
            raise TableError(
                f"{parameter.default} is no default for {parameter.type} {parameter.name}. Change one of them"
            )
        if earlier and earlier.default and parameter.default is None and not parameter.keyword_only:
            raise TableError(f"{parameter.name!r} has no default, but follows one that has. Move it up, or after '*'")
    sets = {parameter.type.alias.sets for parameter in parameters if parameter.type.alias}
    if result := next((item for item in schema.returns if item.type.alias and item.type.alias.sets not in sets), None):
        raise TableError(f"the result {result.type} aliases no argument. Annotate the argument in the same way")


def _has_fitting_default(parameter: Parameter) -> bool:
    type_, kinds = parameter.type, BASE_TYPES[parameter.type.base]
    try:
        value = parameter.default_value
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return False
    if value is None:
        return type_.is_optional
    if isinstance(value, list):
        return type_.length is not None and all(type(item) in kinds for item in value)
    return type(value) in kinds and type_.length != ""
