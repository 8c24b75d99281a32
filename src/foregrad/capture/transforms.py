"""A call inside `vmap`, `jvp` or a level of `forward_ad`, and inside one `grad` or `vjp`.

Each tensor is taken apart into plain ones. The trace puts their placeholders together again inside transforms of its
own, so the program has the batched operators and the tangents. The `grad` is left out: what it tracks becomes a leaf
with a row for each example, and the ordinary backward gives its gradients (runtime/transforms.py).
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from foregrad import torch_compat
from foregrad.capture.inputs import edge_of, is_traced
from foregrad.capture.regions import is_leaf, walk
from foregrad.torch_compat import levels
from foregrad.torch_compat.levels import DUAL, GRAD, JVP, VMAP, Level

if TYPE_CHECKING:
    from foregrad.capture.tracer import Tracer

# What the innermost level has done to a tensor, and then the forms of what is inside: its batch's dimension, whether
# it has a tangent, or if it is tracked, a tuple of the form that it had (False if only autograd tracks it). A plain
# tensor's is empty.
Form = tuple[Any, ...]
_TENSOR: Any = Tensor
_REMEDY = "Compile the transformed function instead."


def why_not_compiled(stack: Sequence[Level]) -> str | None:
    kinds = [level.kind for level in stack]
    below = kinds[: len(kinds) - kinds[::-1].index(GRAD) - 1] if GRAD in kinds else []
    if {*kinds} <= {DUAL, VMAP, GRAD, JVP} and {*below} <= {VMAP}:
        return None
    return "is called inside nested derivatives of torch.func, or inside functionalize."


class Stack:
    """The transforms that are active now."""

    def __init__(self) -> None:
        self.levels, self.layers = levels.current_levels(), levels.current_layers()
        self.first = len(self.layers) - len(self.levels) + 1  # the number of the outermost level
        self.grad = next((at + self.first for at, level in enumerate(self.levels) if level.kind == GRAD), 0)
        self.tracked: list[tuple[Tensor, Tensor]] = []  # each with its leaf
        self.parts: dict[int, tuple[Tensor, Form, list[Tensor]]] = {}  # by the identity of the whole

    def level(self, number: int) -> Level:
        return self.levels[number - self.first]

    def at(self, number: int) -> contextlib.AbstractContextManager[None]:
        return levels.with_layers(self.layers[:number])

    @property
    def has_gradients_below(self) -> bool:
        return not self.grad or self.level(self.grad).has_gradients_below

    def split(self, tensor: Tensor) -> tuple[Form, list[Tensor]]:
        if id(tensor) not in self.parts:
            parts: list[Tensor] = []
            self.parts[id(tensor)] = tensor, self._split(tensor, len(self.layers), parts), parts
        return self.parts[id(tensor)][1:]

    def _split(self, tensor: Tensor, number: int, parts: list[Tensor]) -> Form:
        tensor = levels.without_dead_wrapper(tensor)
        if number < self.first:
            parts.append(tensor if self.has_gradients_below or not tensor.requires_grad else self._detached(tensor))
            return ()
        kind, is_wrapped, mark = self.level(number).kind, levels.number_of(tensor) == number, None
        inside = [tensor]
        if kind == VMAP:
            inside[0], mark = levels.unbatched(tensor, number)
        elif kind == GRAD:
            inside = [levels.unwrapped(tensor, number)]
            mark = False if tensor.requires_grad else None
            if is_wrapped and tensor.requires_grad:
                parts.append(leaf := self.leaf_for(inside[0]))
                self.tracked.append((tensor, leaf))
                return (self._split(inside[0], number - 1, []),), self.all_batched
        elif kind == DUAL or is_wrapped:
            with self.at(number):
                primal, tangent = forward_ad.unpack_dual(tensor)
            inside = [tensor] if tangent is None else [primal, tangent]
            inside = inside if kind == DUAL else [levels.unwrapped(item, number) for item in inside]
        return mark, *[self._split(item, number - 1, parts) for item in inside]

    def _detached(self, tensor: Tensor) -> Tensor:
        with self.at(0):
            return tensor.detach()

    @property
    def all_batched(self) -> Form:
        """Of a tensor below the `grad`, with each vmap's batch first."""
        form: Form = ()
        for _ in range(self.grad - 1):
            form = 0, form
        return form

    def in_rows(self, tensor: Tensor, count: int) -> Tensor:
        """A plain tensor with a leading dimension for each of the outermost levels, which are all vmaps."""
        for number in range(count, 0, -1):
            with self.at(number - 1):
                tensor = levels.batch_first(tensor, number, self.level(number).size, 0)
        return tensor

    def leaf_for(self, tensor: Tensor) -> Tensor:
        with torch.set_grad_enabled(self.has_gradients_below):
            rows = self.in_rows(tensor, self.grad - 1)
            with self.at(0):
                is_linked = rows.requires_grad and self.has_gradients_below
                return rows.view_as(rows) if is_linked else rows.detach().requires_grad_()

    def join(self, form: Form, parts: Iterator[Tensor], number: int | None = None) -> Tensor:
        """What a `grad` tracks must be in `parts` as it is at that level."""
        number = len(self.layers) if number is None else number
        if number < self.first or (number == self.grad and form[0]):
            return next(parts)
        kind, (mark, *forms) = self.level(number).kind, form
        primal, *tangent = (self.join(inner, parts, number - 1) for inner in forms)
        if kind == VMAP:
            return primal if mark is None else levels.batched(primal, mark, number)
        if kind != DUAL:
            primal, *tangent = (levels.wrapped(item, number) for item in (primal, *tangent))
        with self.at(number), levels.with_forward_gradients():
            return forward_ad.make_dual(primal, tangent[0]) if tangent else primal


def _without_level(form: Form, depth: int) -> Form:
    return form[1] if depth == 0 else (form[0], *(_without_level(inner, depth - 1) for inner in form[1:]))


class Transforms:
    """Those of one trace."""

    def __init__(self, tracer: Tracer, outer: Stack) -> None:
        self.tracer, self.outer = tracer, outer
        self.depth = len(outer.layers) - outer.grad  # of the `grad`, from the innermost level
        self.lifted: dict[int, tuple[Tensor, Tensor]] = {}  # each real tensor, and what stands for it
        self.is_callers: Callable[[Tensor], bool] = lambda tensor: False  # of a wrapper that was made before the call
        self.results: list[Form] = []

    def run(self, function: Callable[[list[Tensor]], Sequence[Tensor]], arguments: Sequence[Tensor]) -> list[Tensor]:
        with contextlib.ExitStack() as entered:
            for level in (level for level in self.outer.levels if level.kind in (VMAP, JVP)):
                entered.enter_context(levels.entered(level))
            self.inner = Stack()
            results = function([*map(self.lift, arguments)])
            results = [self.lift(tensor) if self.is_real(tensor) else tensor for tensor in results]
            for real, lifted in self.lifted.values():
                if self.inner.split(lifted)[0] != self._inner_form(real):
                    raise self.tracer.refuse("gives one of its inputs a tangent.")
            parts = [part for result in results for part in self._parts_of_result(result)]
        has_duals = not self.outer.first and any(len(self.outer.split(real)[1]) > 1 for real, _ in self.lifted.values())
        if has_duals and any(part.requires_grad for part in parts):  # whose backward would have to give tangents too
            problem = "is given a dual tensor, and has results that require grad."
            raise self.tracer.refuse(problem, "Call it under no_grad, or use torch.func.jvp.")
        if self.outer.grad:
            self._check_results([part for part in parts if part.requires_grad])
        return parts

    def _check_results(self, parts: Sequence[Tensor]) -> None:
        """Each will get a history of its own, and a row for each example."""
        tracer = self.tracer
        storages = {*map(tracer.memory.storage, parts)}
        if len(storages) < len(parts) or not storages.isdisjoint(tracer.input_at):
            raise tracer.refuse("returns an input or two views of one tensor, inside a derivative.", _REMEDY)
        for number in range(1, self.outer.grad):
            reals = (real for real, _ in self.lifted.values() if self._is_batched(self.outer.split(real)[0], number))
            given = (tracer.lift(part) for real in reals for part in self.outer.split(real)[1])
            varying = {tracer.input_of(part).value for part in given}  # type: ignore[union-attr]
            for node in tracer.memory.nodes:
                varying.update(node.results if not varying.isdisjoint(node.inputs) else ())
            if not varying.issuperset(storage.root for storage in storages):
                raise tracer.refuse(
                    "returns a tensor that is the same for all examples, inside vmap and grad.", _REMEDY
                )

    def _is_batched(self, form: Form, number: int) -> bool:
        """In eager, by a vmap below the `grad`."""
        for at in range(len(self.outer.layers), number, -1):
            form = form[0][0] if at == self.outer.grad and form[0] else form[1]
        return form[0] is not None

    def intercept(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """What would show that the `grad` is left out. NotImplemented for all else."""
        if not self.outer.grad:
            return NotImplemented
        if function in (_TENSOR.grad_fn.__get__, _TENSOR.is_leaf.__get__):
            raise self.tracer.refuse("asks for a tensor's history inside torch.func.grad.", _REMEDY)
        if function == _TENSOR.requires_grad.__get__:
            for real, lifted in self.lifted.values():
                if args[0] is real or args[0] is lifted:
                    with torch_compat.no_function_modes():
                        return real.requires_grad
            is_wrapped_later = levels.number_of(args[0]) >= self.outer.grad
            return not is_wrapped_later and self._is_tracked(levels.innermost(args[0]))
        if function is torch.nn.functional.embedding and (padding := kwargs.get("padding_idx")) is not None:
            # With a row for each example, torch's rule would leave out only the first one's padding.
            options: Any = kwargs | {"padding_idx": None}
            rows = function(*args, **options)
            return torch.where((args[0] == padding % len(args[1]))[..., None], rows.detach(), rows)
        return NotImplemented

    def _is_tracked(self, tensor: Tensor) -> bool:
        with torch_compat.no_function_modes(), self.inner.at(0):
            leaves = {
                edge_of(self.tracer.lift(leaf)) for _, leaf in self.outer.tracked if id(leaf) in self.tracer.lifted
            }
            start = edge_of(tensor)
            ends = walk([start], lambda edge: edge in leaves or is_leaf(edge))[1] if start else ()
            return not leaves.isdisjoint(ends)

    def is_real(self, tensor: Tensor) -> bool:
        if is_traced(levels.innermost(tensor)):
            return False
        return not torch_compat.is_transformed(tensor) or id(tensor) in self.lifted or self.is_callers(tensor)

    def lift(self, real: Tensor) -> Tensor:
        if id(real) not in self.lifted:
            with torch_compat.no_dispatch_modes(), torch_compat.no_function_modes():
                parts = self.outer.split(real)[1]
            placeholders = map(self.tracer.lift, parts)
            with torch_compat.no_function_modes():
                self.lifted[id(real)] = real, self.inner.join(self._inner_form(real), placeholders)
        return self.lifted[id(real)][1]

    def _inner_form(self, real: Tensor) -> Form:
        form = self.outer.split(real)[0]
        return _without_level(form, self.depth) if self.outer.grad else form

    def _parts_of_result(self, result: Tensor) -> list[Tensor]:
        """One that needs a gradient gets a row for each example, as its leaves have."""
        parts, count = list[Tensor](), self.outer.grad - 1

        def split(form: Form, remaining: Iterator[Tensor], depth: int) -> Form:
            if depth:
                return form[0], *(split(inner, remaining, depth - 1) for inner in form[1:])
            if not (part := next(remaining)).requires_grad:
                parts.append(part)
                return None, form
            parts.append(self.inner.in_rows(self.inner.join(form, iter([part]), count), count))
            return True, self.outer.all_batched

        form, inside = self.inner.split(result)
        self.results.append(split(form, iter(inside), self.depth) if self.outer.grad else form)
        return parts if self.outer.grad else inside

    def wholes(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """The real tensors that these are parts of, in their order."""
        owners: dict[int, list[Tensor]] = {}
        for real, _ in self.lifted.values():
            for part in self.outer.split(real)[1]:
                owners.setdefault(id(part), []).append(real)
        return [*{id(real): real for part in parts for real in owners.get(id(part), [part])}.values()]
