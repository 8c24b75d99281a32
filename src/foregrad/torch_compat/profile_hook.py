"""The interpreter's profile hook, the one place where a thread's calls of built-in functions can be seen."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from ctypes import PYFUNCTYPE, c_int, c_void_p, py_object, pythonapi
from types import FrameType
from typing import Any

Hook = Callable[[FrameType, str, Any], None]
_EVENTS = {"call": 0, "return": 3, "c_call": 4, "c_exception": 5, "c_return": 6}  # PyTrace_CALL and so on
_Profiler = PYFUNCTYPE(c_int, py_object, py_object, c_int, py_object)
_set_profile = PYFUNCTYPE(None, _Profiler, py_object)(("PyEval_SetProfile", pythonapi))
_thread_state = PYFUNCTYPE(c_void_p)(("PyThreadState_Get", pythonapi))
_pause = PYFUNCTYPE(None, c_void_p)(("PyThreadState_EnterTracing", pythonapi))
_resume = PYFUNCTYPE(None, c_void_p, py_object, py_object, py_object)(("PyThreadState_LeaveTracing", pythonapi))


class _Pause:
    """`with` calls these two straight in C, so no interrupt comes between them and the block."""

    __slots__ = ("__enter__", "__exit__")

    def __init__(self) -> None:
        state = _thread_state()
        self.__enter__, self.__exit__ = functools.partial(_pause, state), functools.partial(_resume, state)


@contextlib.contextmanager
def hooked(hook: Hook) -> Iterator[Any]:
    """Gives a context manager, inside which this thread runs at full speed, with no profile or trace function.

    A profiler that is already running keeps getting every event.
    """
    other = sys.getprofile()
    if other is None:
        try:
            sys.setprofile(hook)
            yield _Pause()
        finally:
            sys.setprofile(None)
        return
    # `getprofile` gives only the argument of a profiler that is written in C, as cProfile and torch's are. In
    # `PyThreadState`, `c_profilefunc` lies two words before that.
    words = (c_void_p * 32).from_address(_thread_state())[:]
    function = _Profiler(words[words.index(id(other)) - 2] or 0)

    def both(frame: FrameType, event: str, argument: Any) -> None:
        function(other, frame, _EVENTS[event], argument)
        hook(frame, event, argument)

    try:
        sys.setprofile(both)
        yield contextlib.nullcontext()
    finally:
        _set_profile(function, other)
