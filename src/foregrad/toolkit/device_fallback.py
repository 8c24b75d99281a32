"""Runs an operator on the CPU for a device that has no kernel for it."""

import ctypes
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.operators import facts_of
from foregrad.native.frames import current_frames
from foregrad.tensor_types import tensors_in, type_of
from foregrad.toolkit import schemas
from foregrad.toolkit.device_runtime import Driver, Runtime
from foregrad.torch_compat import Operator, dispatcher

_ALIGNMENT = 64  # that of the CPU's allocator. Some libraries round differently at another
# Arguments that may be on the CPU when the others are not, as with CUDA.
_MAY_BE_ON_CPU = frozenset({"input_lengths", "target_lengths", "batch_sizes"})
_LISTS_OF_INDICES = "List[Optional[Tensor]]"


class Mirror:
    """Host copies of the parts of storages that some tensors show. Tensors that overlap there overlap here."""

    def __init__(self, driver: Driver, tensors: Sequence[Tensor], overwritten: Sequence[Tensor] = ()) -> None:
        """The present contents of the `overwritten` are not needed."""
        self.driver = driver
        self.pairs: list[tuple[Tensor, Tensor]] = []
        self.origins: dict[int, tuple[Tensor, int]] = {}  # for each host storage, a tensor of its source and the byte
        groups: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            if not tensor.is_cpu:
                groups.setdefault(torch_compat.storage_id(tensor), []).append(tensor)
        for first, *others in groups.values():
            unread = not others and any(first is tensor for tensor in overwritten) and type_of(first).is_dense
            self._add([first, *others], download=not unread)
        self.hosts = {id(tensor): host for tensor, host in self.pairs}

    def _add(self, tensors: list[Tensor], download: bool) -> None:
        spans = [_span(tensor) for tensor in tensors]
        start = min(span.start for span in spans) // _ALIGNMENT * _ALIGNMENT
        end = max((span.stop for span in spans if span), default=start)
        source, storage = tensors[0].untyped_storage(), torch.UntypedStorage(end - start, device="cpu")
        if any(spans) and end > source.nbytes():
            raise RuntimeError(f"A tensor needs {end} bytes, but its storage has been resized to {source.nbytes()}.")
        if download and any(spans):
            self.driver.copy_to_host(source.data_ptr() + start, _bytes_at(storage.data_ptr(), end - start))
        for tensor in tensors:
            host = torch.empty(0, dtype=tensor.dtype, device="cpu")
            host.set_(storage, int(tensor.storage_offset()) - start // tensor.itemsize, tensor.shape, tensor.stride())
            self.pairs.append((tensor, _with_bits_of(tensor, host)))
        self.origins[torch_compat.storage_id(host)] = tensors[0], start

    def on_host(self, tensor: Tensor) -> Tensor:
        return self.hosts.get(id(tensor), tensor)

    def write_back(self, tensor: Tensor) -> None:
        if (host := self.on_host(tensor)) is tensor:
            return
        if (host.shape, host.stride()) != (tensor.shape, tensor.stride()):  # an `out` that the kernel resized
            tensor.set_(tensor.untyped_storage(), tensor.storage_offset(), host.shape, host.stride())
        self._upload(host, tensor, is_shared=True)

    def on_device(self, host: Tensor) -> Tensor:
        """The counterpart of a result."""
        for tensor, copy in self.pairs:
            if copy is host:
                return tensor
        if host.layout != torch.strided or host.is_quantized or host.is_nested:
            raise NotImplementedError(f"{self.driver.name} holds no sparse, quantized or nested tensors.")
        if torch_compat.is_zero_tensor(host):
            host = host.clone()
        if origin := self.origins.get(torch_compat.storage_id(host)):  # a view
            offset = int(host.storage_offset()) + origin[1] // host.itemsize
            tensor = torch.empty(0, dtype=host.dtype, device=self.driver.name)
            tensor.set_(origin[0].untyped_storage(), offset, host.shape, host.stride())
        else:
            tensor = torch.empty_strided(host.shape, host.stride(), dtype=host.dtype, device=self.driver.name)
            self._upload(host, tensor)
        return _with_bits_of(host, tensor)

    def _upload(self, host: Tensor, tensor: Tensor, is_shared: bool = False) -> None:
        if size := len(_span(host)):
            # The gaps hold what was downloaded, which another thread may have overwritten since.
            for start, length in _runs(host) if is_shared and len(current_frames()) > 1 else [(0, size)]:
                self.driver.copy_to_device(tensor.data_ptr() + start, _bytes_at(host.data_ptr() + start, length))


def run_on_cpu(runtime: Runtime, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    schema = torch_compat.schema_of(op)
    given = schemas.given(schema, args, kwargs)
    _check_devices(runtime.driver.name, op, given)
    keys = facts_of(op).written_keys(args, kwargs)
    written = list(tensors_in([args[key] if isinstance(key, int) else kwargs[key] for key in keys]))
    overwritten = list(tensors_in(kwargs.get("out"))) if op.namespace == "aten" else []
    mirror = Mirror(runtime.driver, list(tensors_in(list(given.values()))), overwritten)
    for parameter in schema.arguments:
        if isinstance(item := given.get(parameter.name), torch.device):
            given[parameter.name] = torch.device("cpu") if item.type == runtime.driver.name else item
        elif isinstance(item, int | float | complex) and str(parameter.type) in ("Tensor", "Optional[Tensor]"):
            given[parameter.name] = runtime.wrap_number(item)
    items = _map(mirror.on_host, list(given.values()))
    with torch_compat.no_autocast():
        results = op(*items[: len(args)], **dict(zip(kwargs, items[len(args) :], strict=True)))
    for tensor in written:
        mirror.write_back(tensor)
    return _map(mirror.on_device, results)


def copy(driver: Driver, source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    """Between any two devices. The CPU converts dtypes and layouts."""
    on_device = [tensor for tensor in (source, target) if tensor.device.type == driver.name]
    mirror = Mirror(driver, on_device, overwritten=[target])
    mirror.on_host(target).copy_(mirror.on_host(source))
    mirror.write_back(target)
    return target


def _map(function: Callable[[Tensor], Tensor], item: Any) -> Any:
    if isinstance(item, list | tuple):
        parts = [_map(function, part) for part in item]
        return parts if isinstance(item, list) else tuple(parts)
    return function(item) if isinstance(item, Tensor) else item


def _check_devices(name: str, op: Operator, given: dict[str, Any]) -> None:
    """The fallback could mix them, but a program would then break on the day that the device got its own kernel."""
    for parameter in torch_compat.schema_of(op).arguments:
        exempt = parameter.name in _MAY_BE_ON_CPU or str(parameter.type) == _LISTS_OF_INDICES
        for tensor in tensors_in(given.get(parameter.name)):
            if tensor.device.type != name and not (tensor.is_cpu and (exempt or tensor.dim() == 0)):
                raise RuntimeError(
                    f"{op} needs its tensors on the same device, but `{parameter.name}` is on {tensor.device} "
                    f"and another is on {name}:0."
                )


def _span(tensor: Tensor) -> range:
    """The bytes of its storage from its first element to its last."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    return range(start, start + int(type_of(tensor).extent) * tensor.itemsize)


def _runs(tensor: Tensor) -> Iterable[tuple[int, int]]:
    """The start and the length in bytes of each stretch of its elements that has no gap."""
    length, outer = tensor.itemsize, list[range]()
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if (stride_bytes := stride * tensor.itemsize) <= length and not outer:
            length += stride_bytes * (size - 1)
        else:
            outer.append(range(0, stride_bytes * size, stride_bytes))
    return ((sum(offsets), length) for offsets in itertools.product(*outer))


def _bytes_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _with_bits_of(model: Tensor, tensor: Tensor) -> Tensor:
    dispatcher.set_conjugate_bit(tensor, model.is_conj())
    dispatcher.set_negative_bit(tensor, model.is_neg())
    return tensor
