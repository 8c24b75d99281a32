"""Python's rules for getting and setting attributes, as reads and writes of places."""

import types
import weakref
from typing import Any

from foregrad.capture.inputs import is_traced
from foregrad.capture.placeholder import Placeholder
from foregrad.state.heap import UNSEEN, Depth, Heap, Refusal, if_symbolic
from foregrad.state.inputs import Inputs
from foregrad.state.introspection import Introspection
from foregrad.state.kinds import ABSENT, Kind, is_mapping, is_native, kind_of, takes_attributes
from foregrad.state.places import ITEM, MEMBER, ON_CLASS, Place

_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType, type(vars(Place)["key"]))


class Attributes:
    def __init__(self, heap: Heap, inputs: Inputs) -> None:
        self.heap, self.reads, self.inputs, self.questions = heap, heap.reads, inputs, inputs.tracer.questions
        self.introspection = Introspection(inputs)
        self.tags: dict[int, dict[str, Any]] = {}  # the attributes that were set on each placeholder
        self._tagged: list[Any] = []  # kept alive, so that no identity is used again

    def holder_of(self, owner: Any, name: str) -> Any:
        """A placeholder lacks the attributes that were set on the tensor that it stands for, and a proxy has none."""
        if type(owner) in weakref.ProxyTypes:
            is_known = owner in self.reads
            return self.heap.query(_referent, self.reads.path_of(owner), owner) if is_known else _referent(owner)
        if (
            kind_of(owner) is Kind.TENSOR
            and (name == "__dict__" or not hasattr(type(owner), name))
            and self.heap.is_strict
        ):
            return owner if name in vars(owner) else self.inputs.original(owner, is_compared=False)
        return owner

    def get(self, owner: Any, name: str, is_native_call: bool = False) -> Any:
        """`is_native_call` says that the class's own `__getattribute__` is being passed over."""
        cls, kind = type(owner), kind_of(owner)
        if cls is super:
            classes = owner.__self_class__.__mro__
            return if_symbolic(self.heap.lookup(classes[classes.index(owner.__thisclass__) + 1 :], name))
        if kind is Kind.TENSOR and self.heap.is_strict:
            self.introspection.on_attribute(owner, name)
            if cls is Placeholder and name == "__class__":
                return self.introspection.class_of(owner)
        elif self.heap.is_strict:
            self.introspection.on_node(owner)
        if kind is Kind.FIXED and not takes_attributes(cls):
            return self._fixed_attribute(owner, name) if self.heap.is_strict else UNSEEN
        if self.heap.is_strict:
            self.questions.on_attribute(owner, name)
        if kind in (Kind.VALUE, Kind.SYMBOLIC) or not (self.heap.is_strict or owner in self.reads):
            return UNSEEN
        if not is_native_call and not is_native(self.heap.lookup(cls.__mro__, "__getattribute__")):
            return UNSEEN
        found = self.heap.lookup(cls.__mro__, name)
        if type(found) in _DESCRIPTORS:
            return self._member(owner, name, found) if owner in self.reads else UNSEEN
        if type(found) is property and _is_hidden(found.fget):
            if kind is Kind.OPAQUE and owner in self.reads:  # which the function cannot have changed
                return self.heap.query(getattr, f"{self.reads.path_of(owner)}.{name}", owner, name)
            self.heap.consume(owner, Depth.ATTRIBUTES)
        if (
            owner in self.reads
            and not _is_data_descriptor(found)
            and (table := self.reads.attributes(owner)) is not None
        ):
            seen = self.heap.read(Place(ITEM, table, name))
            if name in table:
                return seen
        elif kind is not Kind.TENSOR and name in (getattr(owner, "__dict__", ()) if found is not ABSENT else ()):
            return UNSEEN
        if found is ABSENT and is_native(hook := self.heap.lookup(cls.__mro__, "__getattr__")):
            return self._through_native_hook(hook, owner, name)
        return if_symbolic(found)

    def _through_native_hook(self, hook: Any, owner: Any, name: str) -> Any:
        """As in a dict whose class has `__getattr__ = dict.get` and `__setattr__ = dict.__setitem__`."""
        if not (is_mapping(owner) and owner in self.reads):
            self.heap.consume(owner, Depth.ATTRIBUTES)
        elif hook.__name__ in ("__setitem__", "__delitem__"):
            self.heap.set_item(owner, name, is_deleted=hook.__name__ == "__delitem__")
        elif hook.__name__ in ("__getitem__", "get"):
            return (self.heap.item if hook.__name__ == "get" else self.heap.subscript)(owner, name)
        else:
            self.heap.consume(owner, Depth.ATTRIBUTES)
        return UNSEEN

    def _fixed_attribute(self, owner: Any, name: str) -> Any:
        cls = type(owner)
        if issubclass(cls, type):
            found = self.heap.lookup(owner.__mro__, name)
            if name == "__dict__" and self.reads.is_tracked(owner):
                return self.heap.query(vars, f"vars({owner.__qualname__})", owner)
            return if_symbolic(self.heap.lookup(cls.__mro__, name) if found is ABSENT else found)
        if not issubclass(cls, types.ModuleType):
            return UNSEEN
        self.reads.constant(table := vars(owner), f"{owner.__name__}.")
        if name in table or (cls is types.ModuleType and "__getattr__" not in table and name != "__dict__"):
            return self.heap.read(Place(ITEM, table, name))
        if (id(owner), name) not in self.reads.seen:  # it may be loaded lazily, which is no effect of the function's
            self.reads.seen[id(owner), name] = self.heap.query(getattr, f"{owner.__name__}.{name}", owner, name, ABSENT)
        return if_symbolic(self.reads.seen[id(owner), name])

    def _member(self, owner: Any, name: str, descriptor: Any) -> Any:
        kind = kind_of(owner)
        if name == "__dict__":
            self.reads.attributes(owner)
        elif kind is Kind.BUFFER and name not in ("shape", "ndim", "size", "dtype"):
            self.heap.consume(owner)
        elif name != "__class__" and kind is not Kind.TENSOR:  # a tensor's are the tracer's to answer
            return self.heap.read(Place(MEMBER, owner, descriptor), name)
        return UNSEEN

    def set(self, owner: Any, name: str, value: Any, is_native_call: bool = False) -> None:
        """With ABSENT, it is deleted."""
        cls, kind = type(owner), kind_of(owner)
        if kind is Kind.FIXED and not self.heap.is_strict:
            return
        if kind is Kind.TENSOR and name == "grad" and self.heap.is_strict:
            self.introspection.on_attribute(owner, name)
        if not (self.heap.is_strict or owner in self.reads):
            return
        if not is_native_call:
            hook = self.heap.lookup(cls.__mro__, usual := "__delattr__" if value is ABSENT else "__setattr__")
            if not is_native(hook):
                return
            if hook.__name__ != usual:
                self._through_native_hook(hook, owner, name)
                return
        found = self.heap.lookup(cls.__mro__, name)
        if issubclass(cls, type):
            if self.reads.is_tracked(owner):
                self.heap.write(Place(ON_CLASS, owner, name))
        elif _is_data_descriptor(found):
            if type(found) in _DESCRIPTORS and owner in self.reads and kind is not Kind.TENSOR:
                if name in ("__class__", "__dict__") or kind in (Kind.BUFFER, Kind.OPAQUE):
                    raise Refusal(f"sets {self.reads.path_of(owner)}.{name}")
                self.heap.write(Place(MEMBER, owner, found))
            elif type(found) is property and _is_hidden(found.fdel if value is ABSENT else found.fset):
                self.heap.consume(owner, Depth.ATTRIBUTES)
        elif issubclass(cls, types.ModuleType):
            self.reads.constant(vars(owner), f"{owner.__name__}.")
            self.heap.write(Place(ITEM, vars(owner), name))
        elif owner in self.reads:
            if (table := self.reads.attributes(owner)) is not None:
                self.heap.set_item(table, name, is_deleted=value is ABSENT)
        elif kind is Kind.TENSOR and is_traced(owner) and value is not ABSENT:
            self._tagged.append(owner)
            self.tags.setdefault(id(owner), {})[name] = value


def _is_hidden(accessor: Any) -> bool:
    """Whether a property has native code here, such as an `attrgetter`."""
    return accessor is not None and type(accessor) is not types.FunctionType


def _referent(proxy: Any) -> Any:
    """A dead proxy raises."""
    return proxy.__getattribute__.__self__


def _is_data_descriptor(found: Any) -> bool:
    return hasattr(type(found), "__set__") or hasattr(type(found), "__delete__")
