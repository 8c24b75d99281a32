"""Turns a cut of the joint graph into what the forward saves for each region's backward."""

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from foregrad.ir import prims
from foregrad.ir.graph import Node, Value, producers
from foregrad.ir.sizes import evaluate
from foregrad.partition.joint import Joint, Partition, path_to, split
from foregrad.partition.strategies import must_recompute

Key = TypeVar("Key", bound=Hashable)
BROADCAST = 8  # a tensor that is this many times smaller than what is computed from it is cheap to copy
# So are this many bytes in all, and this share of the bytes that a step takes in and saves.
CHEAP_BYTES, CHEAP_SHARE = 64 << 10, 0.01


class Needs(NamedTuple):
    reads: Sequence[Value]  # of the likeliest variant, once it is decomposed
    reserve: Sequence[Value]  # whatever any variant can read
    shapes_only: Collection[Value]
    checked: Collection[Value]  # the caller's tensors whose overwriting is an error in eager too
    callers: Collection[Value]  # those that are saved as they are, and not as copies


def divide(joint: Joint, cut: Sequence[Value], needs: Mapping[Key, Needs]) -> tuple[Partition, dict[Key, Partition]]:
    """The whole partition, and each region's share of it. From its share a region can get all of its reserve.

    The caller may overwrite a tensor unnoticed, or before a backward that does not check it in eager. So replays read
    copies, except in a checkpoint, and of the large tensors that this region checks in eager too.
    """
    made_by, roots = producers(joint.forward.nodes), prims.view_roots(joint.forward.nodes)
    replayable = {value: node for value, node in made_by.items() if not node.ordered}
    copies, shares = dict[Value, Value](), dict[Key, tuple[list[Value], Mapping[Value, Node]]]()
    sources = [_replayed_from(need, set(cut), replayable, roots) for need in needs.values()]
    cheap = _cheap_to_copy({value: None for found in sources for value in found}, {*joint.forward.inputs, *cut})
    for key, need in needs.items():
        stops, copied = _without_unsafe_replays(need, set(cut), replayable, roots, cheap)
        stand_ins = {value: copies.setdefault(value, Value(value.type)) for value in copied}
        recipes = _reading(stand_ins, replayable)
        shares[key] = _with_reserve(need, stops.union(stand_ins.values()), recipes), recipes
    duplicates = (Node(prims.DUPLICATE, (value,), (copy,)) for value, copy in copies.items())
    forward = replace(joint.forward, nodes=(*joint.forward.nodes, *duplicates))
    saved = dict.fromkeys(value for values, _ in shares.values() for value in values)
    whole = split(replace(joint, forward=forward), [*dict.fromkeys(value for value in cut if value in saved) | saved])
    return whole, {
        key: Partition(whole.forward, {v: whole.saved[v] for v in values}, recipes, needs[key].shapes_only)
        for key, (values, recipes) in shares.items()
    }


def _replayed_from(
    needs: Needs, cut: Collection[Value], replayable: Mapping[Value, Node], roots: Mapping[Value, Value]
) -> list[Value]:
    nodes = (replayable[value] for value in path_to(needs.reads, cut, replayable) or () if value not in cut)
    operands = (value for node in nodes if node.op != prims.VIEW and not node.origin.recompute for value in node.inputs)
    return [root for value in operands if (root := roots.get(value, value)) in needs.callers]


def _cheap_to_copy(candidates: Collection[Value], kept: Collection[Value]) -> set[Value]:
    allowance = max(CHEAP_BYTES, CHEAP_SHARE * sum(map(_bytes, kept))) if candidates else 0
    ordered = sorted(candidates, key=_bytes)
    totals = itertools.accumulate(map(_bytes, ordered))
    return {value for value, total in zip(ordered, totals, strict=True) if total <= allowance}


def _without_unsafe_replays(
    needs: Needs,
    stops: set[Value],
    replayable: Mapping[Value, Node],
    roots: Mapping[Value, Value],
    cheap: Collection[Value],
) -> tuple[set[Value], list[Value]]:
    """The cut with more values, and the caller's tensors that replays must read from a copy."""
    stack, seen, copied = [*needs.reads], set(needs.reads), dict[Value, None]()
    while stack:
        if (value := stack.pop()) in stops:
            continue
        node = replayable[value]
        sources = () if node.op == prims.VIEW else ((arg, roots.get(arg, arg)) for arg in node.inputs)
        callers = [(operand, root) for operand, root in sources if root in needs.callers]
        unsafe = [root for operand, root in callers if not _is_safe(node, operand, root, needs, cheap)]
        if unsafe and not must_recompute(node) and _bytes(value) <= sum(map(_bytes, unsafe)):
            stops.add(value)
            continue
        copied |= dict.fromkeys(unsafe)
        stack += [arg for arg in node.inputs if arg not in seen]
        seen.update(node.inputs)
    return stops, [value for value in copied if value in stops]


def _is_safe(node: Node, operand: Value, root: Value, needs: Needs, cheap: Collection[Value]) -> bool:
    """Even a checked tensor may be overwritten before a backward that asks only for other gradients. So a clone is
    honoured, and a broadcast tensor, which is most often a parameter that an optimizer writes, is copied."""
    if root not in needs.checked or node.origin.recompute:
        return root in needs.checked
    is_clone = node.op == prims.COPY and operand.type.holds_alike(node.output.type)
    return (
        not (is_clone or root in cheap)
        and evaluate(root.type).extent * BROADCAST > evaluate(node.results[0].type).numel
    )


def _bytes(value: Value) -> int:
    return evaluate(value.type).extent * value.type.dtype.itemsize


def _reading(stand_ins: Mapping[Value, Value], replayable: Mapping[Value, Node]) -> Mapping[Value, Node]:
    if not stand_ins:
        return replayable
    readers = dict.fromkeys(node for node in replayable.values() if not stand_ins.keys().isdisjoint(node.inputs))
    return {**replayable, **producers(node.with_inputs(lambda v: stand_ins.get(v, v)) for node in readers)}


def _with_reserve(needs: Needs, stops: Collection[Value], recipes: Mapping[Value, Node]) -> list[Value]:
    """What the likeliest variant starts from, and then whatever else the reserve takes."""
    path = path_to(needs.reads, stops, recipes) or []
    saved = dict.fromkeys(value for value in path if value in stops)
    unchecked = set(needs.callers).difference(needs.checked)
    sources, reached = {*path, *needs.checked} - unchecked, set(path)
    stack = [*reversed(needs.reserve)]
    while stack:
        if (value := stack.pop()) in reached:
            continue
        if (found := path_to([value], sources, recipes)) is not None:
            saved |= dict.fromkeys(source for source in found if source in needs.checked and source not in reached)
            reached.update(found)
        elif value in recipes and must_recompute(recipes[value]):
            stack += recipes[value].inputs
        else:
            saved[value] = None
        reached.add(value)
        sources.update(source for source in found or [value] if source not in unchecked)
    return [*saved]
