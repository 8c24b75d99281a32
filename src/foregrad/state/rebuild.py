"""The source that makes a value again in a later call: known objects by name, and fresh ones from their parts."""

import collections
import copy
import functools
import types
from typing import Any

import torch
from torch import Tensor, nn

from foregrad.capture.inputs import is_traced
from foregrad.state.kinds import ABSENT, Kind, is_mapping, items_of, kind_of, native_base
from foregrad.state.places import MEMBER, attributes_of, fill, native_getattr
from foregrad.state.reads import CELL_CONTENTS, Reads
from foregrad.torch_compat import is_python_node
from foregrad.torch_compat.levels import innermost


class NotRebuildable(Exception):
    """Its argument is the object."""


class Rebuilder:
    def __init__(self, reads: Reads, tags: dict[int, dict[str, Any]] | None = None) -> None:
        """With `tags`, the attributes that were set on each placeholder, it may use the program's results."""
        self.reads, self.tags = reads, tags
        self.lines: list[str] = []
        self.results: list[Any] = []  # the placeholders and symbolic numbers that it needs
        self.made: dict[int, tuple[str, Any]] = {}
        self.needed: list[Any] = []  # known objects, and fresh ones that it met twice

    def expression(self, value: Any) -> str:
        kind, reads = kind_of(value), self.reads
        if id(value) in self.made or value in reads:
            self.needed.append(value)
            return self.made[id(value)][0] if id(value) in self.made else reads.names[id(value)]
        if kind is Kind.SYMBOLIC:
            return reads.formula(value) or f"{reads.bind(value.__class__)}({self._result(value)}.item())"
        if kind is Kind.TENSOR and is_traced(innermost(value)):
            return self._tensor(value)
        if is_python_node(value) or (type(value) is torch.Generator and value is not torch.default_generator):
            raise NotRebuildable(value)
        if type(value) is slice and Kind.SYMBOLIC in map(kind_of, bounds := (value.start, value.stop, value.step)):
            return self._make(value, slice, *map(self.expression, bounds))
        if type(value) is torch.Size and Kind.SYMBOLIC in map(kind_of, value):
            return self._make(value, torch.Size, self.expression(tuple(value)))
        if kind in (Kind.VALUE, Kind.FIXED, Kind.TENSOR):
            return reads.bind(value)
        if kind is Kind.BUFFER and getattr(value, "base", None) is None and getattr(value, "dtype", None) != object:  # noqa: E721
            return self._make(value, copy.copy, reads.bind(copy.copy(value)))
        if kind is Kind.CELL:
            name = self._make(value, types.CellType)
            self._put(name, CELL_CONTENTS, value)
            return name
        if kind is Kind.FUNCTION:
            parts = map(self.expression, (value.__name__, value.__defaults__, value.__closure__))
            name = self._make(
                value, types.FunctionType, reads.bind(value.__code__), reads.bind(value.__globals__), *parts
            )
            self.lines.append(f"{name}.__kwdefaults__ = {self.expression(value.__kwdefaults__)}")
        elif type(value) is types.MethodType:
            return self._make(value, types.MethodType, *map(self.expression, (value.__func__, value.__self__)))
        elif type(value) is functools.partial:
            parts = map(self.expression, (value.func, value.args, value.keywords))
            name = self._make(value, functools.partial, "{}, *{}, **{}".format(*parts))
        elif kind is Kind.CONTAINER:
            name = self._container(value)
        elif kind is Kind.OBJECT and native_base(type(value)) in (object, types.SimpleNamespace):
            name = self._make(value, native_base(type(value)).__new__, reads.bind(type(value)))
        else:
            raise NotRebuildable(value)
        self._attributes(name, value)
        return name

    def needs_results(self, value: Any) -> bool:
        """Whether making it again takes a tensor or a number that the program computes."""
        apart = Rebuilder(self.reads, self.tags)
        apart.expression(value)
        return bool(apart.results)

    def separately(self, tensor: Tensor) -> str:
        """As a result of its own, which is how a saved program takes an assignment."""
        is_plain = not is_traced(tensor) or (id(tensor) in self.made and id(tensor) not in (self.tags or ()))
        return self._result(tensor) if is_plain else self.expression(tensor)

    def items(self, container: Any) -> str:
        """As `fill` takes them."""
        pairs = (f"({self.expression(key)}, {self.expression(item)})" for key, item in items_of(container))
        return f"[{', '.join(pairs)}]"

    def _make(self, value: Any, function: Any, *arguments: str) -> str:
        name = self.reads.variable()
        self.lines.append(f"{name} = {self.reads.bind(function)}({', '.join(arguments)})")
        self.made[id(value)] = name, value
        return name

    def _result(self, value: Any) -> str:
        if self.tags is None:
            raise NotRebuildable(value)
        self.results.append(value)
        return f"results[{len(self.results) - 1}]"

    def _tensor(self, placeholder: Tensor) -> str:
        if isinstance(placeholder, nn.Parameter) and placeholder.grad_fn is None:
            raise NotRebuildable(placeholder)
        self.made[id(placeholder)] = (name := self._result(placeholder)), placeholder
        for key, item in (self.tags or {}).get(id(placeholder), {}).items():
            self.needed.append(placeholder)
            self.lines.append(f"setattr({name}, {self.reads.bind(key)}, {self.expression(item)})")
        return name

    def _container(self, value: Any) -> str:
        cls, bind = type(value), self.reads.bind
        base = native_base(cls)
        if issubclass(cls, tuple):
            parts = "".join(f"{self.expression(item)}, " for _, item in items_of(value))
            return self._make(value, base.__new__, bind(cls), f"({parts})")
        if cls is types.MappingProxyType:
            raise NotRebuildable(value)
        name = self._make(value, base.__new__, bind(cls))
        if base is collections.deque:
            self.lines.append(f"{bind(base.__init__)}({name}, (), {bind(value.maxlen)})")
        elif is_mapping(value) and base is collections.defaultdict:
            self.lines.append(f"{name}.default_factory = {self.expression(value.default_factory)}")
        self.lines.append(f"{bind(fill)}({name}, {self.items(value)})")
        return name

    def _attributes(self, name: str, value: Any) -> None:
        if table := attributes_of(value):
            target = f"{self.reads.bind(native_getattr)}({name}, '__dict__')"
            self.lines.append(f"{target}.update({self.items(table)})")
        for descriptor in members_of(type(value)):
            self._put(name, descriptor, value)

    def _put(self, name: str, descriptor: Any, holder: Any) -> None:
        if (item := MEMBER.get(holder, descriptor)) is not ABSENT:
            self.lines.append(f"{self.reads.bind(descriptor)}.__set__({name}, {self.expression(item)})")


def members_of(cls: type) -> list[Any]:
    """The descriptors of its `__slots__`."""
    entries = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).values())
    return [item for item in entries if type(item) is types.MemberDescriptorType]
