"""Operators that the tracer cannot treat by their schema alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture import fixed_sizes, gradient_layouts, views
from foregrad.capture.inputs import Input
from foregrad.capture.placeholder import Placeholder, ViewCall
from foregrad.capture.shapes import predict
from foregrad.device_types import device_type
from foregrad.ir import prims, sizes
from foregrad.ir.graph import Phase, Value
from foregrad.ir.types import FLOAT32, TensorType, dense_strides
from foregrad.symbolic import to_torch
from foregrad.targets import target_of
from foregrad.tensor_types import from_torch_dtype, offset_of, to_torch_dtype, type_of
from foregrad.torch_compat import Operator

if TYPE_CHECKING:
    from foregrad.capture.tracer import Tracer

Arguments = tuple[Any, ...]
Handler = Callable[["Tracer", Operator, Arguments, dict[str, Any]], Any]
_HANDLERS: dict[str, Handler] = {}  # a handler may give NotImplemented, for the usual treatment


def handler_for(packet: str) -> Handler | None:
    return _for_each if packet.startswith("aten._foreach_") else _HANDLERS.get(packet)


def _handles(names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update({name if "." in name else f"aten.{name}": handler for name in names.split()})
        return handler

    return register


_handles("convolution")(fixed_sizes.of_convolution)
_handles("_scaled_dot_product_flash_attention_for_cpu")(fixed_sizes.of_attention)
_handles("bmm")(fixed_sizes.of_batched_matmul)
_handles("gather")(fixed_sizes.of_gather)
_handles("masked_scatter")(gradient_layouts.scatter_selected)


def constant(tracer: Tracer, data: Tensor) -> Placeholder:
    """A tensor that the function made from Python data."""
    data = data.clone()
    value = tracer.memory.emit(prims.CONSTANT, (data,), type_of(data))
    tracer.constants[value] = data
    return tracer.memory.new_tensor(value)


@_handles("_conj")
def _conjugate_number(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """A derivative conjugates an operand that C++ had wrapped as a tensor, and that arrives here as a number."""
    if isinstance(args[0], Tensor):
        return NotImplemented
    number = _scalar(tracer, args[0].conjugate(), TensorType((), (), from_torch_dtype(torch.complex128)))
    return tracer.memory.new_tensor(number)


@_handles("_local_scalar_dense")
def _item(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    return to_torch(tracer.preview.item(args[0]))


@_handles("index")
def _index(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if kwargs or not any(map(_is_mask, args[1])):
        return NotImplemented
    indices: list[Tensor | None] = []
    for index in args[1]:
        if _is_mask(index) and index.shape != args[0].shape[len(indices) : len(indices) + index.dim()]:
            raise RuntimeError("its mask does not fit the tensor")
        indices += tracer.preview.positions(index) if _is_mask(index) else [index]
    return tracer.call(op, (args[0], tuple(indices)), {})


@_handles("index_put index_put_")
def _index_put(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Its backward will index with the masks, and only a forward can measure."""
    for mask in filter(_is_mask, args[1]) if args[2].requires_grad and torch.is_grad_enabled() else ():
        tracer.preview.positions(mask)
    return NotImplemented


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool and index.dim() > 0


@_handles("equal allclose")
def _all_alike(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    is_exact = op is torch.ops.aten.equal.default
    if is_exact and args[0].shape != args[1].shape:
        return False
    with tracer:
        return bool((torch.eq if is_exact else torch.isclose)(*args, **kwargs).all())


@_handles("_assert_scalar")
def _assert_scalar(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if not sizes.holds(args[0]):
        raise RuntimeError(args[1])


@_handles("native_dropout")
def _dropout(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """The steps of its CPU kernel, most of which fuse. With symbolic sizes, torch sends every dropout here.

    A GPU's kernel draws other numbers than `bernoulli_` does, so there it stays unless they need not be eager's.
    """
    x, probability, training = args
    if not (device_type(x).follows_equations or tracer.fuses_rng) or training is False or probability == 1:
        return NotImplemented
    with tracer:
        mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - probability)
        return x * mask * (1 / (1 - probability)), mask


@_handles("native_dropout_backward")
def _dropout_backward(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    with tracer:
        return args[0] * args[1] * args[2]


@_handles("_native_batch_norm_legit _native_batch_norm_legit_no_training")
def _batch_norm(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """The names under which torch sends `native_batch_norm` when sizes are symbolic."""
    if kwargs:
        return NotImplemented
    given = {"running_mean": None, "running_var": None, "training": False} | torch_compat.bind(str(op), args, kwargs)
    plain = torch.ops.aten.native_batch_norm.default
    return tracer.call(plain, tuple(torch_compat.bind(str(plain), (), given).values()), {})


@_handles("cudnn_batch_norm")
def _cudnn_batch_norm(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """As the plain one, which fuses. Its last result is a workspace that only cuDNN's backward would read."""
    if kwargs:
        return NotImplemented
    with tracer:
        return *torch.ops.aten.native_batch_norm(*map(to_torch, args)), args[0].new_empty(0, dtype=torch.uint8)


@_handles("cudnn_batch_norm_backward")
def _cudnn_batch_norm_backward(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    x, grad, *statistics, eps, _ = args
    return tracer.call(
        torch.ops.aten.native_batch_norm_backward.default, (grad, x, *statistics, True, eps, (True,) * 3), {}
    )


def _scalar(tracer: Tracer, number: Any, like: TensorType) -> Value:
    options = {"dtype": to_torch_dtype(like.dtype), "device": torch.device(like.device)}
    return tracer.memory.emit("aten.full.default", ((), number), like._replace(shape=(), strides=()), **options)


def _predicted(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> TensorType:
    type = predict(op, tracer.values(args), kwargs, tracer.symbols)
    if not isinstance(type, TensorType) or type.sparse or kwargs.get("pin_memory"):
        raise NotImplementedError("it makes a sparse or pinned tensor")
    return type


@_handles("empty empty_strided empty_permuted empty_like new_empty new_empty_strided")
def _empty(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if "out" in kwargs:
        return NotImplemented
    return tracer.memory.new_tensor(tracer.memory.emit(prims.EMPTY, (), _predicted(tracer, op, args, kwargs)))


@_handles("is_set_to")
def _is_set_to(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    first, second = storages = [*map(tracer.memory.storage, args)]
    if first is not second and all(storage in tracer.input_at for storage in storages):
        raise tracer.refuse("asks whether two of its inputs show the same memory.", "Ask that outside.")
    places = [(*map(to_torch, type_of(tensor)[:2]), to_torch(offset_of(tensor))) for tensor in args]
    return first is second and places[0] == places[1]


@_handles("zeros_like ones_like full_like new_zeros new_ones new_full _efficientzerotensor")
def _filled(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """These use only the type of their argument. Recorded as they are, they would keep its data alive."""
    if "out" in kwargs:
        return NotImplemented
    name = op.overloadpacket.__name__
    number = args[-1] if "full" in name else int("ones" in name)
    type = _predicted(tracer, torch.ops.aten.zeros.default if "efficient" in name else op, args, kwargs)
    return tracer.memory.new_tensor(tracer.memory.emit(prims.COPY, (_scalar(tracer, number, type),), type))


@_handles("fill_ zero_")
def _fill(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    target, filler = args[0], args[1] if len(args) > 1 else 0
    if isinstance(filler, Tensor) and filler.dim():
        raise RuntimeError("its value must have no dimensions")
    tracer.check_writable(target, (), may_be_same=True)
    tracer.write(
        target, tracer.values(filler) if isinstance(filler, Tensor) else _scalar(tracer, filler, type_of(target))
    )
    return target


@_handles("copy_")
def _copy(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    target, source = args[:2]
    if not isinstance(source, Tensor):
        return _fill(tracer, op, (target, source), {})
    value = tracer.memory.read(source)
    if value.type.sparse:
        raise NotImplementedError("it reads a sparse tensor")
    if torch.broadcast_shapes(source.shape, target.shape) != target.shape:
        raise RuntimeError("its source does not fit its target")
    tracer.check_writable(target, (source,), may_be_same=True)
    if _place(target) != _place(source):  # `x[i] += y` ends by copying x[i] onto itself
        tracer.write(target, value)
    return target


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return torch_compat.storage_id(tensor), offset_of(tensor), type_of(tensor), tensor.is_conj(), tensor.is_neg()


@_handles("add")
def _add_sparse(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Autograd sums the gradients of a sparse embedding without knowing that they are sparse."""
    roots = [tracer.memory.storage(item).root for item in args if isinstance(item, Tensor)]
    if kwargs or len(roots) != 2 or not any(root.type.sparse for root in roots):
        return NotImplemented
    first, second = sorted(tracer.values(args), key=lambda value: value.type.sparse)
    type = first.type._replace(strides=dense_strides(first.type.shape))
    return tracer.memory.new_tensor(tracer.memory.emit(str(op), (first, second), type))


def _for_each(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """One call for each tensor, as the CPU kernels make. Those calls can fuse."""
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
    lists = [item for item in args if isinstance(item, tuple)]
    if "out" in kwargs or name in ("norm", "powsum", "max", "mm") or isinstance((*args, None, None, None)[3], Tensor):
        return NotImplemented
    if not all(target_of(str(tensor.device)).has_kernels for tensor in lists[0]):
        return NotImplemented
    rows = zip(*(item if isinstance(item, tuple) else [item] * len(lists[0]) for item in args), strict=True)
    function = getattr(Tensor if name.endswith("_") else torch, name)
    options = {key: to_torch(item) for key, item in kwargs.items()}
    with tracer:
        results = [function(*row[:3], **options, **{"value": row[3]} if row[3:] else {}) for row in map(to_torch, rows)]
    if not name.endswith("_"):
        return results
    torch.autograd.graph.increment_version(args[0])
    return None


@_handles("_c10d_functional.wait_tensor _c10d_functional._wrap_tensor_autograd")
def _wait(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """A program waits for each collective that it starts, so only an input can still be on its way."""
    owner = tracer.input_at.get(tracer.memory.storage(args[0]))
    if owner and owner.storage.root is owner.value and "wait" in str(op):
        return NotImplemented
    return views.view(tracer, torch.ops.aten.alias.default, args, {})


@_handles("_c10d_functional.isend _c10d_functional.irecv _c10d_functional.batch_p2p_ops")
def _point_to_point(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    raise NotImplementedError("waiting for it at once could block both sides")


@_handles("prims.fma")
def _fused_multiply_add(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    product = tracer.call(torch.ops.aten.mul.Tensor, args[:2], {})
    return tracer.call(torch.ops.aten.add.Tensor, (product, args[2]), {})


@_handles("as_strided as_strided_ as_strided_copy as_strided_scatter")
def _as_strided(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """These address the storage, which at run time is known only where the root is."""
    tensor, name = args[0], op.overloadpacket.__name__
    storage = tracer.memory.storage(tensor)
    if owner := tracer.input_at.get(storage):
        given = torch_compat.bind(str(op), args, kwargs)
        owner.reads_position |= given["storage_offset"] is not None
        start = offset_of(tensor) if given["storage_offset"] is None else given["storage_offset"]
        first, extent = storage.start // tensor.itemsize, TensorType(given["size"], given["stride"], FLOAT32).extent
        if not (owner.value.type.is_dense and first <= start and start + extent <= first + owner.value.type.extent):
            _copy_whole_storage(tracer, owner, is_read_only=name in ("as_strided", "as_strided_copy"))
    if name == "as_strided_copy" and "out" not in kwargs:
        view = views.view(tracer, torch.ops.aten.as_strided.default, args, kwargs)
        return tracer.call(torch.ops.aten.clone.default, (view,), {"memory_format": torch.contiguous_format})
    if name not in ("as_strided", "as_strided_") and (storage.start or type_of(tensor) != storage.root.type or owner):
        raise NotImplementedError("it copies the whole storage behind a view or an input")
    return NotImplemented


def _copy_whole_storage(tracer: Tracer, owner: Input, is_read_only: bool) -> None:
    type, storage = owner.value.type, owner.storage
    if storage.whole:
        return
    if not (is_read_only and tracer.phase == Phase.FORWARD and tracer.reals) or sizes.is_symbolic(type):
        raise NotImplementedError("it addresses memory between or around the elements of an input")
    count = tracer.reals[tracer.inputs.index(owner)].untyped_storage().nbytes() // type.dtype.itemsize
    flat, owner.reads_position = type._replace(shape=(count,), strides=(1,)), True
    storage.whole = tracer.memory.emit("aten.as_strided_copy.default", (owner.value, *flat[:2], 0), flat)


@_handles("set_")
def _set(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if op is not torch.ops.aten.set_.source_Tensor:
        raise NotImplementedError("only set_(tensor) is understood")
    with torch_compat.no_dispatch_modes():
        op(*args)
    args[0].restrided = True
    return args[0]


@_handles("resize_ resize_as_")
def _resize(tracer: Tracer, op: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    target, shape = args[0], type_of(args[1]).shape if isinstance(args[1], Tensor) else args[1]
    if kwargs.get("memory_format") not in (None, torch.contiguous_format):
        raise NotImplementedError("it asks for a memory format")
    if shape != type_of(target).shape or kwargs.get("memory_format"):
        resize(tracer, target, type_of(target)._replace(shape=shape, strides=dense_strides(shape)))
    return target


def resize(tracer: Tracer, target: Tensor, type: TensorType) -> None:
    """Gives the target a dense type from where it starts now. The storage grows if it must, and keeps what it held."""
    memory = tracer.memory
    storage, owner = memory.storage(target), tracer.input_at.get(memory.storage(target))
    root, end = storage.root, memory.offset(target, storage) + type.numel
    if not root.type.is_dense or root.type.dtype != type.dtype or (owner and owner.tensor is not target):
        raise NotImplementedError("it resizes a view of an input, or a tensor that has gaps between its elements")
    if owner:
        owner.reads_position = True
        owner.restrides.append(ViewCall(torch.ops.aten.resize_.default, (type.shape,), {}, False))
        owner.restrides.append(ViewCall(torch.ops.aten.as_strided_.default, (type.shape, type.strides), {}, False))
    if end > root.type.numel:
        if owner and tracer.reals and _has_room(tracer.reals[tracer.inputs.index(owner)]):
            raise NotImplementedError("it grows an input into memory that may hold other data")
        flat = root.type._replace(shape=(end,), strides=(1,))
        storage.root = memory.emit(prims.WRITE, (memory.emit(prims.EMPTY, (), flat), root, root.type, 0), flat)
    memory.resize(target, type)
    target.restrided = True  # type: ignore[attr-defined]


def _has_room(real: Tensor) -> bool:
    return real.untyped_storage().nbytes() > (real.storage_offset() + real.numel()) * real.itemsize
