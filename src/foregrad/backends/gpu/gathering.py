"""Orders a schedule so that small kernels are neighbours, since neighbours that are independent share a launch.

A kernel waits until some call needs it, as the casts of gradients can. One that reads only the graph's inputs comes
early instead, with another of its kind, as the casts of weights do.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace

from foregrad.backends.gpu.devices import is_ours
from foregrad.ir import prims
from foregrad.ir.graph import Node, Value
from foregrad.ir.schedule import Call, Kernel, Schedule, bytes_of
from foregrad.ir.sizes import is_symbolic

MAX_EXTRA_BYTES = 1 << 25  # that either kind of move adds to the memory in use


def gather_kernels(schedule: Schedule, updates: Mapping[int, Value]) -> Schedule:
    if not any(map(_is_movable, schedule.calls)):
        return schedule
    gatherer = _Gatherer(schedule, {schedule.root(schedule.graph.outputs[index]) for index in updates})
    for call in schedule.calls:
        gatherer.add(call)
    return replace(schedule, calls=(*gatherer.calls, *gatherer.waiting))


def _is_movable(call: Call) -> bool:
    return isinstance(call, Kernel) and is_ours(call.nest.device)


class _Gatherer:
    def __init__(self, schedule: Schedule, updated: set[Value]) -> None:
        self.schedule, self.calls, self.waiting = schedule, list[Call](), list[Kernel]()
        self.hoisted, inputs = set[int](), set(schedule.graph.inputs)
        is_fenced = any(isinstance(call, Node) and call.op in prims.FENCES for call in schedule.calls)
        self.ready = deque(
            call
            for call in schedule.calls
            if isinstance(call, Kernel) and _is_movable(call) and not is_fenced
            if call.nest.reads <= inputs and updated.isdisjoint(call.stored) and not is_symbolic(call.nest.sizes)
            if all(member.node.op != prims.SCATTER for member in call.nest.members)
        )

    def add(self, call: Call) -> None:
        if id(call) in self.hoisted:
            return
        if self.ready and call is self.ready[0]:
            self._hoist()
        elif isinstance(call, Kernel) and _is_movable(call):
            self.waiting.append(call)
        else:
            self._release(call)
            self.calls.append(call)

    def _hoist(self) -> None:
        room = MAX_EXTRA_BYTES
        self.calls.append(self.ready.popleft())
        while self.ready and (room := room - bytes_of(self.ready[0].stored)) >= 0:
            self.hoisted.add(id(self.ready[0]))
            self.calls.append(self.ready.popleft())

    def _release(self, call: Call) -> None:
        """Places the waiting kernels that must come before it."""
        needed, due, left = set(self.schedule.buffers(call)), list[Kernel](), list[Kernel]()
        for kernel in reversed(self.waiting):
            if is_needed := not needed.isdisjoint(kernel.stored):
                needed.update(kernel.nest.reads, kernel.stored)
            (due if is_needed else left).append(kernel)
        if isinstance(call, Node) and (not call.results or _bytes_held(left) > MAX_EXTRA_BYTES):
            due, left = self.waiting[::-1], []
        self.calls += reversed(due)
        self.waiting = left[::-1]


def _bytes_held(kernels: list[Kernel]) -> int:
    return bytes_of({buffer for kernel in kernels for buffer in kernel.nest.reads})
