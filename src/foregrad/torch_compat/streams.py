"""The private names behind streams and CUDA graphs. A CPU build lacks some, so they are looked up when called."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

_C: Any = torch._C

# Streams

STREAM_TYPES = torch.Stream, torch.Event, torch.cuda.Event
STREAM_CALLS = frozenset({"query", "record", "record_event", "synchronize", "wait", "wait_event", "wait_stream"})
DEVICE_CALLS = frozenset(
    {"_cuda_setStream", "_cuda_synchronize", "_accelerator_setStream", "_accelerator_synchronizeDevice"}
)
# The identities of the methods in `torch.cuda` that wrap those.
STREAM_CODE = frozenset(
    id(method.__code__)
    for kind in (torch.cuda.Stream, torch.cuda.Event)
    for name, method in vars(kind).items()
    if name in STREAM_CALLS
)

# Streams in Dynamo's graphs

_DEVICE_MODULES = "torch.cuda", "torch.accelerator"


def stream_index(node: Any) -> int | None:
    """That of the stream whose `with` block the node is in, among the external objects."""
    return node.meta.get("custom", {}).get("stream")


def forget_stream(node: Any) -> None:
    node.meta.pop("custom", None)


def external_object(index: int) -> Any:
    """Dynamo's own code fills this table just before each call of a graph."""
    from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index

    item = get_external_object_by_index(index)
    if type(item) is torch.Stream and item.device.type == "cuda":  # that class does not understand a torch.cuda.Event
        return torch.cuda.Stream(stream_id=item.stream_id, device_index=item.device_index, device_type=item.device_type)
    return item


def as_current(stream: Any) -> Any:
    return torch.cuda.stream(stream) if isinstance(stream, torch.cuda.Stream) else stream


def fetches_external_object(node: Any) -> bool:
    return getattr(node.target, "__name__", "") == "get_external_object_by_index"


def stream_operator_name(target: Any) -> str:
    """The name of one of `torch.ops.streams`, which take the indices of external objects."""
    namespace, _, name = getattr(getattr(target, "overloadpacket", target), "_qualified_op_name", "").partition("::")
    return name if namespace == "streams" else ""


def is_device_call(target: Any) -> bool:
    """Apart from `with torch.cuda.device`, whose only effect shows in the devices of a trace's tensors."""
    name, is_public = getattr(target, "__name__", ""), getattr(target, "__module__", "") in _DEVICE_MODULES
    return (is_public or name.startswith(("_cuda_", "_accelerator_"))) and "exchange" not in name.lower()


def skip_frame(reason: str) -> Exception:
    """What a backend raises to have Dynamo leave the function to Python."""
    from torch._dynamo.exc import SkipFrame

    return SkipFrame(reason)


# CUDA graphs

_libraries: list[torch.library.Library] = []
storage_use_count = _C._storage_Use_Count
# The position of the rate, and that of the seed, which the offset follows.
SEEDED_BY_FORWARD = {
    "aten._scaled_dot_product_efficient_attention_backward.default": (9, 7),
    "aten._efficient_attention_backward.default": (11, 12),
}


def storage_handle(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def kernel_settings() -> tuple[Any, ...]:
    """The global flags by which ATen's libraries choose their kernels."""
    return (
        _C._get_fp32_precision_getter("cuda", "matmul"),
        _C._get_fp32_precision_getter("cuda", "conv"),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_cudnn_deterministic(),
        _C._get_deterministic_algorithms(),
    )


# Until then a capture takes over the GPU's default generator, which raises if another thread draws meanwhile.
CAPTURE_HOLDS_GENERATOR = torch.__version__ < "2.13"
BACKWARD_CODE = torch.autograd.graph._engine_run_backward.__code__


@contextlib.contextmanager
def synchronizing_afterwards() -> Iterator[None]:
    """Has other threads wait with synchronising a device, which CUDA refuses during a capture."""
    gate = threading.RLock()

    def gated(synchronize: Callable[..., Any], *args: Any) -> Any:
        with gate:
            return synchronize(*args)

    with contextlib.ExitStack() as stack, gate:
        for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
            if original := getattr(_C, name, None):
                stack.callback(setattr, _C, name, original)
                setattr(_C, name, functools.partial(gated, original))
        yield


def announce_record_stream(announce: Callable[[torch.Tensor, torch.Stream], None]) -> None:
    """For the rest of the process. Every call passes `BackendSelect`, for which this operator has no kernel."""

    def kernel(keys: Any, tensor: torch.Tensor, stream: torch.Stream) -> None:
        announce(tensor, stream)
        torch.ops.aten.record_stream.default.redispatch(keys.remove(_C.DispatchKey.BackendSelect), tensor, stream)

    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    library.impl("record_stream", kernel, "BackendSelect", with_keyset=True)


def close_pool(index: int, pool: Any) -> None:
    """What a capture that could not be ended may have left undone."""
    for action in (_C._cuda_endAllocateToPool, _C._cuda_releasePool):
        with contextlib.suppress(RuntimeError):
            action(index, pool)
