"""The nesting of arguments and results as JSON data, which needs none of the user's classes to be read."""

import collections
import enum
import functools
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from foregrad import torch_compat
from foregrad.ir.sizes import Scope
from foregrad.runtime import trees
from foregrad.runtime.trees import Hole
from foregrad.serial import Decoder, Encoder, NotSerializable

_stand_in: Any = collections.namedtuple


class Record(dict[str, Any]):
    """Stands in for a mapping of the user's, such as a Hugging Face output, whose class is not at hand."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return tuple(self.values())[key] if isinstance(key, int | slice) else super().__getitem__(key)


torch_compat.register_container(
    Record, lambda record: ([*record.values()], [*record]), lambda values, keys: Record(zip(keys, values, strict=True))
)


def describe_arguments(tree: trees.Tree | None) -> Any:
    """Classes play no part in it, since a caller's may be defined elsewhere."""
    try:
        return tree and _encode(trees.unflatten(tree, None), names_classes=False)
    except NotSerializable as error:
        return error


def keywords_of(described: Any) -> tuple[str, ...]:
    return tuple(name["literal"] for name, _ in described["tuple"][1]["dict"]) if described else ()


def encode_results(tree: trees.Tree) -> Any:
    return _encode(trees.unflatten(tree, None), names_classes=True)


def decode_results(data: Any) -> trees.Tree:
    return trees.flatten(_decode(data), [])


def _encode(item: Any, names_classes: bool) -> Any:
    encode, kind = functools.partial(_encode, names_classes=names_classes), type(item)
    if item is Hole.OBJECT:
        raise NotSerializable("an argument that is no tensor, constant or plain container of them")
    if kind is Hole:
        return item.name.lower()
    if isinstance(item, enum.Enum) and not names_classes:
        return {"enum": repr(item)}
    if kind in (tuple, list):
        return {kind.__name__: [*map(encode, item)]}
    if kind in (dict, collections.OrderedDict):
        return {"dict": [[encode(key), encode(value)] for key, value in item.items()]}
    if isinstance(item, tuple):
        form, fields = "namedtuple", dict(zip(kind.__match_args__, item, strict=True))
    elif isinstance(item, Mapping) and all(type(key) is str for key in item):
        form, fields = "mapping", dict(item)
    elif trees.is_plain_object(item):
        form, fields = "object", vars(item)
    else:  # 1, 1.0 and True must differ, and so must 0.0 and -0.0
        return {"literal": Encoder().item(item), "text": repr(item)}
    named = {"class": [kind.__module__, kind.__qualname__]} if names_classes else {}
    return {form: [[name, encode(value)] for name, value in fields.items()], **named}


def _decode(data: Any) -> Any:
    if isinstance(data, str):
        return Hole[data.upper()]
    form, contents = next(iter(data.items()))
    if form == "literal":
        return Decoder(Scope()).item(contents)
    if form in ("tuple", "list"):
        return (tuple if form == "tuple" else list)(map(_decode, contents))
    if form == "dict":
        return {_decode(key): _decode(value) for key, value in contents}
    return _instance(form, {key: _decode(value) for key, value in contents}, *data["class"])


def _instance(form: str, fields: dict[str, Any], module: str, name: str) -> Any:
    # Reading a file imports nothing.
    kind: Any = functools.reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module)
    )
    if form == "namedtuple":
        if getattr(kind, "__match_args__", None) != tuple(fields):
            return _stand_in(name.split(".")[-1], fields)(**fields)
        return kind(**fields) if hasattr(kind, "_fields") else kind(fields.values())
    if form == "mapping":
        return kind(**fields) if torch_compat.is_container(kind) else Record(fields)
    result = object.__new__(kind) if isinstance(kind, type) and kind.__new__ is object.__new__ else SimpleNamespace()
    vars(result).update(fields)
    return result
