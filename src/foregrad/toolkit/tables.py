"""Registers a user's table with the dispatcher. All is checked first, so a wrong table registers nothing."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.errors import ForegradError, TableError, Unsupported, suggestion
from foregrad.ir.graph import Source
from foregrad.table.loader import Entry, load_table
from foregrad.table.schema import Schema
from foregrad.toolkit import registration
from foregrad.toolkit.elementwise import Loop
from foregrad.toolkit.table_checks import Expansion, Sizes, check_powers, try_out
from foregrad.toolkit.table_forms import Family, families
from foregrad.toolkit.table_formula import Formula, objection
from foregrad.toolkit.table_loops import loop_for
from foregrad.toolkit.table_operator import Kernels, Signature, TableOperator, check_devices
from foregrad.toolkit.table_stubs import stubs_for
from foregrad.torch_compat import dispatcher

_IMPLICIT = "CompositeImplicitAutograd"
_PREBUILT = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.int32)
_libraries: dict[tuple[str, Path], registration.Library] = {}
_entries: dict[str, Entry] = {}  # by names like "myops.swiglu.default"
_operators: dict[str, TableOperator | None] = {}  # likewise, for functional forms
_methods: dict[str, tuple[str, Path]] = {}  # the namespace and the table that each Tensor method of ours came from


@dataclass(frozen=True)
class _Definition:
    schema: Schema
    entry: Entry
    kernels: Kernels
    operator: TableOperator | None = None  # if this is its functional form


def entry_of(name: str) -> Entry | None:
    return _entries.get(name)


def body_beside_kernels(op: torch_compat.Operator) -> Callable[[Mapping[str, Any]], Any] | None:
    """What is compiled in place of the operator's kernels, if it has both. It takes the arguments by name."""
    operator, is_from_table = _operators.get(str(op)), registration.library_of(op) in _libraries.values()
    if not (is_from_table and operator and operator.user_kernels and operator.entry.body):
        return None
    return lambda arguments: operator.formula(operator.signature.values((), arguments))


def load(path: Path, namespace: str, kernels: Callable[[str], Any]) -> None:
    """`kernels` finds a function by name, or gives None."""
    library, key = registration.Library(namespace), (namespace, path.resolve())
    definitions = [*_definitions(path, namespace, kernels)]
    for definition in definitions:
        with _blaming(definition.entry):
            library._check_definable(str(definition.schema))
            _check_method(definition)
    if key in _libraries:
        _libraries.pop(key).close()
        for name in [name for name, owner in _methods.items() if owner == key]:
            del _methods[name]
            delattr(Tensor, name)
    _libraries[key] = library
    for definition in definitions:
        schema, entry = definition.schema, definition.entry
        op = library.define(str(schema), tags=_tags(entry) if definition.operator or schema is entry.schema else ())
        _entries[str(op)], _operators[str(op)] = entry, definition.operator
        if definition.operator:
            definition.operator.op = op
            library._take_over(op, definition.kernels, definition.operator.autograd, Source(entry.file, entry.line))
        else:
            for dispatch_key, kernel in definition.kernels.items():
                library.impl(op, kernel, dispatch_key)
        _add_method(definition, key)
    operators = [definition.operator for definition in definitions if definition.operator]
    for operator in operators:
        if (operator.is_looped or operator.is_fused_on_gpu) and sum(
            other.name == operator.name for other in operators
        ) == 1:
            dispatcher.intercept_calls(operator.op.overloadpacket, operator.shortcut)


def stubs(path: Path) -> str:
    found, others = families(load_table([path], "table", objection))
    return stubs_for([*(schema for family in found for schema in family.schemas), *(entry.schema for entry in others)])


def loops(path: Path) -> list[Loop]:
    """Those for calls whose tensors have one ordinary dtype, with numbers of each kind and the other defaults."""
    found = []
    for operator in (item.operator for item in _definitions(path, "table", lambda name: _absent) if item.operator):
        for values in _usual_calls(operator) if operator.is_looped else ():
            with contextlib.suppress(Unsupported, RuntimeError, TypeError):  # then it needs no loop
                found.append(loop_for(operator.formula, values)[0])
    return [*dict.fromkeys(found)]


def _absent(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError


def _usual_calls(operator: TableOperator) -> Iterator[list[Any]]:
    for dtype in _PREBUILT:
        for number in (1, 1.0):
            examples = {"Tensor": torch.ones(2, 2, dtype=dtype), "Scalar": number, "float": 1.0, "int": 1, "SymInt": 1}
            defaults = zip(operator.entry.schema.inputs, operator.signature.defaults, strict=True)
            yield [examples.get(str(item.type).split("(")[0], default) for item, default in defaults]


@contextlib.contextmanager
def _blaming(entry: Entry) -> Iterator[None]:
    try:
        yield
    except ForegradError as error:
        raise TableError(f"{entry.place}: {error}") from None


def _definitions(path: Path, namespace: str, find: Callable[[str], Any]) -> Iterator[_Definition]:
    found, others = families(load_table([path], namespace, objection))
    earlier: dict[str, TableOperator] = {}
    _check_sizes(found)
    for family in found:
        with _blaming(family.entry):
            operator = _operator(family, namespace, find, earlier)
        check_powers(family.entry)
        try_out(operator.formula, family.functional)
        if family.entry.body:
            earlier.setdefault(family.functional.name, operator)
        declared = {entry.schema: entry for entry in family.declared}
        leader = declared.get(family.functional, family.entry)
        yield _Definition(family.functional, leader, operator.kernels(), operator)
        if schema := family.in_place:
            yield _Definition(schema, declared.get(schema, leader), {_IMPLICIT: operator.in_place})
        if schema := family.out:
            yield _Definition(schema, declared.get(schema, leader), {_IMPLICIT: operator.out_form(schema.outs)})
    for entry in others:
        with _blaming(entry):
            kernels = _kernels(entry, find)
        yield _Definition(entry.schema, entry, {key: _checking(entry, kernel) for key, kernel in kernels.items()})


def _check_sizes(found: Sequence[Family]) -> None:
    """All are counted before any body is computed."""
    counter, earlier = Sizes(), dict[str, Expansion]()
    for family in found:
        with _blaming(family.entry):
            size = counter.add(family.entry, earlier)
        if family.entry.body:
            earlier.setdefault(family.functional.name, size)


def _operator(family: Family, namespace: str, find: Any, earlier: Mapping[str, TableOperator]) -> TableOperator:
    entry, schema = family.entry, family.functional
    bodies = [*filter(None, [entry.body]), *entry.derivatives.values()]
    callees = {name: earlier[name] for body in bodies for name in body.functions if name in earlier}
    reduces = any(callee.formula.reduces for callee in callees.values())
    calls = {name: callee.inlined for name, callee in callees.items()}
    formula = Formula(entry, [item.name for item in schema.parameters], calls, reduces)
    kernels, outs = _kernels(entry, find), entry.schema.outs
    if _IMPLICIT in kernels:
        raise TableError(f"a {_IMPLICIT} kernel gives its own derivative. Use CompositeExplicitAutograd here")
    if outs and not (entry.body or entry.inherits or "Meta" in kernels):
        raise TableError(
            "a structured kernel needs its shapes. Add 'Meta: function' to dispatch, or structured_inherits"
        )
    for declared in family.declared:
        _tags(declared)
    return TableOperator(f"{namespace}::{schema.name}", schema, formula, kernels, outs)


def _kernels(entry: Entry, find: Callable[[str], Any]) -> dict[str, Callable[..., Any]]:
    _tags(entry)
    named = entry.dispatch or ({} if entry.body else {_IMPLICIT: entry.schema.name})
    kernels = {registration.checked_key(key): find(name) for key, name in named.items()}
    for name, kernel in zip(named.values(), kernels.values(), strict=True):
        if not callable(kernel):
            remedy = "Pass it in kernels= or in a C source" + ("" if entry.dispatch else ", or give the entry a body")
            raise TableError(f"there is no kernel named {str(name)!r}. {remedy}")
    return kernels


def _checking(entry: Entry, kernel: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(kernel, updated=())
    def checked(*args: Any, **kwargs: Any) -> Any:
        values = signature.values(args, kwargs)
        if entry.checks_device:
            check_devices(entry.schema.name, values)
        return signature.call(kernel, values)

    signature = Signature(entry.schema)
    return checked


def _tags(entry: Entry) -> list[torch.Tag]:
    known = torch.Tag.__members__
    if unknown := min(entry.tags - known.keys(), default=None):
        raise TableError(f"unknown tag {unknown!r}.{suggestion(unknown, known) or ' Use a name from torch.Tag.'}")
    return [known[name] for name in sorted(entry.tags)]


def _receiver(definition: _Definition) -> int | None:
    """The position of the argument that a method is called on, if the operator is to be one."""
    schema = definition.schema
    if "method" not in definition.entry.variants or schema.outs:
        return None
    tensors = [
        item.name
        for item in schema.parameters
        if item.type.base == "Tensor" and item.type.length is None and not item.keyword_only
    ]
    if not tensors:
        raise TableError("a method needs a tensor to be called on. Add 'Tensor self', or remove 'method' from variants")
    return [item.name for item in schema.parameters].index("self" if "self" in tensors else tensors[0])


def _check_method(definition: _Definition) -> None:
    name = definition.schema.name
    if _receiver(definition) is not None and hasattr(Tensor, name) and name not in _methods:
        raise TableError(
            f"Tensor has {name!r} already, and keeps it. Rename the operator, or remove 'method' from variants"
        )


def _add_method(definition: _Definition, key: tuple[str, Path]) -> None:
    name, position, space = definition.schema.name, _receiver(definition), getattr(torch.ops, key[0])
    if position is None:
        return
    if (owner := _methods.setdefault(name, key)[0]) != key[0]:
        warnings.warn(f"{definition.entry.place}: Tensor.{name} stays that of {owner}::{name}.", stacklevel=4)
        return

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(space, name)(*args[:position], self, *args[position:], **kwargs)

    method.__name__ = name
    setattr(Tensor, name, method)
