"""The kernels of one table operator, and of the in-place and out= forms that follow from it."""

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.tracer import active_tracer
from foregrad.runtime.tangents import is_dual
from foregrad.table.schema import Parameter, Schema
from foregrad.tensor_types import tensors_in
from foregrad.toolkit.table_autograd import Derivatives
from foregrad.toolkit.table_formula import Formula, blank_like, common_dtype, laid_out
from foregrad.toolkit.table_loops import Loops
from foregrad.toolkit.table_programs import Programs
from foregrad.torch_compat import dispatcher

Kernels = Mapping[str, Callable[..., Any]]  # by dispatch key
MAX_USUAL = 8


class Signature:
    """The dispatcher leaves out arguments that equal their defaults. Kernels here take all of them, in order."""

    def __init__(self, schema: Schema) -> None:
        self.names = [item.name for item in schema.parameters]
        self.defaults = tuple(None if item.default is None else _default(item) for item in schema.parameters)
        self.count = sum(not item.keyword_only for item in schema.parameters)

    def values(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        rest = self.defaults[len(args) :]
        return args + (tuple(map(kwargs.get, self.names[len(args) :], rest)) if kwargs else rest)

    def call(self, function: Callable[..., Any], values: Sequence[Any], **more: Any) -> Any:
        keywords = zip(self.names[self.count :], values[self.count :], strict=True)
        return function(*values[: self.count], **dict(keywords), **more)

    def taking(self, kernel: Callable[[Sequence[Any]], Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: kernel(self.values(args, kwargs))


def _default(parameter: Parameter) -> Any:
    value, type = parameter.default_value, parameter.type
    if value is None:
        return None
    if type.base in ("ScalarType", "Layout", "MemoryFormat"):
        return getattr(torch, value)
    if type.length and not isinstance(value, list):
        return [value] * int(type.length)
    return float(value) if type.base == "float" and type.length is None else value


class TableOperator:
    def __init__(self, name: str, schema: Schema, formula: Formula, user_kernels: Kernels, outs: Sequence[str]) -> None:
        """`schema` writes nothing. The user's kernels fill the arguments `outs` if there are any."""
        self.name, self.signature, self.formula, self.entry = name, Signature(schema), formula, formula.entry
        self.user_kernels, self.outs = user_kernels, outs
        self.loops, self.programs = Loops(formula), Programs(formula)
        self.derivatives = Derivatives(formula, self._below_autograd)
        # Whether the body gives the kernel for the CPU, and for a GPU.
        self.is_looped, self.is_fused_on_gpu = (
            bool(self.entry.body) and user_kernels.keys().isdisjoint([key, "CompositeExplicitAutograd"])
            for key in ("CPU", "CUDA")
        )
        # For calls that give just the leading tensors: a guard, the loop, its defaults, and the default dtype.
        self.usual: list[tuple[Callable[..., bool], Callable[..., Tensor], Sequence[Any], torch.dtype]] = []
        self.leading_tensors = len([*itertools.takewhile(lambda item: str(item.type) == "Tensor", schema.parameters)])
        self.op: Any = None  # once it is defined

    def kernels(self) -> dict[str, Callable[..., Any]]:
        found: dict[str, Callable[[Sequence[Any]], Any]] = {}
        if self.entry.body:
            found = dict.fromkeys(
                ["CompositeExplicitAutograd", "Meta"], lambda values: laid_out(self.formula(values), values)
            )
            found["FuncTorchDynamicLayerFrontMode"] = self.derivatives.transparent
        if self.is_looped:
            found["CPU"] = self.loops.run
        if self.is_fused_on_gpu:
            found["CUDA"] = self.programs.run
        if self.outs and not self.entry.body:
            found["Meta"] = self._blanks
        for key in self.user_kernels:
            found[key] = self._blanks if key == "Meta" and self.outs else self._user_kernel(key)
        return {key: self.signature.taking(kernel) for key, kernel in found.items()}

    def autograd(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        is_dual_call = torch_compat.in_forward_mode() and any(map(is_dual, tensors_in((*args, *kwargs.values()))))
        is_recorded = dispatcher.any_requires_grad(*args, **kwargs) and torch.is_grad_enabled()
        if not (is_dual_call or is_recorded) and self.is_looped and dispatcher.are_plain_cpu_keys(keys):
            return self._loop(args, kwargs)  # spares a second trip through the dispatcher
        if not (is_dual_call or is_recorded) and self.is_fused_on_gpu and dispatcher.are_plain_cuda_keys(keys):
            return self._run_program(args, kwargs)
        values = self.signature.values(args, kwargs)
        if is_dual_call:
            return self.derivatives.transparent(values)
        if torch_compat.dispatch_mode_count() and active_tracer() and self.entry.body:
            return laid_out(self.derivatives.transparent(values), values)
        return self.derivatives.recorded(values) if is_recorded else self._below_autograd(values)

    def _loop(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        values = self.signature.values(args, kwargs)
        result = self.loops.run(values)
        if self._is_usual(args, kwargs) and (kernel := self.loops.kernel_for(values)):
            self._remember(args, kernel.fresh, kernel.operands(values)[len(args) :])
        return result

    def _run_program(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        values = self.signature.values(args, kwargs)
        result = self.programs.run(values)
        if self._is_usual(args, kwargs):
            self._remember(args, lambda *values: self.programs.run(values), values[len(args) :])
        return result

    def _is_usual(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        is_plain = not kwargs and len(args) == self.leading_tensors and not dispatcher.any_requires_grad(*args)
        return is_plain and len(self.usual) < MAX_USUAL

    def _remember(self, args: tuple[Any, ...], kernel: Callable[..., Tensor], defaults: Sequence[Any]) -> None:
        guard = torch_compat.tensor_guard(args, [([None] * tensor.dim(),) * 2 for tensor in args])
        if guard(*args) and not any(known(*args) for known, *_ in self.usual):
            self.usual.append((guard, kernel, defaults, torch.get_default_dtype()))

    def shortcut(self, dispatch: Callable[..., Any]) -> Callable[..., Any]:
        """A call like one that the dispatcher has sent straight to a loop skips it, and costs half as much."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if not (kwargs or len(args) != self.leading_tensors or dispatcher.are_calls_watched()):
                for guard, loop, defaults, dtype in self.usual:
                    if guard(*args) and dtype is torch.get_default_dtype():
                        return loop(*args, *defaults)
            return dispatch(*args, **kwargs)

        return call

    def inlined(self, *args: Any, **kwargs: Any) -> Any:
        """As another body calls it, with its stated derivatives."""
        if len(args) > len(self.signature.names) or not kwargs.keys() <= {*self.signature.names}:
            raise TypeError(f"{self.name} takes only {', '.join(self.signature.names)}")
        return self.derivatives.transparent(self.signature.values(args, kwargs))

    def _below_autograd(self, values: Sequence[Any]) -> Any:
        if self.is_looped and _are_plain(values):
            return self.loops.run(values)
        if self.is_fused_on_gpu and _are_plain(values, on_gpu=True):
            return self.programs.run(values)
        with dispatcher.without_autograd():
            return self.signature.call(self.op, values)

    def _user_kernel(self, key: str) -> Callable[[Sequence[Any]], Any]:
        def kernel(values: Sequence[Any]) -> Any:
            if self.entry.checks_device:
                check_devices(self.name, values)
            if not self.outs:
                return self.signature.call(self.user_kernels[key], values)
            blanks = self._blanks(values)
            self.signature.call(self.user_kernels[key], values, **dict(zip(self.outs, tensors_in(blanks), strict=True)))
            return blanks

        return kernel

    def _blanks(self, values: Sequence[Any]) -> Any:
        """The shape rule of a structured kernel, and the allocation of its outputs."""
        tensors = [*tensors_in(values)]
        if "Meta" in self.user_kernels or self.entry.body:
            shapes = torch_compat.map_tensors(lambda tensor: tensor.to("meta"), list(values))
            results = (
                self.signature.call(self.user_kernels["Meta"], shapes)
                if "Meta" in self.user_kernels
                else self.formula(shapes)
            )
            results = results if "Meta" in self.user_kernels else laid_out(results, shapes)
            return torch_compat.map_tensors(lambda result: torch.empty_like(result, device=tensors[0].device), results)
        shape, dtype = torch.broadcast_shapes(*(tensor.shape for tensor in tensors)), common_dtype(tensors)
        blank = blank_like(shape, dtype, tensors)
        return tensors[0].new_empty(shape, dtype=dtype) if blank is None else blank

    def in_place(self, *args: Any, **kwargs: Any) -> Tensor:
        target, *rest = values = self.signature.values(args, kwargs)
        if self._loop_into(values, target):
            return target
        if torch.is_grad_enabled() and dispatcher.any_requires_grad(*args, **kwargs):
            # The backward needs the old contents.
            old = target.clone()
            values = old, *(old if value is target else value for value in rest)
        result = self._result_for(values, target)
        if result.shape != target.shape:
            raise RuntimeError(
                f"{self.name}_: the result's shape {list(result.shape)} is not that of its target, {list(target.shape)}"
            )
        return self._store(result, target)

    def out_form(self, names: Sequence[str]) -> Callable[..., Any]:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled() and dispatcher.any_requires_grad(*args, **kwargs):
                raise RuntimeError(
                    f"{self.name}: out= has no derivative, but an argument requires grad. Leave out= out."
                )
            outs = [kwargs.pop(name) for name in names]
            values = self.signature.values(args, kwargs)
            if len(outs) > 1:
                pairs = zip(self.signature.call(self.op, values), outs, strict=True)
                return tuple([self._store(result, out) for result, out in pairs])
            (out,) = outs
            return out if self._loop_into(values, out) else self._store(self._result_for(values, out), out)

        return kernel

    def _result_for(self, values: Sequence[Any], out: Tensor) -> Tensor:
        """On a GPU, that may be `out` itself."""
        if self.is_fused_on_gpu and _are_plain([out, *values], on_gpu=True) and not _is_tracked([out, *values]):
            return self.programs.run(values, out)
        return self.signature.call(self.op, values)

    def _loop_into(self, values: Sequence[Any], out: Tensor) -> bool:
        is_plain = self.is_looped and not _is_tracked([out, *values]) and _are_plain([out, *values])
        if not (is_plain and (kernel := self.loops.kernel_for(values))) or kernel.dtype != out.dtype:
            return False
        shapes = {tensor.shape for tensor in tensors_in(values)}
        if out.shape != (shapes.pop() if len(shapes) == 1 else torch.broadcast_shapes(*shapes)):
            return False
        kernel.into(*kernel.operands(values), out)
        return True

    def _store(self, result: Tensor, out: Tensor) -> Tensor:
        if result is out:
            return out
        if not torch.can_cast(result.dtype, out.dtype) or result.device != out.device:
            problem = f"is {result.dtype} on {result.device}, and can't be cast to {out.dtype} on {out.device}"
            raise RuntimeError(f"{self.name}: its result {problem}")
        if out.shape != result.shape:
            if out.numel():
                problem = f"was resized from {list(out.shape)} to {list(result.shape)}, though it had elements"
                warnings.warn(f"The output of {self.name} {problem}. Call resize_(0) on it first.", stacklevel=2)
            out.resize_(result.shape)
        return out.copy_(result)


def _are_plain(values: Sequence[Any], on_gpu: bool = False) -> bool:
    """Nothing stands between the call and its kernel for the CPU, or for a GPU."""
    if torch_compat.dispatch_mode_count() or torch_compat.in_func_transform():
        return False
    tensors = [value for value in values if isinstance(value, Tensor)]
    if on_gpu:
        return bool(tensors) and all(map(dispatcher.is_plain_cuda, tensors))
    return all(map(dispatcher.is_plain_cpu, tensors))


def _is_tracked(values: Sequence[Any]) -> bool:
    return torch_compat.in_forward_mode() or (torch.is_grad_enabled() and dispatcher.any_requires_grad(*values))


def check_devices(name: str, values: Sequence[Any]) -> None:
    devices = {str(tensor.device) for tensor in tensors_in(values) if tensor.dim() or not tensor.is_cpu}
    if len(devices) > 1:
        raise RuntimeError(f"{name} needs its tensors on one device, but they are on {' and '.join(sorted(devices))}")
