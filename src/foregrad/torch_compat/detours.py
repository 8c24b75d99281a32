"""Gives a thread that traces its own answers from the parts of torch that have one state for the whole process.

While any thread traces, these functions first ask which thread calls. They keep their identity, and for every other
thread their behaviour.
"""

import contextlib
import functools
import importlib
import operator
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, FunctionType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from foregrad.torch_compat.distributed import COLLECTIVES
from foregrad.torch_compat.dynamo import hidden_from_dynamo
from foregrad.torch_compat.modes import DispatchMode

Detours = Mapping[str, Callable[..., Any]]  # by name. Each is given the original, and then the arguments
_REGION = "torch._higher_order_ops.invoke_subgraph.invoke_subgraph_placeholder"
_FLEX_DEVICE = "torch.nn.attention.flex_attention:_validate_device"
_MODE = "torch.utils._python_dispatch.TorchDispatchMode"
ASSOCIATIVE_SCAN = "torch._higher_order_ops.associative_scan:generic_associative_scan"  # it reaches no mode
NEW_CHECKPOINT = "torch.utils.checkpoint._CheckpointFrame.__init__"  # it takes the function that replays
_FUNCTIONS = (
    ASSOCIATIVE_SCAN,
    NEW_CHECKPOINT,
    *COLLECTIVES,
    "torch.compiler.is_compiling",
    "torch.random.get_rng_state",
    "torch.random.set_rng_state",
    "torch.cuda.random.get_rng_state",
    "torch.cuda.random.set_rng_state",
    _REGION,
    _FLEX_DEVICE,
    f"{_MODE}.__enter__",
    f"{_MODE}.__exit__",
)


def _if_fake(method: Callable[..., Any]) -> Callable[..., Any]:
    """The mode that shapes come from cannot be a `DispatchMode`, since torch finds its rules by its exact type."""
    return lambda original, mode, *args: (method if type(mode) is FakeTensorMode else original)(mode, *args)


def _torchbind_method(original: Any, *args: Any, **kwargs: Any) -> Any:
    """As an operator, which a function mode sees."""
    return sys.modules["torch._higher_order_ops.torchbind"].torchbind_method_redispatch(*args, **kwargs)


def _is_compiling(answer: Callable[[FrameType], bool], original: Any) -> bool:
    """Libraries then skip checks that read tensors' values. But torch's optimizers would round in another way, its
    differentiable collectives would raise, and its modules would drop the hooks that are always called."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename == __file__:
        frame = frame.f_back
    asker = frame.f_globals.get("__name__", "")
    if not asker.startswith("torch."):
        return answer(frame)
    return not asker.startswith(("torch.optim.", "torch.distributed.nn.", "torch.nn.modules.module"))


def as_compiler(answer: Callable[[FrameType], bool]) -> Detours:
    """`answer` is given the frame outside torch that asks `is_compiling`."""
    return {
        "torch.compiler.is_compiling": functools.partial(_is_compiling, answer),
        # In torch 2.11 a `nested_compile_region` that finds it true calls itself until Dynamo takes over.
        _REGION: lambda original, *args, **kwargs: operator.call(*args, **kwargs),
        # It refuses gradients on the CPU, for want of a backward.
        _FLEX_DEVICE: lambda original, query, *others: None if query.is_cpu else original(query, *others),
        "torch.ScriptMethod.__call__": _torchbind_method,
        f"{_MODE}.__enter__": _if_fake(DispatchMode.__enter__),
        f"{_MODE}.__exit__": _if_fake(DispatchMode.__exit__),
    }


class _Thread(threading.local):
    detours: Detours | None = None


_thread, _lock = _Thread(), threading.RLock()
_users: set[int] = set()
_replaced: list[tuple[Any, str, Any, Any]] = []  # an owner and an attribute, with its old and its new value


@contextlib.contextmanager
def detoured(detours: Detours, stops_dynamo: bool = True) -> Iterator[None]:
    """`stops_dynamo` makes `torch.compile` do nothing on this thread. It imports Dynamo, which takes a second."""
    outer, replacements = _thread.detours, _replacements()
    if stops_dynamo:
        replacements = [*replacements, (importlib.import_module("torch._dynamo.eval_frame"), "_stance", _Stance)]
    try:
        _thread.detours = detours
        with _lock:
            _users.add(threading.get_ident())
            for owner, name, replace in replacements[len(_replaced) :]:
                old = getattr(owner, name) if type(owner) is FunctionType else vars(owner)[name]
                _replaced.append((owner, name, old, new := replace(old)))
                setattr(owner, name, new)
        yield
    finally:
        resume_detours(outer)


def current_detours() -> Detours | None:
    return _thread.detours


def resume_detours(detours: Detours | None) -> None:
    _thread.detours = detours
    with _lock:
        if detours is None:
            _users.discard(threading.get_ident())
        while _replaced and not _users:
            owner, name, old, new = _replaced[-1]
            if getattr(owner, name) is new:  # or else another thread has put its own there
                setattr(owner, name, old)
            _replaced.pop()


@functools.cache
def _replacements() -> list[tuple[Any, str, Callable[[Any], Any]]]:
    found: list[tuple[Any, str, Callable[[Any], Any]]] = []
    importlib.import_module("torch._higher_order_ops.torchbind")
    for name in _FUNCTIONS:
        function = pkgutil.resolve_name(name)
        original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
        # Its body is swapped, as callers may have imported it by name. TorchScript reads the source of `__wrapped__`.
        attributes = {
            "__dict__": {**vars(function), "__wrapped__": functools.update_wrapper(original, function, updated=())},
            "__kwdefaults__": {"_choose": _choosing(name, original)},
            "__code__": _forward.__code__,
        }
        del original.__wrapped__  # type: ignore[attr-defined]
        found += [(function, key, lambda old, new=new: new) for key, new in attributes.items()]
    found.append((torch.ScriptMethod, "__call__", functools.partial(_choosing, "torch.ScriptMethod.__call__")))
    return found


@hidden_from_dynamo
def _forward(*args: Any, _choose: Any, **kwargs: Any) -> Any:
    return _choose(*args, **kwargs)


def _choosing(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @hidden_from_dynamo
    def choose(*args: Any, **kwargs: Any) -> Any:
        detour = (_thread.detours or {}).get(name)
        return detour(original, *args, **kwargs) if detour else original(*args, **kwargs)

    return choose


class _Stance:
    def __init__(self, shared: Any) -> None:
        self.shared = shared

    def __getattr__(self, name: str) -> Any:
        return "force_eager" if name == "stance" and _thread.detours is not None else getattr(self.shared, name)
