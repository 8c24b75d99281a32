"""A program: the Python source that calls a graph's kernels and ATen operators in order, as data that can be stored.

Linked, it is a function that takes a list of inputs and empties it, and drops each tensor after its last use, so memory
is released as the program goes. Call it through `execute`, or `executing`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.backends import loops, reference, support
from foregrad.backends.buckets import Bucket
from foregrad.backends.registry import BACKENDS, backend_named
from foregrad.backends.source import define
from foregrad.ir.sizes import Scope, Values
from foregrad.operators.matmuls import ADDMM, BMM, MM
from foregrad.serial import Decoder, Encoder
from foregrad.tensor_types import allocate, reinterpret

Executable = Callable[[list[Tensor], Values], list[Tensor]]

# These bindings cost a third of a call through torch.ops, and always give a contiguous result.
DIRECT = {MM: torch.mm, ADDMM: torch.addmm, BMM: torch.bmm}
_SCOPE = {
    "Bucket": Bucket,
    "Miss": support.Miss,
    "allocate": allocate,
    "conform": support.conform,
    "duplicate": support.duplicate,
    "enable_grad": torch.enable_grad,
    "finished": support.finished,
    "flatten": support.flatten,
    "get_num_threads": torch.get_num_threads,
    "map_rows": loops.map_rows,
    "primitive": reference.primitive,
    "reinterpret": reinterpret,
    "resized": support.resized,
    "scan": loops.scan,
    "scalar": reference.scalar,
    "view": torch_compat.reinterpret,
    "while_loop": loops.while_loop,
    "with_generator": support.with_generator,
}


@dataclass(frozen=True)
class Program:
    """The mappings give the meaning of the names in `lines`."""

    lines: Sequence[str]
    constants: Mapping[str, Any]
    operators: Mapping[str, tuple[str, bool]]  # a name, and whether a number stands where its schema has a tensor
    parts: Mapping[str, Any]  # for `Backend.link`, by the backend's name. Each lists its `kernels`
    overwritten: Sequence[int]  # the inputs that it stores into, each of which is an output too
    is_replayable: bool  # all its work goes to one GPU, and is the same in every call
    is_all_native: bool  # it calls nothing that autograd or autocast could see
    bodies: Mapping[str, Program]  # of its loops
    fresh: Sequence[int] = ()  # the outputs that are new tensors, and that share memory with no other

    @property
    def with_bodies(self) -> list[Program]:
        return [self, *(nested for body in self.bodies.values() for nested in body.with_bodies)]

    def link(self) -> Executable:
        scope: dict[str, Any] = {**_SCOPE, **self.constants}
        waits = [backend_named(name).link(part, scope) for name, part in self.parts.items()]
        for name, (op, wraps_numbers) in self.operators.items():
            scope[name] = DIRECT.get(op) or torch_compat.lasting_entry_point(op, wraps_numbers)
            for backend in BACKENDS.values():
                scope[name] = backend.stand_in(op, scope[name])
        scope |= {name: body.link() for name, body in self.bodies.items()}
        function = define("program", self.lines, scope)
        for wait in waits:
            wait()
        function.is_all_native, function.fresh = self.is_all_native, self.fresh  # type: ignore[attr-defined]
        return function

    def encoded(self) -> dict[str, Any]:
        constants = {name: Encoder().item(item) for name, item in self.constants.items()}
        return {**vars(self), "constants": constants, "bodies": {k: body.encoded() for k, body in self.bodies.items()}}

    @staticmethod
    def decoded(data: dict[str, Any], scope: Scope) -> Program:
        decode = Decoder(scope).item
        constants = {name: decode(item) for name, item in data["constants"].items()}
        bodies = {name: Program.decoded(body, scope) for name, body in data["bodies"].items()}
        return replace(Program(**data), constants=constants, bodies=bodies)


def executing(program: Executable) -> Executable:
    return program if getattr(program, "is_all_native", False) else functools.partial(execute, program)


def execute(program: Executable, inputs: list[Tensor], sizes: Values) -> list[Tensor]:
    """Runs a program with autograd and autocast off: what they do is in the graph already."""
    if getattr(program, "is_all_native", False):
        return program(inputs, sizes)
    grad_enabled = torch.is_grad_enabled()
    try:
        torch_compat.set_grad_enabled(False)
        with torch_compat.below_autograd():
            if not torch_compat.any_autocast():
                return program(inputs, sizes)
            with torch_compat.no_autocast():
                return program(inputs, sizes)
    finally:
        torch_compat.set_grad_enabled(grad_enabled)
