"""torch's control flow operators, above autograd, since their own derivatives call AOTAutograd.

They become `prim.scan` or `prim.while_loop` where they can. Otherwise they are plain Python. Called between
compiled pieces, that runs each body as a compiled function. Called inside a trace, it unrolls, and each decision
becomes an assumption about the data.
"""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture import branches
from foregrad.capture.scan import scan, unrolled
from foregrad.capture.tracer import active_tracer
from foregrad.torch_compat.detours import ASSOCIATIVE_SCAN

Body = Callable[..., Any]


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    structures = []

    def flat(branch: Body) -> list[Tensor]:
        results, structure = torch_compat.tree_flatten(branch(*operands))
        structures.append(structure)
        return results

    tracer, sides = active_tracer(), [functools.partial(flat, branch) for branch in (if_true, if_false)]
    if tracer and (results := branches.cond(tracer, predicate, sides)) and structures[0] == structures[1]:
        return torch_compat.tree_unflatten(results, structures[0])
    return (if_true if _is_true(predicate) else if_false)(*operands)


def _while_loop(goes_on: Body, body: Body, carried: Sequence[Any], fixed: Sequence[Any], **options: Any) -> Any:
    def holds(carries: Sequence[Tensor]) -> Any:
        return torch_compat.tree_flatten(goes_on(*carries, *fixed))[0][0]

    def advance(carries: Sequence[Tensor]) -> list[Tensor]:
        return torch_compat.tree_flatten(body(*carries, *fixed))[0]

    if (tracer := active_tracer()) and (results := branches.while_loop(tracer, holds, advance, carried)):
        return tuple(results)
    results = None
    while _is_true(goes_on(*carried, *fixed)):
        carried, _ = torch_compat.tree_flatten(results := body(*carried, *fixed))
    return tuple(item.clone() if isinstance(item, Tensor) else item for item in carried) if results is None else results


def _scan(
    body: Body, carried: Sequence[Tensor], sequences: Sequence[Tensor], additional_inputs: Sequence[Any], **options: Any
) -> Any:
    count, latest = len(carried), list[Any]()

    def step(carries: Sequence[Tensor], elements: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results, structure = torch_compat.tree_flatten(body(*carries, *elements, *additional_inputs))
        latest[:] = structure, [result is not None for result in results[count:]]
        return results[:count], [result for result in results[count:] if result is not None]

    tracer = active_tracer()
    carried, _, results = (tracer and scan(tracer, step, carried, sequences)) or unrolled(step, carried, sequences)
    stacked = (result.contiguous() for result in results)
    structure, are_present = latest
    return torch_compat.tree_unflatten([*carried, *(next(stacked) if has else None for has in are_present)], structure)


def generic_associative_scan(
    original: Body, operator: Body, leaves: Sequence[Tensor], dim: int = 0, additional_inputs: Sequence[Any] = ()
) -> Any:
    """In order, which takes the least work. `operator` takes and gives runs of elements."""

    def step(carries: Sequence[Tensor], elements: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        runs = operator(*(item[None] for item in (*carries, *elements)), *additional_inputs)
        return (new := [run[0] for run in runs]), new if tracer and tracer.checkpoints_time else []

    tracer = None if dim else active_tracer()
    if tracer and (done := scan(tracer, step, [item[0] for item in leaves], [item[1:] for item in leaves])):
        if done.results:
            return [torch.cat([item[:1], rest]) for item, rest in zip(leaves, done.results, strict=True)]
        return [history.clone() for history in done.histories]
    return original(operator, leaves, dim, additional_inputs)


def _associative_scan(operator: Body, leaves: Sequence[Tensor], additional_inputs: Sequence[Any]) -> Any:
    """Its operator is pointwise, and so takes runs of elements too."""
    return pkgutil.resolve_name(ASSOCIATIVE_SCAN)(operator, leaves, 0, additional_inputs)


def _is_true(predicate: Any) -> bool:
    (predicate,), _ = torch_compat.tree_flatten(predicate)
    return bool(predicate.item() if isinstance(predicate, Tensor) else predicate)


CONTROL_FLOW: dict[str, Body] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "associative_scan": _associative_scan,
    "map_impl": lambda body, sequences, additional_inputs, **options: _scan(body, (), sequences, additional_inputs),
}
SCANS = frozenset({"scan", "associative_scan", "map_impl"})
