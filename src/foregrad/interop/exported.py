"""An exported graph's module, which refuses inputs that the graph was not traced for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, fx

from foregrad import torch_compat
from foregrad.errors import ForegradError
from foregrad.interop.joint import JointGraph
from foregrad.ir import sizes
from foregrad.ir.formula_text import reader
from foregrad.ir.graph import Value

_KEY = "foregrad_assumptions"


class _Assumptions(NamedTuple):
    """As Python over the trace's symbols, so that the module can be copied and pickled."""

    inputs: dict[str, dict[str, str]]  # by a placeholder's name: what its shape, its strides or its value must be
    conditions: list[str]


class Exported(fx.GraphModule):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = [node.name for node in self.graph.find_nodes(op="placeholder")]
        given = [*torch_compat.tree_flatten(args)[0], *(kwargs[name] for name in names if name in kwargs)]
        assumed = self.meta.get(_KEY)
        # A graph whose inputs were edited is no longer the one that was traced.
        is_intact = assumed and len(given) == len(names) and assumed.inputs.keys() <= {*names}
        if assumed and is_intact and not any(isinstance(item, fx.Proxy) for item in given):
            _check(assumed, dict(zip(names, given, strict=True)))
        return super().__call__(*args, **kwargs)

    # Those of `GraphModule` give a plain one.

    def __copy__(self) -> fx.GraphModule:
        return _checking(super().__copy__(), self.meta.get(_KEY))

    def __reduce__(self) -> Any:
        return _unpickled, (*super().__reduce__(), self.meta.get(_KEY))


def _unpickled(rebuild: Callable[..., fx.GraphModule], arguments: tuple[Any, ...], assumed: _Assumptions) -> Exported:
    return _checking(rebuild(*arguments), assumed)


def _checking(module: fx.GraphModule, assumed: _Assumptions | None) -> Exported:
    exported = Exported(module, module.graph)
    exported.meta = {**module.meta, _KEY: assumed}
    return exported


def guarded(module: fx.GraphModule, joint: JointGraph) -> Exported:
    """The module's first placeholders are the joint graph's primals."""
    inputs, tracer = {}, joint.trace.tracer
    needs_strides = (tracer and tracer.reads_strides) or any(
        "as_strided" in str(node.target) for node in module.graph.nodes
    )
    for node, (_, item) in zip(module.graph.find_nodes(op="placeholder"), joint.signature.primals, strict=False):
        if type(item) is Value:
            dims = [*enumerate(zip(*item.type[:2], strict=True))]
            inputs[node.name] = {"dim()": repr(len(dims))} | {f"size({dim})": repr(size) for dim, (size, _) in dims}
            if needs_strides:
                inputs[node.name] |= {f"stride({dim})": repr(step) for dim, (size, step) in dims if size not in (0, 1)}
        elif type(item) in (sizes.Formula, int, float, bool):
            inputs[node.name] = {"value": repr(item)}
    known = {text for facts in inputs.values() for text in facts.values()}
    conditions = [item.text for item in (*joint.trace.conditions, *joint.fakes.conditions()) if item.symbols <= known]
    return _checking(module, _Assumptions(inputs, conditions))


def _facts(item: Any) -> dict[str, Any]:
    if not isinstance(item, Tensor):
        return {"value": item}
    shape = {f"size({dim})": size for dim, size in enumerate(item.shape)}
    return {"dim()": item.dim(), **shape, **{f"stride({dim})": step for dim, step in enumerate(item.stride())}}


def _check(assumed: _Assumptions, given: dict[str, Any]) -> None:
    values: dict[str, Any] = {}
    meanings: dict[str, str] = {}
    needs = []
    for name, expected in assumed.inputs.items():
        facts = _facts(given[name])
        for fact, text in expected.items():
            label = name if fact == "value" else f"{name}.{fact}"
            if fact not in facts or (fact == "dim()" and repr(facts[fact]) != text):
                raise _refusal(f"{label} == {text}")
            if sizes.SYMBOL.fullmatch(text) and text not in values:
                values[text], meanings[text] = facts[fact], label
            else:
                needs.append((label, facts[fact], text))

    def named(text: str) -> str:
        return sizes.SYMBOL.sub(lambda match: meanings[match[0]], text)

    for label, found, text in needs:
        if found != (value := reader(text)(values)) and repr(found) != repr(value):  # NaN is itself
            raise _refusal(f"{label} == {named(text)}, and it is {found}")
    for text in assumed.conditions:
        if not reader(text)(values):
            raise _refusal(named(text))


def _refusal(need: str) -> ForegradError:
    return ForegradError(f"The exported graph needs {need}. Export it again for these inputs.")
