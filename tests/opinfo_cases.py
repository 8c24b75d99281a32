"""Turns PyTorch's OpInfo database into calls of functions that take only tensors."""

import importlib.util
import itertools
import random
import sys
import types
import unittest
from collections.abc import Callable
from typing import NamedTuple

import torch

from foregrad.operators import RULES, RULES_IN_LAYOUT
from foregrad.table.loader import builtin_table

if not importlib.util.find_spec("expecttest"):  # torch's tests derive from its class, and OpInfo uses nothing of that
    sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)

with torch.backends.__allow_nonbracketed_mutation():  # the import would lock torch.backends for every other test
    from torch.testing._internal import common_methods_invocations as database
    from torch.testing._internal.common_utils import noncontiguous_like
    from torch.testing._internal.opinfo import core

# The random operators seed the generator themselves. Here it is seeded from outside, as a user would.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

OPERATORS = {op.full_name: op for op in database.op_db if torch.float32 in op.supported_dtypes("cpu")}

# Table entries and decompositions that OpInfo reaches under another name than their own.
_OTHER_NAMES = {"__rdiv__", "__rmod__", "__rpow__", "__rsub__", "cross_entropy", "select", "slice", "to", "true_divide"}
_OTHER_NAMES |= {"conv1d", "linalg.vector_norm", "prelu", "upsample_nearest"}
_FUSED_NAMES = _OTHER_NAMES | {
    spelling
    for name in (overload.split(".")[1] for overload in (*builtin_table().operators, *RULES, *RULES_IN_LAYOUT))
    for spelling in (name, name.removeprefix("_").removeprefix("native_").removesuffix("_forward"))
}
FUSED = {
    op.full_name: op
    for op in database.op_db
    if op.name.removeprefix("nn.functional.").removeprefix("torch.ops.aten.").removesuffix(".default") in _FUSED_NAMES
}
_POINTWISE = {name.split(".")[1] for name, entry in builtin_table().operators.items() if "pointwise" in entry.tags}

EXTREMES = (float("inf"), float("-inf"), float("nan"))
SCALARS = (0, 1, 2, 3, -1, -2, 0.5, -0.5, -0.0, 2.7, 1e20, *EXTREMES)
VECTOR = 128  # ATen's loops leave no tail at a multiple of this length


class Case(NamedTuple):
    label: str
    function: Callable
    tensors: list[torch.Tensor]
    is_elementwise: bool = False


def spaced(tensor):
    return noncontiguous_like(tensor.contiguous())


def transposed(tensor):
    dims = list(reversed(range(tensor.dim())))
    return tensor.permute(dims).contiguous().permute(dims)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 2 else transposed(tensor)


def shuffled(tensor):
    """Each tensor in a layout of its own."""
    dims = random.sample(range(tensor.dim()), tensor.dim())
    packed = tensor.permute(dims).clone(memory_format=torch.contiguous_format)
    return (spaced(packed) if random.random() < 0.25 else packed).permute([*map(dims.index, range(len(dims)))])


def as_given(tensor):
    return tensor


def laid_out(case, layout):
    tensors = [
        layout(tensor.detach()).requires_grad_(tensor.requires_grad) if tensor.layout == torch.strided else tensor
        for tensor in case.tensors
    ]
    return case._replace(label=f"{case.label}, {layout.__name__}", tensors=tensors)


def sample_cases(op, dtype, limit, device="cpu"):
    """Up to `limit` of the operator's samples, chosen by a fixed seed. The layouts take turns."""
    samples = _samples(op, dtype, device)
    layouts = [as_given, spaced, transposed]
    if limit < len(layouts):
        random.Random(f"{op.full_name} {dtype}").shuffle(layouts)
    turns = [(position, (position + lap) % len(layouts)) for lap in range(3) for position in range(len(samples))]
    return [laid_out(_case(op, *samples[position]), layouts[turn]) for position, turn in turns[:limit]]


def layout_cases(op, dtype, limit):
    """`limit` cases, in which the layouts take turns. Samples with more dimensions, and so more layouts, go first."""
    cases = [_case(op, *sample) for sample in _samples(op, dtype, "cpu")]
    cases = [case for case in cases if all(tensor.layout == torch.strided for tensor in case.tensors)]
    by_rank = sorted(cases, key=lambda case: -max((item.dim() for item in case.tensors if item.numel()), default=0))
    turns = itertools.cycle(case for pair in zip(by_rank, cases, strict=True) for case in pair)
    layouts = itertools.cycle([channels_last, shuffled, shuffled, as_given, transposed])
    return [*itertools.islice(map(laid_out, turns, layouts), limit)]


def extreme_cases(op, dtype, device="cpu"):
    if isinstance(op, core.UnaryUfuncInfo | core.BinaryUfuncInfo):
        return _elementwise_extremes(op, dtype, device)
    # Any other operator gets infinities and NaN among the elements of an ordinary sample.
    cases = (_case(op, *sample) for sample in _samples(op, dtype, device))
    case = next((case for case in cases if case.tensors and case.tensors[0].numel() >= 2 * len(EXTREMES)), None)
    if case is None or not case.tensors[0].is_floating_point():
        return []
    first = case.tensors[0].detach().contiguous().clone()
    first.view(-1)[torch.randperm(first.numel())[: len(EXTREMES)]] = first.new_tensor(EXTREMES)
    if op.name.removeprefix("nn.functional.") in _POINTWISE and len(case.tensors) == 1:
        first, case = first.flatten().repeat(VECTOR), case._replace(is_elementwise=True)
    tensors = [first.requires_grad_(case.tensors[0].requires_grad), *case.tensors[1:]]
    return [case._replace(label=f"{case.label}, with infinities and NaN", tensors=tensors)]


def _elementwise_extremes(op, dtype, device):
    """OpInfo's small, large and non-finite values in one tensor, each paired with every other and with `SCALARS`."""
    values, needs_grad = _extreme_values(op, dtype).to(device), _is_differentiable(op, dtype, device)
    if isinstance(op, core.UnaryUfuncInfo):
        columns = [values]
    else:
        # An integer division by zero, or a negative power, would hide all the other pairs behind its error.
        limits = {} if dtype.is_floating_point else op.rhs_make_tensor_kwargs
        others = values[values != 0] if limits.get("exclude_zero") else values
        columns = torch.cartesian_prod(values, others).unbind(1)
    length = -(-len(columns[0]) // VECTOR) * VECTOR
    tensors = [column[torch.arange(length) % len(column)].requires_grad_(needs_grad) for column in columns]
    kwargs = op.sample_kwargs(device, dtype, tensors[0])[0]
    cases = [Case("extreme values", lambda *operands: op(*operands, **kwargs), tensors, is_elementwise=True)]
    if isinstance(op, core.BinaryUfuncInfo) and op.supports_rhs_python_scalar:
        scalars = [scalar for scalar in SCALARS if _accepts(op, values, scalar, **kwargs)]

        def with_scalars(tensor):
            return [op(tensor, scalar, **kwargs) for scalar in scalars]

        cases.append(Case(f"extreme values and {scalars}", with_scalars, [tensors[0].detach()], is_elementwise=True))
    return cases


def _extreme_values(op, dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    generators = [core.generate_elementwise_binary_small_value_tensors]
    generators += [core.generate_elementwise_binary_large_value_tensors] * (dtype.itemsize > 1)
    samples = itertools.chain(*(generate(op, device="cpu", dtype=dtype) for generate in generators))
    numbers = [number for sample in samples for number in sample.input.tolist()]
    numbers += [0.0, *EXTREMES] if dtype.is_floating_point else [0]
    return torch.tensor(list({repr(number): number for number in numbers}.values()), dtype=dtype)


def _accepts(op, *args, **kwargs):
    try:
        op(*args, **kwargs)
    except (RuntimeError, TypeError):
        return False
    return True


def _is_differentiable(op, dtype, device):
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return is_inexact and op.supports_autograd and dtype in op.supported_backward_dtypes(device)


def _samples(op, dtype, device):
    """Each sample with its position in the database, shuffled."""
    torch.manual_seed(0)
    random.seed(0)
    samples = list(enumerate(op.sample_inputs_func(op, device, dtype, _is_differentiable(op, dtype, device))))
    random.Random(f"{op.full_name} {dtype}").shuffle(samples)
    return samples


def _case(op, position, sample):
    tensors = {}
    _map_tensors(lambda tensor: tensors.setdefault(id(tensor), tensor), (sample.input, sample.args, sample.kwargs))

    def function(*given):
        replacements = dict(zip(tensors, given, strict=True))
        first, args, kwargs = _map_tensors(
            lambda tensor: replacements[id(tensor)], (sample.input, sample.args, sample.kwargs)
        )
        return op(first, *args, **kwargs)

    return Case(f"sample {position}: {sample.summary()}", function, list(tensors.values()))


def _map_tensors(change, item):
    if type(item) in (list, tuple):
        return type(item)(_map_tensors(change, part) for part in item)
    if type(item) is dict:
        return {name: _map_tensors(change, part) for name, part in item.items()}
    return change(item) if isinstance(item, torch.Tensor) else item
