"""The places where Python keeps a value, behind one pair of operations."""

import collections
import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from foregrad.state.kinds import ABSENT, Kind, container_base, is_mapping, items_of, kind_of


class Access(NamedTuple):
    """ABSENT is read from an empty place, and putting it empties one."""

    get: Callable[[Any, Any], Any]
    put: Callable[[Any, Any, Any], None]


class Place(NamedTuple):
    access: Access
    holder: Any
    key: Any = None

    @property
    def identity(self) -> Hashable:
        """Equal for two that are the same place."""
        return id(self.holder), self.key if kind_of(self.key) in (Kind.VALUE, Kind.CONTAINER) else (id, id(self.key))

    def get(self) -> Any:
        return self.access.get(self.holder, self.key)

    def put(self, value: Any) -> None:
        self.access.put(self.holder, self.key, value)


def _get_item(container: Any, key: Any) -> Any:
    base = container_base(type(container))
    if is_mapping(container):
        return base.get(container, key, ABSENT)
    size = base.__len__(container)
    return base.__getitem__(container, key) if -size <= key < size else ABSENT


def _put_item(container: Any, key: Any, value: Any) -> None:
    base = container_base(type(container))
    if value is not ABSENT:
        base.__setitem__(container, key, value)
    elif base.__contains__(container, key):
        base.__delitem__(container, key)


def _get_member(holder: Any, descriptor: Any) -> Any:
    try:
        return descriptor.__get__(holder)
    except (AttributeError, ValueError):  # the second is an empty cell's
        return ABSENT


def _put_member(holder: Any, descriptor: Any, value: Any) -> None:
    if value is not ABSENT:
        descriptor.__set__(holder, value)
    elif _get_member(holder, descriptor) is not ABSENT:
        descriptor.__delete__(holder)


def _put_on_class(cls: type, name: str, value: Any) -> None:
    if value is not ABSENT:
        type.__setattr__(cls, name, value)
    elif name in vars(cls):
        type.__delattr__(cls, name)


def _put_in_context(variable: Any, key: None, value: Any) -> None:
    if value is not ABSENT:  # only the token of the first `set` could empty it
        variable.set(value)


ITEM = Access(_get_item, _put_item)  # of a container, which may be an object's `__dict__`
MEMBER = Access(_get_member, _put_member)  # behind a native descriptor: one of `__slots__`, or a cell's contents
ON_CLASS = Access(lambda cls, name: vars(cls).get(name, ABSENT), _put_on_class)
IN_CONTEXT = Access(lambda variable, key: variable.get(ABSENT), _put_in_context)


def attributes_of(owner: Any) -> dict[str, Any] | None:
    """Its `__dict__`, without running a `__getattribute__` of its own."""
    if not (type(owner).__dictoffset__ or hasattr(type(owner), "__slots__") or kind_of(owner) is Kind.OBJECT):
        return None
    with contextlib.suppress(AttributeError):
        return native_getattr(owner, "__dict__")
    return None


def native_getattr(owner: Any, name: str) -> Any:
    methods = (vars(cls).get("__getattribute__") for cls in type(owner).__mro__)
    return next(method for method in methods if type(method) is type(object.__getattribute__))(owner, name)


def fill(container: Any, items: Sequence[tuple[Any, Any]]) -> None:
    """Makes `items_of` give these. A mapping's other entries are left in place where their order allows."""
    base = container_base(type(container))
    if not is_mapping(container):
        base.clear(container)
        (base.update if base is set else base.extend)(container, [value for _, value in items])
        return
    keys = collections.deque(key for key, _ in items)
    for key, _ in items_of(container):
        if keys and keys[0] is key:
            keys.popleft()
        else:
            base.__delitem__(container, key)
    for key, value in items:
        base.__setitem__(container, key, value)
