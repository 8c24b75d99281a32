"""Follows what the traced function does to the default random number generators: the CPU's, and each GPU's.

Tracing leaves them alone, as other threads may be drawing. Each has a position here instead, which counts the random
operators so far. A state that the function takes stands for that position, and restoring it moves the position back, as
`checkpoint` does to repeat an RNG op in a backward.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.operators import facts_of
from foregrad.device_types import DEVICE_TYPES, default_generators, device_type
from foregrad.ir.graph import Node, Phase, Value
from foregrad.ir.types import TensorType
from foregrad.tensor_types import tensors_in, type_of
from foregrad.torch_compat.detours import Detours

PROBLEM = "uses the state of a random number generator in a way that cannot be repeated."
REMEDY = "Do that outside."
SEED, TAKE_STATE, SET_STATE = (
    f"_foregrad.{name}.default" for name in ("manual_seed", "generator_state", "set_generator_state")
)


def state_type(device: str) -> TensorType:
    with torch_compat.only_mode(contextlib.nullcontext()):
        return type_of(default_generators()[device].get_state())


def save_generators() -> Callable[[], None]:
    """Gives the function that puts them back."""
    types = DEVICE_TYPES.values()
    saved = [type.save_generator(generator) for type in types for generator in type.default_generators().values()]

    def restore() -> None:
        for put_back in saved:
            put_back()

    return restore


@dataclass
class _State:
    tensor: Callable[[], Tensor | None]  # a weak reference
    device: str
    position: int
    is_for_replay: bool  # torch took it, or it has been restored


class RngOps:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.states: dict[int, _State] = {}  # by the identity of the tensor
        self.positions: dict[str, int] = {}

    def start(self, refuse: Callable[[str, str], Exception], on_restore: Callable[[str], None]) -> Detours:
        """Begins a recording, and gives what stands in for torch's functions in it."""
        self.positions = dict.fromkeys(default_generators(), len(self.nodes))

        def take(device: str) -> Tensor:
            state = default_generators()[device].get_state()
            caller = sys._getframe(4).f_globals.get("__name__", "")  # beyond the detour's frames
            position = self.positions.setdefault(device, len(self.nodes))
            self.states[id(state)] = _State(weakref.ref(state), device, position, caller.startswith("torch.utils."))
            return state

        def restore(device: str, tensor: Tensor) -> None:
            state = self.states.get(id(tensor))
            if not state or state.tensor() is not tensor or state.device != device:
                raise refuse(PROBLEM, REMEDY)
            self.positions[device], state.is_for_replay = state.position, True
            on_restore(device)

        return dict(pair for type in DEVICE_TYPES.values() for pair in type.rng_detours(take, restore).items())

    @property
    def undisturbed(self) -> bool:
        return all(position == len(self.nodes) for position in self.positions.values())

    def rewound_by(self, repeated: Node) -> list[str]:
        """The devices whose generators a checkpoint restored, for the RNG op that was just repeated."""
        following = self.nodes.index(repeated) + 1
        return [device for device, position in self.positions.items() if position == following]

    def has_leaked(self, inputs: Collection[int]) -> bool:
        """Whether a state was kept or computed with. It lacks the traced RNG ops, and would not be taken again."""
        kept = ((key, state) for key, state in self.states.items() if state.tensor() is not None)
        return any(key in inputs or not state.is_for_replay for key, state in kept)

    def record(self, node: Node, made_by: dict[Value, Node]) -> Node:
        """The node itself, or the earlier one whose numbers it repeats."""
        positions = self.positions
        device = next((value.type.device for value in node.results if value.type.device in positions), "cpu")
        position, count = positions[device], len(self.nodes)
        # A checkpoint restores the CPU's generator, and those of the GPUs that its arguments are on.
        is_restored = position < count and {position, count} >= set(positions.values())
        if self.undisturbed:
            self.nodes.append(node)
        elif not (is_restored and node.origin.phase == Phase.BACKWARD):
            raise NotImplementedError("a random number generator was restored before it")
        elif not _same_computation(node, self.nodes[position], made_by):
            raise NotImplementedError("a random number generator was restored, and then used differently")
        positions.update({device: position + 1 for device in positions if positions[device] == position})
        return self.nodes[position]


def generator_states() -> dict[str, Tensor]:
    return {device: generator.get_state() for device, generator in default_generators().items()}


class DrawingAhead(torch_compat.DispatchMode):
    """Draws the numbers that follow these states, which it advances in place of the default generators."""

    def __init__(self, states: dict[str, Tensor]) -> None:
        super().__init__()
        self.states = states

    def __torch_dispatch__(self, op: torch_compat.Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts, kwargs = facts_of(op), kwargs or {}
        if facts.name == SEED:
            self.states |= {name: torch.Generator(name).manual_seed(args[0]).get_state() for name in self.states}
        elif facts.name == SET_STATE:
            self.states[args[0]] = args[1].clone()
        if facts.name in (SEED, SET_STATE, TAKE_STATE):
            return self.states[args[0]].clone() if facts.name == TAKE_STATE else None
        if not facts.uses_rng(args, kwargs):
            return torch_compat.callable_for(facts.name, args)(*args, **kwargs)
        device = torch.device(kwargs.get("device") or next((tensor.device for tensor in tensors_in(args)), "cpu"))
        if "generator" not in facts.positions and (facts.is_foreign or not device_type(device).draws_without_generator):
            with self:  # its kernel draws through operators that do take a generator
                return torch_compat.call_kernel(op, device, args, kwargs)
        name = device_type(device).generator_name(device)
        generator = torch.Generator(name).set_state(self.states[name])
        if "generator" in facts.positions:
            given = [*args[facts.positions["generator"] :], kwargs.get("generator")][0]
            results = op(*args, **kwargs | ({} if given else {"generator": generator}))
            self.states[name] = generator.get_state()
            return results
        try:
            with device_type(device).drawing_from(generator, name):
                return op(*args, **kwargs)
        finally:
            self.states[name] = generator.get_state()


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
