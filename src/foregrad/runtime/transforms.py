"""Calls a variant that was traced inside transforms (capture/transforms.py), and links it to their `grad` or `vjp`."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad.capture.transforms import Form, Stack
from foregrad.errors import Unsupported
from foregrad.runtime.guards import Guard
from foregrad.runtime.wrappers import Flat
from foregrad.torch_compat import levels

Tensors = Sequence[Any]
_TOO_DEEP = (
    "A compiled function inside torch.func.grad was given a cotangent from a transform within that.\n"
    "Compile the transformed function instead."
)


def parts_of_all(stack: Stack, tensors: Sequence[Tensor]) -> tuple[list[Form], list[Tensor]]:
    pairs = [*map(stack.split, tensors)]
    return [form for form, _ in pairs], [part for _, parts in pairs for part in parts]


def guard_inside_transforms(guard: Guard, forms: Sequence[Form]) -> Guard:
    def admits(tensors: Sequence[Tensor]) -> bool:
        found, parts = parts_of_all(stack := Stack(), tensors)
        with stack.at(0):
            return found == forms and guard.admits(parts)

    outer: Any = copy.copy(guard)
    outer.admits, outer.objection = admits, lambda _: "a tensor changed, or what the transforms do with it"
    return outer


def run_inside_transforms(compiled: Flat, forms: Sequence[Form]) -> Flat:
    """`forms` are those of the results."""

    def run(tensors: list[Tensor]) -> list[Tensor]:
        _, parts = parts_of_all(stack := Stack(), tensors)
        leaves = {id(leaf) for _, leaf in stack.tracked}
        is_nested = any(part.requires_grad and (id(part) not in leaves or not part.is_leaf) for part in parts)
        with stack.at(0):
            results = compiled(parts)
        marks = [mark for form in forms for mark in _marks(form, len(stack.layers) - stack.grad)] if stack.grad else ()
        if chosen := [at for at, mark in enumerate(marks) if mark]:
            plain = [results[at] for at in chosen]
            for at, linked in zip(chosen, _linked(stack, stack.tracked, plain, lambda: plain, is_nested), strict=True):
                results[at] = linked
        remaining = iter(results)
        return [stack.join(form, remaining) for form in forms]

    return run


def _marks(form: Form, depth: int) -> Iterator[Any]:
    if depth == 0:
        yield form[0]
    for inner in form[1:] if depth else ():
        yield from _marks(inner, depth - 1)


def _linked(
    stack: Stack, tracked: Sequence[Any], values: Tensors, differentiable: Callable[[], Tensors], is_nested: bool
) -> Tensors:
    """The values at the level of the `grad`, with a history there. `differentiable` gives them with their history in
    the leaves. If `is_nested`, autograd itself needs that too."""
    leaves = [leaf for _, leaf in tracked]

    class Compiled(levels.OneLevelFunction):
        @staticmethod
        def forward(ctx: Any, *_: Tensor) -> Any:
            ctx.set_materialize_grads(False)
            with stack.at(0), torch.set_grad_enabled(is_nested):
                plain = [value.view_as(value) if is_nested else value.detach() for value in values]
            return tuple(levels.wrapped(_batched(item, stack.grad - 1), stack.grad) for item in plain)

        @staticmethod
        def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
            given = [(at, levels.without_dead_wrapper(item)) for at, item in enumerate(cotangents) if item is not None]
            roots = [(root, item) for at, item in given if (root := differentiable()[at]).requires_grad]
            return tuple(_gradients(stack, tracked, roots, is_nested) if roots else [None] * len(leaves))

    with stack.at(stack.grad), torch.enable_grad(), levels.allowing_one_level_functions():
        return Compiled.apply(*(tensor for tensor, _ in tracked))


def _batched(rows: Tensor, count: int) -> Tensor:
    for number in range(1, count + 1):
        rows = levels.batched(rows, 0, number)
    return rows


def _gradients(stack: Stack, tracked: Sequence[Any], roots: Sequence[Any], is_nested: bool) -> Tensors:
    """`roots` has pairs of a plain result and its cotangent."""
    now, outputs, cotangents = Stack(), *zip(*roots, strict=True)
    leaves, below, kinds = [leaf for _, leaf in tracked], stack.grad - 1, [level.kind for level in now.levels]

    def differentiate(seeds: Tensors, create_graph: bool) -> Tensors:
        with torch.set_grad_enabled(create_graph):
            return torch.autograd.grad(outputs, leaves, seeds, True, create_graph, allow_unused=True)

    is_alive = levels.number_of(tracked[0][0]) == stack.grad
    if is_alive and len(now.layers) == stack.grad:
        return _at_same_level(stack, tracked, cotangents, differentiate, is_nested)
    if {*kinds} - {levels.VMAP}:  # whose cotangents the compiled backward takes as they are
        if below or is_alive:
            raise Unsupported(_TOO_DEEP)
        return differentiate(cotangents, True)
    rows = [now.in_rows(cotangent, len(kinds)) for cotangent in cotangents]
    is_nested = torch.is_grad_enabled() and (is_nested or any(row.requires_grad for row in rows))
    sizes = [level.size for level in now.levels[below:]]  # of vmaps that began later, as `jacrev`'s does
    with now.at(0):
        places: Any = ((*[slice(None)] * below, *place) for place in itertools.product(*map(range, sizes)))
        columns = zip(*(differentiate([row[place] for row in rows], is_nested) for place in places), strict=True)
        found = [
            None if parts[0] is None else torch.stack(parts, below).unflatten(below, sizes) if sizes else parts[0]
            for parts in columns
        ]
    return [None if item is None else _batched(item, len(kinds)) for item in found]


def _at_same_level(
    stack: Stack, tracked: Sequence[Any], cotangents: Tensors, differentiate: Callable[..., Tensors], is_nested: bool
) -> Tensors:
    """`grad` always asks for a differentiable backward, but seldom uses it. So that is compiled only if it does."""
    seeds = [stack.leaf_for(levels.unwrapped(cotangent, stack.grad)) for cotangent in cotangents]
    is_nested = is_nested or not all(seed.is_leaf for seed in seeds)
    with stack.at(0):
        found = differentiate(seeds, is_nested)
    present = [at for at, gradient in enumerate(found) if gradient is not None]

    @functools.cache
    def again() -> Tensors:
        with stack.at(0):
            gradients = found if is_nested else differentiate(seeds, True)
        return [gradients[at] for at in present]

    sources = [*tracked, *(pair for pair in zip(cotangents, seeds, strict=True) if pair[0].requires_grad)]
    linked = _linked(stack, sources, [found[at] for at in present], again, is_nested) if present else ()
    return [*map(dict(zip(present, linked, strict=True)).get, range(len(found)))]
