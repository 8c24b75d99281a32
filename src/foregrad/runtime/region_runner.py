"""Runs a region's backward: finds the variant for its tangents, and routes the gradients.

They reach it as tangents of its outputs. A side channel takes those for an edge inside the region that no tensor
of the caller's stands for: another region's way into shared work, or a saved value under `create_graph`. The sender
depends on the region's token, a hidden output, which makes the engine run the two in order. One token costs
less on every call than a hidden output for each saved value would.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.backends import support
from foregrad.backends.interface import BackwardStreams
from foregrad.backends.program import Executable
from foregrad.capture.inputs import Edge
from foregrad.capture.regions import Region
from foregrad.capture.subclasses import WrapperType, is_wrapper, with_parts
from foregrad.capture.trace import Trace
from foregrad.errors import Unsupported, at_line
from foregrad.ir.sizes import Values, evaluate
from foregrad.runtime import usage, watching
from foregrad.runtime.deferred import DeferredGradient, computed, deferred
from foregrad.runtime.layouts import TangentLayouts, strides_guard
from foregrad.runtime.saved_tensors import SavedTensors, Use
from foregrad.runtime.tangents import Gradients, is_plain, rewrapped, through_transforms, with_plain_tangents
from foregrad.tensor_types import type_of

MAX_VARIANTS = 16  # past this many, tangents are made contiguous and every gradient is computed
Wanted = tuple[bool, ...] | None  # for each of a node's inputs, whether its gradient is needed; None for all
Unpack = Callable[[Use | None], list[Tensor]]
_NOT_DIFFERENTIABLE = (
    "begins a function whose backward was given a tensor of torch.func's grad, vjp or jvp, under create_graph=True. "
    "That is not possible with a custom Function, a hook or an effect in it, or in a saved program.",
    "Leave create_graph out, or call the function without foregrad there.",
)


class Route(NamedTuple):
    carrier: int  # position among the node's inputs
    is_side_channel: bool


class BackwardVariant(NamedTuple):
    run: Executable
    exits: tuple[Edge, ...]
    saved: Sequence[int]  # which of the saved tensors it takes, before the tangents
    applies: Callable[[Values], bool]
    shells: Sequence[WrapperType | None] = ()  # if any gradient is a wrapper, and is returned in parts
    use: Use | None = None  # None if it takes all the saved tensors


class _Shortcut(NamedTuple):
    """For the usual backward, from one loss. On a small model the general way costs more than the kernels do."""

    fits: Callable[[Tensor | None], bool]
    take: Callable[[Sequence[Any]], Sequence[Tensor]]  # the program's inputs, from what is saved and then the tangent
    run: Executable
    route: Callable[[Sequence[Any]], Any]  # the node's results, from the program's and then a None


class VariantSource(Protocol):
    """Where a runner gets the variants that it does not have yet."""

    def compiled(self, seeds: Gradients, exits: set[Edge], sizes: Values) -> BackwardVariant: ...

    def interpreted(self, seeds: Gradients, exits: set[Edge], sizes: Values) -> BackwardVariant:
        """For tangents that no kernel can take."""

    def for_one_use(self) -> VariantSource:
        """One that traces the backward again."""


class RegionRunner:
    def __init__(
        self,
        trace: Trace,
        region: Region,
        saved: SavedTensors,
        tangents: TangentLayouts,
        streams: BackwardStreams | None,
        source: VariantSource,
    ) -> None:
        self.trace, self.region, self.saved, self.tangents = trace, region, saved, tangents
        self.streams, self.source, self.edges = streams, source, saved.edges
        self.routes: dict[Edge, Route] = {}  # filled in as the call is written
        self.carriers = 0
        self.variants: dict[Any, list[BackwardVariant]] = {}
        self.saved_match: Callable[..., bool] = lambda *saved: False
        self.saved_strides_match = strides_guard([value.type for value in saved.values])
        self.shortcut: _Shortcut | None = None
        self.python = trace.tracer and trace.tracer.python
        self.sends = trace.handover if trace.handover and region is trace.handover.sender else None
        self.receives = trace.handover if trace.handover and region is trace.handover.receiver else None

    def backward(self, ctx: Any, tangents: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        if not self.python:
            return self._backward(ctx, tangents)
        with self.python.resuming(ctx.python) as is_as_recorded:
            return (self if is_as_recorded else self._for_one_use())._backward(ctx, tangents)

    def _for_one_use(self) -> RegionRunner:
        """Python state that the backward reads has changed since the forward, so no recorded backward holds."""
        runner = copy.copy(self)
        runner.variants, runner.source = {}, self.source.for_one_use()
        runner.sends = runner.receives = None
        return runner

    def _backward(self, ctx: Any, tangents: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        is_ordinary = not (
            ctx.side_channel or ctx.sizes is not None or self.streams or self.python or torch.is_grad_enabled()
        )
        seeds: Any = {edge: tangent for edge, tangent in zip(self.edges, tangents, strict=False) if tangent is not None}
        for edge, gradient in ctx.side_channel.pop(torch_compat.current_backward_id(), ()) if ctx.side_channel else ():
            seeds[edge] = seeds[edge] + gradient if edge in seeds else gradient
        seeds, wanted = self._received(seeds) if seeds and self.trace.handover else seeds, None
        if not torch_compat.backward_needs_everything():
            wanted = tuple([torch_compat.backward_needs(node) for node, _ in ctx.next_functions])
        nests_in_transform = seeds and torch.is_grad_enabled() and torch_compat.in_func_transform()
        are_plain = all(map(is_plain, seeds.values())) and not nests_in_transform
        if are_plain and self._may_defer(ctx, seeds, wanted):
            gradients = self._deferred(ctx, seeds)
        elif are_plain:
            gradients = self._run(seeds, wanted, functools.partial(self._unpack, ctx, True), ctx.sizes) if seeds else {}
            if is_ordinary and wanted is None and not (self.shortcut or usage.current) and len(seeds) == 1:
                self.shortcut = self._shortcut_for(seeds)
        else:
            gradients = self._run_unusual(ctx, seeds, wanted)
        ctx.places = ctx.places if torch_compat.backward_keeps_graph() else ()
        results: list[Tensor | None] = [None] * (1 + self.carriers)
        for edge, gradient in gradients.items():
            if edge not in self.routes:
                continue
            carrier, is_side_channel = self.routes[edge]
            if not is_side_channel:
                results[1 + carrier] = gradient
            elif receiver := ctx.next_functions[carrier][0]:
                receiver.side_channel.setdefault(torch_compat.current_backward_id(), []).append((edge, gradient))
        return results

    def _may_defer(self, ctx: Any, seeds: Gradients, wanted: Wanted) -> bool:
        """Not if a hook could get the gradient, or `autograd.grad` return it. A dry run's stands for `backward`."""
        if not (self.sends and ctx.hooks == torch_compat.hooks_ever_registered()):
            return False
        is_usual = seeds.keys() == self.trace.backwards[self.sends.receiver].tangents.keys()
        return is_usual and (wanted is None or bool(watching.observer())) and not torch.is_grad_enabled()

    def _deferred(self, ctx: Any, seeds: Gradients) -> Gradients:
        assert self.sends
        (tangent,), saved, sizes, edge = seeds.values(), self._unpack(ctx, True, None), ctx.sizes, self.sends.edge

        def compute() -> Tensor:
            return self._run(seeds, None, lambda _: saved, sizes)[edge]

        return {edge: deferred(evaluate(self.sends.type, sizes), compute, tangent)}

    def _received(self, seeds: Gradients) -> Gradients:
        """The loss's tangent stands for a deferred gradient that comes alone."""
        first, *others = seeds.values()
        if self.receives and isinstance(first, DeferredGradient) and first.real_gradient is None and not others:
            return dict.fromkeys(self.trace.backwards[self.region].tangents, first.tangent)
        return {edge: computed(tangent) for edge, tangent in seeds.items()}

    def _run_unusual(self, ctx: Any, seeds: Gradients, wanted: Wanted) -> Gradients:
        saved: list[Tensor] = []

        def unpack(use: Use | None) -> list[Tensor]:
            with torch_compat.outside_transforms():
                saved[:] = saved or self._unpack(ctx, False, use)
            return saved

        run = functools.partial(self._run, wanted=wanted, unpack=unpack, sizes=ctx.sizes)
        interpret = functools.partial(self._interpret, wanted, unpack, ctx.sizes)
        plainly = functools.partial(with_plain_tangents, run=run, interpret=interpret)
        if not any(map(torch_compat.is_transformed, seeds.values())):
            with torch_compat.outside_transforms():
                return plainly(seeds)
        return through_transforms(seeds, plainly) if torch.is_grad_enabled() and self._is_linear() else plainly(seeds)

    def _is_linear(self) -> bool:
        """In its tangents, and with no effect, as ATen's derivatives are. A file does not say whose its nodes were."""
        tracer, first = self.trace.tracer, self.trace.backwards.get(self.region)
        if not tracer or tracer.has_hooks or any(map(torch_compat.is_custom_node, self.region.nodes)):
            return False
        return not (first and (first.written or any(node.ordered for node in first.graph.nodes)))

    def _interpret(self, wanted: Wanted, unpack: Unpack, sizes: Values, seeds: Gradients) -> Gradients:
        need_grad = torch.is_grad_enabled() and tuple([tangent.requires_grad for tangent in seeds.values()])
        if need_grad and any(map(torch_compat.is_transformed, seeds.values())):
            raise Unsupported(at_line(self.trace.first_line, *_NOT_DIFFERENTIABLE))
        known = self.variants.setdefault(("interpreted", need_grad, wanted, *seeds), [])
        if not (variant := next((other for other in known if other.applies(sizes)), None)):
            variant = self.source.interpreted(seeds, self._exits(wanted), sizes)
            known.append(variant)
        saved = unpack(variant.use)
        results = variant.run([*(saved[position] for position in variant.saved), *seeds.values()], sizes)
        return dict(
            zip(variant.exits, rewrapped(variant.shells, results, ()) if variant.shells else results, strict=False)
        )

    def _exits(self, wanted: Wanted) -> set[Edge]:
        first = self.trace.backwards.get(self.region)
        if wanted is None and first and not first.tangents:
            return {*self.region.exits}  # a node that raises, as `once_differentiable`'s does, may lead to no route
        return {edge for edge, route in self.routes.items() if wanted is None or wanted[route.carrier]}

    def _shortcut_for(self, seeds: Gradients) -> _Shortcut | None:
        (tangent,) = seeds.values()
        variant = next(iter(self.variants.get((False, None, *self.tangents.classify(seeds, None)[1]), ())), None)
        if not (variant and variant.saved) or variant.shells or is_wrapper(tangent) or len(self.edges) != 1:
            return None
        if self.trace.handover:
            return None
        if self.saved.unchecked or self.saved.has_spare_inputs or not self.routes.keys() >= {*variant.exits}:
            return None
        routes = [self.routes[edge] for edge in variant.exits]
        if any(route.is_side_channel for route in routes):
            return None
        positions = {1 + route.carrier: position for position, route in enumerate(routes)}
        route = itemgetter(*(positions.get(position, -1) for position in range(1 + self.carriers)))
        return _Shortcut(torch_compat.tensor_guard([tangent]), itemgetter(*variant.saved, -1), variant.run, route)

    def _unpack(self, ctx: Any, release: bool, use: Use | None) -> list[Tensor]:
        saved = self.saved.unpack(ctx, use)
        if release:
            torch_compat.release_saved_tensors(ctx)
        is_as_saved = saved[-1] is not None and self.saved_match(*saved) and self.saved_strides_match(saved, ctx.sizes)
        return saved if is_as_saved else self.restored(saved, ctx.sizes)

    def restored(self, saved: Sequence[Tensor], sizes: Values) -> list[Tensor]:
        """Saved-tensor hooks, or an assignment to `.data`, can change a layout."""
        types = [value.type for value in self.saved.values]
        saved = [*map(support.restore_layout, saved, [evaluate(type, sizes) for type in types]), *saved[len(types) :]]
        if all(tensor is not None for tensor in saved):
            outputs = [self.saved.outputs[position].type for position in self.saved.of_outputs]
            self.saved_match = torch_compat.tensor_guard(saved, [*types, *outputs, type_of(saved[-1])])
        return saved

    def _run(self, seeds: Gradients, wanted: Wanted, unpack: Unpack, sizes: Values) -> Gradients:
        create_graph = torch.is_grad_enabled()
        seeds, layouts = self.tangents.classify(seeds, sizes)
        key = create_graph and tuple([tangent.requires_grad for tangent in seeds.values()]), wanted, *layouts
        for variant in self.variants.get(key, ()):
            if variant.applies(sizes):
                break
        else:
            is_general = wanted is None and all(tangent.is_contiguous() for tangent in seeds.values())
            if len(self.variants) >= MAX_VARIANTS and not is_general:
                return self._run({edge: tangent.contiguous() for edge, tangent in seeds.items()}, None, unpack, sizes)
            variant = self.source.compiled(seeds, self._exits(wanted), sizes)
            self.variants.setdefault(key, []).append(variant)
        saved = unpack(variant.use) if variant.saved or (variant.use and variant.use.spares) else []
        inputs = [*[saved[position] for position in variant.saved], *with_parts(seeds.values())]
        del saved
        results = variant.run(inputs, sizes)
        if variant.shells:
            results = rewrapped(variant.shells, results, seeds.values())
        return dict(zip(variant.exits, results, strict=False))
