"""A launch of a user's own Triton kernel is one node, which overwrites the tensors that the kernel may store into."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.numbers import undisguised
from foregrad.capture.tracer import Tracer
from foregrad.capture.triton_pointers import written_by
from foregrad.symbolic import SYMBOLIC
from foregrad.tensor_types import type_of

Settings = Mapping[str, Any]


def is_launch(function: Any) -> bool:
    """Whether it is the method behind `kernel[grid](...)`."""
    module = getattr(function, "__module__", None)
    return isinstance(module, str) and module.startswith("triton.runtime.") and function.__name__ == "run"


def record_launch(tracer: Tracer, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup:
        raise tracer.refuse("warms up a Triton kernel.", "Do that outside.")
    parameters = inspect.signature(_innermost(kernel)).parameters
    given = dict(zip(parameters, args, strict=False)) | kwargs
    defaults = {name: item.default for name, item in parameters.items() if item.default is not item.empty}
    choices = _choices(kernel, defaults | given, {})
    _record(tracer, kernel, given, [(tuned, grid(known) if callable(grid) else grid) for tuned, known in choices])


def record_from_dynamo(
    tracer: Tracer,
    *,
    kernel_idx: int,
    constant_args_idx: int,
    grid: Any,
    tma_descriptor_metadata: Any,
    kwargs: Settings,
) -> None:
    if tma_descriptor_metadata:
        raise tracer.refuse("gives a Triton kernel a tensor descriptor.", "Make the descriptor inside the kernel.")
    kernel, constants = torch_compat.triton_kernel_numbered(kernel_idx, constant_args_idx)
    tunings = [config.all_kwargs() for config in kernel.configs] if len(grid) > 1 else [{}]
    _record(tracer, kernel, {**kwargs, **constants}, [*zip(tunings, grid, strict=True)])


def _innermost(kernel: Any) -> Callable[..., Any]:
    return kernel if inspect.isfunction(kernel) else _innermost(kernel.fn)


def _choices(kernel: Any, known: Settings, tuned: Settings) -> Iterator[tuple[Settings, Settings]]:
    """Each set of settings that an autotuner may pick, with all that the function for the grid is then given."""
    if hasattr(kernel, "configs"):
        for config in kernel.configs:
            yield from _choices(kernel.fn, {**known, **config.all_kwargs()}, {**tuned, **config.all_kwargs()})
    elif hasattr(kernel, "values"):
        for name, heuristic in kernel.values.items():
            known = {**known, name: heuristic(known)}
        yield from _choices(kernel.fn, known, tuned)
    else:
        yield tuned, known


def _record(tracer: Tracer, kernel: Any, given: Settings, grids: Sequence[tuple[Settings, Any]]) -> None:
    if tracer.for_fx:
        raise tracer.refuse("launches a Triton kernel, which an FX graph cannot hold.", "Use torch.library.triton_op.")
    varying = {name: undisguised(item) for name, item in given.items() if isinstance(item, (Tensor, *SYMBOLIC))}
    fixed = {name: item for name, item in given.items() if name not in varying}
    if not all(map(_is_constant, fixed.values())):
        raise tracer.refuse("gives a Triton kernel an object other than a tensor or a constant.")
    with torch_compat.no_function_modes():
        tensors = {name: tracer.placeholders(item) for name, item in varying.items() if isinstance(item, Tensor)}
        stored = {id(tensor): tensor for name, tensor in tensors.items() if name in written_by(_innermost(kernel))}
        _check_apart(tracer, stored, tensors)
    # A tensor that is given twice is the same copy both times.
    written = {name: [*stored].index(id(tensor)) for name, tensor in tensors.items() if id(tensor) in stored}
    read, tunings = [name for name in varying if name not in written], [tuned for tuned, _ in grids]

    def launch(outputs: Sequence[Tensor], inputs: Sequence[Any], sizes: Sequence[Any]) -> None:
        def grid(known: Settings) -> tuple[int, ...]:
            fitting = (all(known.get(name, item) == item for name, item in tuned.items()) for tuned in tunings)
            return tuple(sizes[[*fitting].index(True)])

        arguments = {name: outputs[position] for name, position in written.items()} | dict(
            zip(read, inputs, strict=True)
        )
        kernel[grid](**fixed, **arguments)

    sizes = [[*map(undisguised, grid)] for _, grid in grids]
    tracer.call_later(launch, ([*stored.values()], [varying[name] for name in read], sizes), {}, writes=True)


def _is_constant(item: Any) -> bool:
    if isinstance(item, tuple):
        return all(map(_is_constant, item))
    is_tritons = type(item).__module__.startswith(("triton.language", "triton.runtime"))
    return is_tritons or item is None or type(item) in (bool, int, float, str)


def _check_apart(tracer: Tracer, stored: Mapping[int, Tensor], tensors: Mapping[str, Tensor]) -> None:
    """A kernel may step outside the tensor that it is given, and is given a copy of what it writes."""
    for target in stored.values():
        storage = tracer.memory.storage(target)
        is_shared = any(other is not target and tracer.memory.storage(other) is storage for other in tensors.values())
        if is_shared or not (type_of(target).is_dense and type_of(target).nbytes == storage.root.type.nbytes):
            problem = "has a Triton kernel write to a part of a tensor, or to memory that it is also given otherwise."
            raise tracer.refuse(problem, "Give it a tensor of its own to write to.")
