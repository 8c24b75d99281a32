"""Sets a GPU's work apart as a program of its own, which a CUDA graph can replay.

A training step also counts on the CPU, and its kernels take numbers that change, such as the learning rate. A first
kernel stores those numbers in the GPU's memory, where the others read them. It and the CPU's work stay outside.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from foregrad.backends.gpu.devices import is_ours
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Scalar, Value, formulas_in
from foregrad.ir.loop_nest import Access, Member, Nest
from foregrad.ir.row_loops import Loops
from foregrad.ir.schedule import Call, Kernel, LibraryCall, Schedule
from foregrad.ir.sizes import Formula, is_symbolic
from foregrad.ir.types import INT64, TensorType
from foregrad.native.cuda.driver import MAX_PARAMETER_BYTES, SLOT_BYTES
from foregrad.passes.failures import may_give_up

MAX_NUMBERS = MAX_PARAMETER_BYTES // SLOT_BYTES // 2  # each takes a pointer too
Operand = Access | Scalar


class StaticPart(NamedTuple):
    schedule: Schedule
    updates: dict[int, Value]


def with_static_part(schedule: Schedule, updates: Mapping[int, Value]) -> Schedule:
    """Unchanged if there is no need, or if the GPU's work would still differ from call to call."""
    graph = schedule.graph
    devices = {buffer.type.device for call in schedule.calls for buffer in schedule.buffers(call)}
    if len(gpus := [*filter(is_ours, devices)]) != 1:
        return schedule
    (device,) = gpus
    inside = [call for call in schedule.calls if any(b.type.device == device for b in schedule.buffers(call))]
    outside = [call for call in schedule.calls if all(b.type.device != device for b in schedule.buffers(call))]
    operands = (item for call in inside if isinstance(call, Kernel) for m in call.nest.members for item in m.operands)
    numbers = [*dict.fromkeys(_alone(operand) for operand in operands if _varies(operand, device))]
    if not (numbers or outside) or len(numbers) > MAX_NUMBERS or any(map(may_give_up, outside)):
        return schedule
    if any(isinstance(call, Node) and call.ordered for call in outside):
        return schedule
    if not all(_is_static(call, schedule, device) for call in inside):
        return schedule

    memory = Value(TensorType((len(numbers),), (1,), INT64, device))
    places = {
        number: Access(memory, number.dtype, slot * SLOT_BYTES // number.dtype.itemsize, ())
        for slot, number in enumerate(numbers)
    }
    inputs = (*(value for value in graph.inputs if value.type.device == device), *[memory] * bool(numbers))
    outputs = tuple(dict.fromkeys(value for value in graph.outputs if value.type.device == device))
    results = {value: Value(value.type) for value in outputs}
    calls = tuple(_reading(call, places, device) if isinstance(call, Kernel) else call for call in inside)
    stored = {outputs.index(new): old for at, old in updates.items() if (new := graph.outputs[at]) in results}
    part = StaticPart(Schedule(Graph(inputs, graph.nodes, outputs), calls, schedule.views), stored)
    call = LibraryCall("static_part", inputs, tuple(results.values()), details=part)
    graph = replace(graph, outputs=tuple(results.get(value, value) for value in graph.outputs))
    return replace(schedule, graph=graph, calls=(*_storing(places, memory), call, *outside))


def _varies(operand: Operand, device: str) -> bool:
    if isinstance(operand, Scalar):
        return isinstance(operand.value, Formula)
    return operand.buffer is not None and operand.buffer.type.device != device


def _alone(operand: Operand) -> Operand:
    return operand if isinstance(operand, Scalar) else operand._replace(strides=())


def _is_static(call: Call, schedule: Schedule, device: str) -> bool:
    """But for the numbers that a kernel takes."""
    buffers = schedule.buffers(call)
    if is_symbolic(tuple(buffer.type for buffer in buffers)):
        return False
    if isinstance(call, Kernel):
        accesses = tuple(access for member in call.nest.members for access in (member.result, *member.accesses))
        is_given = all(b.type.device == device or b in schedule.graph.inputs for b in buffers)
        return is_given and not is_symbolic((call.nest.sizes, accesses))
    views = tuple((value.type, schedule.views.get(value)) for value in call.inputs)
    is_on_device = all(buffer.type.device == device for buffer in buffers)
    is_fixed = not is_symbolic((call.args, tuple(call.kwargs.values()), views))
    return is_on_device and is_fixed and (not call.body or launches_alike(call, device))


def launches_alike(node: Node, device: str, heights: frozenset[str] = frozenset()) -> bool:
    """Whether it makes the same launches whatever its data, at fixed sizes. `heights` are the symbols of tiles."""
    is_known = node.op.startswith(("aten.", "prim.", "_foregrad.attention"))
    if not is_known or node.op in (prims.CALL, prims.WHILE, *prims.FENCES):
        return False
    if not node.body:
        return True
    if node.op == prims.MAP_ROWS:
        if node.args[1]:  # the rows that are live
            return False
        heights |= {node.args[5]}
    parts = node.body.nodes
    is_on_device = all(value.type.device == device for part in parts for value in (*part.inputs, *part.results))
    is_fixed = all(formula.symbols <= heights for formula in formulas_in(parts))
    return is_on_device and is_fixed and all(launches_alike(part, device, heights) for part in parts)


def _reading(kernel: Kernel, places: Mapping[Operand, Access], device: str) -> Kernel:
    def read(operand: Operand) -> Operand:
        strides = (0,) * len(kernel.nest.sizes)
        return places[_alone(operand)]._replace(strides=strides) if _varies(operand, device) else operand

    members = (member._replace(operands=tuple(map(read, member.operands))) for member in kernel.nest.members)
    return replace(kernel, nest=Nest(kernel.nest.sizes, tuple(members)))


def _storing(places: Mapping[Operand, Access], memory: Value) -> list[Kernel]:
    copy = Node(prims.COPY, (), (memory,))
    members = tuple(Member(copy, (number,), place, 0, 0) for number, place in places.items())
    return [Kernel(Nest((), members), Loops(0, None, False), frozenset({memory}))] if members else []
