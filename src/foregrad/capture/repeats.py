"""Calls another library's operator again where a checkpoint's replay does, since it may have state of its own.

It may also draw. So the forward takes the generators' states before the call, and the backward goes back to them for
the rest of the replay.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.rng import PROBLEM, REMEDY, SET_STATE, TAKE_STATE, state_type
from foregrad.device_types import default_generators
from foregrad.ir.graph import Node, Origin, Phase, Value
from foregrad.passes.failures import is_collective

if TYPE_CHECKING:
    from foregrad.capture.tracer import Tracer

_library = torch.library.Library("_foregrad", "FRAGMENT")
_library.define("generator_state(str device) -> Tensor")
_library.define("set_generator_state(str device, Tensor state) -> ()")


@torch.library.impl(_library, "generator_state", "CompositeExplicitAutograd")
def _generator_state(device: str) -> Tensor:
    return default_generators()[device].get_state()


@torch.library.impl(_library, "set_generator_state", "CompositeExplicitAutograd")
def _set_generator_state(device: str, state: Tensor) -> None:
    default_generators()[device].set_state(state.clone())  # it must start its storage


def register_for_fx() -> None:
    """Registering a shape rule is slow, and only FX graphs need these."""
    torch.library.register_fake(
        "_foregrad::generator_state",
        lambda device: torch.empty(state_type(device).shape, dtype=torch.uint8, device="cpu"),
        lib=_library,
    )
    torch.library.register_fake("_foregrad::set_generator_state", lambda device, state: None, lib=_library)
    # PyTorch's partitioners would drop them as dead code.
    torch.fx.node.has_side_effect(torch.ops._foregrad.generator_state.default)
    torch.fx.node.has_side_effect(torch.ops._foregrad.set_generator_state.default)


def may_have_state(node: Node) -> bool:
    """A collective gives the same result again, so it is spared."""
    return node.op == "aten._print.default" or not (node.op.startswith(("aten.", "prims.")) or is_collective(node))


class Repeats:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.before: dict[tuple[Node, str], Value] = {}  # a generator's state before a node of the forward
        self.interrupted: dict[str, Value] = {}  # the states that the present replay must put back
        self.triggers: set[Any] = set()  # the autograd nodes that set such replays off

    def calls_again(self, original: Node) -> bool:
        """Once one operator is, so is each later RNG op, whose operands may now differ."""
        tracer = self.tracer
        if not self.interrupted and may_have_state(original) and tracer.is_wanted():
            self.triggers.add(torch_compat.current_node())
            for device in tracer.rng.rewound_by(original):
                self.interrupted[device] = self._take(device, tracer.memory.origin, tracer.memory.nodes, None)
                self._set(device, self._state_before(original, device))
        devices = {value.type.device for value in original.results}
        if self.interrupted and not devices <= {"meta", *tracer.rng.positions}:
            raise NotImplementedError("a checkpoint calls it again, on a device whose generator cannot be put back")
        return bool(self.interrupted)

    def on_restore(self, device: str) -> None:
        """In a backward that ends a replay. In a forward the generator is really put back, as for `fork_rng`."""
        tracer, rng = self.tracer, self.tracer.rng
        while self.interrupted:
            self._set(*self.interrupted.popitem())
        is_forward = tracer.phase is Phase.FORWARD and torch_compat.current_node() is None
        if is_forward and rng.positions[device] < len(rng.nodes):
            first, nodes = rng.nodes[rng.positions[device]], tracer.memory.nodes
            if tracer.for_fx or tracer.preview.is_in_body or first not in nodes[tracer.preview.done :]:
                raise tracer.refuse(PROBLEM, REMEDY)
            self._set(device, self._state_before(first, device))
            rng.nodes.append(nodes[-1])
            rng.positions.update(dict.fromkeys(rng.positions, len(rng.nodes)))

    def _state_before(self, node: Node, device: str) -> Value:
        if (node, device) not in self.before:
            nodes = self.tracer.recordings[0]
            if self.tracer.reals is None or node not in nodes:
                raise NotImplementedError("a checkpoint calls it again, and the forward kept nothing for that")
            self.before[node, device] = self._take(device, node.origin, nodes, nodes.index(node))
        return self.before[node, device]

    @staticmethod
    def _take(device: str, origin: Origin, nodes: list[Node], position: int | None) -> Value:
        state = Value(state_type(device))
        node = Node(TAKE_STATE, (device,), (state,), origin, ordered=True)
        nodes.insert(len(nodes) if position is None else position, node)
        return state

    def _set(self, device: str, state: Value) -> None:
        memory = self.tracer.memory
        node = Node(SET_STATE, (device, state), (), memory.origin, ordered=True)
        memory.nodes.append(node)
