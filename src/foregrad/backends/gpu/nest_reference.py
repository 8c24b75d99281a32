"""What a kernel computes, worked out on ATen, one primitive at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad.backends import reference
from foregrad.ir import prims
from foregrad.ir.graph import Scalar, Value
from foregrad.ir.loop_nest import Access
from foregrad.ir.schedule import Kernel
from foregrad.ir.types import TensorType
from foregrad.tensor_types import from_torch_dtype, reinterpret, to_torch_dtype

Description = tuple[Any, ...]  # of plain tuples, so that it can be stored with its program


def describe(kernel: Kernel) -> tuple[Description, list[Value]]:
    """The list has the buffers in memory, which are numbered first."""
    nest = kernel.nest
    every = dict.fromkeys(access.buffer for member in nest.members for access in (*member.accesses, member.result))
    touched = nest.reads | kernel.stored
    in_memory = [buffer for buffer in every if buffer and buffer in touched]
    numbers = {buffer: number for number, buffer in enumerate(dict.fromkeys([*in_memory, *every]))}

    def operand(item: Access | Scalar) -> Description:
        if isinstance(item, Scalar):
            return item.value, to_torch_dtype(item.dtype)
        return item.buffer and numbers[item.buffer], to_torch_dtype(item.dtype), item.offset, item.strides

    members = (
        (
            node.op,
            tuple(map(operand, operands)),
            operand(result),
            span,
            reduced,
            node.op == prims.CHECK and node.args[2],
        )
        for node, operands, result, span, reduced in nest.members
    )
    return (nest.device, nest.sizes, tuple(members)), in_memory


def _undisturbed(x: Tensor) -> Tensor:
    return x


def flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """All the memory that it spans."""
    extent = TensorType(tensor.shape, tensor.stride(), from_torch_dtype(tensor.dtype)).extent
    type = TensorType((extent * tensor.itemsize // dtype.itemsize,), (1,), from_torch_dtype(dtype))
    return reinterpret(tensor, type, 0)


class Reference:
    def __init__(self, description: Description, tensors: Sequence[Tensor]) -> None:
        (self.device, self.sizes, self.members), self.tensors = description, tensors

    def places(self, tensors: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
        """Where `stores` would go among these, with the number of each one's buffer."""
        for op, _, result, span, reduced, _ in self.members:
            if (number := result[0]) < len(tensors):
                is_indexed = op == prims.SCATTER
                yield (
                    number,
                    flat(tensors[number], result[1]) if is_indexed else self._view(result, span & ~reduced, tensors),
                )

    def stores(self, disturb: Callable[[Tensor], Tensor] = _undisturbed, is_precise: bool = False) -> Iterator[Tensor]:
        """What the kernel writes. `disturb` gets all that may round otherwise. If precise, all floats are float64."""

        def widened(x: Tensor) -> Tensor:
            return x.double() if is_precise and x.is_floating_point() else x

        last_reader = {operand: position for position, member in enumerate(self.members) for operand in member[1]}
        known: dict[Description, Tensor] = {}
        for position, (op, operands, result, span, reduced, error) in enumerate(self.members):
            given = [known[operand] if operand in known else widened(self._read(operand)) for operand in operands]
            if op == prims.SCATTER:
                memory, places = self._indexed(result, given[0], given[2], span)
                addends = disturb(given[1].expand(places.shape))
                yield widened(memory).index_put((places,), addends, accumulate=True)
                continue
            if op == prims.GATHER:
                memory, places = self._indexed(operands[0], given[1], given[2], span)
                value = memory[places]
            elif op in prims.REDUCTIONS:
                value = self._reduced(op, given[0].expand(self._shape(span)), reduced, disturb)
            else:
                # A disturbance can push an index that is computed from floats out of range, in a valid program.
                if op == prims.CHECK and error != "zero_division" and disturb is _undisturbed and not is_precise:
                    torch.ops.aten._assert_async.msg(given[1].all(), prims.ERRORS[error][1])
                value = given[0] if op in (prims.COPY, prims.IOTA, prims.CHECK) else reference.pointwise(op, *given)
                value = disturb(value) if op in prims.MATH else value
            known[result] = value = value.to(torch.float64 if is_precise and result[1].is_floating_point else result[1])
            if result[0] < len(self.tensors):
                yield value
            known = {key: tensor for key, tensor in known.items() if last_reader.get(key, 0) > position}

    def _shape(self, axes: int) -> tuple[int, ...]:
        return tuple(size if axes >> axis & 1 else 1 for axis, size in enumerate(self.sizes))

    def _view(self, access: Description, axes: int, tensors: Sequence[Tensor]) -> Tensor:
        number, dtype, offset, strides = access
        return reinterpret(tensors[number], TensorType(self._shape(axes), strides, from_torch_dtype(dtype)), offset)

    def _positions(self, offset: int, strides: Sequence[int]) -> Tensor:
        positions = torch.full(self._shape(0), offset, device=self.device)
        for axis, (size, stride) in enumerate(zip(self.sizes, strides, strict=True)):
            if stride:
                positions = positions + torch.arange(size, device=self.device).view(self._shape(1 << axis)) * stride
        return positions

    def _read(self, operand: Description) -> Tensor:
        if len(operand) == 2:
            return torch.full(self._shape(0), operand[0], dtype=operand[1], device=self.device)
        number, dtype, offset, strides = operand
        if number is None:
            return self._positions(offset, strides).to(dtype)
        axes = sum(1 << axis for axis, stride in enumerate(strides) if stride)
        return self._view(operand, axes, self.tensors).to(self.device)

    def _indexed(self, access: Description, index: Tensor, step: Tensor, span: int) -> tuple[Tensor, Tensor]:
        """All the memory of a buffer, and the places in it that an index leads to. A disturbed one stays inside."""
        number, dtype, offset, strides = access
        places = (self._positions(offset, strides) + index * step).expand(self._shape(span))
        if number is None:
            return places.flatten().to(dtype), torch.arange(places.numel(), device=self.device).view(places.shape)
        memory = flat(self.tensors[number], dtype)
        return memory, places.clamp(0, len(memory) - 1)

    def _reduced(self, op: str, x: Tensor, axes: int, disturb: Callable[[Tensor], Tensor]) -> Tensor:
        dims = [axis for axis in range(len(self.sizes)) if axes >> axis & 1]
        return reference.reduction(op, x if op in ("prim.amax", "prim.amin") else disturb(x), dims)
