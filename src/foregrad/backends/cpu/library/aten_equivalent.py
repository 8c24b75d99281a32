"""The ATen call that a library kernel stands for, as data. backends/cpu/not_finite.py makes it after an infinity.

Which results ATen then makes NaN depends on its backend, the layout and the processor. Some of its convolutions
multiply the padding and some skip it, and its attention treats the last keys of a row unlike the others.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from foregrad.backends.cpu.library.registry import KERNELS
from foregrad.backends.cpu.library.tile_functions import ComputedMask
from foregrad.ir.graph import Node, Value
from foregrad.ir.sizes import Formula


class Rerun(NamedTuple):
    """A dict stands for a tensor or a number, and gives positions among the kernel's arguments."""

    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[Any]
    is_contiguous: bool = False  # eager's operands are, whatever the library kernel's layouts
    dtype: str | None = None  # of eager's operands, if the library kernel's are wider
    end: int = 0  # of its numbers. A computed mask's follow


class Rerunnable(NamedTuple):
    """The details of such a call."""

    rerun: Rerun
    numbers: tuple[Any, ...]  # that follow the kernel's own arguments


def with_rerun(call: Any, original: Node, is_contiguous: bool = False) -> Node:
    """`call` is the library's. The results of `original` that it does not compute are left out."""
    kernel, numbers = KERNELS[call.op], list[Any]()
    pointers = kernel.pointers(call)
    first = len(pointers) + len([*kernel.numbers(call)])

    def position(number: Any) -> int:
        numbers.append(number)
        return first + len(numbers) - 1

    def described(item: Any) -> Any:
        if isinstance(item, Value):
            shape, strides, dtype, *_ = item.type
            pointer = pointers.index(item) if item in pointers else None  # then only its shape matters
            geometry = {"shape": [*map(position, shape)], "strides": [*map(position, strides)]}
            return {"pointer": pointer, "dtype": dtype.name, **geometry}
        if item and item == call.kwargs.get("formula"):
            heads = call.kwargs["key_heads"] * call.kwargs["group"]
            shape = call.kwargs["batch"], heads, call.kwargs["queries"], call.kwargs["keys"]
            return {"mask": [*map(position, shape)], "dtype": ComputedMask(*item).dtype.name}
        if isinstance(item, Formula):
            return {"number": position(item)}
        return [*map(described, item)] if isinstance(item, tuple) else item

    args, kwargs = described(original.args), {name: described(item) for name, item in original.kwargs.items()}
    outputs = [described(output) if output in call.outputs else None for output in original.outputs]
    rerun = Rerun(original.op, args, kwargs, outputs, is_contiguous)
    given = call.kwargs | {"formula_position": len(numbers)} if "formula" in call.kwargs else call.kwargs
    return replace(call, kwargs=given, details=Rerunnable(rerun._replace(end=first + len(numbers)), tuple(numbers)))


def convolution_with_rerun(call: Node, original: Node) -> Node:
    """`call` computes one result of a convolution or of its backward."""
    result = call.results[0]
    if original.op == "aten.convolution_backward.default":
        original = replace(original, args=(*original.args[:-1], tuple(output is result for output in original.outputs)))
    is_signal = len(result.type.shape) == 3 or original.args[0].type.shape[2] == 1
    return with_rerun(call, original, is_signal or (result.layout_copy_of or result).type.strides[1] != 1)
