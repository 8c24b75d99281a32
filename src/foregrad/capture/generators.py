"""Seeding, and generators other than the default ones.

Such a generator's state is a tensor, which each RNG op that is given the generator overwrites. So those are pure.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture import rng, special
from foregrad.capture.numbers import undisguised
from foregrad.capture.rng import SEED, state_type
from foregrad.device_types import default_generators, device_type
from foregrad.ir.graph import Node, Origin, Phase
from foregrad.symbolic import from_torch

if TYPE_CHECKING:
    from foregrad.capture.tracer import Tracer

_library = torch.library.Library("_foregrad", "FRAGMENT")
_library.define("manual_seed(SymInt seed) -> ()")
_library.define("seeded_state(SymInt seed) -> Tensor")
_library.impl("manual_seed", lambda seed: torch.manual_seed(seed) and None, "CompositeExplicitAutograd")
_library.impl("seeded_state", lambda seed: torch.Generator().manual_seed(seed).get_state(), "CompositeExplicitAutograd")


class Generators:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.states: dict[int, tuple[torch.Generator, Tensor]] = {}  # placeholders, by the generator's address
        self.made: dict[int, torch.Generator] = {}  # by the function itself
        # Gives a tensor that each call fills with the state of a generator from outside, and stores back.
        self.fetch: Callable[[torch.Generator], Tensor | None] = lambda generator: None

    def new(self, *args: Any, **kwargs: Any) -> torch.Generator:
        generator = torch.Generator(*args, **kwargs)
        return self.made.setdefault(torch_compat.generator_id(generator), generator)

    def state_of(self, generator: torch.Generator) -> Tensor | None:
        """None for a default one."""
        tracer, key = self.tracer, torch_compat.generator_id(generator)
        if key in map(torch_compat.generator_id, default_generators().values()):
            return None
        if tracer.phase is Phase.BACKWARD or tracer.preview.is_in_body or tracer.for_fx or tracer.transforms:
            raise tracer.refuse(rng.PROBLEM, rng.REMEDY)
        if key not in self.states:
            with torch_compat.no_dispatch_modes():
                real = generator.get_state() if key in self.made else self.fetch(generator)
            if real is None or not device_type(generator.device).is_host:
                raise tracer.refuse(rng.PROBLEM, rng.REMEDY)
            self.states[key] = generator, special.constant(tracer, real) if key in self.made else tracer.lift(real)
        return self.states[key][1]

    def call_method(self, name: str, generator: torch.Generator, *args: Any) -> Any:
        """Of one that is no default."""
        if name not in ("manual_seed", "get_state", "set_state"):
            raise self.tracer.refuse(rng.PROBLEM, rng.REMEDY)
        with torch_compat.no_function_modes():
            state, memory = self.state_of(generator), self.tracer.memory
            assert state is not None
            if name == "get_state":
                return state.clone()
            given = args[0] if name == "set_state" else None
            if given is None:
                seeded = memory.emit("_foregrad.seeded_state.default", (self._number(*args),), state_type("cpu"))
                given = memory.new_tensor(seeded)
            if (given.dtype, given.shape) != (state.dtype, state.shape):
                raise self.tracer.refuse(rng.PROBLEM, rng.REMEDY)
            state.copy_(given)
        return generator

    def seed_defaults(self, seed: Any) -> torch.Generator:
        """In place of `torch.manual_seed`."""
        tracer = self.tracer
        if tracer.for_fx or tracer.preview.is_in_body:
            raise tracer.refuse(rng.PROBLEM, rng.REMEDY)
        phase = Phase.BACKWARD if tracer.is_in_backward else tracer.phase
        if tracer.is_wanted() or not tracer.rng.undisturbed:
            tracer.record(
                Node(SEED, (self._number(seed),), (), Origin(tracer.current_source(), phase), ordered=True), True
            )
        return torch.default_generator

    def _number(self, seed: Any) -> Any:
        seed = undisguised(seed.item() if isinstance(seed, Tensor) else seed)
        seed = from_torch(seed) if isinstance(seed, torch.SymInt) else int(seed)
        if not -(2**63) <= seed < 2**64:
            raise self.tracer.refuse(rng.PROBLEM, rng.REMEDY)
        return (seed + 2**63) % 2**64 - 2**63  # as torch takes a negative one
