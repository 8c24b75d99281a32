"""The collectives of `torch.distributed` that work in place."""

from typing import Any

from foregrad.capture.tracer import Tracer


class _Work:
    """What `async_op=True` gives. The program waits wherever it first needs the results."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        tracer.unwaited[self] = tracer.current_source()

    def wait(self, timeout: Any = None) -> bool:
        self.tracer.unwaited.pop(self, None)
        return True


def record_collective(tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> _Work | None:
    """Each fills its first argument."""
    tracer.call_later(function, args, {**kwargs, "async_op": False}, writes=True)
    return _Work(tracer) if kwargs.get("async_op") else None
