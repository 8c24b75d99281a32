"""Operator schemas, such as `add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor`."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foregrad.errors import TableError

_HEAD = re.compile(r"(?P<name>\w+)(?:\.(?P<overload>\w+))?\((?P<parameters>.*)\) -> (?P<returns>.+)", re.ASCII)
_PARAMETER = re.compile(r"(?P<type>\w+(?:\([^)]*\))?[\[\]\d?]*) (?P<name>\w+)(?:=(?P<default>.+))?", re.ASCII)
# One item of a comma-separated list, in which brackets and quotes may hold commas.
_ITEM = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\[[^\]]*\]|\([^)]*\)|[^,])+""")
_NAMED_DEFAULTS = {"Mean": 1}


@dataclass(frozen=True)
class Parameter:
    type: str
    name: str
    default: str | None
    keyword_only: bool

    def __str__(self) -> str:
        return f"{self.type} {self.name}" + ("" if self.default is None else f"={self.default}")

    @property
    def default_value(self) -> Any:
        assert self.default is not None
        return _NAMED_DEFAULTS[self.default] if self.default in _NAMED_DEFAULTS else ast.literal_eval(self.default)


@dataclass(frozen=True)
class Schema:
    name: str
    overload: str
    parameters: tuple[Parameter, ...]
    returns: str

    def __str__(self) -> str:
        items = [str(parameter) for parameter in self.parameters]
        positional = sum(not parameter.keyword_only for parameter in self.parameters)
        if positional < len(items):
            items.insert(positional, "*")
        return f"{self.name}{'.' * bool(self.overload)}{self.overload}({', '.join(items)}) -> {self.returns}"

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments by name, with defaults filled in."""
        bound = {parameter.name: item for parameter, item in zip(self.parameters, args, strict=False)}
        for parameter in self.parameters[len(args) :]:
            is_given = parameter.name in kwargs
            bound[parameter.name] = kwargs[parameter.name] if is_given else parameter.default_value
        return bound


def parse_schema(text: str) -> Schema:
    head = _HEAD.fullmatch(text.strip())
    if not head:
        raise TableError(f"{text!r} is not of the form 'name.overload(Type argument, ...) -> Type'")
    parameters, keyword_only = [], False
    for item in map(str.strip, _ITEM.findall(head["parameters"])):
        if item == "*":
            keyword_only = True
        elif match := _PARAMETER.fullmatch(item):
            parameters.append(Parameter(match["type"], match["name"], match["default"], keyword_only))
        else:
            raise TableError(f"{item!r} is not of the form 'Type name' or 'Type name=default'")
    return Schema(head["name"], head["overload"] or "", tuple(parameters), head["returns"])
