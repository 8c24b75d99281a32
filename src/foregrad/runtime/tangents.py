"""Reduces unusual tangents to plain tensors and wrappers of them, which is all that a backward's kernels take."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from foregrad import torch_compat
from foregrad.capture.inputs import Edge, is_dual, is_plain
from foregrad.capture.subclasses import WrapperType, parts_of, put_together, shell_of
from foregrad.torch_compat import levels

Gradients = dict[Edge, Tensor]
Run = Callable[[Gradients], Gradients]


def through_transforms(tangents: Gradients, run: Run) -> Gradients:
    """A backward under `create_graph` inside `torch.func`, whose levels our autograd nodes know nothing of.

    It must be linear in the tangents. Then it is its own forward derivative, and has the same reverse one everywhere.
    """
    tangents = {edge: levels.without_dead_wrapper(tangent) for edge, tangent in tangents.items()}
    if not levels.in_differentiating_transform():
        again = functools.partial(through_transforms, run=run)
        is_batched = torch_compat.in_func_transform()
        return (is_batched and _example_by_example(tangents, again)) or run(tangents)
    with torch_compat.outside_transforms():
        point = {
            edge: torch.zeros(tangent.shape, dtype=tangent.dtype, device=tangent.device, requires_grad=True)
            for edge, tangent in tangents.items()
        }
        at_point = run(point)

    def backward(given: Sequence[Tensor]) -> list[Tensor]:
        gradients = through_transforms(dict(zip(tangents, given, strict=True)), run)
        return [gradients[edge] for edge in at_point]

    def transposed(cotangents: Sequence[Tensor]) -> Sequence[Tensor | None]:
        pairs = [pair for pair in zip(at_point.values(), cotangents, strict=True) if pair[0].requires_grad]
        if not pairs:
            return [None] * len(point)
        results, given = zip(*pairs, strict=True)
        return torch.autograd.grad(results, [*point.values()], given, True, torch.is_grad_enabled(), allow_unused=True)

    results = levels.call_one_level_down(backward, transposed, [*tangents.values()]) if at_point else ()
    return dict(zip(at_point, results, strict=True))


def with_plain_tangents(tangents: Gradients, run: Run, interpret: Run) -> Gradients:
    """`interpret` takes those that cannot be reduced."""
    if any(map(torch_compat.is_transformed, tangents.values())):
        again = functools.partial(with_plain_tangents, run=run, interpret=interpret)
        return _example_by_example(tangents, again) or interpret(tangents)
    if torch.is_grad_enabled() and any(map(is_dual, tangents.values())):
        return _with_duals(tangents, run, interpret)
    tangents = {edge: _plain(tangent) for edge, tangent in tangents.items()}
    return run(tangents) if all(map(is_plain, tangents.values())) else interpret(tangents)


def rewrapped(types: Sequence[WrapperType | None], parts: list[Tensor], tangents: Iterable[Tensor]) -> list[Tensor]:
    """The same parts give the same wrapper, since autograd takes over the memory of a gradient that it holds once."""
    built = {(shell_of(tangent), *map(id, parts_of(tangent))): tangent for tangent in tangents}
    remaining, gradients = iter(parts), []
    for type in types:
        held, shell = [*itertools.islice(remaining, len(type.parts) if type else 1)], type.shell if type else None
        gradients.append(built.setdefault((shell, *map(id, held)), put_together(shell, iter(held))))
    return gradients


def _plain(tangent: Tensor) -> Tensor:
    if type(tangent).__torch_dispatch__ is Tensor.__torch_dispatch__:
        tangent = tangent.to_dense().resolve_conj().resolve_neg()
        tangent = tangent if type(tangent) is Tensor else tangent.as_subclass(Tensor)
        tangent = tangent.clone() if torch_compat.is_zero_tensor(tangent) else tangent
    return tangent


def _with_duals(tangents: Gradients, run: Run, interpret: Run) -> Gradients:
    """Our autograd nodes have no forward-mode rule, so the directional derivative is taken in reverse mode."""
    pairs = {edge: forward_ad.unpack_dual(tangent) for edge, tangent in tangents.items()}
    moving, exits = {edge: pair for edge, pair in pairs.items() if pair.tangent is not None}, list[Edge]()

    def backward(*primals: Tensor) -> tuple[Tensor, ...]:
        gradients = with_plain_tangents(tangents | dict(zip(moving, primals, strict=True)), run, interpret)
        exits.extend(gradients)
        return tuple(gradients.values())

    primals, directions = zip(*moving.values(), strict=True)
    results = torch.autograd.functional.jvp(backward, primals, directions, create_graph=True)
    return dict(zip(exits, map(forward_ad.make_dual, *results), strict=True))


def _example_by_example(tangents: Gradients, run: Run) -> Gradients:
    """A backward under vmap runs once for each example in the batch. It gives nothing inside another transform."""
    with torch_compat.outside_vmap(list(tangents.values())) as outside:
        if outside is None:
            return {}
        batches, rebatch = outside
        size = max(len(batch) for batch in batches)
        rows = zip(*(batch.expand(size, *batch.shape[1:]) for batch in batches), strict=True)
        examples = [run(dict(zip(tangents, row, strict=True))) for row in rows]
        stacked = {edge: torch.stack([example[edge] for example in examples]) for edge in examples[0]}
    return {edge: rebatch(gradient) for edge, gradient in stacked.items()}
