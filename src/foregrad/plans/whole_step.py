"""A plan's forward and its likeliest backwards, fused, as the model of memory takes them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from foregrad.capture.regions import Region
from foregrad.ir.graph import Graph, Value
from foregrad.partition.budget import FusedStep
from foregrad.partition.tasks import BackwardPart
from foregrad.passes.early_updates import update_early
from foregrad.pipeline import schedule_of
from foregrad.plans.plan import FusedPlan, with_replay_and_layouts


def whole_step(plan: FusedPlan) -> FusedStep:
    backwards, joint, _, whole, *_ = plan.lowered
    parts, made = list[BackwardPart](), dict[Any, list[tuple[int, int]]]()
    for region, backward in plan.trace.backwards.items():
        pairs = (zip(seeds, made.get(edge, ()), strict=False) for edge, seeds in backward.seeds.items())
        links = dict(pair for matched in pairs for pair in matched)
        parts.append(backward_part(plan, region, backwards[region], backward.all_seeds, True)._replace(links=links))
        positions = iter(range(len(backward.graph.outputs)))
        for edge, type in backward.gradients.items():
            made[edge] = [(len(parts) - 1, next(positions)) for _ in getattr(type, "parts", [type])]
    forward = schedule_of(whole.forward, len(whole.forward.outputs) - len(joint.forward.outputs))
    updates = plan.updates(whole.forward)
    return FusedStep(joint, whole, update_early(forward, updates), updates, parts)


def backward_part(
    plan: FusedPlan, region: Region, backward: Graph, seeds: Sequence[Value], takes_all: bool = False
) -> BackwardPart:
    usual = plan.lowered.shares[region]
    graph, _ = with_replay_and_layouts(usual, backward, seeds)
    return BackwardPart(schedule_of(replace(graph, inputs=(*usual.saved, *seeds)) if takes_all else graph), seeds)
