"""Follows what the traced function does to the default random number generators: the CPU's, and each GPU's.

No numbers are drawn while tracing. Instead the generators get a new, recognisable seed after each random operator.
If the next one finds an earlier seed, someone restored the state, as `checkpoint` does to repeat a draw in a backward.
If it finds an unknown one, someone seeded a generator.
"""

import contextlib
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from foregrad.capture.streams import gpu_count
from foregrad.ir.graph import Node, Phase, Value

_OFFSET = 2**60  # a GPU's generator can be moved and keep its seed. No user would move it here


def default_generators() -> dict[str, torch.Generator]:
    gpus = {f"cuda:{index}": torch.cuda.default_generators[index] for index in range(gpu_count())}
    return {"cpu": torch.default_generator, **gpus}


def save_generators() -> Callable[[], None]:
    """Gives the function that puts them back."""
    # A GPU's generator only points to its state, and can be made to point to another's.
    saved = [
        (generator, generator.get_state(), device != "cpu" and generator.graphsafe_get_state())
        for device, generator in default_generators().items()
    ]

    def restore() -> None:
        for generator, state, holder in saved:
            if holder:
                generator.graphsafe_set_state(holder)
            generator.set_state(state)

    return restore


class Draws:
    def __init__(self) -> None:
        self.first_seed = secrets.randbits(62)
        self.nodes: list[Node] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self.generators = default_generators()
        restore = self.restore_real = save_generators()
        self._seed(self.generators, len(self.nodes))
        try:
            yield
        finally:
            restore()

    @contextlib.contextmanager
    def for_real(self) -> Iterator[None]:
        """Draws the numbers that the compiled function is about to draw."""
        restore_marked = save_generators()
        self.restore_real()
        try:
            yield
        finally:
            self.restore_real = save_generators()
            restore_marked()

    @property
    def undisturbed(self) -> bool:
        return all(self._position(device) == len(self.nodes) for device in self.generators)

    def record(self, node: Node, made_by: dict[Value, Node]) -> Node:
        """The node itself, or the earlier one whose draw it repeats."""
        positions = {device: self._position(device) for device in self.generators}
        own = next((value.type.device for value in node.results if value.type.device in positions), "cpu")
        position, count = positions[own], len(self.nodes)
        # A checkpoint restores the CPU's generator, and those of the GPUs that its arguments are on.
        is_restored = 0 <= position < count and {position, count} >= set(positions.values())
        if self.undisturbed:
            self.nodes.append(node)
        elif not (is_restored and node.origin.phase == Phase.BACKWARD):
            raise NotImplementedError("a random number generator was seeded or restored before it")
        elif not _same_computation(node, self.nodes[position], made_by):
            raise NotImplementedError("a random number generator was restored, and then used differently")
        self._seed([device for device in positions if positions[device] == position], position + 1)
        return self.nodes[position]

    def _position(self, device: str) -> int:
        generator = self.generators[device]
        is_moved = device != "cpu" and generator.get_offset() != _OFFSET
        return -1 if is_moved else generator.initial_seed() - self.first_seed

    def _seed(self, devices: Iterable[str], position: int) -> None:
        for device in devices:
            self.generators[device].manual_seed(self.first_seed + position)
            if device != "cpu":
                self.generators[device].set_offset(_OFFSET)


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
