"""The autograd engine, and the transforms of torch.func."""

import contextlib
import copy
import functools
import inspect
import itertools
import operator
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, grad_mode
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

_C: Any = torch._C
CUMPROD_DIVIDES = torch.__version__ >= "2.13"  # in its derivative under a dispatch mode, as it does in eager
UNPACKS_FOR_ONEDNN = torch.__version__ >= "2.13"  # an LSTM's packed sequences of one length, which get oneDNN's dtypes

# The code of the functions that are told which `mode` to enter. Dynamo's graphs call the second.
INFERENCE_SWITCHES = frozenset(id(f.__code__) for f in (torch.inference_mode.__init__, grad_mode._enter_inference_mode))

current_node = _C._current_autograd_node
current_backward_id = _C._current_graph_task_id
next_sequence_number = _C._autograd._get_sequence_nr


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def gradient_shape(node: Any, index: int) -> Any:
    return node._input_metadata[index].shape


def accumulating_leaf() -> Tensor | None:
    """That whose `.grad` the engine is adding to now."""
    node = current_node()
    return node.variable if type(node) is _C._functions.AccumulateGrad else None


def is_python_node(node: Any) -> bool:
    return issubclass(type(node), BackwardCFunction)


def is_custom_node(node: Any) -> bool:
    """That of a custom Function, in Python or in C++."""
    return is_python_node(node) or "CppNode" in node.name()


@contextlib.contextmanager
def without_backward(nodes: Iterable[Any]) -> Iterator[None]:
    """Those of custom Functions give no gradients. They would run on zeros, which are never a subclass."""
    nodes = [node for node in nodes if is_python_node(node) and "apply" not in vars(node)]
    try:
        for node in nodes:
            node.apply = node.apply_boxed = lambda *_, node=node: (None,) * len(node.needs_input_grad)
        yield
    finally:
        for node, name in itertools.product(nodes, ("apply", "apply_boxed")):
            vars(node).pop(name, None)


class _Failing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, held: list[Tensor], *_: Tensor) -> Tensor:
        ctx.message = message
        return held[0]

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise RuntimeError(ctx.message)


def with_failing_backward(tensor: Tensor, sources: list[Tensor], message: str) -> Tensor:
    """Its history leads to `sources`, or the engine would skip it when only their gradients are asked for."""
    with torch.enable_grad():
        return native_apply(_Failing)(message, [tensor.detach()], *sources, tensor.requires_grad_())


def hooks_ever_registered() -> int:
    """In Python, of any kind."""
    return RemovableHandle.next_id


def _has_accumulation_hooks(leaf: Tensor, node: Any = None) -> bool:
    """Python's, on the node that accumulates its gradient or after that. Only adding one shows a node's table."""
    if leaf._post_accumulate_grad_hooks or not leaf.requires_grad:
        return bool(leaf._post_accumulate_grad_hooks)
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction(), torch.inference_mode(False), torch.enable_grad():
        node = node or torch.autograd.graph.get_gradient_edge(leaf).node
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (after, before))


def accumulates_plainly(leaf: Tensor, node: Any = None) -> bool:
    """Whether its gradient has its own dtype, and no hook of Python's sees that accumulate."""
    return not (_has_accumulation_hooks(leaf, node) or (leaf.is_leaf and leaf.grad_dtype is not leaf.dtype))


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


def in_custom_forward() -> bool:
    """That of a `torch.autograd.Function`."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


saved_tensor_hooks = functools.partial(_C._autograd._top_saved_tensors_default_hooks, True)  # the innermost, or None


def has_saved_tensor_hooks() -> bool:
    return bool(saved_tensor_hooks())


@contextlib.contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    stack = []
    while hooks := _C._autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    except BaseException as error:
        _end_checkpoints(error)
        raise
    finally:
        for hooks in reversed(stack):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


def _end_checkpoints(error: BaseException) -> None:
    """In torch 2.11 the hooks of a checkpoint that an error has ended stay on for as long as that error lives."""
    if error.__context__:
        _end_checkpoints(error.__context__)
    for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            generator = frame.f_locals.get("gen")
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()
                if generator:
                    generator.close()


in_func_transform = _C._are_functorch_transforms_active
in_jit_trace = _C._is_tracing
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
    """Leaves the innermost vmap. Gives each tensor with that batch as its first dimension (of size 1 if it has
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
        has_batch = level in map(functorch.maybe_get_level, tensors)
        yield unbatched, lambda tensor: functorch._add_batch_dim(tensor, 0, level) if has_batch else tensor[0]
    finally:
        functorch.push_dynamic_layer_stack(layer)


Slot = tuple[str, Any, Callable[..., Any] | None]  # a name, a tensor or what a hook made of it, and the way back


def saved_slots(node: Any) -> list[Slot]:
    """What an autograd node has saved, without unpacking it. `CopySlices` and C++ extensions' nodes show nothing."""
    return [slot for name, raws in _raw_saves(node) for slot in _slots(name, raws)]


def unhooked_saves(node: Any) -> list[Any]:
    """Each has its tensor as `data`, and takes `register_hooks`."""
    return [raw for name, raws in _raw_saves(node) for raw in raws if _slots(name, [raw]) and not raw.unpack_hook]


def _raw_saves(node: Any) -> list[tuple[str, tuple[Any, ...]]]:
    kind: Any = _C._FunctionBase if is_python_node(node) else type(node)
    try:
        named = [(name.removeprefix("_raw_saved_"), getattr(node, name)) for name in _slot_names(kind)]
    except RuntimeError:  # a backward has freed them
        return []
    return [(name, raws if isinstance(raws, tuple) else (raws,)) for name, raws in named]


@functools.cache
def _slot_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _slots(name: str, raws: Iterable[Any]) -> list[Slot]:
    slots = ((name, raw.data, raw.unpack_hook) for raw in raws if isinstance(raw, _C._autograd.SavedTensor))
    return [slot for slot in slots if slot[1] is not None or slot[2]]


def checkpoint_slots(unpack: Callable[..., Any]) -> list[Slot] | None:
    """The arguments of the checkpoint whose hook this is. None for any other hook."""
    if getattr(unpack, "__module__", None) != "torch.utils.checkpoint":
        return None
    frame = _closed_over(unpack, "frame")
    if hasattr(frame, "input_saver"):  # up to torch 2.11
        return saved_slots(frame.input_saver.grad_fn)
    return _slots("", getattr(frame, "saved_args", ()))


def _closed_over(function: Any, wanted: str) -> Any:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return next((cell.cell_contents for name, cell in cells if name == wanted), None)


def allow_replays(unpack: Callable[..., Any]) -> None:
    """A selective checkpoint uses up its cache in the first replay. This makes it start each with a full one."""
    frame = _closed_over(unpack, "frame")
    replay = frame.recompute_fn
    if not isinstance(
        cache := getattr(_closed_over(inspect.unwrap(replay), "recompute_context"), "storage", None), dict
    ):
        return
    full = {key: copy.copy(entries) for key, entries in cache.items()}

    def refilling(*args: Any) -> Any:
        cache.update({key: copy.copy(entries) for key, entries in full.items()})
        return replay(*args)

    frame.recompute_fn = refilling


def view_arguments(view: Any) -> tuple[Any, ...] | None:
    """The sizes that autograd would repeat a subclass's view with. None if it also needs tensors or ragged sizes."""
    found: list[Any] = []

    def note(item: Any) -> Any:
        found.append(item)
        return item

    with torch.no_grad():
        view._view_func_unsafe(view._base, note, note)
    is_ragged = (isinstance(item, torch.SymInt) and item.node.is_nested_int() for item in found)
    return None if any(isinstance(item, Tensor) for item in found) or any(is_ragged) else tuple(found)


def take_view_again(view: Any, base: Tensor, *sizes: int) -> Tensor:
    remaining = iter(sizes)
    return view._view_func_unsafe(base, lambda _: next(remaining))


def is_training_node(node: Any) -> bool:
    return node._saved_train if hasattr(node, "_saved_train") else node._saved_training


def unchecked_saved_tensors(ctx: Any) -> list[Tensor]:
    """As `ctx.saved_tensors`, even if some were overwritten. Empty if they went through hooks."""
    return [raw.data for raw in ctx._raw_saved_tensors if not raw.unpack_hook]


backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
version_now = operator.attrgetter("_version")


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Of `torch.func`, and of the older vmap."""
    layers = []
    try:
        while _C._functorch.peek_interpreter_stack():
            layers.append(_C._functorch.pop_dynamic_layer_stack())
        with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C._parse_dispatch_key("VmapMode"))):
            yield
    finally:
        for layer in reversed(layers):
            _C._functorch.push_dynamic_layer_stack(layer)
