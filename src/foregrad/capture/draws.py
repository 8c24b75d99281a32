"""Follows what the traced function does to the random number generator.

No numbers are drawn while tracing. Instead the generator is given a new, recognisable seed after each random operator.
If the next one finds an earlier seed, someone restored the state, as `checkpoint` does to repeat a draw in a backward.
If it finds an unknown one, someone seeded the generator.
"""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any

import torch

from foregrad.ir.graph import Node, Phase, Value


class Draws:
    def __init__(self) -> None:
        self.first_seed = secrets.randbits(62)
        self.nodes: list[Node] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        state = self.real_state = torch.default_generator.get_state()
        self._seed(len(self.nodes))
        try:
            yield
        finally:
            torch.default_generator.set_state(state)

    @contextlib.contextmanager
    def for_real(self) -> Iterator[None]:
        """Draws the numbers that the compiled function is about to draw."""
        marked = torch.default_generator.get_state()
        torch.default_generator.set_state(self.real_state)
        try:
            yield
        finally:
            self.real_state = torch.default_generator.get_state()
            torch.default_generator.set_state(marked)

    @property
    def undisturbed(self) -> bool:
        return self._position() == len(self.nodes)

    def record(self, node: Node, made_by: dict[Value, Node]) -> Node:
        """The node itself, or the earlier one whose draw it repeats."""
        position = self._position()
        if self.undisturbed:
            self.nodes.append(node)
        elif not (0 <= position < len(self.nodes) and node.origin.phase == Phase.BACKWARD):
            raise NotImplementedError("the random number generator was seeded or restored before it")
        elif not _same_computation(node, self.nodes[position], made_by):
            raise NotImplementedError("the random number generator was restored, and then used differently")
        self._seed(position + 1)
        return self.nodes[position]

    def _position(self) -> int:
        return torch.default_generator.initial_seed() - self.first_seed

    def _seed(self, position: int) -> None:
        torch.default_generator.manual_seed(self.first_seed + position)


def _same_computation(first: Node, second: Node, made_by: dict[Value, Node]) -> bool:
    pending, seen = [(first, second)], set()

    def same(a: Any, b: Any) -> bool:
        if type(a) is tuple and type(b) is tuple:
            return len(a) == len(b) and all(map(same, a, b))
        if isinstance(a, Value) and isinstance(b, Value) and a is not b and a in made_by and b in made_by:
            pending.append((made_by[a], made_by[b]))
            return a.type == b.type and made_by[a].outputs.index(a) == made_by[b].outputs.index(b)
        return torch.equal(a, b) if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) else a == b

    while pending:
        a, b = pair = pending.pop()
        if pair not in seen and not (
            a.op == b.op and same((a.args, (*a.kwargs.items(),)), (b.args, (*b.kwargs.items(),)))
        ):
            return False
        seen.add(pair)
    return True
