"""The autograd engine, and the transforms of torch.func."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction

_C: Any = torch._C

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
