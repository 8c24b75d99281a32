"""FSDP2's inner modules inside a traced function, with their collectives as nodes of the graph.

In a forward and its one backward, the collectives have the contents and the order of FSDP2's own, so a rank whose trace
is refused agrees with the others. The outermost module always keeps its hooks, since it stays gathered between calls.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.inputs import edge_of
from foregrad.capture.regions import walk
from foregrad.capture.saves import checkpoints_of
from foregrad.capture.subclasses import parts_of, put_together, shell_of
from foregrad.capture.tracer import Tracer
from foregrad.ir.graph import Phase
from foregrad.torch_compat import fsdp

_REMEDY = "Compile each block on its own."


class Unit:
    """One call of a sharded module."""

    def __init__(self, tracer: Tracer, state: Any, earlier: Sequence["Unit"]) -> None:
        """`earlier` gains each unit as its forward ends."""
        self.tracer, self.settings, self.earlier = tracer, fsdp.settings_of(state), earlier
        if self.settings.obstacle:
            raise tracer.refuse(f"calls a module of FSDP2 {self.settings.obstacle}.", _REMEDY)
        self.weights, self.groups = fsdp.weights_of(state), fsdp.process_groups(state)
        self.ranks, self.first_node, self.shards = self.groups[0].size(), 0, list[Tensor]()

    def before(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Puts the gathered weights in their modules."""
        tracer, policy = self.tracer, self.settings.policy
        has_hooks = tracer.has_outer_hooks or torch_compat.has_saved_tensor_hooks()
        if has_hooks or torch_compat.in_custom_forward() or tracer.phase is not Phase.FORWARD:
            raise tracer.refuse("calls a module of FSDP2 in a checkpoint, or in something that may be one.", _REMEDY)
        if policy.cast_forward_inputs:
            args, kwargs = _cast((args, kwargs), policy.param_dtype)
        self.first_node = torch_compat.next_sequence_number()
        shards = [tracer.lift(weight.shard) for weight in self.weights]
        self.shards = [parts_of(shard)[0] for shard in shards]
        is_reduced_last = _with_history(shards) and not _with_history((args, kwargs))  # by FSDP2's own hooks
        if is_reduced_last and (self.settings.root_is_trained or tracer.undivided):
            raise tracer.refuse("trains a module of FSDP2 whose inputs need no gradient.", _REMEDY)
        gathered = _Gather.apply(self, *shards)
        tracer.undivided.update(tensor.grad_fn for tensor in _with_history(gathered))
        for weight, tensor in zip(self.weights, gathered, strict=True):
            torch_compat.mark_as_parameter(tensor)
            for table, name in weight.places:
                table[name] = tensor
        return args, kwargs

    def after(self, result: Any) -> Any:
        """Puts the shards back, and has the backward gather them again."""
        gathered = [table[name] for table, name in (weight.places[0] for weight in self.weights)]
        for weight in self.weights:
            for table, name in weight.places:
                table[name] = weight.shard
        if outputs := _with_history(result):
            with torch_compat.no_function_modes():
                self._forget(gathered, outputs)
            marked = dict(zip(map(id, outputs), _Prefetch.apply(self, *outputs), strict=True))
            self.tracer.undivided.update(tensor.grad_fn for tensor in marked.values())
            result = self._replaced(result, marked)
        return _cast(result, self.settings.policy.output_dtype)

    def _replaced(self, tree: Any, new: dict[int, Tensor]) -> Any:
        if type(tree) in (tuple, list):
            return type(tree)(self._replaced(item, new) for item in tree)
        if not isinstance(tree, Tensor) and _with_history(tree):
            raise self.tracer.refuse(f"gets a {type(tree).__name__} from a module of FSDP2.", _REMEDY)
        return new.get(id(tree), tree)

    def _forget(self, gathered: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Where autograd has saved a view of a weight, it keeps only how to take that view again."""
        positions = {torch_compat.storage_id(parts_of(tensor)[0]): at for at, tensor in enumerate(gathered)}
        roots = filter(None, map(edge_of, outputs))
        nodes, _ = walk(roots, lambda edge: torch_compat.sequence_number(edge.node) < self.first_node)
        if checkpoints_of(nodes):
            raise self.tracer.refuse("has a checkpoint inside a module of FSDP2.", _REMEDY)
        for saved in (saved for node in nodes for saved in torch_compat.unhooked_saves(node)):
            part, *others = parts_of(saved.data)
            if (at := positions.get(torch_compat.storage_id(part))) is not None and not others:
                view: Any = at, shell_of(saved.data), part.shape, part.stride(), part.storage_offset()
                saved.register_hooks(lambda _: None, functools.partial(self._view_again, *view))

    def _view_again(self, at: int, shell: Any, shape: Any, strides: Any, offset: int, _: None) -> Tensor:
        return put_together(shell, iter([self._copy_out(self.gathered_again(), at).as_strided(shape, strides, offset)]))

    def gathered_again(self) -> Tensor:
        """Once for each backward."""
        known, key = self.tracer.gathered, (self, self.tracer.memory.recording)
        if key not in known:
            known[key] = self._all_gather()
        return known[key]

    def _all_gather(self) -> Tensor:
        """A row for each rank, with its shards side by side."""
        with torch.no_grad():
            pairs = zip(self.weights, self.shards, strict=True)
            own = torch.cat([_padded(shard, weight.rows).flatten() for weight, shard in pairs])
            own = own.to(self.settings.policy.param_dtype or own.dtype)
            whole = own.new_empty(self.ranks * own.numel())
            self.tracer.call_later(fsdp.collectives()[0], [whole, own], {"group": self.groups[0]}, writes=True)
        return whole.view(self.ranks, -1)

    def _copy_out(self, whole: Tensor, at: int) -> Tensor:
        shape, start = (weight := self.weights[at]).shape, sum(map(_count, self.weights[:at]))
        rows = whole.narrow(1, start, _count(weight)).reshape(self.ranks * weight.rows, *shape[1:])
        return rows[: shape[0]].clone(memory_format=torch.contiguous_format)

    def gather(self) -> list[Tensor]:
        whole = self._all_gather()
        return [_distributed(self._copy_out(whole, at), weight.spec) for at, weight in enumerate(self.weights)]

    def reduce(self, gradients: Sequence[Any]) -> list[Tensor | None]:
        """Gives the shards' gradients. Those that are None take no part."""
        present = {at: self.weights[at] for at, gradient in enumerate(gradients) if gradient is not None}
        rows = (_padded(_local(gradients[at], w.spec), self.ranks * w.rows) for at, w in present.items())
        whole = torch.cat([each.reshape(self.ranks, -1) for each in rows], 1).flatten()
        whole = whole.to(self.settings.policy.reduce_dtype or whole.dtype)
        before, after, scattering, replicating = fsdp.reduction(self.groups, whole, self.settings.sums)
        own, call = whole.new_empty(whole.numel() // self.ranks), functools.partial(self.tracer.call_later, writes=True)
        call(fsdp.collectives()[1], [own, _divided(whole, before)], {"op": scattering, "group": self.groups[0]})
        if self.groups[1]:
            call(torch.distributed.all_reduce, [own], {"op": replicating, "group": self.groups[1]})
        found: list[Tensor | None] = [None] * len(gradients)
        for at, part in zip(present, own.split([*map(_count, present.values())]), strict=True):
            shard = self.shards[at]
            local = _divided(part[: shard.numel()].view(shard.shape), after).to(shard.dtype, copy=True)
            found[at] = _distributed(local, self.weights[at].shard_spec)
        return found


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, unit: Unit, *shards: Tensor) -> tuple[Tensor, ...]:
        ctx.unit, weights = unit, unit.gather()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(w for w, shard in zip(weights, shards, strict=True) if not shard.requires_grad))
        return (*weights,)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, *(ctx.unit.reduce(gradients) if any(each is not None for each in gradients) else gradients)


class _Prefetch(torch.autograd.Function):
    """Before a module's backward, gathers its weights and then those of the module before it."""

    @staticmethod
    def forward(ctx: Any, unit: Unit, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.units = unit, *unit.earlier[-1:]
        ctx.set_materialize_grads(False)
        return (*map(torch.clone, outputs),)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        for unit in ctx.units:
            unit.gathered_again()
        return None, *gradients


def _with_history(tree: Any) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    fsdp.apply_to_tensors(lambda tensor: found.setdefault(id(tensor), tensor), tree)
    return [tensor for tensor in found.values() if tensor.requires_grad and torch.is_grad_enabled()]


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    return fsdp.apply_to_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, tree) if dtype else tree


def _count(weight: fsdp.Weight) -> int:
    """Of the elements in each rank's share."""
    return weight.rows * math.prod(weight.shape[1:])


def _padded(tensor: Tensor, rows: int) -> Tensor:
    missing = rows - tensor.shape[0]
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor


def _divided(tensor: Tensor, divisor: float | None) -> Tensor:
    return tensor / divisor if divisor else tensor


def _distributed(local: Tensor, spec: Any) -> Tensor:
    if spec is None:
        return local
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)


def _local(gradient: Any, spec: Any) -> Tensor:
    return gradient if spec is None else gradient.redistribute(placements=spec.placements).to_local()
