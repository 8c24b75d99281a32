"""The Python state that lies nearest to a function, so that it can be run several times from the same start."""

import functools
import random
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn

from foregrad import torch_compat
from foregrad.state.kinds import ABSENT
from foregrad.state.places import ITEM, Place
from foregrad.state.reads import cell_place


class Surroundings:
    """Its closure and globals, the attributes of the modules that it holds, and Python's and NumPy's generators."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.modules: dict[int, nn.Module] = {}
        self.variables: list[tuple[str, Place, Any]] = []  # with what each holds
        for root in roots:
            self._add(root)
        tables = (table for module in self.modules.values() for table in torch_compat.tensor_tables(module))
        self.tables = [(table, dict(table)) for table in tables]
        self.generators = random.getstate(), np.random.get_state()

    def _add(self, item: Any) -> None:
        if isinstance(item, nn.Module):
            self.modules |= {id(module): module for module in item.modules()}
        elif isinstance(item, functools.partial):
            for part in (item.func, *item.args, *item.keywords.values()):
                self._add(part)
        elif hasattr(item, "__func__"):
            self._add(item.__self__)
            self._add(item.__func__)
        elif isinstance(item, FunctionType):
            code, scope = item.__code__, item.__globals__
            places = [*zip(code.co_freevars, map(cell_place, item.__closure__ or ()), strict=True)]
            for name, place in places + [(name, Place(ITEM, scope, name)) for name in code.co_names if name in scope]:
                self.variables.append((name, place, value := place.get()))
                if isinstance(value, nn.Module):
                    self._add(value)

    def restore(self) -> None:
        places = [(place, old) for _, place, old in self.variables]
        places += [(Place(ITEM, now, key), old.get(key, ABSENT)) for now, old in self.tables for key in {**old, **now}]
        for place, old in places:
            if place.get() is not old:
                place.put(old)
        random.setstate(self.generators[0])
        np.random.set_state(self.generators[1])

    def names(self) -> dict[Tensor, str]:
        held = [(name, value) for name, _, value in self.variables] + [
            entry for _, old in self.tables for entry in old.items()
        ]
        names = {value: name for name, value in held if isinstance(value, Tensor)}
        for module in reversed(self.modules.values()):  # the outermost has the last word
            names |= {tensor: name for name, tensor in (*module.named_parameters(), *module.named_buffers())}
        return names
