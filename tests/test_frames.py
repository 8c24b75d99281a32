"""A direct trace reads and replaces operands in running frames, in a way that differs with each version of Python."""

import random
import subprocess
import sys
import threading
import types

import pytest
import torch
from oracle import check_scenario, compiled_variants, directly, strict

import foregrad
from foregrad.state import events, frames

X = torch.arange(3.0)


def test_instructions_with_long_arguments():
    unused = "; ".join(f"state.name{number}" for number in range(300))

    def scenario(wrap):
        scope = {"state": types.SimpleNamespace()}
        exec(f"def function(x):\n  if x is None: {unused}\n  return x * state.scale + SHIFT", scope)
        function = wrap(scope["function"])
        return [function(X) for scope["state"].scale, scope["SHIFT"] in ((1, 2), (3, 4), (5, 6), (7, 8))]

    with compiled_variants() as variants:
        check_scenario(scenario, "direct")
    assert len(variants) == 2


def test_another_thread_runs_the_same_code_meanwhile():
    state = types.SimpleNamespace()

    def body(x, pause):
        return pause(x) * state.scale

    @torch.library.custom_op("frames_test::pause", mutates_args=())
    def pause(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @pause.register_fake
    def _(x):
        (thread := threading.Thread(target=body, args=(1, int))).start()
        thread.join()
        return torch.empty_like(x)

    function = strict(lambda x: body(x, pause))
    for state.scale in (1, 2, 3):
        assert function(X).equal(X * state.scale)


LOADS = {
    "global": "PLACE",
    "called global": "PLACE()",
    "attribute": "holder.place",
    "called attribute": "holder.place()",
    "called through super": "Child().inherited()",
    "None": "holder.place is None",
    "truth": "1 if holder.place else 2",
}


@pytest.mark.parametrize("value", [None, True, False, 2.5])
@pytest.mark.parametrize("load", LOADS)
def test_what_a_load_gives_can_be_replaced(load, value):
    class Parent:
        place = staticmethod(lambda: "old")

    class Child(Parent):
        def inherited(self):
            return super().place()

    new, pending = (lambda: value) if "called" in load else value, []
    scope = {"PLACE": lambda: "old", "holder": types.SimpleNamespace(place=lambda: "old"), "Child": Child}

    def on_event(frame, event, argument):
        if event == "opcode" and (instruction := frames.instructions_of(frame.f_code).get(frame.f_lasti)):
            while pending:
                frames.Slots(frame)[pending.pop()] = new
            if instruction.argument in ("PLACE", "place"):
                pending.append(frames.result_slot(instruction))

    function, before = eval(f"lambda: {LOADS[load]}", scope), sys.getrefcount(frames.NULL)
    listener = events.Events(lambda frame: listener.follow(frame, on_event))
    got, after = listener.run(function), sys.getrefcount(frames.NULL)
    scope["PLACE"] = scope["holder"].place = new
    Parent.place = staticmethod(new)
    assert got is function() and after == before


@directly
def test_statements_of_every_kind(wrap):
    state = types.SimpleNamespace(rows=[[1.0, 2.0], [3.0]], table={"a": 1.0}, scale=1.0)

    def produce():
        try:
            yield from (item for row in state.rows for item in row)
        finally:
            state.closed = state.scale

    def function(x):
        total = sum(produce()) + sum([(lambda: item)() * state.scale for item in state.rows[0][:1]])
        total += all(item > 1 for item in state.rows[0]) + sum(tuple(item for item in state.rows[1]))
        try:
            with torch.no_grad():
                raise ExceptionGroup("both", [KeyError(state.scale), ValueError()])
        except* KeyError as group:
            total += group.exceptions[0].args[0]
        except* ValueError:
            total += state.scale

        class Local:
            value = state.table["a"]

        match state.table, state.rows:
            case {"a": first}, [[second, *_], *_]:
                total += first * second + Local.value
        return x * total * {key: len(key) * state.scale for key in state.table}["a"]

    function, seen = wrap(function), []
    for state.scale in (1.0, 2.0, 3.0):
        state.rows[0][0] = state.table["a"] = state.scale
        seen.append((function(X), state.closed))
    return seen


@pytest.mark.skipif(not hasattr(sys, "monitoring"), reason="it is new in 3.12")
def test_no_monitoring_is_left_on():
    def function(x):
        return x if x.sum() > random.random() else -x

    with pytest.warns(foregrad.FallbackWarning):
        strict(function, fallback=True)(X)
    assert "foregrad" not in map(sys.monitoring.get_tool, range(6))
    assert not any(sys.monitoring.get_local_events(tool, function.__code__) for tool in (3, 4))


def test_a_free_threaded_python_is_not_supported():
    code = "import runpy, sys, sysconfig; sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1; "
    code += f"sys.exit(7 + runpy.run_path({frames.__file__!r})['IS_SUPPORTED'])"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 7


def test_a_python_that_is_not_supported_runs_eagerly(monkeypatch):
    monkeypatch.setattr(frames, "IS_SUPPORTED", False)
    with pytest.warns(foregrad.FallbackWarning, match="by this Python"):
        assert strict(lambda x: x + 1, fallback=True)(X).equal(X + 1)
