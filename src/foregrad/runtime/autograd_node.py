"""A region as a node of the caller's autograd graph."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.ir.sizes import Values
from foregrad.runtime import usage
from foregrad.runtime.region_runner import RegionRunner


class CompiledFunction(torch.autograd.Function):
    """The forward has already run. This gives its results their history, and saves what the backward needs."""

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[RegionRunner, list[Tensor], list[Tensor], list[Tensor], list[Tensor], Values],
        *carriers: Tensor,
    ) -> Any:
        ctx.runner, outputs, saved, watched, visible, ctx.sizes = call
        # Here and below, the attributes that `set_materialize_grads` and `save_for_backward` set in a frame each.
        ctx.side_channel, ctx.materialize_grads, runner = {}, False, ctx.runner
        kept = runner.saved
        if runner.streams:
            token, ctx.resume_streams = runner.streams.after_forward()
        else:
            token = torch_compat.empty_cpu((0,), (1,), torch.float32)
        if runner.sends:
            ctx.hooks = torch_compat.hooks_ever_registered()
        if runner.python:
            ctx.python = runner.python.call
        if kept.unchecked:
            kept.set_aside(ctx, saved, torch_compat.empty_cpu((0,), (1,), torch.float32))
        # With hooks, what is kept is theirs to say.
        ctx.places = kept.places_of(saved) if kept.viewed and not torch_compat.saved_tensor_hooks() else ()
        try:
            ctx.versions = [*map(torch_compat.version_now, visible)]
        except RuntimeError:  # an inference tensor, which autograd is about to refuse in better words
            ctx.versions = []
        ctx.to_save = *saved, *map(outputs.__getitem__, kept.of_outputs), token, *watched
        return *outputs, token

    @staticmethod
    @torch_compat.hidden_from_dynamo
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        runner = ctx.runner
        if runner.shortcut and not (
            ctx.side_channel or torch.is_grad_enabled() or torch_compat.forward_mode_level() >= 0
        ):
            fits, take, run, route = runner.shortcut
            if fits(tangents[0]) and torch_compat.backward_needs_everything():
                inputs = ctx.saved_tensors[: runner.saved.count]
                torch_compat.release_saved_tensors(ctx)
                places, kept = ctx.places, runner.saved
                if not torch_compat.backward_keeps_graph():
                    ctx.places = ()
                if not runner.saved_match(*inputs) or (places and places != kept.places_of(inputs)):
                    inputs = runner.restored(kept.with_memories([*inputs], places, None), None)
                del places
                inputs = [*take((*inputs, tangents[0]))]
                return route((*run(inputs, None), None))
        if not (runner.streams or usage.current):
            return tuple(runner.backward(ctx, tangents))
        streams = ctx.resume_streams() if runner.streams else contextlib.nullcontext()
        with streams, usage.timing(usage.BACKWARDS):
            return tuple(runner.backward(ctx, tangents))


torch_compat.call_backward_directly(CompiledFunction)
attach = torch_compat.native_apply(CompiledFunction)
