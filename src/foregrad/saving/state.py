"""The Python state of a saved program: training flags, and the places that it reads tensors from and assigns them to.

All else that the function read is fixed at what it is when the program is saved.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from foregrad import torch_compat
from foregrad.serial import NotSerializable
from foregrad.state.gradients import PlainLeaves
from foregrad.state.guard import Call, Guarded
from foregrad.state.places import ITEM, Place
from foregrad.state.reads import SHARING, Line, Origin


class SavedState:
    makes_result = False

    def __init__(
        self,
        flags: Sequence[tuple[nn.Module, bool | None]],
        sources: Sequence[Place],
        assigned: Sequence[tuple[Place, bool | None]],
        fixed: Sequence[tuple[nn.Module, str]] = (),
        reads_gradients: bool = False,
        names: Mapping[int, str] | None = None,
        vacant: Sequence[Place] = (),
        root: nn.Module | None = None,
    ) -> None:
        """Each module has the training flag that it must have, and each assigned place whether it must hold a tensor
        before. With None, either will do. `fixed` are the attributes whose values are now part of the trace.
        With `reads_gradients` no source may have one. `names` are for sources, by position. No tensor may be in a
        `vacant` place. The hooks of the `root` run around the program."""
        self.reads_gradients, self.names, self.are_plain = reads_gradients, names or {}, PlainLeaves()
        self.flags, self.sources, self.assigned, self.fixed = flags, sources, assigned, fixed
        self.vacant = vacant
        self.tables = [*torch_compat.GLOBAL_HOOK_TABLES]
        for module, _ in flags:
            self.tables += [torch_compat.child_table(module), *torch_compat.hook_tables(module) * (module is not root)]
        self.structure = self._structure()

    def _structure(self) -> list[Any]:
        return [[*table.items()] if table else None for table in self.tables]

    def has_same_structure(self) -> bool:
        return self._structure() == self.structure

    def fetch(self, tensors: list[Tensor], call: Call) -> list[Tensor] | None:
        found = [place.get() for place in self.sources]
        is_valid = (
            all(flag in (None, module.training) for module, flag in self.flags)
            and all(held in (None, isinstance(place.get(), Tensor)) for place, held in self.assigned)
            and all(isinstance(tensor, Tensor) for tensor in found)
            and not any(isinstance(place.get(), Tensor) for place in self.vacant)
            and self.has_same_structure()
            and (not self.reads_gradients or self._have_no_gradients(found))
        )
        call.finish = self._assign if self.assigned else None
        return found if is_valid else None

    def _have_no_gradients(self, found: list[Tensor]) -> bool:
        leaves = [tensor for tensor in found if tensor.requires_grad]
        return all(leaf.grad is None for leaf in leaves) and self.are_plain(*leaves)

    def objection(self, tensors: list[Tensor], call: Call) -> str:
        if self.reads_gradients and not self._have_no_gradients([place.get() for place in self.sources]):
            return "a parameter has a gradient already, or a hook on its accumulation"
        return "a module has another training flag, or other hooks, children or attributes"

    def _assign(self, results: list[Tensor]) -> None:
        for place, _ in reversed(self.assigned):
            place.put(results.pop())


def as_saved(state: Guarded) -> SavedState | None:
    """None if the function would no longer run as it was traced, whichever mode its modules were put in."""
    # Which arguments are the same tensor is checked when it is called, so any different ones will do here.
    arguments = collections.defaultdict[int, Tensor](lambda: torch.empty(0))
    scope: dict[str, Any] = {"tensors": arguments, "call": Call((), {})}

    def place_of(origin: Origin) -> Place:
        return Place(origin.access, eval(origin.holder, scope), eval(origin.key, scope))

    def is_flag(line: Line) -> bool:
        return bool(line.origin) and type(line.expected) is bool and line.path.rpartition(".")[2] == "training"

    if state.effects.is_journaled:
        raise NotSerializable("a clock, an iterator or Python's own random numbers")
    for line in state.failures(scope):
        is_argument = bool(line.defines) and f"{line.defines} := tensors[" in line.text  # it may be of another class
        if not (is_argument or is_flag(line) or line.origin in state.effects.assigned or line.path == SHARING):
            return None
    if state.effects.obstacle:
        raise NotSerializable(state.effects.obstacle)
    lines = {line.origin: line for line in state.lines if line.origin}
    homes = {line.defines: origin for origin, line in lines.items()}
    sources = [
        place_of(homes[name]) if name in homes else Place(ITEM, {"": eval(name, scope)}, "") for name in state.sources
    ]
    assigned = [
        (place_of(origin), _holds_tensor(lines[origin]) if origin in lines else None)
        for origin in state.effects.assigned
    ]
    flags = {id(place_of(origin).holder): line.expected for origin, line in lines.items() if is_flag(line)}
    modules = {id(value): value for value in scope.values() if issubclass(type(value), nn.Module)}.values()
    owners = {id(table): module for module in modules for table in torch_compat.tensor_tables(module)}
    vacant = [place_of(origin) for origin, line in lines.items() if not _holds_tensor(line)]
    owned = ((owners[id(place.holder)], place) for place in vacant if id(place.holder) in owners)
    fixed = [(module, place.key) for module, place in owned if _is_fixed(module, place)]
    rates = [f"({line.defines})" for line in state.lines if line.defines and line.path.endswith("['lr']")]
    names = {
        at: f"lr{n}" for n, rate in enumerate(rates) for at, text in enumerate(state.sources) if text.endswith(rate)
    }
    modes = [(module, flags.get(id(vars(module)))) for module in modules]
    return SavedState(modes, sources, assigned, fixed, state.effects.reads_gradients, names, vacant)


def _is_fixed(module: nn.Module, place: Place) -> bool:
    """Whether the function used the attribute's value, which may be its class's, or found that it has none."""
    if place.key in place.holder:
        return not isinstance(place.get(), Tensor)
    tables = *torch_compat.tensor_tables(module), torch_compat.child_table(module)
    return not (hasattr(nn.Module, place.key) or any(place.key in table for table in tables))


def _holds_tensor(line: Line) -> bool:
    return isinstance(line.expected, type) and issubclass(line.expected, Tensor)
