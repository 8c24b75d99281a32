"""Predicts the types of an operator's results, once for each distinct call."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture import probes
from foregrad.capture.operators import facts_of
from foregrad.capture.symbols import SMALLEST, Symbols
from foregrad.device_types import device_type
from foregrad.ir import sizes
from foregrad.ir.graph import Value, map_values, values_in
from foregrad.ir.sizes import Formula, Size
from foregrad.ir.types import INT64, Shape, TensorType, dense_strides
from foregrad.symbolic import SYMBOLIC, from_torch, to_torch
from foregrad.targets import target_of
from foregrad.tensor_types import allocate, from_torch_dtype, to_torch_dtype, type_of

MAX_PROBE_RANK = 12
_SIZED_BY_SCALARS = frozenset({"aten.arange", "aten.range"})
_LABELLED = ("aten.nll_loss_forward", "aten.nll_loss_backward")
_RESIZERS = ("aten.upsample_", "aten._upsample_")
_NORMALIZING = frozenset(f"aten.native_{kind}_norm{end}" for kind in ("batch", "layer") for end in ("", "_backward"))
_ALIKE_EVERYWHERE = probes.packets(
    "mm bmm addmm baddbmm sum mean cat slice_backward select_backward embedding_dense_backward nll_loss_forward "
    "nll_loss_backward _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data"
)
_NORMS = ("aten.native_layer_norm", "aten.native_group_norm", "aten.native_batch_norm", "aten._native_batch_norm")


class Placed(NamedTuple):
    """The result of a view operator."""

    type: TensorType
    offset: Size  # from the first element of its source


@dataclass(frozen=True)
class _Call:
    key: Any
    op: torch_compat.Operator = field(compare=False)
    args: tuple[Any, ...] = field(compare=False)
    kwargs: Mapping[str, Any] = field(compare=False)

    def run(self, make: Callable[[TensorType], Tensor], number: Callable[[Formula], Any]) -> tuple[Any, list[Tensor]]:
        operands: list[Tensor] = []

        def convert(item: Any) -> Any:
            if isinstance(item, Value):
                operands.append(make(item.type))
                return operands[-1]
            if isinstance(item, Formula):
                return number(item)
            return [convert(part) for part in item] if type(item) is tuple else item

        args, kwargs = convert(self.args), {name: convert(item) for name, item in self.kwargs.items()}
        function = torch_compat.callable_for(str(self.op), self.args)
        return corrected(self.op, args, function(*args, **kwargs)), operands


def corrected(op: Any, args: Sequence[Any], fakes: Any) -> Any:
    """For FX graphs and GPUs, where no kernel is probed: statistics that are wider than torch's rules say.

    On the CPU, a norm with float32 weights gives float32 statistics of 16-bit data. So does every weight norm. In 2.11
    the rules also miss that attention's statistics of float64 data are float64.
    """
    if op is torch.ops.aten._weight_norm_interface.default and args[0].itemsize == 2:
        return fakes[0], fakes[1].float()
    if op is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default and args[0].dtype == torch.float64:
        return fakes[0], fakes[1].double()
    if not (isinstance(op, torch_compat.Operator) and facts_of(op).packet.startswith(_NORMS)):
        return fakes
    has_wide_weights = any(isinstance(item, Tensor) and item.dtype == torch.float32 for item in args)
    if "backward" in op.name() or not has_wide_weights or args[0].itemsize != 2:
        return fakes
    if not device_type(args[0]).keeps_wide_statistics:
        return fakes
    return fakes[0], fakes[1].float(), fakes[2].float(), *fakes[3:]


def predict(op: torch_compat.Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any], symbols: Symbols) -> Any:
    """The results, nested as the operator returns them, with a `TensorType` or a `Placed` for each tensor."""
    if symbols.in_use and facts_of(op).packet not in _SIZED_BY_SCALARS:
        args, kwargs = _with_hinted_scalars(op, args, kwargs)
    if facts_of(op).packet in _LABELLED:
        args = map_values(_with_wide_labels, args)
    settings = torch.get_default_dtype(), torch_compat.backend_flags(), torch_compat.redefinitions
    key = op, _key(args), _key(tuple(kwargs.items())), settings
    call = _Call(key, op, args, kwargs)
    if not (symbols.in_use and sizes.is_symbolic(key)):
        return _predict_static(call)
    results, conditions = symbols.predictions.get(key, (None, None))
    if conditions is None or not all(map(sizes.evaluate, conditions)):
        with symbols.sending((conditions := list[Formula]()).append):
            results = _predict(call, symbols)
        symbols.predictions[key] = results, conditions
    for condition in conditions:
        symbols.assume(condition)
    return results


def _with_wide_labels(value: Value) -> Value:
    """The kernels take bytes too, but their shape rules do not."""
    return Value(value.type._replace(dtype=INT64)) if value.type.dtype.name == "uint8" else value


def _with_hinted_scalars(op: torch_compat.Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """A number that is data, and no size, has no bearing on the types."""
    scalars = facts_of(op).scalars
    return (
        tuple(sizes.evaluate(item) if position in scalars else item for position, item in enumerate(args)),
        {name: sizes.evaluate(item) if name in scalars else item for name, item in kwargs.items()},
    )


def _key(item: Any) -> Any:
    if type(item) is tuple:
        return tuple([_key(part) for part in item])
    return item.type if type(item) is Value else (type(item), item)


@functools.lru_cache(maxsize=1 << 14)
def _predict_static(call: _Call) -> Any:
    return _predict(call, None)


def _predict(call: _Call, symbols: Symbols | None) -> Any:
    facts = facts_of(call.op)
    types = [value.type for value in values_in((*call.args, *call.kwargs.values()))]
    if facts.is_pointwise and not facts.written and torch_compat.returns_one_tensor(facts.name):
        devices = {type.device for type in types if type.shape or not device_type(type).is_host}
        ordinary = types and all(type.numel and len(type.shape) <= MAX_PROBE_RANK for type in types)
        if ordinary and all(device_type(type).is_host for type in types):
            result = _from_small_probe(call, types)
            # A small probe has no room for a stride that lies between two others.
            return _probed(call, types, result) if any(map(probes.has_stray_stride, types)) else result
        # A GPU's kernels share the CPU's rules for dtypes and layouts, but may take more dtypes.
        if ordinary and len(devices) == 1 and target_of(device := devices.pop()).has_kernels:
            with contextlib.suppress(RuntimeError):
                return _from_small_probe(call, types)._replace(device=device)
    if facts.packet == "aten._grouped_mm" and device_type(types[0]).is_host:
        return _grouped_matmul(call, *types)
    if symbols and facts.packet in _NORMALIZING and (results := _normalized(call)):
        return results
    is_resizer = facts.packet.startswith(_RESIZERS) and facts.name.endswith(".default")
    results = _resized(call, symbols) if symbols and is_resizer else _from_rule(call, types, symbols)
    return _probed(call, types, results)


def _probed(call: _Call, types: list[TensorType], results: Any) -> Any:
    facts, leaves = facts_of(call.op), _leaves(results)
    predicted = [leaf.type if isinstance(leaf, Placed) else leaf for leaf in leaves]
    if not probes.is_worth_probing(facts, types, [type for type in predicted if isinstance(type, TensorType)]):
        return results
    if facts.packet.startswith("aten.rand") and facts.packet.endswith("_like"):
        call = replace(call, op=torch.ops.aten.empty_like.default, args=call.args[:1])
    elif facts.uses_rng(call.args, call.kwargs):
        if facts.positions.get("generator", -1) < len(call.args):
            return results
        call = replace(call, kwargs={**call.kwargs, "generator": torch.Generator()})
    divides_integers = facts.is_pointwise and any(type.dtype.is_integer for type in types)
    try:
        reals = iter(_leaves(call.run(probes.ones if divides_integers else probes.zeros, sizes.evaluate)[0]))
    except (RuntimeError, IndexError, ValueError):  # zeros do not suit it. If nothing does, the call will say so.
        return results

    def probed(result: Any) -> Any:
        real = next(reals, None)
        if isinstance(result, Placed):
            return result._replace(type=probes.as_probed(result.type, real))
        return probes.as_probed(result, real) if isinstance(result, TensorType) else result

    return map_results(probed, results)


def _leaves(results: Any) -> list[Any]:
    leaves: list[Any] = []
    map_results(leaves.append, results)
    return leaves


def _from_rule(call: _Call, types: list[TensorType], symbols: Symbols | None) -> Any:
    facts = facts_of(call.op)
    fakes = _SymbolicFakes(symbols) if symbols else _Metas() if _ignores_device(call, types) else _Fakes()
    with torch_compat.without_logged_errors():
        results, operands = fakes.run(call)
    if facts.written and [fakes.type_of(operand).shape for operand in operands] != [type.shape for type in types]:
        raise NotImplementedError("it resizes an argument")

    def describe(result: Any) -> Any:
        if not isinstance(result, Tensor):
            return fakes.meaning_of(result)
        if facts.is_view and (result.is_conj() or result.is_neg()):
            raise NotImplementedError("it makes a lazy view of a tensor whose sizes vary")
        type = fakes.type_of(strided(result))
        return Placed(type, fakes.meaning_of(result.storage_offset())) if facts.is_view else type

    return map_results(describe, results)


def _resized(call: _Call, symbols: Symbols) -> TensorType:
    """Few of these have a rule that takes symbols, but each is told the size of its result."""
    hinted = map_values(lambda value: Value(sizes.evaluate(value.type)), call.args)
    type = type_of(_Fakes().run(replace(call, args=hinted))[0])
    shape = (
        call.args[2] if facts_of(call.op).packet.endswith("backward") else (*call.args[0].type.shape[:2], *call.args[1])
    )
    return symbols.settled(type._replace(shape=shape, strides=dense_strides(shape, type.dim_order)))


def _normalized(call: _Call) -> tuple[Any, ...] | None:
    """With symbols, torch's rules for the norms take most of a trace's time."""
    given = torch_compat.bind(str(call.op), call.args, call.kwargs)
    shape, is_by_rows = given["input"].type.shape, "normalized_shape" in given
    kept = len(shape) - len(given["normalized_shape"]) if is_by_rows else 0
    statistics = (*shape[:kept], *[1] * (len(shape) - kept))
    operands = [value.type.shape for value in values_in(call.args)]
    is_regular = all(other in (shape, statistics) or (len(other) == 1 and type(other[0]) is int) for other in operands)
    if not is_regular or sizes.is_symbolic((shape[kept:], given["normalized_shape"]) if is_by_rows else shape[1:2]):
        return None
    hinted = sizes.evaluate(map_values(lambda value: Value(sizes.evaluate(value.type)), call.args))
    found = predict(call.op, hinted, call.kwargs, Symbols(enabled=False))
    has_statistics = is_by_rows and "mean" not in given

    def with_formulas(type: TensorType, shape: Shape) -> TensorType:
        dense = type._replace(shape=shape, strides=dense_strides(shape))
        return dense._replace(strides=probes.strides_for(dense, type))

    first, *others = found
    return first and with_formulas(first, shape), *(
        with_formulas(t, statistics) if has_statistics else t for t in others
    )


def _grouped_matmul(call: _Call, left: TensorType, right: TensorType, *ends: TensorType) -> TensorType:
    """torch's rule takes only bfloat16. On empty groups the kernel gives its errors and its padding of rows."""
    found = type_of(call.run(probes.zeros, sizes.evaluate)[0])
    groups, *others = *left.shape[:-2], *right.shape[:-2], *(type.shape[0] for type in ends)
    for size, other in (*((groups, other) for other in others), (left.shape[-1], right.shape[-2])):
        if not sizes.equal(size, other):
            raise NotImplementedError("the sizes of its operands differ")
    shape = (groups, left.shape[-2], sizes.pin(right.shape[-1]))[-len(found.shape) :]
    return found._replace(shape=shape, strides=dense_strides((*shape[:-1], found.strides[-2])))


def map_results(change: Callable[[Any], Any], results: Any) -> Any:
    if type(results) in (TensorType, Placed) or not isinstance(results, list | tuple):
        return change(results)
    return (list if isinstance(results, list) else tuple)([map_results(change, part) for part in results])


def strided(result: Tensor) -> Tensor:
    if result.layout not in (torch.strided, torch.sparse_coo) or result.is_quantized or result.is_nested:
        raise NotImplementedError("its result is not a strided tensor")
    return result


class _Fakes:
    """Runs torch's shape rules."""

    def run(self, call: _Call) -> tuple[Any, list[Tensor]]:
        with torch_compat.fake_mode():
            return call.run(allocate, sizes.evaluate)

    def type_of(self, fake: Tensor) -> TensorType:
        return type_of(fake)

    def meaning_of(self, number: Any) -> Any:
        return number


class _Metas(_Fakes):
    """Runs the same rules in a quarter of the time, but does not tell them the device."""

    def run(self, call: _Call) -> tuple[Any, list[Tensor]]:
        self.device = next(values_in(call.args)).type.device
        return call.run(lambda type: allocate(type._replace(device="meta")), sizes.evaluate)

    def type_of(self, fake: Tensor) -> TensorType:
        return type_of(fake)._replace(device=self.device)


def _ignores_device(call: _Call, types: list[TensorType]) -> bool:
    packet = facts_of(call.op).packet
    if packet in _NORMALIZING:  # the CPU's statistics differ in 16 bits, and where none are computed
        is_evaluating = packet == "aten.native_batch_norm" and not call.args[5]
        if is_evaluating or any(type.dtype.itemsize == 2 for type in types):
            return False
    elif packet not in _ALIKE_EVERYWHERE:
        return False
    return bool(types) and all(device_type(type).is_host and not type.sparse for type in types)


class _SymbolicFakes(_Fakes):
    """Each atom of our formulas is one of torch's symbols, for the length of one call."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols, self.fake, self.atoms = symbols, torch_compat.SymbolicFakeMode(), dict[str, Any]()

    def run(self, call: _Call) -> tuple[Any, list[Tensor]]:
        def make(type: TensorType) -> Tensor:
            shape, strides = (tuple(map(self._stand_in, numbers)) for numbers in type[:2])
            return allocate(type._replace(shape=shape, strides=strides))

        with self.fake.mode, torch_compat.taking_symbolic_sizes():
            results = call.run(make, self._stand_in)
        for assumption in self.fake.assumptions():
            bool(assumption)  # asking is assuming
        return results

    def type_of(self, fake: Tensor) -> TensorType:
        shape = tuple(map(self.meaning_of, fake.shape))
        strides = dense_strides(shape) if fake.is_sparse else tuple(map(self.meaning_of, fake.stride()))
        type = TensorType(shape, strides, from_torch_dtype(fake.dtype), str(fake.device), fake.is_sparse)
        return self.symbols.settled(type)

    def meaning_of(self, number: Any) -> Any:
        return from_torch(self.fake.meaning_of(number)) if isinstance(number, SYMBOLIC) else number

    def _stand_in(self, number: Any) -> Any:
        if sizes.kind_of(number) is not int:
            return sizes.pin(number)
        return sum(math.prod(map(self._atom, factors), start=scale) for factors, scale in sizes.terms_of(number))

    def _atom(self, text: str) -> Any:
        if text not in self.atoms:
            atom = self.symbols.atom(text)
            sign = -1 if sizes.evaluate(atom) < 0 else 1
            # torch's symbols are at least 2. A remainder or a count of tiles, as in padded attention, need not be.
            shift = SMALLEST if "%" in text or "ceil" in text else 0
            size = atom * sign + shift
            if size >= SMALLEST:
                self.atoms[text] = sign * (self.fake.size_for(to_torch(size), sizes.evaluate(size)) - shift)
            else:
                self.atoms[text] = sizes.pin(atom)
        return self.atoms[text]


def _broadcast(shapes: list[Shape]) -> Shape:
    result: list[Size] = []
    for dim in range(-max(map(len, shapes)), 0):
        first, *others = [shape[dim] for shape in shapes if len(shape) >= -dim and shape[dim] != 1] or [1]
        if not all(sizes.equal(first, other) for other in others):
            raise RuntimeError(f"the shapes {', '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        result.append(next((size for size in others if isinstance(size, int)), first))
    return tuple(result)


def _from_small_probe(call: _Call, types: list[TensorType]) -> TensorType:
    """Runs the real kernel with every size cut to 2. That gives eager's own dtype, layout and errors, and quickly."""
    shape = _broadcast([type.shape for type in types])
    result, _ = call.run(lambda type: _small_probe(sizes.evaluate(type)), sizes.evaluate)
    if result.shape != tuple(min(size, 2) for size in sizes.evaluate(shape)):
        raise NotImplementedError("it is tagged pointwise, but does not broadcast")
    order = sorted(range(len(shape)), key=lambda dim: (-result.stride(dim), shape[dim] == 1))
    return type_of(result)._replace(shape=shape, strides=dense_strides(shape, order))


def _small_probe(type: TensorType) -> Tensor:
    """Ones, with strides in the same order and with gaps in the same places."""
    strides, small, real = {0: 0}, 1, 1
    for stride in sorted(set(type.strides) - {0}):
        strides[stride] = small = small * (1 if stride == real else 2)
        size = max(size for size, other in zip(type.shape, type.strides, strict=True) if other == stride)
        small, real = small * min(size, 2), stride * size
    # Dimensions with one stride overlap, and reach further.
    memory = torch.ones(small * max(len(type.shape), 1), dtype=to_torch_dtype(type.dtype), device="cpu")
    return memory.as_strided([min(size, 2) for size in type.shape], [strides[stride] for stride in type.strides])
