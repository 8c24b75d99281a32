"""How a program tells of each of its calls. Profiles, `explain` and `check` are built on that."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from foregrad.ir.graph import Graph, Value
from foregrad.ir.schedule import Schedule
from foregrad.ir.sizes import Values

AfterCall = Callable[[int, Mapping[Value, Tensor]], None]  # with its position in the schedule, and what it wrote
Start = Callable[[list[Tensor], Values], AfterCall]  # at the start of each run, with its inputs


class WatchedProgram(NamedTuple):
    traced: Graph  # that it was lowered from
    schedule: Schedule
    sources: Mapping[int, str]  # of the kernel at each position
    lines: Sequence[str]
    devices: Collection[str]


class Watcher:
    """Follows the programs of one plan. They call the usual kernels, one at a time, and are not cached."""

    wants_tensors = False

    def watch(self, program: WatchedProgram) -> Start:
        raise NotImplementedError


Watch = tuple[Watcher, Graph]  # and the traced graph that a program is for
