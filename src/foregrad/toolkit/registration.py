"""Operators registered from Python, without a table."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar, overload

import torch

from foregrad import torch_compat
from foregrad.capture import operators, shapes
from foregrad.errors import ForegradError, suggestion
from foregrad.ir.graph import Source
from foregrad.toolkit import recording, schemas
from foregrad.toolkit.recording import Kernel, Rules
from foregrad.torch_compat import Operator, registry
from foregrad.torch_compat.registry import DISPATCH_KEYS

Function = TypeVar("Function", bound=Kernel)

_RESERVED = frozenset({"_", "aten", "prim", "prims", "higher_order"})
_IMPLICIT = "CompositeImplicitAutograd"
# What holds an operator registered, whether or not anyone holds its library. By names like "myops::scale.out".
_DEFINITIONS: dict[str, _Definition] = {}


class UnknownOperator(ForegradError, AttributeError):
    """A library has no operator of that name."""


class Library:
    """Defines operators in a namespace and registers their kernels. See docs/registering.md.

    Each operator is an attribute, and is in `torch.ops`. It stays until `close()`, or until it is defined again.
    """

    def __init__(self, namespace: str) -> None:
        check_namespace(namespace)
        self._namespace, self._is_closed = namespace, False
        self._fallbacks: dict[str, Kernel] = {}

    def _check_definable(self, schema: str) -> str:
        """Raises what `define` would, and changes nothing. Gives the operator's full name."""
        self._require_open()
        parsed = schemas.parse(schema)
        namespace, _, bare = parsed.name.rpartition("::")
        if namespace not in ("", self._namespace):
            raise ForegradError(f"The schema {schema!r} is outside {self._namespace!r}. Leave out '{namespace}::'.")
        taken = vars(getattr(torch.ops, self._namespace)).get(bare)
        if not isinstance(taken, registry.Packet | None) or hasattr(registry.Packet, parsed.overload_name):
            raise ForegradError(f"The schema {schema!r} has a name that torch.ops uses itself. Rename it.")
        name = f"{self._namespace}::{bare}.{parsed.overload_name}".removesuffix(".")
        if name not in _DEFINITIONS and registry.is_defined(name):
            raise ForegradError(f"{name} is already defined, and not by a Library. Use another name or namespace.")
        return name

    def define(self, schema: str, *, tags: Sequence[torch.Tag] = ()) -> Operator:
        """Defines an operator. One of that name from any `Library` is replaced, with its kernels and its backward."""
        name, caller = self._check_definable(schema), sys._getframe(1)
        if not (isinstance(tags, Sequence) and all(isinstance(tag, torch.Tag) for tag in tags)):
            raise ForegradError(f"{tags!r} is not a list of tags. Pass one like [torch.Tag.pointwise].")
        if name in _DEFINITIONS:
            _DEFINITIONS[name].remove()
        definition = _Definition(self, name, schema, tags, Source(caller.f_code.co_filename, caller.f_lineno))
        _DEFINITIONS[name] = definition
        definition.register()
        if not hasattr(Library, bare := definition.op.overloadpacket.__name__):
            vars(self).setdefault(bare, definition.op.overloadpacket)  # not `__getattr__`, so that Dynamo can read it
        return definition.op

    @overload
    def impl(self, name: str | Operator, function: Function, key: str = ...) -> Function: ...
    @overload
    def impl(
        self, name: str | Operator, function: str | None = ..., key: str = ...
    ) -> Callable[[Function], Function]: ...
    def impl(self, name: str | Operator, function: Any = None, key: str = "CPU") -> Any:
        """Registers an operator's kernel for a dispatch key. "Meta" takes its shape rule.

        With no function it is a decorator: `@library.impl("scale", "SparseCPU")`.
        """
        if isinstance(function, str):
            function, key = None, function
        definition, key = self._find(name), checked_key(key)
        if function is None:
            return lambda function: self.impl(name, _callable(function), key)
        if key == _IMPLICIT and definition.rules.backward:
            raise _composite_with_backward(definition.name)
        if key in definition.kernels:
            torch_compat.note_redefinition()
        definition.kernels[key] = _callable(function)
        definition.register()
        return function

    @overload
    def fallback(self, function: Function, key: str = ...) -> Function: ...
    @overload
    def fallback(self, function: str | None = ..., key: str = ...) -> Callable[[Function], Function]: ...
    def fallback(self, function: Any = None, key: str = "CPU") -> Any:
        """Registers `function(op, *args, **kwargs)` for each operator of this library, present or to come, that has
        no kernel for the key. It reaches no other operator. With no function it is a decorator."""
        if isinstance(function, str):
            function, key = None, function
        self._require_open()
        if (key := checked_key(key)).startswith(_IMPLICIT):
            raise ForegradError(f"A fallback for {key} would hide each backward. Use CompositeExplicitAutograd.")
        if function is None:
            return lambda function: self.fallback(_callable(function), key)
        self._fallbacks[key] = _callable(function)
        for definition in self._definitions():
            definition.register()
        return function

    def backward(
        self,
        name: str | Operator,
        function: Kernel | None = None,
        *,
        setup_context: Kernel | None = None,
        jvp: Kernel | None = None,
    ) -> Any:
        """Registers an operator's derivatives. With no function it is a decorator.

        They are written as in a `torch.autograd.Function`: `function(ctx, *grads)`, `jvp(ctx, *tangents)` and
        `setup_context(ctx, inputs, output)`.
        """
        definition = self._find(name)
        if function is None:
            return lambda function: self.backward(name, _callable(function), setup_context=setup_context, jvp=jvp)
        if _IMPLICIT in definition.kernels:
            raise _composite_with_backward(definition.name)
        if definition.rules.backward:
            torch_compat.note_redefinition()
        definition.rules = Rules(
            *(None if rule is None else _callable(rule) for rule in (function, setup_context, jvp))
        )
        definition.register()
        return function

    def _take_over(self, op: Operator, kernels: Mapping[str, Kernel], autograd: Kernel, source: Source) -> None:
        """For tables: sets all of an operator's kernels, credited to that file and line. `autograd` stands in for
        the usual Autograd kernel, and takes the call's dispatch keys first."""
        definition = self._find(op)
        definition.kernels, definition.autograd, definition.source = dict(kernels), autograd, source
        definition.register()

    def close(self) -> None:
        """Removes its operators, but for those that another library has since defined."""
        for definition in self._definitions():
            definition.remove()
        for name in [name for name, item in vars(self).items() if isinstance(item, registry.Packet)]:
            delattr(self, name)
        self._is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Library({self._namespace!r})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise self._unknown(name)

    def _definitions(self) -> list[_Definition]:
        return [definition for definition in _DEFINITIONS.values() if definition.library is self]

    def _find(self, name: Any) -> _Definition:
        self._require_open()
        text = str(name) if isinstance(name, str) else str(name).replace(".", "::", 1)
        bare = text.removeprefix(f"{self._namespace}::").removesuffix(".default")
        definition = _DEFINITIONS.get(f"{self._namespace}::{bare}")
        if not definition or definition.library is not self:
            raise self._unknown(bare)
        return definition

    def _unknown(self, name: str) -> UnknownOperator:
        known = [definition.name.partition("::")[2] for definition in self._definitions()]
        remedy = " It is closed." if self._is_closed else suggestion(name, known) or " Call define() first."
        return UnknownOperator(f"{self!r} has no operator {name!r}.{remedy}")

    def _require_open(self) -> None:
        if self._is_closed:
            raise ForegradError(f"{self!r} is closed. Make a new one.")


class _Definition:
    def __init__(self, library: Library, name: str, schema: str, tags: Sequence[torch.Tag], source: Source) -> None:
        self.library, self.name, self.source, self.rules = library, name, source, Rules()
        self.kernels: dict[str, Kernel] = {}
        self.autograd: Kernel | None = None
        self.registrars: list[Any] = []  # of the kernels
        self.definer = self._registrar(None)
        self.definer.define(schema, "", tuple(tags))
        self.op = registry.lasting_handle(name, list(tags))

    def register(self) -> None:
        """Makes the dispatcher's kernels those that are wanted now."""
        self._unregister()
        writes = torch_compat.schema_of(self.op).is_mutable
        for key, function in self.kernels.items():
            # A composite takes the place of the Autograd kernel, and so comes before ADInplaceOrView's turn.
            is_above = writes and key.startswith(_IMPLICIT)
            self._add(key, recording.versioned(self.op, function) if is_above else function, function)
        for key, function in self.library._fallbacks.items():
            if not any(
                registry.is_in_alias_key(DISPATCH_KEYS[key], DISPATCH_KEYS[covering]) for covering in self.kernels
            ):
                self._add(key, functools.partial(function, self.op), function)
        if list(self.kernels) != [_IMPLICIT]:
            autograd = self.autograd or recording.recorded(self.op, self.rules)
            self._add("Autograd", autograd, self.rules.backward, takes_keys=True)
            if writes:
                self._add("ADInplaceOrView", recording.versioned(self.op), None, takes_keys=True)

    def remove(self) -> None:
        name = self.name

        def refuse(*args: Any, **kwargs: Any) -> None:
            raise ForegradError(f"{name} is no longer defined: its Library was closed.")

        self._unregister()
        self.definer.reset()
        registry.retire_handle(self.op, refuse)
        del _DEFINITIONS[name]

    def _add(self, key: str, kernel: Kernel, credited: Kernel | None, takes_keys: bool = False) -> None:
        self.registrars.append(self._registrar(credited))
        self.registrars[-1].impl(self.name, key, kernel, takes_keys)

    def _registrar(self, function: Kernel | None) -> Any:
        """One for each kernel, so that the dispatcher, and `foregrad ops show`, know where that was written."""
        code = getattr(inspect.unwrap(function), "__code__", None) if function and not self.autograd else None
        file, line = (code.co_filename, code.co_firstlineno) if code else (self.source.file, self.source.line)
        return registry.registrar(self.library._namespace, file, line)

    def _unregister(self) -> None:
        while self.registrars:
            self.registrars.pop().reset()
        operators.facts_of.cache_clear()
        shapes._predict_static.cache_clear()


def check_namespace(namespace: str) -> None:
    if not (isinstance(namespace, str) and namespace.isidentifier() and namespace.isascii()):
        raise ForegradError(f"{namespace!r} cannot be a namespace: it is not a name. Use one like 'myops'.")
    if namespace in _RESERVED or not isinstance(getattr(torch.ops, namespace, None), types.ModuleType):
        raise ForegradError(f"{namespace!r} cannot be a namespace: it is torch's own. Use another, like 'myops'.")


def library_of(op: Operator) -> Library | None:
    definition = _DEFINITIONS.get(op.name())
    return definition.library if definition else None


def checked_key(key: Any) -> str:
    name = key.name if isinstance(key, torch.DispatchKey) else key
    if not isinstance(name, str) or name not in DISPATCH_KEYS or name == "Undefined":
        same = [known for known in DISPATCH_KEYS if known.lower() == str(name).lower()]
        hint = suggestion(same[0] if same else str(name), DISPATCH_KEYS)
        raise ForegradError(
            f"{name!r} is not a dispatch key.{hint} Common ones are CPU, CUDA, SparseCPU, Meta and "
            "CompositeExplicitAutograd, which stands for every device."
        )
    if name.startswith(("Autograd", "ADInplaceOrView")):
        raise ForegradError(f"A Library registers the {name} kernel itself. Give derivatives to Library.backward.")
    return name


def _callable(function: Any) -> Kernel:
    if not callable(function):
        raise ForegradError(f"{function!r} is not a function. Pass one, or use the method as a decorator.")
    return function


def _composite_with_backward(name: str) -> ForegradError:
    return ForegradError(
        f"{name} cannot have both a backward and a {_IMPLICIT} kernel, whose derivative is that of the operators it "
        "calls. Register the kernel for CompositeExplicitAutograd."
    )
