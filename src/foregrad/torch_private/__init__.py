"""Every private name of torch that foregrad uses, so that a new torch release touches one folder."""

import contextlib
import functools
import importlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental import sym_node
from torch.utils import _python_dispatch

from foregrad.ir.sizes import Formula

_C: Any = torch._C
Operator = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
Function = TypeVar("Function", bound=Callable[..., Any])

# Operators


def operator_named(name: str) -> Operator:
    """Never keep the result: when `torch.library` defines a name again, the old handle points at freed memory."""
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def operator_qualified(name: str) -> Operator:
    """By a name such as "aten::add.Tensor"."""
    return operator_named(name.replace("::", ".") + ("" if "." in name else ".default"))


def schema_of(op: Operator) -> Any:
    return op._schema


def bind(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """An operator's arguments by name and in schema order, with defaults filled in."""
    return {
        parameter.name: args[position] if position < len(args) else kwargs.get(parameter.name, parameter.default_value)
        for position, parameter in enumerate(operator_named(name)._schema.arguments)
    }


def wraps_numbers(name: str, args: Sequence[Any]) -> bool:
    """A dispatch mode is shown numbers where C++ had wrapped them as tensors. Those calls need another overload."""
    pairs = zip(operator_named(name)._schema.arguments, args, strict=False)
    numbers = int | float | complex | Formula
    return any(isinstance(item, numbers) and str(parameter.type) == "Tensor" for parameter, item in pairs)


def entry_point(name: str, wraps_numbers: bool) -> Callable[..., Any]:
    return operator_named(name).overloadpacket if wraps_numbers else operator_named(name)._op


def lasting_entry_point(name: str, wraps_numbers: bool) -> Callable[..., Any]:
    if name.startswith(("aten.", "prims.")):
        return entry_point(name, wraps_numbers)
    return lambda *args, **kwargs: entry_point(name, wraps_numbers)(*args, **kwargs)


def callable_for(name: str, args: Sequence[Any]) -> Callable[..., Any]:
    return entry_point(name, wraps_numbers(name, args))


def returns_one_tensor(name: str) -> bool:
    return [str(result.type) for result in operator_named(name)._schema.returns] == ["Tensor"]


def is_composite(op: Operator) -> bool:
    """Whether the operator has no kernel but one that calls other operators."""
    if not _C._dispatch_has_kernel(op.name()):
        return False
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has("CompositeImplicitAutograd") and not any(map(has, ("CPU", "CUDA", "CompositeExplicitAutograd")))


def call_composite(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def multiplies_bfloat16() -> bool:
    """Whether this x86 processor has instructions for products of bfloat16."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


# Tensors

empty_cpu = _C._dynamo.guards._empty_strided_cpu
reinterpret = _C._dynamo.guards._reinterpret_tensor
make_wrapper: Any = Tensor._make_wrapper_subclass
as_subclass: Any = Tensor._make_subclass
no_torch_function_override = _C._disabled_torch_function_impl
tree_flatten, tree_unflatten = pytree.tree_flatten, pytree.tree_unflatten
tree_flatten_with_path, key_text = pytree.tree_flatten_with_path, pytree.keystr
map_leaves, map_tensors = pytree.tree_map, functools.partial(pytree.tree_map_only, Tensor)
register_container = pytree.register_pytree_node
is_container = pytree.SUPPORTED_NODES.__contains__
share_storage = torch._functionalize_unsafe_set


def has_symbolic_sizes(tensor: Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def mark_as_parameter(tensor: Tensor) -> None:
    tensor._is_param = True


def is_zero_tensor(tensor: Tensor) -> bool:
    """Autograd's all-zero tensor, which has no memory."""
    return tensor._is_zerotensor()


def negated_view(tensor: Tensor) -> Tensor:
    return torch._neg_view(tensor)


def overrides_operators(kind: type) -> bool:
    if kind is Tensor:
        return False
    dispatches = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__  # type: ignore[attr-defined]
    return dispatches or kind.__torch_function__ is not no_torch_function_override  # type: ignore[attr-defined]


def finish_collective(tensor: Any) -> None:
    if type(tensor).__name__ == "AsyncCollectiveTensor" and not overrides_operators(type(tensor.elem)):
        tensor.trigger_wait()


def share_ragged_size(jagged: Any, shape: Sequence[Any]) -> None:
    """Gives the ragged size in `shape` to jagged tensors that are later built on the same offsets as this one."""
    from torch.nested._internal.nested_tensor import _tensor_symint_registry

    _tensor_symint_registry[jagged._offsets if jagged._lengths is None else jagged._lengths] = shape[jagged._ragged_idx]


def tensor_guard(tensors: Sequence[Tensor], layouts: Sequence[Any] = ()) -> Callable[..., bool]:
    """A check, in C++, that tensors match these in class, dispatch keys, dtype, device, layout and requires_grad.

    `layouts` gives each one's shape and strides. Those that are formulas are not checked. It fails if one tensor
    is given twice.
    """
    layouts = layouts or [(tensor.shape, tensor.stride()) for tensor in tensors]
    sizes, strides = ([[n if type(n) is int else None for n in layout[part]] for layout in layouts] for part in (0, 1))
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


# Modes


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is already off, and the wrapper would import it


below_autograd = _C._AutoDispatchBelowADInplaceOrView
no_autocast = _C._DisableAutocast
no_dispatch_modes = _C._DisableTorchDispatch
no_function_modes = _C.DisableTorchFunction
any_autocast = _C._is_any_autocast_enabled
dispatch_mode_count = _C._len_torch_dispatch_stack
function_mode_count = _C._len_torch_function_stack
set_grad_enabled = _C._set_grad_enabled
is_deterministic = _C._get_deterministic_algorithms
is_profiling = functools.partial(getattr, torch.autograd.profiler, "_is_profiler_enabled")
no_python_dispatcher = _C._DisablePythonDispatcher
SymNode: Any = sym_node.SymNode


@contextlib.contextmanager
def taking_symbolic_sizes() -> Iterator[None]:
    """Some composite operators, such as matmul, take them only in their Python versions. FakeTensor's cache, which
    DTensor's shape rules go through, takes only torch's own kind."""
    from torch._dynamo import config

    with _C._EnablePythonDispatcher(), config.patch(fake_tensor_cache_enabled=False):
        yield


@functools.cache
def fake_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    mode = FakeTensorMode()
    mode.cache_enabled = False  # its callers remember the answers, and making its keys takes a third of the time
    return mode


class SymbolicFakeMode:
    """Runs torch's shape rules on sizes that stand for `SymInt`s of another kind, and translates what they conclude."""

    def __init__(self) -> None:
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.env = ShapeEnv(duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.mode, self.meanings = FakeTensorMode(shape_env=self.env), dict[Any, Any]()
        self.mode.cache_enabled = False

    def size_for(self, meaning: Any, value: int) -> Any:
        """`value` must be 2 or more, which the rules take for granted."""
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        symbol = self.env.create_symbol(value, ConstantSource(f"size{len(self.meanings)}"), DimDynamic.DYNAMIC)
        self.meanings[symbol] = meaning
        return self.env.create_symintnode(symbol, hint=value)

    def meaning_of(self, number: Any) -> Any:
        return self._translate(number.node.expr) if hasattr(number, "node") else number

    def assumptions(self) -> Iterator[Any]:
        asserted = (check for checks in self.env.deferred_runtime_asserts.values() for check in checks)
        guards: Any = (*self.env.guards, *asserted)
        return (self._translate(guard.expr) for guard in guards)

    def _translate(self, expression: Any) -> Any:
        return _interpret(expression, self.meanings)


def worked_out(number: Any, operands: Mapping[Any, Any]) -> Any:
    """One of torch's symbolic numbers, computed from a stand-in for each of its symbols."""
    return _interpret(number.node._expr, operands) if hasattr(number, "node") else number


def _interpret(expression: Any, operands: Any) -> Any:
    from torch.utils._sympy.interp import sympy_interp

    return sympy_interp(_python_arithmetic(), operands, expression)


@functools.cache
def _python_arithmetic() -> Any:
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    # The inherited division takes only sympy's numbers.
    return type("Arithmetic", (PythonReferenceAnalysis,), {"int_truediv": staticmethod(operator.truediv)})


@contextlib.contextmanager
def only_mode(mode: Any) -> Iterator[None]:
    with _python_dispatch._disable_current_modes(), mode:
        yield


def symbol_of(number: Any) -> Any:
    return number.node._expr


def hint_of(number: Any) -> int:
    return (number.node.hint or 1) if isinstance(number, torch.SymInt) else number


def tensor_meta(tensor: Tensor) -> Any:
    """What FX's passes find in a node's meta. Asking about contiguity would assume things of symbolic sizes."""
    from torch.fx.passes.shape_prop import _extract_tensor_metadata

    return _extract_tensor_metadata(tensor, include_contiguity=False)


def is_fake(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "FakeTensor"


def outside_fake_mode() -> Any:
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    return unset_fake_temporarily()


def in_fake_mode() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def is_data_dependent(error: Exception) -> bool:
    from torch._subclasses import fake_tensor

    return isinstance(error, fake_tensor.DataDependentOutputException | fake_tensor.DynamicOutputShapeException)


@contextlib.contextmanager
def marked_as_compiling() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling()` true, on which libraries skip checks that read tensors' values."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def without_dynamo(function: Callable[[], Any]) -> Any:
    """Calls the function with `torch.compile` doing nothing, and with torchbind methods shown to function modes."""
    from torch._higher_order_ops.torchbind import enable_torchbind_tracing

    def call() -> Any:
        with torch.compiler.set_stance("force_eager"), enable_torchbind_tracing(), _regions_inlined():
            return function()

    return torch.compiler.disable(call)()


@contextlib.contextmanager
def _regions_inlined() -> Iterator[None]:
    """In torch 2.11 a `nested_compile_region` that finds `is_compiling()` true calls itself until Dynamo takes over."""
    regions: Any = importlib.import_module("torch._higher_order_ops.invoke_subgraph")
    before, regions.invoke_subgraph_placeholder = regions.invoke_subgraph_placeholder, operator.call
    try:
        yield
    finally:
        regions.invoke_subgraph_placeholder = before


@contextlib.contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    stack = []
    while hooks := _C._autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(stack):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


def hidden_from_dynamo(function: Function) -> Function:
    """Like `torch.compiler.disable`, with no cost per call and no import of Dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


# Autograd

current_node = _C._current_autograd_node
current_backward_id = _C._current_graph_task_id
next_sequence_number = _C._autograd._get_sequence_nr


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def gradient_shape(node: Any, index: int) -> Any:
    return node._input_metadata[index].shape


def is_python_node(node: Any) -> bool:
    return isinstance(node, BackwardCFunction)


def native_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python prologue, which serves only torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def call_backward_directly(function: Any) -> None:
    """Spares each backward of an autograd Function the two Python frames that look for a `vjp`."""
    function._backward_cls.apply = function.backward


# False under `autograd.grad` and `backward(inputs=...)`.
backward_needs_everything = torch.autograd.Variable._execution_engine.is_checkpoint_valid


def backward_needs(node: Any) -> bool:
    try:
        return node is not None and _C._will_engine_execute_node(node)
    except RuntimeError:  # raised exactly for a leaf that autograd.grad was asked about
        return True


release_saved_tensors = _C._FunctionBase.maybe_clear_saved_tensors  # it does nothing if the graph is retained


# Transforms

in_func_transform = _C._are_functorch_transforms_active
forward_mode_level = functools.partial(getattr, forward_ad, "_current_level")


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed(tensor: Tensor) -> bool:
    return _C._functorch.is_functorch_wrapped_tensor(tensor) or _C._functorch.is_legacy_batchedtensor(tensor)


def _innermost_legacy_level(tensor: Tensor) -> int:
    """torch counts the levels for each thread, and a GPU's backward runs on a thread whose count is 0."""
    level = 0
    while _C._functorch.is_legacy_batchedtensor(tensor):
        tensor = torch._remove_batch_dim(tensor, level := level + 1, 1, 0)
    return level


@contextlib.contextmanager
def outside_vmap(tensors: Sequence[Tensor]) -> Iterator[tuple[list[Tensor], Callable[[Tensor], Tensor]] | None]:
    """Steps out of the innermost vmap. Gives each tensor with that batch as its first dimension (of size 1 if it has
    none), and the way back in. Gives None inside any other transform."""
    functorch = _C._functorch
    if not in_func_transform():  # the older vmap, behind is_grads_batched
        level = max(map(_innermost_legacy_level, tensors))
        unbatched = [torch._remove_batch_dim(tensor, level, 1, 0) for tensor in tensors]
        with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C._parse_dispatch_key("VmapMode"))):
            yield unbatched, lambda tensor: torch._add_batch_dim(tensor, 0, level)
        return
    interpreter = functorch.peek_interpreter_stack()
    if interpreter.key() != functorch.TransformType.Vmap:
        yield None
        return
    level, layer = interpreter.level(), functorch.pop_dynamic_layer_stack()
    try:
        unbatched = [functorch._remove_batch_dim(tensor, level, 1, 0) for tensor in tensors]
        yield unbatched, lambda tensor: functorch._add_batch_dim(tensor, 0, level)
    finally:
        functorch.push_dynamic_layer_stack(layer)


# FX


def take_two_lists(graph: Any, primals: int, tangents: int, outputs: Any) -> None:
    """Makes a flat graph's code take `primals, tangents`, and return its outputs nested like `outputs`."""
    from torch.fx.graph import _PyTreeCodeGen, _PyTreeInfo

    inputs = tree_flatten(([0] * primals, [0] * tangents))[1]
    graph.set_codegen(_PyTreeCodeGen(_PyTreeInfo(["primals", "tangents"], inputs, tree_flatten(outputs)[1])))


def is_boxed(function: Any) -> bool:
    return getattr(function, "_boxed_call", False)


def mark_as_boxed(function: Function) -> Function:
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


# Dynamo


def example_value(node: Any, default: Any = None) -> Any:
    """What Dynamo computed for a node of its graph, with fake tensors and its own symbols."""
    return node.meta.get("example_value", default)


def graph_break_at(graph: Any) -> Any:
    """The user's frames, if Dynamo ended this graph before the end of the function."""
    reason = getattr(graph, "compile_subgraph_reason", None)
    return reason.user_stack if reason and reason.graph_break else None


def is_torchbind_object(example: Any) -> bool:
    return isinstance(getattr(example, "real_obj", example), torch.ScriptObject)


def checkpoint_policy(body: Any) -> Callable[..., Any] | None:
    """That of a selective checkpoint, which Dynamo leaves on the module that is its body."""
    make_contexts = body.meta.get("_checkpoint_context_fn")
    return getattr(make_contexts()[0], "policy_fn", None) if make_contexts else None


def dynamo_symbols(example: Any) -> list[str | None]:
    """For each size of a tensor, or for a number, its expression if Dynamo lets it vary."""
    numbers = example.shape if isinstance(example, Tensor) else [example]
    expressions = [
        getattr(number.node, "expr", None) if isinstance(number, torch.SymInt | torch.SymFloat) else None
        for number in numbers
    ]
    return [None if item is None or item.is_number else str(item) for item in expressions]


# Modules

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOK_TABLES = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOK_TABLES]


def hook_tables(module: torch.nn.Module) -> list[dict[Any, Any]]:
    return [getattr(module, name) for name in _HOOK_TABLES]


def child_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def tensor_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    return [module._parameters, module._buffers, vars(module)]


def transient_buffers(module: torch.nn.Module) -> set[str]:
    """Those that its `state_dict` leaves out."""
    return module._non_persistent_buffers_set


# New devices

custom_device_name = _C._get_privateuse1_backend_name
register_device_module = torch._register_device_module
set_conjugate_bit, set_negative_bit = _C._set_conj, _C._set_neg
has_kernel = _C._dispatch_has_kernel_for_dispatch_key
_CPU_KEYS = _C.DispatchKeySet(_C.DispatchKey.CPU)


def call_cpu_kernel(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """Wherever the arguments are."""
    return op.redispatch(_CPU_KEYS, *args, **kwargs)


def empty_on_custom_device(dtype: torch.dtype) -> Tensor:
    """Made without the dispatcher. Its storage is not from the device's allocator."""
    return _C._acc.create_empty_tensor((0,), dtype)


def address_of_impl(tensor: Tensor) -> int:
    return tensor._cdata


class DeviceModule:
    """What torch asks of `torch.<device>` by a private name."""

    def _is_in_bad_fork(self) -> bool:
        return False


# Kernels in Python

redefinitions = 0  # a trace from before the latest may hold an operator's old shapes and derivative


def note_redefinition() -> None:
    global redefinitions
    redefinitions += 1


def call_after_autograd(op: Operator, keys: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _C._after_autograd_keyset, *args, **kwargs)


def call_after_versioning(op: Operator, keys: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return op.redispatch(keys & _C._after_ADInplaceOrView_keyset, *args, **kwargs)


any_requires_grad = _C._any_requires_grad
is_forward_grad_enabled = _C._is_fwd_grad_enabled
forward_grad_mode = forward_ad._set_fwd_grad_enabled


def apply_at_this_level(function: type[torch.autograd.Function], *args: Any) -> Any:
    """For an Autograd kernel, which torch.func calls once for each of its levels."""
    allowed = _C._functorch.get_single_level_autograd_function_allowed()
    _C._functorch.set_single_level_autograd_function_allowed(True)
    try:
        return native_apply(function)(*args)
    finally:
        _C._functorch.set_single_level_autograd_function_allowed(allowed)


def forward_mode_depth() -> int:
    levels = _C._functorch.get_interpreter_stack() or ()
    return sum(level.key() == _C._functorch.TransformType.Jvp for level in levels)


# Table operators

without_autograd = _C._AutoDispatchBelowAutograd
_PLAIN_CPU_KEYS = _C._dispatch_keys(torch.empty(0, device="cpu")).raw_repr()
_PLAIN_AUTOGRAD_KEYS = (
    _C.DispatchKeySet(_C.DispatchKey.CPU) | _C.DispatchKeySet(_C.DispatchKey.AutogradCPU)
).raw_repr()


def is_plain_cpu(tensor: Tensor) -> bool:
    return _C._dispatch_keys(tensor).raw_repr() == _PLAIN_CPU_KEYS


def are_calls_watched() -> bool:
    """By something that `tensor_guard` does not see."""
    return forward_ad._current_level >= 0 or function_mode_count() > 0 or torch.autograd.profiler._is_profiler_enabled


def intercept_calls(packet: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """It lasts until an overload is added or removed."""
    packet._op = functools.wraps(packet._op)(wrap(packet._op))


def are_plain_cpu_keys(keys: Any) -> bool:
    """In an Autograd kernel: whether only the CPU's is left to run."""
    return keys.raw_repr() == _PLAIN_AUTOGRAD_KEYS


@contextlib.contextmanager
def as_at_top_level() -> Iterator[None]:
    """Undoes, for a while, whatever modes and kernels further up the stack have switched."""
    included = _C.DispatchKeySet(_C.DispatchKey.BackendSelect) | _C.DispatchKeySet(_C.DispatchKey.ADInplaceOrView)
    with _python_dispatch._disable_current_modes(), torch.inference_mode(False), torch.no_grad(), no_function_modes():
        excluded = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU) | _C.DispatchKeySet(_C.DispatchKey.AutocastCUDA)
        with _C._ForceDispatchKeyGuard(included, excluded):
            yield
