"""Plans the memory of a function that calls `backward` itself: as a forward and a backward, which are then rejoined.

Only what it computes before its first backward may be computed again.
"""

from collections.abc import Mapping

from foregrad.ir import prims
from foregrad.ir.graph import Graph, Phase, Value, free_values, live_nodes, producers
from foregrad.ir.schedule import Kernel, Schedule, bytes_of
from foregrad.partition.budget import FusedStep, MemoryPlan
from foregrad.partition.joint import Joint, split
from foregrad.partition.tasks import BackwardPart
from foregrad.passes.early_updates import update_early
from foregrad.passes.lifetimes import Lifetimes
from foregrad.pipeline import schedule_of


def plan_within(graph: Graph, updates: Mapping[int, Value], threads: int, target: int) -> tuple[Schedule, int]:
    """With its peak, which is above the target if no plan was found that reaches it."""
    step, is_late = _as_step(graph, updates)
    plan, (part,) = MemoryPlan(step, threads, target), step.backwards
    one, two = plan.forward(), plan.schedules.backward(1, (), keeps_names=True)
    outputs = iter(one.graph.outputs), iter(two.graph.outputs)
    whole = Graph(graph.inputs, one.graph.nodes + two.graph.nodes, tuple(next(outputs[flag]) for flag in is_late))
    joined = Schedule(whole, one.calls + two.calls, one.views | two.views, (one.reused or {}) | (two.reused or {}))
    # An input that a repeat reads after its update gets its new contents through a temporary.
    planned, actual = Lifetimes(part.schedule, part.updates).in_place, Lifetimes(joined, updates).in_place
    return joined, plan.peak + bytes_of({*planned.values()} - {*actual.values()})


def _as_step(graph: Graph, updates: Mapping[int, Value]) -> tuple[FusedStep, list[bool]]:
    """Also says which outputs come from the backward. Each side takes its own views, so only whole buffers cross."""
    cut = [node.op for node in graph.nodes].index(prims.BARRIER)
    before, after = graph.nodes[:cut], graph.nodes[cut:]
    roots, early = prims.view_roots(graph.nodes), producers(before)
    is_late = [roots.get(value, value) not in early for value in graph.outputs]
    late = [position for position, flag in enumerate(is_late) if flag]
    first = tuple(value for value, flag in zip(graph.outputs, is_late, strict=True) if not flag)
    last = tuple(graph.outputs[position] for position in late)

    later_views = [node for node in after if node.op == prims.VIEW and roots[node.output] in early]
    forward = Graph(graph.inputs, (*before, *later_views), first)
    nodes = tuple(live_nodes([*(node for node in before if node.op == prims.VIEW), *after], last))
    joint = Joint(graph, forward, frozenset(), frozenset((*graph.inputs, *first)), frozenset())
    partition = split(joint, saved := free_values(nodes, last))
    late_updates = {number: updates[position] for number, position in enumerate(late) if position in updates}
    backward = update_early(schedule_of(Graph(tuple(saved), nodes, last)), late_updates)
    fused = schedule_of(partition.forward, len(partition.forward.outputs) - len(first))
    part = BackwardPart(backward, (), {}, late_updates, _new_state(backward, late_updates))
    return FusedStep(joint, partition, fused, {}, [part]), is_late


def _new_state(schedule: Schedule, updates: Mapping[int, Value]) -> set[Value]:
    """The other outputs of the kernels that update inputs, apart from gradients."""
    outputs, made_by = [*map(schedule.root, schedule.graph.outputs)], producers(schedule.graph.nodes)
    updated, state = {outputs[position] for position in updates}, set[Value]()
    for call in schedule.calls:
        if isinstance(call, Kernel) and not updated.isdisjoint(call.stored):
            state.update(value for value in call.stored if made_by[value].origin.phase is Phase.FORWARD)
    return state.intersection(outputs) - updated
