"""The symbols of one compilation: where each gets its value, and what the trace assumes of them.

A trace may find that two symbols are equal, or need the value of one. It is then made again with fewer symbols, since
kernels fuse only over sizes that are equal in form.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from foregrad.ir import sizes
from foregrad.ir.sizes import Formula, Scope, Size
from foregrad.ir.types import TensorType

Labels = Sequence[Hashable]  # for each dimension, None if it is static. Equal labels promise equal sizes.
SMALLEST = 2  # 0 and 1 broadcast and lie in memory in ways of their own, so they are never symbolic


class Reading(NamedTuple):
    """A number that is read off an input when the function is called."""

    position: int
    method: str  # "size", "stride" or "item"
    dim: int | None = None


class Symbols(Scope):
    def __init__(self, enabled: bool = True, has_integers: bool = False) -> None:
        """If not `enabled`, every symbol is assumed to keep its hint."""
        super().__init__()
        self.enabled = enabled
        self.lock = threading.RLock()  # for the trace and its plans, in which each backward's compilation leaves state
        self.names: dict[Hashable, str] = {}  # by a `Reading`, or the ordinal of a number that depends on data
        self.replacements: dict[str, Any] = {}
        self.has_integers = has_integers
        self.on_assume: Callable[[Formula], None] | None = None  # set while a graph is recorded
        self.predictions: dict[Hashable, tuple[Any, list[Formula]]] = {}  # with what each assumed
        self.start_trace()

    def start_trace(self) -> None:
        self.readings: dict[str, Reading] = {}
        self.measured: list[str] = []  # those that depend on data, in order
        self.in_state: dict[str, str] = {}  # the path of each that is a number in Python state
        self.labelled: dict[Hashable, Size] = {}
        self.has_learnt = False

    @property
    def in_use(self) -> bool:
        return bool(self.readings or self.measured)

    def assume(self, condition: Formula) -> None:
        if not self.on_assume:
            raise sizes.Undecided(str(condition))
        self.on_assume(condition)

    @contextlib.contextmanager
    def sending(self, receiver: Callable[[Formula], None]) -> Iterator[None]:
        """Whatever is assumed meanwhile goes to the receiver."""
        outer, self.on_assume = self.on_assume, receiver
        try:
            yield
        finally:
            self.on_assume = outer

    @contextlib.contextmanager
    def with_hints(self, values: sizes.Values) -> Iterator[None]:
        """For compiling later, with values that may not be those of the trace."""
        with self.lock:
            before = dict(self.values)
            self.values.update(values or {})
            try:
                yield
            finally:
                self.values.update(before)

    def depends_on_data(self, number: Formula) -> bool:
        return bool(self.measured) and not number.symbols.isdisjoint(self.measured)

    def input_type(self, position: int, type: TensorType, labels: Labels) -> TensorType:
        is_odd = not type.numel and max(type.strides) >= SMALLEST  # nothing relates the strides of an empty tensor
        if not self.enabled or is_odd or all(label is None for label in labels):
            return type
        shape, strides = list(type.shape), list(type.strides)
        for dim, (size, label) in enumerate(zip(type.shape, labels, strict=True)):
            if label is not None and size >= SMALLEST:
                shape[dim] = self.read(Reading(position, "size", dim), size, SMALLEST, self.labelled.get(label))
                self.labelled.setdefault(label, shape[dim])
        packed: dict[int, Size] = {}  # the stride that would follow each dimension with no gap
        for dim in sorted(range(len(shape)), key=lambda dim: (type.strides[dim], type.shape[dim])):
            stride = type.strides[dim]
            if stride >= SMALLEST and not isinstance(packed.get(stride), int):
                strides[dim] = self.read(Reading(position, "stride", dim), stride, None, packed.get(stride))
                sizes.holds(sizes.compare("<=", SMALLEST, strides[dim]))
            packed[stride * type.shape[dim]] = strides[dim] * shape[dim]
        return type._replace(shape=tuple(shape), strides=tuple(strides))

    def read(self, reading: Reading, value: Any, lowest: int | None = None, same_as: Size | None = None) -> Any:
        name = self._name(reading)
        self.readings[name] = reading
        if same_as is not None:
            self.replacements.setdefault(name, same_as)
        return self.define(name, value, lowest)

    def measure(self) -> str:
        """The name for the next number that depends on data."""
        self.measured.append(self._name(len(self.measured)))
        return self.measured[-1]

    def define(self, name: str, value: Any, lowest: int | None = None) -> Any:
        """What the trace is to use for a symbol: itself, or what it is assumed to equal."""
        symbol = self.symbol(name, value)
        is_free = self.enabled or (type(value) is float and name in self.measured)  # that would hardly ever repeat
        if not is_free or type(value) not in (int, float) or (lowest and value < lowest):
            self.replacements[name] = value
        if name in self.replacements:
            replacement = self._resolve(self.replacements[name])
            if type(value) is int:
                self.assume(sizes.apply("({} == {})", bool, symbol, replacement))
            else:
                self.assume(sizes.is_exactly(symbol, value))
            return replacement
        if lowest:
            self.assume(sizes.apply("({} >= {})", bool, symbol, lowest))
            self.lowest[name] = lowest
        if type(value) is int and not self.has_integers:
            self.has_integers = self.has_learnt = True  # torch must be told before it meets one
        return symbol

    def learn(self, condition: Formula) -> None:
        """If the condition fixes a symbol, the next trace will do without it."""
        if condition.difference is not None and condition.difference.kind is float:
            for name in condition.difference.symbols:
                self.replacements[name], self.has_learnt = self.values[name], True
            return
        difference = None if condition.difference is None else self._resolve(condition.difference)
        if not isinstance(difference, Formula):
            return
        present = difference.symbols
        # One that depends on data can be put only in terms of those that are known before it.
        latest = [name for name in self.measured if name in present][-1:]
        for name in latest or [name for name in reversed(self.readings) if name in present]:
            scale = dict(difference.terms).get((name,))
            solution: Any = scale and self.atom(name) - difference // scale
            is_exact = scale and difference % scale == 0
            if is_exact and not (isinstance(solution, Formula) and name in solution.symbols):
                self.replacements[name], self.has_learnt = solution, True
                return
        self._match_factors(difference)

    def _match_factors(self, difference: Formula) -> None:
        """Two flattened tensors with equal lengths, such as logits and labels, most likely keep equal shapes."""
        products, order = [factors for factors, _ in difference.terms], [*self.readings]
        if len(products) != 2 or not all(atom in self.readings for factors in products for atom in factors):
            return
        first, second = (sorted(factors, key=order.index) for factors in products)
        if [*map(self.values.get, first)] == [*map(self.values.get, second)]:
            for earlier, later in (sorted(pair, key=order.index) for pair in zip(first, second, strict=True)):
                if earlier != later:
                    self.replacements[later], self.has_learnt = self.atom(earlier), True

    def settled(self, type: TensorType) -> TensorType:
        """The type with every symbolic size assumed to be at least `SMALLEST`, or else fixed."""
        shape = tuple(size if size >= SMALLEST else sizes.pin(size) for size in type.shape)
        strides = tuple(stride if sizes.evaluate(stride) else sizes.pin(stride) for stride in type.strides)
        return type._replace(shape=shape, strides=strides)

    def _name(self, site: Hashable) -> str:
        return self.names.setdefault(site, f"s{len(self.names)}")

    def _resolve(self, number: Any) -> Any:
        if not isinstance(number, Formula):
            return number

        def factor(atom: str) -> Any:
            return self._resolve(self.replacements[atom]) if atom in self.replacements else self.atom(atom)

        return sum(math.prod(map(factor, factors), start=scale) for factors, scale in number.terms)
