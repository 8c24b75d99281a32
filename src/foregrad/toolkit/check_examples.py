"""Calls to check an operator on: private copies of the user's, other layouts of them, and ones made from a schema."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.tensor_types import tensors_in
from foregrad.toolkit import schemas
from foregrad.torch_compat import Operator

Example = dict[str, Any]  # the arguments of one call, by name

# The shape of the first tensor, and that of the others.
_SHAPES = [
    ((3, 4), (3, 4)),
    ((37,), (37,)),
    ((4, 4), (4, 4)),
    ((2, 3, 4), (2, 3, 4)),
    ((), ()),
    ((0, 4), (0, 4)),
    ((3, 4), (4,)),
    ((3, 1), (2, 1, 4)),
    ((3, 4), (4, 5)),
    ((2, 3, 3), (2, 3, 3)),
    ((2, 2, 4, 4), (2, 2, 4, 4)),
]
_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool)


def run(op: Operator, example: Example) -> list[Any]:
    """The results. Each call gets the same random numbers."""
    torch.default_generator.manual_seed(0)
    arguments = {
        name: item.clone_state() if isinstance(item, torch.Generator) else item for name, item in example.items()
    }
    return schemas.results_of(torch_compat.schema_of(op), op(**arguments))


def tensors_by_name(example: Example) -> Iterator[tuple[str, Tensor]]:
    return ((name, tensor) for name, item in example.items() for tensor in tensors_in(item))


def outputs_by_name(op: Operator, example: Example, results: list[Any]) -> list[tuple[str, Tensor]]:
    """All that a call made: its results, and the written arguments that are not among them."""
    found = [(result_name(results, at), tensor) for at, item in enumerate(results) for tensor in tensors_in(item)]
    written = schemas.written(torch_compat.schema_of(op))
    return found + [
        (f"the written {name!r}", tensor)
        for name, tensor in tensors_by_name(example)
        if name in written and not any(tensor is other for _, other in found)
    ]


def result_name(results: list[Any], position: int) -> str:
    return "the result" if len(results) == 1 else f"result {position}"


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def copied(example: Example) -> Example:
    """With the same strides, and sharing no memory with the original or with each other."""
    return _relaid(example, Tensor.stride)


def layouts(example: Example) -> tuple[Example, list[Example]]:
    """The same values as contiguous tensors, and in other layouts."""

    def contiguous(tensor: Tensor) -> tuple[int, ...]:
        return torch.empty(tensor.shape, device="meta").stride()

    def transposed(tensor: Tensor) -> tuple[int, ...]:
        return torch.empty(tensor.shape[::-1], device="meta").stride()[::-1]

    def with_gaps(tensor: Tensor) -> tuple[int, ...]:
        return tuple(2 * stride for stride in contiguous(tensor))

    plain = _relaid(example, contiguous)
    others = [copied(example), _relaid(example, transposed), _relaid(example, with_gaps)]
    # A kernel may walk all its arguments by the strides of one.
    if len(names := list(dict(tensors_by_name(example)))) > 1:
        others.append(plain | {names[-1]: others[1][names[-1]]})
    distinct = {describe(other): other for other in others}
    return plain, [other for text, other in distinct.items() if text != describe(plain)]


def _relaid(example: Example, strides_of: Callable[[Tensor], Any]) -> Example:
    def copy(tensor: Tensor) -> Tensor:
        if not is_strided(tensor):
            return tensor.detach().clone()
        shape, strides = tensor.shape, strides_of(tensor)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True) if size)
        # A kernel that takes a broadcast tensor to be contiguous still stays inside this memory.
        memory = torch.zeros(max(extent, tensor.numel()) + 1, dtype=tensor.dtype, device=tensor.device)
        positions = torch.arange(len(memory), device=tensor.device).as_strided(shape, strides)
        memory[positions] = tensor.detach()
        return memory.as_strided(shape, strides).detach()

    return torch_compat.map_tensors(copy, example)


def describe(example: Example) -> str:
    def text(item: Any) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(text, item))}]"
        if not isinstance(item, Tensor):
            return repr(item)
        if not is_strided(item):
            return f"{item.dtype} {item.layout}".replace("torch.", "")
        strides = "" if item.is_contiguous() else f" with strides {list(item.stride())}"
        return f"{str(item.dtype).removeprefix('torch.')}{list(item.shape)}{strides}"

    return ", ".join(f"{name}={text(item)}" for name, item in example.items())


def made_for(op: Operator) -> Iterator[Example]:
    """The same ones each time. The operator may well reject most of them."""
    schema, generator = torch_compat.schema_of(op), torch.Generator().manual_seed(0)
    for dtype, (position, shapes) in itertools.product(_DTYPES, enumerate(_SHAPES)):
        for is_varied in (False, True) if position < 3 or dtype == _DTYPES[0] else ():
            maker = _Maker(generator, dtype, shapes, is_varied)
            yield {
                argument.name: maker.argument(argument)
                for argument in schema.arguments
                if not argument.has_default_value() or (is_varied and maker.can_vary(argument))
            }


class _Maker:
    """A plain example has numbers of both signs, and leaves defaults alone. A varied one has numbers between 0 and 1,
    which most functions take, other options, and a broadcast tensor."""

    def __init__(self, generator: torch.Generator, dtype: torch.dtype, shapes: Any, is_varied: bool) -> None:
        self.generator, self.dtype, self.shapes, self.is_varied = generator, dtype, shapes, is_varied
        self.tensors, self.numbers = itertools.count(), itertools.count()

    def can_vary(self, argument: Any) -> bool:
        """An integer or a string may be a code, of which only the default is known to mean something."""
        kind = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
        return kind in ("Tensor", "number", "float") or str(argument.real_type) == "bool"

    def argument(self, argument: Any) -> Any:
        kind = argument.real_type
        if kind.kind() == "OptionalType":
            if not self.is_varied:
                return None
            kind = kind.getElementType()
        if kind.kind() != "ListType":
            return self._item(str(kind), argument)
        element = str(kind.getElementType())
        if "Tensor" in element:
            shape = self.shapes[next(self.tensors) > 0]
            return [self._tensor(argument, shape) for _ in range(2)]
        if element == "int" and argument.name in ("size", "shape"):
            return list(self.shapes[0])
        if element == "int" and argument.name == "dims":
            return list(range(len(self.shapes[0])))[::-1]
        return [self._item(element, argument)] * (argument.N or 1)

    def _item(self, kind: str, argument: Any) -> Any:
        match kind:
            case "Tensor" if argument.is_out:
                return self._tensor(argument, (0,))  # the operator resizes it
            case "Tensor":
                return self._tensor(argument, self.shapes[next(self.tensors) > 0])
            case "int" | "SymInt" if "dim" in argument.name or "axis" in argument.name:
                return -((next(self.numbers) + self.is_varied) % 2)
            case "number" if not self.dtype.is_floating_point:
                return 2 + next(self.numbers)
            case "number" | "float" | "complex":
                return 0.375 + 0.25 * next(self.numbers)
            case "bool":
                return not argument.default_value if argument.has_default_value() else self.is_varied
        return {"int": 1 + self.is_varied, "SymInt": 1 + self.is_varied, "ScalarType": self.dtype}.get(kind)

    def _tensor(self, argument: Any, shape: tuple[int, ...]) -> Tensor:
        dtype, is_index = self.dtype, argument.name in ("index", "indices")
        if is_index or dtype == torch.bool or argument.name in ("mask", "condition"):
            tensor = torch.randint(2, shape, generator=self.generator, device="cpu")
            return tensor if is_index else tensor.bool()
        if dtype == torch.int64:
            tensor = torch.randint(1, 4, shape, generator=self.generator, device="cpu")
        elif self.is_varied:
            tensor = 0.1 + 0.8 * torch.rand(shape, dtype=dtype, generator=self.generator, device="cpu")
        else:
            tensor = 2 * torch.randn(shape, dtype=dtype, generator=self.generator, device="cpu")
        is_broadcast = self.is_varied and shape == (3, 4) and not schemas.is_written(argument)
        return tensor[:1].expand(shape) if is_broadcast else tensor
