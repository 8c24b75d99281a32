"""Takes the tensors out of nested arguments and results, and puts them back."""

import enum
from collections.abc import Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.numbers import disguised, is_numpy_float
from foregrad.ir.sizes import exact_repr
from foregrad.state.kinds import Kind, kind_of
from foregrad.state.numbers import as_tensor
from foregrad.symbolic import SYMBOLIC

MAX_OBJECT_DEPTH = 4  # plain objects nested deeper, as in a cycle, are not taken apart
_IMMUTABLE = (type(None), bool, int, str, bytes, range, enum.Enum, torch.dtype, torch.device, torch.layout)


class Hole(enum.Enum):
    """Stands where `flatten` takes something out."""

    TENSOR = enum.auto()
    NUMBER = enum.auto()  # one that may change from call to call. It travels as a tensor.
    NUMPY = enum.auto()  # likewise, an `np.float64`
    OBJECT = enum.auto()  # an argument that the function is given as it is. Its state is guarded like any other.


class Reference:
    __slots__ = ("target",)

    def __init__(self, target: Any) -> None:
        self.target = target


class Literal:
    """A leaf that is no tensor. It equals another if the function cannot tell them apart."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.key = type(value), _snapshot(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def is_constant(self) -> bool:
        return kind_of(self.value) in (Kind.VALUE, Kind.FIXED)


def _snapshot(value: Any) -> Hashable:
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, float | complex | np.generic | slice | torch.memory_format):
        return exact_repr(value)
    if isinstance(value, frozenset):
        return frozenset(map(Literal, value))
    return value if kind_of(value) is Kind.VALUE else id(value)


class Tree(NamedTuple):
    """A structure without its tensors."""

    spec: Any
    leaves: tuple[Any, ...]  # a Hole, a Literal, or a plain object as its class and the Tree of its attributes

    def without_numbers(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Of the tensors that were taken out, those that were tensors before."""
        holes = (leaf for leaf in self._walk() if isinstance(leaf, Hole) and leaf is not Hole.OBJECT)
        return [tensor for tensor, hole in zip(tensors, holes, strict=True) if hole is Hole.TENSOR]

    def _walk(self) -> Iterator[Any]:
        for leaf in self.leaves:
            yield from leaf[1]._walk() if isinstance(leaf, tuple) else [leaf]

    def flat_leaves(self) -> Iterator[Literal | None]:
        """None stands for each of the tensors."""
        return (leaf if isinstance(leaf, Literal) else None for leaf in self._walk())

    @property
    def is_tuple_of_tensors(self) -> bool:
        plain = torch_compat.tree_flatten((0,) * len(self.leaves))[1]
        return self.spec == plain and all(leaf is Hole.TENSOR for leaf in self.leaves)

    def literals(self) -> Iterator[Literal]:
        return filter(None, self.flat_leaves())


def flatten(
    item: Any, tensors: list[Tensor], numbers_vary: bool = False, objects: list[Any] | None = None, depth: int = 0
) -> Tree:
    """Appends the item's tensors to `tensors`, and to `objects` whatever is neither constant nor taken apart."""
    found, spec = torch_compat.tree_flatten(item)
    leaves: list[Any] = []
    for leaf in found:
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            leaves.append(Hole.TENSOR)
        elif isinstance(leaf, Hole):
            leaves.append(leaf)
        elif type(leaf) is Reference and objects is not None:
            objects.append(leaf.target)
            leaves.append(Hole.OBJECT)
        elif isinstance(leaf, torch.SymBool):
            leaves.append(Literal(bool(leaf)))
        elif isinstance(leaf, SYMBOLIC) or (numbers_vary and _fits_tensor(leaf)):
            tensors.append(as_tensor(leaf))
            leaves.append(Hole.NUMPY if is_numpy_float(leaf) else Hole.NUMBER)
        elif isinstance(leaf, torch.Size):
            leaves.append((torch.Size, flatten(tuple(leaf), tensors, numbers_vary)))
        elif type(leaf) is slice and Kind.SYMBOLIC in map(kind_of, bounds := (leaf.start, leaf.stop, leaf.step)):
            leaves.append((slice, flatten(bounds, tensors)))
        elif depth < MAX_OBJECT_DEPTH and is_plain_object(leaf):
            leaves.append((type(leaf), flatten(vars(leaf), tensors, False, objects, depth + 1)))
        elif objects is not None and kind_of(leaf) not in (Kind.VALUE, Kind.FIXED):
            objects.append(leaf)
            leaves.append(Hole.OBJECT)
        else:
            leaves.append(Literal(leaf))
    return Tree(spec, tuple(leaves))


def unflatten(tree: Tree, tensors: Iterator[Tensor] | None, objects: Iterator[Any] | None = None) -> Any:
    """With no tensors, the holes stay."""
    if tensors and tree.spec.is_leaf() and tree.leaves[0] is Hole.TENSOR:
        return next(tensors)
    leaves: list[Any] = []
    for leaf in tree.leaves:
        if type(leaf) is Hole and tensors is None:
            leaves.append(leaf)
        elif leaf is Hole.OBJECT and objects:
            leaves.append(next(objects))
        elif type(leaf) is Hole and tensors:
            leaves.append(next(tensors) if leaf is Hole.TENSOR else disguised(next(tensors).item(), leaf is Hole.NUMPY))
        elif isinstance(leaf, Literal):
            leaves.append(leaf.value)
        elif leaf[0] is torch.Size:
            leaves.append((torch.Size if tensors else tuple)(unflatten(leaf[1], tensors)))
        elif leaf[0] is slice:
            leaves.append(slice(*unflatten(leaf[1], tensors)))
        else:
            leaves.append(leaf[0].__new__(leaf[0]))
            vars(leaves[-1]).update(unflatten(leaf[1], tensors, objects))
    return torch_compat.tree_unflatten(leaves, tree.spec)


def by_reference(item: Any) -> Any:
    """Marks the lists, dicts and objects in it, so that `flatten` leaves them whole."""
    if type(item) is tuple:
        return tuple(map(by_reference, item))
    return Reference(item) if kind_of(item) in (Kind.CONTAINER, Kind.OBJECT) else item


def mutable_parts(item: Any, depth: int = 0) -> Iterator[Any]:
    """The lists, dicts and plain objects that `flatten` takes apart."""
    parts: list[Any] = []

    def note(part: Any) -> bool:
        parts.append(part)
        return False

    leaves = torch_compat.tree_flatten(item, note)[0]
    yield from (part for part in parts if torch_compat.is_container(type(part)) and not isinstance(part, tuple))
    for leaf in filter(is_plain_object, leaves) if depth < MAX_OBJECT_DEPTH else ():
        yield leaf
        yield from mutable_parts([*vars(leaf).values()], depth + 1)


def _fits_tensor(item: Any) -> bool:
    return type(item) in (float, np.float64) or (type(item) is int and abs(item) < 2**63)


def is_plain_object(item: Any) -> bool:
    """Such as a dataclass: all that it holds is in its `__dict__`."""
    if type(item) is SimpleNamespace:
        return True
    kind = type(item)
    has_slots = any(getattr(base, "__slots__", ()) for base in kind.__mro__)
    return kind.__new__ is object.__new__ and hasattr(item, "__dict__") and not (callable(item) or has_slots)
