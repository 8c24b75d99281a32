"""What a plan saves and what it computes again, with the reasons, and the bytes that are alive during its step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from foregrad.ir import prims
from foregrad.ir.graph import Node, Phase, Source, Value, producers
from foregrad.ir.schedule import Call, Kernel, name_of, origin_of
from foregrad.ir.sizes import evaluate
from foregrad.partition.budget import UsualMemory
from foregrad.partition.prices import span_of
from foregrad.plans.budgeted import BudgetedPlan
from foregrad.plans.plan import FusedPlan, Plan
from foregrad.plans.whole_step import whole_step

Choice = tuple[str, Source | None, str, int]  # a value, its line, the reason, and its bytes


class Level(NamedTuple):
    size: int
    is_forward: bool
    kernel: str
    source: Source | None


def nodes_of(call: Call) -> Sequence[Node]:
    return [member.node for member in call.nest.members] if isinstance(call, Kernel) else [call]


def levels(plan: FusedPlan, threads: int) -> list[Level]:
    """As the model that budgets are planned with has them."""
    if isinstance(plan, BudgetedPlan) and plan.memory:
        timeline, arena = plan.memory.timeline, 0
    else:
        usual = UsualMemory(whole_step(plan), threads, 0)
        timeline, arena = usual.timeline, usual.tasks.arena_bytes
    return [
        Level(int(level) + arena, not run.part, name_of(call), origin_of(call).source)
        for run, level in zip(timeline.runs, timeline.levels, strict=True)
        for call in (run.task.work.calls[:1] if run.task.work else ())
    ]


def saved(plan: FusedPlan) -> Iterator[Choice]:
    joint, made_by = plan.joint, producers(plan.joint.forward.nodes)
    for value in dict.fromkeys(value for region in plan.trace.regions for value in plan.partition(region).saved):
        node, size = made_by.get(value), evaluate(span_of(value))
        if value in joint.held:
            reason, size = "the caller holds it anyway", 0
        elif value in joint.exposed or not (node or value in joint.graph.inputs):
            reason = "a copy, since the caller may overwrite it before the backward"
        else:
            reason = _why_saved(plan, node)
        yield _described(value, node), node.origin.source if node else None, reason, size


def _why_saved(plan: Plan, node: Node | None) -> str:
    if node and node.ordered:
        return "random numbers and effects are never repeated"
    if _is_budgeted(plan):
        return "it fits within memory_budget"
    if not node or node.op not in prims.FUSABLE:
        return "computing it again would take a kernel of its own"
    if node.op in prims.REDUCTIONS:
        return "it is a reduction's result: small, and dear to compute"
    return "it is in memory anyway, or no larger than what it is made from"


def recomputed(plan: Plan, call: Call) -> Iterator[Choice]:
    """By a call of a backward."""
    for node in nodes_of(call):
        if node.origin.phase is not Phase.FORWARD or not node.results or node.op == prims.CONSTANT:
            continue
        if node.origin.recompute and node.op != prims.COPY:
            reason = "it is inside a checkpoint"
        elif node.origin.is_transient:
            reason = "it exists only in tiles, as logits and attention masks do"
        elif _is_budgeted(plan):
            reason = "to keep within memory_budget, or because that is cheaper"
        else:
            reason = "fused, that costs less than storing it and reading it back"
        yield _described(node.results[0], node), node.origin.source, reason, evaluate(span_of(node.results[0]))


def _is_budgeted(plan: Plan) -> bool:
    return isinstance(plan, BudgetedPlan) and bool(plan.memory)


def _described(value: Value, node: Node | None) -> str:
    return f"{name_of(node) if node else 'input'}: {value.type.dtype}{list(value.type.shape)}"
