"""The collectives of `torch.distributed` that work in place. They are detoured, as a backward has no function mode."""

import functools
import inspect
from typing import Any

from foregrad import torch_compat
from foregrad.capture.tracer import Tracer
from foregrad.torch_compat.detours import Detours


class _Work:
    """What `async_op=True` gives. The program waits wherever it first needs the results."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        tracer.unwaited[self] = tracer.current_source()

    def wait(self, timeout: Any = None) -> bool:
        self.tracer.unwaited.pop(self, None)
        return True


def recorded_by(tracer: Tracer) -> Detours:
    return {name: functools.partial(_record, tracer, function) for name, function in torch_compat.COLLECTIVES.items()}


def _record(tracer: Tracer, function: Any, original: Any, /, *args: Any, **kwargs: Any) -> _Work | None:
    """Each fills its first argument."""
    (bound := inspect.signature(original).bind(*args, **kwargs)).apply_defaults()
    (_, filled), *others = bound.arguments.items()
    tracer.call_later(function, [filled], {**dict(others), "async_op": False}, writes=True)
    return _Work(tracer) if bound.arguments["async_op"] else None
