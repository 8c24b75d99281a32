"""A direct trace guards the Python state that it read, and each call repeats what it wrote."""

import abc
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import gc
import heapq
import io
import itertools
import logging
import math
import operator
import os
import random
import sys
import threading
import time
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from oracle import as_eager, check_scenario, compiled_variants, directly, leaf, strict
from pitfall_cases import WarmingUp
from torch import nn
from torch.utils import _pytree

import foregrad

X = torch.arange(3.0)
SCALE = 2.0
STEPS = 0


class Holder:
    level = 1.0

    def __init__(self, **fields):
        vars(self).update(fields)

    def __call__(self, name):  # as PyTorch Geometric's Data is
        return getattr(self, name)

    @property
    def doubled(self):
        return 2 * self.value


class Slotted:
    __slots__ = ("other", "value")


class Mode(enum.Enum):
    ADD = 1
    MUL = 2


def variants_for(scenario, **settings):
    with compiled_variants() as variants:
        check_scenario(scenario, "direct", **settings)
    return len(variants)


class DotDict(dict):
    __getattr__, __setattr__, __delattr__ = dict.get, dict.__setitem__, dict.__delitem__


class StrictDotDict(DotDict):
    __getattr__ = dict.__getitem__


class Indirect(Holder):
    alias = property(operator.attrgetter("value"))
    __getitem__, __setitem__ = object.__getattribute__, object.__setattr__


def pybind(value):
    made = pytest.importorskip("scipy.optimize._highspy._core").HighsOptions()
    made.time_limit = value
    return made


def slotted(value):
    made = Slotted()
    made.value = value
    return made


def local(value):
    made = threading.local()
    made.value = value
    return made


def set_item(key):
    return lambda holder, value: holder.__setitem__(key, value)


set_value = lambda holder, value: setattr(holder, "value", value)  # noqa: E731
# How to make a holder of a value, read it, and change it.
PLACES = {
    "attribute": (lambda v: Holder(value=v), lambda h: h.value, set_value),
    "getattr": (lambda v: Holder(value=v), lambda h: h("val" + "ue"), set_value),
    "property": (lambda v: Holder(value=v), lambda h: h.doubled, set_value),
    "vars": (lambda v: Holder(value=v), lambda h: vars(h)["value"], set_value),
    "attrgetter": (lambda v: Holder(value=v), lambda h: operator.attrgetter("value")(h), set_value),
    "copy": (lambda v: Holder(value=v), lambda h: copy.copy(h).value, set_value),
    "format": (lambda v: Holder(value=v), lambda h: float("{0.value}".format(h)), set_value),  # noqa: UP030, UP032
    "dots": (lambda v: DotDict(value=v), lambda h: h.value, set_item("value")),
    "strict dots": (lambda v: StrictDotDict(value=v), lambda h: h.value, set_value),
    "native property": (lambda v: Indirect(value=v), lambda h: h.alias, set_value),
    "attribute as item": (lambda v: Indirect(value=v), lambda h: h["value"], set_value),
    "partial getattr": (lambda v: Holder(value=v), lambda h: functools.partial(getattr, h)("value"), set_value),
    "pybind": (pybind, lambda h: h.time_limit, lambda h, v: setattr(h, "time_limit", v)),
    "proxy": (lambda v: (held := Holder(value=v), weakref.proxy(held)), lambda h: h[1].value,
              lambda h, v: set_value(h[0], v)),
    "compiled": (lambda v: Holder(value=foregrad.aot_function(lambda: v)), lambda h: h.value(),
                 lambda h, v: set_value(h, foregrad.aot_function(lambda: v))),
    "slot": (slotted, lambda h: h.value, set_value),
    "namespace": (lambda v: types.SimpleNamespace(value=v), lambda h: h.value, set_value),
    "thread local": (local, lambda h: h.value, set_value),
    "class": (lambda v: type("Made", (), {"value": v}), lambda h: h.value, set_value),
    "inherited": (lambda v: type("Made", (), {"value": v})(), lambda h: h.value, lambda h, v: set_value(type(h), v)),
    "shadowed": (lambda v: type("Made", (), {"value": v})(), lambda h: h.value, set_value),
    "default": (lambda v: Holder(), lambda h: getattr(h, "value", 7.0), set_value),
    "tensor's attribute": (lambda v: torch.ones(1), lambda h: getattr(h, "value", 7.0), set_value),
    "dict": (lambda v: {"k": v}, lambda h: h["k"], set_item("k")),
    "get": (lambda v: {}, lambda h: h.get("k", 7.0), set_item("k")),
    "values": (lambda v: {"a": 1, "k": v}, lambda h: sum(h.values()), set_item("k")),
    "keywords": (lambda v: {"k": v}, lambda h: (lambda k: k)(**h), set_item("k")),
    "keys": (lambda v: {v: None}, lambda h: sum(key for key in h), lambda h, v: h.setdefault(v)),
    "list": (lambda v: [1, v], lambda h: h[1], set_item(1)),
    "last": (lambda v: [v], lambda h: h[-1], list.append),
    "length": (lambda v: [], len, list.append),
    "nested": (lambda v: [[1], [v]], lambda h: sum(map(sum, h)), lambda h, v: h[1].append(v)),
    "yielded": (lambda v: Holder(a=[v]), lambda h: sum(map(sum, (h.a for _ in "a"))), lambda h, v: h.a.append(v)),
    "unpacked": (lambda v: [1, v], lambda h: max(*h), set_item(1)),
    "set": (lambda v: set(), lambda h: 3.0 in h, set.add),
    "deque": (lambda v: collections.deque([v], 2), sum, collections.deque.append),
    "array": (lambda v: np.array([1, v]), lambda h: float(h[1]), set_item(1)),
    "whole array": (lambda v: np.array([1, v]), lambda h: float(h.sum()), set_item(1)),
    "from_numpy": (lambda v: Holder(value=np.ones(3)), lambda h: torch.from_numpy(h.value),
                   lambda h, v: set_value(h, np.full(3, v))),
    "tensor": (lambda v: [torch.tensor(v)], lambda h: h[0], lambda h, v: h.__setitem__(0, torch.tensor(v))),
    "function": (lambda v: Holder(value=lambda: v), lambda h: h.value(), lambda h, v: set_value(h, lambda: v)),
    "partial": (
        lambda v: Holder(value=functools.partial(lambda a: a, v)),
        lambda h: h.value(),
        lambda h, v: set_value(h, functools.partial(lambda a: a, v)),
    ),
    "context": (lambda v: contextvars.ContextVar("v", default=v), lambda h: h.get(), lambda h, v: h.set(v)),
    "weak": (lambda v: (held := Holder(value=v), weakref.ref(held)), lambda h: h[1]().value,
             lambda h, v: set_value(h[0], v)),
}  # fmt: skip


@pytest.mark.parametrize("place", PLACES)
def test_a_read_is_guarded(place):
    make, read, change = PLACES[place]

    def scenario(wrap):
        holder = make(2.0)
        function = wrap(lambda x: x * read(holder))
        seen = [function(X), function(X)]
        for value in (3.0, 5.0, 2.0):
            change(holder, value)
            seen.append(function(X))
        return seen

    check_scenario(scenario, "direct")


@directly
def test_globals_closures_defaults_and_the_environment(wrap):
    shift = 1

    def helper(x, weights=[1.0]):  # noqa: B006
        return x * SCALE * weights[0] + shift + int(os.environ.get("FOREGRAD_TEST_SHIFT", "0"))

    function = wrap(lambda x: helper(x))
    seen = [function(X)]
    with mock.patch.object(sys.modules[__name__], "SCALE", 5.0):
        seen.append(function(X))
    with mock.patch.dict(os.environ, FOREGRAD_TEST_SHIFT="4"):
        seen.append(function(X))
    shift = 3
    seen.append(function(X))
    helper.__defaults__[0][0] = 9.0
    seen.append(function(X))
    helper.__code__ = (lambda x, weights: x - shift).__code__  # as a notebook's autoreload does
    return seen, function(X)


@directly
def test_replaced_methods_and_functions(wrap):
    class Block(nn.Module):
        def forward(self, x):
            return self.act(x) + self[0]

        def act(self, x):
            return torch.nn.functional.relu(x - 1)

        def __getitem__(self, index):
            return 1

    block = Block()
    function, seen = wrap(block), []
    seen.append(function(X))
    with mock.patch.object(torch.nn.functional, "relu", torch.sin):
        seen.append(function(X))
    Block.act = lambda self, x: -x
    seen.append(function(X))
    block.act = torch.cos
    seen.append(function(X))
    Block.__getitem__ = lambda self, index: 5
    return seen, function(X)


@directly
def test_other_values_than_numbers(wrap):
    settings = Holder(mode=Mode.ADD, name="sin", dims=(0,), dtype=torch.float32, zero=0.0)

    def function(x):
        x = getattr(torch, settings.name)(x).to(settings.dtype) / settings.zero
        return (x + 2 if settings.mode is Mode.ADD else x * -2).sum(settings.dims, keepdim=True)

    function, seen = wrap(function), []
    for name, value in {
        "mode": Mode.MUL,
        "name": "cos",
        "dims": (),
        "dtype": torch.float64,
        "zero": -0.0,
        "other": 1,
    }.items():
        seen.append(function(X[1:2]))
        setattr(settings, name, value)
    return seen


def test_what_is_not_read_is_not_guarded():
    def scenario(wrap):
        state = Holder(scale=2, step=0, log=[], table={"used": 1, "unused": 0})
        function, seen = wrap(lambda x: x * state.scale * state.table["used"]), []
        for step in range(4):
            state.step = state.table["unused"] = step
            state.log.append(step)
            seen.append(function(X))
        return seen

    assert variants_for(scenario) == 1


@pytest.mark.parametrize("kind", [float, np.float64, int])
def test_a_number_that_keeps_changing_is_taken_at_run_time(kind):
    def scenario(wrap):
        state, w = Holder(rate=kind(1), weights=[1.0, 2.0], options={"alpha": 1.0}), leaf(3)

        def function(x):
            total = sum(weight * x for weight in state.weights) + torch.add(x, w, **state.options)
            return (total * w * math.exp(-state.rate / 9) / float(state.rate) + np.cos(state.rate)).sum()

        function, seen = wrap(function), []
        for step in range(1, 8):
            state.rate, state.weights[1], state.options["alpha"] = kind(step), step / 3, step / 9
            seen.append((loss := function(X), torch.autograd.grad(loss, w)))
        return seen

    assert variants_for(scenario) == 2


def test_a_counter_needs_a_variant_only_for_each_branch():
    def scenario(wrap):
        model = WarmingUp()
        run = wrap(lambda x: model(x) * 2 if model.steps > 7 else model(x))
        return [run(X) for _ in range(12)], model.steps

    assert variants_for(scenario) == 3  # the first call's, and one for each branch. The `min` is a formula


@directly
def test_every_kind_of_write_is_repeated(wrap):
    state, cell, counts = Holder(items=[], table={}, pair=[0, 0], gone=1), 0, collections.defaultdict(list)
    slots, window, made, heap = slotted(0), collections.deque(maxlen=2), type("Made", (), {"total": 0}), [5]

    def function(x):
        global STEPS
        nonlocal cell
        STEPS, cell, y = STEPS + 1, cell + 2, x * 2
        state.items.append(y)
        state.items += [{"both": (y, x.sum().item())}]
        state.table["last"], state.pair[-1] = Holder(value=y + 1), state.pair[1] + 1
        counts["key"].append(1)
        slots.value += 1
        slots.other = y
        made.total += 3
        window.append(x + 0)
        heapq.heapreplace(heap, 4)
        if hasattr(state, "gone"):
            del state.gone
        return y

    with mock.patch.object(sys.modules[__name__], "STEPS", 0):
        function = wrap(function)
        results = [function(X + step) for step in range(4)]
        assert state.items[-2] is results[-1] is slots.other is state.items[-1]["both"][0]
        numbers = STEPS, cell, state.pair, dict(counts), slots.value, made.total, heap, hasattr(state, "gone")
        return state.items, state.table["last"].value, [*window], numbers


@directly
def test_writes_that_go_through_native_code(wrap):
    dots, indirect, holder = DotDict(count=0, steps=0, gone=1), Indirect(), Holder()
    put = functools.partial(setattr, holder, "value")

    def function(x):
        dots.steps += 1
        if dots.gone:
            del dots.gone
        indirect["value"] = x + 1
        put(x + 2)
        [*map(setattr, [holder], ["other"], [x + 3])]
        return x * dots.steps

    function = wrap(function)
    return [(function(X + step), {**dots}, indirect.value, holder.value, holder.other) for step in range(3)]


def test_a_total_that_starts_as_an_int_varies_as_a_float():
    def scenario(wrap):
        meter = Holder(total=0)
        function = wrap(lambda x: setattr(meter, "total", meter.total + x.sum().item()) or x * 2)
        return [function(X + step) for step in range(7)], meter.total

    assert variants_for(scenario) == 2


def test_a_history_that_grows_and_a_schedule_compile_twice():
    def scenario(wrap):
        history, rates, table = [X], [step / 9 for step in range(9)], np.linspace(1, 2, 9)

        def function(x):
            history.append(x + history[-1])
            assert history
            return history[-1] / len(history) * rates[len(history)] + table[len(history) - 1]

        function = wrap(function)
        return [function(X + step) for step in range(7)], history

    assert variants_for(scenario) == 2


def test_a_hook_that_the_function_adds_and_removes():
    def scenario(wrap):
        model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())

        def function(x):
            kept = []
            with model[0].register_forward_hook(lambda module, args, result: kept.append(result)):
                return model(x) + kept[0]

        function = wrap(function)
        return [function(X + step) for step in range(4)], len(model[0]._forward_hooks)

    assert variants_for(scenario) == 1


@as_eager
def test_a_hook_collects_activations_with_their_history(wrap):
    model, kept = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), []
    run = wrap(model)
    run(X)
    with model[0].register_forward_hook(lambda module, args, out: kept.append(out)):
        for step in range(3):
            torch.compiler.reset()  # Dynamo does not look for hooks that were added later
            run(X + step)
    run(X)
    return kept, torch.autograd.grad(sum(kept).sum(), model[0].weight)


@directly
def test_a_change_that_is_taken_back_and_one_that_seems_needless(wrap):
    state, variable = Holder(flag=False, depth=0), contextvars.ContextVar("variable", default=1)

    def function(x):
        state.flag, token = False, variable.set(3)
        state.depth += 1
        try:
            return x * state.depth * variable.get()
        finally:
            state.depth -= 1
            variable.reset(token)

    function, seen = wrap(function), []
    for flag in (False, True):
        state.flag = flag
        seen.append((function(X), state.flag, state.depth, variable.get()))
    return seen


@directly
def test_results_that_are_part_of_the_state_or_are_not_plain(wrap):
    state = Holder(history=[1], last=None)

    def function(x):
        state.last = made = Holder(value=x + 1, parent=state)
        (tagged := x * 2).tag = "doubled"
        return state.history, made, tagged, lambda: x + made.value

    function = wrap(function)
    for step in range(2):
        history, made, tagged, closure = function(X + step)
        assert history is state.history and made is state.last and made.parent is state
    return made.value, tagged, tagged.tag, closure()


@directly
def test_objects_that_become_one_or_two(wrap):
    state = Holder(a=[1], b=[2])

    def function(x):
        state.a[0] = 5
        return x * state.b[0] + (state.a is state.b)

    function, seen = wrap(function), []
    seen.append(function(X))
    state.a = state.b = [2]
    seen.append(function(X))
    state.a, state.b = [1], [2]
    return seen, function(X)


def test_a_new_object_of_the_same_form_compiles_nothing_and_is_not_kept():
    def scenario(wrap):
        function, seen = wrap(lambda graph, then: then(graph.x.sum(0) * graph("scale"))), []
        for rows in (2, 3, 4):
            graph = Holder(x=torch.randn(rows, 3), scale=2, unread=rows)
            seen.append(function(graph, lambda total: total + graph.scale))  # noqa: B023
            graph.x, watched = torch.zeros(rows, 3), weakref.ref(graph)
            seen.append(function(graph, lambda total: total + graph.scale))  # noqa: B023
            graph = None
            gc.collect()
            assert watched() is None
        return seen

    assert variants_for(scenario, dynamic=True) == 2  # one for each lambda


@dataclasses.dataclass(eq=False)
class Tally:
    count: int
    items: list


@directly
def test_arguments_are_changed_stored_and_told_apart(wrap):
    tally, log, state, x = Tally(0, []), [], Holder(), X.clone()
    x.factor, weights, by_tensor = 3, {tally: 2.0}, {x: 4.0}

    def changing(x, tally, log):
        tally.count += 1
        log.append(x * tally.count)

    changing, storing = wrap(changing), wrap(lambda items: setattr(state, "items", items))
    looking = wrap(lambda x, tally: x * weights.get(tally, 0) * by_tensor.get(x, 1) * getattr(x, "factor", 1))
    for _ in range(3):
        changing(x, tally, log)
    storing(log)
    return tally.count, log, state.items is log, looking(x, tally), looking(x, Tally(0, [])), looking(X, tally)


DRAWS = {
    "random": lambda: random.random(),
    "uniform": lambda: random.uniform(1, 2),
    "gauss": lambda: random.gauss(0, 1),
    "choice": lambda: random.choice([1, 2]),
    "branch": lambda: 2 if random.random() < 0.5 else random.randint(0, 1),
    "shuffle": lambda: (random.shuffle(order := [1, 2]), order[0])[1],
    "beta": lambda: float(np.random.beta(0.4, 0.4)),
    "array": lambda: torch.from_numpy(np.random.rand(3)),
    "converted": lambda: torch.tensor(np.random.permutation(3), dtype=torch.float32),
    "new generator": lambda: np.random.default_rng(random.getrandbits(1)).normal(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_python_draws_the_same_numbers(name):
    def scenario(wrap):
        random.seed(3), np.random.seed(3)
        function = wrap(lambda x: x * DRAWS[name]())
        return (
            [function(X[: 2 + step % 2] if name == "branch" else X) for step in range(12)],
            random.random(),
            np.random.rand(),
        )

    assert variants_for(scenario) <= (8 if name == "branch" else 4)


def test_iterators_advance_once_for_each_call():
    def scenario(wrap):
        count, cycle, batches = itertools.count(), itertools.cycle([0.5, 1.5]), iter([(X + n, n) for n in range(9)])
        function = wrap(lambda x: x * next(count) + next(cycle) * next(batches)[0])
        return [function(X) for _ in range(8)], next(count), next(cycle), next(batches)

    assert variants_for(scenario) == 2


def test_a_clock_is_read_in_every_call():
    start = time.monotonic()
    function = strict(lambda x: x + (time.monotonic() - start))
    for _ in range(3):
        before = time.monotonic() - start
        assert before <= function(torch.zeros((), dtype=torch.float64)) <= time.monotonic() - start


def test_every_call_prints_and_logs(capsys, caplog):
    state, logger = Holder(step=0), logging.getLogger(__name__)

    def function(x):
        state.step += 1
        print("step", state.step, [x.shape[0]])
        logger.warning("at %d", state.step)
        logger.debug("unseen %s", x)
        return x + 1

    function = strict(function)
    for _ in range(3):
        function(X)
    assert capsys.readouterr().out == "step 1 [3]\nstep 2 [3]\nstep 3 [3]\n"
    assert [(r.getMessage(), r.funcName) for r in caplog.records] == [(f"at {n}", "function") for n in (1, 2, 3)]


def test_f_strings_that_are_printed_or_logged_keep_numbers_varying(capsys, caplog):
    def scenario(wrap):
        state, logger = Holder(step=0), logging.getLogger(__name__)

        def function(x):
            state.step += 1
            print(
                f"step {state.step:>3} of {len(x)}: {x.sum().item():.{len(x)}f}", f"{state.step}", end=f"{x[1].item()}!"
            )
            logger.debug(f"unseen {state.step}")
            logger.warning(f"at {state.step / 2} {state.step + 1}%s", "%")
            return x + 1

        function = wrap(function)
        caplog.clear()
        return [function(X + step) for step in range(6)], capsys.readouterr().out, caplog.messages

    assert variants_for(scenario) == 2


TEXTS = {
    "method": lambda state: print(f"{state.step}".zfill(3)),
    "inner call": lambda state: print(len(f"{state.step}")),
    "operator": lambda state: print("<" + f"{state.step}" * 2),
    "operand": lambda state: print(f"{state.step}" == str(10)),
    "kept": lambda state: print(text := f"{state.step}", len(text)),
    "nested": lambda state: print(f"{f'{state.step}':>5}|{1:{state.step}}"),
    "branch": lambda state: print(f"{state.step}" or "none"),
    "list": lambda state: print([f"{state.step}", 1]),
    "conversion": lambda state: print(f"{state.step!r:5}|"),
    "argument of a log": lambda state: logging.getLogger(__name__).warning("%5s|", f"{state.step}"),
    "new file": lambda state: (print(f"{state.step}", file=(file := io.StringIO())), print(file.getvalue())),
}


@pytest.mark.parametrize("name", TEXTS)
def test_an_f_string_that_is_used_otherwise_has_its_real_text(name, capsys, caplog):
    def scenario(wrap):
        state = Holder()
        function = wrap(lambda x: (TEXTS[name](state), x + 1)[1])
        caplog.clear()
        return [function(X) for state.step in (8, 9, 10)], capsys.readouterr().out, caplog.messages

    check_scenario(scenario, "direct")


def cached(cache, position, x):
    cache[:, position] = x[:2]
    cache[..., None, -position] += 1
    return cache[1, position] + cache[:, : position + 1].sum()


USES = {
    "tensor": lambda state, x: x * torch.tensor(state.rate) + torch.as_tensor([state.step, 1, 2]),
    "dtypes": lambda state, x: (torch.tensor([state.step, 0.5]), x.double().new_tensor(state.rate)),
    "distribution": lambda state, x: torch.distributions.Normal(x, state.rate, validate_args=False).log_prob(x * 2),
    "index": lambda state, x: x * state.cache[0][state.step] + state.cache[None, ..., -state.step].sum(),
    "cache": lambda state, x: cached(state.cache, state.step, x),
    "noise": lambda state, x: x * np.random.normal(0, state.rate) + random.gauss(0, sigma=state.rate),
}


@pytest.mark.parametrize("name", USES)
def test_uses_that_keep_a_number_varying(name):
    def scenario(wrap):
        random.seed(0), np.random.seed(0)
        state = Holder(cache=torch.randn(2, 9))
        function = wrap(lambda x: USES[name](state, x))
        return [function(X) for state.step, state.rate in ((n, n / 7) for n in range(1, 8))], state.cache

    assert variants_for(scenario) == 2


def test_an_index_that_varies_raises_beyond_the_end():
    state = Holder()
    function = strict(lambda x: x[state.step] * 2, fallback=True)
    assert [function(X).item() for state.step in (0, 1, 2, -1, -3)] == [0, 2, 4, 4, 0]
    for state.step in (3, -4):
        with pytest.raises(IndexError):
            function(X)


@directly
def test_output_that_the_function_redirects(wrap):
    def function(x):
        logging.getLogger(__name__).debug("unseen")
        with contextlib.redirect_stdout(io.StringIO()) as inner:
            print("inner")
        print("outer")
        return x * len(inner.getvalue())

    function = wrap(function)
    with contextlib.redirect_stdout(io.StringIO()) as outer:
        return function(X), function(X), outer.getvalue()


@pytest.mark.parametrize("show", [print, lambda x: print(repr([x]))])
def test_a_tensor_is_printed_with_its_values(show, capsys):
    def scenario(wrap):
        return wrap(lambda x: show(x + 1) or x * 2)(X), capsys.readouterr().out

    with pytest.warns(foregrad.FallbackWarning, match="a tensor's data"):
        check_scenario(scenario, "direct", fallback=True)


def test_a_model_that_holds_its_compiled_method_is_freed():
    def use():
        table = torch.ones(3)

        class Model(nn.Linear):
            def step(self, x):
                return self(x) * table

        model = Model(3, 3)
        model.compiled = strict(model.step)
        model.compiled(X).sum().backward()
        strict(model)(X)
        return weakref.ref(model), weakref.ref(table)

    watched = use()
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in watched] == [None, None]


def test_no_reason_is_sought_for_calls_beyond_the_last_variant():
    state = Holder(name="")
    function = strict(lambda x: x + len(state.name), fallback=True)
    with mock.patch("foregrad.jit.function.MAX_VARIANTS", 1), pytest.warns(foregrad.FallbackWarning, match="name"):
        for state.name in ("a", "bb"):
            function(X)
        state.name = "ccc"
        with mock.patch("foregrad.jit.function.reason_to_compile", side_effect=AssertionError):
            assert function(X).equal(X + 3)


@directly
def test_caches_hold_real_tensors(wrap):
    state = Holder(value=2)
    ramp = functools.cache(lambda size: torch.arange(size) * state.value)

    class Lazy:
        @functools.cached_property
        def ones(self):
            return torch.ones(3)

    lazy = Lazy()
    lazy.ones.add_(1)
    function = wrap(lambda x: x * ramp(len(x)) + lazy.ones)
    seen = [function(X), ramp(3) + 0]
    state.value = 5
    ramp.cache_clear()
    return seen, function(X)


def generator():
    yield from range(99)


def effects(tmp_path):
    """Each with the function that tells what it did."""
    numbers, array, lock, path = (
        generator(),
        np.zeros(2),
        threading.Lock(),
        tmp_path / f"log{len([*tmp_path.iterdir()])}",
    )
    loader, iterator, state = iter(torch.utils.data.DataLoader(range(9))), iter(range(9)), Holder()

    def locked():
        with lock:
            return 1

    def written():
        with path.open("a") as file:
            return file.write("a")

    def swallowed():
        try:
            return next(numbers)
        except Exception:
            return -1

    def timed():
        start = time.time()
        return (X + 1).shape[0] + (time.time() < start)

    return {
        "generator": (lambda: next(numbers), lambda: next(numbers)),
        "swallowed": (swallowed, lambda: next(numbers)),
        "loader": (lambda: next(loader), lambda: next(loader)),
        "loop": (lambda: sum(n for n, _ in zip(iterator, "a", strict=False)), lambda: next(iterator)),
        "array": (lambda: array.__iadd__(1).sum(), array.tolist),
        "lock": (locked, lock.locked),
        "file": (written, path.read_text),
        "timer": (timed, list),
        "layer": (lambda: setattr(state, "layer", nn.PReLU()) or 1, lambda: type(state.layer.weight).__name__),
        "data": (lambda: 1 if (X + random.random()).sum() > 4 else random.random(), list),
    }


@pytest.mark.parametrize(
    "name", ["generator", "swallowed", "loader", "loop", "array", "lock", "file", "timer", "layer", "data"]
)
def test_what_cannot_be_repeated_runs_eagerly_and_nothing_happens_twice(name, tmp_path):
    def scenario(wrap):
        (act, outcome), state, count = effects(tmp_path)[name], Holder(steps=0, log=[]), itertools.count()
        random.seed(1)

        def function(x):
            state.steps += 1
            state.log.append((random.random(), next(count)))
            return x * act()

        function = wrap(function)
        return [function(X) for _ in range(3)], outcome(), state.steps, state.log, random.random()

    with pytest.warns(foregrad.FallbackWarning, match="test_python_state.py|dataloader.py|pathlib") as caught:
        check_scenario(scenario, "direct", fallback=True)
    assert len(caught) == 1


def test_a_call_that_fell_back_for_its_state_does_not_keep_others_eager():
    state = Holder(checks=True)
    function = strict(lambda x: -x if state.checks and x.sum() > 0 else x + 1, fallback=True)
    with pytest.warns(foregrad.FallbackWarning):
        assert function(X).equal(-X)
    state.checks = False
    assert "Compiled" in function(leaf(3)).grad_fn.name()
    with compiled_variants() as variants:
        assert function(X).equal(X + 1)
    assert len(variants) == 1


def test_the_reason_to_compile_again_names_what_changed(caplog):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5))
    run = strict(model)
    run(X)
    model[1].p = 0.25
    with caplog.at_level(logging.INFO, "foregrad"):
        run(X)
    assert "because self.1.p changed" in caplog.text


def test_another_thread_sees_plain_numbers_and_a_debugger_is_put_back():
    state, seen = Holder(rate=1.0), []

    @torch.library.custom_op("state_test::peek", mutates_args=())
    def peek(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    peek.register_fake(lambda x: (seen.append(type(state.rate)), torch.empty_like(x))[1])
    function, before = strict(lambda x: peek(x * state.rate)), sys.gettrace()
    sys.settrace(debugger := lambda *args: None)
    try:
        for state.rate in (1.0, 2.0, 3.0):
            assert function(X[: int(state.rate)]).equal(X[: int(state.rate)] * state.rate)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert set(seen) == {float}


@directly
def test_finalizers_and_imports_are_no_part_of_the_function(wrap):
    finalized = []

    class Garbage:
        def __del__(self):
            finalized.append(1)

    def function(x):
        import colorsys

        gc.collect()
        return x * colorsys.ONE_THIRD

    sys.modules.pop("colorsys", None)
    garbage = Garbage()
    garbage.cycle = garbage
    del garbage
    function = wrap(function)
    return function(X), function(X), finalized


@directly
def test_torchs_flags_are_guarded(wrap):
    function, seen = wrap(lambda x: x + torch.backends.cudnn.benchmark), []
    for flag in (False, True, False):
        torch.backends.cudnn.benchmark = flag
        seen.append(function(X))
    return seen


def test_a_flag_that_is_left_changed_runs_eagerly():
    def function(x):
        before = torch.ones(1)
        torch.set_default_dtype(torch.float64)
        return before, x + torch.ones(1)

    def scenario(wrap):
        run, seen = wrap(function), []
        for _ in range(2):
            seen += [run(X), torch.get_default_dtype()]
            torch.set_default_dtype(torch.float32)
        return seen

    with pytest.warns(foregrad.FallbackWarning, match="default_dtype"):
        check_scenario(scenario, "direct", fallback=True)


def test_a_model_that_sets_itself_up_is_saved_after_one_call(tmp_path):
    class SetsItselfUp(nn.Linear):
        scale = None

        def forward(self, x):
            if self.scale is None:
                self.scale = 3
                return super().forward(x)
            return super().forward(x) * self.scale

    (run := strict(model := SetsItselfUp(3, 2)))(X)
    foregrad.save(run, tmp_path / "model.fg")
    torch.testing.assert_close(foregrad.load(tmp_path / "model.fg")(X), model(X))


def test_a_dropout_rate_that_keeps_changing_is_taken_at_run_time():
    def scenario(wrap):
        dropout, layer, x, seen = nn.Dropout(), nn.Linear(16, 16), leaf(2, 2, 32, 16), []
        function = wrap(lambda x: dropout(layer(dropout((x @ x.mT / 4).softmax(-1)) @ x)))
        for dropout.p in (0.1, 0.2, 0.3, 0.7):
            seen += [y := function(x), torch.autograd.grad(y.sum(), x)]
        return seen

    assert variants_for(scenario) == 2


def test_a_number_that_varies_becomes_one_that_python_treats_otherwise():
    def scenario(wrap):
        state = Holder()

        def function(x):
            try:
                return x / state.value, 1 / state.value, isinstance(state.value**0.5, complex)
            except ZeroDivisionError:
                return x + 1

        function = wrap(function)
        return [function(X) for state.value in (1.5, 2.5, 0.0, -4.0, 3.5)]

    check_scenario(scenario, "direct")


class Tagged(float):
    pass


def registered(base, cls, value):
    return value > 2 and base.register(cls)


def replace_module(holder, value):
    sys.modules["replaced"] = types.SimpleNamespace(value=value)


def imported(holder):
    from replaced import value

    return value


def new_class(base=object):
    return type("New", (base,), {})


# Each makes a holder, reads it, and changes it in a way that no instruction of the function names.
UNNAMED = {
    "enum": (lambda: enum.Enum("E", "A").A, lambda h: h.extra, lambda h, v: setattr(h, "extra", v)),
    "value": (lambda: Tagged(1), lambda h: h.extra, lambda h, v: setattr(h, "extra", v)),
    "import": (lambda: None, imported, replace_module),
    "abstract": (
        lambda: (new_class(abc.ABC), new_class()),
        lambda h: issubclass(h[1], h[0]),
        lambda h, v: registered(*h, v),
    ),
    "truth": (
        lambda: new_class()(),
        lambda h: 2 if h else 3,
        lambda h, v: v > 2 and setattr(type(h), "__len__", lambda _: 0),
    ),
    "operator": (lambda: new_class()(), lambda h: h * 2, lambda h, v: setattr(type(h), "__mul__", lambda _, n: v * n)),
}


@pytest.mark.parametrize("place", UNNAMED)
def test_what_python_looks_up_by_itself_is_guarded(place):
    make, read, change = UNNAMED[place]

    def scenario(wrap):
        holder, seen = make(), []
        function = wrap(lambda x: x * read(holder))
        for value in (2, 3):
            change(holder, value)
            seen.append(function(X))
        sys.modules.pop("replaced", None)
        return seen

    check_scenario(scenario, "direct")


@directly
def test_the_callers_modes(wrap):
    class Scaling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (
                function(*args, **kwargs or {}) * self.scale
                if function is torch.sin
                else function(*args, **kwargs or {})
            )

    function, mode = wrap(lambda x: torch.sin(x) + torch.is_inference_mode_enabled()), Scaling()
    seen = [function(X)]
    for mode.scale in (2, 3):
        with mode:
            seen.append(function(X))
    with torch.inference_mode():
        return seen, function(X)


@directly
def test_a_number_that_varies_inside_a_transform(wrap):
    state = Holder()
    function = wrap(torch.func.grad(lambda x: (x * x * state.value).sum()))
    return [function(X) for state.value in (1.5, 2.5, 3.5)]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
@pytest.mark.parametrize("kind", ["TorchScript", "generator", "version"])
def test_state_inside_torchs_native_objects_runs_eagerly(kind):
    def scenario(wrap):
        scripted, generator, tensor = torch.jit.script(nn.Dropout()), torch.Generator(), torch.ones(3)
        readers = {
            "TorchScript": lambda: scripted(X),
            "generator": generator.initial_seed,
            "version": lambda: tensor._version,
        }
        before = (function := wrap(lambda x: x * readers[kind]()))(X)
        scripted.eval(), generator.manual_seed(3), tensor.add_(1)
        return before, function(X)

    with pytest.warns(foregrad.FallbackWarning, match=kind):
        check_scenario(scenario, "direct", fallback=True)


def test_the_fields_of_a_named_tuple():
    def scenario(wrap):
        config, seen = collections.namedtuple("Config", "scale activation")(2.0, torch.sin), []
        function = wrap(lambda x: config.activation(x) * config.scale)
        for change in ({}, {"scale": 3.0}, {"activation": torch.cos}):
            config = config._replace(**change)
            seen.append(function(torch.ones(3)))
        return seen

    check_scenario(scenario, "direct")


def test_a_cache_that_is_filled_with_random_numbers_gets_eagers():
    def scenario(wrap):
        noise = functools.cache(lambda: torch.rand(3))
        function = wrap(lambda x: torch.rand_like(x) + noise())
        return [function(X) for _ in range(3)]

    with pytest.warns(foregrad.FallbackWarning, match="random numbers"):
        check_scenario(scenario, "direct", fallback=True)


@directly
def test_a_cached_property(wrap):
    class Lazy:
        @functools.cached_property
        def table(self):
            return torch.arange(3.0)

    lazy = Lazy()
    function = wrap(lambda x: x * lazy.table)
    return function(X), function(X), lazy.table


def test_a_class_that_becomes_a_pytree_later():
    def scenario(wrap):
        class Box(Holder):
            pass

        function = wrap(lambda x: _pytree.tree_map_only(torch.Tensor, torch.neg, [Box(item=x)])[0].item + 1)
        before = function(X)
        _pytree.register_pytree_node(Box, lambda box: ([box.item], None), lambda items, _: Box(item=items[0]))
        return before, function(X)

    check_scenario(scenario, "direct")
