"""Takes the tensors out of nested arguments and results, and puts them back."""

import enum
from collections.abc import Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from foregrad import torch_private
from foregrad.capture.numbers import disguised
from foregrad.ir.sizes import kind_of
from foregrad.symbolic import SYMBOLIC, from_torch

MAX_OBJECT_DEPTH = 4  # plain objects nested deeper, as in a cycle, are known only by identity
_IMMUTABLE = (type(None), bool, int, str, bytes, range, enum.Enum, torch.dtype, torch.device, torch.layout)
_NUMBER_DTYPES = {int: torch.int64, float: torch.float64}


class Hole(enum.Enum):
    """Stands where `flatten` takes something out."""

    TENSOR = enum.auto()
    NUMBER = enum.auto()  # one that may change from call to call. It travels as a tensor.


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
    def may_hide_tensors(self) -> bool:
        return not (callable(self.value) or isinstance(self.value, (*_IMMUTABLE, float, complex, np.generic)))


def _snapshot(value: Any) -> Hashable:
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, float | complex | np.generic | slice | torch.memory_format):
        return repr(value)  # tells 0.0 from -0.0, and finds NaN equal to itself
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, set | frozenset):
        return frozenset(map(Literal, value))
    if hasattr(value, "__func__"):  # a bound method is a new object each time
        return id(value.__self__), id(value.__func__)
    return id(value)


class Tree(NamedTuple):
    """A structure without its tensors."""

    spec: Any
    leaves: tuple[Any, ...]  # a Hole, a Literal, or a plain object as its class and the Tree of its attributes

    def without_numbers(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Of the tensors that were taken out, those that were tensors before."""
        holes = (leaf for leaf in self._walk() if isinstance(leaf, Hole))
        return [tensor for tensor, hole in zip(tensors, holes, strict=True) if hole is Hole.TENSOR]

    def _walk(self) -> Iterator[Any]:
        for leaf in self.leaves:
            yield from leaf[1]._walk() if isinstance(leaf, tuple) else [leaf]

    def flat_leaves(self) -> Iterator[Literal | None]:
        """None stands for each of the tensors."""
        return (leaf if isinstance(leaf, Literal) else None for leaf in self._walk())

    @property
    def is_tuple_of_tensors(self) -> bool:
        plain = torch_private.tree_flatten((0,) * len(self.leaves))[1]
        return self.spec == plain and all(leaf is Hole.TENSOR for leaf in self.leaves)

    def literals(self) -> Iterator[Literal]:
        return filter(None, self.flat_leaves())


def flatten(item: Any, tensors: list[Tensor], numbers_vary: bool = False, depth: int = 0) -> Tree:
    """Appends the item's tensors to `tensors`."""
    found, spec = torch_private.tree_flatten(item)
    leaves: list[Any] = []
    for leaf in found:
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            leaves.append(Hole.TENSOR)
        elif isinstance(leaf, Hole):
            leaves.append(leaf)
        elif isinstance(leaf, torch.SymBool):
            leaves.append(Literal(bool(leaf)))
        elif isinstance(leaf, SYMBOLIC) or (numbers_vary and _fits_tensor(leaf)):
            tensors.append(as_tensor(leaf))
            leaves.append(Hole.NUMBER)
        elif isinstance(leaf, torch.Size):
            leaves.append((torch.Size, flatten(tuple(leaf), tensors, numbers_vary)))
        elif depth < MAX_OBJECT_DEPTH and is_plain_object(leaf):
            leaves.append((type(leaf), flatten(vars(leaf), tensors, depth=depth + 1)))
        else:
            leaves.append(Literal(leaf))
    return Tree(spec, tuple(leaves))


def unflatten(tree: Tree, tensors: Iterator[Tensor] | None) -> Any:
    """With no tensors, the holes stay."""
    leaves: list[Any] = []
    for leaf in tree.leaves:
        if type(leaf) is Hole and tensors is None:
            leaves.append(leaf)
        elif type(leaf) is Hole and tensors:
            leaves.append(next(tensors) if leaf is Hole.TENSOR else disguised(next(tensors).item()))
        elif isinstance(leaf, Literal):
            leaves.append(leaf.value)
        elif leaf[0] is torch.Size:
            leaves.append((torch.Size if tensors else tuple)(unflatten(leaf[1], tensors)))
        else:
            leaves.append(leaf[0].__new__(leaf[0]))
            vars(leaves[-1]).update(unflatten(leaf[1], tensors))
    return torch_private.tree_unflatten(leaves, tree.spec)


def as_tensor(number: Any) -> Tensor:
    return torch.scalar_tensor(number, dtype=_NUMBER_DTYPES[kind_of(from_torch(number))], device="cpu")


def _fits_tensor(item: Any) -> bool:
    return type(item) is float or (type(item) is int and abs(item) < 2**63)


def is_plain_object(item: Any) -> bool:
    """Such as a dataclass: all that it holds is in its `__dict__`."""
    if type(item) is SimpleNamespace:
        return True
    kind = type(item)
    has_slots = any(getattr(base, "__slots__", ()) for base in kind.__mro__)
    return kind.__new__ is object.__new__ and hasattr(item, "__dict__") and not (callable(item) or has_slots)
