"""torch's control flow operators as plain Python above autograd, since their own derivatives call AOTAutograd.

Called between compiled pieces, these run each body as a compiled function. Called inside a trace, they unroll, and each
decision becomes an assumption about the data.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat

Body = Callable[..., Any]


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    return (if_true if _is_true(predicate) else if_false)(*operands)


def _while_loop(goes_on: Body, body: Body, carried: Sequence[Any], fixed: Sequence[Any], **options: Any) -> Any:
    results = None
    while _is_true(goes_on(*carried, *fixed)):
        carried, _ = torch_compat.tree_flatten(results := body(*carried, *fixed))
    return tuple(item.clone() if isinstance(item, Tensor) else item for item in carried) if results is None else results


def _scan(body: Body, carried: Sequence[Tensor], sequences: Sequence[Tensor], additional_inputs: Sequence[Any]) -> Any:
    rows, count = [], len(carried)
    for elements in zip(*(sequence.unbind() for sequence in sequences), strict=True):
        results, structure = torch_compat.tree_flatten(body(*carried, *elements, *additional_inputs))
        carried = results[:count]
        rows.append(results[count:])
    stacked = [None if column[0] is None else torch.stack(column) for column in zip(*rows, strict=True)]
    return torch_compat.tree_unflatten([*carried, *stacked], structure)


def _is_true(predicate: Any) -> bool:
    (predicate,), _ = torch_compat.tree_flatten(predicate)
    return bool(predicate.item() if isinstance(predicate, Tensor) else predicate)


CONTROL_FLOW: dict[str, Body] = {"cond": _cond, "while_loop": _while_loop, "scan": _scan}
