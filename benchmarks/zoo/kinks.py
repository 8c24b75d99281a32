"""Eager runs in which ReLUs go the other way, as rounding can make them where an input is next to zero."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

NEAR_ZERO = 1e-5  # of the root mean square of a ReLU's input
MAX_RUNS = 150
RELUS = torch.ops.aten.relu.default, torch.ops.aten.relu_.default

Place = tuple[int, ...]  # the number of a call, and then an element's index


class _Relus(TorchDispatchMode):
    def __init__(self, flipped: list[Place]) -> None:
        super().__init__()
        self.flipped, self.calls = flipped, 0
        self.near_zero = defaultdict[float, list[Place]](list)  # by value, since several layers may compute one number

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in RELUS:
            return op(*args, **kwargs or {})
        x = args[0] if op is RELUS[1] else args[0].clone()
        for index in ((x != 0) & (x.abs() < NEAR_ZERO * x.square().mean().sqrt())).nonzero().tolist():
            self.near_zero[float(x[*index])].append((self.calls, *index))
        for index in (place[1:] for place in self.flipped if place[0] == self.calls):
            x[index] = -x[index]
        self.calls += 1
        return op(x)


def ever_nearer(run: Callable[[], Any], distance: Callable[[Any], float]) -> Iterator[tuple[int, Any]]:
    """Tries each flip, and keeps those that lessen the distance. Gives their count, and what `run` then gives."""
    with _Relus([]) as survey:
        least, kept = distance(run()), list[Place]()
    for value in sorted(survey.near_zero, key=abs)[:MAX_RUNS]:
        with _Relus(flipped := kept + survey.near_zero[value]):
            result = run()
        if distance(result) < least:
            least, kept = distance(result), flipped
            yield len(kept), result
