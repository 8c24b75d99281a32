"""What a function has read of the objects that were there before it ran, as the source of a guard.

An object is *known* once it has been read from a known one, and then has a variable in the guard. The guard walks the
same paths again, so it admits other objects that look the same as far as the function looked.
"""

import functools
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from foregrad.capture.inputs import is_traced
from foregrad.capture.numbers import disguised, plain, undisguised
from foregrad.ir import sizes
from foregrad.state.kinds import ABSENT, Kind, container_base, is_immutable, is_mapping, kind_of, same
from foregrad.state.places import ITEM, MEMBER, ON_CLASS, Access, Place, attributes_of, native_getattr
from foregrad.symbolic import from_torch

CELL_CONTENTS = vars(types.CellType)["cell_contents"]
SHARING = "which objects are one and the same"


class Origin(NamedTuple):
    """A place, as expressions."""

    access: Access
    holder: str
    key: str


class Line(NamedTuple):
    text: str  # a statement, or a condition if `is_condition`
    path: str  # of what it is about, as a user would write it
    is_condition: bool = True
    origin: Origin | None = None  # if it is about what is in one place
    defines: str | None = None  # the variable that it gives this
    expected: Any = None  # the class of what it expects there, or the very constant


class Number(NamedTuple):
    """One that varies. It reaches the program as a tensor."""

    name: str
    cls: type
    tensor: Tensor
    symbolic: Any


# From a path, the number there and whether it is sure to change, to what stands for it if it is to vary.
Vary = Callable[[str, Any, bool], tuple[Tensor, Any] | None]


class Reads:
    def __init__(self, vary: Vary) -> None:
        self.vary = vary
        self.lines: list[Line] = []
        self.constants: dict[str, Any] = {}
        self.names: dict[int, str] = {}  # of each known object, by its identity
        self.objects: dict[str, Any] = {}  # by name. It keeps them alive, so that no identity is used again
        self.paths: dict[str, str] = {}
        self.seen: dict[Hashable, Any] = {}  # what the function was given from each place
        self.missing: dict[type, list[str]] = {}  # the names that a class must not gain
        self.numbers: list[Number] = []
        self.number_paths: dict[Hashable, str] = {}  # by place, as `vary` was given them
        self.codes: set[int] = set()  # of the known functions
        self.fresh: dict[int, Any] = {}  # cells and classes that the function made. All others count as known
        self.on_tensor: Callable[[Tensor, str], None] = lambda tensor, path: None
        self.arguments: Callable[[], dict[str, str]] = dict  # the guard's expression for each one's symbol
        self._bound: dict[int, str] = {}
        self._count, self._uses = 0, Counter[str]()

    def __contains__(self, value: Any) -> bool:
        return id(value) in self.names

    def bind(self, value: Any) -> str:
        """An expression for this very object. No user's text is ever pasted into the source."""
        if value is None or type(value) is bool:
            return repr(value)
        if id(value) not in self._bound:
            self._bound[id(value)] = name = f"c{len(self._bound)}"
            self.constants[name] = value
        return self._bound[id(value)]

    def variable(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def path_of(self, value: Any) -> str:
        return self.paths[self.names[id(value)]]

    def name_of(self, holder: Any) -> str:
        """For a message."""
        return self.path_of(holder).rstrip(".") or "a variable outside it"

    def require(self, condition: str, path: str, origin: Origin | None = None, expected: Any = None) -> None:
        self.lines.append(Line(condition, path, True, origin, None, expected))

    def constant(self, value: Any, path: str) -> None:
        """Makes an object known that is the same in every call."""
        if id(value) not in self.names and id(value) not in self.fresh and kind_of(value) is not Kind.VALUE:
            self._know(value, self.bind(value), path)

    def read(self, place: Place, key: str, value: Any, label: str | None = None) -> Any:
        """Guards what a known holder held when the call began. Gives it, or the symbolic number that stands for it."""
        if (identity := place.identity) not in self.seen:
            holder, path = self.names[id(place.holder)], self.path_to(place, label)
            origin = Origin(place.access, holder, key)
            if place.access is ON_CLASS and value is ABSENT:
                self.missing.setdefault(place.holder, []).append(place.key)
                self.seen[identity] = value
            elif type(place.holder) is dict and value is ABSENT:
                self.require(f"{key} not in {holder}", path, origin)
                self.seen[identity] = value
            else:
                self.seen[identity] = self.found(self._expression(place, holder, key, value), path, value, origin)
                if type(value) in (int, float):
                    self.number_paths[identity] = f"{path}#{self._uses[path]}"
        return self.seen[identity]

    def path_to(self, place: Place, label: str | None) -> str:
        """That of a `__dict__` ends with a dot, and that of a module's globals or of a cell is empty."""
        path = self.path_of(place.holder)
        if place.access is not ITEM:
            return ".".join(filter(None, [path, label]))
        if path.endswith((".", "._modules", "._parameters", "._buffers")) or not path:
            return f"{path.rpartition('.')[0]}.{place.key}".lstrip(".")
        return f"{path}[{place.key!r}]" if kind_of(place.key) is Kind.VALUE else f"{path}[...]"

    def _expression(self, place: Place, holder: str, key: str, value: Any) -> str:
        if value is not ABSENT:  # the quick forms raise where there is nothing, which fails the guard
            if place.access is ITEM and type(place.holder) is container_base(type(place.holder)):
                return f"{holder}[{key}]"
            if place.access is ITEM and container_base(type(place.holder)) is dict:
                return f"{self.bind(dict.get)}({holder}, {key}, {self.bind(ABSENT)})"
            if place.key is CELL_CONTENTS:
                return f"{holder}.cell_contents"
            if place.access is ON_CLASS:
                return f"{self.bind(vars(place.holder))}[{key}]"
        return f"{self.bind(place.access.get)}({holder}, {key})"

    def found(self, expression: str, path: str, value: Any, origin: Origin | None = None, changes: bool = False) -> Any:
        """Guards the value of an expression. Gives it, or the symbolic number that stands for it."""
        kind, cls = kind_of(value), type(value)
        if kind is Kind.SYMBOLIC or (kind is Kind.TENSOR and is_traced(value)):
            return value  # we put it there ourselves, as an export does
        if cls in (int, float, np.float64):
            self._uses[path] += 1
            if stand_in := self.vary(f"{path}#{self._uses[path]}", value, changes):
                self.numbers.append(Number(self._assign(expression, path, cls, origin), cls, *stand_in))
                return disguised(undisguised(stand_in[1]), cls is np.float64)
        if id(value) in self.names:
            self.require(f"{expression} is {self.names[id(value)]}", path, origin, cls)
        elif kind is Kind.VALUE and value is not None and cls is not bool:
            constant = self.bind(value)
            self.require(f"(it := {expression}) is {constant} or {self.bind(same)}(it, {constant})", path, origin)
        elif kind in (Kind.VALUE, Kind.FIXED) or (kind is Kind.FUNCTION and _is_libraries(value)):
            self.require(f"{expression} is {self.bind(value)}", path, origin, value)
            self.constant(value, path)
        else:
            self._know(value, self._assign(expression, path, cls, origin), path)
        return value

    def _assign(self, expression: str, path: str, cls: type, origin: Origin | None) -> str:
        name = self.variable()
        self.lines.append(Line(f"type({name} := {expression}) is {self.bind(cls)}", path, True, origin, name, cls))
        return name

    def _know(self, value: Any, name: str, path: str) -> None:
        """Follows the parts that Python uses without an instruction of the function's."""
        self.names[id(value)], self.objects[name], self.paths[name] = name, value, path
        kind, cls = kind_of(value), type(value)
        if kind is Kind.TENSOR:
            self.on_tensor(value, path)
        elif kind is Kind.FUNCTION:
            self._know_function(value, name, path)
        elif issubclass(cls, functools.partial):
            self.found(f"{name}.func", path, value.func)
            for part in ("args", "keywords"):
                self._whole(f"{name}.{part}", f"{path}.{part}", getattr(value, part))
        elif kind is Kind.METHOD:
            self.found(f"{name}.__self__", "self", value.__self__)
            part = "__func__" if cls is types.MethodType else "__name__"
            self.found(f"{name}.{part}", path, getattr(value, part))
        elif issubclass(cls, property | staticmethod | classmethod):
            for part in ("fget", "fset", "fdel") if issubclass(cls, property) else ("__func__",):
                self.constant(getattr(value, part), path)

    def _know_function(self, function: Any, name: str, path: str) -> None:
        code = function.__code__
        self.codes.add(id(code))
        if not _is_libraries(function):
            self.require(f"{name}.__code__ is {self.bind(code)}", path)
            if name not in self.constants:
                self.require(f"{name}.__globals__ is {self.bind(function.__globals__)}", path)
            for part in ("__defaults__", "__kwdefaults__"):
                if defaults := getattr(function, part):
                    self._whole(f"{name}.{part}", f"{path}.{part}", defaults)
        for position, cell in enumerate(function.__closure__ or ()):
            if name in self.constants:
                self.constant(cell, "")
            elif id(cell) not in self.fresh:
                self.found(f"{name}.__closure__[{position}]", "", cell)

    def _whole(self, expression: str, path: str, container: Any) -> None:
        self.found(expression, path, container)
        if container in self:
            items = [*container.items()] if is_mapping(container) else [*enumerate(container)]
            self.layout(container, items)
            pin(self.read(Place(ITEM, container, key), self.bind(key), value) for key, value in items)

    def layout(self, container: Any, items: list[tuple[Any, Any]]) -> None:
        """Guards a mapping's keys in their order, a set's elements, or a sequence's length."""
        if (id(container), Reads.layout) in self.seen:
            return
        self.seen[id(container), Reads.layout] = True
        name, path, base = self.names[id(container)], self.path_of(container), container_base(type(container))
        if not (items and (is_mapping(container) or base is set)):
            self.require(f"{self.bind(base.__len__)}({name}) == {len(items)}", path)
            return
        keys = tuple(value if base is set else key for key, value in items)
        listed = f"(*{name},)" if type(container) is base else f"(*{self.bind(base.__iter__)}({name}),)"
        if all(type(key) is str for key in keys):
            self.require(f"{listed} == {self.bind(keys)}", path)
            return
        self.require(f"{self.bind(same)}({listed}, {self.bind(keys)})", path)
        for key in keys:
            if key in self:
                self.require(f"{self.names[id(key)]} is {self.bind(key)}", path)
            self.constant(key, f"a key of {path}")

    def attributes(self, owner: Any) -> dict[str, Any] | None:
        """The `__dict__` of a known object, which becomes known."""
        if (table := attributes_of(owner)) is not None and (id(owner), "__dict__") not in self.seen:
            self.seen[id(owner), "__dict__"] = table
            name, path = self.names[id(owner)], f"{self.path_of(owner)}."
            is_plain = type(type(owner).__getattribute__) is types.WrapperDescriptorType
            expression = f"{name}.__dict__" if is_plain else f"{self.bind(native_getattr)}({name}, '__dict__')"
            if table in self:
                self.require(f"{expression} is {self.names[id(table)]}", path)
            else:
                self.lines.append(Line(f"{(variable := self.variable())} = {expression}", path, False))
                self._know(table, variable, path)
        return table

    def is_tracked(self, cls: type) -> bool:
        """Whether a class can change between calls. It then becomes known."""
        if is_immutable(cls) or id(cls) in self.fresh or cls is torch.ScriptMethod:  # a trace detours its call
            return False
        self.constant(cls, cls.__qualname__)
        return True

    def formula(self, number: Any, in_guard: bool = False) -> str | None:
        """An expression for a symbolic number, if it follows from the numbers that were read, or in the guard from
        those among the arguments."""
        formula = number.node.number
        if not isinstance(formula, sizes.Formula):
            return self.bind(formula)
        names = {str(from_torch(varied.symbolic)): varied.name for varied in self.numbers}
        names |= self.arguments() if in_guard else {}
        if not formula.symbols <= names.keys():
            return None
        text = sizes.SYMBOL.sub(lambda match: names[match[0]], formula.text)
        return f"{self.bind(number.__class__)}({text})" if formula.kind is float else f"({text})"

    def distinct(self, with_containers: bool) -> Line | None:
        """Objects that were two must not be one. That matters for containers only if some are written."""
        kinds = (Kind.OBJECT, Kind.TENSOR, Kind.OPAQUE, *[Kind.CONTAINER, Kind.CELL, Kind.BUFFER] * with_containers)
        by_class: dict[type, list[str]] = {}
        for name, value in self.objects.items():
            if kind_of(value) in kinds and type(value) is not tuple:
                by_class.setdefault(type(value), []).append(name)
        groups = [names for names in by_class.values() if len(names) > 1 and not self.constants.keys() >= {*names}]
        listed = ", ".join(name for names in groups for name in names)
        return Line(f"{self.bind(are_distinct)}({listed})", SHARING) if listed else None


def are_distinct(*objects: Any) -> bool:
    return len({*map(id, objects)}) == len(objects)


def _is_libraries(function: Any) -> bool:
    """Whether it is guarded by its identity. These are not edited in place, and what ours read is not followed."""
    module = function.__globals__.get("__name__", "")
    return module.startswith("foregrad.") or (module.startswith("torch.") and not function.__closure__)


def pin(values: Iterable[Any]) -> None:
    for value in values:
        plain(value)


def cell_place(cell: Any) -> Place:
    return Place(MEMBER, cell, CELL_CONTENTS)
