"""Takes views of placeholders, and changes their strides. No node is recorded until one is read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.operators import facts_of
from foregrad.capture.placeholder import Placeholder, ViewCall, ViewKey, make_placeholder
from foregrad.capture.shapes import Placed, map_results, predict
from foregrad.ir.graph import Value
from foregrad.ir.sizes import is_symbolic
from foregrad.symbolic import to_torch
from foregrad.tensor_types import offset_of, type_of
from foregrad.torch_compat import Operator

if TYPE_CHECKING:
    from foregrad.capture.tracer import Tracer


def view(tracer: Tracer, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """View kernels touch only metadata, so the real ones serve, unless a size is symbolic."""
    source = args[0]
    if facts_of(op).is_foreign or (tracer.memory.storage(source).root.type.sparse and "detach" not in str(op)):
        raise NotImplementedError("it is a view that only its own kernel understands")
    call = ViewCall(op, args[1:], kwargs, torch.is_grad_enabled())

    def adopt(result: Any, position: int | None) -> Placeholder:
        if isinstance(result, Placed):
            torch_compat.share_storage(result := make_placeholder(*result), source)
        else:
            result = torch_compat.as_subclass(Placeholder, result)
        result.view_key = ViewKey()
        tracer.memory.views[result.view_key] = source, call._replace(position=position)
        result.taken_at = torch_compat.version_of(source)
        tracer.memory.storage(result)
        return result

    results = _places(tracer, op, args, kwargs) if _varies(tracer, args) else None
    with torch_compat.no_dispatch_modes():
        results = op(*args, **kwargs) if results is None else results
        if isinstance(results, Tensor | Placed):
            return adopt(results, None)
        return [adopt(result, position) for position, result in enumerate(results)]


def restride(tracer: Tracer, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Placeholder:
    tensor = args[0]
    tracer.memory.storage(tensor)
    if _varies(tracer, args):
        type, offset = _places(tracer, torch_compat.operator_named(str(op).replace("_.", ".")), args, kwargs)
        with torch_compat.no_dispatch_modes():
            torch.ops.aten.as_strided_.default(tensor, *to_torch((type.shape, type.strides, offset)))
    else:
        with torch_compat.no_dispatch_modes():
            op(*args, **kwargs)
    tensor.restrided = True
    if owner := _restrided_input(tracer, tensor):
        owner.restrides.append(ViewCall(op, args[1:], kwargs, torch.is_grad_enabled()))
    return tensor


def _restrided_input(tracer: Tracer, tensor: Any) -> Any:
    """One that has been pointed at other memory is simply pointed at its last layout."""
    owner = tracer.input_of(tensor)
    return owner if owner and (owner.parts or owner.storage is tracer.memory.storage(tensor)) else None


def note_restride(tracer: Tracer, tensor: Any) -> None:
    check_history(tracer, tensor, is_written=True)
    tracer.has_restrided, tensor.restrided_at = True, torch_compat.version_of(tensor)
    if owner := _restrided_input(tracer, tensor):
        owner.restrided_at = owner.restrided_at or tracer.memory.origin.source


def check_history(tracer: Tracer, tensor: Any, is_written: bool = False) -> None:
    """After a write, autograd works out a view's history again. For a placeholder it does so by repeating the view
    calls, and that goes wrong if strides were changed in place along the way."""
    if not (tracer.has_restrided and type(tensor) is Placeholder):
        return
    with torch_compat.no_function_modes():
        base, settled = torch_compat.base_of(tensor), max(tensor.taken_at, tensor.restrided_at + 1)
        if base is None or not (is_written or torch_compat.version_of(tensor) > settled):
            return
        if not (
            base.requires_grad
            or (is_written and torch.is_grad_enabled() and any(given.edge for given in tracer.inputs))
        ):
            return
        link: Any = tensor
        while link is not base and (viewed := tracer.memory.viewed(link)):
            child, link = link, viewed[0]
            if child.restrided_at >= 0 or link.restrided_at >= child.taken_at:
                raise tracer.refuse(
                    "uses a view that needs a gradient, after a write and a change of strides in place.",
                    "Use the out-of-place operator, such as t() for t_().",
                )


def _varies(tracer: Tracer, args: tuple[Any, ...]) -> bool:
    """Or the real kernels would check a view against a storage that is too small."""
    if tracer.memory.storage(args[0]).whole:
        return True
    if not tracer.symbols.in_use:
        return False
    return torch_compat.has_symbolic_sizes(args[0]) or is_symbolic((args, tracer.memory.storage(args[0]).root.type))


def _places(tracer: Tracer, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Each result's type, and its offset in the storage."""
    source, type, start = args[0], type_of(args[0]), offset_of(args[0])
    if source.is_conj() or source.is_neg():
        raise NotImplementedError("it takes a lazily conjugated or negated tensor whose sizes vary")
    if op is torch.ops.aten.as_strided.default:  # its rule would check against a storage that fits the source alone
        _, shape, strides, offset = torch_compat.bind(str(op), args, kwargs).values()
        type = tracer.symbols.settled(type._replace(shape=shape, strides=strides))
        storage = tracer.memory.storage(source)
        end = (
            storage.whole.type.extent if storage.whole else storage.start // source.itemsize + storage.root.type.extent
        )
        if type.numel and (start if offset is None else offset) + type.extent > end:
            raise RuntimeError("the view does not fit its storage")
        return Placed(type, start if offset is None else offset)

    def moved(result: Placed) -> Placed:
        skipped, size = start * type.dtype.itemsize, result.type.dtype.itemsize
        if skipped % size != 0:
            raise NotImplementedError("the offset of its source may not suit the new dtype")
        return Placed(result.type, skipped // size + result.offset)

    operands = tuple(Value(type_of(item)) if isinstance(item, Tensor) else item for item in args)
    return map_results(moved, predict(op, operands, kwargs, tracer.symbols))
